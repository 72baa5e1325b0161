//! The Model Context Protocol (MCP), built on the official SDK, which no other crate uses directly.
//!
//! The crate has two servers. One offers sandboxes to a model as tools (`tools`), over standard I/O (`local`) or HTTP. The
//! other is the gateway through which a sandbox reaches the user's own MCP servers (`gateway`).

mod backend;
mod catalogue;
mod client;
mod excerpt;
mod gateway;
mod local;
mod protocol;
mod tools;

pub use backend::{Backend, ReachedSandbox, Reply, SandboxAction};
pub use gateway::serve_gateway;
pub use local::{Options, serve_stdio};
pub use protocol::MAX_MESSAGE_SIZE;
pub use protocol::http::{Response, too_large};
pub use tools::{ToolOptions, answer_http};
