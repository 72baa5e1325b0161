//! The last phases of a launch, which open the log, let the workload run, and make the parts of the event loop.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gabion_audit::{Event, Writer};
use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result, Time, text};
use gabion_guest::protocol::{Job, ToGuest, Work};
use gabion_jail::{Jail, Kernel, cgroup, network, sys};
use gabion_net::{Authority, Gateway, GatewayAddresses, InterceptKeys, PublishedPort, Roots};
use gabion_policy::paths::Anchors;
use gabion_policy::{Access, NetworkPolicy, WorkspaceMode};
use gabion_store::Record;
use gabion_tier::GuestFacts;
use gabion_view::{self as view, Request, View};
use rustix::event::PollFlags;
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use super::Launcher;
use crate::doors::Doors;
use crate::limits::{Limit, Limits};
use crate::sandboxes::relatives;
use crate::supervisor::change_log::LiveMount;
use crate::supervisor::inbox::{Inbox, Message};
use crate::supervisor::network::{WrittenRules, policy_event};
use crate::watch::LimitWatcher;

impl Launcher<'_> {
    pub(super) fn listen_on_published_ports(&self) -> Result<Vec<PublishedPort>> {
        let mut listeners = Vec::new();
        for port in &self.run.config.settings.publish {
            listeners.extend(PublishedPort::listen(*port)?);
        }
        Ok(listeners)
    }

    /// Opens the audit log, and writes the start and the policy to it.
    pub(super) fn open_log(
        &self,
        name: &str,
        record: &Record,
        policy: &NetworkPolicy,
        rules: &WrittenRules,
        limits: &[Limit],
    ) -> Result<Writer> {
        let config = &self.run.config;
        let mut log = Writer::new(self.store.open_log(&self.id, name)?);
        relatives::share_log(self.store, record, name)?;
        // Only a sandbox that the user has started counts as its project's latest, so only its log names the project.
        let is_users = config.launch.ancestors.is_empty() && config.launch.mcp_server.is_none();
        let workspace =
            if is_users { Some(text::lossy(config.workspace.as_os_str().as_encoded_bytes())) } else { None };
        let origin = record.origin.as_ref().map(|origin| origin.name.as_ref().unwrap_or(&origin.source));
        log.record(Event::Lifecycle {
            event: "started".into(),
            name: name.to_owned(),
            workspace,
            message: origin.map(|origin| format!("from {origin}")),
        });
        log.record(policy_event(config, policy, rules, limits));
        log.flush().cannot("write the audit log")?;
        Ok(log)
    }

    /// Returns the job of the sandbox's command, which is also the template of later ones. It takes the view's environment.
    pub(super) fn first_job(&self, view: &mut View) -> Job {
        let config = &self.run.config;
        let anchors = match &view.image {
            Some(image) => Anchors { base: &image.directory, home: &image.home },
            None if config.mode() == WorkspaceMode::None => Anchors { base: &view.home, home: &view.home },
            None => Anchors { base: &config.workspace, home: &view.home },
        };
        let directory = anchors.resolve(self.run.directory.clone().unwrap_or_default());
        Job {
            work: Work::Program(self.run.command.clone()),
            environment: std::mem::take(&mut view.environment),
            directory,
            stdio: self.run.stdio.clone(),
            is_input_null: self.run.is_input_null,
            is_traced: config.is_traced(),
            user: config.image.as_ref().map(|image| image.user.clone()),
        }
    }

    /// Tells the guest to begin, with the first job unless the sandbox is a lasting one.
    ///
    /// Errors are ignored: if the guest has failed, its reason is waiting on the channel.
    pub(super) fn begin_workload(
        &self,
        jail: &mut Jail,
        request: &Request<'_>,
        view: &View,
        template: &Job,
        limits: &Limits,
        policy: &NetworkPolicy,
    ) {
        let facts = GuestFacts {
            request,
            view,
            default_job: template,
            memory: limits.memory,
            processes: limits.pids,
        };
        self.run.config.tier().brief_guest(jail, facts);
        let first = if self.run.is_lasting() { None } else { Some(template.clone()) };
        let _ = jail.channel.post(&ToGuest::Begin { first, host_ports: policy.loopback_ports() });
    }

    /// Makes the gateway, which reports to `inbox`. It takes the view's trusted certificates.
    pub(super) fn make_gateway(
        &self,
        policy: NetworkPolicy,
        authority: Option<Authority>,
        view: &mut View,
        doors: &Doors,
        inbox: &Inbox,
    ) -> Gateway {
        let addresses = GatewayAddresses {
            resolver: network::RESOLVER.into(),
            name_range: network::NAME_RANGE,
            first_spare_name: (u32::from(network::OWN_ADDRESS) + 1).into(),
            doors: doors.ports(),
        };
        let keys = InterceptKeys {
            authority,
            roots: Arc::new(Roots::new(std::mem::take(&mut view.roots))),
            secrets: self.run.config.secrets.clone(),
        };
        let sender = inbox.sender();
        let gateway =
            Gateway::new(policy, keys, addresses, move |notice| sender.send(Message::Network(notice)));
        sys::use_built_in_resolver();
        gateway
    }

    /// Tells the watcher of the children's files, and of a tier in which the host does not see the workload's processes.
    ///
    /// `members` are the first processes of the jails.
    pub(super) fn configure_watcher(
        &self,
        watcher: &mut LimitWatcher,
        record: &Record,
        outer_limits: cgroup::Limits,
        members: &[Pid],
    ) -> Result<()> {
        let config = &self.run.config;
        if config.delegates() {
            let store = self.store.clone();
            let record = record.clone();
            watcher.charge_other_directories(move || relatives::footprint(&store, &record));
        }
        if !config.capabilities().visible_processes {
            // gVisor's processes show in the jail's own `/proc`.
            let unlisted = if self.identity.kernel == Kernel::Gvisor { &[] } else { members };
            watcher.watch_machine(outer_limits, unlisted)?;
        }
        Ok(())
    }
}

