//! The view itself, which is plain data. The modules that `assemble.rs` calls fill it in.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_baseline::Manifest;
use gabion_policy::paths::{self, is_within};
use gabion_store::{Baseline, CachedDirectory, Repository};
use gabion_survey::Survey;
use gabion_survey::git_secrets::Redaction;

use crate::{ImageView, LinkResolver, Mask, Role, Share};

/// The files and the environment that one sandbox sees.
///
/// Its paths are laid out as on the host, even when there is an image. [`View::place`] translates them.
#[derive(Default)]
pub struct View {
    pub shares: Vec<Share>,
    /// What is hidden or replaced within the shares, by path on the host.
    pub masks: BTreeMap<PathBuf, Mask>,
    /// Paths that the host will later run or obey, such as git's hooks. They stay read-only even in a share
    /// that writes to the host directly.
    pub trusted_later: Vec<PathBuf>,
    /// The trusted paths that have an ordinary name, and that the host reaches through a link or through git's
    /// settings.
    pub trusted_indirectly: Vec<PathBuf>,
    /// Git directories that the sandbox must not rename, since the trusted paths in them would move too.
    pub pinned_git_directories: Vec<PathBuf>,
    /// The repositories of the workspace, as the sandbox sees them.
    pub git: Vec<Repository>,
    /// If the workspace's git directory lies outside it: the top of the working tree, and git's common directory.
    pub outer: Option<(PathBuf, PathBuf)>,
    /// What the project's overlay lies on, unless that is the host's directory or a snapshot's copy.
    pub baseline: Option<ProjectBaseline>,
    /// Copies of the git objects that the project borrows. They must be kept for as long as the sandbox runs.
    pub borrowed_objects: Vec<CachedDirectory>,
    /// The copy of the files that packages installed in `/etc` and `/var`. It must be kept for as long as the sandbox runs.
    pub package_files: Option<CachedDirectory>,
    /// For each repository, the objects that the baseline leaves out because they hold secrets.
    pub git_secrets: Vec<GitSecrets>,
    /// If the project was too large to get a baseline, the reason to give the user.
    pub not_copied: Option<String>,
    /// Hidden files that git tracks, so that their history is still visible.
    pub tracked_secrets: Vec<PathBuf>,
    /// Files that look like secrets but are shown because they are committed, each with the digest of its content.
    pub(crate) committed_files: BTreeMap<PathBuf, String>,
    /// The project's files that are shown without their secrets.
    pub redacted: Vec<PathBuf>,
    /// Whether anything is revealed that would otherwise be hidden or scrubbed.
    pub shows_secrets: bool,
    /// The secrets that are revealed. A survey may not know of them, since some are found only by their content.
    pub(crate) revealed: Vec<PathBuf>,
    /// The values of `--hide` and `--show` that match nothing, each with its flag.
    pub unmatched_patterns: Vec<String>,
    /// The surveys of the workspace and of the user's mounts, by the share's source.
    pub surveys: BTreeMap<PathBuf, Survey>,
    /// The generated files, with their contents.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    /// The generated links, with their targets.
    pub symlinks: BTreeMap<PathBuf, PathBuf>,
    /// Generated links that the sandbox cannot replace.
    pub fixed_links: BTreeMap<PathBuf, PathBuf>,
    /// The home directory, with its links resolved.
    pub home: PathBuf,
    /// The user's name inside. It is not set when an image supplies the accounts.
    pub user: String,
    pub image: Option<ImageView>,
    /// The files of CAs that the tools' settings name.
    pub(crate) named_certificates: Vec<PathBuf>,
    /// The CAs that the host trusts: certificates in PEM, and directories that have more. They are filled in
    /// only for a light tier, and for a sandbox that has a CA of its own.
    pub roots: (Vec<u8>, Vec<PathBuf>),
    /// The command's environment, as `NAME=VALUE` entries.
    pub environment: Vec<OsString>,
}

/// A baseline with the list of its files.
pub struct ProjectBaseline {
    pub baseline: Baseline,
    pub manifest: Manifest,
}

/// The result of searching one repository's objects for secrets.
pub struct GitSecrets {
    /// The git directory that has the objects.
    pub common: PathBuf,
    /// The top of the repository's first working tree.
    pub worktree: PathBuf,
    /// After an error, none of the repository's objects are shown.
    pub redaction: Result<Redaction>,
}

impl View {
    /// Translates a path of the view into the path that the sandbox uses. They differ only in an image.
    pub fn place(&self, path: &Path) -> PathBuf {
        match &self.image {
            Some(image) => image.path_inside(path),
            None => path.to_owned(),
        }
    }

    /// Whether the file looks like a secret, and is shown because it is committed.
    pub fn shows_as_committed(&self, path: &Path) -> bool {
        self.committed_files.contains_key(path)
    }

    /// Whether a path of the host, or a directory above it, is hidden.
    pub fn hides(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| matches!(self.masks.get(ancestor), Some(Mask::Hidden(_))))
    }

    /// Returns the innermost share whose target contains `path`.
    pub fn share_showing(&self, path: &Path) -> Option<&Share> {
        let containing = self.shares.iter().filter(|share| is_within(path, &share.target));
        containing.max_by_key(|share| (share.target.as_os_str().len(), share.role))
    }

    /// Returns the index of the baseline's root that stands in for the share's source, if one does.
    pub fn baseline_root(&self, share: &Share) -> Option<usize> {
        if share.role != Role::Workspace {
            return None;
        }
        let roots = &self.baseline.as_ref()?.baseline.roots;
        roots.iter().position(|root| root.0 == share.source)
    }

    /// Whether the tools that mise has installed are shared.
    pub(crate) fn has_mise(&self) -> bool {
        self.shares.iter().any(|share| share.role == Role::Tool && share.source.ends_with("mise"))
            || std::env::var_os("MISE_DATA_DIR").is_some()
    }

    /// Returns git's common directory, if it lies outside the workspace and is shared.
    pub(crate) fn outer_git_directory(&self) -> Option<&Path> {
        self.outer.as_ref().map(|(_, common)| common.as_path())
    }

    /// Resolves a path of the host, and recreates the links on its way so that the same path works inside.
    pub(crate) fn resolve_and_mirror(&mut self, resolver: &LinkResolver<'_>, path: &Path) -> Option<PathBuf> {
        let resolved = resolver.resolve(path).ok()?;
        self.symlinks.extend(resolved.links);
        Some(resolved.path)
    }

    /// Returns where `path` leads inside, taking only the generated links into account.
    pub(crate) fn follow_generated_links(&self, path: &Path) -> PathBuf {
        for (link, target) in &self.symlinks {
            // No link is ever made at or above the home directory.
            if !is_within(&self.home, link)
                && let Some(parent) = link.parent()
                && let Some(rest) = paths::below(path, link)
            {
                return paths::normalize(&parent.join(target).join(rest));
            }
        }
        path.to_owned()
    }
}
