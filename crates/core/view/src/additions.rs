//! Puts a request's [`Additions`] into the view: agents' programs, settings, histories and logins, and prepared mounts.

use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::Access;
use gabion_policy::paths::{self, below};
use gabion_survey::Depth;
use rustix::fs::FileType;

use crate::dotfiles::read_scrubbed;
use crate::links::{LinkResolver, canonicalize_parent};
use crate::secret_paths::is_in_secret;
use crate::tools::{outermost_node_modules, share_tool};
use crate::{Additions, Request, Role, Share, View, has_program};

/// How deep a directory of settings is searched for links.
const MAX_SEARCH_DEPTH: usize = 4;
/// How many entries of a directory of settings are searched for links.
const MAX_SEARCHED_ENTRIES: usize = 4096;
const UNSEARCHED_NAMES: [&str; 2] = ["node_modules", ".git"];

pub(crate) fn add(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    let additions = request.additions;
    for program in &additions.programs {
        add_program(view, request, resolver, program);
    }
    for (source, target, access) in &additions.prepared_mounts {
        let share = Share::at_same_path(target.clone(), source.is_dir(), Role::Prepared);
        view.shares.push(Share { source: source.clone(), access: *access, ..share });
    }
    for (source, target) in &additions.host_settings {
        add_host_settings(view, request, resolver, source, target);
    }
    for (path, content) in &additions.files {
        let Some(path) = unshared_target(view, request, path) else { continue };
        view.files.insert(path, content.clone());
    }
    for (source, target) in &additions.histories {
        let Some(target) = unshared_target(view, request, target) else { continue };
        let share = Share::at_same_path(target, true, Role::History);
        view.shares.push(Share { source: source.clone(), access: Access::CopyOnWrite, ..share });
    }
    for (link, target) in &additions.login_links {
        let Some(link) = unshared_target(view, request, link) else { continue };
        view.fixed_links.insert(link, target.clone());
    }
    for (source, target) in &additions.logins {
        let Some(target) = unshared_target(view, request, target) else { continue };
        let share = Share::at_same_path(target, source.is_dir(), Role::Login);
        view.shares.push(Share { source: source.clone(), access: Access::ReadWrite, ..share });
    }
}

/// Translates an addition's path into the view's. Returns `None` if a share already shows the host's own file there.
fn unshared_target(view: &View, request: &Request<'_>, path: &Path) -> Option<PathBuf> {
    let target = match below(path, request.home) {
        Some(rest) => view.follow_generated_links(&view.home.join(rest)),
        None => view.follow_generated_links(path),
    };
    if view.share_showing(&target).is_some() { None } else { Some(target) }
}

/// Gives the sandbox a scrubbed copy of a settings file, or shares a directory of settings.
fn add_host_settings(
    view: &mut View,
    request: &Request<'_>,
    resolver: &LinkResolver<'_>,
    source: &Path,
    target: &Path,
) {
    let Ok(resolved) = resolver.resolve(source) else { return };
    let Some(target) = unshared_target(view, request, target) else { return };
    let real = resolved.path;
    if real.is_dir() {
        share_tool(view, resolver, &real, Depth::OutsidePackages);
        let agent_directory =
            source.parent().and_then(|parent| parent.canonicalize().ok()).unwrap_or_default();
        let repository = real
            .ancestors()
            .find(|ancestor| !agent_directory.starts_with(ancestor) && ancestor.join(".git").exists());
        let mut search =
            LinkSearch { request, resolver, root: &real, repository, entries_left: MAX_SEARCHED_ENTRIES };
        search.share_link_targets(view, Path::new(""));
        if target != real {
            view.symlinks.insert(target, real);
        }
    } else if !is_in_secret(&real)
        && let Some(scrubbed) = read_scrubbed(&real)
    {
        view.files.insert(target, scrubbed.content);
    }
}

