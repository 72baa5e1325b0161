//! Streams a sandbox's audit trail: the records of `gabion log --json`, one on each line.

use std::time::Duration;

use gabion_audit::{EVENT_TYPES, Reader, Record};
use gabion_base::{Time, text};
use gabion_http::{Outcome, Response, respond};
use hyper::StatusCode;

use crate::call::Call;
use crate::sandboxes::logs;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CHUNK_SIZE: usize = 64 * 1024;
/// How many records are read at a stretch, whether or not they pass the filter.
const MAX_RECORDS_PER_CHUNK: usize = 4096;

/// Which records a client has asked for.
struct Filter {
    since: Time,
    /// If this is empty, all types pass.
    types: Vec<String>,
    /// How many of the matching records are still to be skipped.
    skip: u64,
}

impl Filter {
    fn matches(&self, record: &Record) -> bool {
        record.time >= self.since
            && (self.types.is_empty() || self.types.iter().any(|kind| kind == record.event.type_name()))
    }
}

/// Appends the next records that pass the filter to `lines`. Returns false at the end of what has been written so far.
fn read_chunk(reader: &mut Reader, lines: &mut Vec<u8>, filter: &mut Filter) -> std::io::Result<bool> {
    for _ in 0..MAX_RECORDS_PER_CHUNK {
        let Some(record) = reader.next_record()? else { return Ok(false) };
        if !filter.matches(&record) {
            continue;
        }
        if filter.skip > 0 {
            filter.skip -= 1;
            continue;
        }
        text::write_json(lines, &record)?;
        if lines.len() >= CHUNK_SIZE {
            break;
        }
    }
    Ok(true)
}

pub fn stream(call: &Call, id: &str) -> Outcome<Response> {
    let query = call.query(&["type", "since", "skip", "follow"])?;
    let types: Vec<String> = query.choices("type", &EVENT_TYPES)?.into_iter().map(str::to_owned).collect();
    let since = query.time("since")?.unwrap_or_default();
    let follows = query.value("follow")?.unwrap_or(false);
    let mut filter = Filter { since, types, skip: query.value("skip")?.unwrap_or(0) };
    let mut reader = logs::open(call, id)?;
    let share = call.server.streams.take(&call.key.name, 1)?;
    let (sink, body) = gabion_http::stream();
    let store = call.server.store.clone();
    let id = id.to_owned();
    tokio::spawn(async move {
        let _share = share;
        // A sandbox's last records are written just after it has gone, so a follower reads on for a few rounds.
        let mut rounds_left: u8 = if follows { 3 } else { 1 };
        while rounds_left > 0 {
            let mut lines = Vec::new();
            let Ok(has_more) = read_chunk(&mut reader, &mut lines, &mut filter) else { return };
            if !lines.is_empty() && !sink.send(lines).await {
                return;
            }
            let expects_more = has_more || (follows && store.has_sandbox(&id));
            if !expects_more {
                rounds_left -= 1;
            }
            let pause = if has_more || rounds_left == 0 { Duration::ZERO } else { POLL_INTERVAL };
            if tokio::time::timeout(pause, sink.closed()).await.is_ok() {
                return;
            }
        }
        sink.finish().await;
    });
    Ok(respond(StatusCode::OK, "application/x-ndjson", body))
}
