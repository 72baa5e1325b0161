//! The `process` tier, in which the guest is a fork of the supervisor, in a jail on the host's kernel.
//!
//! The other tiers use its [`Layout`] too.

mod areas;
mod image;
mod layout;
mod mask_layers;
mod split;

use gabion_base::Result;
use gabion_base::channel::Channel;
use gabion_jail::{Identity, Jail, Kernel, Walls};

pub use areas::AreaStorage;
pub use layout::{Layout, SizeLimits};

/// Starts the jail's PID 1, which waits for its [`Layout`]. If this process `has_secrets` in its memory, PID 1 is
/// started afresh, and not as a copy of it.
pub fn spawn(identity: Identity, has_secrets: bool) -> Result<Jail> {
    if has_secrets { Jail::spawn_by_exec(identity) } else { Jail::spawn(identity, run_init) }
}

/// Runs as the jail's PID 1, which is the guest itself or the relay to another kernel. Returns its exit status.
fn run_init(host: Channel, walls: Result<Walls>) -> i32 {
    match walls {
        Ok(walls) if walls.hosted_kernel != Kernel::Host => gabion_machine::relay(host, walls),
        walls => gabion_guest::main(host, walls),
    }
}

/// `main` must call this first. It does not return if this process was started in order to fork a guest, or to be one.
pub fn fork_guest_if_asked() {
    gabion_machine::run_inside_if_asked();
    Jail::run_forker_if_requested(run_init);
}
