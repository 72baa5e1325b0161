//! Puts an image in place of the host's system and tools.
//!
//! The rest of a view stays in the host's paths. [`ImageView::path_inside`] says where those are in the image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::accounts::{Account, MAX_ACCOUNT_FILE_SIZE};
use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result, text};
use gabion_jail::Kernel;
use gabion_policy::paths::{self, below, is_within};
use gabion_store::{RootFilesystem, SandboxImage};
use gabion_survey::holds_only_certificates;

use crate::image_view::PathMapping;
use crate::links::LinkResolver;
use crate::{DEFAULT_PATH, HideReason, ImageView, Mask, Request, Role, View, WORKSPACE, dotfiles, system};

/// The home directory of a user to whom the image gives no usable one.
const FALLBACK_HOME: &str = "/home/user";
const SUDO_SCRIPT: &str = include_str!("sudo.sh");

/// Looks up `USER` or `USER:GROUP` in the image's account files.
pub fn find_account(root: &RootFilesystem, user: &str) -> Result<Account> {
    let groups = if user.contains(':') { root.read("etc/group", MAX_ACCOUNT_FILE_SIZE) } else { Vec::new() };
    Account::find(user, &root.read("etc/passwd", MAX_ACCOUNT_FILE_SIZE), &groups)
}

/// Whether a program with this name is on the image's `PATH`.
pub fn has_program(base: &SandboxImage, root: &RootFilesystem, name: &Path) -> bool {
    let search_path = base.environment.iter().rev().find_map(|entry| entry.strip_prefix("PATH="));
    let mut directories = search_path.unwrap_or(DEFAULT_PATH).split(':');
    directories.any(|directory| root.has(&Path::new(directory).join(name)))
}

impl ImageView {
    /// Decides where the prepared mounts, the project and the home directory are in the image.
    fn add_mappings(&mut self, view: &View, request: &Request<'_>, has_project: bool) {
        for (_, target, _) in &request.additions.prepared_mounts {
            self.add_mapping(target, target);
        }
        if let Some((worktree, common)) = &view.outer {
            // Git finds the rest of its repository by paths that have to stay as they are.
            for path in [request.workspace, common, &worktree.join(".git")] {
                self.add_mapping(path, path);
            }
            if request.workspace != Path::new(WORKSPACE) {
                self.symlinks.insert(WORKSPACE.into(), request.workspace.into());
            }
        } else if has_project {
            self.add_mapping(request.workspace, Path::new(WORKSPACE));
        }
        let home = self.home.clone();
        self.add_mapping(&view.home, &home);
        self.add_mapping(request.home, &home);
    }

    fn add_file(&mut self, path: &str, mode: u32, content: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), (mode, content.into()));
    }

    fn add_system_files(&mut self, request: &Request<'_>) {
        for (name, content) in system::network_files(request) {
            self.add_file(&format!("/etc/{name}"), 0o644, content);
        }
        if !self.root.has(Path::new("/etc/mtab")) {
            self.symlinks.insert("/etc/mtab".into(), "/proc/self/mounts".into());
        }
        if self.base.map == IdMap::Single && self.root.is_directory(Path::new("etc/apt/apt.conf.d")) {
            // Apt checks that it has really become another user, and there is only one.
            self.add_file("/etc/apt/apt.conf.d/00gabion", 0o644, "APT::Sandbox::User \"root\";\n");
        }
        self.add_sudo(request);
        if !request.additions.is_build_step && !self.root.has(Path::new("/etc/gitconfig")) {
            // The project may belong to another user than the one who runs git.
            self.add_file("/etc/gitconfig", 0o644, "[safe]\n\tdirectory = *\n");
        }
    }

    /// Replaces a `sudo` that cannot work, or supplies one for a user who may write everywhere already.
    fn add_sudo(&mut self, request: &Request<'_>) {
        let has_single_id = self.base.map == IdMap::Single;
        let may_write_everywhere = self.account.ids.uid == 0 || has_single_id;
        let has_sudo = || self.root.has(Path::new("/usr/bin/sudo"));
        let has_shell = || self.root.has(Path::new("/bin/sh"));
        let needs_script = (has_single_id && has_sudo())
            || (!request.additions.is_build_step && may_write_everywhere && !has_sudo() && has_shell());
        if needs_script {
            self.add_file("/usr/bin/sudo", 0o755, SUDO_SCRIPT);
        } else if request.identity.kernel == Kernel::Gvisor && has_sudo() && !self.base.has_host_tools {
            self.add_file("/usr/bin/sudo", 0o4755, request.own_sudo);
        }
    }
}

