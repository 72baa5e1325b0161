//! Plans what a sandbox does not share with the host: its home and `/tmp`, the generated files, and an image's root.

use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_jail::{Content, HostChanges, Kernel, Layer, MountOrigin, Overlay};
use gabion_policy::WorkspaceMode;
use gabion_policy::paths::is_within;
use gabion_store::ImageDirectory;
use gabion_view::{ImageView, Role};

use super::Builder;
use super::areas::SANDBOX_SOURCE;
use super::image;

/// Gabion provides these directories in other ways, so none of them can be replaced for the project's sake.
const PROVIDED_DIRECTORIES: [&str; 6] = ["/tmp", "/etc", "/dev", "/proc", "/run", "/sys"];

impl<'a> Builder<'a> {
    /// Adds the writable directories of a sandbox that has no image.
    pub(super) fn add_private_directories(&mut self) -> Result<()> {
        let view = self.view;
        self.add_private_directory("tmp", 0o1777, Path::new("/tmp"))?;
        self.add_private_directory("home", 0o700, &view.home)?;
        if let Some(parent) = self.directory_around_project() {
            self.add_private_directory("beside", 0o755, parent)?;
        }
        Ok(())
    }

    /// Mounts the directory `name` of the sandbox's own at `target`, unless the user has shared something there.
    fn add_private_directory(&mut self, name: &str, mode: u32, target: &Path) -> Result<()> {
        if self.share_showing(target).is_some_and(|share| share.role.is_user_chosen())
            || target == Path::new("/")
        {
            return Ok(());
        }
        let changes = self.areas.changes_directory(target, name, mode, None)?;
        let layers = self.add_earlier_layers(target);
        self.areas.record(target, Role::Tool, changes.clone());
        if self.areas.has_earlier_writes(target) {
            self.layout.plan.inherited.push(target.to_owned());
        }
        let from = if layers.is_empty() {
            MountOrigin::Source(SANDBOX_SOURCE, changes)
        } else {
            let index = self.layout.plan.overlays.len();
            let upper = Some(self.areas.make_upper(changes, index)?);
            let overlay =
                Overlay { label: target.to_owned(), layers, upper, host_changes: HostChanges::Never };
            self.layout.plan.overlays.push(overlay);
            MountOrigin::Overlay(index, PathBuf::new())
        };
        self.add_entry(target, Content::Bind { from, is_directory: true, writable: true });
        Ok(())
    }

    /// Returns the project's parent, if it has to be made writable. An agent may make a worktree beside the project,
    /// also where that lies outside its home and `/tmp`.
    fn directory_around_project(&self) -> Option<&'a Path> {
        let parent = self.request.workspace.parent()?;
        let overlaps = |other: &Path| is_within(parent, other) || is_within(other, parent);
        let is_provided = PROVIDED_DIRECTORIES.iter().any(|directory| overlaps(Path::new(directory)))
            || overlaps(&self.view.home);
        let is_reviewed = self.request.settings.workspace_mode.unwrap_or_default() == WorkspaceMode::Review;
        if is_reviewed && !is_provided && self.share_showing(parent).is_none() { Some(parent) } else { None }
    }

    pub(super) fn add_generated_files(&mut self) {
        let view = self.view;
        for (path, content) in &view.files {
            if self.is_free(path) {
                self.add_entry(path, Content::File(content.clone()));
            }
        }
        for (path, target) in &view.symlinks {
            if !view.files.contains_key(path) && self.is_free(path) {
                self.add_entry(path, Content::Symlink(target.clone()));
            }
        }
        for (path, target) in &view.fixed_links {
            self.add_entry(path, Content::FixedLink(target.clone()));
        }
    }

    /// Whether a generated file or link may go at `path`. A share above it brings the host's own file, and a share or the
    /// home directory below it needs a real directory there.
    fn is_free(&self, path: &Path) -> bool {
        self.share_showing(path).is_none()
            && !self.shares.iter().any(|share| is_within(&share.target, path))
            && !is_within(&self.view.home, path)
    }

    /// Makes the image the root, and moves the entries so far to their paths in it. This has to be the last step.
    pub(super) fn add_image(&mut self, image: &ImageView) -> Result<()> {
        let root = Path::new("/");
        let index = self.layout.plan.overlays.len();
        let generated = image::relocate_entries(&mut self.layout.plan.entries, image);
        if self.request.identity.kernel == Kernel::Host {
            // Root inside owns some of the settings of the sandbox's namespaces.
            self.add_entry("/proc/sys", Content::Pin { read_only: true });
        }
        let unpacked = self.add_state_source(&self.request.store.image_directory(ImageDirectory::Unpacked));
        let mut layers = self.add_earlier_layers(root);
        layers.push(Layer::Mask(generated));
        for id in &image.base.layers {
            layers.push(Layer::Stored(MountOrigin::Source(unpacked, id.into())));
        }
        let changes = self.areas.image_root_directory(image)?;
        self.areas.record(root, Role::System, changes.clone());
        let upper = Some(self.areas.make_upper(changes, index)?);

        let plan = &mut self.layout.plan;
        let label = image.base.name.clone().into();
        plan.overlays.push(Overlay { label, layers, upper, host_changes: HostChanges::Never });
        if self.areas.has_earlier_writes(root) {
            plan.inherited.push(root.to_owned());
        }
        plan.root = Some(index);
        Ok(())
    }
}
