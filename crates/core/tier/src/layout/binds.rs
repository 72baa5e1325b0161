//! Plans the shares that are bind mounts. They have no layers, so each mask in one is a further mount.

use std::collections::BTreeMap;
use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_jail::Content;
use gabion_policy::paths::{self, below, is_within};
use gabion_policy::{Access, secrets};
use gabion_view::{Mask, Role, Share};

use super::Builder;

impl<'a> Builder<'a> {
    pub(super) fn add_bind(&mut self, share: &Share) -> Result<()> {
        if let Some(missing) = self.missing_mount_points(share).first() {
            return Err(Error::new(format!(
                "cannot mount at {}: it does not exist, and would be made on the host",
                text::path(&missing.host_path)
            ))
            .fix("make it first, or mount somewhere else"));
        }
        let writable = share.access == Access::ReadWrite;
        // A share of configuration is among the early entries, so it is mounted already.
        if share.role != Role::Configuration {
            let from = self.add_share_source(share, &share.source, share.is_directory)?;
            self.add_entry(&share.target, Content::Bind { from, is_directory: share.is_directory, writable });
        } else if self.view.hides(&share.source) {
            self.add_entry(&share.target, Content::Blank { is_directory: share.is_directory });
        }

        let masks = self.masks_in(share);
        if writable {
            for (path, read_only) in self.paths_to_pin(share, &masks) {
                self.add_entry_in_share(share, path, Content::Pin { read_only });
            }
        }
        for (path, mask) in masks {
            let Ok(metadata) = path.symlink_metadata() else { continue };
            // What a link leads to has a mask of its own.
            if metadata.is_symlink() {
                continue;
            }
            let content = match mask {
                Mask::Hidden(_) => Content::Blank { is_directory: metadata.is_dir() },
                Mask::Scrubbed(content) => Content::Replacement(content.clone()),
                Mask::GitIndex(_) | Mask::Pinned(_) => continue,
            };
            self.add_entry_in_share(share, path, content);
        }
        Ok(())
    }

    /// Adds an entry at the path where `share` shows `host_path`.
    fn add_entry_in_share(&mut self, share: &Share, host_path: &Path, content: Content) {
        if let Some(relative) = below(host_path, &share.source) {
            self.add_entry(paths::join(&share.target, relative), content);
        }
    }

    /// Returns the paths that must not be renamed or removed in a share that writes to the host, and for each whether it
    /// must be read-only too.
    fn paths_to_pin(&self, share: &Share, masks: &[(&'a Path, &Mask)]) -> BTreeMap<&'a Path, bool> {
        let view = self.view;
        let mut pins = BTreeMap::new();
        for path in &view.pinned_git_directories {
            pins.insert(path.as_path(), false);
        }
        // Where a secret is known by its path or through a link, moving that would show it to the next run.
        for &(path, mask) in masks {
            if !mask.withholds() {
                continue;
            }
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let is_known_by_name = secrets::classify(b"", name, path.is_dir()).is_some();
            if !is_known_by_name {
                for ancestor in path.ancestors().skip(1) {
                    pins.insert(ancestor, false);
                }
            }
            if path.is_symlink() {
                pins.insert(path, false);
            }
        }
        for path in &view.trusted_later {
            pins.insert(path.as_path(), true);
        }
        // A masked path is a mount point already, unless it is a link.
        let is_under_mount = |path: &Path| {
            masks.iter().any(|(masked, _)| is_within(path, masked) && !(*masked == path && path.is_symlink()))
        };
        pins.retain(|path, _| {
            is_within(path, &share.source)
                && *path != share.source
                && !is_under_mount(path)
                && path.symlink_metadata().is_ok()
        });
        pins
    }
}
