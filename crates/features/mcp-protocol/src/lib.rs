//! The Model Context Protocol (MCP), built on the official SDK, which no other crate uses directly.
//!
//! Gabion's own tools and the gateway's each implement [`Toolbox`], which a [`Handler`] serves over standard I/O or [`http`].
//! [`Upstream`] is the other direction, in which the gateway is the client of one of the user's servers.

pub mod excerpt;
mod handler;
pub mod http;
mod lines;
mod upstream;

pub use handler::{Handler, Reply, ToolOutput, Toolbox};
pub use lines::MAX_MESSAGE_SIZE;
pub use upstream::Upstream;
