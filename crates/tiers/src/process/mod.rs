//! The `process` tier: the guest is a fork of the supervisor, in a jail on the host's kernel.

mod areas;
mod layout;
mod masks;
mod split;

use gabion_base::Result;
use gabion_jail::{Identity, Jail};

pub use areas::Own;
pub use layout::{Layout, Sizes};

/// Starts the guest, which waits for its [`Layout`].
pub fn spawn(identity: Identity) -> Result<Jail> {
    Jail::spawn(identity, gabion_guest::main)
}
