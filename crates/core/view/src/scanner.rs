//! Notices secrets that appear, after a sandbox has started, in the directories that it shares with the host.
//!
//! A project that has a baseline is not scanned, because the sandbox does not see the host's directory.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gabion_policy::Settings;
use gabion_policy::paths::is_within;
use gabion_store::Store;
use gabion_survey::{Depth, FindingKind, Survey, SurveyScope};

use crate::{Mask, Request, View, dotfiles, masking};

/// Remembers which secrets a start dealt with, in order to find newer ones.
pub struct SecretScanner {
    /// The directories to scan, and how far.
    roots: Vec<(PathBuf, Depth)>,
    skip: Vec<PathBuf>,
    /// The secrets that the start has dealt with.
    handled: HashSet<PathBuf>,
}

impl SecretScanner {
    pub fn new(view: &View, request: &Request<'_>) -> Self {
        let mut roots = Vec::new();
        for share in &view.shares {
            if share.role.is_user_chosen()
                && view.baseline_root(share).is_none()
                && let Some(depth) = share.depth
            {
                roots.push((share.source.clone(), depth));
            }
        }
        let mut handled = HashSet::new();
        for (root, survey) in &view.surveys {
            handled.extend(paths_of_findings(root, survey, needs_hiding));
        }
        for (path, mask) in &view.masks {
            if matches!(mask, Mask::Scrubbed(_)) {
                handled.insert(path.clone());
            }
        }
        let skip = masking::skipped_paths(&masking::private_paths(request));
        Self { roots, skip, handled }
    }

    /// Returns the paths that a new start would hide or scrub, and that the running sandbox can read.
    pub fn find_exposed(&self, store: &Store, settings: &Settings) -> Vec<PathBuf> {
        let is_new = |path: &Path| {
            !self.handled.contains(path) && !settings.show.iter().any(|shown| is_within(path, shown))
        };
        let mut exposed = Vec::new();
        for (root, depth) in &self.roots {
            let scope = SurveyScope { root, depth: *depth, hide: &settings.hide, skip: &self.skip };
            let Ok(survey) = scope.survey(store) else { continue };
            for path in paths_of_findings(root, &survey, needs_hiding) {
                if is_new(&path) {
                    exposed.push(path);
                }
            }
            for file in paths_of_findings(root, &survey, |found| found == FindingKind::Settings) {
                if is_new(&file)
                    && dotfiles::read_scrubbed(&file).is_some_and(|scrubbed| scrubbed.had_credentials)
                    && file.canonicalize().is_ok_and(|real| is_new(&real))
                {
                    exposed.push(file);
                }
            }
        }
        exposed
    }
}

fn paths_of_findings(root: &Path, survey: &Survey, predicate: fn(FindingKind) -> bool) -> Vec<PathBuf> {
    let findings = survey.findings().filter(|(_, finding)| predicate(finding.found));
    findings.map(|(directory, finding)| root.join(directory).join(&finding.name)).collect()
}

fn needs_hiding(found: FindingKind) -> bool {
    matches!(found, FindingKind::Secret | FindingKind::Hidden | FindingKind::Unsearched)
}
