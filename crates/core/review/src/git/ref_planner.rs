//! Decides what becomes of each ref that a sandbox changed. No branch of the user's moves backwards, and
//! none loses a commit, unless it is asked for by name.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gabion_base::Result;
use gabion_survey::git_refs::{BRANCHES, NOTES, TAGS, is_object_id};

use super::repository_diff::RepositoryDiff;
use super::reverted_edits::RevertedEdits;
use super::scratch::ScratchGit;
use crate::ReviewedSandbox;

const MAX_COMMITS_LISTED: usize = 1000;

/// What an apply does with one ref.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Created,
    Advanced,
    /// The user has moved the branch too, and copies of the sandbox's commits go on top of theirs.
    Replayed,
    Rewritten,
    Deleted,
    /// The sandbox has deleted the ref, and the host's stays for this reason.
    Kept(&'static str),
    /// The commits arrive on this other branch, for this reason.
    Diverted(String, &'static str),
    /// The branch is new, and holds the described work of the sandbox's that no ref leads to.
    Rescued(&'static str),
    /// `HEAD` goes to another branch or commit.
    Switched,
    Stashed,
    /// The host has the change already, or has gone another way.
    Nothing,
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Advanced => "advanced",
            Self::Replayed => "replayed",
            Self::Rescued(_) => "rescued",
            Self::Rewritten => "rewritten",
            Self::Deleted => "deleted",
            Self::Kept(_) => "kept",
            Self::Diverted(..) => "diverted",
            Self::Switched => "switched",
            Self::Stashed => "stashed",
            Self::Nothing => "unchanged",
        }
    }
}

/// A commit as it is listed. Its texts are as the sandbox wrote them, and are not escaped.
#[derive(Clone, Debug)]
pub struct Commit {
    pub id: String,
    pub author: String,
    pub time: String,
    pub subject: String,
}

/// A ref that the sandbox has changed, and what an apply does with it.
#[derive(Clone, Debug)]
pub struct RefChange {
    /// The working tree, relative to the project.
    pub repository: PathBuf,
    pub name: String,
    pub action: Action,
    pub from: Option<String>,
    pub to: Option<String>,
    /// What the sandbox has, which is `to` unless the commits are replayed.
    pub in_sandbox: Option<String>,
    /// The commits that the host lacks, newest first.
    pub commits: Vec<Commit>,
    /// Why the change is held back, and the paths whose naming approves it.
    pub hold: Option<(String, Vec<PathBuf>)>,
    /// The named files that it would have been held back for.
    pub approved_by: Vec<PathBuf>,
    /// For a tag, the branch that gets a copy of its commit. The tag stays on the original.
    pub replayed_onto: Option<String>,
}

impl RefChange {
    /// Returns the path that the user names this ref by.
    pub fn path(&self) -> PathBuf {
        self.repository.join(".git").join(&self.name)
    }

    /// Whether the ref of this very name gets the sandbox's value.
    pub(super) fn moves(&self) -> bool {
        self.hold.is_none()
            && !matches!(self.action, Action::Diverted(..) | Action::Kept(_) | Action::Nothing)
    }
}

/// The refs of the host's repository as they are now.
pub(super) struct HostRefs {
    pub refs: BTreeMap<String, String>,
    /// The commits of its refs and heads, sorted.
    pub tips: Vec<String>,
    /// The `HEAD` of each working tree.
    pub heads: Vec<String>,
    /// The branches that must stay where they are, and why.
    pub pinned: BTreeMap<String, &'static str>,
}

/// Decides the changes to one repository's refs.
pub(super) struct RefPlanner<'a> {
    pub git: &'a ScratchGit,
    pub repo_diff: &'a RepositoryDiff,
    pub host: &'a HostRefs,
    pub reviewed: ReviewedSandbox<'a>,
    /// The working tree, relative to the project.
    pub repository: PathBuf,
    /// The paths that the user has named, which approves what would be held back.
    pub named: &'a [PathBuf],
}