/// Adds the image to a view, which must have the project already.
pub(crate) fn add(
    view: &mut View,
    request: &Request<'_>,
    base: &SandboxImage,
    resolver: &LinkResolver<'_>,
) -> Result<()> {
    let root = request.store.rooted(&[], &base.layers)?;
    let account = current_account(request, base, &root)?;
    let has_project = view.shares.iter().any(|share| share.role == Role::Workspace);
    let home = choose_home(&account, request.additions.is_build_step, has_project);
    for path in [&home].into_iter().chain(&base.directory) {
        root.resolve(path).cannot("follow the image's home or working directory")?;
    }
    if has_project && request.workspace == Path::new("/") {
        return Err(Error::new("the whole host cannot be the workspace of an image").fix("choose a project"));
    }

    let directory = match &base.directory {
        Some(directory) => directory.clone(),
        None if has_project => WORKSPACE.into(),
        None => home.clone(),
    };
    let mut required_directories: Vec<PathBuf> =
        base.volumes.iter().filter(|path| root.resolve(path).is_ok()).cloned().collect();
    required_directories.extend(["/tmp".into(), directory.clone()]);
    if !request.additions.is_build_step {
        required_directories.push(home.clone());
    }
    let mut image = ImageView {
        base: base.clone(),
        root,
        account,
        home,
        mappings: Vec::new(),
        files: BTreeMap::new(),
        symlinks: BTreeMap::new(),
        required_directories,
        directory,
        host_names_certificates: false,
    };
    image.add_mappings(view, request, has_project);
    image.add_system_files(request);
    add_user_settings(view, &mut image, request, resolver);
    if base.has_host_tools {
        // The image has its own copies of the host's settings.
        for path in ["/usr/etc", "/usr/local/etc"].map(Path::new) {
            if path.exists() {
                view.masks.insert(path.to_owned(), Mask::Hidden(HideReason::Private));
            }
        }
    }
    view.image = Some(image);
    Ok(())
}

/// Looks up the image's user, first in the account files as the sandbox has changed them, and then in the image's own.
fn current_account(request: &Request<'_>, base: &SandboxImage, root: &RootFilesystem) -> Result<Account> {
    if let Some(area) = request.past.areas.iter().find(|area| area.target == Path::new("/"))
        && !area.layers.is_empty()
    {
        let changed_root = request.store.rooted(&area.layers, &base.layers)?;
        if let Ok(account) = find_account(&changed_root, &base.user) {
            return Ok(account);
        }
    }
    find_account(root, &base.user)
}

fn choose_home(account: &Account, is_build_step: bool, has_project: bool) -> PathBuf {
    if let Some(home) = account.home.as_deref().map(paths::normalize) {
        let is_usable = is_build_step || home != Path::new("/");
        // The settings that go into the home directory must not end up in the project.
        let is_in_project = has_project && is_within(&home, Path::new(WORKSPACE));
        if is_usable && !is_in_project {
            return home;
        }
    }
    PathBuf::from(if is_build_step { "/" } else { FALLBACK_HOME })
}

/// Refuses a mount that contains a path which the image has somewhere else. What is hidden or pinned in a share has to
/// move together with the share.
pub(crate) fn check_mounts(view: &View) -> Result<()> {
    let Some(image) = &view.image else { return Ok(()) };
    for share in view.shares.iter().filter(|share| share.role == Role::Mount) {
        for PathMapping { in_view, inside } in &image.mappings {
            let Some(rest) = below(in_view, &share.target) else { continue };
            if *in_view == share.target || paths::join(&image.path_inside(&share.target), rest) == *inside {
                continue;
            }
            let message = format!(
                "cannot mount at {}: it would hold {}, which in an image is at {}",
                text::path(&share.target),
                text::path(in_view),
                text::path(inside)
            );
            return Err(Error::new(message).fix("give it a place of its own, as in --mount SRC:/mnt/src"));
        }
    }
    Ok(())
}

/// Copies the user's settings, with their name for git, their mirrors and their CAs, wherever the image has no such file.
fn add_user_settings(
    view: &mut View,
    image: &mut ImageView,
    request: &Request<'_>,
    resolver: &LinkResolver<'_>,
) {
    // The settings are collected in a view of their own, so that they can be filtered.
    let mut settings = View { home: view.home.clone(), ..View::default() };
    dotfiles::add_settings_files(&mut settings, request, resolver);
    let has_home = !request.additions.is_build_step || image.root.has(&image.home);
    let image_lacks = |path: &Path| !image.root.has(&image.path_inside(path));
    let should_copy = |path: &Path| {
        let has_directory =
            if is_within(path, &view.home) { has_home } else { is_within(path, Path::new("/etc")) };
        has_directory && image_lacks(path) && !image.files.contains_key(path)
    };

    let mut files: Vec<_> = settings.files.into_iter().filter(|(path, _)| should_copy(path)).collect();
    for path in &settings.named_certificates {
        if image_lacks(path)
            && resolver.resolve(path).is_ok_and(|resolved| holds_only_certificates(&resolved.path))
            && let Ok(content) = std::fs::read(path)
        {
            files.push((path.clone(), content));
        }
    }
    let symlinks = settings.symlinks.into_iter();
    view.symlinks =
        symlinks.filter(|(link, _)| below(link, &view.home).is_some() && should_copy(link)).collect();

    let host_home = request.home.as_os_str().as_encoded_bytes();
    if files.iter().any(|(_, content)| memchr::memmem::find(content, host_home).is_some()) {
        image.link_host_home(request.home);
    }
    view.files.extend(files);
    image.host_names_certificates = !settings.named_certificates.is_empty()
        || dotfiles::CA_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
    view.named_certificates = settings.named_certificates;
}
