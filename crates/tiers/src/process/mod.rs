//! The `process` tier: the guest is a fork of the supervisor, in a jail on the host's kernel.

mod areas;
mod image;
mod layout;
mod masks;
mod split;

use gabion_base::Result;
use gabion_jail::{Identity, Jail};

pub use areas::Own;
pub use layout::{Layout, Sizes};

/// Starts the guest, which waits for its [`Layout`].
/// With `has_secrets` it is no copy of this process.
pub fn spawn(identity: Identity, has_secrets: bool) -> Result<Jail> {
    if has_secrets { Jail::spawn_afresh(identity) } else { Jail::spawn(identity, gabion_guest::main) }
}

/// To be called first in `main`. It does not return if this process was started in order to fork a guest.
pub fn fork_guest_if_asked() {
    Jail::fork_if_asked(gabion_guest::main);
}
