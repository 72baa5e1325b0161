//! The gateway's end of the connection to one of the user's servers.

use gabion_base::{Error, Result};
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CallToolResult, CancelledNotificationParam, ClientRequest,
    RequestId, ServerResult,
};
use rmcp::service::{PeerRequestOptions, RunningService};
use rmcp::{Peer, RoleClient, ServiceExt};
use serde_json::Value;
use tokio::net::unix::pipe;

use crate::handler::ToolOutput;
use crate::lines::LineTransport;

/// The most pages of a server's list of tools that are read.
const MAX_PAGES: usize = 20;

/// A connection to one server. The gateway declares no capability, so the server can ask nothing of the agent or the user.
pub struct Upstream(RunningService<RoleClient, ()>);

/// Tells the server when nobody waits for a call any more. It holds `None` once the call has been answered.
struct CancelOnDrop(Option<(Peer<RoleClient>, RequestId)>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some((peer, id)) = self.0.take() {
            tokio::spawn(async move {
                peer.notify_cancelled(CancelledNotificationParam::new(Some(id), None)).await
            });
        }
    }
}

fn to_error(error: impl std::fmt::Display) -> Error {
    Error::new(error.to_string())
}

impl Upstream {
    pub async fn connect(input: pipe::Receiver, output: pipe::Sender) -> Result<Self> {
        ServiceExt::<RoleClient>::serve((), LineTransport::new(input, output))
            .await
            .map(Self)
            .map_err(to_error)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_transport_closed()
    }

    pub async fn tools(&self) -> Result<Vec<Value>> {
        let listed = self.0.peer().list_all_tools_with_max_pages(MAX_PAGES).await.map_err(to_error)?;
        Ok(listed.items.iter().flat_map(serde_json::to_value).collect())
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Result<ToolOutput> {
        let Value::Object(arguments) = arguments else {
            return Err(Error::new("the arguments are not an object"));
        };
        let request =
            CallToolRequest::new(CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments));
        let sent = self.0.send_cancellable_request(
            ClientRequest::CallToolRequest(request),
            PeerRequestOptions::no_options(),
        );
        let handle = sent.await.map_err(to_error)?;
        let mut cancel = CancelOnDrop(Some((handle.peer.clone(), handle.id.clone())));
        let result = handle.await_response().await;
        cancel.0 = None;
        match result.map_err(to_error)? {
            ServerResult::CallToolResult(result) => Ok(ToolOutput::Forwarded(result)),
            ServerResult::EmptyResult(_) => Ok(ToolOutput::Forwarded(CallToolResult::success(Vec::new()))),
            _ => Err(Error::new("it asked for something that the gateway does not pass on")),
        }
    }
}
