//! PID 1 of a sandbox. It runs the command, owns its terminal, and sees its `exec`, `connect`, `rename`
//! and `fallocate` calls before the kernel does. The host treats all that it says as untrusted.

mod caller;
mod connect;
mod exec;
pub mod protocol;
mod rename;
mod serve;
mod spawn;
mod streams;

pub use serve::main;
