//! Runs a package manager of the host, to ask it for its defaults.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gabion_policy::paths::is_within;
use gabion_policy::{Access, WorkspaceMode};
use gabion_store::Store;

use crate::config::{Config, PROJECT_FILE};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Tools<'a> {
    pub store: &'a Store,
    pub config: &'a Config,
    /// Whether a tool may use the network to find out. It may when the user has named its preset.
    pub may_fetch: bool,
}

impl Tools<'_> {
    /// Whether a sandbox, or whoever wrote the project, may have put this there.
    fn is_untrusted(&self, path: &Path) -> bool {
        let Config { workspace, home, settings, .. } = self.config;
        let is_project = |above: &&Path| {
            above == workspace || [".git", PROJECT_FILE].iter().any(|mark| above.join(mark).exists())
        };
        let projects = workspace.ancestors().take_while(|above| !is_within(home, above)).filter(is_project);
        let live = if self.config.mode() == WorkspaceMode::Live { Some(workspace.as_path()) } else { None };
        let mounts = settings
            .mounts
            .iter()
            .filter(|mount| mount.access == Access::ReadWrite)
            .map(|mount| mount.source.as_path());
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        projects
            .chain(live)
            .chain(mounts)
            .any(|root| is_within(path, root) || is_within(&real(path), &real(root)))
    }

    /// Nothing untrusted ever runs out here.
    fn search_path(&self) -> Vec<PathBuf> {
        let directories = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&directories)
            .filter(|path| path.is_absolute() && !self.is_untrusted(path))
            .collect()
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        let mut candidates = self.search_path().into_iter().map(|directory| directory.join(name));
        candidates.find(|path| path.is_file() && !self.is_untrusted(path))
    }

    /// Away from the project, whose settings must have no say.
    pub fn command(&self, name: &str) -> Option<Command> {
        let mut command = Command::new(self.find(name)?);
        command.env("PATH", std::env::join_paths(self.search_path()).ok()?).current_dir("/");
        // If it tries to prompt at the terminal, it must not stop the supervisor too.
        command.process_group(0);
        Some(command)
    }

    /// The short answer of a program, remembered for as long as the program stays the same.
    pub fn remembered(
        &self,
        name: &str,
        context: &str,
        ask: impl FnOnce(Command) -> Option<String>,
    ) -> Option<String> {
        let about = self.find(name)?.metadata().ok()?;
        let key = format!("{name} {} {} {context}", about.ino(), about.ctime());
        let cache_file = self.store.cache_file("preset", key.as_bytes());
        if let Ok(answer) = std::fs::read_to_string(&cache_file)
            && !answer.is_empty()
        {
            return Some(answer);
        }
        let answer = gabion_survey::scrub::scrub_urls(&ask(self.command(name)?)?);
        if !answer.contains("://") {
            return None;
        }
        let _ = gabion_store::write_atomically(&cache_file, answer.as_bytes());
        Some(answer)
    }
}

/// What the command printed, whether or not it succeeded.
pub(super) fn output(command: &mut Command) -> Option<String> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let began = Instant::now();
    while child.try_wait().ok()?.is_none() {
        if began.elapsed() > TIMEOUT {
            child.kill().ok()?;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    String::from_utf8(child.wait_with_output().ok()?.stdout).ok()
}
