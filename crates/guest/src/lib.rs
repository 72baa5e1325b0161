//! PID 1 of a sandbox. It runs commands, owns their terminals, and sees their `exec`, `connect`, `rename`
//! and `fallocate` calls before the kernel does. The host treats all that it says as untrusted.

mod caller;
pub mod calls;
mod connect;
mod exec;
mod files;
mod pause;
mod processes;
pub mod protocol;
mod rename;
mod running;
mod serve;
mod spawn;
mod streams;
mod user;

pub use serve::main;
