//! The one way in for every front end: operations, the workers that run them, and their reports.
//!
//! This crate joins the trusted core (`gabion_sandbox`) to the tiers and the features. Front ends depend on it alone, so it
//! passes on what they need of those crates.

pub mod debug_log;
pub mod delegation;
pub mod doctor;
mod extensions;
pub mod hints;
pub mod mcp_server;
mod new_sandbox;
pub mod operation;
pub mod proposal;
pub mod prune;
pub mod report;
pub mod screen;
pub mod shell;
pub mod why;
pub mod worker;

pub use extensions::EXTENSIONS;
pub use gabion_agents as agents;
pub use gabion_image_library as images;
pub use gabion_jail::sys::is_ignored as signal_is_ignored;
pub use gabion_jail::{CodeUnmapper, enter_user_namespace};
pub use gabion_sandbox::config::{Config, PROJECT_FILE, ProjectFile, SandboxOptions, server_named};
pub use gabion_sandbox::limits::{Enforcement, Limit, Resource, allow_many_descriptors};
pub use gabion_sandbox::messages::{
    Blocked, CommandStatus, MAX_FRAME, Started, Status, Summary, SupervisorReply, SupervisorRequest, Task,
    Usage, VERSION,
};
pub use gabion_sandbox::saving::ProcessRetention;
pub use gabion_sandbox::supervisor::{
    Afterwards, Past, Restart, Run, hear_start, start, start_lasting, start_lasting_with,
};
pub use gabion_sandbox::{
    disk_charge_of, doors, family, garbage, link, moved, remains, sandboxes, served, snapshot_size,
};
pub use gabion_tier::lacks;
pub use gabion_tiers::{fork_guest_if_asked, light_guest_arguments, prepare_kernel};
pub use gabion_view::BaselineStage;
pub use gabion_workstation as workstation;
pub use new_sandbox::prepare;
