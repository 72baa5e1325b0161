//! What a sandbox may do: its settings, and the rules for its network and files. Everything here is plain
//! data or a pure decision, and nothing touches the system.

pub mod address;
pub mod agent;
mod binding;
mod built_in_agents;
mod capabilities;
mod delegation;
pub mod file;
pub mod hide;
mod host;
pub mod image;
mod lists;
pub mod mcp;
mod narrowing;
mod network;
mod network_rule;
pub mod paths;
mod request;
mod rule;
pub mod secret_contents;
pub mod secrets;
mod settings;
pub mod trusted_later;
pub mod units;
mod values;
mod widening;

pub use binding::{Binding, SecretSource, Source, placeholder};
pub use built_in_agents::{BUILT_IN_AGENTS, BuiltInAgent};
pub use capabilities::{Capabilities, MemoryGuard, Shell};
pub use delegation::SerializedPolicy;
pub use host::{Host, HostName};
pub use narrowing::{HeaderRule, Narrowing};
pub use network::{Decision, NetworkPolicy, Refusal};
pub use network_rule::{NetworkRule, Preset};
pub use request::{Destination, RefUpdate, Request, RequestPath, RequestRefusal, RequestRule, WEBSOCKET};
pub use rule::{Rule, split_port};
pub use settings::{DEFAULT_LAYER_LIMIT, Key, McpServer, Settings};
pub use values::{Access, Isolation, Mount, Publish, Variable, VmAccel, WorkspaceMode};

/// Returns the candidate that a user who wrote `typed` most likely meant, if any is similar enough.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(typed, candidate), candidate))
        .filter(|(similarity, _)| *similarity > 0.75)
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .map(|(_, candidate)| candidate)
}
