//! The `process` tier: the guest is a fork of the supervisor, in a jail on the host's kernel.

mod areas;
mod image;
mod layout;
mod masks;
mod split;

use gabion_base::Result;
use gabion_base::channel::Channel;
use gabion_jail::{Identity, Jail, Kernel, Walls};

pub use areas::Own;
pub use layout::{Layout, Sizes};

/// Starts the jail's PID 1, which waits for its [`Layout`].
/// With `has_secrets` it is no copy of this process.
pub fn spawn(identity: Identity, has_secrets: bool) -> Result<Jail> {
    if has_secrets { Jail::spawn_afresh(identity) } else { Jail::spawn(identity, first_process) }
}

fn first_process(host: Channel, walls: Result<Walls>) -> i32 {
    match walls {
        Ok(walls) if walls.hosts != Kernel::Host => gabion_machine::relay(host, walls),
        walls => gabion_guest::main(host, walls),
    }
}

/// To be called first in `main`. It does not return if this process was started in order to fork a guest, or to be one.
pub fn fork_guest_if_asked() {
    gabion_machine::run_inside_if_asked();
    Jail::fork_if_asked(first_process);
}
