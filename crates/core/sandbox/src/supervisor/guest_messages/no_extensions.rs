//! Extensions for a supervisor that has no sandbox: the default tier, and no agent, image or broker.

use std::ffi::OsStr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::channel::Channel;
use gabion_base::{Error, Result};
use gabion_policy::agent::Profile;
use gabion_policy::{Isolation, Settings};
use gabion_store::{Launch, Store};
use gabion_tier::{ProcessTier, Tier};

use crate::config::{Agent, Extensions, Parent};
use crate::messages::CarriedSecrets;

pub struct NoExtensions;

fn missing() -> Error {
    Error::new("this supervisor has no extensions")
}

impl Extensions for NoExtensions {
    fn tier(&self, _: Isolation) -> &'static dyn Tier {
        &ProcessTier
    }

    fn guest_program(&self, _: &Store) -> Result<PathBuf> {
        Err(missing())
    }

    fn agent_for_command(&self, _: &OsStr) -> Option<String> {
        None
    }

    fn agent_profile(&self, _: &str) -> Result<Profile> {
        Err(missing())
    }

    fn new_agent(&self, _: &Store, _: &str, _: &Settings, _: &mut Launch) -> Result<Arc<dyn Agent>> {
        Err(missing())
    }

    fn recorded_agent(
        &self,
        _: &Store,
        _: &str,
        _: &Settings,
        _: &Launch,
        _: Option<&CarriedSecrets>,
    ) -> Result<Arc<dyn Agent>> {
        Err(missing())
    }

    fn serve_children(&self, _: &Parent<'_>, _: UnixStream) {}

    fn serve_tools(&self, _: &Parent<'_>, _: Channel) {}

    fn collect_images(&self, _: &Store) -> usize {
        0
    }

    fn run_housekeeping(&self, _: &Store) {}
}
