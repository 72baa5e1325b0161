//! Makes the record of a start: a new one, or the next of a sandbox that has run before.

use std::io;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time};
use gabion_policy::WorkspaceMode;
use gabion_policy::paths::below;
use gabion_store::{Launch, Record, Sandbox, Store, StoredPath};
use gabion_view::{self as view, View};

use super::{Afterwards, Past, Restart, Run};
use crate::config::Config;

impl Past {
    /// Returns what the planning of a view needs to know of this past.
    pub(super) fn for_view(&self) -> view::PriorState<'_> {
        match self {
            Self::None => view::PriorState::default(),
            Self::Saved(saved) => view::PriorState {
                areas: &saved.areas,
                repositories: &saved.repositories,
                project: saved.project.as_ref(),
                baseline: saved.baseline.as_ref().map(|kept| &kept.baseline),
                stays_on_host: false,
            },
            Self::Own { record, repositories, keeps_base, .. } => view::PriorState {
                areas: &record.areas,
                repositories,
                project: record.project.as_ref(),
                baseline: if *keeps_base { record.baseline.as_ref() } else { None },
                stays_on_host: *keeps_base && record.baseline.is_none(),
            },
        }
    }

    /// Returns the record of the last start, if the sandbox's changes stay based on what they were then.
    fn record_with_same_base(&self) -> Option<&Record> {
        match self {
            Self::Own { record, keeps_base: true, .. } => Some(record),
            _ => None,
        }
    }
}

/// Returns the path relative to the project, if the sandbox has a project and `path` is in it.
pub(super) fn path_in_project<'p>(path: &'p Path, config: &Config) -> Option<&'p Path> {
    if config.mode() == WorkspaceMode::None { None } else { below(path, &config.workspace) }
}

/// What review needs to know of a view. The paths are relative to the project.
pub(crate) struct ProjectFacts {
    /// The paths whose content the sandbox is not shown.
    pub withheld: Vec<PathBuf>,
    /// The paths that have an ordinary name, and that the host trusts through a link or through git's settings.
    pub trusted: Vec<PathBuf>,
}

impl ProjectFacts {
    pub fn of(view: &View, config: &Config) -> Self {
        let in_project = |path: &PathBuf| path_in_project(path, config).map(Path::to_owned);
        let withheld = view
            .masks
            .iter()
            .filter(|(_, cover)| cover.withholds())
            .filter_map(|(path, _)| in_project(path))
            .filter(|path| !path.as_os_str().is_empty())
            .collect();
        Self { withheld, trusted: view.trusted_indirectly.iter().filter_map(in_project).collect() }
    }
}

/// Returns a record with all that is known before the host has been looked at.
pub(super) fn begin(run: &Run, id: &str, now: Time) -> Record {
    let config = &run.config;
    let deadline = deadline_of_start(run, now);
    let mut record = match &run.past {
        Past::Own { record: last, restart, keeps_base, .. } => Record {
            generation: last.generation + 1,
            epoch: last.epoch + 1,
            since: if *keeps_base { last.since } else { now },
            deadline: deadline_after_restart(last, *restart, deadline),
            ..*last.clone()
        },
        Past::None | Past::Saved(_) => Record { deadline, ..new_record(run, id, now) },
    };
    if run.is_lasting()
        && let Some(service) = &config.launch.service
    {
        record.deadline = if run.is_only_for_copies() { None } else { service.running_deadline() };
    }
    Record {
        workspace_identity: gabion_store::DirectoryIdentity::of(&record.workspace),
        supervisor: rustix::process::getpid().as_raw_nonzero().get(),
        boot: gabion_store::boot_id(),
        remove_afterwards: run.afterwards == Afterwards::Remove,
        lasting: if run.is_only_for_copies() { record.lasting } else { run.is_lasting() },
        isolation: config.isolation(),
        vm_accel: config.settings.vm_accel.unwrap_or_default(),
        is_resumed: run.memory.is_some(),
        paused: false,
        ending: None,
        ..record
    }
}

/// Returns the deadline by `--timeout`, or else by a command's default. A timeout of zero means none.
fn deadline_of_start(run: &Run, now: Time) -> Option<Time> {
    let timeout = match run.config.timeout_from_flag {
        Some(timeout) => timeout,
        None if run.is_lasting() => return None,
        None => run.config.command_timeout(run.stdio.terminal.is_some())?,
    };
    if timeout.is_zero() { None } else { Some(now.plus(timeout)) }
}

