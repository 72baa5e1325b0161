//! Keeps out of a baseline the secrets that git holds outside its history, such as in a stash or an index.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result};
use gabion_baseline::Exception;
use gabion_policy::paths::is_within;
use gabion_store::{Repository, Store};
use gabion_survey::git_secrets::{Progress, Redaction, SecretSearch, replace_ids};
use gabion_survey::{EntryKind, FindingKind};

use crate::{GitSecrets, Mask, Request, View};

impl View {
    /// Searches each repository, and records the results in the view.
    pub(crate) fn find_git_secrets(&mut self, request: &Request<'_>, progress: Progress<'_>) -> Result<()> {
        let link_targets = self.hidden_link_targets(request);
        let mut results = Vec::new();
        for (index, repository) in self.git.iter().enumerate() {
            if let Some(secrets) = self.search_repository(request, repository, &link_targets, progress)? {
                results.push((index, secrets));
            }
        }
        for (index, secrets) in results {
            if let Ok(redaction) = &secrets.redaction {
                self.git[index].stand_ins.extend(redaction.stand_ins.values().cloned());
                self.git[index].withheld_blobs.extend(redaction.secrets.keys().cloned());
            }
            self.git_secrets.push(secrets);
        }
        Ok(())
    }

    /// Returns `None` for a repository that needs no search. An interruption or a full disk is an error, and ends the
    /// start. Any other failure is part of the result, and only hides the objects.
    fn search_repository(
        &self,
        request: &Request<'_>,
        repository: &Repository,
        link_targets: &[PathBuf],
        progress: Progress<'_>,
    ) -> Result<Option<GitSecrets>> {
        let settings = request.settings;
        let common = &repository.common;
        let Some((root, survey)) = self.surveys.iter().rfind(|(root, _)| is_within(common, root)) else {
            return Ok(None);
        };
        let Some(worktree) = repository.worktrees.first() else { return Ok(None) };
        let objects = common.join("objects");
        if self.hides(&objects) || settings.show.iter().any(|shown| is_within(&objects, shown)) {
            return Ok(None);
        }

        let interruption: Cell<Option<Error>> = Cell::new(None);
        let report_progress = |done, total| {
            let result = progress(done, total);
            if let Err(error) = &result {
                interruption.set(Some(error.clone()));
            }
            result
        };
        let search = SecretSearch {
            store: request.store,
            project: request.workspace,
            common,
            worktree: &worktree.root,
            surveyed: (root, survey),
            hide: &settings.hide,
            link_targets,
            show: &settings.show,
            show_patterns: &settings.show_patterns,
        };
        let redaction = search.run(&report_progress);
        if let Some(error) = interruption.take() {
            return Err(error);
        }
        if let Err(error) = &redaction
            && error.is_out_of_space()
        {
            return Err(error.clone().fix("free some space where the state directory is; nothing was lost"));
        }
        Ok(Some(GitSecrets { common: common.clone(), worktree: worktree.root.clone(), redaction }))
    }

    /// Returns the project's hidden files that a link with a secret's name leads to.
    fn hidden_link_targets(&self, request: &Request<'_>) -> Vec<PathBuf> {
        let mut targets = Vec::new();
        let Some(survey) = self.surveys.get(request.workspace) else { return targets };
        for (directory, finding) in survey.findings() {
            if finding.kind == EntryKind::Symlink
                && finding.found == FindingKind::Secret
                && let Ok(target) = request.workspace.join(directory).join(&finding.name).canonicalize()
                && is_within(&target, request.workspace)
                && self.hides(&target)
            {
                targets.push(target);
            }
        }
        targets
    }

    /// Whether the objects of some repository could not be searched.
    pub(crate) fn has_unsearched_repository(&self) -> bool {
        self.git_secrets.iter().any(|secrets| secrets.redaction.is_err())
    }

    /// Adds what a baseline has in place of the host's objects, reflogs and indexes. Returns the git directories that get no
    /// objects at all.
    pub(crate) fn add_git_exceptions<'a>(
        &'a self,
        store: &'a Store,
        exceptions: &mut BTreeMap<PathBuf, Exception<'a>>,
    ) -> Vec<&'a Path> {
        let mut unsearched = Vec::new();
        for GitSecrets { common, redaction, .. } in &self.git_secrets {
            match redaction {
                Ok(redaction) => self.add_redaction_exceptions(store, redaction, exceptions),
                Err(_) => {
                    exceptions.insert(common.join("objects"), Exception::Omitted);
                    unsearched.push(common.as_path());
                }
            }
        }
        unsearched
    }

    fn add_redaction_exceptions<'a>(
        &'a self,
        store: &'a Store,
        redaction: &'a Redaction,
        exceptions: &mut BTreeMap<PathBuf, Exception<'a>>,
    ) {
        for path in &redaction.omitted {
            exceptions.insert(path.clone(), Exception::Omitted);
        }
        for (path, source) in &redaction.added {
            exceptions.insert(path.clone(), Exception::Added(source));
        }
        for path in redaction.naming_files.iter().filter(|path| !self.hides(path)) {
            let content = Box::new(|| replace_ids(path, &redaction.stand_ins));
            exceptions.insert(path.clone(), Exception::Replaced { key: redaction.key(), content });
        }
        // An index with a staged secret loses that entry, and then gets the patch for masked files, if it has one.
        for staged in &redaction.indexes {
            let path = staged.directory.join("index");
            let patch = match self.masks.get(&path) {
                Some(Mask::GitIndex(patch)) => Some(patch),
                Some(_) => continue,
                None => None,
            };
            let key = staged.key() + patch.map_or("", |patch| &patch.key);
            let content = Box::new(move || {
                let index = staged.unstaged(store).ok()?;
                match patch {
                    Some(patch) => patch.apply_to(index),
                    None => Some(index),
                }
            });
            exceptions.insert(path, Exception::Replaced { key, content });
        }
    }
}
