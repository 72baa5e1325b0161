//! `ls`, `rm` and `prune`: list sandboxes, and remove them and what they leave.

use gabion_base::Result;
use gabion_base::text::{self, count};
use gabion_engine::operation::{Operation, show_sandboxes, take_turn};
use gabion_engine::prune::{self, PruneReport};
use gabion_engine::sandboxes::{self, State};
use gabion_store::Store;

use super::{current_directory, perform_for_each};
use crate::frontend::{TerminalFrontend, perform};
use crate::{arguments, say};

pub fn ls(store: &Store, arguments: &arguments::Ls) -> Result<()> {
    let (all, damaged) = sandboxes::all(store);
    let current = current_directory()?;
    let (listed, others): (Vec<_>, Vec<_>) = all
        .iter()
        .rev()
        .partition(|stored| arguments.all || stored.belongs_to(&current) || stored.state() != State::Stopped);
    show_sandboxes(&listed, &damaged, arguments.format.json, &TerminalFrontend::default())?;
    if !others.is_empty() && !arguments.format.json {
        say::line(format!("other projects have {} more: gabion ls --all", others.len()));
    }
    Ok(())
}

pub fn rm(store: &Store, arguments: &arguments::Rm) -> Result<u8> {
    let status =
        perform_for_each(store, &arguments.names, |name| Operation::Remove { name, force: arguments.force });
    perform(store, Operation::CollectLayers)?;
    Ok(status)
}

pub fn prune(store: &Store, arguments: &arguments::Prune) -> Result<()> {
    if arguments.history {
        prune::forget_histories(store, &current_directory()?)?;
    }
    let pruned = prune::prune(store, arguments.force, &take_turn(store, &TerminalFrontend::default())?);
    if arguments.format.json {
        return say::json(&pruned);
    }
    say::lines(describe_pruned(&pruned, arguments.history));
    Ok(())
}

fn describe_pruned(pruned: &PruneReport, forgot_history: bool) -> Vec<String> {
    let plural = if pruned.removed.len() == 1 { "" } else { "es" };
    let mut lines = vec![format!(
        "removed {} sandbox{plural}, {}, {} and {}",
        pruned.removed.len(),
        count(pruned.layers_removed, "layer"),
        count(pruned.undos_removed, "undo record"),
        count(pruned.logs_removed, "expired log")
    )];
    if forgot_history {
        lines.push("agents have no history of this project any more".to_owned());
    }
    if !pruned.kept.is_empty() {
        lines.push(format!(
            "kept, as they are lasting or may have unapplied changes: {}",
            pruned.kept.join(", ")
        ));
    }
    if pruned.undos_kept > 0 {
        lines.push(format!(
            "kept {} with deleted files that git lacks; --force removes those too",
            count(pruned.undos_kept, "undo record")
        ));
    }
    for name in &pruned.damaged {
        lines.push(format!(
            "{0} has a damaged record, and is left alone; to delete it: gabion rm --force {0}",
            text::escape(name)
        ));
    }
    for error in &pruned.errors {
        lines.push(format!("left alone: {error}"));
    }
    if !pruned.damaged.is_empty() || !pruned.errors.is_empty() {
        lines.push("layers may stay until each damaged record is restored or deleted".to_owned());
    }
    lines
}
