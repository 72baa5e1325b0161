//! Gives each piece of unreferenced work a branch, so that it outlives the sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_survey::git_scratch::output_of;

use super::attributes;
use super::ref_planner::{Action, RefChange, RefPlanner};
use super::sandbox_view::WorkingFile;
use super::scratch::TreeItem;
use super::unreferenced::{Edit, UnreferencedKind, UnreferencedWork};
use crate::content::{self, MAX_READ_SIZE};

impl UnreferencedKind {
    fn description(self) -> &'static str {
        match self {
            Self::Detached => "what was committed on no branch",
            Self::Staged => "what was staged, and then changed or deleted",
            Self::Worktree => "what was not committed in a worktree",
            Self::Uncommitted => "later edits to files whose commits are on a branch that you are not on",
        }
    }
}

impl RefPlanner<'_> {
    /// Adds a new branch to `refs` for each of the `pieces` of work that turns out to hold anything.
    pub fn rescue<'s>(
        &self,
        pieces: impl Iterator<Item = &'s UnreferencedWork>,
        refs: &mut Vec<RefChange>,
    ) -> Result<()> {
        let mut covered: Vec<String> =
            self.host.tips.iter().chain(self.repo_diff.sandbox_tips()).cloned().collect();
        covered.extend(self.repo_diff.agreed.branches.values().map(|branch| branch.commit.clone()));
        let types = self.git.types(covered.iter().map(String::as_str))?;
        let mut covered: Vec<String> =
            types.into_iter().filter(|(_, kind)| kind != "missing").map(|(id, _)| id.to_owned()).collect();
        for work in pieces {
            let tip = match (work.kind, &work.commit) {
                // The sandbox's own `gc` may have removed it.
                (UnreferencedKind::Detached, Some(commit)) if self.git.is_commit(commit)? => {
                    Some(commit.clone())
                }
                (UnreferencedKind::Detached, _) => None,
                _ => self.commit_edits(work)?,
            };
            let Some(tip) = tip else { continue };
            if self.commits(&tip, &covered)?.is_empty() {
                continue;
            }
            let name = self.unused_branch(&work.label, refs);
            let action = Action::Rescued(work.kind.description());
            refs.push(RefChange { action, ..self.change(&name, None, Some(&tip))? });
            covered.push(tip);
        }
        Ok(())
    }

    fn unused_branch(&self, label: &str, refs: &[RefChange]) -> String {
        let sandbox = self.sandbox_label();
        let is_unused = |name: &String| {
            let is_planned = |change: &RefChange| {
                change.name == *name || matches!(&change.action, Action::Diverted(other, _) if other == name)
            };
            !self.host.refs.contains_key(name) && self.is_free(name) && !refs.iter().any(is_planned)
        };
        let mut name = format!("refs/heads/gabion/{sandbox}/{label}");
        let mut number = 1;
        while !is_unused(&name) {
            number += 1;
            name = format!("refs/heads/gabion-{sandbox}-{label}-{number}");
        }
        name
    }

    /// Makes a commit of the work's edits. Returns `None` if they change nothing. The same edits always give the same
    /// commit.
    fn commit_edits(&self, work: &UnreferencedWork) -> Result<Option<String>> {
        let parent = work.commit.as_deref();
        self.git.read_tree(if work.is_whole { None } else { parent })?;
        self.git.update_index(self.items_for(work)?.iter().map(|(path, item)| (*path, item.as_ref())))?;
        let tree = self.git.write_tree()?;
        if self.git.differences(parent, Some(&tree))?.is_empty() {
            return Ok(None);
        }
        let parent = parent.map(|id| format!("parent {id}\n")).unwrap_or_default();
        let stamp =
            format!("Gabion <gabion@localhost> {} +0000", self.reviewed.record.created.timespec().tv_sec);
        let message =
            format!("Keep {} in the sandbox {}", work.kind.description(), self.reviewed.sandbox.name);
        let commit = format!("tree {tree}\n{parent}author {stamp}\ncommitter {stamp}\n\n{message}\n");
        self.git.write_object("commit", commit.as_bytes()).map(Some)
    }

    fn items_for<'s>(&self, work: &'s UnreferencedWork) -> Result<BTreeMap<&'s Path, Option<TreeItem>>> {
        let of_files = work.edits.iter().filter(|(_, edit)| matches!(edit, Edit::File));
        let paths: Vec<PathBuf> = of_files.map(|(path, _)| path.clone()).collect();
        let attributes = attributes::read(
            self.reviewed,
            &self.repo_diff.agreed,
            self.repo_diff.agreed.worktrees.first(),
            &paths,
        );
        let mut items = BTreeMap::new();
        for (path, edit) in &work.edits {
            let mut files = work.files.as_ref().map(|files| files.borrow_mut());
            let item = match edit {
                Edit::Object(item) => Some(item.clone()),
                Edit::Removal => None,
                Edit::File => {
                    let converts = attributes.get(path).is_some_and(|found| found.converts_line_ends);
                    match files.as_mut().and_then(|files| files.find(path)) {
                        Some(file) => Some(self.store_file(&file, converts)?),
                        None => None,
                    }
                }
            };
            items.insert(path.as_path(), item);
        }
        Ok(items)
    }

    fn store_file(&self, file: &WorkingFile<'_>, converts_line_ends: bool) -> Result<TreeItem> {
        let id = if file.stat.st_size as u64 > MAX_READ_SIZE {
            let open =
                tree::open_file(file.directory, file.name).cannot_on("read the sandbox's", file.name)?;
            let id = output_of(self.git.command(&["hash-object", "-w", "--stdin"]).stdin(open))?;
            String::from_utf8_lossy(&id).trim().to_owned()
        } else {
            let mut bytes = content::read(file.directory, file.name.as_ref(), MAX_READ_SIZE)
                .cannot_on("read the sandbox's", file.name)?;
            if converts_line_ends && !content::is_binary(&bytes) {
                bytes = content::with_lf(&bytes);
            }
            self.git.write_object("blob", &bytes)?
        };
        Ok(format!("{:06o} {id}", file.git_mode()))
    }
}
