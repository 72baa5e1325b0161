//! Creates sandboxes from templates.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use gabion_base::confined::normalize_from_root;
use gabion_base::{Error, Time};
use gabion_engine::operation::Operation;
use gabion_http::{Failure, Outcome, observe};
use gabion_store::{AtDeadline, Service, StoredPath};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::Call;
use crate::ceiling::Size;
use crate::records::notes::{Network, SandboxNotes, VolumeMount, check_size_of};
use crate::served::{Credentials, ServedSandbox, launch, start};
use crate::server::index::IndexEntry;
use crate::{templates, volumes};

const MAX_VOLUMES: usize = 16;
/// No volume may be mounted at or in these directories, because the sandbox needs its own.
const RESERVED_DIRECTORIES: [&str; 9] =
    ["/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct CreateRequest {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    network: Option<Network>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// This is ignored: every sandbox is secure, and the SDKs use the token that they get.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    mcp: Option<Value>,
    iam: Option<Value>,
}

impl CreateRequest {
    fn check_supported(&self) -> Outcome<()> {
        if self.mcp.is_some() {
            return Err(Failure::unsupported("`mcp`, E2B's gateway to its catalogue of MCP servers"));
        }
        let tokens = self.iam.as_ref().and_then(|iam| iam["tokens"].as_object());
        if tokens.is_some_and(|tokens| !tokens.is_empty()) {
            return Err(Failure::unsupported("`iam`, E2B's workload identity"));
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

fn check_variables(variables: &BTreeMap<String, String>) -> Outcome<()> {
    check_size_of("envVars", variables)?;
    for (name, value) in variables {
        if value.contains("${e2b.") {
            return Err(Failure::unsupported(
                "placeholders in envVars, since a secret is bound to a host; put them in network.rules",
            ));
        }
        let parsed = gabion_policy::Variable::parse(&format!("{name}={value}"));
        if !parsed.is_ok_and(|parsed| parsed.name == *name) {
            return Err(Failure::invalid(format!(
                "envVars cannot have a variable called `{name}`, or one with a NUL in it"
            )));
        }
    }
    Ok(())
}

/// Checks the mounts that a client asks for, and returns each volume's id with its mount point.
fn find_volumes(call: &Call, mounts: &[VolumeMount]) -> Outcome<Vec<(String, StoredPath)>> {
    if mounts.len() > MAX_VOLUMES {
        return Err(Failure::invalid(format!("a sandbox has at most {MAX_VOLUMES} volumes")));
    }
    let mut found: Vec<(String, StoredPath)> = Vec::new();
    for VolumeMount { name, path } in mounts {
        let mount_point = normalize_from_root(Path::new(path));
        let mut taken = RESERVED_DIRECTORIES
            .iter()
            .map(Path::new)
            .chain(found.iter().map(|(_, other)| other.0.as_path()));
        let is_plain = path.starts_with('/') && path.len() <= 1024 && !path.contains(char::is_control);
        if !is_plain || taken.any(|other| mount_point.starts_with(other) || other.starts_with(&mount_point)) {
            return Err(Failure::invalid(format!(
                "cannot mount a volume at '{path}'; give an absolute path outside the other volumes and {}",
                RESERVED_DIRECTORIES.join(", ")
            )));
        }
        found.push((volumes::for_mounting(call, name)?, StoredPath(mount_point)));
    }
    Ok(found)
}

/// Completes the creation of a sandbox that the engine has started, or has failed to start. If anything has failed,
/// the sandbox is removed.
pub(super) async fn finish_creation(
    call: &Call,
    entry: &Arc<IndexEntry>,
    started: Result<(), Error>,
) -> Outcome<Credentials> {
    let server = &call.server;
    let ready = async {
        started?;
        entry.write_marker(&server.store)?;
        let served = ServedSandbox::read_record(&server.store, entry)
            .ok_or_else(|| Failure::invalid("the sandbox's timeout ran out as it started"))?;
        entry.set_deadline(served.service.deadline);
        start::start(&served).await?;
        entry.note_start(&served.service);
        Outcome::Ok(served.credentials(server, &call.key))
    };
    let ready = ready.await;
    if ready.is_ok() {
        server.gauges.created.fetch_add(1, Ordering::Relaxed);
        observe::info("created", json!({ "sandbox": entry.id, "key": entry.owner }));
    } else {
        let _ = server.workers.run(Operation::Remove { name: entry.id.clone(), force: true }).await;
        server.index.forget(&entry.id);
    }
    ready
}

/// Returns the sandbox that an earlier attempt at this call has created. The server may have been restarted since,
/// so its cache of replies is not enough.
fn find_earlier_attempt(call: &Call) -> Option<ServedSandbox> {
    let attempt = call.attempt.as_ref()?;
    let entries = call.server.index.of_key(&call.key);
    let entry = entries.iter().find(|entry| entry.attempt.as_ref() == Some(attempt))?;
    ServedSandbox::read_unexpired(&call.server.store, entry)
}

/// Creates a sandbox. `default_timeout` is in seconds.
pub async fn create(call: &Call, default_timeout: u64) -> Outcome<Credentials> {
    let server = &call.server;
    let request: CreateRequest = call.json()?;
    if let Some(served) = find_earlier_attempt(call) {
        return Ok(served.credentials(server, &call.key));
    }
    request.check_supported()?;
    if let Some(node) = &server.node {
        node.check_open()?;
    }
    let (template, build) = templates::find_and_fetch(call, &request.template).await?;
    let source = build.source()?;
    let size = Size { cpu_count: request.cpu_count, memory_mb: request.memory_mb };
    server.ceiling.check_size(size)?;
    size.check_within(build.largest)?;
    let lifetime = server.ceiling.lifetime(request.timeout, default_timeout)?;
    let mut notes = SandboxNotes {
        template: template.id.clone(),
        alias: template.name,
        metadata: request.metadata.unwrap_or_default(),
        variables: build.variables.clone().into_iter().chain(request.env_vars.unwrap_or_default()).collect(),
        size: size.or(build.size).or(build.largest),
        largest: build.largest,
        network: request.network.unwrap_or_default(),
        allows_internet: request.allows_internet,
        on_timeout: match (request.auto_pause, request.auto_pause_memory) {
            (Some(true), Some(false)) => AtDeadline::Stop,
            (Some(true), _) => AtDeadline::Pause,
            _ => AtDeadline::Remove,
        },
        resumes_itself: request.auto_resume.is_some_and(|auto| auto.enabled),
        timeout: lifetime.as_secs(),
        retention: request.paused_retention_seconds,
        start: build.start.clone(),
        volume_mounts: request.volume_mounts.unwrap_or_default(),
        attempt: call.attempt.clone(),
        ..SandboxNotes::default()
    };
    check_size_of("metadata", &notes.metadata)?;
    check_variables(&notes.variables)?;
    let mut service = Service {
        owner: Some(call.key.name.clone()),
        deadline: Time::now().plus(lifetime),
        at_deadline: notes.on_timeout,
        has_host_tools: build.has_host_tools,
        has_soft_limits: size == Size::default(),
        volumes: find_volumes(call, &notes.volume_mounts)?,
        ..Service::default()
    };
    notes.network.check_ports(server)?;
    super::network::apply(call, &notes, &mut service)?;
    let (_guard, entry) = server.index.reserve(&call.key, call.sandboxes_elsewhere, call.attempt.clone())?;
    notes.created = Some(entry.created);
    let order = launch::order(server, &entry.id, &service, &mut notes, &[])?;
    let started = server.workers.run(launch::create_operation(server, order, source)).await.map(drop);
    let credentials = finish_creation(call, &entry, started).await?;
    server.builds.note_spawn(&call.key, &template.id);
    Ok(credentials)
}
