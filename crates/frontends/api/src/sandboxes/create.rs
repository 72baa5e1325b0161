//! Creates sandboxes from templates, and makes the orders by which the engine starts them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gabion_base::confined::normalize_from_root;
use gabion_base::{Context, Error, Time};
use gabion_engine::operation::Operation;
use gabion_engine::served::ServedSandboxSpec;
use gabion_http::{Failure, Outcome, observe};
use gabion_policy::Key as Flag;
use gabion_policy::units::MIB;
use gabion_protocol::ids;
use gabion_store::{AtDeadline, Service, StoredPath};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::network::Network;
use super::{Credentials, IndexEntry, SandboxNotes, ServedSandbox, StartCommand};
use crate::ceiling::{GrantedSize, Size, flag};
use crate::control::Call;
use crate::server::Server;
use crate::templates::{self, TemplateSource};
use crate::volumes;

/// The limit on the size of the metadata, and on that of the variables.
const MAX_MAP_SIZE: usize = 64 * 1024;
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

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    name: String,
    path: String,
}

/// Refuses a map that is too large. `what` is its name in the message.
pub fn check_size_of(what: &str, map: &BTreeMap<String, String>) -> Outcome<()> {
    let size: usize = map.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
    if size > MAX_MAP_SIZE {
        return Err(Failure::invalid(format!("{what} is over 64 KiB")));
    }
    Ok(())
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

/// Makes the order that starts a sandbox under the server's current ceiling, and records in `notes` what it is
/// granted. `earlier` has the flags of the sandbox that it comes from, whose denials it keeps.
pub fn order(
    server: &Server,
    id: &str,
    service: &Service,
    notes: &mut SandboxNotes,
    earlier: &[(String, String)],
) -> Outcome<ServedSandboxSpec> {
    let mut flags = server.ceiling.flags_for(notes.size);
    let GrantedSize { cpu_count, memory_mb } = server.ceiling.granted(notes.size);
    notes.granted = (cpu_count, memory_mb, server.ceiling.disk / MIB);
    let inherited_denials: Vec<_> =
        earlier.iter().filter(|flag| flag.0 == Flag::Deny.name() && !flags.contains(flag)).cloned().collect();
    flags.extend(inherited_denials);
    let built_in = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", id), ("E2B_TEMPLATE_ID", &notes.template)];
    let variables = built_in
        .into_iter()
        .chain(notes.variables.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    flags.extend(variables.map(|(name, value)| flag(Flag::Env, format!("{name}={value}"))));
    let notes = serde_json::to_string(notes).cannot("describe the sandbox")?;
    let has_soft_limits = service.has_soft_limits || server.options.has_soft_limits;
    Ok(ServedSandboxSpec {
        name: id.to_owned(),
        flags,
        service: Service { notes, has_soft_limits, ..service.clone() },
    })
}

fn create_operation(server: &Server, mut order: ServedSandboxSpec, source: &TemplateSource) -> Operation {
    match source {
        TemplateSource::Image(name)
            if !server.ceiling.runs_linux_programs() && name == templates::BASE_IMAGE =>
        {
            Operation::CreateServed { order, snapshot: None }
        }
        TemplateSource::Snapshot(name) => Operation::CreateServed { order, snapshot: Some(name.clone()) },
        TemplateSource::Image(name) => {
            order.flags.push(flag(Flag::Image, name));
            Operation::CreateServed { order, snapshot: None }
        }
    }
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
        super::start::start(&served).await?;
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
    let (_guard, entry) = server.index.reserve(call, call.attempt.clone())?;
    notes.created = Some(entry.created);
    let order = order(server, &entry.id, &service, &mut notes, &[])?;
    let started = server.workers.run(create_operation(server, order, source)).await.map(drop);
    let credentials = finish_creation(call, &entry, started).await?;
    server.builds.note_spawn(&call.key, &template.id);
    Ok(credentials)
}

/// Tries a build out: starts a sandbox that belongs to no key, runs its start command, and removes it again.
pub async fn try_build(server: &Server, build: &templates::Build, has_soft_limits: bool) -> Outcome<()> {
    let id = format!("trial{}", ids::random(6)?);
    let service = Service {
        deadline: Time::now().plus(StartCommand::TIMEOUT + Duration::from_secs(60)),
        at_deadline: AtDeadline::Remove,
        has_host_tools: build.has_host_tools,
        has_soft_limits,
        ..Service::default()
    };
    let mut notes = SandboxNotes { size: build.size, start: build.start.clone(), ..SandboxNotes::default() };
    let order = order(server, &id, &service, &mut notes, &[])?;
    server.workers.run(create_operation(server, order, build.source()?)).await?;
    let stored = gabion_engine::sandboxes::StoredSandbox::open(&server.store, &id)?;
    let log = server.store.log_path(&stored.record.id, &id);
    let entry = IndexEntry::new(id.clone(), String::new(), Time::now(), None);
    let started =
        super::start::start(&ServedSandbox { entry, state: stored.state(), stored, service, notes }).await;
    server.workers.run(Operation::Remove { name: id, force: true }).await?;
    if build.start.is_none() {
        let _ = std::fs::remove_file(log);
    }
    started
}

/// Tries the template `base` out, because a server that can start no sandbox, or cannot enforce its ceiling, should
/// say so before it listens.
pub async fn check_can_start(server: &Server) -> gabion_base::Result<()> {
    let tried = try_build(server, &templates::base_build(server), false).await;
    tried.map_err(|failure| Error::new(failure.message).at("no sandbox can be started"))
}
