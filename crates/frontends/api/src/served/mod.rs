//! One of the server's sandboxes: how it is found and read, how its supervisor is asked, and how it is saved and removed.
//! What is known about it is read from its record at each call, so the command line can change it too.

pub mod disk_limits;
pub mod launch;
pub mod start;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gabion_base::{Context, Time};
use gabion_engine::link::{self, Link, LinkError};
use gabion_engine::operation::{self, Operation};
use gabion_engine::sandboxes::{State, StoredSandbox};
use gabion_engine::{SupervisorReply, SupervisorRequest};
use gabion_http::{Failure, Outcome, observe};
use gabion_protocol::key::Key;
use gabion_store::{AtDeadline, Service, Store};
use serde::Serialize;
use serde_json::json;

use crate::call::Call;
use crate::keys;
use crate::records::notes::{Resources, SandboxNotes};
use crate::server::Server;
use crate::server::index::{IndexEntry, SandboxGuard, find_stored};

/// The version of `envd` that is reported, by which the SDKs decide what they may ask for.
pub const ENVD_VERSION: &str = "0.6.13";

/// What a client needs in order to use a sandbox. It is the reply to creating one, and to connecting.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "clientID")]
    client_id: &'static str,
    alias: String,
    envd_version: &'static str,
    envd_access_token: String,
    traffic_access_token: String,
    domain: String,
    cpu_count: u64,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
}

/// One of the server's sandboxes, as it was when its record was read.
pub struct ServedSandbox {
    pub entry: Arc<IndexEntry>,
    pub stored: StoredSandbox,
    pub service: Service,
    pub notes: SandboxNotes,
    pub state: State,
}

/// Converts the reason why a supervisor has not replied.
fn link_failure(error: LinkError) -> Failure {
    match error {
        LinkError::OtherVersion => Failure::conflict(
            "another version of Gabion started the sandbox; resume it with a reboot, or kill it",
        ),
        LinkError::Silent => Failure::unavailable("the sandbox does not answer"),
        LinkError::Broken(error) => error.into(),
    }
}

impl ServedSandbox {
    /// Reads the sandbox as it is at this instant, even if it has expired.
    pub fn read_record(store: &Store, entry: &Arc<IndexEntry>) -> Option<Self> {
        let stored = find_stored(store, &entry.id)?;
        let service =
            stored.service().filter(|service| service.owner.as_ref() == Some(&entry.owner))?.clone();
        let notes = serde_json::from_str(&service.notes).ok()?;
        Some(Self { entry: entry.clone(), state: stored.state(), stored, service, notes })
    }

    /// Reads the sandbox as it is at this instant, unless it has expired.
    pub fn read_unexpired(store: &Store, entry: &Arc<IndexEntry>) -> Option<Self> {
        Self::read_record(store, entry).filter(|served| !served.has_expired())
    }

