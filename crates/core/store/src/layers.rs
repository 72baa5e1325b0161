//! Layers are directories that never change, which sandboxes and snapshots share. A few layers are single files.
//! Nothing counts their users: a layer is removed once no record names it.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, tree};
use rustix::fs::{self, FlockOperation, Mode};
use rustix::io::Errno;

use crate::compose::{ComposeMethod, Composer};
use crate::record::{Area, Record, SavedState};
use crate::{Discarded, Sandbox, Stack, Store};

/// A lookup of a missing file asks every layer, so an area has no more layers than this.
pub const MAX_AREA_LAYERS: usize = 8;

/// A shared lock that keeps every layer from being removed. Hold it from making or finding a layer until a record names it.
pub struct Lease(#[allow(dead_code)] OwnedFd);

impl Store {
    pub fn layers_path(&self) -> PathBuf {
        self.root.join("layers")
    }

    pub fn layer_path(&self, id: &str) -> PathBuf {
        self.layers_path().join(id)
    }

    pub fn lease_layers(&self) -> Result<Lease> {
        crate::lock(&self.layers_path(), FlockOperation::LockShared)
            .map(Lease)
            .cannot_on("lock", self.layers_path())
    }

    /// Takes a lease for a saved state that was read without one, and checks that its layers are all still there.
    pub fn lease_saved_layers(&self, saved: &SavedState) -> Result<Lease> {
        let lease = self.lease_layers()?;
        let is_whole = saved.references().all(|id| self.layer_path(id).exists())
            && saved.baseline_layers().all(|id| self.baseline_layer(id).exists());
        if !is_whole {
            return Err(Error::new("the snapshot was removed or replaced just now").fix("try again"));
        }
        Ok(lease)
    }

    /// Opens an area's upper directory and its layers as one stack.
    pub fn stack(&self, sandbox: &Sandbox, area: &Area) -> Result<Stack> {
        let mut directories = Vec::new();
        if let Some(upper) = &area.upper {
            match tree::open_dir(sandbox, &upper.0) {
                // A tool's directory appears in the overlay that it shares only once it is written to.
                Err(Errno::NOENT) if area.layers.is_empty() => {}
                opened => directories.push(opened.cannot_on("read", sandbox.path().join(&upper.0))?),
            }
        }
        for id in &area.layers {
            directories.push(self.open_layer(id)?);
        }
        Ok(Stack::new(directories))
    }

    pub fn open_layer(&self, id: &str) -> Result<OwnedFd> {
        tree::open_root(&self.layer_path(id)).cannot_on("read", self.layer_path(id))
    }

    /// Makes a layer, has `fill` write it, and returns its id. The layer is not synced.
    pub fn make_layer(
        &self,
        _: &Lease,
        fill: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> Result<String> {
        let id = crate::unique_id();
        let path = self.layer_path(&id);
        let filled = match fs::mkdir(&path, Mode::RWXU).and_then(|()| tree::open_root(&path)) {
            Ok(layer) => fill(layer.as_fd()),
            Err(errno) => Err(errno.into()),
        };
        if let Err(error) = filled.cannot("save the sandbox's files") {
            // The layer is deleted in place, because on a full disk even the trash may have no room for it.
            let _ = Discarded(path).delete();
            return Err(
                error.fix("check the free space in the state directory; `gabion prune` may free some")
            );
        }
        Ok(id)
    }

    /// Writes what `stack` shows as one new layer, without the paths that `is_excluded` picks. Returns the layer's id.
    pub fn compose(
        &self,
        lease: &Lease,
        stack: &Stack,
        method: ComposeMethod<'_>,
        is_excluded: &dyn Fn(&Path) -> bool,
    ) -> Result<String> {
        self.make_layer(lease, |root| {
            // The value is built anew so that its borrow can be as short as that of `root`.
            let method = match method {
                ComposeMethod::Link => ComposeMethod::Link,
                ComposeMethod::Copy { earlier, made } => ComposeMethod::Copy { earlier, made },
            };
            Composer { root, method, is_excluded }.write_directory(stack, root, Path::new(""), false)
        })
    }

    /// Makes one layer that shows what `layers` show together, and that shares their files.
    pub fn merge(
        &self,
        lease: &Lease,
        layers: &[String],
        is_excluded: &dyn Fn(&Path) -> bool,
    ) -> Result<String> {
        let opened = layers.iter().map(|id| self.open_layer(id)).collect::<Result<Vec<_>>>()?;
        self.compose(lease, &Stack::new(opened), ComposeMethod::Link, is_excluded)
    }

    /// Keeps an area within [`MAX_AREA_LAYERS`]. The oldest layer is usually the largest, so it is left as it is.
    pub fn compact(&self, lease: &Lease, area: &mut Area) -> Result<()> {
        if let [newer @ .., oldest] = area.layers.as_slice()
            && area.layers.len() > MAX_AREA_LAYERS
        {
            area.layers = vec![self.merge(lease, newer, &|_| false)?, oldest.clone()];
        }
        Ok(())
    }

    /// Has `write` make a layer that is a single file, and returns its id.
    pub fn make_file_layer(&self, _: &Lease, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<String> {
        let id = crate::unique_id();
        write(&self.layer_path(&id)).cannot_on("write", self.layer_path(&id))?;
        Ok(id)
    }

    /// Turns a stopped sandbox's upper directories into layers, by renaming them.
    pub fn freeze(&self, _: &Lease, sandbox: &Sandbox, record: &mut Record) -> Result<()> {
        let mut frozen = record.clone();
        for area in &mut frozen.areas {
            let Some(upper) = area.upper.take() else { continue };
            let is_written = match tree::open_dir(sandbox, &upper.0).and_then(tree::entries) {
                Ok(entries) => !entries.is_empty(),
                Err(Errno::NOENT) => false,
                // The workload may have taken away the permissions of its own directory, which can still be moved.
                Err(Errno::ACCESS) => tree::stat(sandbox, &upper.0).err() != Some(Errno::NOENT),
                Err(errno) => return Err(errno).cannot_on("read", sandbox.path().join(&upper.0)),
            };
            if is_written {
                area.layers.insert(0, crate::unique_id());
                frozen.freezing.push((upper, area.layers[0].clone()));
            }
        }
        sandbox.save_durably(&frozen)?;
        *record = frozen;
        self.finish_freezing(sandbox, record)
    }

    /// Moves the directories that `record` lists as freezing. The record has been saved first, so that a kill between two
    /// renames loses nothing.
    pub fn finish_freezing(&self, sandbox: &Sandbox, record: &mut Record) -> Result<()> {
        for (upper, id) in &record.freezing {
            match fs::renameat(sandbox, &upper.0, fs::CWD, self.layer_path(id)) {
                Err(Errno::NOENT) => {}
                moved => moved.cannot_on("move", sandbox.path().join(&upper.0))?,
            }
        }
        // The list is cleared only now. Otherwise a record that was saved after an error would name layers that never come.
        record.freezing.clear();
        Ok(())
    }

    /// Takes a lock that keeps anyone from taking a lease. Returns `None` while a lease is held.
    pub fn exclude_leases(&self) -> Option<OwnedFd> {
        crate::lock(&self.layers_path(), FlockOperation::NonBlockingLockExclusive).ok()
    }

    /// Removes the layers that `in_use` does not name, and returns how many. `in_use` returns `None` when it is in doubt,
    /// and then nothing is removed.
    pub fn collect_layers(&self, in_use: impl FnOnce() -> Option<HashSet<String>>) -> usize {
        self.remove_unused_layers(&self.layers_path(), in_use)
    }

    pub(crate) fn remove_unused_layers(
        &self,
        directory: &Path,
        in_use: impl FnOnce() -> Option<HashSet<String>>,
    ) -> usize {
        let Some(lock) = self.exclude_leases() else {
            return 0;
        };
        let mut ids = crate::names_in(directory);
        if ids.is_empty() {
            return 0;
        }
        let Some(in_use) = in_use() else { return 0 };
        ids.retain(|id| !in_use.contains(id));
        // The layers are out of sight before anyone can take a lease.
        let mut discarded = Vec::new();
        for id in &ids {
            let path = directory.join(id);
            match self.discard(&path) {
                Ok(layer) => discarded.push(layer),
                // On a full disk the trash may have no room, so the layer is deleted in place.
                Err(_) => {
                    let _ = Discarded(path).delete();
                }
            }
        }
        drop(lock);
        for layer in discarded {
            let _ = layer.delete();
        }
        ids.len()
    }
}
