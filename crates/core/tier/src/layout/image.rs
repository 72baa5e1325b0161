//! Moves a plan's entries to their paths in an image.
//!
//! Generated files and mount points go in a layer of their own, so the sandbox's layer has only what it wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::ids::IdMap;
use gabion_base::{Time, tree};
use gabion_jail::{Content, Entry, Ids, MaskEntry, MaskKind};
use gabion_policy::paths::{self, below, is_within};
use gabion_store::rooted::resolve;
use gabion_view::{ImageView, KERNEL_DIRECTORIES, WORKSPACE};
use rustix::fs::FileType;

/// A mount that the image's links may have moved.
struct RelocatedMount {
    requested: PathBuf,
    actual: PathBuf,
}

/// Moves the mounts among `entries` to their paths in the image. The generated files and links are taken out of
/// `entries`, and returned with the mount points as the layer to put over the image.
pub(super) fn relocate_entries(entries: &mut Vec<Entry>, image: &ImageView) -> Vec<MaskEntry> {
    let mut layer = GeneratedLayer::new(image);
    for entry in entries.iter_mut() {
        entry.path = image.path_inside(&entry.path);
    }
    entries.sort_by_cached_key(|entry| entry.path.iter().count());

    let mut mounts: Vec<RelocatedMount> = Vec::new();
    for Entry { path, content } in std::mem::take(entries) {
        let within_mount =
            mounts.iter().find_map(|mount| Some(paths::join(&mount.actual, below(&path, &mount.requested)?)));
        if let Some(path) = within_mount {
            // A generated file must not be written into a share.
            if !matches!(content, Content::File(_) | Content::Symlink(_)) {
                entries.push(Entry { path, content });
            }
            continue;
        }
        match content {
            Content::File(content) => layer.add_file(&layer.resolve_parent(&path), 0o644, content),
            Content::Symlink(target) => {
                layer.add(&layer.resolve_parent(&path), MaskKind::Symlink(image.path_inside(&target)));
            }
            Content::Bind { .. } | Content::FixedLink(_) => {
                let is_directory = matches!(content, Content::Bind { is_directory: true, .. });
                let actual = layer.add_mount_point(&path, is_directory);
                entries.push(Entry { path: actual.clone(), content });
                mounts.push(RelocatedMount { requested: path, actual });
            }
            _ => {}
        }
    }
    layer.add_required_directories();
    layer.into_entries()
}

/// The layer that Gabion puts over an image. A `real` path is one that is relative to the root, and has no link in it.
struct GeneratedLayer<'a> {
    image: &'a ImageView,
    /// The entries with their owners, by real path, so that each comes after its parent.
    entries: BTreeMap<PathBuf, (MaskKind, Ids)>,
}

impl<'a> GeneratedLayer<'a> {
    /// Starts with the kernel's mount points, and the files and links that the view generates for the image.
    fn new(image: &'a ImageView) -> Self {
        let mut layer = Self { image, entries: BTreeMap::new() };
        for directory in KERNEL_DIRECTORIES {
            layer.add_directory(without_root(Path::new(directory)));
        }
        for (path, (mode, content)) in &image.files {
            layer.add_file(&layer.resolve_parent(path), *mode, content.clone());
        }
        for (path, target) in &image.symlinks {
            layer.add(&layer.resolve_parent(path), MaskKind::Symlink(target.clone()));
        }
        layer
    }

    fn into_entries(self) -> Vec<MaskEntry> {
        let has_owners = self.image.base.map != IdMap::Single;
        let to_entry = |(path, (kind, owner))| MaskEntry { path, kind, owner: has_owners.then_some(owner) };
        self.entries.into_iter().map(to_entry).collect()
    }

    /// Follows the image's links, and returns the real path.
    fn resolve(&self, path: &Path) -> PathBuf {
        real_or_requested(self.follow_links(path), path)
    }

    /// Does what [`Self::resolve`] does, but does not follow a link that `path` itself names.
    fn resolve_parent(&self, path: &Path) -> PathBuf {
        if let Some(parent) = path.parent()
            && let Some(name) = path.file_name()
        {
            real_or_requested(self.follow_links(parent).map(|parent| parent.join(name)), path)
        } else {
            self.resolve(path)
        }
    }

