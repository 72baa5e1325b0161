//! The host, as presets see it. Nothing that a project or a sandbox may have written is run or taken for a tool.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gabion_policy::paths::is_within;
use gabion_policy::{Access, WorkspaceMode};

use super::system::System;
use crate::config::{Config, PROJECT_FILE};

/// A program that has not ended by then is killed.
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct HostSystem<'a> {
    pub config: &'a Config,
}

/// Whether `path` lies in one of `directories`, as it is written or where its links lead.
fn is_in_any(path: &Path, directories: &[&Path]) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let real_path = real(path);
    directories.iter().any(|directory| is_within(path, directory) || is_within(&real_path, &real(directory)))
}

impl HostSystem<'_> {
    /// Returns the workspace and each project above it, unless they hold the whole home directory.
    fn project_directories(&self) -> Vec<&Path> {
        let Config { workspace, home, .. } = self.config;
        let mut directories = Vec::new();
        for directory in workspace.ancestors() {
            if is_within(home, directory) {
                break;
            }
            let has_mark = [".git", PROJECT_FILE].iter().any(|mark| directory.join(mark).exists());
            if directory == workspace || has_mark {
                directories.push(directory);
            }
        }
        directories
    }

    /// Whether a sandbox, or whoever wrote the project, may have put a file at `path`.
    fn is_untrusted(&self, path: &Path) -> bool {
        let mut directories = self.project_directories();
        if self.config.mode() == WorkspaceMode::Live {
            directories.push(&self.config.workspace);
        }
        for mount in &self.config.settings.mounts {
            if mount.access == Access::ReadWrite {
                directories.push(&mount.source);
            }
        }
        is_in_any(path, &directories)
    }

    /// Returns the directories of `PATH`, without those that are untrusted.
    fn search_path(&self) -> Vec<PathBuf> {
        let directories = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&directories)
            .filter(|path| path.is_absolute() && !self.is_untrusted(path))
            .collect()
    }
}

impl System for HostSystem<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|value| !value.is_empty())
    }

    fn home(&self) -> &Path {
        &self.config.home
    }

    fn is_in_project(&self, path: &Path) -> bool {
        is_in_any(path, &self.project_directories())
    }

    fn read_bytes(&self, path: &Path, limit: u64) -> Vec<u8> {
        match path.metadata() {
            Ok(metadata) if metadata.is_file() && metadata.len() <= limit => {
                std::fs::read(path).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    fn names(&self, directory: &Path) -> Vec<OsString> {
        let Ok(entries) = directory.read_dir() else { return Vec::new() };
        entries.flatten().map(|entry| entry.file_name()).collect()
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok()
    }

    fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut candidates = self.search_path().into_iter().map(|directory| directory.join(name));
        candidates.find(|path| path.is_file() && !self.is_untrusted(path))
    }

    fn program_version(&self, path: &Path) -> Option<String> {
        let metadata = path.metadata().ok()?;
        Some(format!("{} {}.{}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
    }

    fn run(&self, program: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Option<String> {
        let mut command = Command::new(self.find_program(program)?);
        command.args(arguments).envs(variables.iter().copied());
        command.env("PATH", std::env::join_paths(self.search_path()).ok()?);
        // In the project's directory, the project's settings would have a say.
        command.current_dir("/");
        // A program that tries to prompt at the terminal stops its process group, which must not be the supervisor's.
        command.process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());

        // The answers are short enough for the pipe to hold them until the program has ended.
        let mut child = command.spawn().ok()?;
        let began = Instant::now();
        while child.try_wait().ok()?.is_none() {
            if began.elapsed() > TIMEOUT {
                child.kill().ok()?;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        let mut output = String::new();
        child.stdout.take()?.read_to_string(&mut output).ok()?;
        Some(output)
    }
}
