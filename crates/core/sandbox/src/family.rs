//! Child sandboxes. To the host each is a sandbox like any other, whose record names its ancestors.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Error, Result, text};
use gabion_policy::{Key, WorkspaceMode};
use gabion_store::{Ancestor, FAMILY_DIRECTORY, Launch, names_in};
use gabion_view::WORKSPACE;

use crate::config::Config;
pub use crate::config::Parent;
use crate::messages::{CarriedSecrets, Started};
use crate::sandboxes::StoredSandbox;
use crate::sandboxes::relatives::{MAX_CHILDREN, descendants};
use crate::supervisor::{Past, Restart, Run};
use crate::{garbage, saving};

/// The limit on all descendants of the sandbox that the user started.
const MAX_DESCENDANTS: usize = 64;

impl Parent<'_> {
    /// Returns the path of the project inside the sandbox.
    pub fn project(&self) -> &Path {
        if self.config.image.is_some() { Path::new(WORKSPACE) } else { &self.config.workspace }
    }

    pub fn descendants(&self) -> Vec<StoredSandbox> {
        descendants(self.store, self.id)
    }

    /// Returns whether `typed` stands for the sandbox `name`. A child's name starts with its parent's, which the parent
    /// may leave out.
    fn matches_name(&self, typed: &str, name: &str) -> bool {
        name == typed || name == format!("{}.{typed}", self.name)
    }

    fn is_parent_of(&self, descendant: &StoredSandbox) -> bool {
        descendant.record.ancestors()[0].id == self.id
    }

    fn no_such_child(&self, typed: &str) -> Error {
        Error::new(format!("{} has no child called {}", self.name, text::escape(typed)))
            .fix("list them with: gabion ls")
    }

    /// Finds a descendant of any generation by its name.
    pub fn descendant(&self, typed: &str) -> Result<StoredSandbox> {
        let found =
            self.descendants().into_iter().rfind(|stored| self.matches_name(typed, &stored.sandbox.name));
        found.ok_or_else(|| self.no_such_child(typed))
    }

    /// Finds a direct child by its name, or with no name the latest one.
    pub fn child(&self, typed: Option<&str>) -> Result<StoredSandbox> {
        let is_wanted = |stored: &StoredSandbox| {
            self.is_parent_of(stored)
                && typed.is_none_or(|typed| self.matches_name(typed, &stored.sandbox.name))
        };
        if let Some(child) = self.descendants().into_iter().rfind(is_wanted) {
            return Ok(child);
        }
        let Some(typed) = typed else { return Err(Error::new(format!("{} has no child", self.name))) };
        if let Ok(descendant) = self.descendant(typed)
            && let Some(parent) = descendant.parent()
        {
            let name = &descendant.sandbox.name;
            return Err(Error::new(format!("{name} is a child of {parent}, which alone can do that")));
        }
        Err(self.no_such_child(typed))
    }

    /// Returns the id under which a descendant has its log, even if it has gone. With no name, it takes the latest one.
    pub fn descendant_log_id(&self, typed: Option<&str>) -> Result<String> {
        let files = names_in(&self.store.sandbox(self.name)?.path().join(FAMILY_DIRECTORY));
        let logs = files.iter().filter_map(|file| file.strip_suffix(".jsonl")?.split_once('.'));
        let latest = logs
            .filter(|(id, name)| typed.is_none_or(|typed| *id == typed || self.matches_name(typed, name)))
            .max();
        match latest {
            Some((id, _)) => Ok(id.to_owned()),
            None => Err(self.no_such_child(typed.unwrap_or("anything"))),
        }
    }

    /// Refuses another child if the parent or its family has too many already.
    fn check_family_size(&self) -> Result<()> {
        let name = self.name;
        let root_id = self.config.launch.ancestors.last().map_or(self.id, |root| &root.id);
        let family = descendants(self.store, root_id);
        let children = family.iter().filter(|stored| self.is_parent_of(stored)).count();
        let message = if children >= MAX_CHILDREN {
            format!("{name} has {MAX_CHILDREN} children, which is the limit")
        } else if family.len() >= MAX_DESCENDANTS {
            format!("{name}'s family has {MAX_DESCENDANTS} sandboxes, which is the limit")
        } else {
            return Ok(());
        };
        Err(Error::new(message).fix("remove one: gabion rm --force NAME"))
    }

    /// Returns a child's settings, with the values of its secrets taken from the parent's.
    fn child_config(&self, launch: Launch) -> Result<Config> {
        let without_logins = self.config.secrets.iter().filter(|secret| secret.login.is_none());
        let carried = CarriedSecrets {
            secrets: without_logins.map(|secret| (secret.name.clone(), secret.value.clone())).collect(),
            ..CarriedSecrets::default()
        };
        let config = self.config.for_child(self.store, launch, Some(&carried))?;
        let mut config = config.resolve_secrets(self.store, Some(&carried))?;
        // The child cannot send the parent's other secrets, and a server that echoes one must not reveal it either.
        let others: Vec<_> =
            self.config.secrets.iter().filter(|secret| config.secret(&secret.name).is_none()).collect();
        for secret in others {
            config.secrets.push(gabion_net::Secret { login: None, ..secret.clone() });
        }
        Ok(config)
    }

    /// Prepares a lasting child with the parent's files as they are now. The parent is paused meanwhile.
    pub fn new_child(
        &self,
        name: Option<&str>,
        mut flags: Vec<(String, String)>,
        program: Option<&OsString>,
        directory: Option<PathBuf>,
    ) -> Result<(Run, gabion_store::Lease)> {
        let name = match name {
            Some(name) => Some(self.free_child_name(name)?),
            None => None,
        };
        if let Some(agent) = program.and_then(|program| self.config.extensions.agent_for_command(program))
            && self.config.settings.agents.contains(&agent)
            && flags.iter().all(|(key, _)| key != Key::Agent.name())
        {
            flags.push((Key::Agent.name().to_owned(), agent));
        }
        let parent_launch = &self.config.launch;
        let mut ancestors = vec![Ancestor { name: self.name.to_owned(), id: self.id.to_owned() }];
        ancestors.extend_from_slice(&parent_launch.ancestors);
        let config =
            self.child_config(Launch { flags, ancestors, mcp_server: None, ..parent_launch.clone() })?;

        garbage::collect_layers(self.store, self.config.extensions);
        let mut stored = StoredSandbox::open(self.store, self.name)?;
        let lease = self.store.lease_layers()?;
        stored.occupy()?;
        self.check_family_size()?;
        let saved =
            saving::fit_to_workspace(stored.save_for_child(&lease)?, &config.workspace, config.mode())?;
        let mut directory = directory.or(parent_launch.workdir.clone().map(|path| path.0));
        if config.mode() == WorkspaceMode::None
            && directory.as_ref().is_some_and(|path| path.starts_with(self.project()))
        {
            directory = None;
        }
        Ok((Run::lasting(config, name, directory, Past::Saved(Box::new(saved))), lease))
    }

    /// Returns the full name of a child that the parent calls `name`, and refuses one that is invalid or taken.
    fn free_child_name(&self, name: &str) -> Result<String> {
        gabion_store::check_name(name)?;
        let full_name = format!("{}.{name}", self.name);
        self.store.check_free(&full_name)?;
        Ok(full_name)
    }

    /// Starts a stopped child, or returns `None` if it is running already.
    pub fn start_again(&self, child: &mut StoredSandbox) -> Result<Option<Started>> {
        child.occupy()?;
        if child.status()?.is_some() {
            return Ok(None);
        }
        let config = self.child_config(child.record.launch.clone())?;
        child.stop(Duration::ZERO)?;
        let (_, started) = child.restart(config, Restart::Asked)?;
        Ok(Some(started))
    }
}
