//! Coding agents: their profiles, the credential that each gets in a sandbox, and where that may go.

mod agent;
mod inside_login;
pub mod login;
mod profiles;
mod settings;
mod sign_in;
mod stored_login;

pub use agent::ConfiguredAgent;
pub use profiles::{for_command, installed_program, names, profile, profile_name, program};
