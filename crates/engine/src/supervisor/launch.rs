//! From nothing to a command that is about to run. The order keeps both cores busy: the guest makes its
//! namespaces while this plans, and mounts while this makes the cgroups and the records.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_audit::{Event, Writer};
use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result, Time, text};
use gabion_guest::protocol::{Command, ToGuest};
use gabion_jail::cgroup::{self, Cgroup, Controller};
use gabion_jail::mount_table::MountTable;
use gabion_jail::{Identity, Jail, network, sys};
use gabion_net::{Addresses, Gateway, Published};
use gabion_policy::paths::{Anchors, below};
use gabion_policy::{Access, Settings, WorkspaceMode};
use gabion_store::{Record, Sandbox, Store};
use gabion_tiers::process::{self, Layout, Sizes};
use gabion_tiers::view::{Cover, Reason, View};
use rustix::event::PollFlags;
use rustix::process::{Resource, Rlimit};

use super::observed::{Observed, first_few};
use super::serve::Running;
use super::{Inbox, Message, Run};
use crate::limits::{Limit, Limits};
use crate::news::Started;
use crate::presets;
use crate::watch::Watch;

/// What the guest runs at when no cgroup limits its CPU.
const LOW_PRIORITY: i32 = 10;

pub(super) fn launch<'a>(store: &'a Store, run: &'a Run, client: &Channel) -> Result<Running<'a>> {
    // Out of reach of the terminal's signals, and of a kill of the caller's whole job.
    rustix::process::setpgid(None, None).cannot("start a process group")?;
    sys::restore_default_action(nix::libc::SIGCHLD);
    let identity = Identity::for_caller()?;
    gabion_jail::reach_own_files()?;
    let jail = process::spawn(identity)?;

    let (sandbox, id) = store.create_sandbox(run.name.as_deref())?;
    let (name, mut cgroup) = (sandbox.name.clone(), Cgroup::default());
    let launcher = Launcher { store, run, identity, id };
    launcher.launch(jail, sandbox, &mut cgroup, client).inspect_err(|_| {
        cgroup.remove();
        let _ = store.sandbox(&name).and_then(|sandbox| store.discard_sandbox(&sandbox)?.delete());
    })
}

struct Launcher<'a> {
    store: &'a Store,
    run: &'a Run,
    identity: Identity,
    id: String,
}

