//! A real supervisor with no sandbox, for tests. The test plays the guest and the clients, over socket pairs.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use gabion_audit::Writer;
use gabion_base::channel::{Channel, wait};
use gabion_base::{Result, Time};
use gabion_guest::protocol::{FromGuest, Job, Stdio, Work};
use gabion_jail::cgroup::{self, Cgroup};
use gabion_jail::mount_table::MountTable;
use gabion_jail::{Identity, Ids, Kernel, network};
use gabion_net::{Gateway, GatewayAddresses, InterceptKeys};
use gabion_policy::units::MIB;
use gabion_policy::{Isolation, NetworkPolicy};
use gabion_store::{Record, Sandbox, Store};
use gabion_view::{SecretScanner, View};
use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::no_extensions::NoExtensions;
use crate::config::Config;
use crate::doors::Doors;
use crate::limits::Limits;
use crate::messages::Started;
use crate::supervisor::change_log::ChangeLog;
use crate::supervisor::clients::Role;
use crate::supervisor::guest::{Guest, GuestProcess};
use crate::supervisor::inbox::{Inbox, Message};
use crate::supervisor::network::{Network, WrittenRules};
use crate::supervisor::resources::Resources;
use crate::supervisor::sessions::{JobId, Session};
use crate::supervisor::state::{StartTime, Storage, Supervisor};
use crate::supervisor::tasks::{JobDefaults, SandboxUser, Staleness};
use crate::supervisor::{Past, Run};
use crate::watch::{DiskMeter, LimitWatcher};

pub const LIMITS: Limits = Limits { memory: 64 * MIB, cpus: 1000, pids: 16, disk: 1024 * MIB, timeout: None };
/// The largest frame on any channel here. A jail's channel has the same bound.
pub const MAX_FRAME: usize = 2 << 20;
/// This variable is set in the process that has the scratch state directory.
const IN_SCRATCH_STATE: &str = "GABION_TEST_IN_SCRATCH_STATE";

/// A guest that is nothing but a channel.
struct NoProcess(Channel);

impl GuestProcess for NoProcess {
    fn guest_channel(&self) -> &Channel {
        &self.0
    }

    fn guest_channel_mut(&mut self) -> &mut Channel {
        &mut self.0
    }

    fn stop_process(&self) -> bool {
        true
    }

    fn continue_process(&self) {}

    fn kill_process(&self) {}

    fn kill_process_and_wait(&mut self) {}
}

pub struct Fixture<'a> {
    pub supervisor: Supervisor<'a>,
    /// The guest's end of its channel.
    pub guest: Channel,
    /// The starter's end of its channel.
    pub starter: Channel,
}

