//! The settings of one sandbox. Flags override the project's file, which overrides the user's.
//!
//! This module has [`Config`] and the checks on it. [`load`] gathers one for a new sandbox or for a restart, [`files`]
//! reads the settings files, and [`environment`] reads what Gabion's own environment says. [`extensions`] and [`agent`]
//! have the traits through which a sandbox reaches the crates above this one.

mod agent;
mod environment;
mod extensions;
mod files;
mod load;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Error, Result, text};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_net::Secret;
use gabion_policy::paths::is_within;
use gabion_policy::{Capabilities, Isolation, Key, Settings, WorkspaceMode};
use gabion_store::{AtDeadline, Launch, SandboxImage, Service, Store};
use gabion_tier::Tier;
use gabion_view::{Additions, PriorState, Request};
use std::sync::Arc;

use crate::limits;
pub use agent::{Agent, BROWSER_INSIDE};
pub use environment::{assignment, home, user_directory};
pub(crate) use environment::{carried_variables, real_home};
pub use extensions::{Extensions, Parent};
pub use files::{PROJECT_FILE, ProjectFile, read_settings_file, server_named};

/// The `sudo` of the server's sandboxes, which `build.rs` compiles.
pub static SUDO: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sudo"));
/// The home directory in the server's sandboxes.
pub const SERVED_HOME: &str = "/home/user";

/// What the command line says about a new sandbox.
#[derive(Clone, Default)]
pub struct SandboxOptions {
    /// The project's directory, if it is not the current one.
    pub workspace: Option<PathBuf>,
    pub flags: Vec<(Key, String)>,
    /// The first word of the command, which may choose an agent.
    pub program: Option<OsString>,
    /// What the server adds, if the sandbox is one of `gabion serve`.
    pub service: Option<Service>,
    /// The MCP server of `config.toml` that the sandbox runs, if it runs one.
    pub mcp_server: Option<String>,
    /// The agent that will sign in, if the sandbox is for `gabion login`.
    pub signing_in: Option<Arc<dyn Agent>>,
}

/// All that decides how a sandbox starts: its merged settings, its agents, its image and its secrets.
pub struct Config {
    pub extensions: &'static dyn Extensions,
    pub settings: Settings,
    /// The project's directory, as a path with no symbolic link in it.
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// The directories of Gabion's own state and settings.
    pub private: Vec<PathBuf>,
    /// The project's file, if part of it waits for `gabion trust`.
    pub untrusted: Option<ProjectFile>,
    /// What a later start needs in order to arrive at the same settings.
    pub launch: Launch,
    pub agents: Vec<Arc<dyn Agent>>,
    /// What to tell the user before the start, even when quiet.
    pub warnings: Vec<Error>,
    /// What to tell the user in the banner.
    pub notes: Vec<String>,
    /// Without an image, the sandbox has the host's tools.
    pub image: Option<SandboxImage>,
    pub image_command: ImageCommand,
    /// What the image was before the build under way added to it.
    pub build_base: Option<BuildBase>,
    /// Whether the sandbox is a step of a build that has asked for no network.
    pub is_offline: bool,
    /// The values of the secrets, which [`Self::resolve_secrets`] fills in.
    pub secrets: Vec<Secret>,
    /// What the secrets, the agents and the server add to the sandbox's view.
    pub additions: Additions,
    /// Whether this process has had a credential anywhere but in its first environment.
    pub has_held_credentials: bool,
    /// Whether somebody chose the workspace, so that it is not merely the current directory.
    pub(crate) is_workspace_explicit: bool,
    /// Whether the sandbox is for `gabion login`, and runs nothing but the agent's own login.
    pub is_signing_in: bool,
    /// The timeout of the settings files, which applies to each command of a lasting sandbox.
    pub(crate) timeout_from_files: Option<Duration>,
    /// The timeout of the flag, which applies to the whole sandbox.
    pub(crate) timeout_from_flag: Option<Duration>,
}

/// The image that a stage of a build started from.
#[derive(Clone)]
pub struct BuildBase {
    /// The ids of its unpacked layers, topmost first.
    pub layers: Vec<String>,
    pub environment: Vec<String>,
}

/// What an image says is to be run.
#[derive(Clone, Default)]
pub struct ImageCommand {
    pub entrypoint: Vec<String>,
    /// The words that follow the entry point, unless the user gives others.
    pub arguments: Vec<String>,
}

impl Config {
    /// Returns the default settings, with no project and no home directory.
    pub fn empty(extensions: &'static dyn Extensions) -> Self {
        Self {
            extensions,
            settings: Settings::default(),
            workspace: PathBuf::new(),
            home: PathBuf::new(),
            private: Vec::new(),
            untrusted: None,
            launch: Launch::default(),
            agents: Vec::new(),
            warnings: Vec::new(),
            notes: Vec::new(),
            image: None,
            image_command: ImageCommand::default(),
            build_base: None,
            is_offline: false,
            secrets: Vec::new(),
            additions: Additions::default(),
            has_held_credentials: false,
            is_workspace_explicit: false,
            is_signing_in: false,
            timeout_from_files: None,
            timeout_from_flag: None,
        }
    }

