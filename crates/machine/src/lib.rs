//! Runs the guest on a kernel of its own: gVisor's, or a microVM's.
//!
//! ```text
//! supervisor ──channel── relay ══wire══ tunnel ──channel── guest
//!                        in the jail    on the other kernel
//! ```
//!
//! The supervisor and the guest hand each other descriptors, which cannot cross to another kernel. So the relay and the
//! tunnel stand in for them, and carry everything over one stream of bytes. The jail is still the wall.

mod conduits;
mod console;
pub mod files;
pub mod gvisor;
pub mod program;
mod relay;
mod state;
mod tunnel;
pub mod vm;
mod wire;

pub use relay::{Brief, main as relay};
pub use wire::{Mounts, Setup, Up};

/// Of the wire and of the relay's saved state. Memory that was saved under another is not restored.
pub const VERSION: u32 = 1;

/// To be called first in `main`. It does not return if another kernel has started this process.
pub fn run_inside_if_asked() {
    let outcome = match std::env::args_os().next().as_deref().and_then(|name| name.to_str()) {
        Some(gvisor::GUEST) => gvisor::inside::main(),
        Some(vm::INIT) => vm::init::main(),
        Some(vm::MODPROBE) => vm::modules::probe(),
        _ => return,
    };
    gabion_jail::sys::exit(outcome.inspect_err(|error| eprintln!("{error}")).is_err().into())
}
