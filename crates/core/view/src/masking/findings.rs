//! Surveys the shares, and collects the paths whose names call for hiding or scrubbing.

use std::path::{Path, PathBuf};

use gabion_base::Result;
use gabion_policy::Access;
use gabion_policy::paths::is_within;
use gabion_survey::{Depth, EntryKind, FindingKind, SurveyScope};

use super::SKIPPED_BELOW_ROOT;
use super::expand::expand;
use super::shown::ShownPaths;
use crate::git::DotGit;
use crate::{HideReason, Mask, Request, View, links};

/// A path that will be hidden, unless the user shows it.
pub(super) struct HiddenPath {
    pub path: PathBuf,
    /// A path of unknown kind is given [`Kind::Symlink`], so that whatever it may lead to is hidden too.
    pub kind: EntryKind,
    pub reason: HideReason,
}

/// What has been found in the shares, before `--show` is applied.
#[derive(Default)]
pub(super) struct Findings {
    pub hidden: Vec<HiddenPath>,
    /// Settings files, which may have credentials in them.
    pub settings_files: Vec<PathBuf>,
    /// Files that are to be shown with another content.
    pub replaced: Vec<(PathBuf, Mask)>,
    /// The replaced files that lie in a secret directory, whose other entries are then hidden one by one.
    pub replaced_in_secret_directories: Vec<PathBuf>,
    pub dot_gits: Vec<DotGit>,
}

impl Findings {
    /// Searches the shares. It also stores in `view` the surveys, and the paths that the host trusts.
    pub fn collect(
        view: &mut View,
        request: &Request<'_>,
        shown: &ShownPaths,
        skip: &[PathBuf],
    ) -> Result<Self> {
        let mut findings = Self::default();
        let opened_directories = findings.survey_shares(view, request, shown, skip)?;
        findings.search_secret_directories(opened_directories, request, skip)?;
        findings.expand_path_patterns(view, request)?;
        // No survey finds a `.git` that lies above the workspace.
        if let Some((root, _)) = &view.outer
            && root != request.workspace
            && request.past.project.is_none()
        {
            findings
                .dot_gits
                .push(DotGit { share_source: request.workspace.to_owned(), path: root.join(".git") });
        }
        Ok(findings)
    }

    /// Yields the paths that may be shown with another content.
    pub fn paths_to_replace(&self) -> impl Iterator<Item = &PathBuf> {
        self.settings_files.iter().chain(self.replaced.iter().map(|(path, _)| path))
    }

    pub fn hide(&mut self, path: PathBuf, kind: EntryKind, reason: HideReason) {
        self.hidden.push(HiddenPath { path, kind, reason });
    }

    /// Returns the secret directories that `--show` opens, and in which a `--hide` pattern may still match.
    fn survey_shares(
        &mut self,
        view: &mut View,
        request: &Request<'_>,
        shown: &ShownPaths,
        skip: &[PathBuf],
    ) -> Result<Vec<PathBuf>> {
        let mut opened_directories = Vec::new();
        for share in &view.shares {
            let Some(depth) = share.depth else { continue };
            let is_chosen = share.role.is_user_chosen();
            let writes_to_host = share.access == Access::ReadWrite;
            // A pattern such as `*.json` is meant for the project, and would break the tools.
            let hide = if is_chosen { request.settings.hide.as_slice() } else { &[] };
            let survey = SurveyScope { root: &share.source, depth, hide, skip }.survey(request.store)?;
            for (directory, finding) in survey.findings() {
                let path = || share.source.join(directory).join(&finding.name);
                match finding.found {
                    FindingKind::Secret => {
                        if finding.kind == EntryKind::Directory && !hide.is_empty() && shown.overlaps(&path())
                        {
                            opened_directories.push(path());
                        }
                        self.hide(path(), finding.kind, HideReason::Secret);
                    }
                    FindingKind::Hidden => self.hide(path(), finding.kind, HideReason::Requested),
                    FindingKind::Unsearched => self.hide(path(), finding.kind, HideReason::Unsearched),
                    FindingKind::Settings => self.settings_files.push(path()),
                    FindingKind::Repository if writes_to_host || is_chosen => {
                        self.dot_gits.push(DotGit { share_source: share.source.clone(), path: path() });
                        if writes_to_host && finding.kind == EntryKind::Directory {
                            view.pinned_git_directories.push(path());
                        } else if writes_to_host {
                            view.trusted_later.push(path());
                        }
                    }
                    FindingKind::TrustedLater if is_chosen => {
                        if writes_to_host {
                            view.trusted_later.push(path());
                        }
                        if finding.kind == EntryKind::Symlink
                            && let Ok(resolved) = links::trace(&path())
                        {
                            view.trusted_indirectly.extend(resolved.into_paths());
                        }
                    }
                    FindingKind::Certificates(_) | FindingKind::Repository | FindingKind::TrustedLater => {}
                }
            }
            if is_chosen {
                view.surveys.insert(share.source.clone(), survey);
            }
        }
        Ok(opened_directories)
    }

    /// Applies the `--hide` patterns within secret directories that `--show` opens. A survey does not enter a secret
    /// directory, so each needs a survey of its own.
    fn search_secret_directories(
        &mut self,
        mut pending: Vec<PathBuf>,
        request: &Request<'_>,
        skip: &[PathBuf],
    ) -> Result<()> {
        while let Some(root) = pending.pop() {
            let scope =
                SurveyScope { root: &root, depth: Depth::Everything, hide: &request.settings.hide, skip };
            for (directory, finding) in scope.survey(request.store)?.findings() {
                let path = root.join(directory).join(&finding.name);
                match finding.found {
                    FindingKind::Hidden | FindingKind::Unsearched => {
                        self.hide(path, finding.kind, HideReason::Requested)
                    }
                    FindingKind::Secret if finding.kind == EntryKind::Directory => pending.push(path),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Adds what the `--hide` patterns with a path match beyond the workspace and the mounts, or through a link.
    fn expand_path_patterns(&mut self, view: &View, request: &Request<'_>) -> Result<()> {
        for pattern in &request.settings.hide {
            if !pattern.is_path {
                continue;
            }
            let text = pattern.to_string();
            // Only a pattern that is costly to expand is left to the surveys.
            if text.contains("**") && is_within_surveys(view, &text) {
                continue;
            }
            for path in expand(&text)? {
                if !pattern.is_for_directories || path.is_dir() || path.is_symlink() {
                    self.hide(path, EntryKind::Symlink, HideReason::Requested);
                }
            }
        }
        Ok(())
    }
}

/// Whether a survey has searched the whole directory in which an absolute pattern's first wildcard lies.
fn is_within_surveys(view: &View, pattern: &str) -> bool {
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default();
    let start = Path::new(literal.rsplit_once('/').map_or(literal, |(directory, _)| directory));
    let has_gaps = |root: &Path| SKIPPED_BELOW_ROOT.iter().any(|skipped| is_within(Path::new(skipped), root));
    view.surveys.keys().any(|root| is_within(start, root) && !has_gaps(root))
        && start.canonicalize().is_ok_and(|real| real == start)
}