fn deadline_after_restart(last: &Record, restart: Restart, new_deadline: Option<Time>) -> Option<Time> {
    // A restart that nobody asked for gives the sandbox no more time.
    if restart != Restart::Asked && last.deadline.is_some() {
        return last.deadline;
    }
    // The timeout of a run was for its command, and not for later starts of its sandbox.
    if last.command.is_empty() { new_deadline } else { None }
}

fn new_record(run: &Run, id: &str, now: Time) -> Record {
    let config = &run.config;
    let origin = if let Past::Saved(saved) = &run.past { Some(*saved.clone()) } else { None };
    let project = origin.as_ref().and_then(|saved| saved.project.clone());
    Record {
        id: id.to_owned(),
        created: now,
        since: project.as_ref().map_or(now, |copy| copy.since),
        workspace: config.workspace.clone(),
        workspace_mode: config.mode(),
        command: run.command.clone(),
        launch: Launch { workdir: run.directory.clone().map(StoredPath), ..config.launch.clone() },
        origin,
        image: config.image.clone(),
        project,
        ..Record::default()
    }
}

/// Adds what the view says to `record`, and writes the record with its ledger and survey.
///
/// A lasting sandbox must survive a crash of the host, so its files are synced to disk before the record that names them.
pub(super) fn complete_and_save(
    store: &Store,
    run: &Run,
    sandbox: &Sandbox,
    view: &View,
    record: &mut Record,
) -> Result<()> {
    add_view(run, view, record);
    inherit_from_past(&run.past, record);
    if let Past::Saved(saved) = &run.past
        && let Some(ledger) = &saved.ledger
    {
        let path = sandbox.ledger_path(record.epoch);
        gabion_store::share_file(&store.layer_path(ledger), &path).cannot_on("write", path)?;
    }
    if let Some(baseline) = &record.baseline {
        if record.lasting {
            store.sync_baseline(baseline)?;
        }
    } else if record.is_reviewed() {
        let path = sandbox.survey_path(record.epoch);
        write_survey(store, run, sandbox, view, record, &path).cannot_on("write", &path)?;
    }
    if record.lasting { sandbox.save_durably(record) } else { sandbox.save(record) }
}

fn add_view(run: &Run, view: &View, record: &mut Record) {
    let facts = match &record.project {
        Some(copy) => ProjectFacts { withheld: copy.withheld.clone(), trusted: copy.trusted.clone() },
        None => ProjectFacts::of(view, &run.config),
    };
    record.withheld = facts.withheld;
    record.trusted = facts.trusted;
    record.repositories = view.git.clone();
    record.baseline = view.baseline.as_ref().map(|copy| copy.baseline.clone());
}

/// A sandbox whose changes stay based on an earlier state of the project keeps what was known of that state.
fn inherit_from_past(past: &Past, record: &mut Record) {
    if let Past::Saved(saved) = past
        && let Some(kept) = &saved.baseline
    {
        merge_paths(&mut record.withheld, &kept.withheld);
        merge_paths(&mut record.trusted, &kept.trusted);
    }
    let Some(last) = past.record_with_same_base() else { return };
    merge_paths(&mut record.withheld, &last.withheld);
    merge_paths(&mut record.trusted, &last.trusted);
    for worktree in record.repositories.iter_mut().flat_map(|repository| &mut repository.worktrees) {
        let mut last_worktrees = last.repositories.iter().flat_map(|repository| &repository.worktrees);
        let earlier = last_worktrees.find(|known| known.root == worktree.root);
        worktree.merge_base = earlier.and_then(|earlier| earlier.merge_base.clone());
    }
}

fn merge_paths(paths: &mut Vec<PathBuf>, others: &[PathBuf]) {
    paths.extend_from_slice(others);
    paths.sort_unstable();
    paths.dedup();
}

/// Writes to `path` the survey that stands in for a baseline: the last start's, the snapshot's, or else the view's.
fn write_survey(
    store: &Store,
    run: &Run,
    sandbox: &Sandbox,
    view: &View,
    record: &Record,
    path: &Path,
) -> io::Result<()> {
    if let Some(last) = run.past.record_with_same_base() {
        gabion_store::share_file(&sandbox.survey_path(last.epoch), path)?;
    } else if let Some(copy) = &record.project {
        gabion_store::share_file(&store.layer_path(&copy.survey), path)?;
    } else if let Some(survey) = view.surveys.get(&record.workspace) {
        survey.keep_as(path)?;
    }
    if record.lasting {
        std::fs::File::open(path)?.sync_all()?;
    }
    Ok(())
}
