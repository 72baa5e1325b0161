//! Finds and shows a sandbox's audit trail, as lines, as JSON or as a tree of programs.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use gabion_audit::{Event, Reader, Record, describe};
use gabion_base::text::{self, escape};
use gabion_base::{Context, Error, Result, Time};
use gabion_policy::units::parse_duration;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_store::{LogFile, Store};
use serde::{Deserialize, Serialize};

use super::{Frontend, current_directory};

/// How often `--follow` looks for new records.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct LogRequest {
    /// The name or the id of the sandbox. The default is the current project's latest.
    pub name: Option<String>,
    /// The types of the records to show. With none, all are shown.
    pub types: Vec<String>,
    /// The time of the first record to show, as the user wrote it.
    pub since: Option<String>,
    /// The time of the last record to show, as the user wrote it.
    pub until: Option<String>,
    pub form: LogForm,
    /// Whether to go on until the sandbox stops. A tree cannot be followed.
    pub follows: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogForm {
    Lines,
    Json,
    /// The programs, each under the one that started it.
    Tree,
}

pub(super) fn show(store: &Store, request: &LogRequest, frontend: &dyn Frontend) -> Result<()> {
    let since = parse_time_flag("--since", request.since.as_deref())?;
    let until = parse_time_flag("--until", request.until.as_deref())?;
    let file = find_log(store, request.name.as_deref())?;
    let mut reader = Reader::open(&file.path).cannot_on("read", &file.path)?;
    let is_selected = |record: &Record| {
        since.is_none_or(|since| record.time >= since)
            && until.is_none_or(|until| record.time <= until)
            && (request.types.is_empty() || request.types.iter().any(|name| name == record.event.type_name()))
    };
    let is_running = || {
        StoredSandbox::open(store, &file.name)
            .is_ok_and(|stored| stored.record.id == file.id && stored.sandbox.is_locked())
    };
    let mut tree = ProcessTree::default();
    frontend.output(false, &mut |mut out| {
        loop {
            // This is checked before reading, so that the records written as the sandbox stops are not missed.
            let may_grow = request.follows && request.form != LogForm::Tree && is_running();
            while let Some(record) = reader.next_record()? {
                if !is_selected(&record) {
                    continue;
                }
                match request.form {
                    LogForm::Lines => write_record(out, &record)?,
                    LogForm::Json => text::write_json(&mut out, &record)?,
                    LogForm::Tree => tree.add(store, record.event, None),
                }
            }
            if !may_grow {
                return tree.write(out);
            }
            out.flush()?;
            std::thread::sleep(POLL_INTERVAL);
        }
    })?;
    if reader.damaged > 0 {
        frontend.notice(vec![format!(
            "{} of {} could not be read",
            text::count(reader.damaged, "line"),
            text::path(&file.path)
        )]);
    }
    Ok(())
}

fn write_record(out: &mut dyn Write, record: &Record) -> io::Result<()> {
    for line in describe(&record.event) {
        writeln!(out, "{} {:9} {line}", record.time.local(), record.event.type_name())?;
    }
    Ok(())
}

/// Parses a flag whose value is either a time, or how long ago it was.
fn parse_time_flag(flag: &str, value: Option<&str>) -> Result<Option<Time>> {
    let Some(value) = value else { return Ok(None) };
    if let Ok(ago) = parse_duration(value) {
        return Ok(Some(Time::now().minus(ago)));
    }
    if let Some(time) = Time::parse(value) {
        return Ok(Some(time));
    }
    let fix = "write how long ago, such as 10m, or a time such as 2026-01-31T09:30:00Z or '2026-01-31 09:30'";
    Err(Error::new(format!("`{}` is not a time", escape(value))).fix(fix).at(flag))
}

/// Whether `directory` is in the project that the log's first record names.
pub fn is_log_of_project(log: &LogFile, directory: &Path) -> bool {
    let Ok(Some(first)) = Reader::open(&log.path).and_then(|mut reader| reader.next_record()) else {
        return false;
    };
    let Event::Lifecycle { workspace: Some(workspace), .. } = first.event else { return false };
    let directory = text::lossy(directory.as_os_str().as_encoded_bytes());
    Path::new(&directory).starts_with(&workspace)
}

