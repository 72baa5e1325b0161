//! The CPU, memory and disk that sandboxes use. A sandbox is sampled when a client asks, and every few seconds
//! while it is in use.

use std::collections::BTreeMap;
use std::time::Duration;

use gabion_base::{Time, lock};
use gabion_engine::sandboxes::State;
use gabion_engine::{SupervisorReply, SupervisorRequest};
use gabion_http::{Failure, Outcome, Reply};
use gabion_policy::units::MIB;
use serde::Serialize;

use crate::call::Call;
use crate::records::notes::Resources;
use crate::served::ServedSandbox;
use crate::server::Server;
use crate::server::index::{History, Sample};

/// How many samples are kept, which is an hour's worth.
const MAX_SAMPLES: usize = 720;
const MAX_SANDBOXES_PER_CALL: usize = 100;

/// A sample as the API describes it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SampleInfo {
    timestamp: Time,
    timestamp_unix: i64,
    cpu_count: u64,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

/// The latest sample of each of several sandboxes, by id.
#[derive(Serialize)]
struct LatestSamples<'a> {
    sandboxes: BTreeMap<&'a str, SampleInfo>,
}

impl ServedSandbox {
    /// Adds a sample to the history. Measuring the disk takes a walk of all the sandbox's files, so without
    /// `measures_disk` the last figure is repeated.
    pub(super) async fn sample(&self, measures_disk: bool) -> Outcome<()> {
        if self.state != State::Running {
            return Ok(());
        }
        let (_, SupervisorReply::Status(status)) =
            self.ask(&SupervisorRequest::Status, Failure::from).await?
        else {
            return Ok(());
        };
        let disk = if measures_disk {
            Some(tokio::task::block_in_place(|| self.stored.disk_usage().0))
        } else {
            None
        };
        let History(samples) = &mut *lock(&self.entry.history);
        let time = Time::now();
        let cpu = status.usage.cpu;
        let disk = disk.or(samples.back().map(|last| last.disk)).unwrap_or_default();
        // A sample replaces one of the same second, so that a client that asks in a loop pushes no history out.
        samples.pop_back_if(|last| last.time.0 / 1_000_000_000 == time.0 / 1_000_000_000);
        let last = samples.back().filter(|last| last.time > status.started);
        let (since, earlier) = last.map_or((status.started, Duration::ZERO), |last| (last.time, last.cpu));
        let available =
            time.since(since).as_secs_f64().max(0.01) * self.notes.resources().cpu_count.max(1) as f64;
        let cpu_percent = (100.0 * cpu.saturating_sub(earlier).as_secs_f64() / available).min(100.0);
        samples.drain(..(samples.len() + 1).saturating_sub(MAX_SAMPLES));
        samples.push_back(Sample { time, cpu, cpu_percent, memory: status.usage.memory, disk });
        Ok(())
    }

    fn describe_sample(&self, sample: &Sample) -> SampleInfo {
        let Resources { cpu_count, memory_mb, disk_mb } = self.notes.resources();
        SampleInfo {
            timestamp: sample.time,
            timestamp_unix: sample.time.0 / 1_000_000_000,
            cpu_count,
            cpu_used_pct: (sample.cpu_percent * 100.0).round() / 100.0,
            mem_used: sample.memory,
            mem_total: memory_mb * MIB,
            // The page cache is the host's.
            mem_cache: 0,
            disk_used: sample.disk,
            disk_total: disk_mb * MIB,
        }
    }
}

pub async fn of_one(call: &Call, id: &str) -> Outcome<Reply> {
    let query = call.query(&["start", "end"])?;
    let served = ServedSandbox::find_owned(call, id).await?;
    let span = query.value("start")?.unwrap_or(0)..=query.value("end")?.unwrap_or(i64::MAX);
    served.entry.note_use();
    served.sample(true).await?;
    let history = lock(&served.entry.history);
    let wanted = history.0.iter().filter(|sample| span.contains(&(sample.time.0 / 1_000_000_000)));
    Ok(Reply::ok(wanted.map(|sample| served.describe_sample(sample)).collect::<Vec<_>>()))
}

pub async fn of_several(call: &Call) -> Outcome<Reply> {
    let query = call.query(&["sandbox_ids"])?;
    let ids = query.list("sandbox_ids");
    if ids.len() > MAX_SANDBOXES_PER_CALL {
        return Err(Failure::invalid(format!("sandbox_ids has over {MAX_SANDBOXES_PER_CALL}")));
    }
    let mut sandboxes = BTreeMap::new();
    for id in ids {
        let Ok(served) = ServedSandbox::find_owned(call, id).await else { continue };
        served.sample(true).await?;
        if let Some(sample) = lock(&served.entry.history).0.back() {
            sandboxes.insert(id, served.describe_sample(sample));
        }
    }
    Ok(Reply::ok(LatestSamples { sandboxes }))
}

pub struct StateCounts {
    pub running: usize,
    pub paused: usize,
}

/// Counts the sandboxes of all keys.
pub fn count_states(server: &Server) -> StateCounts {
    let state_of = |entry| Some(ServedSandbox::read_unexpired(&server.store, entry)?.state);
    let entries = server.index.all();
    let states: Vec<State> = entries.iter().filter_map(state_of).collect();
    let running = states.iter().filter(|state| **state == State::Running).count();
    StateCounts { running, paused: states.len() - running }
}