impl RefPlanner<'_> {
    /// Describes a move of the ref `name`, with no action decided yet.
    pub fn change(&self, name: &str, from: Option<&str>, to: Option<&str>) -> Result<RefChange> {
        let commits = match to {
            Some(tip) if is_object_id(tip) => self.commits(tip, &self.host.tips)?,
            _ => Vec::new(),
        };
        Ok(RefChange {
            repository: self.repository.clone(),
            name: name.to_owned(),
            action: Action::Nothing,
            from: from.map(str::to_owned),
            to: to.map(str::to_owned),
            in_sandbox: to.map(str::to_owned),
            commits,
            hold: None,
            approved_by: Vec::new(),
            replayed_onto: None,
        })
    }

    /// Lists the commits that `tip` has and `known` lack, newest first, up to [`MAX_COMMITS_LISTED`].
    pub fn commits(&self, tip: &str, known: &[String]) -> Result<Vec<Commit>> {
        let limit = format!("--max-count={MAX_COMMITS_LISTED}");
        let log = ["log", "--stdin", "-z", &limit, "--format=%H%x00%an <%ae>%x00%aI%x00%s"];
        let output = self.git.run_with_input(&log, self.git.revisions(&[tip], known).as_bytes())?;
        let fields: Vec<String> = output.split(|byte| *byte == 0).map(gabion_base::text::lossy).collect();
        // Git has written UTC in both ways.
        let commit = |[id, author, time, subject]: [String; 4]| Commit {
            id,
            author,
            time: time.replace("+00:00", "Z"),
            subject,
        };
        Ok(fields.as_chunks().0.iter().cloned().map(commit).collect())
    }

    /// Holds `change` back, unless the user has named its ref.
    pub fn hold(&self, change: &mut RefChange, reason: &str) {
        change.hold = if self.named.contains(&change.path()) {
            None
        } else {
            Some((reason.to_owned(), vec![change.path()]))
        };
    }

    /// Decides what becomes of the ref `name`, which the sandbox has moved to `sandbox_tip` or deleted. Here and below,
    /// `before` is the commit that the two sides agreed on, and `now` is the host's.
    pub fn decide(&self, name: &str, sandbox_tip: Option<&str>) -> Result<RefChange> {
        let before = self.repo_diff.agreed_value(name);
        let now = self.host.refs.get(name).map(String::as_str);
        let mut change = self.change(name, now, sandbox_tip)?;
        let (action, reason) = match (sandbox_tip, now) {
            (None, Some(now)) => self.decide_deletion(name, before, now),
            (None, None) => (Action::Nothing, None),
            (Some(_), Some(_)) if name.starts_with(TAGS) => {
                (Action::Rewritten, Some("the host has a tag of that name"))
            }
            (Some(sandbox_tip), None) if !self.is_free(name) => {
                (self.divert(name, sandbox_tip, "its name clashes with another's"), None)
            }
            (Some(sandbox_tip), None) if before.is_some() => {
                (self.divert(name, sandbox_tip, "you deleted it meanwhile"), None)
            }
            (Some(_), None) => (Action::Created, None),
            (Some(sandbox_tip), Some(now)) => match self.decide_move(name, before, now, sandbox_tip)? {
                Some((Action::Advanced, _)) | None => {
                    return self.advance_or_replay(change, before, now, sandbox_tip);
                }
                Some(decision) => decision,
            },
        };
        change.action = action;
        if let Some(reason) = reason {
            self.hold(&mut change, reason);
        }
        Ok(change)
    }

    /// Returns the action for a ref that the sandbox has deleted, with any reason to hold it back.
    fn decide_deletion(&self, name: &str, before: Option<&str>, now: &str) -> (Action, Option<&'static str>) {
        if before != Some(now) {
            return (Action::Kept("you moved it meanwhile"), None);
        }
        if let Some(why) = self.host.pinned.get(name) {
            return (Action::Kept(why), None);
        }
        if name.starts_with(BRANCHES) {
            return (Action::Deleted, None);
        }
        (Action::Deleted, Some("no reflog would keep it"))
    }

    /// Returns the action, with any reason to hold it back. Returns `None` if both sides have moved the branch, each
    /// its own way.
    fn decide_move(
        &self,
        name: &str,
        before: Option<&str>,
        now: &str,
        sandbox_tip: &str,
    ) -> Result<Option<(Action, Option<&'static str>)>> {
        let is_behind = self.git.is_ancestor(sandbox_tip, now);
        let is_untouched = before == Some(now);
        Ok(Some(match self.host.pinned.get(name) {
            pinned if is_behind && (pinned.is_some() || !is_untouched) => (Action::Nothing, None),
            Some(why) => (self.divert(name, sandbox_tip, why), None),
            None if is_behind => (Action::Rewritten, Some("it would move backwards")),
            None if !self.has_dropped(before, now) && self.git.is_ancestor(now, sandbox_tip) => {
                (Action::Advanced, None)
            }
            None if is_untouched => {
                let hold =
                    if self.drops_commits(now, sandbox_tip)? { Some("it would lose commits") } else { None };
                (Action::Rewritten, hold)
            }
            None => return Ok(None),
        }))
    }

    fn advance_or_replay(
        &self,
        change: RefChange,
        before: Option<&str>,
        now: &str,
        sandbox_tip: &str,
    ) -> Result<RefChange> {
        let start = before.filter(|before| self.git.is_ancestor(before, sandbox_tip));
        let reverted_edits = match start {
            Some(before) => self.reverted_edits(&change.name, before, sandbox_tip, now)?,
            None => RevertedEdits::new(),
        };
        let is_straight = self.git.is_ancestor(now, sandbox_tip) && !self.has_dropped(before, now);
        if is_straight && reverted_edits.is_empty() {
            return Ok(RefChange { action: Action::Advanced, ..change });
        }
        // A note is attached to a commit's id, and a replay gives the commit another.
        let has_notes = self.repo_diff.refs.iter().any(|(name, id)| name.starts_with(NOTES) && id.is_some());
        let mut replayed = None;
        if let Some(before) = start
            && !has_notes
            && !self.builds_on_side_branch(before, now)
        {
            replayed = self.replay(before, sandbox_tip, now, reverted_edits)?;
        }
        let why = if is_straight {
            "its commits have an edit of yours that you took back"
        } else {
            "you moved it meanwhile"
        };
        let Some(tip) = replayed else {
            return Ok(RefChange { action: self.divert(&change.name, sandbox_tip, why), ..change });
        };
        let action = match &tip {
            tip if tip == now => Action::Nothing,
            tip if tip == sandbox_tip => Action::Advanced,
            _ => Action::Replayed,
        };
        Ok(RefChange {
            action,
            in_sandbox: change.in_sandbox,
            ..self.change(&change.name, Some(now), Some(&tip))?
        })
    }

    /// Whether the user has dropped commits that the sandbox still has, and that must not return.
    fn has_dropped(&self, before: Option<&str>, now: &str) -> bool {
        before.is_some_and(|before| before != now && self.git.is_ancestor(now, before))
    }

    /// Whether an earlier apply has put `before` on a side branch, which the user has not merged into `now`.
    fn builds_on_side_branch(&self, before: &str, now: &str) -> bool {
        let is_side_branch = |name: &str| {
            ["refs/heads/gabion/", "refs/heads/gabion-"].iter().any(|start| name.starts_with(start))
        };
        let mut side_branches = self.host.refs.iter().filter(|(name, _)| is_side_branch(name));
        side_branches.any(|(_, tip)| tip == before) && !self.git.is_ancestor(before, now)
    }

    /// Whether moving from `now` to `sandbox_tip` loses a commit. A rebase or an amendment keeps each commit's author
    /// and time, so a commit with the same counts as kept.
    fn drops_commits(&self, now: &str, sandbox_tip: &str) -> Result<bool> {
        let old = self.commits(now, &[sandbox_tip.to_owned()])?;
        let mut new = self.commits(sandbox_tip, &[now.to_owned()])?;
        if old.len() == MAX_COMMITS_LISTED {
            return Ok(true);
        }
        for old in &old {
            let position = new.iter().position(|new| (&new.author, &new.time) == (&old.author, &old.time));
            let Some(position) = position else { return Ok(true) };
            new.swap_remove(position);
        }
        Ok(false)
    }

    /// Holds back each deletion that would leave a commit on no ref, once all else is decided.
    pub fn hold_unmerged(&self, refs: &mut [RefChange]) {
        let is_moved = |name: &String| refs.iter().any(|change| change.name == *name && change.moves());
        let kept = self
            .host
            .refs
            .iter()
            .filter(|(name, id)| !is_moved(name) && self.host.tips.binary_search(id).is_ok());
        let arriving = refs.iter().filter(|change| change.hold.is_none() && change.action != Action::Nothing);
        let tips: Vec<String> =
            kept.map(|(_, id)| id).chain(arriving.filter_map(|change| change.to.as_ref())).cloned().collect();
        for change in
            refs.iter_mut().filter(|change| change.action == Action::Deleted && change.hold.is_none())
        {
            let is_merged = change
                .from
                .as_ref()
                .is_some_and(|commit| self.commits(commit, &tips).is_ok_and(|unmerged| unmerged.is_empty()));
            if !is_merged {
                self.hold(change, "it has commits that no other branch has");
            }
        }
    }

    /// Whether a ref of this name can be made. A ref is a file, so it cannot be where another has a directory.
    pub fn is_free(&self, name: &str) -> bool {
        let holds =
            |outer: &str, inner: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'));
        !self.host.refs.keys().any(|other| holds(other, name) || holds(name, other))
    }

    /// Returns the sandbox's name in a form that can be part of a branch's name.
    pub fn sandbox_label(&self) -> String {
        self.reviewed.sandbox.name.replace('.', "-")
    }

    /// Chooses the side branch on which the commits up to `sandbox_tip` arrive, when the ref `name` cannot move.
    pub fn divert(&self, name: &str, sandbox_tip: &str, why: &'static str) -> Action {
        let sandbox = self.sandbox_label();
        let short = name.splitn(3, '/').last().unwrap_or(name);
        let usual = format!("refs/heads/gabion/{sandbox}/{short}");
        let is_usable = self.is_free(&usual)
            && !self.host.heads.contains(&format!("ref: {usual}"))
            && self.host.refs.get(&usual).is_none_or(|earlier| self.git.is_ancestor(earlier, sandbox_tip));
        Action::Diverted(
            if is_usable { usual } else { format!("refs/heads/gabion-{sandbox}-{}", &sandbox_tip[..12]) },
            why,
        )
    }
}
