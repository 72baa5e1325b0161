//! Says in a few words how much work a sandbox has.

use gabion_base::text::{self, count};
use gabion_policy::units::show_duration;
use gabion_review::ChangeCounts;

use super::some_of;
use gabion_sandbox::remains::EXPIRY;
use gabion_sandbox::remains::{self, LeftBehind};

/// Counts the changes, as in `2 deleted, 9 changed, 3 added, 2 commits`.
pub fn describe_tally(tally: &ChangeCounts) -> String {
    let counts = [
        (tally.deleted, "deleted"),
        (tally.renamed, "renamed"),
        (tally.modified, "changed"),
        (tally.added, "added"),
        (tally.held_back, "held back"),
        (tally.ignored, "ignored"),
    ];
    let mut parts = Vec::new();
    for (number, what) in counts {
        if number > 0 {
            parts.push(format!("{number} {what}"));
        }
    }
    parts.extend(describe_history(tally));
    parts.join(", ")
}

/// Describes the sandbox's work in git, if it has any.
pub(super) fn describe_history(tally: &ChangeCounts) -> Option<String> {
    let history = tally.history;
    let mut parts = Vec::new();
    if history.commits > 0 {
        parts.push(count(history.commits, "commit"));
    }
    if history.staged {
        parts.push("staged content".to_owned());
    }
    if history.worktrees > 0 {
        parts.push(format!("uncommitted work in {}", count(history.worktrees, "worktree")));
    }
    if history.submodule_work {
        parts.push("work in a submodule of a worktree".to_owned());
    }
    if history.unfinished {
        parts.push("an unfinished merge or rebase".to_owned());
    }
    if !parts.is_empty() {
        Some(parts.join(", "))
    } else if history.changed {
        Some("git refs moved".to_owned())
    } else {
        None
    }
}

pub fn throw_away_question(name: &str, tally: &ChangeCounts) -> String {
    format!("{name} has changes that were not applied ({}). Throw them away?", describe_tally(tally))
}

/// Names what a sandbox has left outside the project, and says how to get it.
pub fn left_behind(name: &str, left: &LeftBehind) -> Vec<String> {
    let (places, total) = &left.places;
    let Some(first) = places.first() else { return Vec::new() };
    let mut lines = vec![
        format!("{} left outside the project: {}", count(left.files, "file"), some_of(places, *total)),
        format!("kept for {}: gabion cp {} .", show_duration(EXPIRY), text::word(format!("{name}:{first}"))),
    ];
    if left.dropped > 0 {
        lines.push(format!(
            "not all of it, though: only the smallest files are kept, up to {} GiB and 100,000 files",
            remains::MAX_BYTES >> 30
        ));
    }
    lines
}
