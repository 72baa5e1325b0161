//! The control plane's calls on sandboxes, and the server's periodic work on them.

pub mod create;
pub mod fork;
pub mod lifecycle;
pub mod listing;
pub mod logs;
mod maintenance;
pub mod metrics;
pub mod network;

pub use maintenance::maintain;
