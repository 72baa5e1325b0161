//! The calls that the page can make. Their names are not a public interface, since the page and the server always come from the
//! same binary.

use std::time::Duration;

use gabion_engine::operation::Operation;
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reply::{Failure, to_json};
use crate::state::State;
use crate::terminal::Target;
use crate::{operations, review, sandboxes};

/// As long as `gabion stop` gives a sandbox's processes by default.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// The part of a call's body that says which sandbox it is about. That is an id, since a name may by now be another sandbox's.
#[derive(Deserialize)]
struct SandboxCall {
    sandbox: String,
}

/// The body of a call about one event of a log, or one entry of its list of blocked hosts.
#[derive(Deserialize)]
struct NumberedCall {
    number: usize,
}

/// Performs the call of that name, whose `body` is JSON. It blocks until the work is done.
pub fn answer(state: &State, call: &str, body: &[u8]) -> std::result::Result<Value, Failure> {
    let State { store, workers, reports, logs, terminals, .. } = state;
    match call {
        "sandboxes" => return Ok(reports.sandboxes(store, workers)?),
        "usage" => return Ok(reports.usage(workers)?),
        _ => {}
    }
    let log = sandboxes::find_log(store, &parse::<SandboxCall>(body)?.sandbox)?;
    let name = || sandboxes::current_name(store, &log);
    let run = |operation| to_json(operations::run_for_notes(workers, operation)?);
    let reply = match call {
        "events" => logs.events(&log, &parse(body)?),
        "event" => logs.event(&log, parse::<NumberedCall>(body)?.number),
        "blocked" => logs.blocked(&log),
        "allow" => {
            let rule = logs.rule_for_blocked(&log, parse::<NumberedCall>(body)?.number)?;
            run(Operation::Allow { name: name()?, rules: vec![rule] })
        }
        "start" => run(Operation::Start { name: name()? }),
        "stop" => run(Operation::Stop { name: name()?, grace: STOP_GRACE }),
        "pause" => run(Operation::Pause { name: name()? }),
        "resume" => run(Operation::Resume { name: name()? }),
        "changes" => review::changes(state, &log).and_then(to_json),
        "apply" => review::apply(state, name()?, parse(body)?).and_then(to_json),
        "undo" => review::undo(state, &log, parse(body)?).and_then(to_json),
        "open-terminal" => {
            let target = Target { store: store.clone(), workers: workers.clone(), name: name()? };
            terminals.open(&log.id, target, parse(body)?)
        }
        "close-terminal" => Ok(terminals.close(&log.id)),
        "screen" => Ok(terminals.screen(&log.id, &parse(body)?)),
        "keys" => terminals.type_keys(&log.id, &parse(body)?),
        "resize" => terminals.resize(&log.id, parse(body)?),
        _ => return Err(unknown_route()),
    };
    if ["start", "stop", "pause", "resume", "apply", "undo"].contains(&call) {
        reports.forget_listing();
    }
    Ok(reply?)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> std::result::Result<T, Failure> {
    serde_json::from_slice(body).map_err(|cause| {
        Failure::new(StatusCode::BAD_REQUEST, format!("cannot read the request: {cause}"), "reload the page")
    })
}

pub fn unknown_route() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "the console has no such route", "reload the page")
}