/// Finds the log of the sandbox with this name or id, or with `None` the latest log of the current project.
pub fn find_log(store: &Store, name: Option<&str>) -> Result<LogFile> {
    let mut logs = store.logs();
    let current = current_directory()?;
    let Some(name) = name else {
        let latest = logs.into_iter().find(|log| is_log_of_project(log, &current));
        return latest.ok_or_else(|| {
            Error::new("no sandbox has run in this project").fix("name one: gabion log NAME")
        });
    };
    if let Some(index) = logs.iter().position(|log| log.name == name || log.id == name) {
        return Ok(logs.swap_remove(index));
    }
    let fix = match gabion_policy::nearest(name, logs.iter().map(|log| log.name.as_str())) {
        Some(nearest) => format!("did you mean {nearest}?"),
        None => "leave out the name for this project's latest".to_owned(),
    };
    Err(Error::new(format!("there is no log of a sandbox called {}", escape(name))).fix(fix))
}

/// The programs of a log, each under the one that started it or that it replaced. Nodes are known by their index in `nodes`.
#[derive(Default)]
struct ProcessTree {
    nodes: Vec<Node>,
    roots: Vec<usize>,
    /// The latest program of each process, by its id, in the sandbox whose log is being read.
    processes: HashMap<u32, Process>,
    /// The ids of the child sandboxes that are in the tree. One that was started twice has only one log.
    child_sandboxes: HashSet<String>,
}

struct Node {
    label: String,
    children: Vec<usize>,
}

struct Process {
    node: usize,
    ppid: u32,
}

impl ProcessTree {
    /// Nodes deeper than this are indented no further.
    const MAX_INDENT_LEVELS: usize = 60;

    /// Adds the program or the child sandbox of an event. For a child sandbox's events, `sandbox_node` has that child's name.
    fn add(&mut self, store: &Store, event: Event, sandbox_node: Option<usize>) {
        match event {
            Event::Exec { pid, ppid, argv, .. } => {
                let replaced = self.processes.get(&pid).filter(|process| process.ppid == ppid);
                let parent = match replaced.or(self.processes.get(&ppid)) {
                    Some(process) => Some(process.node),
                    None => sandbox_node.or(self.roots.first().copied()),
                };
                let node = self.add_node(format!("[{pid}] {}", text::command_line(argv)), parent);
                self.processes.insert(pid, Process { node, ppid });
            }
            Event::Child { name, id } => self.add_child_sandbox(store, &name, &id, sandbox_node),
            _ => {}
        }
    }

    fn add_child_sandbox(&mut self, store: &Store, name: &str, id: &str, parent: Option<usize>) {
        let is_new = self.child_sandboxes.insert(id.to_owned());
        if !is_new {
            return;
        }
        let node = self.add_node(format!("child {}", escape(name)), parent);
        let Ok(mut reader) = Reader::open(&store.log_path(id, name)) else { return };
        // The child has process ids of its own.
        let outer_processes = std::mem::take(&mut self.processes);
        while let Ok(Some(record)) = reader.next_record() {
            self.add(store, record.event, Some(node));
        }
        self.processes = outer_processes;
    }

    fn add_node(&mut self, label: String, parent: Option<usize>) -> usize {
        let node = self.nodes.len();
        self.nodes.push(Node { label, children: Vec::new() });
        match parent {
            Some(parent) => self.nodes[parent].children.push(node),
            None => self.roots.push(node),
        }
        node
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        const BRANCH: &str = "├─ ";
        const LAST_BRANCH: &str = "└─ ";
        struct Line {
            node: usize,
            indent: String,
            branch: &'static str,
        }

        let mut stack: Vec<Line> =
            self.roots.iter().rev().map(|&node| Line { node, indent: String::new(), branch: "" }).collect();
        while let Some(Line { node, mut indent, branch }) = stack.pop() {
            let Node { label, children } = &self.nodes[node];
            writeln!(out, "{indent}{branch}{label}")?;
            if !branch.is_empty() && indent.chars().count() < 3 * Self::MAX_INDENT_LEVELS {
                indent += if branch == LAST_BRANCH { "   " } else { "│  " };
            }
            for (index, &child) in children.iter().enumerate().rev() {
                let branch = if index + 1 == children.len() { LAST_BRANCH } else { BRANCH };
                stack.push(Line { node: child, indent: indent.clone(), branch });
            }
        }
        Ok(())
    }
}
