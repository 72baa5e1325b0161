//! The sandboxes of `gabion serve`. They have no project, and get only those of the user's settings that narrow.

use std::time::Duration;

use gabion_base::Result;
use gabion_policy::{Key, NetworkPolicy, Settings};
use gabion_store::{Service, Store};
use serde::{Deserialize, Serialize};

use crate::config::{Config, Extensions, SandboxOptions};
use crate::messages::{SupervisorReply, SupervisorRequest};
use crate::sandboxes::StoredSandbox;
use crate::supervisor::Restart;
use crate::{limits, presets};

/// Describes a sandbox that the server wants started.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServedSandboxSpec {
    pub name: String,
    pub flags: Vec<(String, String)>,
    pub service: Service,
}

pub fn sandbox_options(
    store: &Store,
    flags: &[(String, String)],
    service: Service,
) -> Result<SandboxOptions> {
    let flags =
        flags.iter().map(|(name, value)| Ok((Key::named(name)?, value.clone()))).collect::<Result<_>>()?;
    Ok(SandboxOptions {
        workspace: Some(store.serve_path()),
        flags,
        service: Some(service),
        ..SandboxOptions::default()
    })
}

/// Returns the settings that the operator's `flags` come to, and their network policy with its presets expanded.
pub fn ceiling(
    store: &Store,
    extensions: &'static dyn Extensions,
    flags: &[(String, String)],
) -> Result<(Settings, NetworkPolicy)> {
    let config = Config::load(store, extensions, &sandbox_options(store, flags, Service::default())?)?;
    let (policy, _) = presets::network_policy(store, &config)?;
    Ok((config.settings, policy))
}

/// Returns the host's default limits, with the memory that a sandbox with these settings gets.
pub fn default_limits(store: &Store, settings: &Settings) -> Settings {
    let defaults = limits::defaults(store.path());
    Settings { memory: defaults.memory.map(|share| limits::memory_limit(settings, share)), ..defaults }
}

impl StoredSandbox {
    /// Replaces the sandbox's deadline, rules and notes, with immediate effect. Returns false if the new rules need a
    /// CA, which takes a restart, and the sandbox is at work.
    pub fn amend(&mut self, extensions: &'static dyn Extensions, service: Service) -> Result<bool> {
        self.occupy()?;
        let needs_restart = match self.ask(&SupervisorRequest::Amend(Box::new(service.clone())))? {
            Some((_, SupervisorReply::NeedsAuthority)) => {
                if self.stop_if_idle(extensions)?.is_none() {
                    return Ok(false);
                }
                true
            }
            // The supervisor has made the change, and has written the record.
            Some(_) => return Ok(true),
            None => {
                self.stop(Duration::ZERO)?;
                false
            }
        };
        self.record.launch.service = Some(service);
        self.sandbox.save_durably(&self.record)?;
        if needs_restart {
            self.restart(self.config_with_secrets(extensions, None)?, Restart::Unnoticed)?;
        }
        Ok(true)
    }

    /// Ends the sandbox's processes, if it has any, and starts it with the settings of `spec`.
    pub fn reboot(&mut self, extensions: &'static dyn Extensions, spec: ServedSandboxSpec) -> Result<()> {
        self.stop(Duration::ZERO)?;
        self.record.launch.flags = spec.flags;
        self.record.launch.service = Some(spec.service);
        self.restart(self.config_with_secrets(extensions, None)?, Restart::Asked)?;
        Ok(())
    }
}
