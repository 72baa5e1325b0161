//! Has the engine do an operation, and gathers what it says for the page.

use std::time::Duration;

use gabion_base::{Error, Result, text};
use gabion_engine::operation::{Operation, Outcome};
use gabion_engine::worker::{Event, Workers};
use serde::Serialize;

const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_NOTES: usize = 50;

/// What the page gets for an operation that has no result of its own.
#[derive(Serialize)]
pub struct Notes {
    pub notes: Vec<String>,
}

/// Returns the operation's outcome, and the lines of its notices. It blocks, so it is for one of the runtime's blocking threads.
pub fn run(workers: &Workers, operation: Operation) -> Result<(Outcome, Vec<String>)> {
    let mut notes = Vec::new();
    let on_event = |event| {
        if let Event::Notice(lines) = event {
            notes.extend(lines.iter().take(MAX_NOTES - notes.len()).map(text::escape));
        }
    };
    let finished = async { tokio::time::timeout(TIMEOUT, workers.follow(operation, on_event)).await };
    match tokio::runtime::Handle::current().block_on(finished) {
        Ok(Ok(outcome)) => Ok((outcome, notes)),
        Ok(Err(mut error)) => {
            notes.push(text::escape(&error.message));
            error.message = notes.join("; ");
            error.fix = error.fix.map(text::escape);
            Err(error)
        }
        Err(_) => {
            Err(Error::new("it has taken over 10 minutes, and is still going on").fix("look again later"))
        }
    }
}

pub fn run_for_notes(workers: &Workers, operation: Operation) -> Result<Notes> {
    let (_, notes) = run(workers, operation)?;
    Ok(Notes { notes })
}