    pub fn tier(&self) -> &'static dyn Tier {
        self.extensions.tier(self.isolation())
    }

    pub fn capabilities(&self) -> Capabilities {
        self.isolation().capabilities()
    }

    /// Returns what a run starts. That is the entry point and then `words`, and the image stands in for what is not given.
    pub fn command(&self, entrypoint: Option<OsString>, words: Vec<OsString>) -> Result<Vec<OsString>> {
        let uses_image_arguments = words.is_empty() && entrypoint.is_none();
        let mut command: Vec<OsString> = match entrypoint {
            Some(program) => vec![program],
            None => self.image_command.entrypoint.iter().map(OsString::from).collect(),
        };
        // `--entrypoint ""` means that there is none.
        command.retain(|word| !word.is_empty());
        if uses_image_arguments {
            command.extend(self.image_command.arguments.iter().map(OsString::from));
        } else {
            command.extend(words);
        }
        if command.is_empty() {
            let message = match &self.image {
                Some(image) => format!("{} has no command of its own", image.name),
                None => "there is no command to run".to_owned(),
            };
            return Err(Error::new(message).fix("give one, as in: gabion run -- sh"));
        }
        Ok(command)
    }

    pub fn isolation(&self) -> Isolation {
        self.settings.isolation.unwrap_or_default()
    }

    pub fn mode(&self) -> WorkspaceMode {
        self.settings.workspace_mode.unwrap_or_default()
    }

    /// Returns whether a flag has set `key`, as opposed to a settings file.
    pub fn has_flag(&self, key: Key) -> bool {
        self.launch.flags.iter().any(|(name, _)| name == key.name())
    }

    /// Returns the timeout of a command that has no `--timeout` of its own.
    pub(crate) fn command_timeout(&self, is_attended: bool) -> Option<Duration> {
        match self.timeout_from_files {
            Some(timeout) => Some(timeout),
            None if is_attended => None,
            None => Some(limits::UNATTENDED_TIMEOUT),
        }
    }

    /// Describes the view that a new sandbox with these settings would get.
    pub fn view_request<'a>(
        &'a self,
        name: &'a str,
        identity: Identity,
        store: &'a Store,
        mounts: &'a MountTable,
    ) -> Request<'a> {
        Request {
            name,
            settings: &self.settings,
            workspace: &self.workspace,
            home: &self.home,
            private: &self.private,
            identity,
            store,
            mounts,
            past: PriorState::default(),
            image: self.image.as_ref(),
            additions: &self.additions,
            own_sudo: SUDO,
            authority: None,
        }
    }

    /// Returns the ids and the kernel that the sandbox runs with. If the sandbox has an image, this process can
    /// afterwards reach the files of all of the image's users.
    pub fn identity(&self) -> Result<Identity> {
        let identity = match &self.image {
            Some(image) => Identity::for_image(image.map, image.owner)?,
            None => Identity::for_caller()?,
        };
        Ok(Identity { kernel: self.tier().kernel(), ..identity })
    }

    /// Moves this process into a user namespace, in which it can read whatever the sandbox writes.
    pub fn enter_user_namespace(&self, is_wide: bool) -> Result<()> {
        match gabion_jail::enter_user_namespace(is_wide) {
            // A tier with no namespaces does without one, since what it writes stays open to its owner.
            Err(_) if !self.capabilities().namespaces => Ok(()),
            entered => entered,
        }
    }

    /// Turns a served sandbox's settings into those of the operator's own copy, which no key sees and no deadline ends.
    pub(crate) fn remove_owner(&mut self) {
        let Some(service) = &mut self.launch.service else { return };
        service.owner = None;
        service.at_deadline = AtDeadline::Nothing;
        service.volumes.clear();
        service.headers.clear();
        service.notes = Default::default();
        self.additions.prepared_mounts.clear();
    }

    /// Refuses settings with which no sandbox should start.
    pub fn check_before_start(&self) -> Result<()> {
        self.check_workspace()?;
        self.check_tier()?;
        self.check_grants()
    }

    /// Refuses settings that the tier cannot honour.
    pub fn check_tier(&self) -> Result<()> {
        let has_volumes = self.launch.service.as_ref().is_some_and(|service| !service.volumes.is_empty());
        gabion_tier::check_support(self.isolation(), &self.settings, self.image.is_some(), has_volumes)
    }

    /// Refuses a grant of an MCP server that `config.toml` does not have.
    pub(crate) fn check_grants(&self) -> Result<()> {
        for grant in &self.settings.mcp {
            server_named(&self.settings.mcp_servers, &grant.server)?;
        }
        Ok(())
    }

    /// Returns whether the user has started the sandbox, and not a parent, a client of the server or the MCP gateway.
    pub(crate) fn is_users_own(&self) -> bool {
        self.launch.service.is_none() && self.launch.ancestors.is_empty() && self.launch.mcp_server.is_none()
    }

    /// Returns whether the guest is to report what commands look for. Only the user can be told the outcome.
    pub(crate) fn is_traced(&self) -> bool {
        self.settings.trace == Some(true) && self.is_users_own()
    }

    /// Returns whether the sandbox may start children.
    pub(crate) fn delegates(&self) -> bool {
        self.settings.delegate == Some(true)
    }

    /// Refuses a workspace that holds the whole home directory, which is more likely an accident than a choice.
    pub fn check_workspace(&self) -> Result<()> {
        let home = self.home.canonicalize().unwrap_or_else(|_| self.home.clone());
        if self.is_workspace_explicit
            || self.mode() == WorkspaceMode::None
            || !is_within(&home, &self.workspace)
        {
            return Ok(());
        }
        let path = text::word(self.workspace.as_os_str().as_encoded_bytes());
        Err(Error::new(format!("the workspace would be {path}, with your whole home directory in it")).fix(format!(
            "change to a project first, or use --workspace-mode none; if you mean it, say --workspace {path}"
        )))
    }
}
