//! Applies `--show`, which exempts paths from hiding.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::is_within;
use gabion_policy::secrets;
use gabion_survey::EntryKind;

use super::findings::HiddenPath;
use super::parent_exists;
use crate::links::{self, canonicalize_parent};
use crate::{HideReason, Mask, Request};

/// The paths that stay visible although they may hold secrets.
pub(super) struct ShownPaths(Vec<PathBuf>);

impl ShownPaths {
    /// Starts with the paths of `--show`, and those that the user's own links lead to from there.
    pub fn new(request: &Request<'_>) -> Self {
        let mut paths = Vec::new();
        for path in &request.settings.show {
            match links::trace(path) {
                Ok(resolved)
                    if !resolved.links.iter().any(|(link, _)| is_within(link, request.workspace)) =>
                {
                    paths.extend(canonicalize_parent(path));
                    paths.push(resolved.path);
                }
                // A link in the project could lead to any secret at all, so it is not followed.
                _ => paths.push(path.clone()),
            }
        }
        Self(paths)
    }

    pub fn extend(&mut self, paths: Vec<PathBuf>) {
        self.0.extend(paths);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether all or a part of a directory is shown.
    pub fn overlaps(&self, directory: &Path) -> bool {
        self.0.iter().any(|shown| is_within(directory, shown) || is_within(shown, directory))
    }

    /// Whether `path` stays visible. Showing a directory reveals the secrets in it, but not what the user asked to hide.
    pub fn reveals(&self, path: &Path, reason: HideReason) -> bool {
        if reason == HideReason::Requested {
            self.0.iter().any(|shown| path == shown)
        } else {
            self.0.iter().any(|shown| is_within(path, shown))
        }
    }

    /// Appends the masks that hide a path. If it is a directory with something shown in it, they hide its other entries.
    pub fn hide_unless_shown(&self, hidden: HiddenPath, masks: &mut Vec<(PathBuf, Mask)>) {
        let HiddenPath { path, kind, reason } = hidden;
        if self.reveals(&path, reason) {
            return;
        }
        if self.0.iter().any(|shown| is_within(shown, &path)) {
            for (name, file_type) in tree::open_root(&path).and_then(tree::entries).unwrap_or_default() {
                self.hide_unless_shown(
                    HiddenPath { path: path.join(name), kind: file_type.into(), reason },
                    masks,
                );
            }
            return;
        }
        // What a link leads to must be unreadable by its own name too.
        if kind == EntryKind::Symlink
            && let Ok(target) = links::trace(&path)
            && target.path != path
        {
            // Some names mark only a file as a secret, and this link turns out to be a directory.
            let name = path.file_name().unwrap_or_default().as_bytes();
            if reason == HideReason::Secret
                && target.path.is_dir()
                && secrets::classify(b"", name, true).is_none()
            {
                return;
            }
            if parent_exists(&target.path) {
                self.hide_unless_shown(
                    HiddenPath { path: target.path, kind: EntryKind::File, reason },
                    masks,
                );
            }
        }
        masks.push((path, Mask::Hidden(reason)));
    }
}
