//! What is kept for agents: the logins, which are the only secrets in the state directory, and the histories.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};
use rustix::fs::FlockOperation;

use crate::Store;

fn make_and_lock(path: &Path) -> Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).cannot_on("make", path)?;
    crate::lock(path, FlockOperation::LockExclusive).cannot_on("lock", path)
}

impl Store {
    pub fn histories(&self) -> PathBuf {
        self.root.join("histories")
    }

    pub fn make_history(&self, directory: &Path) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory).cannot_on("make", directory)
    }

    pub fn logins(&self) -> PathBuf {
        self.root.join("logins")
    }

    /// Returns the directory for a login that only its agent may hold. It exists once the user has agreed to that.
    pub fn inside_login(&self, agent: &str) -> PathBuf {
        self.logins().join("inside").join(agent)
    }

    /// Takes the lock that is held by whoever writes a login.
    pub fn lock_logins(&self) -> Result<OwnedFd> {
        make_and_lock(&self.logins())
    }

    /// Makes an empty directory for an agent to log in in, and returns it with its lock. Earlier ones that nobody has
    /// locked are removed.
    pub fn login_home(&self) -> Result<(PathBuf, OwnedFd)> {
        let _lock = self.lock_logins()?;
        let homes = crate::names_in(&self.logins()).into_iter().filter(|name| name.starts_with(".home-"));
        for earlier in homes.map(|name| self.logins().join(name)) {
            let is_abandoned = crate::lock(&earlier, FlockOperation::NonBlockingLockExclusive).is_ok();
            if is_abandoned && let Ok(discarded) = self.discard(&earlier) {
                let _ = discarded.delete();
            }
        }
        let home = self.logins().join(format!(".home-{}", crate::unique_id()));
        let home_lock = make_and_lock(&home)?;
        Ok((home, home_lock))
    }
}
