//! Passes a command's output on to every client that listens to it. While none does, the supervisor keeps the
//! latest output.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_engine::link::Link;
use gabion_engine::{Resource, Summary, SupervisorReply};
use gabion_guest::protocol::{Control, Report, Stream};
use gabion_http::Failure;
use hyper::body::Bytes;
use serde::Serialize;

use super::rpc;
use crate::server::feeds::FeedId;
use crate::server::index::IndexEntry;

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
                for listener in entry.feeds.all(id) {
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
