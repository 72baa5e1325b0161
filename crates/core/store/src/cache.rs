//! The cache holds things that can be made again, such as surveys, large masks and the hosts of presets.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Context, Result, digest, tree};
use rustix::fs::{self, FlockOperation, Mode, RenameFlags};

use crate::Store;

/// A directory of the cache, locked so that it stays for as long as this value does. A sandbox may have it as a layer.
pub struct CachedDirectory {
    pub path: PathBuf,
    directory: OwnedFd,
}

impl CachedDirectory {
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            path: self.path.clone(),
            directory: self.directory.try_clone().cannot_on("open", &self.path)?,
        })
    }
}

impl AsFd for CachedDirectory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// A temporary directory and the lock that keeps housekeeping away from it. Dropping the value deletes the directory.
pub struct ScratchDirectory(pub PathBuf, #[allow(dead_code)] OwnedFd);

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        let _ = crate::Discarded(std::mem::take(&mut self.0)).delete();
    }
}

fn short_digest(key: &[u8]) -> String {
    digest(key)[..32].to_owned()
}

/// Returns how the names of a slot's directories start.
fn slot_prefix(slot: &[u8]) -> String {
    format!("mask-{}-", short_digest(slot))
}

fn key_of_this_boot(key: &[u8]) -> Vec<u8> {
    [crate::boot_id().as_bytes(), key].concat()
}

impl Store {
    /// Returns the path of the cache's file of this `kind` for `key`. The file need not exist.
    pub fn cache_file(&self, kind: &str, key: &[u8]) -> PathBuf {
        self.root.join(format!("cache/{kind}-{}", short_digest(key)))
    }

    /// Returns the directory with the kernel for microVMs, their saved boots, and the copies of this program that other
    /// kernels start.
    pub fn machines(&self) -> Result<PathBuf> {
        self.ensure_directory("machines")
    }

    /// Returns the directory with the runtimes of the wasm tier, and compiled code.
    pub fn wasm(&self) -> Result<PathBuf> {
        self.ensure_directory("wasm")
    }

    fn ensure_directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        std::fs::create_dir_all(&path).cannot_on("make", &path)?;
        path.canonicalize().cannot_on("use", &path)
    }

    /// Makes an empty temporary directory.
    pub fn scratch(&self) -> Result<ScratchDirectory> {
        let path = self.root.join(format!("cache/scratch-{}", crate::unique_id()));
        fs::mkdir(&path, Mode::RWXU).cannot_on("make", &path)?;
        let lock = crate::lock(&path, FlockOperation::LockShared).cannot_on("make", &path)?;
        Ok(ScratchDirectory(path, lock))
    }

    /// Returns the directory for `key`, which `fill` writes if the cache lacks it. A new directory replaces the unused
    /// ones of the same `slot`.
    pub fn cached_directory(
        &self,
        slot: &[u8],
        key: &[u8],
        fill: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<CachedDirectory> {
        self.find_or_fill(slot, key, |directory| {
            fill(directory)?;
            // A mask that lost a whiteout in a crash would show a secret.
            fs::syncfs(directory).cannot_on("sync", &self.root)
        })
    }

    /// Like [`Self::cached_directory`], but it does not wait for the disk. The directory is therefore not used after a reboot.
    pub fn directory_of_this_boot(
        &self,
        slot: &[u8],
        key: &[u8],
        fill: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<CachedDirectory> {
        self.find_or_fill(slot, &key_of_this_boot(key), fill)
    }

    /// Returns the directory that [`Self::directory_of_this_boot`] has made, if it is still there.
    pub fn find_directory_of_this_boot(&self, slot: &[u8], key: &[u8]) -> Option<CachedDirectory> {
        let path =
            self.root.join(format!("cache/{}{}", slot_prefix(slot), short_digest(&key_of_this_boot(key))));
        let directory = crate::lock(&path, FlockOperation::LockShared).ok()?;
        Some(CachedDirectory { path, directory })
    }

    fn find_or_fill(
        &self,
        slot: &[u8],
        key: &[u8],
        fill: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<CachedDirectory> {
        let prefix = slot_prefix(slot);
        let path = self.root.join(format!("cache/{prefix}{}", short_digest(key)));
        if let Ok(directory) = crate::lock(&path, FlockOperation::LockShared) {
            return Ok(CachedDirectory { path, directory });
        }
        self.clean_cache(|name, _| name.starts_with(&prefix));
        let draft = self.root.join(format!("cache/{prefix}draft-{}", crate::unique_id()));
        fs::mkdir(&draft, Mode::RWXU).cannot_on("make", &draft)?;
        let directory = tree::open_root(&draft).cannot_on("open", &draft)?;
        fs::flock(&directory, FlockOperation::LockShared).cannot_on("lock", &draft)?;
        fill(directory.as_fd())?;
        // If another process was quicker, the draft serves this sandbox as well.
        let published = fs::renameat_with(fs::CWD, &draft, fs::CWD, &path, RenameFlags::NOREPLACE).is_ok();
        Ok(CachedDirectory { path: if published { path } else { draft }, directory })
    }

    /// Removes the entries that `is_stale` picks by name and age, unless they are in use.
    pub fn clean_cache(&self, is_stale: impl Fn(&str, Duration) -> bool) {
        for name in crate::names_in(&self.root.join("cache")) {
            let path = self.root.join("cache").join(&name);
            if !is_stale(&name, crate::age(&path).unwrap_or_default()) {
                continue;
            }
            if std::fs::remove_file(&path).is_ok() {
                continue;
            }
            // A directory is in use while anyone has a lock on it.
            if let Ok(_lock) = crate::lock(&path, FlockOperation::NonBlockingLockExclusive)
                && let Ok(discarded) = self.discard(&path)
            {
                let _ = discarded.delete();
            }
        }
    }
}
