//! Ways to isolate a sandbox. A tier starts a guest and stops it. [`view`] decides what of the host a
//! sandbox sees, whichever tier shows it.

pub mod differences;
pub mod light;
pub mod machine;
pub mod process;
pub mod view;