/// Makes a program of the host work inside. An image that lacks the program gets it under `/opt/gabion`.
fn add_program(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>, program: &Path) {
    let Ok(resolved) = resolver.resolve(program) else { return };
    // A script from npm needs the packages beside it.
    let packages = outermost_node_modules(&resolved.path);
    let source = match packages {
        Some(packages) if request.runs_linux_programs() => packages,
        _ => &resolved.path,
    };
    let is_shared = view.share_showing(&resolved.path).is_some();
    let Some(image) = &mut view.image else {
        view.symlinks.extend(resolved.links.iter().cloned());
        share_tool(view, resolver, source, Depth::TopLevel);
        return;
    };
    let Some(name) = program.file_name().map(Path::new) else { return };
    if is_shared || has_program(&image.base, &image.root, name) {
        return;
    }

    let target = Path::new("/opt/gabion").join(name).join(source.file_name().unwrap_or_default());
    let program_inside = paths::join(&target, below(&resolved.path, source).unwrap_or(Path::new("")));
    let original_path = image.path_inside(program);
    if !image.root.has(&original_path) {
        image.symlinks.insert(original_path, program_inside.clone());
    }
    image.symlinks.insert(Path::new("/usr/local/bin").join(name), program_inside);
    let is_directory = source.is_dir();
    view.shares.push(Share {
        source: source.to_owned(),
        depth: is_directory.then_some(Depth::TopLevel),
        ..Share::at_same_path(target, is_directory, Role::Tool)
    });
}

/// Searches a directory of settings for the links of a dotfile manager, and shares what they lead to.
///
/// Such a manager links each entry at the top, or each file to one with the same relative path. Any other link may have
/// come with a stranger's plugin, and could lead anywhere.
struct LinkSearch<'a> {
    request: &'a Request<'a>,
    resolver: &'a LinkResolver<'a>,
    /// The directory of settings.
    root: &'a Path,
    /// A repository that the directory is in. Its links may not lead out of it.
    repository: Option<&'a Path>,
    entries_left: usize,
}

impl LinkSearch<'_> {
    /// Searches `directory`, which is relative to the root.
    fn share_link_targets(&mut self, view: &mut View, directory: &Path) {
        let depth = directory.iter().count();
        let entries = tree::open_root(&self.root.join(directory)).and_then(tree::entries).unwrap_or_default();
        for (name, file_type) in entries {
            if self.entries_left == 0 {
                return;
            }
            self.entries_left -= 1;
            let relative = directory.join(&name);
            if file_type == FileType::Symlink {
                self.share_link_target(view, &relative, depth);
            } else if file_type == FileType::Directory
                && depth < MAX_SEARCH_DEPTH
                && !UNSEARCHED_NAMES.iter().any(|skipped| name == *skipped)
            {
                self.share_link_targets(view, &relative);
            }
        }
    }

    fn share_link_target(&self, view: &mut View, relative: &Path, depth: usize) {
        let link = self.root.join(relative);
        let Ok(resolved) = self.resolver.resolve(&link) else { return };
        let expected_ending = Path::new(self.root.file_name().unwrap_or_default()).join(relative);
        let has_same_path = resolved.path.is_file() && resolved.path.ends_with(expected_ending);
        if (depth == 0 || has_same_path) && self.may_show(&resolved.path) {
            share_tool(view, self.resolver, &link, Depth::OutsidePackages);
        }
    }

    fn may_show(&self, real: &Path) -> bool {
        !is_in_secret(real)
            && self.repository.is_none_or(|repository| real.starts_with(repository))
            && !self.overlaps_agent_state(real)
    }

    /// Whether `real` overlaps the agent's generated files or its history, of which the sandbox has its own.
    fn overlaps_agent_state(&self, real: &Path) -> bool {
        let Additions { files, histories, .. } = self.request.additions;
        files
            .iter()
            .map(|(path, _)| path)
            .chain(histories.iter().map(|(_, path)| path))
            .flat_map(|path| [path.canonicalize().ok(), canonicalize_parent(path)])
            .flatten()
            .any(|path| path.starts_with(real) || real.starts_with(path))
    }
}
