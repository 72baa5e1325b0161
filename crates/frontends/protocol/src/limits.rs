//! The limits on a call that a router applies before a node sees it.

use gabion_http::{Reply, Response};
use hyper::StatusCode;

use crate::json_rpc::RpcReply;

/// The most forks that one call can ask for.
pub const MAX_FORKS: usize = 100;
/// The limit on a message to `/mcp`, in bytes.
pub const MAX_MCP_MESSAGE_SIZE: usize = 4 << 20;

/// Returns the response to a message over [`MAX_MCP_MESSAGE_SIZE`]. It is an error of JSON-RPC's, and not one of the API's.
pub fn mcp_message_too_large() -> Response {
    Reply::new(StatusCode::PAYLOAD_TOO_LARGE, RpcReply::invalid_request("the message is over 4 MiB")).into()
}
