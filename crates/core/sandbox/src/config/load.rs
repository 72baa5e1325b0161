//! Gathers a [`Config`]: from the command line for a new sandbox, or from the record for one that starts again.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, text};
use gabion_jail::sys;
use gabion_policy::paths::{Anchors, is_within, normalize};
use gabion_policy::{Access, Isolation, Key, Settings, Source, VmAccel, WorkspaceMode, agent};
use gabion_store::{Launch, Record, SavedState, Store, StoredPath};
use gabion_view::{is_kept_variable, kept_variables};

use super::environment::{assignment, home, private_directories};
use super::files::{server_named, user_settings};
use super::{Config, Extensions, ProjectFile, SERVED_HOME, SandboxOptions};
use crate::messages::CarriedSecrets;

/// The limit on the generations below the sandbox that the user started.
const MAX_DEPTH: usize = 3;

impl Config {
    /// Gathers the settings of a new sandbox.
    pub fn load(
        store: &Store,
        extensions: &'static dyn Extensions,
        options: &SandboxOptions,
    ) -> Result<Self> {
        let current = std::env::current_dir().cannot("find the current directory")?;
        let workspace = match &options.workspace {
            Some(written) => {
                let path = Anchors { base: &current, home: &home() }.resolve(written);
                resolve_directory(&path)
                    .cannot_on("use the workspace", written)
                    .map_err(|error| error.fix("give --workspace a directory that exists"))?
            }
            None => current,
        };
        let mut config = Self::load_for_workspace(store, extensions, options, workspace)?;
        config.is_workspace_explicit = options.workspace.is_some();
        Ok(config)
    }

    /// Like [`Self::load`], for a workspace that is known already, and that need not exist.
    pub fn load_for_workspace(
        store: &Store,
        extensions: &'static dyn Extensions,
        options: &SandboxOptions,
        workspace: PathBuf,
    ) -> Result<Self> {
        let launch = Launch {
            flags: options.flags.iter().map(|(key, value)| (key.name().to_owned(), value.clone())).collect(),
            directory: std::env::current_dir().cannot("find the current directory")?,
            environment: kept_variables().iter().map(|(name, value)| assignment(name, value)).collect(),
            service: options.service.clone(),
            mcp_server: options.mcp_server.clone(),
            ..Launch::default()
        };
        let mut config = Self::from_launch(store, extensions, launch, workspace)?;
        if let Some(program) = &options.program {
            config.set_program(program);
        }
        if config.workspace.join(".gabion.toml").exists() {
            config.warnings.push(
                Error::new(".gabion.toml is not read, so none of its settings hold")
                    .fix("rename it to gabion.toml"),
            );
        }
        config.check_tier()?;
        if let Some(agent) = &options.signing_in {
            config.settings.agents = vec![agent.profile().name.clone()];
            config.agents.push(agent.clone());
            config.is_signing_in = true;
        } else {
            config.add_new_agents(store)?;
        }
        config.launch.resolved = config.resolve_shared_paths();
        Ok(config)
    }

    /// Adds the agent that the command's first word chooses, and records that word if it is a path.
    fn set_program(&mut self, program: &OsStr) {
        if let Some(name) = self.extensions.agent_for_command(program)
            && self.settings.agents.iter().all(|listed| *listed != name && listed != agent::NONE)
        {
            self.launch.flags.push((Key::Agent.name().to_owned(), name.clone()));
            self.settings.agents.push(name);
        }
        if program.as_bytes().contains(&b'/') {
            self.launch.program = Some(StoredPath(normalize(&self.workspace.join(program))));
        }
    }

    /// Pairs each host path that the settings name with where it leads now, so that a later start can tell whether a
    /// link has been put in its way.
    fn resolve_shared_paths(&self) -> Vec<(StoredPath, StoredPath)> {
        let mut paths: Vec<&PathBuf> = self.settings.mounts.iter().map(|mount| &mount.source).collect();
        paths.extend(&self.settings.show);
        for secret in &self.settings.secret_sources {
            // A sandbox cannot put a link in the way of a file outside the project, while tools that rotate keys do.
            if let Source::File(path) = &secret.source
                && is_within(path, &self.workspace)
            {
                paths.push(path);
            }
        }
        let mut resolved = Vec::new();
        for path in paths {
            if let Ok(real) = path.canonicalize() {
                resolved.push((StoredPath(path.clone()), StoredPath(real)));
            }
        }
        resolved
    }