    fn follow_links(&self, path: &Path) -> Option<PathBuf> {
        resolve(path, |real: &Path| if is_reserved(real) { None } else { self.image.root.link_at(real) }).ok()
    }

    /// Adds an entry and its parents. What lies in the home directory belongs to the user, and the rest to root.
    fn add(&mut self, real: &Path, kind: MaskKind) {
        if let Some(parent) = real.parent() {
            self.add_directory(parent);
        }
        let home = &self.image.home;
        let is_in_home = is_within(&Path::new("/").join(real), home) && home != Path::new("/");
        let owner = if is_in_home { self.image.account.ids } else { Ids::ROOT };
        self.entries.insert(real.to_owned(), (kind, owner));
    }

    fn add_file(&mut self, real: &Path, mode: u32, content: Vec<u8>) {
        self.add(real, MaskKind::File { mode, modified: Time::now(), content });
    }

    /// Adds a directory. It lies over the image's, if that has one, and so takes the same mode, time and owner.
    fn add_directory(&mut self, real: &Path) {
        if matches!(self.entries.get(real), Some((MaskKind::Directory { .. }, _))) {
            return;
        }
        let Some(stat) = self.image.root.stat(real).filter(|stat| tree::kind(stat) == FileType::Directory)
        else {
            let mode = if real == Path::new("tmp") { 0o1777 } else { 0o755 };
            self.add(real, MaskKind::Directory { mode, modified: Time::now() });
            return;
        };
        self.add(real, MaskKind::Directory { mode: stat.st_mode & 0o7777, modified: Time::modified(&stat) });
        if let Some((_, owner)) = self.entries.get_mut(real) {
            *owner = self.image.base.map.inside(Ids::of(&stat), Ids::of_caller());
        }
    }

    /// Adds something to mount on, and returns its absolute path.
    fn add_mount_point(&mut self, path: &Path, is_directory: bool) -> PathBuf {
        let real = if is_directory { self.resolve(path) } else { self.resolve_parent(path) };
        if is_directory {
            self.add_directory(&real);
        } else {
            self.add_file(&real, 0o644, Vec::new());
        }
        self.make_ancestors_searchable(&real);
        Path::new("/").join(real)
    }

    /// Lets the user reach `real`. The host's paths may lead through a directory that the image keeps for root.
    fn make_ancestors_searchable(&mut self, real: &Path) {
        let user = self.image.account.ids.uid;
        if user == 0 || self.image.base.manifest.is_none() {
            return;
        }
        for ancestor in real.ancestors().skip(1) {
            if let Some((MaskKind::Directory { mode, .. }, owner)) = self.entries.get_mut(ancestor)
                && owner.uid != user
            {
                *mode |= 0o001;
            }
        }
    }

    fn add_required_directories(&mut self) {
        let image = self.image;
        let workspace_is_link = image.symlinks.contains_key(Path::new(WORKSPACE));
        for path in &image.required_directories {
            if workspace_is_link && is_within(path, Path::new(WORKSPACE)) {
                continue;
            }
            let real = self.resolve(path);
            if !image.root.is_directory(&real) && !self.entries.contains_key(&real) {
                self.add_directory(&real);
            }
        }
    }
}

fn without_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// Whether a real path lies in the project or in a kernel's directory. Those are mounted whatever the image has, so its
/// links may neither move them nor lead into them.
fn is_reserved(real: &Path) -> bool {
    KERNEL_DIRECTORIES
        .iter()
        .chain([&WORKSPACE])
        .any(|reserved| real.starts_with(without_root(Path::new(reserved))))
}

/// Falls back on the `requested` path if the image's links led nowhere, to the root, or into a reserved directory.
fn real_or_requested(real: Option<PathBuf>, requested: &Path) -> PathBuf {
    match real {
        Some(real) if !is_reserved(&real) && real.file_name().is_some() => real,
        _ => without_root(requested).to_owned(),
    }
}
