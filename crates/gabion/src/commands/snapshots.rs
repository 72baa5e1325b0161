//! `snapshot`, `snapshots`, `rollback` and `fork`.

use std::io::Write;

use gabion_base::{Result, Time, text};
use gabion_engine::sandboxes::Stored;
use gabion_engine::{Processes, prune, snapshot_size};
use gabion_policy::units::show_duration;
use gabion_store::{Saved, Store};
use serde_json::{Value, json};

use super::inspect::size;
use super::{for_each, lifecycle, listing, summary};
use crate::arguments::{self, SnapshotsAction};
use crate::say;

fn contents(has_memory: bool) -> &'static str {
    if has_memory { "files, processes and memory" } else { "files, and no processes or memory" }
}

fn describe(store: &Store, saved: &Saved) -> Value {
    json!({
        "name": saved.name,
        "source": saved.source,
        "created": saved.created,
        "workspace": listing::lossy(&saved.workspace),
        "image": saved.image.as_ref().map(|base| &base.name),
        "with_project": saved.project.is_some(),
        "isolation": saved.isolation,
        "memory": saved.memory.is_some(),
        "size_bytes": snapshot_size(store, saved),
    })
}

pub fn snapshot(store: &Store, arguments: &arguments::Snapshot) -> Result<()> {
    let arguments::Snapshot { name, snapshot, with_project, force, files_only, .. } = arguments;
    let processes = if *files_only { Processes::Dropped } else { Processes::KeptIfPossible };
    let (saved, loss) = Stored::open(store, name)?.snapshot(snapshot, *with_project, *force, processes)?;
    summary::lost_memory(loss.as_ref());
    let contents = contents(saved.memory.is_some());
    let project = if saved.project.is_some() { ", with a copy of the project" } else { "" };
    say::line(format!(
        "{snapshot} holds {name}'s {contents}{project}; start from it with: gabion create --snapshot {snapshot}"
    ));
    if arguments.format.json { say::json(&describe(store, &saved)) } else { Ok(()) }
}

pub fn snapshots(store: &Store, arguments: &arguments::Snapshots) -> Result<u8> {
    let format = match &arguments.action {
        Some(SnapshotsAction::Rm { names }) => {
            let code = for_each(names, |name| store.remove_snapshot(name));
            prune::collect_layers(store);
            return Ok(code);
        }
        Some(SnapshotsAction::Ls(format)) => format,
        None => &arguments.format,
    };
    let read = |name: String| store.snapshot(&name).inspect_err(say::error).ok();
    let mut all: Vec<Saved> = store.snapshot_names().into_iter().filter_map(read).collect();
    all.sort_by_key(|saved| std::cmp::Reverse(saved.created));
    if format.json {
        return say::json(&all.iter().map(|saved| describe(store, saved)).collect::<Vec<_>>()).map(|()| 0);
    }
    let row = |saved: &Saved| {
        [
            text::escape(saved.name.as_deref().unwrap_or_default()),
            text::escape(&saved.source),
            show_duration(Time::now().since(saved.created)),
            size(snapshot_size(store, saved)),
            format!(
                "{}{}",
                saved.isolation.name(),
                if saved.memory.is_some() { ", with memory" } else { "" }
            ),
            text::path(&saved.workspace) + if saved.project.is_some() { " (a copy)" } else { "" },
        ]
    };
    let heading = ["NAME", "SOURCE", "AGE", "SIZE", "TIER", "WORKSPACE"].map(str::to_owned);
    say::table(&std::iter::once(heading).chain(all.iter().map(row)).collect::<Vec<_>>()).map(|()| 0)
}

pub fn rollback(store: &Store, arguments: &arguments::Rollback) -> Result<()> {
    lifecycle::go_back(store, &arguments.name, Some(&arguments.snapshot), arguments.force)
}

pub fn fork(store: &Store, arguments: &arguments::Fork) -> Result<()> {
    let name = |number: u16| {
        arguments
            .name
            .as_ref()
            .map(|name| if arguments.count == 1 { name.clone() } else { format!("{name}-{number}") })
    };
    let mut made = Vec::new();
    let forked = Stored::open(store, &arguments.source)?.fork(
        (1..=arguments.count).map(name).collect(),
        |run, started| {
            let name = &started.name;
            summary::lost_memory(started.lost_memory.as_ref());
            if made.is_empty() {
                summary::warn(&run.config);
                say::line(format!(
                    "a fork has {}'s {}",
                    arguments.source,
                    contents(run.memory.is_some() && started.lost_memory.is_none())
                ));
            }
            if !arguments.format.json {
                let _ = say::report(|out| writeln!(out, "{name}"));
            }
            made.push(json!({ "name": name, "id": started.id }));
        },
    );
    if arguments.format.json && !made.is_empty() {
        say::json(&made)?;
    }
    forked
}
