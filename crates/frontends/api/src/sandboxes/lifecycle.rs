//! The calls that change a sandbox's state: deadlines, pausing, resuming, rolling back and killing.

use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Time};
use gabion_engine::SupervisorRequest;
use gabion_engine::images::template::TemplateSource;
use gabion_engine::operation::Operation;
use gabion_engine::sandboxes::State;
use gabion_http::{Failure, Outcome, Reply};
use gabion_store::{AtDeadline, Service};
use serde::Deserialize;

use crate::call::Call;
use crate::ceiling::Size;
use crate::served::{ServedSandbox, launch, start};
use crate::server::Server;
use crate::server::index::IndexEntry;
use crate::templates;

/// The timeout of a sandbox that is resumed or connected to, in seconds, if the client gives none.
const DEFAULT_TIMEOUT: u64 = 300;
const PAUSE_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn kill(call: &Call, id: &str) -> Outcome<Reply> {
    let (_guard, served) = ServedSandbox::lock_for_change(call, id).await?;
    served.remove(&call.server, "killed").await?;
    Ok(Reply::no_content())
}

/// Puts a running sandbox back to one of the key's snapshots.
pub async fn roll_back(call: &Call, id: &str, snapshot: &str) -> Outcome<()> {
    let (_guard, served) = ServedSandbox::lock_for_change(call, id).await?;
    served.check_running()?;
    let (_, build) = templates::find_and_fetch(call, snapshot).await?;
    let TemplateSource::Snapshot(name) = build.source()?.clone() else {
        return Err(Failure::invalid(format!("{snapshot} is a template that was built, and no snapshot")));
    };
    call.server
        .workers
        .run(Operation::Rollback { name: id.to_owned(), snapshot: Some(name), force: true })
        .await?;
    start::start(&ServedSandbox::find_owned(call, id).await?).await
}

async fn save_deadline(server: &Server, served: &mut ServedSandbox, deadline: Time) -> Outcome<()> {
    served.service.deadline = deadline;
    served.service.at_deadline = served.notes.on_timeout;
    served.save(server).await
}

pub async fn set_timeout(call: &Call, id: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct RequestBody {
        timeout: u64,
    }
    let lifetime = call.server.ceiling.lifetime(Some(call.json::<RequestBody>()?.timeout), 0)?;
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    served.check_running()?;
    save_deadline(&call.server, &mut served, Time::now().plus(lifetime)).await?;
    Ok(Reply::no_content())
}

/// Moves the deadline later, but never earlier.
pub async fn refresh(call: &Call, id: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct RequestBody {
        duration: Option<u64>,
    }
    let lifetime = call.server.ceiling.lifetime(call.json::<RequestBody>()?.duration, 15)?;
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    served.check_running()?;
    let deadline = served.service.deadline.max(Time::now().plus(lifetime));
    save_deadline(&call.server, &mut served, deadline).await?;
    Ok(Reply::no_content())
}

/// Sets how long the sandbox may stay paused before it is removed.
pub async fn set_retention(call: &Call, id: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct RequestBody {
        paused_retention_seconds: Option<u64>,
    }
    let retention = call.json::<RequestBody>()?.paused_retention_seconds;
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    served.notes.retention = retention;
    served.save(&call.server).await?;
    Ok(Reply::no_content())
}

pub async fn pause(call: &Call, id: &str) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct RequestBody {
        memory: Option<bool>,
        /// This is ignored, since a pause that the guest does not confirm always fails.
        #[serde(rename = "requireHealthyGuest")]
        _is_strict: Option<bool>,
    }
    let keeps_memory = call.json::<RequestBody>()?.memory != Some(false);
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    if served.state != State::Running {
        return Err(Failure::conflict("the sandbox is paused already"));
    }
    // The deadline is changed first, so that it cannot remove what the client is saving, and so that it finishes the
    // pause if the server dies.
    let earlier = served.service.clone();
    served.service.deadline = Time::now().plus(PAUSE_TIMEOUT);
    served.service.at_deadline = if keeps_memory { AtDeadline::Pause } else { AtDeadline::Stop };
    served.save(&call.server).await?;
    let paused = if keeps_memory {
        served.ask(&SupervisorRequest::Pause, Failure::from).await.map(drop)
    } else {
        let stop = Operation::Stop { name: id.to_owned(), grace: Duration::ZERO };
        call.server.workers.run(stop).await.map(drop).map_err(Failure::from)
    };
    let at_rest = Service { deadline: Time::now(), at_deadline: AtDeadline::Nothing, ..served.service };
    served.service = if paused.is_ok() { at_rest } else { earlier };
    let saved = served.save(&call.server).await;
    paused?;
    saved?;
    Ok(Reply::no_content())
}

