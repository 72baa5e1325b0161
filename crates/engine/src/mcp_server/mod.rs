//! Runs the user's MCP servers, each in a sandbox of its own, for the MCP gateway and for `gabion mcp --server`.
//!
//!     gateway  ──socket──  fork server
//!        └───────pipes───────  └─ relay, one for each server  ──fork──  supervisor
//!
//! The gateway lives in an async runtime, which a fork must not inherit. So the broker first splits off a `fork_server`. For each
//! start, that forks a `relay`, which starts the server's sandbox and stands in for the server's streams.

mod fork_server;
mod relay;
mod run;

use gabion_base::channel::Channel;
use gabion_sandbox::config::Parent;

use fork_server::ForkServer;
pub use run::prepare;

/// Serves the MCP gateway until the supervisor has gone. This process must have only one thread.
pub(crate) fn serve_gateway(parent: &Parent<'_>, supervisor: Channel) {
    match ForkServer::split_off(parent) {
        Ok(fork_server) => gabion_mcp_gateway::serve(parent, supervisor, Box::new(fork_server)),
        Err(error) => log::debug!("{}: the MCP gateway did not start: {error}", parent.name),
    }
}
