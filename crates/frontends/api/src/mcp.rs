//! `/mcp`: the tools of `gabion mcp`, acting on a key's sandboxes. Each tool makes the API's own calls, so the
//! ceiling and the quotas apply to it.

use std::sync::Arc;
use std::time::Duration;

use gabion_audit::Reader;
use gabion_base::{Context, Result};
use gabion_http::allowance::Share;
use gabion_http::{Failure, Outcome, Request, Response};
use gabion_mcp::{Backend, MAX_MESSAGE_SIZE, ReachedSandbox, Reply, SandboxAction, ToolOptions};
use gabion_protocol::wire::RouterRequest;
use http_body_util::BodyExt;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use crate::call::Call;
use crate::extensions::diff::{self, Diff};
use crate::extensions::policy;
use crate::sandboxes::fork::{self, ForkResult};
use crate::sandboxes::{create, lifecycle, listing, logs};
use crate::served::ServedSandbox;
use crate::templates::snapshots;

/// A sandbox ends this many seconds after a tool last used it, so that it does not stay when its client has gone.
const IDLE_SECONDS: u64 = 900;
const HOME: &str = "/home/user";

// A router must refuse the messages that a node would refuse, and no others.
const _: () = assert!(gabion_protocol::limits::MAX_MCP_MESSAGE_SIZE == MAX_MESSAGE_SIZE);

/// Carries out the tools for one request, on behalf of its key.
struct KeyBackend {
    call: Call,
    _share: Share,
}

pub async fn answer(call: Call, request: &mut Request) -> Outcome<Response> {
    let settings = call.server.ceiling.settings.clone();
    let has_browser =
        settings.image.as_ref().is_some_and(|name| ToolOptions::is_workstation(&name.to_string()));
    let share = call.server.streams.take(&call.key.name, 1)?;
    let backend = Arc::new(KeyBackend { call, _share: share });
    let response = match request.read_body(MAX_MESSAGE_SIZE).await {
        Err(failure) if failure.status == StatusCode::PAYLOAD_TOO_LARGE => {
            request.drain().await;
            gabion_mcp::too_large()
        }
        body => {
            let offering =
                ToolOptions { may_apply: false, has_browser, user_sandboxes: Vec::new(), settings };
            gabion_mcp::answer_http(backend, offering, request.head.clone(), body?).await
        }
    };
    Ok(response.map(|body| body.map_err(|never| match never {}).boxed_unsync()))
}

/// Carries out a tool's order, and returns the text of its result.
async fn perform(call: Call, order: SandboxAction) -> Outcome<String> {
    let timeout = call.server.ceiling.lifetime(None, IDLE_SECONDS)?.as_secs();
    match order {
        SandboxAction::Create { snapshot, deny } => {
            create_sandbox(&call, snapshot.as_deref(), &deny, timeout).await
        }
        SandboxAction::List => {
            let ids = running_ids(&call).await?;
            Ok(ids.into_iter().map(|id| id + " running\n").collect())
        }
        SandboxAction::Diff { sandbox, path } => {
            let path = std::path::Path::new(HOME).join(path.unwrap_or_default());
            let path: String = form_urlencoded::byte_serialize(path.as_os_str().as_encoded_bytes()).collect();
            let subcall = call.subcall(&json!({}), &format!("patch=true&path={path}"));
            Ok(format_diff(&diff::diff(&subcall, &sandbox).await?))
        }
        SandboxAction::Snapshot(sandbox) => Ok(snapshots::take(&call, &sandbox).await?.snapshot_id),
        SandboxAction::Rollback { sandbox, snapshot } => {
            lifecycle::roll_back(&call, &sandbox, &snapshot).await?;
            Ok(format!("{sandbox} is back at {snapshot}"))
        }
        SandboxAction::Fork(sandbox) => {
            let subcall = call.subcall(&json!({ "timeout": timeout }), "");
            match fork::fork(&subcall, &sandbox).await?.into_iter().next() {
                Some(ForkResult::Sandbox(credentials)) => Ok(credentials.sandbox_id),
                Some(ForkResult::Error(error)) => Err(Failure::invalid(error.message)),
                None => Err(Failure::invalid("no fork was made")),
            }
        }
        SandboxAction::Remove(sandbox) => {
            lifecycle::kill(&call, &sandbox).await?;
            Ok(format!("removed {sandbox}"))
        }
        SandboxAction::Apply(_) | SandboxAction::CatchUp(_) => {
            Err(Failure::invalid("a sandbox of the server has no project"))
        }
    }
}

/// Creates a sandbox, and returns its id. If the denials cannot be applied, the sandbox is killed again.
async fn create_sandbox(
    call: &Call,
    snapshot: Option<&str>,
    deny: &[String],
    timeout: u64,
) -> Outcome<String> {
    let body = json!({ "templateID": snapshot.unwrap_or("base"), "timeout": timeout });
    let id = create::create(&call.subcall(&body, ""), timeout).await?.sandbox_id;
    if !deny.is_empty()
        && let Err(failure) = policy::deny(&call.subcall(&json!({ "rules": deny }), ""), &id).await
    {
        lifecycle::kill(call, &id).await?;
        return Err(failure);
    }
    Ok(id)
}

/// The one field that is needed of each sandbox in a router's list.
#[derive(Deserialize)]
struct ListedSandbox {
    #[serde(rename = "sandboxID", default)]
    sandbox_id: String,
}

/// Returns the ids of the key's running sandboxes, which in a cluster may be on any node.
async fn running_ids(call: &Call) -> Outcome<Vec<String>> {
    match &call.server.node {
        Some(node) => {
            let listed: Vec<ListedSandbox> = node.ask(&RouterRequest::Running(call.key.name.clone())).await?;
            Ok(listed.into_iter().map(|sandbox| sandbox.sandbox_id).collect())
        }
        None => Ok(listing::running(call)?.into_iter().map(|sandbox| sandbox.sandbox_id).collect()),
    }
}

/// Writes a line for each change, and then all the patches.
fn format_diff(diff: &Diff) -> String {
    let mut text = String::new();
    for change in &diff.changes {
        text += &format!("{} {}\n", change.kind, gabion_base::text::escape(&change.path));
    }
    if diff.truncated {
        text += "[cut: there are more; ask for one path]\n";
    }
    text.extend(diff.changes.iter().filter_map(|change| change.patch.as_deref()));
    if text.is_empty() { "no changes".to_owned() } else { text }
}

impl Backend for KeyBackend {
    fn obey(&self, order: SandboxAction) -> Reply<'_, String> {
        // The order runs in a task of its own, so that a client that disconnects cannot leave it half done.
        let work = tokio::spawn(perform(self.call.subcall(&json!({}), ""), order));
        Box::pin(async { Ok(work.await.cannot("finish the call")??) })
    }

    fn reach(&self, sandbox: String, timeout: Duration) -> Reply<'_, ReachedSandbox> {
        Box::pin(async move {
            let lifetime = self.call.server.ceiling.lifetime(None, timeout.as_secs() + IDLE_SECONDS)?;
            lifecycle::refresh(&self.call.subcall(&json!({ "duration": lifetime.as_secs() }), ""), &sandbox)
                .await?;
            Ok(ReachedSandbox {
                stored: ServedSandbox::find_owned(&self.call, &sandbox).await?.stored,
                may_be_stale: false,
            })
        })
    }

    fn log(&self, sandbox: &str) -> Result<Reader> {
        Ok(logs::open(&self.call, sandbox)?)
    }
}
