//! Offers sandboxes to a model as MCP tools (`tools`), over standard I/O (`local`) or HTTP.

mod backend;
mod catalogue;
mod client;
mod local;
mod tools;

pub use backend::{Backend, ReachedSandbox, SandboxAction};
pub use catalogue::ToolOptions;
pub use gabion_mcp_protocol::http::{Response, too_large};
pub use gabion_mcp_protocol::{MAX_MESSAGE_SIZE, Reply};
pub use local::{Options, serve_stdio};
pub use tools::answer_http;
