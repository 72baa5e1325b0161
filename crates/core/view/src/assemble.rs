//! Builds a view: first all of the shares, then the masks within them, and last the environment.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::{self, is_within};
use gabion_policy::{Access, Mount};
use gabion_store::ProjectCopy;
use gabion_survey::Depth;

use crate::git::outer;
use crate::host_list::HOST_LIST;
use crate::links::LinkResolver;
use crate::system::package_files::PackageFiles;
use crate::{
    Request, Role, Share, View, additions, certificates, dotfiles, environment, image,
    is_in_kernel_directory, masking, pnpm, system, tools,
};

impl View {
    /// Returns the system's part of the view. It is quick to find, so a tier can start to mount it while the rest
    /// is worked out. [`Self::complete`] keeps its shares of [`Role::Configuration`].
    pub fn of_system(request: &Request<'_>) -> Self {
        let mut view = Self::default();
        system::add(&mut view, request);
        view
    }

    /// Adds everything else to a view from [`Self::of_system`]. It makes no baseline.
    pub fn complete(mut self, request: &Request<'_>) -> Result<Self> {
        if let Some(error) = &HOST_LIST.error {
            return Err(error.clone());
        }
        self.set_home(request);
        // The project's links are distrusted even when the project is not shared, which an untrusted file may ask for.
        let resolver = LinkResolver::of(request.workspace, &self.home);

        if let Some(access) = request.settings.workspace_mode.unwrap_or_default().access() {
            match request.past.project {
                Some(copy) => self.add_project_copy(request, copy, access)?,
                None => self.add_host_project(request, access)?,
            }
        }
        let mut package_files = None;
        if let Some(base) = request.image {
            image::add(&mut self, request, base, &resolver)?;
        } else if request.runs_linux_programs() {
            package_files = Some(PackageFiles::find_or_make(request.store)?);
            tools::add(&mut self, request, &resolver);
            dotfiles::add(&mut self, request, &resolver);
            pnpm::name_store(&mut self, request);
        }
        for mount in &request.settings.mounts {
            self.add_mount(request, &resolver, mount)?;
        }
        self.mount_shown_paths(request, &resolver)?;
        additions::add(&mut self, request, &resolver);
        self.link_host_home_if_used(request);
        image::check_mounts(&self)?;
        if let Some(package_files) = &mut package_files {
            package_files.share_trees(&mut self, request);
        }

        masking::add(&mut self, request)?;
        certificates::add(&mut self, request);
        if let Some(package_files) = package_files {
            package_files.link_into(&mut self);
        }
        self.environment = environment::build(request, &self);
        Ok(self)
    }

    pub(crate) fn set_home(&mut self, request: &Request<'_>) {
        let resolved = self.resolve_and_mirror(&LinkResolver::UNRESTRICTED, request.home);
        self.home = resolved.unwrap_or_else(|| request.home.to_owned());
    }

    /// Shares the project's directory on the host, and its git directory if that lies elsewhere.
    pub(crate) fn add_host_project(&mut self, request: &Request<'_>, access: Access) -> Result<()> {
        let workspace = request.workspace.to_owned();
        self.add_chosen_share(request, workspace.clone(), workspace, access, Role::Workspace)?;
        outer::add(self, request, access)
    }

