//! The guest, which is PID 1 of a sandbox. It runs commands, owns their terminals, and sees their `exec`,
//! `connect`, `rename`, `link` and `fallocate` calls before the kernel does. The host treats all that it says as
//! untrusted.
//!
//! Start with [`main`], which is the event loop, and with [`protocol`], which is what the guest and the host
//! say to each other.

pub mod caller;
pub mod calls;
pub mod connect;
mod copy;
mod cores;
mod docker;
mod exec;
mod interruptions;
mod job;
mod link;
mod lookups;
mod pause;
pub mod ports;
pub mod processes;
pub mod protocol;
mod rebuilds;
pub mod rename;
mod serve;
mod set_id;
mod spawn;
mod streams;
mod touch;
mod user;

pub use serve::main;
pub use spawn::GVISOR_TERMINAL_FD;

/// Where the guest's program is in the root of a sandbox that has a kernel of its own.
pub const HOSTED_PATH: &str = "/dev/.guest";
