//! `inspect` and `stats`: describe a sandbox, and show what sandboxes use.

use std::io::Write;

use gabion_base::{Result, Time, text};
use gabion_engine::operation::{SandboxInfo, limits_by_name, measure_usage};
use gabion_engine::report::{count_changes, describe_changes};
use gabion_engine::sandboxes::{self, State, StoredSandbox};
use gabion_engine::{CommandStatus, Resource, Status};
use gabion_policy::units::show_duration;
use gabion_review::ChangeCounts;
use gabion_store::{Record, Store};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::arguments;
use crate::say::{self, size};

/// What `inspect --json` prints. The fields that only a supervisor knows are null for a stopped sandbox.
#[derive(Serialize)]
struct InspectJson<'a> {
    #[serde(flatten)]
    sandbox: SandboxInfo,
    started: Option<Time>,
    /// The process id of the supervisor.
    supervisor: Option<i32>,
    flags: Vec<String>,
    snapshot: Option<&'a str>,
    forked_from: Option<&'a str>,
    host_ports: Option<&'a [u16]>,
    limits: Option<Map<String, Value>>,
    commands: Vec<CommandJson<'a>>,
    disk_bytes: u64,
    shared_disk_bytes: u64,
    allow: Option<&'a [String]>,
    deny: Option<&'a [String]>,
    secrets: Option<&'a [String]>,
    agents: Option<&'a [String]>,
    publish: Option<&'a [String]>,
    mounts: Option<&'a [String]>,
}

#[derive(Serialize)]
struct CommandJson<'a> {
    id: u32,
    pid: u32,
    argv: &'a [String],
    started: Time,
    state: &'static str,
    exit_code: Option<u8>,
}

impl<'a> CommandJson<'a> {
    fn new(command: &'a CommandStatus) -> Self {
        Self {
            id: command.id,
            pid: command.pid,
            argv: &command.argv,
            started: command.started,
            state: command_state(command),
            exit_code: command.code,
        }
    }
}

pub fn inspect(store: &Store, arguments: &arguments::Inspect) -> Result<()> {
    let stored = StoredSandbox::open(store, &arguments.name)?;
    let status = stored.status()?;
    let (disk_bytes, shared_disk_bytes) = stored.disk_usage();
    let changes = count_changes(&stored);
    let inspection = Inspection { stored, status, disk_bytes, shared_disk_bytes, changes };
    if arguments.format.json {
        return say::sorted_json(&inspection.to_json());
    }
    let rows = inspection.to_rows();
    say::report(|out| {
        for (label, value) in rows {
            if !value.is_empty() {
                writeln!(out, "{label:10} {}", text::escape(&value))?;
            }
        }
        Ok(())
    })
}

/// What `inspect` has found out about a sandbox.
struct Inspection {
    stored: StoredSandbox,
    /// The supervisor's answer, or `None` if the sandbox is stopped.
    status: Option<Status>,
    disk_bytes: u64,
    /// The size of the layers that the sandbox lies on.
    shared_disk_bytes: u64,
    changes: Option<ChangeCounts>,
}