impl<'a> Launcher<'a> {
    fn launch(
        self,
        mut jail: Jail,
        sandbox: Sandbox,
        cgroup: &mut Cgroup,
        client: &Channel,
    ) -> Result<Running<'a>> {
        let Self { store, run, identity, .. } = self;
        let (config, settings) = (&run.config, &run.config.settings);
        sys::set_title(&super::title(&sandbox.name)).cannot("set the process title")?;
        let descriptors = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: descriptors, maximum: descriptors },
        );

        let created = Time::now();
        let limits = Limits::new(settings, store.path(), run.stdio.terminal.is_some());
        let mounts = MountTable::read()?;
        let request = config.view_request(&sandbox.name, identity, store, &mounts);
        let sizes = Sizes { largest_file: limits.disk, shared_memory: limits.memory };
        let system = View::of_system(&request);
        jail.begin(Layout::beginning(&system, sizes));
        let mut view = system.complete(&request)?;
        let Layout { plan, change_layers, stored_masks } = Layout::new(&view, &request, &sandbox, sizes)?;
        jail.build(&plan)?;

        // PID 1, and with a terminal the leader of its session, do not count against the command.
        let tasks = limits.pids + 1 + u64::from(run.stdio.terminal.is_some());
        let wanted = cgroup::Limits { memory: limits.memory, cpus: limits.cpus, tasks };
        let to_join;
        (*cgroup, to_join) = Cgroup::create(&format!("gabion-{}", self.id), wanted, jail.pid(), &mounts);
        let enforcement = limits.enforcement(settings, cgroup)?;
        if !cgroup.enforces(Controller::Cpu) {
            let _ = rustix::process::setpriority_process(Some(jail.pid()), LOW_PRIORITY);
        }
        jail.seal(to_join, Some(tasks).filter(|_| !cgroup.enforces(Controller::Pids)));

        let policy = presets::network_policy(store, config)?;
        let ports =
            settings.publish.iter().map(|port| Published::listen(*port)).collect::<Result<Vec<_>>>()?;
        if wait([Some((client.as_fd(), PollFlags::empty()))], Some(Duration::ZERO))
            .is_ok_and(|[gone]| !gone.is_empty())
        {
            return Err(Error::new("the run was interrupted"));
        }
        let record = self.record(&view, created, cgroup, change_layers);
        if let Some(survey) =
            view.surveys.get(&config.workspace).filter(|_| config.mode() == WorkspaceMode::Review)
        {
            survey.keep_as(&sandbox.survey_path()).cannot_on("write", sandbox.survey_path())?;
        }
        sandbox.save(&record)?;
        let mut log = Writer::new(store.create_log(&self.id, &sandbox.name)?);
        let workspace = Some(text::lossy(config.workspace.as_os_str().as_encoded_bytes()));
        log.record(Event::Lifecycle {
            event: "started".into(),
            name: sandbox.name.clone(),
            workspace,
            message: None,
        });
        log.record(policy_event(settings, &policy, &enforcement));
        log.flush().cannot("write the audit log")?;

        let live: Vec<_> = (view.shares.iter().filter(|share| share.access == Access::ReadWrite))
            .map(|share| (share.source.clone(), view.surveys.remove(&share.source)))
            .collect();
        if !live.is_empty() {
            wait_for_file_clock(created);
        }
        let command = self.command(&mut view);
        // If the guest has failed, its reason is waiting on the channel.
        let _ = jail.channel.post(&ToGuest::Run { command, host_ports: policy.loopback_ports() });

        let inbox = Inbox::new()?;
        let postman = inbox.clone();
        let first_name = (u32::from(network::OWN_ADDRESS) + 1).into();
        let addresses = Addresses { resolver: network::RESOLVER.into(), first_name };
        let mut gateway =
            Gateway::new(policy, addresses, move |notice| postman.post(Message::Network(notice)));
        sys::use_built_in_resolver();
        gateway.publish(ports.into_iter().flatten().collect())?;
        let live_paths = live.iter().map(|(path, _)| path.as_path());
        let watch = Watch::new(limits, settings, cgroup.clone(), sandbox.path(), live_paths, created)?;
        let _ = rustix::process::chdir("/");
        Ok(Running {
            store,
            run,
            started: self.started(&sandbox, &view, cgroup, enforcement),
            sandbox,
            record,
            jail,
            cgroup: cgroup.clone(),
            limits,
            gateway,
            log,
            watch,
            inbox,
            resolver: None,
            live,
            _stored_masks: stored_masks,
            observed: Observed::default(),
            began: Instant::now(),
        })
    }

    fn in_project<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        below(path, &self.run.config.workspace).filter(|_| self.run.config.mode() != WorkspaceMode::None)
    }

    fn record(
        &self,
        view: &View,
        created: Time,
        cgroup: &Cgroup,
        layers: Vec<gabion_store::ChangeLayer>,
    ) -> Record {
        let config = &self.run.config;
        let covered = view.covers.iter().filter(|(_, cover)| !matches!(cover, Cover::GitIndex(_)));
        let withheld =
            covered.filter_map(|(path, _)| self.in_project(path)).filter(|path| !path.as_os_str().is_empty());
        Record {
            id: self.id.clone(),
            created,
            isolation: config.settings.isolation.unwrap_or_default(),
            workspace: config.workspace.clone(),
            workspace_mode: config.mode(),
            command: self.run.command.clone(),
            supervisor: rustix::process::getpid().as_raw_nonzero().get(),
            boot: crate::sandboxes::boot_id(),
            cgroups: cgroup.made.clone(),
            remove_afterwards: self.run.remove,
            layers,
            withheld: withheld.map(PathBuf::from).collect(),
            trusted: view
                .trusted_indirectly
                .iter()
                .filter_map(|path| self.in_project(path))
                .map(PathBuf::from)
                .collect(),
            ending: None,
            applied: Vec::new(),
        }
    }

    fn command(&self, view: &mut View) -> Command {
        let config = &self.run.config;
        let base = if config.mode() == WorkspaceMode::None { &view.home } else { &config.workspace };
        let directory =
            Anchors { base, home: &view.home }.resolve(self.run.directory.clone().unwrap_or_default());
        let environment = std::mem::take(&mut view.environment);
        Command { argv: self.run.command.clone(), environment, directory, stdio: self.run.stdio.clone() }
    }

    fn started(&self, sandbox: &Sandbox, view: &View, cgroup: &Cgroup, limits: Vec<Limit>) -> Started {
        let hidden = view
            .covers
            .iter()
            .filter(|(_, cover)| matches!(cover, Cover::Hidden(reason) if *reason != Reason::Private));
        Started {
            name: sandbox.name.clone(),
            id: self.id.clone(),
            landlock: 0,
            limits,
            cgroup_obstacle: cgroup.obstacle.clone().map(|obstacle| (cgroup.backend, obstacle)),
            hidden: first_few(hidden.filter_map(|(path, _)| self.in_project(path))),
            tracked_secrets: first_few(view.tracked_secrets.iter().filter_map(|path| self.in_project(path))),
        }
    }
}

fn policy_event(settings: &Settings, policy: &gabion_policy::NetworkPolicy, limits: &[Limit]) -> Event {
    fn texts<T: ToString>(values: &[T]) -> Vec<String> {
        values.iter().map(ToString::to_string).collect()
    }
    let describe = |limit: &Limit| {
        (limit.resource.name().to_owned(), format!("{} ({})", limit.value, limit.enforcement.describe()))
    };
    Event::Policy {
        allow: texts(&policy.allow),
        deny: texts(&policy.deny),
        host_ports: settings.host_ports.clone(),
        publish: texts(&settings.publish),
        mounts: texts(&settings.mounts),
        limits: limits.iter().map(describe).collect(),
    }
}

/// Files are stamped by a clock that lags by up to a tick. Without a layer, that stamp is all that shows
/// a write.
fn wait_for_file_clock(until: Time) {
    while rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse) < until.timespec()
        && Time::now() >= until
    {
        std::thread::sleep(Duration::from_micros(500));
    }
}