/// Fails if the starter has closed its channel. poll(2) reports a hang-up even when no event is asked for.
pub(super) fn check_starter_is_there(starter: &Channel) -> Result<()> {
    let events = wait([Some((starter.as_fd(), PollFlags::empty()))], Some(Duration::ZERO));
    if events.is_ok_and(|[hang_up]| !hang_up.is_empty()) {
        return Err(Error::new("the run was interrupted"));
    }
    Ok(())
}

/// If the sandbox can write to the host directly, waits until a file that it writes would get a time after `started`.
///
/// Files are stamped by a clock that lags by up to a tick. Without a layer, that stamp is all that shows a write.
pub(super) fn wait_for_file_clock(view: &View, started: Time) {
    if !view.shares.iter().any(|share| share.access == Access::ReadWrite) {
        return;
    }
    // The second test ends the wait if the clock has been set back.
    while clock_gettime(ClockId::RealtimeCoarse) < started.timespec() && Time::now() >= started {
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// Returns the paths of the host that the sandbox writes to directly. They count against its limit on disk.
pub(super) fn writable_host_paths(view: &View) -> Vec<PathBuf> {
    let writable = view.shares.iter().filter(|share| share.access == Access::ReadWrite);
    writable.map(|share| share.source.clone()).collect()
}

/// Returns those of the same paths whose changes are logged, which an agent's login is not. It takes the view's surveys.
pub(super) fn take_live_mounts(view: &mut View) -> Vec<LiveMount> {
    let mut mounts = Vec::new();
    for share in &view.shares {
        if share.access == Access::ReadWrite && share.role != view::Role::Login {
            mounts.push(LiveMount { path: share.source.clone(), survey: view.surveys.remove(&share.source) });
        }
    }
    mounts
}

/// Returns each agent's history, as its directory on the host and its path inside.
pub(super) fn agent_histories(view: &View) -> Vec<(PathBuf, PathBuf)> {
    let histories = view.shares.iter().filter(|share| share.role == view::Role::History);
    histories.map(|share| (share.source.clone(), share.target.clone())).collect()
}
