//! Runs the guest on a kernel of its own: gVisor's, or a microVM's.
//!
//! ```text
//! supervisor ──channel── relay ══wire══ tunnel ──channel── guest
//!                        in the jail    on the other kernel
//! ```
//!
//! The supervisor and the guest hand each other descriptors, which cannot cross to another kernel. So the relay and the
//! tunnel stand in for them, and carry everything over one stream of bytes. The jail is still the wall.

mod config;
mod connections;
mod console;
pub mod files;
pub mod gvisor;
mod machine;
pub mod program;
mod relay;
mod state;
mod tunnel;
pub mod vm;
mod wire;

pub use config::{Origin, RelayConfig};
pub use relay::main as relay;
pub use wire::{FromTunnel, Mounts, Setup};

/// The version of the wire's frames and of the relay's saved state. Memory that was saved under another version is not
/// restored.
pub const VERSION: u32 = 1;

/// Takes over the process if another kernel has started it, as its first process or as `modprobe`, and then does not
/// return. `main` must call this first.
pub fn run_inside_if_asked() {
    let outcome = match std::env::args_os().next().as_deref().and_then(|name| name.to_str()) {
        Some(gvisor::GUEST) => gvisor::inside::main(),
        Some(vm::INIT) => vm::init::main(),
        Some(vm::MODPROBE) => vm::modules::probe(),
        _ => return,
    };
    if let Err(error) = &outcome {
        eprintln!("{error}");
    }
    gabion_jail::sys::exit(outcome.is_err().into())
}
