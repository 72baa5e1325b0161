//! Keeps a copy of the files that packages installed in `/etc` and `/var`, and puts it into a view.
//!
//! A mount for each of a hundred entries would take longer than the rest of a start, and an overlay on the host's `/etc` would show
//! whatever is added there later. So the copy is mounted once, at [`MOUNT_POINT`], and links lead into it.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, digest, entry, tree};
use gabion_policy::paths::is_within;
use gabion_policy::secrets;
use gabion_store::{CachedDirectory, Store, StoredPath};
use gabion_survey::Depth;
use rustix::fs::{self, AtFlags, Mode};
use serde::{Deserialize, Serialize};

use super::selection::{InstalledTree, Node, Selection, Watched};
use crate::host_list::HOST_LIST;
use crate::{HideReason, Mask, Request, Role, Share, View};

/// Where a sandbox has the copy.
pub(crate) const MOUNT_POINT: &str = "/run/packages";
const CACHE_SLOT: &[u8] = b"package files";

/// What a start needs to know of the copy.
#[derive(Serialize, Deserialize)]
struct Index {
    /// The digest of the copy's content, which is its key in the cache.
    key: String,
    /// The entries that lie directly in `/etc` and `/var`.
    top_entries: Vec<StoredPath>,
    trees: Vec<InstalledTree>,
    watched: Vec<Watched>,
}

/// The copy, when it has been found to be current.
pub(crate) struct PackageFiles {
    index: Index,
    directory: CachedDirectory,
}

impl PackageFiles {
    /// Returns the copy, which is made anew if the host has changed.
    pub fn find_or_make(store: &Store) -> Result<Self> {
        let rules = (
            secrets::RULES_VERSION,
            &HOST_LIST.system_paths,
            &HOST_LIST.copied_paths,
            &HOST_LIST.skipped_paths,
        );
        let index_file =
            store.cache_file("system", &postcard::to_stdvec(&rules).cannot("name the system's copy")?);
        if let Ok(bytes) = std::fs::read(&index_file)
            && let Ok(index) = postcard::from_bytes::<Index>(&bytes)
            && index.watched.iter().all(Watched::is_unchanged)
            && let Some(directory) = store.find_directory_of_this_boot(CACHE_SLOT, index.key.as_bytes())
        {
            return Ok(Self { index, directory });
        }
        let Selection { copies, trees, watched } = Selection::of_host(store);
        let nodes: Vec<(StoredPath, Node)> =
            copies.into_iter().map(|(path, node)| (StoredPath(path), node)).collect();
        let key = digest(&postcard::to_stdvec(&nodes).cannot("name the system's copy")?);
        let directory = store.directory_of_this_boot(CACHE_SLOT, key.as_bytes(), |root| {
            write_copy(root, &nodes).cannot_on("copy the system's settings to", store.path()).map_err(
                |error| {
                    if error.is_out_of_space() {
                        error.fix("free some space where the state directory is; nothing was lost")
                    } else {
                        error
                    }
                },
            )
        })?;
        let top_entries =
            nodes.into_iter().map(|(path, _)| path).filter(|path| path.0.iter().count() == 3).collect();
        let index = Index { key, top_entries, trees, watched };
        // After a failure, the next start only has to select again.
        if let Ok(bytes) = postcard::to_stdvec(&index) {
            let _ = gabion_store::write_atomically(&index_file, &bytes);
        }
        Ok(Self { index, directory })
    }

    /// Shares the trees in `/opt`. This has to come before the masks, which a survey of those trees adds to.
    pub fn share_trees(&mut self, view: &mut View, request: &Request<'_>) {
        for InstalledTree { root, foreign, scrubbed } in std::mem::take(&mut self.index.trees) {
            let root = root.0;
            if view.share_showing(&root).is_some() {
                continue;
            }
            // A tool or a mount in the tree is the user's choice, whoever installed it.
            let is_chosen = |path: &Path| {
                view.shares
                    .iter()
                    .any(|share| is_within(&share.source, path) || is_within(path, &share.source))
                    || is_within(request.workspace, path)
                    || is_within(&view.home, path)
            };
            let hidden = foreign.into_iter().map(|path| (path.0, Mask::Hidden(HideReason::Secret)));
            let (chosen, hidden): (Vec<_>, Vec<_>) = hidden.partition(|(path, _)| is_chosen(path));
            // What lies beside a chosen path in a foreign directory would be shown too.
            if chosen.iter().any(|(path, _)| view.share_showing(path).is_none()) {
                continue;
            }
            view.masks.extend(hidden);
            view.masks.extend(scrubbed.into_iter().map(|(path, content)| (path.0, Mask::Scrubbed(content))));
            view.shares.push(Share {
                depth: Some(Depth::TopLevel),
                ..Share::at_same_path(root, true, Role::System)
            });
        }
    }

