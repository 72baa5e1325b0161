//! Gives the trusted core the tiers, agents, images and brokers, whose crates it does not depend on.

use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_agents::ConfiguredAgent;
use gabion_base::Result;
use gabion_base::channel::Channel;
use gabion_policy::agent::Profile;
use gabion_policy::{Isolation, Settings};
use gabion_sandbox::config::{Agent, Extensions, Parent};
use gabion_sandbox::messages::CarriedSecrets;
use gabion_store::{Launch, Store};
use gabion_tier::Tier;

use crate::{delegation, mcp_server, prune};

/// What a front end passes to a function that may start a sandbox.
pub const EXTENSIONS: &dyn Extensions = &AllExtensions;

struct AllExtensions;

impl Extensions for AllExtensions {
    fn tier(&self, isolation: Isolation) -> &'static dyn Tier {
        gabion_tiers::tier(isolation)
    }

    fn guest_program(&self, store: &Store) -> Result<PathBuf> {
        gabion_tiers::guest_program(&store.machines()?)
    }

    fn agent_for_command(&self, command: &OsStr) -> Option<String> {
        gabion_agents::for_command(command)
    }

    fn agent_profile(&self, name: &str) -> Result<Profile> {
        gabion_agents::profile(name)
    }

    fn new_agent(
        &self,
        store: &Store,
        name: &str,
        settings: &Settings,
        launch: &mut Launch,
    ) -> Result<Arc<dyn Agent>> {
        let profile = gabion_agents::profile(name)?;
        Ok(Arc::new(ConfiguredAgent::for_new_sandbox(store, profile, settings, launch)?))
    }

    fn recorded_agent(
        &self,
        store: &Store,
        name: &str,
        settings: &Settings,
        launch: &Launch,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Arc<dyn Agent>> {
        let profile = gabion_agents::profile(name)?;
        Ok(Arc::new(ConfiguredAgent::new(store, profile, settings, launch, carried)?))
    }

    fn serve_children(&self, parent: &Parent<'_>, connection: UnixStream) {
        delegation::answer(parent, connection);
    }

    fn serve_tools(&self, parent: &Parent<'_>, supervisor: Channel) {
        mcp_server::serve_gateway(parent, supervisor);
    }

    fn collect_images(&self, store: &Store) -> usize {
        prune::collect_images(store, prune::DEFAULT_RETENTION)
    }

    fn run_housekeeping(&self, store: &Store) {
        prune::run_housekeeping(store);
    }
}
