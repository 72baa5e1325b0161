//! Lists and describes sandboxes.

use std::collections::BTreeMap;

use gabion_base::Time;
use gabion_engine::sandboxes::State;
use gabion_http::{Outcome, PageItem, Query, Reply};
use gabion_protocol::template_names;
use gabion_store::AtDeadline;
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::network::NetworkInfo;
use crate::call::Call;
use crate::records::notes::{Resources, VolumeMount};
use crate::served::{ENVD_VERSION, ServedSandbox};

/// A sandbox as a list shows it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxSummary {
    #[serde(rename = "templateID")]
    template_id: String,
    alias: String,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    started_at: Time,
    end_at: Time,
    cpu_count: u64,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    state: &'static str,
    envd_version: &'static str,
    paused_retention_seconds: Option<u64>,
    expires_at: Option<Time>,
    metadata: BTreeMap<String, String>,
    volume_mounts: Vec<VolumeMount>,
}

/// The reply to `GET /sandboxes/ID`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SandboxDetail<'a> {
    #[serde(flatten)]
    summary: SandboxSummary,
    envd_access_token: String,
    domain: &'a str,
    allow_internet_access: Option<bool>,
    network: NetworkInfo<'a>,
    lifecycle: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    on_timeout: &'static str,
}

impl ServedSandbox {
    fn state_name(&self) -> &'static str {
        if self.state == State::Running { "running" } else { "paused" }
    }

    fn summary(&self) -> SandboxSummary {
        let notes = &self.notes;
        let Resources { cpu_count, memory_mb, disk_mb } = notes.resources();
        SandboxSummary {
            template_id: notes.template.clone(),
            alias: notes.template_name().to_owned(),
            sandbox_id: self.id().to_owned(),
            client_id: "gabion",
            started_at: self.entry.created,
            end_at: self.service.deadline,
            cpu_count,
            memory_mb,
            disk_size_mb: disk_mb,
            state: self.state_name(),
            envd_version: ENVD_VERSION,
            paused_retention_seconds: notes.retention,
            expires_at: self.expiry(),
            metadata: notes.metadata.clone(),
            volume_mounts: notes.volume_mounts.clone(),
        }
    }

    /// Whether the sandbox passes the filter in the parameter `metadata`. That is a query of its own, whose parts
    /// the SDKs encode once more.
    fn has_metadata(&self, query: &Query) -> bool {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let has = |name: &str, value: &str| self.notes.metadata.get(name).is_some_and(|own| own == value);
        let mut wanted = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
        wanted.all(|(name, value)| has(&decode(&name), &decode(&value)))
    }
}

pub async fn detail(call: &Call, id: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let served = ServedSandbox::find_owned(call, id).await?;
    let notes = &served.notes;
    Ok(Reply::ok(SandboxDetail {
        summary: served.summary(),
        envd_access_token: call.key.derive_token("envd", id),
        domain: &call.server.domain,
        allow_internet_access: notes.allows_internet,
        network: notes.network.describe(&call.server),
        lifecycle: Lifecycle {
            auto_resume: notes.resumes_itself,
            on_timeout: if notes.on_timeout == AtDeadline::Remove { "kill" } else { "pause" },
        },
        pause_mode: match served.state {
            State::Running => None,
            State::Paused => Some("full"),
            _ => Some("filesystem"),
        },
    }))
}

/// Lists the key's running sandboxes, newest first.
pub fn running(call: &Call) -> Outcome<Vec<SandboxSummary>> {
    let query = call.query(&["metadata"])?;
    let mut entries = call.server.index.of_key(&call.key);
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.created));
    let found = entries.iter().filter_map(|entry| ServedSandbox::read_unexpired(&call.server.store, entry));
    let found = found.filter(|served| served.state == State::Running && served.has_metadata(&query));
    Ok(tokio::task::block_in_place(|| found.map(|served| served.summary()).collect()))
}

/// Returns a page of the key's sandboxes, running or paused, that pass the query's filters.
pub fn list(call: &Call) -> Outcome<Reply> {
    let query =
        call.query(&["metadata", "state", "order", "startedAfter", "template", "nextToken", "limit"])?;
    let states = query.choices("state", &["running", "paused"])?;
    let after = query.time("startedAfter")?;
    let is_oldest_first = query.choices("order", &["asc", "desc"])? == ["asc"];
    let template = query.get("template").map(|name| template_names::split(name).0);
    let is_wanted = |served: &ServedSandbox| {
        (states.is_empty() || states.contains(&served.state_name()))
            && after.is_none_or(|after| served.entry.created >= after)
            && template.is_none_or(|name| {
                served.notes.template == name || served.notes.alias.as_deref() == Some(name)
            })
            && served.has_metadata(&query)
    };
    let entries = call.server.index.of_key(&call.key).into_iter().map(|entry| PageItem {
        created: entry.created,
        id: entry.id.clone(),
        value: entry,
    });
    let describe = |entry| {
        ServedSandbox::read_unexpired(&call.server.store, &entry)
            .filter(is_wanted)
            .map(|served| served.summary())
    };
    tokio::task::block_in_place(|| Reply::page(&query, entries.collect(), is_oldest_first, describe))
}
