use gabion_base::{Result, text};
use gabion_engine::doctor::{Check, Status, examine};
use serde_json::json;

use crate::{FAILED, arguments, say};

pub fn doctor(format: &arguments::Format) -> Result<u8> {
    let checks = examine();
    let works = checks.iter().all(|check| check.status != Status::Failed);
    if format.json {
        say::json(&json!({ "ok": works, "checks": checks }))?;
    } else {
        let rows = |check: &Check| {
            let status = ["ok", "limited", "FAILED"][check.status as usize];
            let fix = check.fix.as_ref().map(|fix| ["", "", &format!("fix: {fix}")].map(text::escape));
            std::iter::once([status, check.name, &check.detail].map(text::escape)).chain(fix)
        };
        say::table(&checks.iter().flat_map(rows).collect::<Vec<_>>())?;
    }
    Ok(if works { 0 } else { FAILED })
}
