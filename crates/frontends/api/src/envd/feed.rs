//! Passes a command's output on to every client that listens to it. While none does, the supervisor keeps the
//! latest output.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_base::lock;
use gabion_engine::link::Link;
use gabion_engine::{Resource, Summary, SupervisorReply};
use gabion_guest::protocol::{Control, Report, Stream};
use gabion_http::{Failure, Outcome};
use hyper::body::Bytes;
use serde::Serialize;

use super::rpc::{self, Listener};
use crate::sandboxes::IndexEntry;

const MAX_LISTENERS: usize = 16;

/// The listeners of each of a sandbox's commands.
#[derive(Default)]
pub struct Feeds(Mutex<HashMap<FeedId, Vec<Listener>>>);

/// Identifies a command across all the starts of its sandbox.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FeedId {
    pub command: u32,
    pub generation: u32,
}

/// A message in the stream of a command's events.
#[derive(Serialize)]
pub struct ProcessMessage {
    pub event: ProcessEvent,
}

/// Any event but output, which [`output_frame`] writes.
#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ProcessEvent {
    Start { pid: u32 },
    Keepalive {},
    End { exit_code: i32, exited: bool, status: String, error: Option<String> },
}

impl Feeds {
    /// Adds a listener. Returns true for the first one, whose caller has to start the [`pump`].
    pub fn join(&self, id: FeedId, listener: Listener) -> Outcome<bool> {
        let mut all = lock(&self.0);
        let is_first = !all.contains_key(&id);
        let listeners = all.entry(id).or_default();
        listeners.retain(|listener| !listener.is_closed());
        if listeners.len() >= MAX_LISTENERS {
            return Err(Failure::too_many(format!("the command has {MAX_LISTENERS} listeners already")));
        }
        listeners.push(listener);
        Ok(is_first)
    }

    /// Drops the listeners that are closed or in `gone`, and returns the rest. If none is left, the feed is over.
    fn listeners(&self, id: FeedId, gone: &[Listener]) -> Vec<Listener> {
        let mut all = lock(&self.0);
        let listeners = all.entry(id).or_default();
        listeners.retain(|listener| !listener.is_closed() && !gone.iter().any(|other| other.is(listener)));
        let listeners = listeners.clone();
        if listeners.is_empty() {
            all.remove(&id);
        }
        listeners
    }

    /// Ends a feed, and sends the last `frames` to each of its listeners.
    pub async fn end(&self, id: FeedId, frames: Vec<Bytes>) {
        let listeners = lock(&self.0).remove(&id).unwrap_or_default();
        for listener in listeners {
            let frames = frames.clone();
            tokio::spawn(async move {
                for frame in frames {
                    listener.send(frame).await;
                }
            });
        }
    }
}

fn output_frame(stream: Stream, bytes: &[u8]) -> Bytes {
    let name = ["stdout", "stderr", "pty"][stream as usize];
    rpc::text_frame(&format!(r#"{{"event":{{"data":{{"{name}":"{}"}}}}}}"#, STANDARD.encode(bytes)))
}

/// Returns the frames that tell listeners how a command has ended.
fn final_frames(entry: &IndexEntry, summary: Summary, has_terminal: bool) -> Vec<Bytes> {
    if summary.limits_hit.iter().any(|(resource, _)| *resource == Resource::Timeout)
        && summary.signal.is_some()
    {
        return vec![rpc::last_frame(Err(&rpc::timed_out()))];
    }
    if summary.error.is_some() && summary.signal.is_none() && summary.code == 128 + nix::libc::SIGKILL as u8 {
        return vec![rpc::last_frame(Err(&Failure::gone()))];
    }
    let name = |signal: u8| {
        nix::sys::signal::Signal::try_from(i32::from(signal))
            .map_or(signal.to_string(), |known| known.to_string())
    };
    let (code, status) = match summary.signal {
        Some(signal) => (-1, format!("signal: {}", name(signal))),
        None => (i32::from(summary.code), format!("exit status {}", summary.code)),
    };
    let mut reasons = vec![status.clone()];
    if let Some(error) = summary.error {
        reasons.push(match error.fix {
            Some(fix) => format!("{} ({fix})", error.message),
            None => error.message,
        });
    }
    reasons.extend(summary.limits_hit.into_iter().map(|(_, message)| message));
    let error = (code != 0).then(|| reasons.join("; "));
    let event = ProcessEvent::End { exit_code: code, exited: summary.signal.is_none(), status, error };

    let mut frames = Vec::new();
    if let Some(advice) = entry.take_advice(&summary.blocked.0) {
        let stream = if has_terminal { Stream::Terminal } else { Stream::Stderr };
        frames.push(output_frame(stream, advice.as_bytes()));
    }
    frames.push(rpc::frame(ProcessMessage { event }));
    frames.push(rpc::last_frame(Ok(())));
    frames
}

/// Copies a command's output to its listeners, until it ends or none is left. The command waits for its slowest
/// listener, as it would for a pipe.
pub async fn pump(entry: Arc<IndexEntry>, id: FeedId, mut link: Link, has_terminal: bool) {
    let mut gone = Vec::new();
    let frames = loop {
        let Some(first) = entry.feeds.listeners(id, &std::mem::take(&mut gone)).into_iter().next() else {
            return;
        };
        let reply = tokio::select! {
            biased;
            () = first.closed() => continue,
            reply = link.receive() => reply,
        };
        match reply {
            Some(SupervisorReply::Report(Report::Output(stream, bytes))) => {
                let frame = output_frame(stream, &bytes);
                let listeners = lock(&entry.feeds.0).get(&id).cloned();
                for listener in listeners.into_iter().flatten() {
                    if !listener.send(frame.clone()).await {
                        gone.push(listener);
                    }
                }
                link.post(&Control::Written(stream, bytes.len()));
            }
            Some(SupervisorReply::Finished(summary)) => break final_frames(&entry, summary, has_terminal),
            Some(SupervisorReply::Detached) => {
                break vec![rpc::last_frame(Err(&Failure::forbidden(
                    "`gabion attach` has taken the command over",
                )))];
            }
            Some(_) => {}
            None => break vec![rpc::last_frame(Err(&Failure::gone()))],
        }
    };
    entry.feeds.end(id, frames).await;
}
