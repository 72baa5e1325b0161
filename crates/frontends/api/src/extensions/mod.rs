//! `/gabion/v1`: Gabion's additions to E2B's API. `openapi.json` describes them.

pub mod audit;
pub mod diff;
pub mod policy;

use gabion_base::Context;
use gabion_http::{Outcome, Reply};

pub fn description() -> Outcome<Reply> {
    Ok(Reply::ok(
        serde_json::from_str::<serde_json::Value>(include_str!("openapi.json"))
            .cannot("read the description")?,
    ))
}
