//! The ways to isolate a sandbox, which are called tiers. A tier starts a guest, and shows it the files that
//! `gabion_view` has chosen.
//!
//! [`process`] turns a view into the plan of a jail. [`machine`] runs another kernel in that jail, and [`light`] starts
//! a guest that needs no namespaces, and reads the plan itself.

pub mod differences;
pub mod light;
pub mod machine;
pub mod process;
