//! The utilities that every other crate needs: errors, escaping, framed channels, and file access that
//! follows no link. Nothing here knows about sandboxes.

pub mod accounts;
pub mod blocks;
pub mod channel;
pub mod confined;
pub mod entry;
mod error;
pub mod ids;
pub mod raw;
pub mod text;
mod time;
pub mod transfer;
pub mod tree;
pub mod whiteout;

pub use error::{Context, Error, ErrorKind, Result};
pub use time::Time;

use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::Digest;

/// Returns the SHA-256 of `bytes`, in hexadecimal.
pub fn digest(bytes: &[u8]) -> String {
    hex(&sha2::Sha256::digest(bytes))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Locks a mutex, even if it is poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads a path from an environment variable. Empty and relative values count as unset, as in the XDG Base
/// Directory Specification.
pub fn path_from_env(name: &str) -> Option<std::path::PathBuf> {
    std::env::var_os(name).map(std::path::PathBuf::from).filter(|path| path.is_absolute())
}
