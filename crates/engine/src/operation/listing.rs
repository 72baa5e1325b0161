//! Describes sandboxes, and measures what they use. The types here are the JSON of `ls` and `stats`.

use std::time::{Duration, Instant};

use gabion_base::{Result, Time, text};
use gabion_policy::{Isolation, WorkspaceMode};
use gabion_sandbox::limits::Limit;
use gabion_sandbox::messages::Status;
use gabion_sandbox::sandboxes::{self, State, StoredSandbox};
use gabion_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Frontend;
use crate::report::{self, lossy_path};

/// The time between the two readings that give the use of the CPU.
const SAMPLE_TIME: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum SandboxEntry {
    Readable(Box<SandboxInfo>),
    /// Its record cannot be read, and its state is `damaged`.
    Damaged {
        name: String,
        state: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct SandboxInfo {
    pub name: String,
    pub id: String,
    pub state: String,
    pub parent: Option<String>,
    pub lasting: bool,
    pub created: Time,
    pub isolation: Isolation,
    pub image: Option<String>,
    pub workspace: String,
    pub workspace_mode: WorkspaceMode,
    pub command: Vec<String>,
    pub exit_code: Option<u8>,
    /// Whether it has work that was not applied. It is `None` if its changes cannot be read.
    pub unapplied: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct SandboxStats {
    pub name: String,
    pub state: String,
    pub cpu_percent: f64,
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
    pub processes: u64,
    /// It counts threads too.
    pub pids: u64,
    pub disk_bytes: u64,
    /// It is `None` for a sandbox that is stopped.
    pub limits: Option<Map<String, Value>>,
}

impl SandboxInfo {
    pub fn new(stored: &StoredSandbox, unapplied: Option<bool>) -> Self {
        let record = &stored.record;
        Self {
            name: stored.sandbox.name.clone(),
            id: record.id.clone(),
            state: stored.state().name().to_owned(),
            parent: stored.parent().map(ToOwned::to_owned),
            lasting: record.lasting,
            created: record.created,
            isolation: record.isolation,
            image: record.image.as_ref().map(|image| image.name.clone()),
            workspace: lossy_path(&record.workspace),
            workspace_mode: record.workspace_mode,
            command: record.command.iter().map(|word| text::lossy(word.as_encoded_bytes())).collect(),
            exit_code: record.ending.map(|ending| ending.code),
            unapplied,
        }
    }
}

impl SandboxEntry {
    /// Describes the `readable` sandboxes, and then those with the `damaged` names.
    pub fn list(readable: &[&StoredSandbox], damaged: &[String]) -> Vec<Self> {
        let mut entries = Vec::new();
        for stored in readable {
            let unapplied = stored.changes().ok().map(|changes| changes.count_changes().has_work());
            entries.push(Self::Readable(Box::new(SandboxInfo::new(stored, unapplied))));
        }
        for name in damaged {
            entries.push(Self::Damaged { name: name.clone(), state: "damaged".to_owned() });
        }
        entries
    }
}

/// Writes these sandboxes to the front end's output, and then the names of those whose records are damaged.
pub fn show_sandboxes(
    listed: &[&StoredSandbox],
    damaged: &[String],
    is_json: bool,
    frontend: &dyn Frontend,
) -> Result<()> {
    if is_json {
        let entries = SandboxEntry::list(listed, damaged);
        return frontend.output(false, &mut |mut out| text::write_json(&mut out, &entries));
    }
    let rows = report::sandbox_rows(listed, damaged);
    frontend.output(false, &mut |out| report::write_table(out, &rows))
}

/// The newest comes first.
pub(super) fn list_all(store: &Store) -> Vec<SandboxEntry> {
    let (readable, damaged) = sandboxes::all(store);
    SandboxEntry::list(&readable.iter().rev().collect::<Vec<_>>(), &damaged)
}

pub(super) fn stats_of_running(store: &Store) -> Vec<SandboxStats> {
    let (mut running, _) = sandboxes::all(store);
    running.retain(|stored| stored.state() != State::Stopped);
    measure_usage(&running).into_iter().map(|(stats, _)| stats).collect()
}

/// The limits of a running sandbox, by their names in JSON.
pub fn limits_by_name(status: &Status) -> Map<String, Value> {
    status.limits.iter().map(Limit::field).collect()
}

/// Returns what each sandbox uses, with its status if it is running. That takes a quarter of a second for all together.
pub fn measure_usage(sandboxes: &[StoredSandbox]) -> Vec<(SandboxStats, Option<Status>)> {
    let read = |stored: &StoredSandbox| (Instant::now(), stored.status().ok().flatten());
    let first_readings: Vec<_> = sandboxes.iter().map(read).collect();
    if first_readings.iter().any(|(_, status)| status.is_some()) {
        std::thread::sleep(SAMPLE_TIME);
    }
    let mut measured = Vec::new();
    for (stored, (first_time, first_status)) in sandboxes.iter().zip(first_readings) {
        let (time, status) = read(stored);
        let (disk_bytes, _) = stored.disk_usage();
        let first_usage = first_status.map(|status| status.usage).unwrap_or_default();
        let usage = status.as_ref().map(|status| status.usage).unwrap_or_default();
        let cores = usage.cpu.saturating_sub(first_usage.cpu).div_duration_f64(time - first_time);
        let stats = SandboxStats {
            name: stored.sandbox.name.clone(),
            state: stored.state().name().to_owned(),
            cpu_percent: (1000.0 * cores).round() / 10.0,
            cpu_seconds: usage.cpu.as_secs_f64(),
            memory_bytes: usage.memory,
            processes: usage.processes,
            pids: usage.tasks,
            disk_bytes,
            limits: status.as_ref().map(limits_by_name),
        };
        measured.push((stats, status));
    }
    measured
}