    /// Like [`Self::read_unexpired`], but waits while a snapshot or another command has the sandbox stopped for a moment.
    async fn read_settled(store: &Store, entry: &Arc<IndexEntry>) -> Option<Self> {
        let started_at = Instant::now();
        loop {
            let served = Self::read_unexpired(store, entry)?;
            if served.state != State::Stopped || started_at.elapsed() > link::TIMEOUT {
                return Some(served);
            }
            if !served.stored.sandbox.is_busy() {
                return Self::read_unexpired(store, entry);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Looks up one of the caller's sandboxes. Another key's sandbox is reported as missing, like one that never
    /// existed.
    fn entry_of(call: &Call, id: &str) -> Outcome<Arc<IndexEntry>> {
        call.server
            .index
            .get(id)
            .filter(|entry| entry.owner == call.key.name)
            .ok_or_else(|| Failure::missing("sandbox", id))
    }

    /// Reads one of the caller's sandboxes.
    pub async fn find_owned(call: &Call, id: &str) -> Outcome<Self> {
        Self::read_settled(&call.server.store, &Self::entry_of(call, id)?)
            .await
            .ok_or_else(|| Failure::missing("sandbox", id))
    }

    /// Locks and reads one of the caller's sandboxes.
    pub async fn lock_for_change(call: &Call, id: &str) -> Outcome<(SandboxGuard, Self)> {
        Self::lock_and_read(&call.server, &Self::entry_of(call, id)?)
            .await
            .ok_or_else(|| Failure::missing("sandbox", id))
    }

    /// Locks and reads a sandbox. Returns `None` if it is gone.
    pub async fn lock_and_read(server: &Server, entry: &Arc<IndexEntry>) -> Option<(SandboxGuard, Self)> {
        let guard = entry.change_lock.clone().lock_owned().await;
        Some((guard, Self::read_settled(&server.store, entry).await?))
    }

    /// Reads any key's sandbox, and returns that key too. The caller still has to check the request's token.
    pub async fn find_with_key(server: &Server, id: &str) -> Outcome<(Self, Key)> {
        let entry = server.index.get(id).ok_or_else(Failure::gone)?;
        let key = keys::find(&server.store, &entry.owner).map_err(|_| Failure::gone())?;
        Ok((Self::read_settled(&server.store, &entry).await.ok_or_else(Failure::gone)?, key))
    }

    pub fn id(&self) -> &str {
        &self.entry.id
    }

    /// Returns the flags that the sandbox was started with.
    pub fn flags(&self) -> &[(String, String)] {
        &self.stored.record.launch.flags
    }

    /// Returns when a paused sandbox will be removed, if ever.
    pub fn expiry(&self) -> Option<Time> {
        if self.state == State::Running {
            return None;
        }
        if self.service.at_deadline == AtDeadline::Remove {
            return Some(self.service.deadline);
        }
        self.notes.retention.map(|seconds| self.service.deadline.plus(Duration::from_secs(seconds)))
    }

    pub fn has_expired(&self) -> bool {
        if let Some(expiry) = self.expiry() {
            return expiry <= Time::now();
        }
        self.service.at_deadline == AtDeadline::Remove
            && self.stored.record.deadline.is_some()
            && self.service.deadline <= Time::now()
    }

    pub fn check_running(&self) -> Outcome<()> {
        if self.state != State::Running {
            return Err(Failure::conflict("the sandbox is paused; connect to it first"));
        }
        Ok(())
    }

    /// Sends a request to the sandbox's supervisor. `on_refusal` turns the error of a refusal into a failure.
    pub async fn ask(
        &self,
        request: &SupervisorRequest,
        on_refusal: fn(gabion_base::Error) -> Failure,
    ) -> Outcome<(Link, SupervisorReply)> {
        match Link::ask(&self.stored.sandbox, request)
            .await
            .map_err(link_failure)?
            .ok_or_else(Failure::gone)?
        {
            (_, SupervisorReply::Failed(error)) => Err(on_refusal(error)),
            answer => Ok(answer),
        }
    }

    pub fn service_with_notes(&self) -> Outcome<Service> {
        Ok(Service {
            notes: serde_json::to_string(&self.notes).cannot("describe the sandbox")?,
            ..self.service.clone()
        })
    }

    /// Stores the service and the notes, and puts them into effect: through the supervisor if there is one, and
    /// otherwise through a worker. The caller holds the sandbox's lock.
    pub async fn save(&self, server: &Server) -> Outcome<()> {
        let service = self.service_with_notes()?;
        match Link::ask(&self.stored.sandbox, &SupervisorRequest::Amend(Box::new(service.clone())))
            .await
            .map_err(link_failure)?
        {
            Some((_, SupervisorReply::Done)) => {}
            Some((_, SupervisorReply::Failed(error))) => return Err(error.into()),
            _ if !self.stored.sandbox.is_in_place() => return Err(Failure::missing("sandbox", self.id())),
            _ => {
                let amendment = Operation::AmendServed { name: self.id().to_owned(), service };
                if let operation::Outcome::Busy = server.workers.run(amendment).await? {
                    return Err(Failure::conflict(
                        "the sandbox was started with no rules, so its programs trust no CA of the gateway's; \
                         give it network.rules when you create it, or while none of its processes runs",
                    ));
                }
            }
        }
        self.entry.set_deadline(self.service.deadline);
        Ok(())
    }

    /// Removes the sandbox, and logs that as `event`.
    pub async fn remove(&self, server: &Server, event: &str) -> Outcome<()> {
        let removed = server.workers.run(Operation::Remove { name: self.id().to_owned(), force: true }).await;
        // A failure does not matter if the sandbox is gone, as when its deadline has removed it first.
        if let Err(error) = removed
            && self.stored.sandbox.is_in_place()
        {
            return Err(error.into());
        }
        server.index.forget(self.id());
        observe::info(event, json!({ "sandbox": self.id(), "key": self.entry.owner }));
        Ok(())
    }

    pub fn credentials(&self, server: &Server, key: &Key) -> Credentials {
        let Resources { cpu_count, memory_mb, .. } = self.notes.resources();
        Credentials {
            template_id: self.notes.template.clone(),
            sandbox_id: self.id().to_owned(),
            client_id: "gabion",
            alias: self.notes.template_name().to_owned(),
            envd_version: ENVD_VERSION,
            envd_access_token: key.derive_token("envd", self.id()),
            traffic_access_token: key.derive_token("traffic", self.id()),
            domain: server.domain.clone(),
            cpu_count,
            memory_mb,
        }
    }
}
