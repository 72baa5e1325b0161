//! Lists and descriptions of sandboxes.

use gabion_engine::sandboxes::State;
use gabion_store::AtDeadline;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::Served;
use crate::control::Call;
use crate::http::{Outcome, Query, Reply};
use crate::{envd, templates};

impl Served {
    fn state_name(&self) -> &'static str {
        if self.state == State::Running { "running" } else { "paused" }
    }

    fn summary(&self) -> Value {
        let notes = &self.notes;
        json!({
            "templateID": notes.template,
            "alias": notes.alias.as_ref().unwrap_or(&notes.template),
            "sandboxID": self.id(),
            "clientID": "gabion",
            "startedAt": self.entry.created,
            "endAt": self.service.deadline,
            "cpuCount": notes.granted.0,
            "memoryMB": notes.granted.1,
            "diskSizeMB": notes.granted.2,
            "state": self.state_name(),
            "envdVersion": envd::VERSION,
            "pausedRetentionSeconds": notes.retention,
            "expiresAt": self.expiry(),
            "metadata": notes.metadata,
            "volumeMounts": notes.volume_mounts,
        })
    }

    /// The filter is a query of its own, whose parts the SDKs encode once more.
    fn has_metadata(&self, query: &Query) -> bool {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let has = |name: &str, value: &str| self.notes.metadata.get(name).is_some_and(|own| own == value);
        let mut wanted = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
        wanted.all(|(name, value)| has(&decode(&name), &decode(&value)))
    }
}

pub async fn detail(call: &Call, id: &str) -> Outcome<Reply> {
    call.query(&[])?;
    let served = Served::owned(call, id).await?;
    let (mut detail, notes) = (served.summary(), &served.notes);
    detail["envdAccessToken"] = call.key.derive("envd", id).into();
    detail["domain"] = call.server.domain.clone().into();
    detail["allowInternetAccess"] = notes.allows_internet.into();
    detail["network"] = notes.network.describe(&call.server);
    let on_timeout = if notes.on_timeout == AtDeadline::Remove { "kill" } else { "pause" };
    detail["lifecycle"] = json!({ "autoResume": notes.resumes_itself, "onTimeout": on_timeout });
    if served.state != State::Running {
        detail["pauseMode"] = if served.state == State::Paused { "full" } else { "filesystem" }.into();
    }
    Ok(Reply::ok(detail))
}

pub fn running(call: &Call) -> Outcome<Reply> {
    let (query, mut entries) = (call.query(&["metadata"])?, call.server.index.of_key(&call.key));
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.created));
    let found = entries.iter().filter_map(|entry| Served::glance(&call.server.store, entry));
    let found = found.filter(|served| served.state == State::Running && served.has_metadata(&query));
    Ok(Reply::ok(tokio::task::block_in_place(|| found.map(|served| served.summary()).collect::<Vec<_>>())))
}

pub fn list(call: &Call) -> Outcome<Reply> {
    let query =
        call.query(&["metadata", "state", "order", "startedAfter", "template", "nextToken", "limit"])?;
    let (states, after) = (query.choices("state", &["running", "paused"])?, query.time("startedAfter")?);
    let is_oldest_first = query.choices("order", &["asc", "desc"])? == ["asc"];
    let template = query.get("template").map(|name| templates::split(name).0);
    let is_wanted = |served: &Served| {
        (states.is_empty() || states.contains(&served.state_name()))
            && after.is_none_or(|after| served.entry.created >= after)
            && template.is_none_or(|name| {
                served.notes.template == name || served.notes.alias.as_deref() == Some(name)
            })
            && served.has_metadata(&query)
    };
    let entries =
        call.server.index.of_key(&call.key).into_iter().map(|entry| (entry.created, entry.id.clone(), entry));
    let describe =
        |entry| Served::glance(&call.server.store, &entry).filter(is_wanted).map(|served| served.summary());
    tokio::task::block_in_place(|| Reply::page(&query, entries.collect(), is_oldest_first, describe))
}
