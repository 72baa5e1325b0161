//! What the life of a sandbox needs from the crates above this one.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::Result;
use gabion_base::channel::Channel;
use gabion_policy::agent::Profile;
use gabion_policy::{Isolation, Settings};
use gabion_store::{Launch, Store};
use gabion_tier::Tier;

use super::{Agent, Config};
use crate::messages::CarriedSecrets;

/// The tiers, agents, images and brokers. The trusted core depends on none of their crates, so whoever starts a sandbox
/// passes them in, and its [`Config`] keeps them. `gabion_engine::EXTENSIONS` is the real one.
pub trait Extensions: Sync {
    fn tier(&self, isolation: Isolation) -> &'static dyn Tier;

    /// Returns a copy of this program that a sandbox can run.
    fn guest_program(&self, store: &Store) -> Result<PathBuf>;

    /// Returns the name of the agent that a command's first word chooses.
    fn agent_for_command(&self, command: &std::ffi::OsStr) -> Option<String>;

    fn agent_profile(&self, name: &str) -> Result<Profile>;

    /// Sets up the agent of a new sandbox, and records in `launch` what was chosen for it.
    fn new_agent(
        &self,
        store: &Store,
        name: &str,
        settings: &Settings,
        launch: &mut Launch,
    ) -> Result<Arc<dyn Agent>>;

    /// Sets up an agent as `launch` has recorded it. `carried` is of the running sandbox that this one takes over from.
    fn recorded_agent(
        &self,
        store: &Store,
        name: &str,
        settings: &Settings,
        launch: &Launch,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Arc<dyn Agent>>;

    /// Answers one connection of a sandbox that may have children. It runs in a process of its own.
    fn serve_children(&self, parent: &Parent<'_>, connection: UnixStream);

    /// Answers all of a sandbox's connections to its MCP tools. Each comes on `supervisor` with an empty message.
    fn serve_tools(&self, parent: &Parent<'_>, supervisor: Channel);

    /// Removes the files of images that nothing needs any more, and returns how many layers those were.
    fn collect_images(&self, store: &Store) -> usize;

    /// Removes all that has expired in the state directory.
    fn run_housekeeping(&self, store: &Store);
}

/// A sandbox that is up, as its brokers know it.
pub struct Parent<'a> {
    pub store: &'a Store,
    pub config: &'a Config,
    pub name: &'a str,
    pub id: &'a str,
}
