//! The records of the audit log. Their fields are a public format, which `docs/reference/audit.md` lists.

use gabion_base::Time;
use serde::{Deserialize, Serialize};

/// Every value that a record's `type` can have.
pub const EVENT_TYPES: [&str; 12] = [
    "exec",
    "exit",
    "output",
    "file",
    "dns",
    "connect",
    "http",
    "mcp",
    "child",
    "limit",
    "policy",
    "lifecycle",
];

/// One line of the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub time: Time,
    #[serde(flatten)]
    pub event: Event,
}

/// Something that happened in a sandbox, or to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    /// A process has started a program.
    Exec {
        pid: u32,
        ppid: u32,
        path: String,
        argv: Vec<String>,
        cwd: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
        /// Set for a 32-bit program, which is killed at its first system call.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_32_bit: bool,
    },
    /// A command has ended.
    Exit {
        pid: u32,
        /// The exit status of `gabion run`.
        code: u8,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signal: Option<u8>,
    },
    /// A command has written to its standard output, its standard error or its terminal.
    Output {
        pid: u32,
        stream: String,
        text: String,
        /// The exact bytes, when they are not UTF-8.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        base64: Option<String>,
        /// Set on a command's last such record, when the rest of its output was not kept.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
    },
    /// The sandbox has changed a file of the project or of a writable mount.
    File {
        path: String,
        kind: String,
        held_back: bool,
    },
    /// The sandbox has looked up a name.
    Dns {
        host: String,
        query: String,
        allowed: bool,
    },
    /// A connection was made or refused.
    Connect {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pid: Option<u32>,
        host: String,
        port: u16,
        allowed: bool,
        /// Set if the connection came from the host, through a published port.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        inbound: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<String>,
        /// Why the connection was refused, or why it failed although it was allowed.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    Http(Http),
    /// The sandbox has called an MCP tool. The record is written before the call goes to its server.
    Mcp {
        server: String,
        tool: String,
        allowed: bool,
        /// The call's arguments, as JSON text.
        arguments: String,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },
    /// The sandbox has started a child sandbox.
    Child {
        name: String,
        id: String,
    },
    /// The sandbox has reached one of its limits.
    Limit {
        limit: String,
        value: String,
        message: String,
    },
    /// The policy that holds from now on.
    Policy {
        allow: Vec<String>,
        deny: Vec<String>,
        host_ports: Vec<u16>,
        publish: Vec<String>,
        mounts: Vec<String>,
        /// The secrets' destinations, each as `NAME@HOST`.
        #[serde(default)]
        secrets: Vec<String>,
        #[serde(default)]
        agents: Vec<String>,
        /// The allow rules and secrets that each preset and agent expanded to.
        #[serde(default)]
        presets: std::collections::BTreeMap<String, Vec<String>>,
        /// The rules with which a client of the API has narrowed `allow`, together with `deny_out`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        allow_out: Vec<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        deny_out: Vec<String>,
        /// The headers that a client of the API adds to requests, each as `NAME@HOST`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        headers: Vec<String>,
        /// The MCP tools that the sandbox was granted.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        mcp: Vec<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        delegate: bool,
        limits: serde_json::Map<String, serde_json::Value>,
        /// The limits in words, each with what enforces it.
        #[serde(default)]
        message: String,
    },
    /// The sandbox has changed its state. `event` says how.
    Lifecycle {
        event: String,
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        workspace: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
    },
}

/// A request to a host that has a secret or a rule on requests. Its query and headers are never kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Http {
    pub pid: u32,
    pub host: String,
    pub port: u16,
    pub method: String,
    pub path: String,
    pub allowed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Why the request was refused, or why it failed although it was allowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The rule that would have allowed a refused request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The names of the secrets that the gateway put into the request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// The headers that the gateway removed, because they held credentials of the sandbox's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<String>,
    /// The refs that a git push would change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<String>,
}

impl Event {
    /// Returns a lifecycle event, with no workspace, for the sandbox called `name`.
    pub fn lifecycle(event: &str, name: &str, message: Option<String>) -> Self {
        Self::Lifecycle { event: event.to_owned(), name: name.to_owned(), workspace: None, message }
    }

    /// Returns the record's `type`, which is one of [`EVENT_TYPES`].
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Exec { .. } => "exec",
            Self::Exit { .. } => "exit",
            Self::Output { .. } => "output",
            Self::File { .. } => "file",
            Self::Dns { .. } => "dns",
            Self::Connect { .. } => "connect",
            Self::Http(_) => "http",
            Self::Mcp { .. } => "mcp",
            Self::Child { .. } => "child",
            Self::Limit { .. } => "limit",
            Self::Policy { .. } => "policy",
            Self::Lifecycle { .. } => "lifecycle",
        }
    }
}