/// Resumes a paused sandbox, or boots it again if it is stopped or `reboots` is set. The caller holds its lock.
pub async fn resume(
    server: &Server,
    mut served: ServedSandbox,
    deadline: Time,
    reboots: bool,
) -> Outcome<ServedSandbox> {
    served.service.deadline = deadline;
    served.service.at_deadline = served.notes.on_timeout;
    if served.state == State::Paused && !reboots {
        served.ask(&SupervisorRequest::Revive(Box::new(served.service_with_notes()?)), Failure::from).await?;
        served.entry.set_deadline(deadline);
        return Ok(ServedSandbox { state: State::Running, ..served });
    }
    served.check_room_to_start(server)?;
    let id = served.id().to_owned();
    let flags = served.flags().to_vec();
    let order = launch::order(server, &id, &served.service, &mut served.notes, &flags)?;
    server.workers.run(Operation::RebootServed(order)).await?;
    served.entry.set_deadline(deadline);
    let served = ServedSandbox::read_unexpired(&server.store, &served.entry)
        .ok_or_else(|| Failure::missing("sandbox", &id))?;
    start::start(&served).await?;
    Ok(served)
}

impl ServedSandbox {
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
        tokio::spawn(async move { wake(&server, &self.entry).await }).await.cannot("resume the sandbox")?
    }
}

/// Resumes a sandbox for which traffic has come.
async fn wake(server: &Server, entry: &Arc<IndexEntry>) -> Outcome<ServedSandbox> {
    let (_guard, served) = ServedSandbox::lock_and_read(server, entry).await.ok_or_else(Failure::gone)?;
    let lifetime = server.ceiling.lifetime(None, served.notes.timeout.max(DEFAULT_TIMEOUT))?;
    if served.state == State::Running {
        Ok(served)
    } else {
        resume(server, served, Time::now().plus(lifetime), false).await
    }
}

/// Resumes a sandbox, or extends the deadline of one that runs, and returns its credentials. The oldest route,
/// `/resume`, sets `must_be_paused`.
pub async fn connect(call: &Call, id: &str, must_be_paused: bool) -> Outcome<Reply> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct RequestBody {
        timeout: Option<u64>,
        memory: Option<bool>,
        cpu_count: Option<u64>,
        #[serde(rename = "memoryMB")]
        memory_mb: Option<u64>,
        auto_pause: Option<bool>,
    }
    let server = &call.server;
    let RequestBody { timeout, memory, cpu_count, memory_mb, auto_pause } = call.json()?;
    let lifetime = server.ceiling.lifetime(timeout, DEFAULT_TIMEOUT)?;
    let size = Size { cpu_count, memory_mb };
    server.ceiling.check_size(size)?;
    let (_guard, mut served) = ServedSandbox::lock_for_change(call, id).await?;
    size.check_within(served.notes.largest)?;
    let reboots = served.state == State::Stopped || (served.state == State::Paused && memory == Some(false));
    if server.ceiling.granted(size.or(served.notes.size)) != server.ceiling.granted(served.notes.size) {
        if !reboots {
            return Err(Failure::invalid(
                "cpuCount and memoryMB can change only when a paused sandbox is resumed with a reboot",
            ));
        }
        served.notes.size = size.or(served.notes.size);
        served.service.has_soft_limits = false;
    }
    if let Some(pauses) = auto_pause {
        served.notes.on_timeout = if pauses { AtDeadline::Pause } else { AtDeadline::Remove };
    }
    if served.state != State::Running {
        let served = resume(server, served, Time::now().plus(lifetime), reboots).await?;
        return Ok(Reply::created(served.credentials(server, &call.key)));
    }
    if must_be_paused {
        return Err(Failure::conflict("the sandbox is running already"));
    }
    let deadline = served.service.deadline.max(Time::now().plus(lifetime));
    save_deadline(server, &mut served, deadline).await?;
    Ok(Reply::ok(served.credentials(server, &call.key)))
}
