//! Forks a sandbox into new ones.

use gabion_base::Time;
use gabion_engine::operation::{self, Operation};
use gabion_http::{ErrorBody, Failure, Outcome};
use gabion_protocol::limits::MAX_FORKS;
use gabion_store::Service;
use serde::{Deserialize, Serialize};

use super::create;
use crate::call::Call;
use crate::records::notes::SandboxNotes;
use crate::served::{Credentials, ServedSandbox, launch};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ForkRequest {
    timeout: Option<u64>,
    count: Option<usize>,
}

/// What became of one of the forks that a call asked for.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    Sandbox(Credentials),
    Error(ErrorBody),
}

/// Makes the forks. Each succeeds or fails on its own, unless the quotas leave no room even for the first.
pub async fn fork(call: &Call, id: &str) -> Outcome<Vec<ForkResult>> {
    let server = &call.server;
    let ForkRequest { timeout, count } = call.json()?;
    let count = count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Failure::invalid(format!("count must be from 1 to {MAX_FORKS}")));
    }
    let lifetime = server.ceiling.lifetime(timeout, 300)?;
    let (source_guard, source) = ServedSandbox::lock_for_change(call, id).await?;
    source.check_room_to_save(server)?;
    source.check_volumes(server)?;
    let service = Service {
        deadline: Time::now().plus(lifetime),
        at_deadline: source.notes.on_timeout,
        ..source.service.clone()
    };
    let mut notes = SandboxNotes { attempt: None, timeout: lifetime.as_secs(), ..source.notes.clone() };

    let mut reservations = Vec::new();
    for _ in 0..count {
        reservations.push(server.index.reserve(&call.key, call.sandboxes_elsewhere, None));
    }
    if let Some(Err(failure)) = reservations.first() {
        return Err(failure.clone());
    }
    let mut orders = Vec::new();
    for (_, entry) in reservations.iter().flatten() {
        notes.created = Some(entry.created);
        orders.push(launch::order(server, &entry.id, &service, &mut notes, source.flags())?);
    }
    let mut errors = match server.workers.run(Operation::ForkServed { name: id.to_owned(), orders }).await {
        Ok(operation::Outcome::ForkedServed(errors)) => errors.into_iter(),
        other => vec![other.err(); count].into_iter(),
    };
    drop(source_guard);

    let mut results = Vec::new();
    for reservation in reservations {
        let created = match reservation {
            Ok((_guard, entry)) => {
                let started = errors.next().flatten().map_or(Ok(()), Err);
                create::finish_creation(call, &entry, started).await
            }
            Err(failure) => Err(failure),
        };
        results.push(match created {
            Ok(credentials) => ForkResult::Sandbox(credentials),
            Err(failure) => ForkResult::Error(failure.body()),
        });
    }
    Ok(results)
}
