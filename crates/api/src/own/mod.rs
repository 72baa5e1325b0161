//! `/gabion/v1`: what E2B's API lacks. `openapi.json` describes it.

pub mod audit;
pub mod diff;
pub mod policy;

use gabion_base::Context;

use crate::http::{Outcome, Reply};

pub fn description() -> Outcome<Reply> {
    Ok(Reply::ok(
        serde_json::from_str::<serde_json::Value>(include_str!("openapi.json"))
            .cannot("read the description")?,
    ))
}