    /// Mounts the copy, and links to its entries wherever the view has nothing else. This has to come after all other additions.
    pub fn link_into(self, view: &mut View) {
        let is_in_copy =
            |path: &&PathBuf| is_within(path, Path::new("/etc")) || is_within(path, Path::new("/var"));
        let shares = view.shares.iter().map(|share| &share.target);
        let others = view.files.keys().chain(view.symlinks.keys()).chain(view.fixed_links.keys());
        let taken: Vec<PathBuf> = shares
            .chain(others)
            .chain(view.masks.keys())
            .chain([&view.home])
            .filter(is_in_copy)
            .cloned()
            .collect();

        let mut waiting: Vec<PathBuf> = self.index.top_entries.into_iter().map(|path| path.0).collect();
        let mut links = Vec::new();
        while let Some(path) = waiting.pop() {
            let relative = path.strip_prefix("/").unwrap_or(&path);
            if taken.iter().any(|other| is_within(&path, other)) {
                continue;
            }
            if !taken.iter().any(|other| is_within(other, &path)) {
                links.push((path.clone(), Path::new(MOUNT_POINT).join(relative)));
                continue;
            }
            // Something else goes below this path, so it has to be a real directory, with a link for each entry.
            let in_copy = self.directory.path.join(relative);
            for (name, _) in tree::open_root(&in_copy).and_then(tree::entries).unwrap_or_default() {
                waiting.push(path.join(name));
            }
        }
        view.symlinks.extend(links);
        hide_in_copy(view, &self.directory);
        let share = Share::at_same_path(MOUNT_POINT.into(), true, Role::PackageFiles);
        view.shares.push(Share { source: self.directory.path.clone(), ..share });
        view.package_files = Some(self.directory);
    }
}

/// Whether the copy in the directory `copy` has this path of the host. It never has all of `/etc` or `/var`.
pub(crate) fn has(copy: &Path, path: &Path) -> bool {
    let Ok(relative) = path.strip_prefix("/") else { return false };
    relative.iter().count() > 1 && copy.join(relative).symlink_metadata().is_ok()
}

/// Hides in the copy what the view hides on the host, since the copy can also be reached by its own path.
fn hide_in_copy(view: &mut View, copy: &CachedDirectory) {
    let mut hidden = Vec::new();
    for (path, mask) in &view.masks {
        if let Mask::Hidden(reason) = mask
            && let Ok(relative) = path.strip_prefix("/")
            && (relative.starts_with("etc") || relative.starts_with("var"))
            && *reason != HideReason::Private
            && tree::stat(copy.as_fd(), relative).is_ok()
        {
            hidden.push((copy.path.join(relative), Mask::Hidden(*reason)));
        }
    }
    view.masks.extend(hidden);
}

/// The modes are set apart from the creation, because the umask would take away others' rights.
fn write_copy(root: BorrowedFd<'_>, nodes: &[(StoredPath, Node)]) -> io::Result<()> {
    const DIRECTORY_MODE: Mode = Mode::from_raw_mode(0o755);
    fs::fchmod(root, DIRECTORY_MODE)?;
    for (path, node) in nodes {
        let relative = path.0.strip_prefix("/").map_err(io::Error::other)?;
        match node {
            Node::Directory => {
                fs::mkdirat(root, relative, DIRECTORY_MODE)?;
                fs::chmodat(root, relative, DIRECTORY_MODE, AtFlags::empty())?;
            }
            Node::File { is_executable, content } => {
                let mut file = entry::create((root, relative.as_os_str()))?;
                file.write_all(content)?;
                fs::fchmod(&file, Mode::from_raw_mode(if *is_executable { 0o755 } else { 0o644 }))?;
            }
            Node::Link(target) => fs::symlinkat(&target.0, root, relative)?,
        }
    }
    Ok(())
}
