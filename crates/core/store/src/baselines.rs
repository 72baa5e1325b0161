//! The layers of baselines, and which baseline is each project's latest. The crate `baseline` fills them.
//!
//! Like other layers, they are kept for as long as a record names them, and a [`Lease`] covers them too.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, raw, tree};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::{Baseline, Discarded, Lease, Stack, Store};

/// Starts the name of the file in the cache that says which baseline is a project's latest.
pub const LATEST_BASELINE_PREFIX: &str = "baseline";
/// A layer has a file of this name once all of it has reached the disk.
const SYNCED_MARKER: &str = "synced";

/// The baseline that a project's next one is built on.
#[derive(Default, Serialize, Deserialize)]
pub struct LatestBaseline {
    /// The ids of its layers, topmost first, each with the cost of writing that layer.
    pub layers: Vec<(String, u64)>,
    /// The trees that were found too costly to copy.
    #[serde(with = "raw::list")]
    pub mounted: Vec<PathBuf>,
}

/// The content of a project's file in the cache.
#[derive(Serialize, Deserialize)]
struct LatestBaselineFile<T> {
    /// The boot in which the layers were last known to be whole.
    boot: String,
    latest: T,
}

/// The key includes the version of the rules for secrets, because a file that was copied under other rules has to be
/// searched again.
fn cache_key(roots: &[&Path]) -> Vec<u8> {
    let rules = gabion_policy::secrets::RULES_VERSION.to_be_bytes();
    roots.iter().map(|root| root.as_os_str().as_bytes()).chain([&rules[..]]).collect::<Vec<_>>().join(&0)
}

fn read_latest_file(path: &Path) -> Option<LatestBaselineFile<LatestBaseline>> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

impl Store {
    pub fn baselines_path(&self) -> PathBuf {
        self.root.join("baselines")
    }

    /// Returns the path of the layer with this id.
    pub fn baseline_layer(&self, id: &str) -> PathBuf {
        self.baselines_path().join(id)
    }

    /// Returns the directories, topmost first, that stand for the host's directory `root`. There are none if `root` is
    /// not one of the baseline's roots.
    pub fn baseline_directories(&self, baseline: &Baseline, root: &Path) -> Vec<PathBuf> {
        let Some(index) = baseline.roots.iter().position(|known| known.0 == root) else { return Vec::new() };
        baseline.layers.iter().map(|id| self.baseline_layer(id).join(index.to_string())).collect()
    }

    /// Opens each of the [`Self::baseline_directories`].
    pub fn open_baseline(&self, baseline: &Baseline, root: &Path) -> Result<Vec<OwnedFd>> {
        let directories = self.baseline_directories(baseline, root);
        directories.iter().map(|path| tree::open_root(path).cannot_on("read", path)).collect()
    }

    pub fn baseline_stack(&self, baseline: &Baseline, root: &Path) -> Result<Stack> {
        self.open_baseline(baseline, root).map(Stack::new)
    }

    /// Returns `None` if the project has no baseline, or if a crash of the machine may have damaged it.
    pub fn latest_baseline(&self, roots: &[&Path]) -> Option<LatestBaseline> {
        let LatestBaselineFile { boot, latest } =
            read_latest_file(&self.cache_file(LATEST_BASELINE_PREFIX, &cache_key(roots)))?;
        let is_synced = |(id, _): &(String, u64)| self.baseline_layer(id).join(SYNCED_MARKER).exists();
        if boot != crate::boot_id() && !latest.layers.iter().all(is_synced) {
            return None;
        }
        Some(latest)
    }

    pub fn set_latest_baseline(&self, roots: &[&Path], latest: &LatestBaseline) -> Result<()> {
        let path = self.cache_file(LATEST_BASELINE_PREFIX, &cache_key(roots));
        let bytes = serde_json::to_vec(&LatestBaselineFile { boot: crate::boot_id(), latest })
            .cannot_on("write", &path)?;
        crate::write_atomically(&path, &bytes).cannot_on("write", &path)?;
        Ok(())
    }

    /// Waits until no other process is adding to the project's baseline, and keeps the next one waiting.
    pub fn lock_latest_baseline(&self, roots: &[&Path]) -> Result<OwnedFd> {
        let path = self.cache_file("lock", &cache_key(roots));
        let flags = OFlags::RDONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = fs::open(&path, flags, Mode::RUSR | Mode::WUSR).cannot_on("lock", &path)?;
        rustix::io::retry_on_intr(|| fs::flock(&file, FlockOperation::LockExclusive))
            .cannot_on("lock", &path)?;
        Ok(file)
    }

    /// Makes a layer, has `fill` write it, and returns its id. If that fails, nothing of the layer is left.
    pub fn make_baseline_layer(&self, _: &Lease, fill: impl FnOnce(&Path) -> Result<()>) -> Result<String> {
        let id = crate::unique_id();
        let path = self.baseline_layer(&id);
        let filled = fs::mkdir(&path, Mode::RWXU).cannot_on("make", &path).and_then(|()| fill(&path));
        let Err(error) = filled else { return Ok(id) };
        let _ = Discarded(path).delete();
        if error.is_out_of_space() {
            return Err(error.fix("free some space where the state directory is; `gabion prune` may help"));
        }
        Err(error)
    }

    /// Waits until the baseline would survive a crash of the machine. That costs nothing if it has been done before.
    pub fn sync_baseline(&self, baseline: &Baseline) -> Result<()> {
        let mut markers: Vec<PathBuf> =
            baseline.layers.iter().map(|id| self.baseline_layer(id).join(SYNCED_MARKER)).collect();
        markers.retain(|marker| !marker.exists());
        if markers.is_empty() {
            return Ok(());
        }
        let path = self.baselines_path();
        tree::open_root(&path).and_then(fs::syncfs).cannot_on("sync", &path)?;
        for marker in &markers {
            std::fs::write(marker, "").cannot_on("write", marker)?;
        }
        Ok(())
    }

    /// Removes the layers that neither `in_use` nor a project's latest baseline names, and returns how many.
    pub fn collect_baselines(&self, in_use: impl FnOnce() -> Option<HashSet<String>>) -> usize {
        self.remove_unused_layers(&self.baselines_path(), || {
            let mut needed = in_use()?;
            let cache = self.root.join("cache");
            for name in
                crate::list(&cache).ok()?.iter().filter(|name| name.starts_with(LATEST_BASELINE_PREFIX))
            {
                if let Some(file) = read_latest_file(&cache.join(name)) {
                    needed.extend(file.latest.layers.into_iter().map(|(id, _)| id));
                }
            }
            Some(needed)
        })
    }
}
