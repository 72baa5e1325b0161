//! The table of sandboxes that `ls` shows.

use gabion_base::{Time, text};
use gabion_policy::units::show_duration;
use gabion_review::ChangeCounts;
use gabion_sandbox::sandboxes::StoredSandbox;

use super::describe_tally;

/// `ls` cuts a command off after this many characters.
const MAX_COMMAND_WIDTH: usize = 40;

/// A sandbox's row in the tree of parents and children.
struct TreeRow<'a> {
    /// The positions in the list of the sandbox's listed ancestors, the topmost first, and then its own.
    path: Vec<usize>,
    stored: &'a StoredSandbox,
}

/// Orders the sandboxes so that each child comes after its parent.
fn tree_rows<'a>(listed: &[&'a StoredSandbox]) -> Vec<TreeRow<'a>> {
    let position_of = |id: &str| listed.iter().position(|stored| stored.record.id == id);
    let mut rows = Vec::new();
    for (position, &stored) in listed.iter().enumerate() {
        let ancestors = stored.record.ancestors().iter().rev();
        let mut path: Vec<usize> = ancestors.filter_map(|ancestor| position_of(&ancestor.id)).collect();
        path.push(position);
        rows.push(TreeRow { path, stored });
    }
    rows.sort_by(|left, right| left.path.cmp(&right.path));
    rows
}

/// Draws the branches that lead to the row with this path. They depend on the rows that come after it.
fn draw_branches(path: &[usize], later_rows: &[TreeRow<'_>]) -> String {
    let mut branches = String::new();
    for depth in 1..path.len() {
        let has_later_sibling = later_rows
            .iter()
            .take_while(|later| later.path.starts_with(&path[..depth]))
            .any(|later| later.path.get(depth) != path.get(depth));
        let is_own_branch = depth + 1 == path.len();
        branches += match (is_own_branch, has_later_sibling) {
            (true, true) => "├─ ",
            (true, false) => "└─ ",
            (false, true) => "│  ",
            (false, false) => "   ",
        };
    }
    branches
}

/// Returns the rows for these sandboxes, and then for the names of those whose records are damaged.
pub(crate) fn sandbox_rows(listed: &[&StoredSandbox], damaged: &[String]) -> Vec<[String; 6]> {
    let mut rows = vec![["NAME", "STATE", "AGE", "CHANGES", "WORKSPACE", "COMMAND"].map(str::to_owned)];
    let tree = tree_rows(listed);
    for (index, TreeRow { path, stored }) in tree.iter().enumerate() {
        let record = &stored.record;
        rows.push([
            draw_branches(path, &tree[index + 1..]) + &stored.sandbox.name,
            describe_state(stored),
            show_duration(Time::now().since(record.created)),
            describe_changes(count_changes(stored)),
            text::path(&record.workspace),
            shortened_command(stored),
        ]);
    }
    rows.extend(damaged.iter().map(|name| [name, "damaged", "", "", "", ""].map(text::escape)));
    rows
}

fn describe_state(stored: &StoredSandbox) -> String {
    match stored.record.ending {
        Some(ending) if !stored.record.lasting || ending.code != 0 => format!("stopped ({})", ending.code),
        _ => stored.state().name().to_owned(),
    }
}

/// Returns `None` if the sandbox's changes cannot be read.
pub fn count_changes(stored: &StoredSandbox) -> Option<ChangeCounts> {
    stored.changes().ok().map(|changes| changes.count_changes())
}

pub fn describe_changes(counts: Option<ChangeCounts>) -> String {
    match counts {
        None => "unknown".to_owned(),
        Some(counts) if counts.is_empty() => "none".to_owned(),
        Some(counts) => describe_tally(&counts),
    }
}

fn shortened_command(stored: &StoredSandbox) -> String {
    let command = text::command_line(stored.record.command.iter().map(|word| word.as_encoded_bytes()));
    match command.char_indices().nth(MAX_COMMAND_WIDTH) {
        Some((end, _)) => format!("{}...", &command[..end]),
        None => command,
    }
}
