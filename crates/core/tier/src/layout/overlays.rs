//! Plans the shares that are overlays. From the top down, an overlay has:
//!
//! 1. the upper directory, which takes this start's writes,
//! 2. the layers that the sandbox wrote earlier,
//! 3. the masks, and
//! 4. the baseline, or the host's directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_baseline::Storage;
use gabion_jail::{
    Content, HostChanges, Ids, Kernel, Layer, MaskEntry, MaskKind, MountOrigin, Overlay, Upper,
};
use gabion_policy::Access;
use gabion_policy::paths::{self, below, is_within};
use gabion_store::ImageDirectory;
use gabion_view::{ImageView, Mask, ProjectBaseline, Role, Share};

use super::Builder;
use super::areas::SANDBOX_SOURCE;
use super::mask_layers::{CACHED_LAYER, MaskCache, MaskLayer};

/// The secrets that `--show` reveals in a project are held in memory, so their total size is limited.
const MAX_SHOWN_SIZE: u64 = 256 << 20;
/// A layer with more entries would take too long to write to disk at each start.
const MAX_STORED_MASKS: usize = 256;

/// The shares that one overlay serves.
struct OverlayShares<'s> {
    /// The host's directory that the overlay lies on.
    base: &'s Path,
    shares: &'s [Share],
    /// The share that decides the overlay's owner and its earlier layers. It is a writable one, if any is.
    primary: &'s Share,
    /// The index of the baseline's root that stands in for `base`, if one does.
    baseline_root: Option<usize>,
}

impl OverlayShares<'_> {
    fn path_in_overlay(&self, host_path: &Path) -> PathBuf {
        below(host_path, self.base).unwrap_or(host_path).to_owned()
    }

    /// A sync needs somewhere to write, so a baseline has an upper directory even where the sandbox may only read.
    fn needs_upper(&self, share: &Share) -> bool {
        share.access == Access::CopyOnWrite || self.baseline_root.is_some()
    }
}

