//! The sandboxes that keys own. What is known about a sandbox is read from its record at each call, so the command
//! line can change it too.

pub mod create;
mod disk_limits;
pub mod fork;
mod index;
pub mod lifecycle;
pub mod listing;
pub mod logs;
mod maintenance;
pub mod metrics;
pub mod network;
mod start;

use std::collections::BTreeMap;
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
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::OwnedMutexGuard;

use crate::ceiling::Size;
use crate::control::Call;
use crate::server::Server;
use crate::{envd, keys};

pub use create::check_can_start;
pub use index::{Admission, Index, IndexEntry, StateCounts, marker};
pub use maintenance::maintain;
pub use start::{StartCommand, run_to_end};

/// What only the server needs to know about a sandbox. It is stored as JSON in the record's [`Service`].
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
    pub network: network::Network,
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
    pub volume_mounts: Vec<create::VolumeMount>,
    /// The [`Call::attempt`] that created it, by which a retry finds it.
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

/// The lock on a sandbox. While it is held, no other call changes the sandbox.
pub type SandboxGuard = OwnedMutexGuard<()>;

/// Reads a sandbox's record. A damaged one is logged, and counts as missing.
fn find(store: &Store, name: &str) -> Option<StoredSandbox> {
    match StoredSandbox::try_to_find(store, name) {
        Ok(found) => found,
        Err(error) => {
            observe::damaged(&error);
            None
        }
    }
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
    fn read_record(store: &Store, entry: &Arc<IndexEntry>) -> Option<Self> {
        let stored = find(store, &entry.id)?;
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

    /// Notes that the sandbox is in use, and resumes it if it is paused and traffic may resume it.
    pub async fn ensure_running(self, server: &Arc<Server>) -> Outcome<Self> {
        self.entry.note_use();
        if self.state == State::Running {
            return Ok(self);
        }
        if !self.notes.resumes_itself {
            return Err(Failure::gone());
        }
        let server = server.clone();
        tokio::spawn(async move { lifecycle::wake(&server, &self.entry).await })
            .await
            .cannot("resume the sandbox")?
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

    fn has_expired(&self) -> bool {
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

    pub fn credentials(&self, server: &Server, key: &Key) -> Credentials {
        let Resources { cpu_count, memory_mb, .. } = self.notes.resources();
        Credentials {
            template_id: self.notes.template.clone(),
            sandbox_id: self.id().to_owned(),
            client_id: "gabion",
            alias: self.notes.template_name().to_owned(),
            envd_version: envd::VERSION,
            envd_access_token: key.derive_token("envd", self.id()),
            traffic_access_token: key.derive_token("traffic", self.id()),
            domain: server.domain.clone(),
            cpu_count,
            memory_mb,
        }
    }
}

impl IndexEntry {
    /// Returns a line that tells the client how a blocked connection could be allowed, and logs the same. It does
    /// so only once for each sandbox.
    pub fn take_advice(&self, blocked: &[gabion_engine::Blocked]) -> Option<String> {
        let (destination, remedy) =
            blocked.iter().find_map(|blocked| Some((&blocked.destination, blocked.remedy.as_ref()?)))?;
        let had_advised = self.mark_advised();
        if had_advised {
            return None;
        }
        let message = format!(
            "{destination} was blocked; the operator can let new sandboxes through with: gabion serve {remedy}"
        );
        observe::warn("blocked", json!({ "sandbox": self.id, "key": self.owner, "message": message }));
        Some(format!("gabion: {}\n", gabion_base::text::escape(message)))
    }
}
