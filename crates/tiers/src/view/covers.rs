//! Decides what is hidden or replaced in the shares.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Result, tree};
use gabion_policy::hide::{HidePattern, MATCHING};
use gabion_policy::paths::is_within;
use gabion_policy::{Access, secrets};
use gabion_survey::{Found, Kind, Scope};

use super::git::{self, IndexPatch};
use super::{KERNEL_DIRECTORIES, Request, Role, View, dotfiles, links};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Secret,
    Asked,
    /// A directory that could not be searched.
    Unsearched,
    /// Gabion's own state or settings.
    Private,
}

#[derive(Clone, Debug)]
pub enum Cover {
    Hidden(Reason),
    /// Shown with this content instead.
    Scrubbed(Vec<u8>),
    GitIndex(IndexPatch),
}

pub(super) fn add(view: &mut View, request: &Request<'_>) -> Result<()> {
    let mut private = request.private.to_vec();
    private.extend(request.private.iter().flat_map(|path| request.mounts.aliases(path)));
    let mut skip = private.clone();
    skip.extend(KERNEL_DIRECTORIES.iter().chain(&["/run", "/usr"]).map(PathBuf::from));

    let mut hidden: Vec<(PathBuf, Kind, Reason)> = Vec::new();
    let mut settings = Vec::new();
    let mut repositories = Vec::new();
    for share in &view.shares {
        let Some(depth) = share.depth else { continue };
        let is_chosen = share.role >= Role::Workspace;
        // A pattern such as `*.json` is meant for the project, and would break the tools.
        let hide = if is_chosen { request.settings.hide.as_slice() } else { &[] };
        let survey = Scope { root: &share.source, depth, hide, skip: &skip }.survey(request.store)?;
        for (directory, finding) in survey.findings() {
            let path = || share.source.join(directory).join(&finding.name);
            match finding.found {
                Found::Secret => hidden.push((path(), finding.kind, Reason::Secret)),
                Found::Hidden => hidden.push((path(), finding.kind, Reason::Asked)),
                Found::Unsearched => hidden.push((path(), finding.kind, Reason::Unsearched)),
                Found::Settings => settings.push(path()),
                Found::Repository if share.access == Access::ReadWrite => {
                    repositories.push((share.source.clone(), path()));
                    let pinned = if finding.kind == Kind::Directory {
                        &mut view.repositories
                    } else {
                        &mut view.trusted_later
                    };
                    pinned.push(path());
                }
                Found::Repository if is_chosen => repositories.push((share.source.clone(), path())),
                Found::TrustedLater if share.access == Access::ReadWrite => {
                    view.trusted_later.push(path());
                    view.trusted_later.extend(links::trace(&path()).map(|target| target.path));
                }
                Found::Certificates(_) | Found::Repository | Found::TrustedLater => {}
            }
        }
        if is_chosen {
            view.surveys.insert(share.source.clone(), survey);
        }
    }
    hidden.extend(asked_outside_surveys(view, request).map(|path| (path, Kind::Symlink, Reason::Asked)));

    let shown = Shown::new(&request.settings.show);
    for file in settings.into_iter().filter(|file| !shown.reveals(file, Reason::Secret)) {
        let Ok(real) = file.canonicalize() else { continue };
        match dotfiles::read_scrubbed(&file) {
            Some((content, true)) => drop(view.covers.insert(real, Cover::Scrubbed(content))),
            None if real.is_file() => hidden.push((file, Kind::Symlink, Reason::Secret)),
            _ => {}
        }
    }
    view.covers.retain(|file, _| !shown.reveals(file, Reason::Secret));
    let mut covers = Vec::with_capacity(hidden.len());
    for (path, kind, reason) in hidden {
        shown.hide(&mut covers, path, kind, reason);
    }
    covers.extend(
        private
            .into_iter()
            .filter(|path| has_parent(path))
            .map(|path| (path, Cover::Hidden(Reason::Private))),
    );
    // Built in one go, which is much quicker for thousands. Of two covers for a path, the later wins.
    view.covers = std::mem::take(&mut view.covers).into_iter().chain(covers).collect();
    drop_covered(view);
    git::protect_tracked(view, request.store, &repositories);
    Ok(())
}

/// What the patterns with a path match beyond the workspace and the mounts, or through a link.
fn asked_outside_surveys(view: &View, request: &Request<'_>) -> impl Iterator<Item = PathBuf> {
    let is_searched = |pattern: &str| {
        pattern.contains("**") && view.surveys.keys().any(|root| is_within(Path::new(pattern), root))
    };
    let patterns = request.settings.hide.iter().filter(|pattern| matches!(pattern, HidePattern::Path(_)));
    let matches = patterns.map(ToString::to_string).filter(move |pattern| !is_searched(pattern));
    let paths =
        matches.flat_map(|pattern| glob::glob_with(&pattern, MATCHING).into_iter().flatten().flatten());
    paths.filter_map(|path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
}

/// The paths of `--show`, and where they lead.
struct Shown(Vec<PathBuf>);

impl Shown {
    fn new(show: &[PathBuf]) -> Self {
        let in_real_parent =
            |path: &PathBuf| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        Self(
            show.iter().flat_map(|path| [in_real_parent(path), path.canonicalize().ok()]).flatten().collect(),
        )
    }

    /// Showing a directory reveals the secrets in it, but not what the user asked to hide.
    fn reveals(&self, path: &Path, reason: Reason) -> bool {
        self.0
            .iter()
            .any(|shown| if reason == Reason::Asked { path == shown } else { is_within(path, shown) })
    }

    fn hide(&self, covers: &mut Vec<(PathBuf, Cover)>, path: PathBuf, kind: Kind, reason: Reason) {
        if self.reveals(&path, reason) {
            return;
        }
        if self.0.iter().any(|shown| is_within(shown, &path)) {
            for (name, file_type) in tree::open_root(&path).and_then(tree::entries).unwrap_or_default() {
                self.hide(covers, path.join(name), file_type.into(), reason);
            }
            return;
        }
        // The content of a link must be unreadable by its other name too.
        if kind == Kind::Symlink
            && let Ok(target) = links::trace(&path)
            && target.path != path
        {
            let name = path.file_name().unwrap_or_default().as_bytes();
            if reason == Reason::Secret
                && target.path.is_dir()
                && secrets::classify(b"", name, true).is_none()
            {
                return;
            }
            if has_parent(&target.path) {
                self.hide(covers, target.path, Kind::File, reason);
            }
        }
        covers.push((path, Cover::Hidden(reason)));
    }
}

/// A mask would otherwise make the missing directories appear.
fn has_parent(path: &Path) -> bool {
    path.parent().is_some_and(Path::is_dir)
}

/// Leaves out the programs and generated files that lie within something hidden.
fn drop_covered(view: &mut View) {
    let mut shares = std::mem::take(&mut view.shares);
    shares.retain(|share| !matches!(share.role, Role::System | Role::Tool) || !view.hides(&share.source));
    view.shares = shares;
    let covers = &view.covers;
    let is_asked = |path: &Path| {
        path.ancestors().any(|above| matches!(covers.get(above), Some(Cover::Hidden(Reason::Asked))))
    };
    view.files.retain(|path, _| !is_asked(path));
    view.symlinks.retain(|path, _| !is_asked(path));
}