impl Builder<'_> {
    /// Adds one overlay of `base`, of which only `shares` are mounted. If there are `rebuilt` entries, they take the
    /// place of the host's directory.
    pub(super) fn add_overlay(
        &mut self,
        base: &Path,
        shares: &[Share],
        rebuilt: Option<Vec<MaskEntry>>,
    ) -> Result<()> {
        let Some(primary) =
            shares.iter().find(|share| share.access == Access::CopyOnWrite).or(shares.first())
        else {
            return Ok(());
        };
        let view = self.view;
        let group = OverlayShares { base, shares, primary, baseline_root: view.baseline_root(primary) };
        let index = self.layout.plan.overlays.len();

        let mut mask_layer = self.layer_of_mount_points(&group);
        let lower_layers = match (rebuilt, group.baseline_root) {
            (Some(entries), _) => vec![Layer::Mask(entries)],
            (None, Some(root)) => self.add_baseline_layers(&mut mask_layer, primary, root)?,
            (None, None) => self.add_host_layers(&mut mask_layer, &group)?,
        };
        let mut upper = self.make_upper(&group, &mask_layer, index)?;
        let mut layers = self.add_earlier_layers(&primary.target);
        if let Some(image) = &view.image
            && image.base.has_host_tools
            && primary.role == Role::System
            && base == Path::new("/usr")
        {
            // Writes to the host's `/usr` go into the root's area, so that it needs no area of its own.
            layers = self.add_image_layers_of_usr(image);
            let changes = self.areas.directory_in_image_root(image, "usr")?;
            upper = Some(self.areas.make_upper(changes, index)?);
        }
        let is_writable_system = upper.is_some() && primary.role == Role::System;
        // The masks are below what the sandbox wrote earlier, as they were then.
        layers.extend(self.place_masks(mask_layer.entries, &group, upper.is_some(), index)?);
        layers.extend(lower_layers);

        // A sync adds to the copy of borrowed git objects.
        let is_borrowed = self.view.borrowed_objects.iter().any(|copy| copy.path == primary.source);
        let host_changes = if let Some(root) = group.baseline_root {
            self.layout.baseline_overlays[root] = Some(index);
            HostChanges::Through
        } else if primary.role.is_user_chosen() || is_borrowed {
            HostChanges::Below
        } else {
            HostChanges::Never
        };
        self.layout.plan.overlays.push(Overlay { label: base.to_owned(), layers, upper, host_changes });
        for share in shares {
            let from = MountOrigin::Overlay(index, group.path_in_overlay(&share.source));
            let writable = is_writable_system || share.access == Access::CopyOnWrite;
            self.add_entry(&share.target, Content::Bind { from, is_directory: share.is_directory, writable });
        }
        Ok(())
    }

    /// Returns the layer for an overlay's own masks, unless the overlay needs none.
    ///
    /// An overlay's files and directories have one `st_dev` only if all its layers are on one filesystem. So a layer in
    /// memory is avoided where that is cheap: an empty one is left out, and a small one of the project's goes on disk.
    fn place_masks(
        &self,
        entries: Vec<MaskEntry>,
        group: &OverlayShares<'_>,
        has_upper: bool,
        index: usize,
    ) -> Result<Option<Layer>> {
        // The first entry is the layer's root. Without an upper layer, the kernel insists on two lower ones.
        if entries.len() == 1 && has_upper {
            return Ok(None);
        }
        let request = self.request;
        // A secret that `--show` reveals must not be stored, and an overlay's layers may not contain each other.
        let goes_on_disk = group.primary.role == Role::Workspace
            && entries.len() <= MAX_STORED_MASKS
            && request.identity.kernel != Kernel::None
            && !self.view.shows_secrets
            && !is_within(request.store.path(), group.base);
        if !goes_on_disk {
            return Ok(Some(Layer::Mask(entries)));
        }
        let directory = self.areas.store_masks(&entries, index)?;
        Ok(Some(Layer::Stored(MountOrigin::Source(SANDBOX_SOURCE, directory))))
    }

    /// Starts an overlay's mask layer, with the mount points that the host lacks.
    fn layer_of_mount_points<'s>(&self, group: &OverlayShares<'s>) -> MaskLayer<'s> {
        let mut layer = MaskLayer::over(group.base);
        for share in group.shares {
            for missing in self.missing_mount_points(share) {
                let path = group.path_in_overlay(&missing.host_path);
                if missing.is_directory {
                    layer.add_directory(&path);
                } else {
                    layer.add_file(&path, Vec::new());
                }
            }
        }
        layer
    }

    /// Makes the upper directory of the overlay with this `index`, if it needs one, and records its shares' areas.
    fn make_upper(
        &mut self,
        group: &OverlayShares<'_>,
        mask_layer: &MaskLayer<'_>,
        index: usize,
    ) -> Result<Option<Upper>> {
        if !group.needs_upper(group.primary) {
            return Ok(None);
        }
        // The layer's first entry is its root, which has the mode and time of the host's directory.
        let Some(&MaskKind::Directory { mode, modified }) = mask_layer.entries.first().map(|root| &root.kind)
        else {
            return Ok(None);
        };
        let name = format!("changes-{index}");
        let changes = self.areas.changes_directory(&group.primary.target, &name, mode, Some(modified))?;
        for share in group.shares.iter().filter(|share| group.needs_upper(share)) {
            let relative =
                if share.is_directory { group.path_in_overlay(&share.source) } else { PathBuf::new() };
            self.areas.record(&share.target, share.role, paths::join(&changes, &relative));
        }
        Ok(Some(self.areas.make_upper(changes, index)?))
    }

    /// Adds the `usr` directory of each of the root's layers that has one.
    fn add_image_layers_of_usr(&mut self, image: &ImageView) -> Vec<Layer> {
        let unpacked = self.request.store.image_directory(ImageDirectory::Unpacked);
        let directories: Vec<PathBuf> = self
            .areas
            .earlier_layers(Path::new("/"))
            .into_iter()
            .chain(image.base.layers.iter().map(|id| unpacked.join(id)))
            .map(|layer| layer.join("usr"))
            // A link there would be followed on the host.
            .filter(|usr| usr.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()))
            .collect();
        self.add_state_layers(&directories)
    }

    /// Adds the layers of the baseline's root with this index. What must not be stored in a baseline goes into `mask_layer`.
    fn add_baseline_layers(
        &mut self,
        mask_layer: &mut MaskLayer<'_>,
        share: &Share,
        root: usize,
    ) -> Result<Vec<Layer>> {
        let view = self.view;
        let Some(project) = &view.baseline else { return Ok(Vec::new()) };
        let listing = project.manifest.tree(root);
        for (path, mask) in self.masks_in(share) {
            let relative = below(path, &share.source).unwrap_or(path);
            let is_needed = match mask {
                Mask::Pinned(content) => !self.baseline_has(project, share, relative, content),
                // Only a baseline that is older than the settings can have what is now hidden.
                Mask::Hidden(_) => listing.file(relative).is_some() || listing.directory(relative).is_some(),
                Mask::Scrubbed(_) | Mask::GitIndex(_) => false,
            };
            if is_needed {
                mask_layer.add_mask(relative, mask);
            }
        }
        if view.shows_secrets {
            self.copy_shown_secrets(mask_layer, project, share, root)?;
        }
        let mut layers = Vec::new();
        for directory in self.request.store.baseline_directories(&project.baseline, &share.source) {
            let metadata = directory.metadata().cannot_on("read", &directory)?;
            let owner = Ids { uid: metadata.uid(), gid: metadata.gid() };
            let source = self.add_source(&directory, true, Some(owner), true);
            layers.push(Layer::Stored(MountOrigin::Source(source, PathBuf::new())));
        }
        Ok(layers)
    }

    /// Returns whether the baseline of `share` has a file at `path` with just this content.
    fn baseline_has(&self, project: &ProjectBaseline, share: &Share, path: &Path, content: &[u8]) -> bool {
        let read = || {
            let stack = self.request.store.baseline_stack(&project.baseline, &share.source).ok()?;
            let parent = stack.descend(path.parent()?).ok()?;
            let name = path.file_name()?;
            let (_, level) = parent.find(name)?;
            tree::read(parent.at(level).ok()?, name, content.len() as u64).ok()
        };
        read().is_some_and(|stored| stored == content)
    }

    /// Copies from the host the secrets that `--show` reveals, which a baseline lists but never stores.
    fn copy_shown_secrets(
        &self,
        mask_layer: &mut MaskLayer<'_>,
        project: &ProjectBaseline,
        share: &Share,
        root: usize,
    ) -> Result<()> {
        let mut bytes_left = MAX_SHOWN_SIZE;
        for (parent, directory) in project.manifest.tree(root).directories() {
            for file in directory.files.iter().filter(|file| file.storage == Storage::NotStored) {
                let path = share.source.join(parent).join(&file.name);
                if self.view.hides(&path) || self.view.masks.contains_key(&path) {
                    continue;
                }
                let copied = mask_layer.copy_from_host(&parent.join(&file.name), bytes_left);
                bytes_left -= copied.cannot_on("show", &path).map_err(|error| {
                    error.fix("--show reveals up to 256 MiB of a project's secrets; use --mount for more")
                })?;
            }
        }
        Ok(())
    }

    /// Adds the cached layers of masks, and below them the host's directory. The other masks go into `mask_layer`.
    fn add_host_layers(
        &mut self,
        mask_layer: &mut MaskLayer<'_>,
        group: &OverlayShares<'_>,
    ) -> Result<Vec<Layer>> {
        let request = self.request;
        let cache = MaskCache {
            store: request.store,
            owner: request.identity.remapped,
            survey: self.view.surveys.get(group.base),
            // With no kernel to mount it, a layer in memory costs little. And an overlay's layers may not contain each other.
            is_enabled: request.identity.kernel != Kernel::None
                && !is_within(request.store.path(), group.base),
        };
        let masks = group.shares.iter().flat_map(|share| self.masks_in(share)).collect();
        let cached = cache.distribute(masks, mask_layer)?;
        let mut layers = Vec::new();
        for directory in &cached {
            let source = self.add_state_source(&directory.path);
            layers.push(Layer::Stored(MountOrigin::Source(source, CACHED_LAYER.into())));
        }
        layers.push(Layer::Stored(self.add_share_source(group.primary, group.base, true)?));
        self.layout.cached_directories.extend(cached);
        Ok(layers)
    }
}
