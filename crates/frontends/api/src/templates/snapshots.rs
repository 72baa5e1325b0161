//! Snapshots: templates whose builds are the engine's snapshots of a sandbox.

use gabion_base::{Context, Time};
use gabion_engine::ProcessRetention;
use gabion_engine::images::template::TemplateSource;
use gabion_engine::operation::{Operation, SnapshotRequest};
use gabion_http::{Failure, Outcome, PageItem, Reply};
use gabion_protocol::ids;
use gabion_protocol::template_names::split;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{for_new_build, normalize_name, release};
use crate::call::Call;
use crate::node::Node;
use crate::records::template::{Build, DEFAULT_TAG, Status, Template};
use crate::served::ServedSandbox;

/// A snapshot as the API describes it. One node also sends this to another, in reply to the call `snapshot`.
#[derive(Serialize, Deserialize)]
pub struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    names: Vec<String>,
}

fn describe(template: &Template, tag: &str) -> SnapshotInfo {
    SnapshotInfo {
        snapshot_id: format!("{}:{tag}", template.name.as_ref().unwrap_or(&template.id)),
        names: template.name.iter().map(|name| format!("{name}:{tag}")).collect(),
    }
}

pub async fn take(call: &Call, id: &str) -> Outcome<SnapshotInfo> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct RequestBody {
        name: Option<String>,
        memory: Option<bool>,
    }
    let server = &call.server;
    let RequestBody { name, memory } = call.json()?;
    let (_guard, served) = ServedSandbox::lock_for_change(call, id).await?;
    if memory == Some(true) && !served.stored.record.isolation.capabilities().saves_memory {
        return Err(Failure::unsupported(
            "snapshots of memory in the process tier; they hold the sandbox's files",
        ));
    }
    let (name, tag) = name.as_deref().map(split).unzip();
    let tags = [normalize_name("tag", tag.flatten().unwrap_or(DEFAULT_TAG))?];
    let template = call.with_records(|| for_new_build(call, name, &tags))?;
    served.check_room_to_save(server)?;
    let build = Build::new(ids::uuid()?, Time::now());
    let source = format!("api-{}", build.id);
    let processes = match memory {
        None => ProcessRetention::KeptIfPossible,
        Some(true) => ProcessRetention::Kept,
        Some(false) => ProcessRetention::Dropped,
    };
    let request = SnapshotRequest {
        name: id.to_owned(),
        snapshot: source.clone(),
        with_project: false,
        may_replace: false,
        processes,
    };
    server.workers.run(Operation::Snapshot(request)).await?;
    let build = Build {
        status: Status::Ready,
        finished: Some(Time::now()),
        size: served.notes.size,
        largest: served.notes.largest,
        source: Some(TemplateSource::Snapshot(source.clone())),
        has_host_tools: served.service.has_host_tools,
        start: served.notes.start,
        sandbox: Some(id.to_owned()),
        variables: served.notes.variables,
        ..build
    };
    let source = TemplateSource::Snapshot(source);
    let [tag] = tags;
    let taken = NewSnapshot { template: template.id, name: name.map(str::to_owned), tag, build };
    let mut is_in_doubt = false;
    let recorded = async {
        let Some(node) = &server.node else { return record(call, taken).await };
        node.library.publish(Some(&call.key.name), &taken.template, &source).await?;
        let recorded = match taken.name {
            Some(_) => record_at_home(call, node, &taken).await,
            None => record(call, taken).await,
        };
        // A reply may have been lost after the record was written.
        is_in_doubt = recorded.as_ref().is_err_and(|failure| failure.status.is_server_error());
        recorded
    };
    let recorded = recorded.await;
    if recorded.is_err() && !is_in_doubt {
        let _ = release(server, &call.key, vec![source]).await;
    }
    recorded
}

/// A snapshot that has been taken, and is yet to be recorded in its template.
#[derive(Serialize, Deserialize)]
pub struct NewSnapshot {
    template: String,
    name: Option<String>,
    tag: String,
    build: Build,
}

/// Has the node that changes the key's named templates record the snapshot.
async fn record_at_home(call: &Call, node: &Node, taken: &NewSnapshot) -> Outcome<SnapshotInfo> {
    let reply = node.ask_home(&call.key.name, "snapshot", json!(taken)).await?;
    Ok(serde_json::from_value(reply).cannot("read a reply within the cluster")?)
}

/// Adds a snapshot to its template, and releases the build whose tag it takes.
pub async fn record(
    call: &Call,
    NewSnapshot { template: id, name, tag, build }: NewSnapshot,
) -> Outcome<SnapshotInfo> {
    let (template, released) = call.with_records(|| {
        let tags = std::slice::from_ref(&tag);
        let mut template = Template { id, ..for_new_build(call, name.as_deref(), tags)? };
        template.tag(&build.id, tags)?;
        template.builds.push(build);
        template.build_count += 1;
        let released = template.save(&call.templates(), &call.key)?;
        Outcome::Ok((template, released))
    })?;
    let _ = release(&call.server, &call.key, released).await;
    Ok(describe(&template, &tag))
}

pub fn list(call: &Call) -> Outcome<Reply> {
    let query = call.query(&["sandboxID", "name", "limit", "nextToken"])?;
    let all = call.templates().all()?;
    let (name, wanted_tag) = query.get("name").map(split).unzip();
    let is_named = |template: &&Template| {
        name.is_none_or(|name| template.id == name || template.name == Some(name.to_ascii_lowercase()))
    };
    let mut items = Vec::new();
    for template in all.iter().filter(is_named) {
        for build in template.builds.iter().filter(|build| {
            build.sandbox.as_deref().is_some_and(|own| query.get("sandboxID").is_none_or(|id| id == own))
        }) {
            let tag = template
                .tags_of(build)
                .into_iter()
                .find(|tag| wanted_tag.flatten().is_none_or(|wanted| wanted == *tag));
            if let Some(tag) = tag {
                items.push(PageItem {
                    created: build.created,
                    id: build.id.clone(),
                    value: describe(template, tag),
                });
            }
        }
    }
    Reply::page(&query, items, false, Some)
}
