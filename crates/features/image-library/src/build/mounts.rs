//! Prepares the files and directories on the host that `RUN --mount` shares with a step.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Result, Time, entry, tree};
use gabion_image::Draft;
use gabion_image::dockerfile::{CopyInput, CopySource, CopyStep};
use gabion_policy::Access;
use gabion_policy::paths::below;
use gabion_store::{ImageDirectory, RootFilesystem};

use super::copy::fingerprint;
use super::mount_options::Mount;
use super::{Builder, empty_filesystem};

/// The name of a bind mount's copy in its draft. It is a part of the mount's fingerprint.
const COPY_NAME: &str = "copy";

/// A path on the host, its target in the sandbox, and the sandbox's access to it.
type PreparedMount = (PathBuf, PathBuf, Access);

/// Keeps a step's temporary directories, and its locks on caches, until it is dropped.
#[derive(Default)]
pub(super) struct MountGuard {
    drafts: Vec<Draft>,
    locks: BTreeMap<String, File>,
}

impl Builder<'_> {
    /// Returns a mount's part in the step's cache key. Only the files of a bind mount count.
    pub(super) fn mount_fingerprint(&self, mount: &Mount) -> Result<String> {
        let Mount::Bind { source, path, .. } = mount else { return Ok(String::new()) };
        fingerprint(&self.bind_copy(&empty_filesystem(), source, path))
    }

    /// Returns the copy that puts `path` of `source` at [`COPY_NAME`] in the empty filesystem `root`.
    fn bind_copy<'s>(&self, root: &'s RootFilesystem, source: &'s CopySource, path: &str) -> CopyStep<'s> {
        self.plain_copy(root, vec![CopyInput::Files(source, path.to_owned())], Path::new("/").join(COPY_NAME))
    }

    /// Adds `mounts` to the step's sandbox. The guard has to last as long as the step.
    pub(super) fn prepare_mounts(&mut self, mounts: &[Mount]) -> Result<MountGuard> {
        let images = &self.library.images;
        let mut guard = MountGuard::default();
        // Caches are locked in the order of their names, so that two builds cannot wait for each other.
        for name in cache_names(mounts) {
            guard.locks.insert(name.to_owned(), images.lock(name)?);
        }
        for mount in mounts {
            let draft = images.draft()?;
            if let Some(prepared) = self.prepare_mount(mount, &draft)? {
                self.run.config.additions.prepared_mounts.push(prepared);
            }
            guard.drafts.push(draft);
        }
        make_nested_mount_points(&self.run.config.additions.prepared_mounts).cannot("make a mount point")?;
        Ok(guard)
    }

    /// Returns `None` for a secret that is missing, or that is only a variable.
    fn prepare_mount(&mut self, mount: &Mount, draft: &Draft) -> Result<Option<PreparedMount>> {
        let temporary = draft.0.join("mount");
        match mount {
            Mount::Bind { source, path, target, access } => {
                self.copy_bound_files(source, path, &draft.0.join("archive"), &temporary)?;
                Ok(Some((temporary.join(COPY_NAME), target.clone(), *access)))
            }
            Mount::Cache { name, target, owner, mode, access } => {
                let path = self.prepare_cache(name, *owner, *mode)?;
                Ok(Some((path, target.clone(), *access)))
            }
            Mount::Tmpfs { target, access } => {
                make_directory(&temporary, Ids::ROOT, 0o1777, self.library.map)
                    .cannot_on("make", &temporary)?;
                Ok(Some((temporary, target.clone(), *access)))
            }
            Mount::Secret { placeholder, target, variable } => {
                let Some(placeholder) = placeholder else { return Ok(None) };
                if let Some(variable) = variable {
                    self.run.config.additions.variables.push((variable.clone(), placeholder.clone()));
                }
                let Some(target) = target else { return Ok(None) };
                Ok(Some(write_file_mount(&temporary, placeholder, target.clone())?))
            }
        }
    }

    /// Copies `path` of `source` into the new directory `to`, by way of the file `archive`.
    fn copy_bound_files(&self, source: &CopySource, path: &str, archive: &Path, to: &Path) -> Result<()> {
        let map = self.library.map;
        let empty = empty_filesystem();
        let mut file = BufWriter::new(File::create_new(archive).cannot_on("write", archive)?);
        self.bind_copy(&empty, source, path).write(&mut file, true)?;
        file.flush().cannot_on("write", archive)?;
        file.rewind().cannot_on("write", archive)?;
        let directory = make_directory(to, Ids::ROOT, 0o755, map).cannot_on("make", to)?;
        self.library.images.unpack_archive(file.get_ref(), &directory, &empty, map)?;
        Ok(())
    }

    /// Makes a cache's directory if it is missing, records that it is used now, and returns its path.
    fn prepare_cache(&self, name: &str, owner: Ids, mode: u32) -> Result<PathBuf> {
        let path = self.library.images.store.image_directory(ImageDirectory::Caches).join(name);
        let directory = match tree::open_root(&path) {
            Ok(directory) => directory,
            Err(_) => make_directory(&path, owner, mode, self.library.map).cannot_on("make", &path)?,
        };
        entry::set_time((directory.as_fd(), ".".as_ref()), Time::now()).cannot_on("use", &path)?;
        Ok(path)
    }
}

fn cache_names(mounts: &[Mount]) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for mount in mounts {
        if let Mount::Cache { name, .. } = mount {
            names.insert(name.as_str());
        }
    }
    names
}

/// Makes and opens a directory that belongs to `owner` inside the sandbox.
fn make_directory(path: &Path, owner: Ids, mode: u32, map: IdMap) -> io::Result<OwnedFd> {
    std::fs::create_dir(path)?;
    let directory = tree::open_root(path)?;
    let Ids { uid, gid } = map.on_host(owner, Ids::of_caller());
    entry::set_owner((directory.as_fd(), ".".as_ref()), (uid, gid))?;
    rustix::fs::fchmod(&directory, rustix::fs::Mode::from_raw_mode(mode))?;
    Ok(directory)
}

/// Writes `text` to an executable file at `path`, and returns a read-only mount of that file at `target`.
pub(super) fn write_file_mount(path: &Path, text: &str, target: PathBuf) -> Result<PreparedMount> {
    std::fs::write(path, text).cannot_on("write", path)?;
    std::fs::set_permissions(path, Permissions::from_mode(0o555)).cannot_on("write", path)?;
    Ok((path.to_owned(), target, Access::ReadOnly))
}

/// Makes a mount point for each mount that lies inside another. One that is copied on write gets them inside.
fn make_nested_mount_points(mounts: &[PreparedMount]) -> io::Result<()> {
    for (outer_source, outer_target, access) in mounts {
        if *access == Access::CopyOnWrite || !outer_source.is_dir() {
            continue;
        }
        for (source, target, _) in mounts {
            if let Some(relative) = below(target, outer_target) {
                make_mount_point(outer_source, relative, source.is_dir())?;
            }
        }
    }
    Ok(())
}

/// Makes a directory or a file at `relative` in `outer`. No link is followed, since a cache holds what earlier steps wrote.
fn make_mount_point(outer: &Path, relative: &Path, is_directory: bool) -> io::Result<()> {
    let root = tree::open_root(outer)?;
    if is_directory {
        // The directory is made as the parent of a name in it.
        entry::make_parent(root.as_fd(), &relative.join("below"), 0o755)?;
    } else {
        let (parent, name) = entry::make_parent(root.as_fd(), relative, 0o755)?;
        // An earlier step may have left the file there.
        let _ = entry::create((parent.as_fd(), name));
    }
    Ok(())
}