impl Inspection {
    fn to_json(&self) -> InspectJson<'_> {
        let record = &self.stored.record;
        let status = self.status.as_ref();
        let origin = record.origin.as_ref();
        InspectJson {
            sandbox: SandboxInfo::new(&self.stored, self.changes.map(|counts| counts.has_work())),
            started: status.map(|status| status.started),
            supervisor: if status.is_some() { Some(record.supervisor) } else { None },
            flags: flags_in_force(record),
            snapshot: origin.and_then(|origin| origin.name.as_deref()),
            forked_from: origin.filter(|origin| origin.name.is_none()).map(|origin| origin.source.as_str()),
            host_ports: status.map(|status| status.host_ports.as_slice()),
            limits: status.map(limits_by_name),
            commands: status.iter().flat_map(|status| &status.commands).map(CommandJson::new).collect(),
            disk_bytes: self.disk_bytes,
            shared_disk_bytes: self.shared_disk_bytes,
            allow: status.map(|status| status.allow.as_slice()),
            deny: status.map(|status| status.deny.as_slice()),
            secrets: status.map(|status| status.secrets.as_slice()),
            agents: status.map(|status| status.agents.as_slice()),
            publish: status.map(|status| status.publish.as_slice()),
            mounts: status.map(|status| status.mounts.as_slice()),
        }
    }

    /// Returns the label and the value of each line of the report. A value is empty if there is nothing to say.
    fn to_rows(&self) -> Vec<(&'static str, String)> {
        let record = &self.stored.record;
        let lasting = if record.lasting { ", lasting" } else { "" };
        let copy = if record.project.is_some() { ", a copy" } else { "" };
        let age = show_duration(Time::now().since(record.created));
        let limits = self.status.iter().flat_map(|status| &status.limits);
        let limits: Vec<String> =
            limits.map(|limit| format!("{} {}", limit.resource.name(), limit.value)).collect();
        let mut rows = vec![
            ("name", self.stored.sandbox.name.clone()),
            ("state", format!("{}{lasting}", self.stored.state().name())),
            ("created", format!("{}, {age} ago", record.created.local())),
            ("from", describe_origin(record)),
            ("workspace", format!("{} ({}{copy})", text::path(&record.workspace), record.workspace_mode)),
            ("image", record.image.as_ref().map(|image| image.name.clone()).unwrap_or_default()),
            ("flags", text::command_line(flags_in_force(record))),
            ("limits", limits.join(", ")),
            ("changes", describe_changes(self.changes)),
            (
                "disk",
                format!(
                    "{} of its own, and {} in layers",
                    size(self.disk_bytes),
                    size(self.shared_disk_bytes)
                ),
            ),
        ];
        let Some(status) = &self.status else { return rows };
        let host_ports: Vec<String> = status.host_ports.iter().map(u16::to_string).collect();
        rows.extend([
            ("allow", join_quoted(&status.allow)),
            ("deny", join_quoted(&status.deny)),
            ("secrets", join_quoted(&status.secrets)),
            ("agents", join_quoted(&status.agents)),
            ("publish", join_quoted(&status.publish)),
            ("mounts", join_quoted(&status.mounts)),
            ("host ports", host_ports.join(" ")),
        ]);
        for command in &status.commands {
            let code = command.code.map(|code| format!(" {code}")).unwrap_or_default();
            let command_line = text::command_line(&command.argv);
            rows.push((
                "command",
                format!("{} ({}{code}): {command_line}", command.id, command_state(command)),
            ));
        }
        rows
    }
}

/// Returns the flags that the sandbox was made with, as words of a command line.
fn flags_in_force(record: &Record) -> Vec<String> {
    let mut words = Vec::new();
    for (name, value) in &record.launch.flags {
        // A fork leaves the host's ports to its source.
        if name == "publish" && record.launch.is_fork {
            continue;
        }
        words.push(format!("--{name}"));
        match name.as_str() {
            name if gabion_policy::Key::named(name).is_ok_and(gabion_policy::Key::is_switch) => {}
            // A variable's value may be a secret, so only its name is shown.
            "env" => words.push(value.split('=').next().unwrap_or(value).to_owned()),
            _ => words.push(value.clone()),
        }
    }
    words
}

fn describe_origin(record: &Record) -> String {
    let Some(origin) = &record.origin else { return String::new() };
    match &origin.name {
        Some(name) => format!("the snapshot {name}"),
        None => format!("a fork of {}", origin.source),
    }
}

/// Joins values with spaces, and quotes those that have spaces of their own.
fn join_quoted(values: &[String]) -> String {
    let quote = |value: &String| if value.contains(' ') { text::word(value) } else { value.clone() };
    values.iter().map(quote).collect::<Vec<_>>().join(" ")
}

fn command_state(command: &CommandStatus) -> &'static str {
    if command.code.is_some() {
        "exited"
    } else if command.is_attached {
        "attached"
    } else {
        "detached"
    }
}

pub fn stats(store: &Store, arguments: &arguments::Stats) -> Result<()> {
    let mut chosen =
        arguments.names.iter().map(|name| StoredSandbox::open(store, name)).collect::<Result<Vec<_>>>()?;
    if chosen.is_empty() {
        let (all, _damaged) = sandboxes::all(store);
        chosen = all.into_iter().filter(|stored| stored.state() != State::Stopped).collect();
    }
    let measured = measure_usage(&chosen);
    if arguments.format.json {
        return say::json(&measured.iter().map(|(stats, _)| stats).collect::<Vec<_>>());
    }
    let mut rows = vec![["NAME", "STATE", "CPU", "MEMORY", "PIDS", "DISK"].map(str::to_owned)];
    for (stats, status) in measured {
        let with_limit = |used: String, resource: Resource| {
            let mut limits = status.iter().flat_map(|status| &status.limits);
            match limits.find(|limit| limit.resource == resource) {
                Some(limit) => format!("{used} / {}", limit.value),
                None => used,
            }
        };
        rows.push([
            stats.name,
            stats.state,
            format!("{:.0}%", stats.cpu_percent),
            with_limit(size(stats.memory_bytes), Resource::Memory),
            with_limit(stats.pids.to_string(), Resource::Pids),
            with_limit(size(stats.disk_bytes), Resource::Disk),
        ]);
    }
    say::table(&rows)
}
