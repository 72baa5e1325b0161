//! What the page may ask. These names are no interface: the page and the server are always of one version.

use gabion_base::Result;
use gabion_store::LogFile;
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reply::Failure;
use crate::{State, program, review, sandboxes};

/// By id, since a name may by now be another sandbox's.
#[derive(Deserialize)]
struct About {
    sandbox: String,
}

#[derive(Deserialize)]
struct Numbered {
    number: usize,
}

pub fn answer(state: &State, call: &str, body: &[u8]) -> std::result::Result<Value, Failure> {
    let State { store, reports, logs, terminals, .. } = state;
    match call {
        "sandboxes" => return Ok(reports.sandboxes(store)?),
        "usage" => return Ok(reports.usage()?),
        _ => {}
    }
    let log = sandboxes::find(store, &parse::<About>(body)?.sandbox)?;
    let name = || sandboxes::current_name(store, &log);
    let changing = |outcome: Result<Value>| {
        reports.forget();
        outcome
    };
    Ok(match call {
        "events" => logs.events(&log, &parse(body)?),
        "event" => logs.event(&log, parse::<Numbered>(body)?.number),
        "blocked" => logs.blocked(&log),
        "allow" => allow(state, &log, parse::<Numbered>(body)?.number),
        "start" | "stop" | "pause" | "resume" => changing(program::act(&[call, name()?])),
        "changes" => review::changes(store, &log),
        "apply" => changing(review::apply(name()?, &parse(body)?)),
        "undo" => changing(review::undo(store, &log, &parse(body)?)),
        "open-terminal" => terminals.open(&log.id, name()?, parse(body)?),
        "close-terminal" => Ok(terminals.close(&log.id)),
        "screen" => Ok(terminals.screen(&log.id, &parse(body)?)),
        "keys" => terminals.type_keys(&log.id, &parse(body)?),
        "resize" => terminals.resize(&log.id, parse(body)?),
        _ => return Err(unknown()),
    }?)
}

fn allow(state: &State, log: &LogFile, number: usize) -> Result<Value> {
    let rule = state.logs.rule_for_blocked(log, number)?;
    program::act(&["allow", "--", sandboxes::current_name(&state.store, log)?, &rule])
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> std::result::Result<T, Failure> {
    serde_json::from_slice(body).map_err(|cause| {
        Failure::new(StatusCode::BAD_REQUEST, format!("cannot read the request: {cause}"), "reload the page")
    })
}

pub fn unknown() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "the console has no such route", "reload the page")
}
