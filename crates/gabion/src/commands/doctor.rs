//! `doctor`: says what this machine can enforce.

use gabion_base::{Result, text};
use gabion_engine::doctor::{Check, Status, run_checks};
use serde::Serialize;

use crate::arguments;
use crate::say::{self, FAILED};

#[derive(Serialize)]
struct DoctorJson<'a> {
    ok: bool,
    checks: &'a [Check],
}

/// Returns the exit status, which is a failure if any check has failed.
pub fn doctor(format: &arguments::Format) -> Result<u8> {
    let checks = run_checks();
    let ok = checks.iter().all(|check| check.status != Status::Failed);
    if format.json {
        say::sorted_json(&DoctorJson { ok, checks: &checks })?;
    } else {
        print_table(&checks)?;
    }
    Ok(if ok { 0 } else { FAILED })
}

fn print_table(checks: &[Check]) -> Result<()> {
    let mut rows = Vec::new();
    for check in checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Limited => "limited",
            Status::Failed => "FAILED",
        };
        rows.push([status, check.name, &check.detail].map(text::escape));
        if let Some(fix) = &check.fix {
            rows.push(["", "", &format!("fix: {fix}")].map(text::escape));
        }
    }
    say::table(&rows)
}
