//! Runs a template's start command. It runs again at each start of a sandbox, unless that resumes from saved
//! memory.

use std::time::{Duration, Instant};

use gabion_engine::link::Link;
use gabion_engine::{Summary, SupervisorReply, SupervisorRequest, Task};
use gabion_guest::protocol::{Control, Report, Stdio, Work};
use gabion_http::{Failure, Outcome};

use super::ServedSandbox;
use crate::records::notes::StartCommand;

/// The label of a job of the server's own, which clients do not see.
pub const UNLISTED: &str = "";
/// How many bytes are kept of the end of a command's output.
const MAX_OUTPUT_TAIL: usize = 2000;

async fn spawn_command(served: &ServedSandbox, argv: &[&str], timeout: Duration) -> Outcome<Link> {
    let task = Task {
        work: Work::Program(argv.iter().map(Into::into).collect()),
        environment: Vec::new(),
        directory: None,
        stdio: Stdio { terminal: None, merged: true },
        is_input_null: true,
        timeout: Some(timeout),
        user: None,
        is_detached: false,
        label: Some(UNLISTED.to_owned()),
    };
    let (mut link, _) =
        served.ask(&SupervisorRequest::Run { task, may_be_stale: false }, Failure::from).await?;
    link.post(&Control::Input(Vec::new()));
    Ok(link)
}

/// Waits for a command to end, and adds the end of what it prints to `output`. It is safe to cancel.
async fn wait_for_exit(link: &mut Link, output: &mut Vec<u8>) -> Outcome<Summary> {
    loop {
        match link.receive().await.ok_or_else(Failure::gone)? {
            SupervisorReply::Finished(summary) => return Ok(summary),
            SupervisorReply::Report(Report::Output(stream, bytes)) => {
                link.post(&Control::Written(stream, bytes.len()));
                output.extend(bytes);
                output.drain(..output.len().saturating_sub(MAX_OUTPUT_TAIL));
            }
            _ => {}
        }
    }
}

/// Runs a command of the server's own, and returns its exit status and the end of what it printed.
pub async fn run_to_end(served: &ServedSandbox, argv: &[&str], timeout: Duration) -> Outcome<(u8, String)> {
    let mut output = Vec::new();
    let summary = wait_for_exit(&mut spawn_command(served, argv, timeout).await?, &mut output).await?;
    Ok((summary.code, String::from_utf8_lossy(output.trim_ascii()).into_owned()))
}

/// Runs the sandbox's start command, and waits until the ready command succeeds.
pub async fn start(served: &ServedSandbox) -> Outcome<()> {
    let Some(StartCommand { command, ready }) = &served.notes.start else { return Ok(()) };
    if served.stored.record.is_resumed {
        return Ok(());
    }
    let started_at = Instant::now();
    let failed = |what: &str, output: &str| Failure::invalid(format!("the template's {what}: {output}"));
    let start_failure = async {
        if let Some(command) = command {
            let (code, output) =
                run_to_end(served, &["/bin/bash", "-l", "-c", command], Duration::ZERO).await?;
            if code != 0 {
                return Err(failed(&format!("start command exited {code}"), &output));
            }
        }
        std::future::pending().await
    };
    let readiness = async {
        // This lets the start command get under way first.
        tokio::time::sleep(Duration::from_millis(10)).await;
        loop {
            let argv = ["/bin/bash", "-l", "-c", ready.as_deref().unwrap_or("true")];
            let left = StartCommand::TIMEOUT.saturating_sub(started_at.elapsed()).max(Duration::from_secs(1));
            match run_to_end(served, &argv, left).await? {
                (0, _) => return Ok(()),
                (_, output) if started_at.elapsed() >= StartCommand::TIMEOUT => {
                    return Err(failed("ready command failed for 5 minutes", &output));
                }
                _ => tokio::time::sleep((started_at.elapsed() / 4).min(Duration::from_secs(1))).await,
            }
        }
    };
    tokio::select! {
        biased;
        failure = start_failure => failure,
        outcome = readiness => outcome,
    }
}
