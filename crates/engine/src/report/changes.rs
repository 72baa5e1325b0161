//! Describes one changed file or ref in a line of text.

use gabion_base::text::{self, count};
use gabion_review::{Action, Change, RefChange};

/// The kind of change and its path, as in `renamed   old -> new`.
pub fn change_line(change: &Change) -> String {
    let slash = if change.is_directory { "/" } else { "" };
    let path = text::path(&change.path);
    match &change.counterpart {
        Some(old) if !change.is_renamed_away() => {
            format!("{:8}  {} -> {path}{slash}", "renamed", text::path(old))
        }
        _ => format!("{:8}  {path}{slash}", change.kind.name()),
    }
}

/// What else there is to know of a change. Each note is in brackets, after two spaces.
pub fn change_notes(change: &Change) -> String {
    let mut notes = Vec::new();
    if let Some(hold) = change.hold {
        notes.push(format!("held back: {}", hold.reason()));
    }
    if let Some(mark) = change.mark {
        notes.push(mark.to_owned());
    }
    if change.ignored.is_some() {
        notes.push("ignored".to_owned());
    }
    if !change.on_branch {
        if change.conflict {
            notes.push(format!("conflict: {}", cause_of_conflict(change)));
        } else if change.merged.is_some() {
            notes.push("merged with the host's edits".to_owned());
        }
    }
    if let Some(old) = &change.path_inside {
        notes.push(format!("you renamed it from {}", text::path(old)));
    }
    if change.on_branch {
        notes.push("arrives only on its branch".to_owned());
    }
    if let (Some(old), Some(new), None) = (change.host, change.own, &change.merged) {
        if old.type_name() != new.type_name() {
            notes.push(format!("{} to {}", old.type_name(), new.type_name()));
        } else if old.permissions() != new.permissions() {
            notes.push(format!("mode {:03o} to {:03o}", old.permissions(), new.permissions()));
        }
    }
    notes.iter().map(|note| format!("  ({note})")).collect()
}

fn cause_of_conflict(change: &Change) -> &'static str {
    if change.is_in_use {
        "it is open for writing or locked on the host"
    } else if change.database.is_some() {
        "the host changed its database too"
    } else {
        "the host changed it too"
    }
}

/// A ref's name or value, as people write it.
pub fn short_ref(name: &str) -> String {
    let name = name.strip_prefix("ref: ").unwrap_or(name);
    match ["refs/heads/", "refs/tags/", "refs/"].iter().find_map(|prefix| name.strip_prefix(prefix)) {
        Some(rest) => text::escape(rest),
        None => name.chars().take(10).collect(),
    }
}

/// What becomes of a ref, as in `branch    main: 2 new commits`.
pub fn ref_line(change: &RefChange) -> String {
    let kind = match change.name.as_str() {
        "HEAD" => "checkout",
        "refs/stash" => "stash",
        name if name.starts_with("refs/tags/") => "tag",
        name if name.starts_with("refs/notes/") => "notes",
        _ => "branch",
    };
    let mut line = format!("{kind:8}  {}", short_ref(&change.name));
    if !change.repository.as_os_str().is_empty() {
        line += &format!(" in {}", text::path(&change.repository));
    }
    line += &format!(": {}", describe_action(change));
    if let Some(branch) = &change.replayed_onto {
        line += &format!("  (stays on the original of a commit that is replayed onto {})", short_ref(branch));
    }
    if let Some((reason, _)) = &change.hold {
        line += &format!("  (held back: {reason})");
    }
    line
}

fn describe_action(change: &RefChange) -> String {
    let commits = count(change.commits.len(), "new commit");
    let from = short_ref(change.from.as_deref().unwrap_or_default());
    let to = short_ref(change.to.as_deref().unwrap_or_default());
    match &change.action {
        Action::Created => format!("created, {commits}"),
        Action::Advanced => commits,
        Action::Replayed => format!("{commits}, replayed on top of yours"),
        Action::Rescued(what) => format!("created for {what}, {commits}"),
        Action::Rewritten => format!("rewritten from {from}, {commits}"),
        Action::Deleted => format!("deleted, at {from}"),
        Action::Kept(why) => format!("deleted in the sandbox, and kept because {why}"),
        Action::Diverted(name, why) => format!("{commits} on {}, because {why}", short_ref(name)),
        Action::Switched => format!("from {from} to {to}"),
        Action::Stashed | Action::Nothing => "added".to_owned(),
    }
}

/// A line for each commit that the ref brings.
pub fn commit_lines(change: &RefChange) -> Vec<String> {
    let mut lines = Vec::new();
    for commit in &change.commits {
        lines.push(format!("commit      {} {}", short_ref(&commit.id), text::escape(&commit.subject)));
    }
    lines
}

/// Adds the branch that it arrives on to the title of a commit or a tag, as in `commit ID (main)`.
pub fn commit_heading(change: &RefChange, title: &str) -> String {
    let branch = if let Action::Diverted(other, _) = &change.action { other } else { &change.name };
    format!("{title} ({})", short_ref(branch))
}

/// A commit's or a tag's own text. Every line is indented, so that none can pass for a heading or a part of a patch.
pub fn object_lines(object: &[u8]) -> Vec<String> {
    if object.is_empty() {
        return Vec::new();
    }
    let lines = object.trim_ascii_end().split(|byte| *byte == b'\n');
    lines.map(|line| format!("    {}", text::escape(line))).collect()
}
