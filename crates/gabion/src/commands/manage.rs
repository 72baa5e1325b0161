//! `ls`, `rm` and `prune`.

use gabion_base::text::{self, count};
use gabion_base::{Result, Time};
use gabion_engine::sandboxes::{self, Stored};
use gabion_policy::units::show_duration;
use serde_json::json;

use super::{current_directory, store_for_review, summary};
use crate::{FAILED, arguments, say};

fn is_running(stored: &Stored) -> bool {
    stored.record.ending.is_none() && stored.sandbox.is_locked()
}

fn state(stored: &Stored) -> &'static str {
    if is_running(stored) { "running" } else { "stopped" }
}

pub fn ls(arguments: &arguments::Ls) -> Result<()> {
    let (store, current) = (store_for_review()?, current_directory()?);
    let (all, damaged) = sandboxes::all(&store);
    let (listed, others): (Vec<_>, Vec<_>) = all
        .iter()
        .rev()
        .partition(|stored| arguments.all || stored.belongs_to(&current) || is_running(stored));
    let tally = |stored: &Stored| stored.changes().ok().map(|changes| changes.tally());
    if arguments.format.json {
        let describe = |stored: &&Stored| {
            let record = &stored.record;
            json!({
                "name": stored.sandbox.name,
                "id": record.id,
                "state": state(stored),
                "created": record.created,
                "isolation": record.isolation,
                "workspace": text::lossy(record.workspace.as_os_str().as_encoded_bytes()),
                "workspace_mode": record.workspace_mode,
                "command": record.command.iter().map(|word| text::lossy(word.as_encoded_bytes())).collect::<Vec<_>>(),
                "exit_code": record.ending.map(|ending| ending.code),
                "unapplied": tally(stored).map(|tally| tally.has_work()),
            })
        };
        let damaged = damaged.iter().map(|name| json!({ "name": name, "state": "damaged" }));
        return say::json(&listed.iter().map(describe).chain(damaged).collect::<Vec<_>>());
    }
    let row = |stored: &&Stored| {
        let record = &stored.record;
        let command = text::command_line(record.command.iter().map(|word| word.as_encoded_bytes()));
        [
            stored.sandbox.name.clone(),
            record.ending.map_or(state(stored).to_owned(), |ending| format!("stopped ({})", ending.code)),
            show_duration(Time::now().since(record.created)),
            tally(stored).map_or("unknown".to_owned(), |tally| {
                if tally.is_empty() { "none".to_owned() } else { summary::describe(&tally) }
            }),
            text::path(&record.workspace),
            command
                .char_indices()
                .nth(40)
                .map_or(command.clone(), |(end, _)| format!("{}...", &command[..end])),
        ]
    };
    let mut rows = vec![["NAME", "STATE", "AGE", "CHANGES", "WORKSPACE", "COMMAND"].map(str::to_owned)];
    rows.extend(listed.iter().map(row));
    rows.extend(damaged.iter().map(|name| [name, "damaged", "", "", "", ""].map(text::escape)));
    say::table(&rows)?;
    if !others.is_empty() {
        say::line(format!("other projects have {} more: gabion ls --all", others.len()));
    }
    Ok(())
}

pub fn rm(arguments: &arguments::Rm) -> Result<u8> {
    let store = store_for_review()?;
    let failures =
        arguments.names.iter().filter_map(|name| sandboxes::remove(&store, name, arguments.force).err());
    Ok(if failures.inspect(say::error).count() == 0 { 0 } else { FAILED })
}

pub fn prune(arguments: &arguments::Prune) -> Result<()> {
    let pruned = sandboxes::prune(&store_for_review()?, arguments.force);
    if arguments.format.json {
        return say::json(&pruned);
    }
    let sandboxes =
        format!("{} sandbox{}", pruned.removed.len(), if pruned.removed.len() == 1 { "" } else { "es" });
    let kept = (!pruned.kept.is_empty())
        .then(|| format!("kept for their unapplied changes: {}", pruned.kept.join(", ")));
    say::lines(
        std::iter::once(format!("removed {sandboxes} and {}", count(pruned.logs_removed, "expired log")))
            .chain(kept),
    );
    Ok(())
}
