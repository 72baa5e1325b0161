//! Fetches the git repository of an `ADD`.
//!
//! An image need not have git, so this uses the host's. It runs that in a sandbox, since a stranger's server chooses all
//! that git parses, and the addresses of submodules and redirects. The build's network rules and secrets then apply as
//! they do to a `RUN`. No git outside a sandbox ever reads the result.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text, tree};
use gabion_image::dockerfile::CopySource;
use gabion_jail::Identity;
use gabion_policy::Access;
use gabion_sandbox::supervisor::Afterwards;
use gabion_store::{RootFilesystem, Stack};

use super::Builder;
use super::git_url::GitSource;

const SCRIPT: &str = include_str!("clone.sh");
/// Where the sandbox has the directory that git writes to.
const CLONE_PATH: &str = "/clone";
/// The script's exit status if the commit is not the one that the checksum names.
const WRONG_COMMIT: i32 = 65;
/// A shell's exit status for a program that is missing.
const NOT_FOUND: i32 = 127;

impl Builder<'_> {
    /// Checks out `source` into the new directory `to`, and opens that as a tree to copy from.
    pub(super) fn clone_repository(&mut self, source: &GitSource, to: &Path) -> Result<CopySource> {
        std::fs::create_dir(to).cannot_on("make", to)?;
        // When root starts a sandbox, the workload has other ids on the host.
        if let Some(ids) = Identity::for_caller()?.remapped {
            std::os::unix::fs::chown(to, Some(ids.uid), Some(ids.gid)).cannot_on("make", to)?;
        }
        self.configure_git_sandbox(source, to);
        let summary = self.run_to_end(Afterwards::Remove);
        self.run.directory = None;
        let summary = summary?;

        let remote = text::escape(&source.remote);
        match i32::from(summary.code) {
            0 if summary.error.is_none() => {}
            WRONG_COMMIT => {
                return Err(Error::new(format!("the commit of {remote} is not {}", source.checksum))
                    .fix("find out why it has changed"));
            }
            NOT_FOUND => {
                return Err(Error::new("ADD of a repository needs git on this machine").fix("install git"));
            }
            _ => return Err(self.describe_failure("git", summary).at(format!("cannot fetch {remote}"))),
        }
        let root = RootFilesystem::new(Stack::new([tree::open_root(to).cannot_on("read", to)?]));
        let subdirectory = Path::new(&source.subdirectory);
        if !root.resolve(subdirectory).is_ok_and(|real| root.is_directory(&real)) {
            return Err(Error::new(format!("{remote} has no directory {}", text::path(subdirectory))));
        }
        Ok(CopySource::new(root, IdMap::Single))
    }

    /// Gives the sandbox the host's tools, the directory `to`, and the command.
    fn configure_git_sandbox(&mut self, source: &GitSource, to: &Path) {
        let config = &mut self.run.config;
        config.image = None;
        config.build_base = None;
        config.additions.prepared_mounts = vec![(to.to_owned(), CLONE_PATH.into(), Access::ReadWrite)];
        config.additions.variables = vec![
            ("GIT_ALLOW_PROTOCOL".to_owned(), "git:http:https".to_owned()),
            ("GIT_TERMINAL_PROMPT".to_owned(), "0".to_owned()),
        ];
        let command = [
            "/bin/sh",
            "-c",
            SCRIPT,
            "ADD",
            &source.remote,
            &source.reference,
            &source.checksum,
            &source.keeps_git_directory.to_string(),
            &source.has_submodules.to_string(),
        ];
        self.run.command = command.iter().map(OsString::from).collect();
        self.run.directory = Some(PathBuf::from(CLONE_PATH));
    }
}