/// Runs `test` with the supervisor of a lasting sandbox.
pub fn with_lasting_sandbox(isolation: Isolation, test: impl FnOnce(Fixture<'_>)) {
    let run = Run::lasting(Config::empty(&NoExtensions), None, None, Past::None);
    with_scratch_store(|store| test(Fixture::new(store, &run, isolation)));
}

/// Runs `test` with the supervisor of a sandbox that was started for a command.
pub fn with_run(test: impl FnOnce(Fixture<'_>)) {
    let run = Run {
        command: vec!["true".into()],
        ..Run::lasting(Config::empty(&NoExtensions), None, None, Past::None)
    };
    with_scratch_store(|store| test(Fixture::new(store, &run, Isolation::Process)));
}

/// Runs `test` with an empty state directory.
///
/// Only the environment can choose that directory, and a process with threads must not change its environment. So the
/// calling test is run again in a process of its own. The test harness names each test's thread after the test.
pub fn with_scratch_store(test: impl FnOnce(&Store)) {
    if std::env::var_os(IN_SCRATCH_STATE).is_some() {
        return test(&Store::open().unwrap());
    }
    let state = std::env::temp_dir().join(format!("gabion-supervisor-{}", gabion_store::unique_id()));
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(IN_SCRATCH_STATE, "1")
        .env("GABION_HOME", &state)
        .output()
        .unwrap();
    let _ = std::fs::remove_dir_all(&state);
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

impl<'a> Fixture<'a> {
    pub fn new(store: &'a Store, run: &'a Run, isolation: Isolation) -> Self {
        let (guest, to_guest) = channel_pair();
        let (starter, to_starter) = channel_pair();
        let (sandbox, id) = store.create_sandbox(Some("test")).unwrap();
        let inbox = Inbox::new().unwrap();
        let now = Time::now();
        let mut supervisor = Supervisor {
            run,
            start_report: Started::default(),
            start_time: StartTime { instant: Instant::now(), wall_clock: now },
            guest: Guest::new(NoProcess(to_guest), None, isolation),
            resources: resources(run, &sandbox, now),
            network: closed_network(&inbox),
            log: Writer::new(store.open_log(&id, &sandbox.name).unwrap()),
            inbox,
            change_log: ChangeLog::new(Vec::new(), Vec::new(), now),
            _cached_directories: Vec::new(),
            activity: Default::default(),
            outline: Default::default(),
            job_defaults: JobDefaults {
                template: program(),
                user: SandboxUser { name: "user".into(), uid: 1000 },
                home: PathBuf::from("/home/user"),
            },
            staleness: staleness(store, run),
            syncs: Default::default(),
            clients: Default::default(),
            sessions: Default::default(),
            pause: Default::default(),
            shutdown: Default::default(),
            parent: None,
            storage: Storage { store, sandbox, record: Record { id, isolation, ..Record::default() } },
        };
        supervisor.add_starter(to_starter);
        Self { supervisor, guest, starter }
    }

    /// Sends a message as the guest, and has the supervisor handle it.
    pub fn send(&mut self, message: FromGuest) -> Result<()> {
        self.send_with(&message, Vec::new())
    }

    /// Like [`Self::send`], for any value and with descriptors.
    pub fn send_with(&mut self, message: &impl Serialize, descriptors: Vec<OwnedFd>) -> Result<()> {
        self.guest.post_with(message, descriptors).unwrap();
        while is_readable(self.supervisor.guest.channel()) {
            assert!(self.supervisor.read_guest()?);
            self.guest.flush().unwrap();
        }
        Ok(())
    }

    /// Adds a running program with a client attached, and returns the job with the client's end of its channel.
    pub fn add_attached_job(&mut self) -> (JobId, Channel) {
        let (client, to_client) = channel_pair();
        let id = self.supervisor.clients.add(to_client, Role::AwaitingRequest);
        let job = self.supervisor.sessions.add(Session::new(&program(), None, Some(id)));
        self.supervisor.clients.set_role(id, Role::Attached(job));
        (job, client)
    }

    /// Adds a running program with nobody attached.
    pub fn add_detached_job(&mut self) -> JobId {
        self.supervisor.sessions.add(Session::new(&program(), None, None))
    }

    pub fn session(&mut self, job: JobId) -> &mut Session {
        self.supervisor.sessions.get_mut(job).unwrap()
    }

    /// Returns the type of each event in the audit log.
    pub fn logged_types(&mut self) -> Vec<String> {
        self.supervisor.flush_log().unwrap();
        let storage = &self.supervisor.storage;
        let mut log = String::new();
        storage.store.open_log(&storage.record.id, storage.name()).unwrap().read_to_string(&mut log).unwrap();
        let events = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        events.map(|event| event["type"].as_str().unwrap().to_owned()).collect()
    }
}

fn resources(run: &Run, sandbox: &Sandbox, now: Time) -> Resources {
    let cgroup_limits = cgroup::Limits { memory: LIMITS.memory, cpus: LIMITS.cpus, tasks: LIMITS.pids };
    let disk = DiskMeter::new(LIMITS.disk, sandbox.path(), &[], now).unwrap();
    let watcher = LimitWatcher::new(LIMITS, &run.config.settings, Cgroup::default(), cgroup_limits, disk);
    Resources::new(Cgroup::default(), LIMITS, watcher)
}

/// Returns a network whose policy denies everything, so that no test makes a connection.
fn closed_network(inbox: &Inbox) -> Network {
    let addresses = GatewayAddresses {
        resolver: network::RESOLVER.into(),
        name_range: network::NAME_RANGE,
        first_spare_name: network::OWN_ADDRESS,
        doors: Vec::new(),
    };
    let sender = inbox.sender();
    let notify = move |notice| sender.send(Message::Network(notice));
    let gateway = Gateway::new(NetworkPolicy::default(), InterceptKeys::default(), addresses, notify);
    let rules = WrittenRules { allow: Vec::new(), deny: Vec::new(), expansions: Default::default() };
    Network::new(gateway, rules, Doors::default())
}

fn staleness(store: &Store, run: &Run) -> Staleness {
    let identity = Identity { inside: Ids::of_caller(), remapped: None, map: None, kernel: Kernel::Host };
    let mounts = MountTable(Vec::new());
    Staleness::new(SecretScanner::new(
        &View::default(),
        &run.config.view_request("test", identity, store, &mounts),
    ))
}

fn program() -> Job {
    Job {
        work: Work::Program(vec!["true".into()]),
        environment: Vec::new(),
        directory: PathBuf::from("/"),
        stdio: Stdio::default(),
        user: None,
        is_input_null: true,
        is_traced: false,
    }
}

fn channel_pair() -> (Channel, Channel) {
    let (left, right) = UnixStream::pair().unwrap();
    (Channel::new(left, MAX_FRAME), Channel::new(right, MAX_FRAME))
}

fn is_readable(channel: &Channel) -> bool {
    let [events] = wait([Some((channel.as_fd(), PollFlags::IN))], Some(Duration::ZERO)).unwrap();
    !events.is_empty()
}

/// Returns the messages that have arrived on `channel`, without waiting for more.
pub fn received<T: DeserializeOwned>(channel: &mut Channel) -> Vec<T> {
    while is_readable(channel) {
        assert!(channel.fill().unwrap());
    }
    let mut messages = Vec::new();
    while let Some(message) = channel.take().unwrap() {
        messages.push(message);
    }
    messages
}

/// Returns descriptors that are neither sockets nor directories.
pub fn null_descriptors(count: usize) -> Vec<OwnedFd> {
    (0..count).map(|_| File::open("/dev/null").unwrap().into()).collect()
}
