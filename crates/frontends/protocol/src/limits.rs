//! The limits on a call that a router applies before a node sees it.

use gabion_http::{Response, whole};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::json;

/// The most forks that one call can ask for.
pub const MAX_FORKS: usize = 100;
/// The limit on a message to `/mcp`, in bytes.
pub const MAX_MCP_MESSAGE_SIZE: usize = 4 << 20;
/// JSON-RPC's code for a message that is not a valid request.
const INVALID_REQUEST: i32 = -32_600;

/// Returns the response to a message over [`MAX_MCP_MESSAGE_SIZE`]. It is an error of JSON-RPC's, and not one of the API's.
pub fn mcp_message_too_large() -> Response {
    let error = json!({ "code": INVALID_REQUEST, "message": "the message is over 4 MiB" });
    let mut response =
        Response::new(whole(json!({ "jsonrpc": "2.0", "id": null, "error": error }).to_string()));
    *response.status_mut() = StatusCode::PAYLOAD_TOO_LARGE;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
