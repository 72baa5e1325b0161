//! Makes the orders by which the engine starts sandboxes, and tries builds out.

use std::time::Duration;

use gabion_base::{Context, Time};
use gabion_engine::images::template::TemplateSource;
use gabion_engine::operation::Operation;
use gabion_engine::served::ServedSandboxSpec;
use gabion_http::Outcome;
use gabion_policy::Key as Flag;
use gabion_policy::units::MIB;
use gabion_protocol::ids;
use gabion_store::{AtDeadline, Service};

use super::{ServedSandbox, start};
use crate::ceiling::{GrantedSize, flag};
use crate::records::notes::{SandboxNotes, StartCommand};
use crate::records::template::{BASE_IMAGE, Build};
use crate::server::Server;
use crate::server::index::IndexEntry;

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

pub fn create_operation(server: &Server, mut order: ServedSandboxSpec, source: &TemplateSource) -> Operation {
    match source {
        TemplateSource::Image(name) if !server.ceiling.runs_linux_programs() && name == BASE_IMAGE => {
            Operation::CreateServed { order, snapshot: None }
        }
        TemplateSource::Snapshot(name) => Operation::CreateServed { order, snapshot: Some(name.clone()) },
        TemplateSource::Image(name) => {
            order.flags.push(flag(Flag::Image, name));
            Operation::CreateServed { order, snapshot: None }
        }
    }
}

/// Tries a build out: starts a sandbox that belongs to no key, runs its start command, and removes it again.
pub async fn try_build(server: &Server, build: &Build, has_soft_limits: bool) -> Outcome<()> {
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
    let started = start::start(&ServedSandbox { entry, state: stored.state(), stored, service, notes }).await;
    server.workers.run(Operation::Remove { name: id, force: true }).await?;
    if build.start.is_none() {
        let _ = std::fs::remove_file(log);
    }
    started
}
