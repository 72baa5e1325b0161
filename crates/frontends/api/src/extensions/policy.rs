//! Reports what the server and each sandbox may do, and adds denials that are finer than E2B's.

use gabion_base::ErrorKind;
use gabion_engine::operation::Operation;
use gabion_http::{Failure, Outcome, Reply};
use gabion_policy::{Isolation, Key, NetworkRule};
use gabion_protocol::key::Quotas;
use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::records::notes::Resources;
use crate::served::ServedSandbox;

/// How many denials a sandbox may have on top of the operator's.
const MAX_DENIALS: usize = 256;
const MAX_RULE_LENGTH: usize = 1024;

/// The fields that the server's policy and a sandbox's have in common.
#[derive(Serialize)]
struct CommonPolicy<'a> {
    isolation: Isolation,
    allow: Vec<&'a str>,
    deny: Vec<&'a str>,
    host_ports: Vec<u16>,
    cpus: u64,
    memory_bytes: u64,
    disk_bytes: u64,
}

#[derive(Serialize)]
struct ServerPolicy<'a> {
    #[serde(flatten)]
    common: CommonPolicy<'a>,
    timeout_seconds: Option<u64>,
    quotas: Quotas,
}

#[derive(Serialize)]
struct SandboxPolicy<'a> {
    #[serde(flatten)]
    common: CommonPolicy<'a>,
    allow_out: &'a [String],
    deny_out: &'a [String],
    /// Each is `NAME@DESTINATION`, without its value.
    headers: Vec<String>,
}

fn flag_values(flags: &[(String, String)], key: Key) -> Vec<&str> {
    flags.iter().filter(|(name, _)| name == key.name()).map(|(_, value)| value.as_str()).collect()
}

fn common_policy<'a>(call: &Call, flags: &'a [(String, String)], resources: Resources) -> CommonPolicy<'a> {
    CommonPolicy {
        isolation: call.server.ceiling.settings.isolation.unwrap_or_default(),
        allow: flag_values(flags, Key::Allow),
        deny: flag_values(flags, Key::Deny),
        host_ports: flag_values(flags, Key::HostPort).into_iter().flat_map(str::parse).collect(),
        cpus: resources.cpu_count,
        memory_bytes: resources.memory_mb << 20,
        disk_bytes: resources.disk_mb << 20,
    }
}

pub fn of_server(call: &Call) -> Outcome<Reply> {
    call.query(&[])?;
    let ceiling = &call.server.ceiling;
    let resources =
        Resources { cpu_count: ceiling.cpu_count, memory_mb: ceiling.memory_mb, disk_mb: ceiling.disk >> 20 };
    Ok(Reply::ok(ServerPolicy {
        common: common_policy(call, &ceiling.flags, resources),
        timeout_seconds: ceiling.max_lifetime.map(|lifetime| lifetime.as_secs()),
        quotas: call.key.quotas,
    }))
}

pub async fn of_sandbox(call: &Call, id: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let served = ServedSandbox::find_owned(call, id).await?;
    let service = &served.service;
    Ok(Reply::ok(SandboxPolicy {
        common: common_policy(call, served.flags(), served.notes.resources()),
        allow_out: &service.allow,
        deny_out: &service.deny,
        headers: service
            .headers
            .iter()
            .map(|header| format!("{}@{}", header.name, header.destination))
            .collect(),
    }))
}

/// Adds denials to a sandbox. No call takes one back, so a sandbox can be narrowed and then handed to code that has
/// its key.
pub async fn deny(call: &Call, id: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct DenyRequest {
        rules: Vec<String>,
    }
    let DenyRequest { rules } = call.json()?;
    let (guard, served) = ServedSandbox::lock_for_change(call, id).await?;
    let existing = flag_values(served.flags(), Key::Deny)
        .len()
        .saturating_sub(flag_values(&call.server.ceiling.flags, Key::Deny).len());
    if rules.is_empty()
        || existing + rules.len() > MAX_DENIALS
        || rules.iter().any(|rule| rule.len() > MAX_RULE_LENGTH)
    {
        return Err(Failure::invalid(format!(
            "a sandbox has from 1 to {MAX_DENIALS} denials, of up to {MAX_RULE_LENGTH} bytes"
        )));
    }
    for rule in &rules {
        if let NetworkRule::Preset(_) | NetworkRule::Agent(_) =
            NetworkRule::parse(rule).map_err(Failure::from_client_error)?
        {
            return Err(Failure::unsupported("presets here; name the hosts"));
        }
    }
    if let Err(error) = call.server.workers.run(Operation::Deny { name: id.to_owned(), rules }).await {
        return Err(match error.kind {
            ErrorKind::NeedsRestart => Failure::conflict(
                "a sandbox's first rule on requests needs a CA, which it can get only while none of its processes runs",
            ),
            _ => error.into(),
        });
    }
    drop(guard);
    of_sandbox(call, id).await
}
