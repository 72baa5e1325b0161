//! What happened in a git directory. Its files are never applied as they are: git on the host would then
//! run on metadata that the sandbox wrote.

use std::os::fd::BorrowedFd;
use std::path::Path;

use gabion_base::tree;
use gabion_policy::trusted_later;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Some branch, tag or stash is not as it is on the host.
    pub changed: bool,
    pub commits: usize,
}

/// Whether `path` is git's own bookkeeping, and not a hook or a setting.
pub(crate) fn is_bookkeeping(path: &Path) -> bool {
    let in_git = path.parent().is_some_and(|parent| parent.iter().any(trusted_later::is_git_directory));
    in_git
        && (trusted_later::reason(path).is_none()
            || path.extension().is_some_and(|ending| ending == "sample"))
}

impl History {
    /// Notes a changed file of the bookkeeping. The directories are those that hold it on either side.
    pub(crate) fn note(&mut self, path: &Path, ours: Option<BorrowedFd<'_>>, theirs: Option<BorrowedFd<'_>>) {
        const MAX_REFLOG: u64 = 64 << 20;
        self.changed |=
            path.iter().any(|part| part == "refs") || path.ends_with("HEAD") || path.ends_with("packed-refs");
        if path.ends_with("logs/HEAD") {
            let read = |directory: Option<BorrowedFd<'_>>| {
                let bytes = directory.and_then(|directory| tree::read(directory, "HEAD", MAX_REFLOG).ok());
                String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
            };
            let (ours, theirs) = (read(ours), read(theirs));
            let shared = ours.lines().zip(theirs.lines()).take_while(|(left, right)| left == right).count();
            let is_commit = |line: &&str| line.contains("\tcommit") && !line.contains("\tcommit (amend)");
            self.commits += ours.lines().skip(shared).filter(is_commit).count();
        }
    }
}
