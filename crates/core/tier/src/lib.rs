//! The interface to a tier, which is a way to isolate a sandbox, and the default tier itself.
//!
//! A [`Tier`] starts a guest and states its capabilities. Every tier shows the files that `gabion_view` has chosen, by the
//! plan of mounts that a [`Layout`] makes of them. The tiers other than [`ProcessTier`] are in `gabion_tiers`.

mod layout;
mod machine;
mod process;
mod support;
mod tier;

pub use layout::{AreaStorage, Layout, MEMINFO_FILE, SizeLimits};
pub use machine::{Machine, MachineRequest, RestoreConditions};
pub use process::{ProcessTier, spawn_in_namespaces};
pub use support::{check_support, lacks};
pub use tier::{GuestFacts, Tier};
