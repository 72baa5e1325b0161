//! The few replies of MCP's that a router or a node makes without asking the MCP server. They follow JSON-RPC 2.0.

use serde::Serialize;
use serde_json::Value;

/// JSON-RPC's code for a message that is not a valid request.
const INVALID_REQUEST: i32 = -32_600;

/// A reply to one message.
#[derive(Serialize)]
pub struct RpcReply {
    jsonrpc: &'static str,
    id: Value,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Outcome {
    Result { content: [Content; 1], is_error: bool },
    Error { code: i32, message: &'static str },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Content {
    Text { text: String },
}

impl RpcReply {
    /// The reply to a message that could not be read, so that its id is unknown.
    pub fn invalid_request(message: &'static str) -> Self {
        Self { jsonrpc: "2.0", id: Value::Null, outcome: Outcome::Error { code: INVALID_REQUEST, message } }
    }

    /// The result of a tool that has failed.
    pub fn tool_failure(id: Value, text: String) -> Self {
        Self {
            jsonrpc: "2.0",
            id,
            outcome: Outcome::Result { content: [Content::Text { text }], is_error: true },
        }
    }
}