    /// Gathers the settings of a sandbox that has run before. It also gives this process the variables that the
    /// sandbox was created with, and then the `carried` ones.
    pub(crate) fn for_restart(
        store: &Store,
        extensions: &'static dyn Extensions,
        record: &Record,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Self> {
        let launch = &record.launch;
        restore_environment(launch, carried)?;
        for (path, recorded) in &launch.resolved {
            check_leads_to(&path.0, &recorded.0)?;
        }
        check_leads_to(&record.workspace, &record.workspace)?;

        let mut config = Self::from_launch(store, extensions, launch.clone(), record.workspace.clone())?;
        if config.mode() < record.workspace_mode {
            return Err(Error::new(format!(
                "the sandbox's workspace mode is {}, and the settings now allow only {}",
                record.workspace_mode,
                config.mode()
            ))
            .fix("change gabion.toml or config.toml back, or run `gabion trust` if the file has changed"));
        }
        config.settings.workspace_mode = Some(record.workspace_mode);
        config.keep_tier(record.isolation, record.vm_accel);
        if launch.is_fork {
            config.settings.publish.clear();
        }
        config.image = record.image.clone();
        config.has_held_credentials = true;
        config.add_recorded_agents(store, carried)?;
        Ok(config)
    }

    /// Derives a child's settings from these. No settings file is read, because one that has changed since the parent's
    /// start must not give the child more.
    pub(crate) fn for_child(
        &self,
        store: &Store,
        launch: Launch,
        carried: Option<&CarriedSecrets>,
    ) -> Result<Self> {
        let settings = self.settings.for_child(&launch.flags)?;
        if settings.delegate == Some(true) && launch.ancestors.len() >= MAX_DEPTH {
            return Err(Error::new(format!(
                "--delegate is more than the parent has: children go {MAX_DEPTH} deep"
            ))
            .fix("leave it out"));
        }
        let mut child = Self {
            timeout_from_flag: settings.timeout,
            settings,
            workspace: self.workspace.clone(),
            home: self.home.clone(),
            private: self.private.clone(),
            launch,
            image: self.image.clone(),
            image_command: self.image_command.clone(),
            has_held_credentials: true,
            is_workspace_explicit: true,
            ..Self::empty(self.extensions)
        };
        child.add_recorded_agents(store, carried)?;
        // A variable can move an agent's server, and its key would follow.
        if let Some(binding) = child.bindings().find(|binding| self.bindings().all(|own| own != *binding)) {
            return Err(Error::new(format!("the secret {binding} is more than the parent has"))
                .fix("leave out the --env that moves the agent's server"));
        }
        Ok(child)
    }

    /// Adds the agents of a new sandbox, and records in the launch what was chosen for them.
    fn add_new_agents(&mut self, store: &Store) -> Result<()> {
        for name in self.settings.agents.iter().filter(|name| *name != agent::NONE) {
            self.agents.push(self.extensions.new_agent(store, name, &self.settings, &mut self.launch)?);
        }
        Ok(())
    }

    /// Adds the agents as the launch has recorded them.
    pub(crate) fn add_recorded_agents(
        &mut self,
        store: &Store,
        carried: Option<&CarriedSecrets>,
    ) -> Result<()> {
        for name in self.settings.agents.iter().filter(|name| *name != agent::NONE) {
            self.agents.push(self.extensions.recorded_agent(
                store,
                name,
                &self.settings,
                &self.launch,
                carried,
            )?);
        }
        Ok(())
    }

    /// Lays the launch's flags over the settings files as they are now.
    fn from_launch(
        store: &Store,
        extensions: &'static dyn Extensions,
        launch: Launch,
        workspace: PathBuf,
    ) -> Result<Self> {
        let home = home();
        let flags = parse_flags(&launch, &home)?;
        let (files, untrusted) = settings_from_files(store, &launch, &workspace, &home)?;
        let mut config = Self {
            timeout_from_files: files.timeout,
            timeout_from_flag: flags.timeout,
            settings: files.overlaid_with(flags),
            private: private_directories(store, &home),
            workspace,
            home,
            untrusted,
            launch,
            is_workspace_explicit: true,
            ..Self::empty(extensions)
        };
        config.add_service(store);
        Ok(config)
    }

    /// Adds what a served sandbox has beyond its flags, such as its volumes. It does nothing for any other sandbox.
    fn add_service(&mut self, store: &Store) {
        let Some(service) = &self.launch.service else { return };
        self.additions.is_served = true;
        if !self.capabilities().linux_programs {
            self.home = SERVED_HOME.into();
        }
        let Some(owner) = &service.owner else { return };
        for (id, target) in &service.volumes {
            let path = store.volume_path(owner, id);
            if path.exists() {
                self.additions.prepared_mounts.push((path, target.0.clone(), Access::ReadWrite));
            }
        }
    }

    /// Returns the default settings, whatever any file says.
    pub fn with_defaults(
        store: &Store,
        extensions: &'static dyn Extensions,
        workspace: &Path,
    ) -> Result<Self> {
        let workspace = workspace.canonicalize().cannot_on("use", workspace)?;
        let home = home();
        let private = private_directories(store, &home);
        Ok(Self { workspace, home, private, is_workspace_explicit: true, ..Self::empty(extensions) })
    }

    /// Keeps files that were written in the tier `isolation` behind walls that are at least as strong. Only a flag
    /// gives them weaker ones.
    fn keep_tier(&mut self, isolation: Isolation, accel: VmAccel) {
        if !self.has_flag(Key::Isolation) {
            // A tier that runs no Linux programs has commands that no other has.
            let tier = if isolation.capabilities().linux_programs {
                self.isolation().max(isolation)
            } else {
                isolation
            };
            self.settings.isolation = Some(tier);
        }
        if !self.has_flag(Key::VmAccel) && isolation.capabilities().virtual_processor {
            self.settings.vm_accel = Some(accel);
        }
    }

    /// Keeps a snapshot's tier, and the limits that its saved memory needs.
    pub fn keep_snapshot_settings(&mut self, saved: &SavedState) -> Result<()> {
        self.keep_tier(saved.isolation, saved.vm_accel);
        let Some(memory) = &saved.memory else { return Ok(()) };
        if self.launch.service.is_some() {
            return Ok(());
        }
        for (name, value) in &memory.limits {
            let key = Key::named(name)?;
            if !self.has_flag(key) {
                self.settings.set(key, value, Anchors { base: &self.workspace, home: &self.home })?;
                self.launch.flags.push((name.clone(), value.clone()));
            }
        }
        Ok(())
    }
}

/// Resolves the links in `path`, and checks that it is a directory that can be listed.
fn resolve_directory(path: &Path) -> io::Result<PathBuf> {
    let real = path.canonicalize()?;
    real.read_dir()?;
    Ok(real)
}

fn parse_flags(launch: &Launch, home: &Path) -> Result<Settings> {
    let mut flags = Settings::default();
    for (name, value) in &launch.flags {
        let anchors = Anchors { base: &launch.directory, home };
        flags.set(Key::named(name)?, value, anchors).map_err(|error| error.at(format!("--{name}")))?;
    }
    Ok(flags)
}

/// Merges the settings files that apply to a launch. Also returns the project's file if part of it was left out for
/// lack of trust.
fn settings_from_files(
    store: &Store,
    launch: &Launch,
    workspace: &Path,
    home: &Path,
) -> Result<(Settings, Option<ProjectFile>)> {
    let mut user = user_settings(workspace, home)?;
    let mut project_file = None;
    if launch.service.is_some() {
        user = narrowing_part(user);
    } else if let Some(name) = &launch.mcp_server {
        let server_settings = server_named(&user.mcp_servers, name)?.settings.clone();
        let mcp_servers = user.mcp_servers.clone();
        user = Settings { mcp_servers, ..narrowing_part(user).overlaid_with(server_settings) };
    } else {
        project_file = ProjectFile::find_with_user_settings(store, workspace, &user)?;
    }
    let (project, untrusted) = match project_file {
        None => (Settings::default(), None),
        Some(file) if file.widenings.is_empty() || store.trusts(&file.path, &file.content) => {
            (file.all_settings, None)
        }
        Some(file) => (file.narrowing_settings.clone(), Some(file)),
    };
    Ok((user.overlaid_with(project), untrusted))
}

/// Replaces the variables that a sandbox keeps with those of the launch, and then sets the `carried` ones.
fn restore_environment(launch: &Launch, carried: Option<&CarriedSecrets>) -> Result<()> {
    for (name, value) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| is_kept_variable(name, &value)) {
            sys::set_variable(&name, None).cannot("restore the environment")?;
        }
    }
    let carried_entries = carried.iter().flat_map(|carried| &carried.environment);
    for entry in launch.environment.iter().chain(carried_entries) {
        if let Some((name, value)) = text::assignment(entry) {
            sys::set_variable(name, Some(value)).cannot("restore the environment")?;
        }
    }
    Ok(())
}

/// Refuses a path that leads elsewhere than when the sandbox was created. A link that has appeared since may be a
/// sandbox's work.
fn check_leads_to(path: &Path, recorded: &Path) -> Result<()> {
    if let Ok(now) = path.canonicalize()
        && now != recorded
    {
        return Err(Error::new(format!("{} now leads to {}", text::path(path), text::path(&now)))
            .fix(format!("make it lead to {} again, or create a new sandbox", text::path(recorded))));
    }
    Ok(())
}

/// Returns those of the user's settings that also hold for a sandbox with no project: denials, limits, the tier and
/// the registries.
fn narrowing_part(user: Settings) -> Settings {
    Settings {
        deny: user.deny,
        mirrors: user.mirrors,
        insecure_registries: user.insecure_registries,
        layer_limit: user.layer_limit,
        memory: user.memory,
        cpus: user.cpus,
        pids: user.pids,
        disk: user.disk,
        isolation: user.isolation,
        vm_accel: user.vm_accel,
        workspace_mode: Some(WorkspaceMode::None),
        ..Settings::default()
    }
}
