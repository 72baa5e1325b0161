//! The audit trail, in the shape of E2B's logs.

use std::collections::VecDeque;

use gabion_audit::{Event, Reader, Record};
use gabion_base::{Context, Time, text};
use gabion_http::{Failure, Outcome, Reply, to_json};
use gabion_protocol::ids::is_id;
use serde::Serialize;

use crate::call::Call;
use crate::log_level;
use crate::server::index::{find_stored, marker};

const MAX_ENTRIES: usize = 1000;
const MAX_TEXT_LENGTH: usize = 4096;

#[derive(Serialize)]
struct LogEntry {
    timestamp: Time,
    level: &'static str,
    message: String,
    fields: LogFields,
}

#[derive(Serialize)]
struct LogFields {
    /// The type of the audit event.
    logger: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<String>,
}

/// The reply of the API's first version, which has each entry twice.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LogsV1 {
    logs: Vec<LogLine>,
    log_entries: Vec<LogEntry>,
}

#[derive(Serialize)]
struct LogLine {
    timestamp: Time,
    /// A [`FlatEntry`], as the text of its JSON.
    line: String,
}

#[derive(Serialize)]
struct FlatEntry<'a> {
    timestamp: Time,
    level: &'static str,
    message: &'a str,
    #[serde(flatten)]
    fields: &'a LogFields,
}

#[derive(Serialize)]
struct LogsV2 {
    logs: Vec<LogEntry>,
}

/// Opens the audit log of one of the key's sandboxes, even if that sandbox is gone.
pub fn open(call: &Call, id: &str) -> Outcome<Reader> {
    let store = &call.server.store;
    let missing = || Failure::missing("sandbox", id);
    if !is_id(id) || !marker(store, &call.key.name, id).exists() {
        return Err(missing());
    }
    let path = match find_stored(store, id) {
        Some(stored) => store.log_path(&stored.record.id, id),
        None => store.logs().into_iter().find(|log| log.name == id).ok_or_else(missing)?.path,
    };
    Ok(Reader::open(&path).cannot("read the audit log")?)
}

/// Converts an audit record. The message is escaped, since it is meant for a terminal.
fn log_entry(Record { time, event }: &Record) -> LogEntry {
    let verdict = |allowed: &bool| if *allowed { ("info", "allowed") } else { ("warn", "blocked") };
    let (level, message) = match event {
        Event::Exec { argv, .. } => ("info", format!("ran {}", text::command_line(argv))),
        Event::Exit { pid, code, .. } => ("info", format!("process {pid} exited {code}")),
        Event::Output { text, .. } => ("debug", text.trim_end().to_owned()),
        Event::File { path, kind, .. } => ("info", format!("{kind} {path}")),
        Event::Dns { host, .. } => ("debug", format!("looked up {host}")),
        Event::Connect { host, port, allowed, .. } => {
            let (level, word) = verdict(allowed);
            (level, format!("{word} {host}:{port}"))
        }
        Event::Http(http) => {
            let (level, word) = verdict(&http.allowed);
            (level, format!("{word} {} {}{}", http.method, http.host, http.path))
        }
        Event::Mcp { .. } | Event::Child { .. } => ("info", gabion_audit::describe(event).concat()),
        Event::Limit { message, .. } => ("error", message.clone()),
        Event::Policy { .. } => ("debug", "the policy was set".to_owned()),
        Event::Lifecycle { event, message, .. } => {
            ("info", format!("{event} {}", message.as_deref().unwrap_or_default()))
        }
    };
    let shorten = |text: &str| text::escape(text[..text.floor_char_boundary(MAX_TEXT_LENGTH)].trim_end());
    let pid = match event {
        Event::Exec { pid, .. } | Event::Exit { pid, .. } | Event::Output { pid, .. } => {
            Some(pid.to_string())
        }
        _ => None,
    };
    LogEntry {
        timestamp: *time,
        level,
        message: shorten(&message),
        fields: LogFields { logger: event.type_name(), pid },
    }
}

/// Reads the first `limit` entries that `is_wanted` accepts, or with `keeps_last` the last ones.
fn read_entries(
    call: &Call,
    id: &str,
    limit: usize,
    keeps_last: bool,
    is_wanted: impl Fn(&LogEntry) -> bool,
) -> Outcome<Vec<LogEntry>> {
    tokio::task::block_in_place(|| {
        let mut reader = open(call, id)?;
        let mut found = VecDeque::new();
        while let Some(record) = reader.next_record().cannot("read the audit log")? {
            if !keeps_last && found.len() >= limit {
                break;
            }
            let entry = log_entry(&record);
            if is_wanted(&entry) {
                found.push_back(entry);
            }
            if found.len() > limit {
                found.pop_front();
            }
        }
        Ok(found.into())
    })
}

fn millis(time: Time) -> i64 {
    time.0 / 1_000_000
}

pub fn list_v1(call: &Call, id: &str) -> Outcome<Reply> {
    let query = call.query(&["start", "limit"])?;
    let start = query.value("start")?.unwrap_or(0);
    let limit = query.limit(MAX_ENTRIES, MAX_ENTRIES)?;
    let entries = read_entries(call, id, limit, false, |entry| millis(entry.timestamp) >= start)?;
    let line = |LogEntry { timestamp, level, message, fields }: &LogEntry| LogLine {
        timestamp: *timestamp,
        line: to_json(FlatEntry { timestamp: *timestamp, level, message, fields }).to_string(),
    };
    Ok(Reply::ok(LogsV1 { logs: entries.iter().map(line).collect(), log_entries: entries }))
}

pub fn list_v2(call: &Call, id: &str) -> Outcome<Reply> {
    let query = call.query(&["cursor", "limit", "direction", "level", "search"])?;
    let cursor = query.value::<i64>("cursor")?;
    let is_backward = query.choices("direction", &["forward", "backward"])? == ["backward"];
    let min_rank = log_level::min_rank(&query)?;
    let search = query.get("search").unwrap_or_default();
    let is_wanted = |entry: &LogEntry| {
        let time = millis(entry.timestamp);
        cursor.is_none_or(|cursor| if is_backward { time <= cursor } else { time >= cursor })
            && log_level::rank(entry.level) >= min_rank
            && entry.message.contains(search)
    };
    let mut logs = read_entries(call, id, query.limit(MAX_ENTRIES, MAX_ENTRIES)?, is_backward, is_wanted)?;
    if is_backward {
        logs.reverse();
    }
    Ok(Reply::ok(LogsV2 { logs }))
}