    /// Shares a snapshot's copy of the project. The copy has no secret in it, so it is not searched.
    fn add_project_copy(&mut self, request: &Request<'_>, copy: &ProjectCopy, access: Access) -> Result<()> {
        for (target, layer) in &copy.directories {
            let source = request.store.layer_path(layer);
            for file in &request.additions.secret_files {
                if paths::below(file, &target.0).is_some_and(|rest| source.join(rest).is_file()) {
                    let message =
                        format!("the snapshot has a copy of {}, which holds a secret", text::path(file));
                    return Err(
                        Error::new(message).fix("take the snapshot from a sandbox that hides that file")
                    );
                }
            }
            let share = Share::at_same_path(target.0.clone(), true, Role::Workspace);
            self.shares.push(Share { source, access, ..share });
        }
        self.git = request.past.repositories.to_vec();
        for repository in request.past.repositories {
            for tree in &repository.worktrees {
                if is_within(request.workspace, &tree.root)
                    && !is_within(&repository.common, request.workspace)
                {
                    outer::connect(
                        self,
                        request,
                        tree.root.clone(),
                        &tree.directory,
                        repository.common.clone(),
                    );
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Mounts, read-only, each path of `--show` that no share has yet.
    fn mount_shown_paths(&mut self, request: &Request<'_>, resolver: &LinkResolver<'_>) -> Result<()> {
        for path in &request.settings.show {
            if !is_pattern(path, request.workspace)
                && !is_within(path, request.workspace)
                && self.share_showing(path).is_none()
            {
                let mount = Mount { source: path.clone(), target: path.clone(), access: Access::ReadOnly };
                self.add_mount(request, resolver, &mount)?;
            }
        }
        Ok(())
    }

    fn add_mount(&mut self, request: &Request<'_>, resolver: &LinkResolver<'_>, mount: &Mount) -> Result<()> {
        let resolved =
            resolver.resolve(&mount.source).cannot_on("mount", &mount.source).map_err(|error| {
                error.fix(
                "name a file or directory that exists, by a path that no link of the project leads out of",
            )
            })?;
        let target = if mount.target == mount.source {
            self.symlinks.extend(resolved.links);
            resolved.path.clone()
        } else if let Some(image) = &self.image {
            self.follow_generated_links(&image.path_in_view(&mount.target))
        } else {
            self.follow_generated_links(&mount.target)
        };
        if target == Path::new("/") {
            return Err(
                Error::new("a mount cannot replace the sandbox's root").fix("give it a place: SRC:/mnt/host")
            );
        }
        self.add_chosen_share(request, resolved.path, target, mount.access, Role::Mount)
    }

    /// In an image, makes the path of the host's home work if anything but the project is shared from there.
    fn link_host_home_if_used(&mut self, request: &Request<'_>) {
        let is_in_home =
            |share: &Share| share.role != Role::Workspace && is_within(&share.target, &self.home);
        if self.shares.iter().any(is_in_home)
            && !request.additions.is_build_step
            && let Some(image) = &mut self.image
        {
            image.link_host_home(request.home);
        }
    }

    /// Shares something that the user named, unless no sandbox may have it.
    pub(crate) fn add_chosen_share(
        &mut self,
        request: &Request<'_>,
        source: PathBuf,
        target: PathBuf,
        access: Access,
        role: Role,
    ) -> Result<()> {
        let refuse = |reason: &str, fix: &str| {
            Err(Error::new(format!("cannot share {}: {reason}", text::path(&source))).fix(fix))
        };
        if request.private.iter().any(|private| is_within(&source, private)) {
            return refuse(
                "Gabion's own state and settings are never visible inside",
                "choose another directory",
            );
        }
        if (is_in_kernel_directory(&source) || is_in_kernel_directory(&target))
            && !is_within(&source, Path::new("/dev/shm"))
        {
            return refuse("the sandbox has a /dev, /proc and /sys of its own", "choose another path");
        }
        let file_type = source.metadata().cannot_on("share", &source)?.file_type();
        let is_directory = file_type.is_dir();
        if !is_directory && !file_type.is_file() {
            return refuse("it is a socket, pipe or device", "reach a service of the host with --host-port");
        }
        let depth = is_directory.then_some(Depth::Everything);
        self.shares.push(Share { source, target, is_directory, access, role, depth, group: None });
        Ok(())
    }
}

/// Whether a value of `--show` is a glob, or a path from the top of the project. Neither can be mounted.
fn is_pattern(path: &Path, workspace: &Path) -> bool {
    if path.symlink_metadata().is_ok() {
        return false;
    }
    path.to_string_lossy().contains(['*', '?', '['])
        || workspace.join(path.strip_prefix("/").unwrap_or(path)).exists()
}
