//! What agents and secrets add to a view.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_policy::paths::below;
use gabion_policy::{Access, secrets};
use gabion_survey::Depth;
use rustix::fs::FileType;

use super::dotfiles::read_scrubbed;
use super::links::Links;
use super::tools::Tools;
use super::{Request, Role, Share, View};

/// How far a directory of settings is searched for links.
const LINK_DEPTH: usize = 4;
const MOST_ENTRIES: usize = 4096;

/// Paths inside start as `HOME` has it.
#[derive(Default)]
pub struct Additions {
    /// `-e` overrides these.
    pub variables: Vec<(String, String)>,
    pub placeholders: Vec<(String, String)>,
    pub git_settings: Vec<(String, String)>,
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Settings of the host's, and where they are inside.
    pub brought: Vec<(PathBuf, PathBuf)>,
    pub programs: Vec<PathBuf>,
    /// Directories in the state directory, and where they are inside.
    pub histories: Vec<(PathBuf, PathBuf)>,
    /// The files that secrets are read from, with no link in their paths.
    pub secret_files: Vec<PathBuf>,
}

pub(super) fn add(view: &mut View, request: &Request<'_>, links: &Links<'_>) {
    let additions = request.additions;
    for program in &additions.programs {
        let Some(real) = view.follow(links, program) else { continue };
        // A script from npm needs the packages beside it.
        let packages = real.ancestors().filter(|above| above.ends_with("node_modules")).last();
        Tools { view, links }.share(packages.unwrap_or(&real), Depth::TopLevel);
    }
    // `None` where the sandbox sees the host's own.
    let place = |view: &View, path: &Path| {
        let path = view.through_symlinks(
            &below(path, request.home).map_or(path.to_owned(), |rest| view.home.join(rest)),
        );
        view.share_showing(&path).is_none().then_some(path)
    };
    for (source, target) in &additions.brought {
        let Some((real, target)) =
            links.resolve(source).ok().map(|found| found.path).zip(place(view, target))
        else {
            continue;
        };
        if real.is_dir() {
            Tools { view, links }.share(&real, Depth::OutsidePackages);
            share_linked(view, links, &real, 0, &mut { MOST_ENTRIES });
            view.symlinks.extend((target != real).then_some((target, real)));
        } else if !is_secret(&real) {
            view.files.extend(read_scrubbed(&real).map(|(content, _)| (target, content)));
        }
    }
    for (path, content) in &additions.files {
        view.files.extend(place(view, path).map(|path| (path, content.clone())));
    }
    for (source, target) in &additions.histories {
        let share = |target| Share {
            source: source.clone(),
            access: Access::CopyOnWrite,
            ..Share::in_place(target, true, Role::History)
        };
        view.shares.extend(place(view, target).map(share));
    }
}

fn is_secret(path: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().as_bytes().to_owned();
    path.ancestors().any(|inner| {
        secrets::classify(
            &inner.parent().map(name).unwrap_or_default(),
            &name(inner),
            inner != path || path.is_dir(),
        )
        .is_some()
    })
}

/// Dotfile managers link each entry, or each file under its own name. Any other link that is further down may have
/// come with a stranger's plugin, and could lead anywhere.
fn share_linked(view: &mut View, links: &Links<'_>, directory: &Path, depth: usize, budget: &mut usize) {
    for (name, kind) in tree::open_root(directory).and_then(tree::entries).unwrap_or_default() {
        let Some(left) = budget.checked_sub(1) else { return };
        *budget = left;
        let path = directory.join(&name);
        if kind == FileType::Directory
            && depth < LINK_DEPTH
            && !["node_modules", ".git"].iter().any(|skipped| name == *skipped)
        {
            share_linked(view, links, &path, depth + 1, budget);
        }
        let Some(Ok(found)) = (kind == FileType::Symlink).then(|| links.resolve(&path)) else { continue };
        let is_namesake =
            found.path.is_file() && found.path.iter().rev().take(2).eq(path.iter().rev().take(2));
        if (depth == 0 || is_namesake) && !is_secret(&found.path) {
            Tools { view, links }.share(&path, Depth::OutsidePackages);
        }
    }
}
