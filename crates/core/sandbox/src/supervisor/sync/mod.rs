//! Keeps a sandbox up to date with the host's project.
//!
//! The syncs themselves run on the thread in `thread`. This file is the event loop's side: when that thread is asked for a
//! sync, and what becomes of the answer.

mod save_watcher;
mod thread;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Context, Error, Result, tree};
use gabion_baseline::Manifest;
use gabion_guest::protocol::ToGuest;
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_policy::paths::below;
use gabion_review::{SyncReport, SyncTarget, Syncer, Trigger};
use gabion_store::{Stack, StoredPath};
use gabion_view::{HideReason, Mask, View};

use super::clients::{ClientId, Role};
use super::state::{StartTime, Supervisor};
use crate::config::Config;
use crate::messages::{SupervisorReply, SupervisorRequest, Task};
use thread::{SyncRequest, SyncState, SyncThread};

/// How long a sandbox has had processes before its project is watched. A command that ends sooner pays for neither the
/// thread nor the watches.
const WATCH_DELAY: Duration = Duration::from_millis(150);
/// How many paths of each kind a client is told of.
const MAX_PATHS_TO_CLIENT: usize = 2000;
/// How many paths one message to the guest has.
const MAX_PATHS_TO_GUEST: usize = 200;

/// The top directory of an overlay that lies on the baseline, which a sync writes through.
pub(super) struct OverlayTop {
    /// The overlay's index in the plan.
    pub index: usize,
    pub directory: OwnedFd,
}

/// What a launch hands over for the syncs. They can begin once the guest has mounted the overlays.
pub(super) struct SyncSetup {
    manifest: Manifest,
    /// Only the settings that decide what of the project is visible.
    config: Config,
    identity: Identity,
    mounts: MountTable,
    /// For each of the baseline's roots, the index of its overlay in the plan.
    overlays: Vec<Option<usize>>,
    /// Where other mounts lie inside the project, relative to it.
    mount_points: Vec<PathBuf>,
    /// The project's path inside the sandbox.
    project_inside: PathBuf,
}

impl SyncSetup {
    /// Takes the manifest out of `view`.
    ///
    /// Returns `None` for a sandbox that has no baseline, and for a child, whose project is its parent's.
    pub fn new(
        view: &mut View,
        config: &Config,
        identity: Identity,
        mounts: &MountTable,
        overlays: Vec<Option<usize>>,
    ) -> Option<Self> {
        let manifest = std::mem::take(&mut view.baseline.as_mut()?.manifest);
        if !config.launch.ancestors.is_empty() {
            return None;
        }
        let mut visibility = Config {
            settings: config.settings.clone(),
            workspace: config.workspace.clone(),
            home: config.home.clone(),
            private: config.private.clone(),
            ..Config::empty(config.extensions)
        };
        // A file may be a secret only because a link from some tool's directory leads to it, and a sync does not look there.
        for (path, cover) in &view.masks {
            if matches!(cover, Mask::Hidden(HideReason::Secret)) && below(path, &config.workspace).is_some() {
                visibility.additions.secret_files.push(path.clone());
            }
        }
        let in_project = view.shares.iter().filter_map(|share| below(&share.target, &config.workspace));
        Some(Self {
            manifest,
            config: visibility,
            identity,
            mounts: mounts.clone(),
            overlays,
            mount_points: in_project.filter(|path| !path.as_os_str().is_empty()).map(PathBuf::from).collect(),
            project_inside: view.place(&config.workspace),
        })
    }
}

/// The syncs of a running sandbox.
#[derive(Default)]
pub(super) struct Syncs {
    /// It is there until the guest is ready.
    setup: Option<SyncSetup>,
    /// It is there from then on, if the sandbox has a project to sync.
    thread: Option<SyncThread>,
    /// The project's path inside the sandbox.
    project_inside: PathBuf,
    /// When the sandbox last came to have processes, counted from its start.
    busy_since: Option<Duration>,
    /// Why the latest sync did not bring all of the host's edits.
    pub waits_because: Option<String>,
}

impl Syncs {
    pub fn new(setup: Option<SyncSetup>) -> Self {
        Self { setup, ..Self::default() }
    }

