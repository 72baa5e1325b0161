//! Looks on the host for a path that a sandbox has named, and decides what may be advised about it.

use std::cell::OnceCell;
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gabion_jail::mount_table::MountTable;
use gabion_policy::paths::{self, is_within, normalize};
use gabion_policy::secrets;
use gabion_view::{HideReason, KERNEL_DIRECTORIES, Outline, Visibility};

use super::manifests::Ecosystem;
use super::{Hint, nameable};

/// The kernel has the same limit. See path_resolution(7).
const MAX_LINKS: usize = 40;
/// How many entries of a directory are checked for the names of secrets.
const MAX_CHECKED_ENTRIES: usize = 1000;
/// In these filesystems, looking up a name can make the host connect to a server of that name.
const AUTOMOUNTERS: [&str; 2] = ["autofs", "afs"];
/// Directories that hold the files of many programs or users, so that none is what one command needs.
#[rustfmt::skip]
const BROAD_DIRECTORIES: &[&str] = &[
    "/boot", "/etc", "/home", "/media", "/mnt", "/opt", "/root", "/run", "/srv", "/tmp", "/var", "/var/cache", "/var/lib",
    "/var/log", "/var/tmp",
];
/// The same in the home directory.
#[rustfmt::skip]
const BROAD_IN_HOME: &[&str] =
    &[".cache", ".config", ".local", ".local/share", ".local/state", "Desktop", "Documents", "Downloads"];
/// Each entry of these directories is all of one user's files, or a whole disk.
const PARENTS_OF_BROAD: [&str; 4] = ["/home", "/media", "/mnt", "/run/user"];

/// The host, beside what a sandbox had of it.
pub struct Host<'a> {
    pub outline: &'a Outline,
    mounts: OnceCell<Option<MountTable>>,
}

/// Something that the host has.
pub struct Found {
    /// The path that the sandbox ends up looking for, after the links that it can follow itself.
    pub path: PathBuf,
    /// The path with no link in it.
    pub real: PathBuf,
    pub metadata: Metadata,
}

impl<'a> Host<'a> {
    pub fn new(outline: &'a Outline) -> Self {
        Self { outline, mounts: OnceCell::new() }
    }

    /// Finds a normalized path, if the host has it. It goes one name at a time, so that it can stop at an automounter.
    pub fn find(&self, path: &Path) -> Option<Found> {
        let mounts = self.mounts.get_or_init(|| MountTable::read().ok()).as_ref()?;
        let mut sought = path.to_owned();
        let mut real = path.to_owned();
        let mut can_sandbox_follow = true;
        for _ in 0..MAX_LINKS {
            let (reached, metadata) = walk_to_first_link(mounts, &real)?;
            if !metadata.is_symlink() {
                return Some(Found { path: sought, real, metadata });
            }
            let target = reached.parent()?.join(std::fs::read_link(&reached).ok()?);
            real = normalize(&target.join(paths::below(&real, &reached)?));
            can_sandbox_follow &= self.outline.visibility(&reached) == Visibility::Shown;
            if can_sandbox_follow {
                sought = real.clone();
            }
        }
        None
    }

    /// Returns the hint for a path at which a command has found nothing, if a wall is the reason.
    pub fn explain_missing(&self, path: &Path) -> Option<Hint> {
        let mut found = self.find(path)?;
        match self.outline.visibility(&found.path) {
            Visibility::Shown | Visibility::Hidden(HideReason::Private) => return None,
            Visibility::Hidden(reason) => return Some(self.hidden_hint(found, reason)),
            Visibility::Unshared => {}
        }
        // The user has left the project out on purpose.
        if is_within(&found.path, &self.outline.project) || self.is_out_of_bounds(&found) {
            return None;
        }
        if found.metadata.file_type().is_socket() {
            return Some(Hint::Socket(found.path));
        }
        if !found.metadata.is_file() && !found.metadata.is_dir() {
            return None;
        }
        // A manifest is of no use without its package. One above the project is only being searched for.
        if Ecosystem::of_manifest(&found.path).is_some()
            && let Some(package) = self.find(found.path.parent()?)
            && !self.is_out_of_bounds(&package)
        {
            found = package;
        }
        // Some users let only their group read their files. Elsewhere that marks a secret, such as `/etc/shadow`.
        let readers = if is_within(&found.real, &self.outline.home) { 0o044 } else { 0o004 };
        if found.metadata.mode() & readers == 0 || self.may_hold_secret(&found) {
            return Some(Hint::UnsharedSecret(found.path));
        }
        Some(Hint::Unshared { is_mountable: nameable(&found.path).is_some(), path: found.path })
    }

