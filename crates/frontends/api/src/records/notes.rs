//! The notes that the server keeps in a sandbox's record.

use std::collections::BTreeMap;
use std::time::Duration;

use gabion_base::Time;
use gabion_http::{Failure, Outcome};
use gabion_store::AtDeadline;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ceiling::Size;

/// The limit on the size of the metadata, and on that of the variables.
const MAX_MAP_SIZE: usize = 64 * 1024;

/// What only the server needs to know about a sandbox. It is stored as JSON in the record's [`gabion_store::Service`].
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxNotes {
    pub template: String,
    /// The template's name, if it has one.
    pub alias: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
    pub size: Size,
    /// The largest size that its template lets it ask for.
    pub largest: Size,
    /// The cores, the MiB of memory and the MiB of disk that it has. See [`Self::resources`].
    pub granted: (u64, u64, u64),
    pub network: Network,
    pub allows_internet: Option<bool>,
    /// What happens at its deadline, whenever it is running.
    pub on_timeout: AtDeadline,
    /// Whether traffic resumes it when it is paused.
    pub resumes_itself: bool,
    /// The timeout that it was created with, in seconds.
    pub timeout: u64,
    /// How many seconds it may stay paused.
    pub retention: Option<u64>,
    pub start: Option<StartCommand>,
    pub volume_mounts: Vec<VolumeMount>,
    /// The digest that all retries share of the call that created it, by which a retry finds it.
    pub attempt: Option<String>,
    /// When it was created. The record's own time will not do, since a move to another node makes a new record.
    pub created: Option<Time>,
}

/// The limits that a sandbox was started with.
#[derive(Clone, Copy)]
pub struct Resources {
    pub cpu_count: u64,
    pub memory_mb: u64,
    pub disk_mb: u64,
}

impl SandboxNotes {
    pub fn resources(&self) -> Resources {
        let (cpu_count, memory_mb, disk_mb) = self.granted;
        Resources { cpu_count, memory_mb, disk_mb }
    }

    /// Returns the template's name, or its id if it has none.
    pub fn template_name(&self) -> &str {
        self.alias.as_ref().unwrap_or(&self.template)
    }
}

/// The network settings as a client sends them, and as a sandbox's notes store them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Option<Vec<String>>,
    pub deny_out: Option<Vec<String>>,
    pub rules: Option<BTreeMap<String, Vec<HostRule>>>,
    pub allow_public_traffic: Option<bool>,
    pub expose_localhost_ports: Option<bool>,
    pub mask_request_host: Option<String>,
    pub https_ports: Option<Vec<u16>>,
    #[serde(skip_serializing)]
    pub egress_proxy: Option<Value>,
    #[serde(skip_serializing)]
    pub dns_servers: Option<Vec<String>>,
    /// Only an update has this here. A create has it outside `network`.
    #[serde(rename = "allow_internet_access", skip_serializing)]
    pub allows_internet: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostRule {
    #[serde(default)]
    pub transform: Transform,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transform {
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    pub name: String,
    pub path: String,
}

/// A template's start command, and the command that tells when it is ready.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartCommand {
    pub command: Option<String>,
    /// This command is run again and again until it succeeds.
    pub ready: Option<String>,
}

impl StartCommand {
    pub const TIMEOUT: Duration = Duration::from_secs(300);
}

/// Refuses a map that is too large. `what` is its name in the message.
pub fn check_size_of(what: &str, map: &BTreeMap<String, String>) -> Outcome<()> {
    let size: usize = map.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
    if size > MAX_MAP_SIZE {
        return Err(Failure::invalid(format!("{what} is over 64 KiB")));
    }
    Ok(())
}