    /// Returns once no sync is under way. None will follow.
    pub fn stop(&mut self) {
        self.thread = None;
    }

    /// Returns how long it is until the project has to be watched.
    pub fn watching_starts_in(&self, start_time: StartTime) -> Option<Duration> {
        if self.thread.as_ref()?.is_watching() {
            return None;
        }
        let due = self.busy_since? + WATCH_DELAY;
        Some(due.saturating_sub(start_time.elapsed()))
    }

    /// Has the project watched once the sandbox has been busy for [`WATCH_DELAY`], and until it is idle again.
    fn set_busy(&mut self, is_busy: bool, start_time: StartTime) {
        if is_busy {
            self.busy_since.get_or_insert(start_time.elapsed());
        } else {
            self.busy_since = None;
        }
        let is_due = self.busy_since.is_some_and(|since| start_time.elapsed() >= since + WATCH_DELAY);
        let Some(thread) = &mut self.thread else { return };
        if let Err(error) = thread.set_watching(is_due) {
            self.waits_because = Some(error.message);
        }
    }
}

impl Supervisor<'_> {
    /// Makes syncs possible, now that the guest has mounted the overlays and handed over their `tops`.
    pub fn begin_syncs(&mut self, mut tops: Vec<OverlayTop>) -> Result<()> {
        let Some(setup) = self.syncs.setup.take() else { return Ok(()) };
        let Some(targets) = self.sync_targets(&setup, &mut tops)? else { return Ok(()) };
        let store = self.storage.store;
        let state = SyncState {
            store: store.clone(),
            sandbox: store.sandbox(self.storage.name())?,
            record: self.storage.record.clone(),
            config: setup.config,
            identity: setup.identity,
            mounts: setup.mounts,
            syncer: Syncer::new(setup.manifest, targets, setup.mount_points, self.resources.limits.disk / 4),
        };
        self.syncs.thread = Some(SyncThread::new(state, self.inbox.sender())?);
        self.syncs.project_inside = setup.project_inside;
        Ok(())
    }

    /// Returns where a sync writes for each root of the baseline, or `None` if some root has no such place.
    fn sync_targets(&self, setup: &SyncSetup, tops: &mut Vec<OverlayTop>) -> Result<Option<Vec<SyncTarget>>> {
        let store = self.storage.store;
        let record = &self.storage.record;
        let Some(baseline) = &record.baseline else { return Ok(None) };
        let workload = setup.identity.remapped;
        let mut targets = Vec::new();
        for (root, overlay) in baseline.roots.iter().zip(&setup.overlays) {
            let Some(area) = record.areas.iter().find(|area| area.target == root.0) else { return Ok(None) };
            let Some(upper) = &area.upper else { return Ok(None) };
            if !self.guest.capabilities.namespaces {
                // No overlay is mounted, so the sync writes to the upper layer, and needs the lower ones to read.
                let mut lower =
                    area.layers.iter().map(|id| store.open_layer(id)).collect::<Result<Vec<_>>>()?;
                lower.extend(store.open_baseline(baseline, &root.0)?);
                let root = tree::open_dir(&self.storage.sandbox, &upper.0).cannot_on("open", &upper.0)?;
                targets.push(SyncTarget { root, lower: Some(Stack::new(lower)), workload });
            } else if let Some(position) = tops.iter().position(|top| Some(top.index) == *overlay) {
                targets.push(SyncTarget {
                    root: tops.swap_remove(position).directory,
                    lower: None,
                    workload,
                });
            } else {
                // A mount has taken the project's place.
                return Ok(None);
            }
        }
        Ok(Some(targets))
    }

    /// Whether the sandbox gets the host's edits without being asked to.
    fn follows_host(&self) -> bool {
        self.syncs.thread.is_some()
            && self.run.config.settings.no_follow != Some(true)
            && !self.run.is_only_for_copies()
    }

    pub fn watch_project_while_busy(&mut self) {
        let is_busy = self.follows_host() && self.sessions.any_alive();
        self.syncs.set_busy(is_busy, self.start_time);
    }

    /// Answers an [`SupervisorRequest::Run`] once the host's edits have been brought in.
    pub fn sync_and_run(&mut self, client: ClientId, task: Task, may_be_stale: bool) -> Result<()> {
        if !self.follows_host() || self.storage.record.paused {
            return self.run_task(client, task, may_be_stale);
        }
        let trigger = Trigger::Command { may_restart: may_be_stale && self.is_idle() };
        let request = SyncRequest { client, trigger, is_occupier: !may_be_stale };
        self.request_sync(request, SupervisorRequest::Run { task, may_be_stale })
    }

    pub fn sync_for_user(&mut self, client: ClientId) -> Result<()> {
        self.request_sync(
            SyncRequest { client, trigger: Trigger::User, is_occupier: false },
            SupervisorRequest::Sync,
        )
    }

    /// Asks the thread for a sync. `ask` is answered when that has ended.
    fn request_sync(&mut self, request: SyncRequest, ask: SupervisorRequest) -> Result<()> {
        let Some(thread) = &mut self.syncs.thread else {
            let name = self.storage.name();
            let reason = if self.parent.is_some() {
                "its project is its parent's"
            } else {
                "it has no copy of a project"
            };
            return Err(Error::new(format!("{name} has nothing to sync, because {reason}")));
        };
        thread.request(request)?;
        self.clients.set_role(request.client, Role::Syncing(Box::new(ask)));
        Ok(())
    }

    /// Handles the end of a sync that `clients` wait for. `Ok(None)` means that the sandbox should rather be restarted.
    pub fn handle_synced(&mut self, clients: Vec<ClientId>, outcome: Result<Option<SyncReport>>) {
        match &outcome {
            Ok(Some(synced)) => {
                self.syncs.waits_because.clone_from(&synced.waits_because);
                self.touch_inside(&synced.brought);
            }
            Ok(None) => {}
            Err(error) => self.syncs.waits_because = Some(error.message.clone()),
        }
        for client in clients {
            if let Some(Role::Syncing(ask)) = self.clients.take_role(client) {
                self.answer_after_sync(client, *ask, &outcome);
            }
        }
    }

    fn answer_after_sync(
        &mut self,
        client: ClientId,
        ask: SupervisorRequest,
        outcome: &Result<Option<SyncReport>>,
    ) {
        match ask {
            SupervisorRequest::Run { .. } if matches!(outcome, Ok(None)) => {
                self.clients.dismiss(client, &SupervisorReply::Stale)
            }
            // A hold or a stop has begun meanwhile, and the request has to wait for it like a new one.
            SupervisorRequest::Run { .. } if self.clients.any_holding() || self.shutdown.is_stopping() => {
                self.answer(client, ask);
            }
            // The sync may have failed. A command must be able to start on a full disk, if only to make room.
            SupervisorRequest::Run { task, may_be_stale } => {
                if let Err(error) = self.run_task(client, task, may_be_stale) {
                    self.clients.dismiss(client, &SupervisorReply::Failed(error));
                }
            }
            _ => self.clients.dismiss(client, &sync_report(outcome.clone())),
        }
    }

    /// A kernel of the sandbox's own does not hear of writes from outside, so its watchers need a write from inside.
    fn touch_inside(&mut self, brought: &[StoredPath]) {
        if !self.guest.capabilities.own_kernel {
            return;
        }
        for paths in brought.chunks(MAX_PATHS_TO_GUEST) {
            let inside = paths.iter().map(|path| self.syncs.project_inside.join(&path.0)).collect();
            self.guest.send(&ToGuest::Touch(inside));
        }
    }
}

/// Returns the answer to `gabion sync`.
fn sync_report(outcome: Result<Option<SyncReport>>) -> SupervisorReply {
    let mut synced = match outcome {
        Ok(synced) => synced.unwrap_or_default(),
        Err(error) => return SupervisorReply::Failed(error),
    };
    let counts = (synced.brought.len(), synced.kept.len());
    synced.brought.truncate(MAX_PATHS_TO_CLIENT);
    synced.kept.truncate(MAX_PATHS_TO_CLIENT);
    SupervisorReply::Synced(synced, counts)
}