    fn hidden_hint(&self, found: Found, reason: HideReason) -> Hint {
        // `--show` takes a pattern, which must match nothing else.
        let is_literal = nameable(&found.path).is_some_and(|name| !name.contains(['*', '?', '[', '{', '\\']));
        let is_showable = reason == HideReason::Secret
            && is_literal
            && found.metadata.is_file()
            && is_within(&found.path, &self.outline.project)
            && self.outline.hides_by_name(&found.path);
        Hint::Hidden { path: found.path, reason, is_showable }
    }

    /// Returns the hint for a path that a command could not write, if it is in a read-only mount of the user's.
    pub fn explain_read_only(&self, path: &Path) -> Option<Hint> {
        let share = self.outline.share_showing(path)?;
        if !share.is_read_only_mount {
            return None;
        }
        let source = nameable(&share.source)?;
        let mount = if share.source == share.target {
            Some(format!("{source}:cow"))
        } else if self.outline.has_image {
            None
        } else {
            nameable(&share.target).map(|target| format!("{source}:{target}:cow"))
        };
        Some(Hint::ReadOnlyMount { path: share.source.clone(), mount })
    }

    /// Whether no hint is about this, because the sandbox has a directory there, it is too broad, or it cannot be shared.
    pub fn is_out_of_bounds(&self, found: &Found) -> bool {
        self.outline.has_something_below(&found.path)
            || is_within(&self.outline.project, &found.real)
            || self.is_too_broad(found)
    }

    /// Whether sharing this would show far more than one package, or is never allowed.
    pub fn is_too_broad(&self, found: &Found) -> bool {
        let home = &self.outline.home;
        [&found.path, &found.real].into_iter().any(|path| {
            let is_listed = BROAD_DIRECTORIES.iter().any(|broad| path == Path::new(broad))
                || BROAD_IN_HOME.iter().any(|broad| *path == home.join(broad))
                || PARENTS_OF_BROAD.iter().any(|parent| path.parent() == Some(Path::new(parent)));
            is_within(home, path)
                || (is_listed && found.metadata.is_dir())
                || KERNEL_DIRECTORIES.iter().any(|kernel| path.starts_with(kernel))
                || self.outline.visibility(path) == Visibility::Hidden(HideReason::Private)
        })
    }

    /// Whether this is a secret, lies in one, or is a directory in which a program keeps one among its settings.
    ///
    /// Any other directory may be advised with a secret in it, since a mount is searched as the project is.
    pub fn may_hold_secret(&self, found: &Found) -> bool {
        let is_directory = found.metadata.is_dir();
        for path in [&found.path, &found.real] {
            let is_secret = |ancestor: &Path| has_secret_name(ancestor, ancestor != path || is_directory);
            if path.ancestors().any(is_secret)
                || matches!(self.outline.visibility(path), Visibility::Hidden(_))
            {
                return true;
            }
        }
        let in_home = paths::below(&found.path, &self.outline.home);
        if !is_directory || !in_home.is_some_and(|path| path.as_os_str().as_encoded_bytes().starts_with(b"."))
        {
            return false;
        }
        let Ok(entries) = found.real.read_dir() else { return true };
        entries.take(MAX_CHECKED_ENTRIES).flatten().any(|entry| {
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            has_secret_name(&found.path.join(entry.file_name()), is_directory)
        })
    }
}

/// Goes down `path` as far as its first link, or else to its end. Returns how far that is, and what is there.
fn walk_to_first_link(mounts: &MountTable, path: &Path) -> Option<(PathBuf, Metadata)> {
    let mut reached = PathBuf::new();
    let mut last = None;
    for component in path.components() {
        reached.push(component);
        let is_automounted =
            mounts.holding(&reached).is_some_and(|mount| AUTOMOUNTERS.contains(&mount.filesystem.as_str()));
        // The way to what has been mounted already is safe.
        if is_automounted && !mounts.has_mounts_below(&reached) {
            return None;
        }
        let metadata = reached.symlink_metadata().ok()?;
        if metadata.is_symlink() {
            return Some((reached, metadata));
        }
        last = Some(metadata);
    }
    Some((reached, last?))
}

/// Whether the name is that of a secret, or of a file that may have credentials in it.
fn has_secret_name(path: &Path, is_directory: bool) -> bool {
    let parent = path.parent().and_then(Path::file_name).unwrap_or_default();
    let name = path.file_name().unwrap_or_default();
    secrets::classify(parent.as_encoded_bytes(), name.as_encoded_bytes(), is_directory).is_some()
}
