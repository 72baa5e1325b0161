//! The keeper: a copy of the server from before it had threads, keys or clients. The engine has to fork, and a sandbox
//! starts as a copy of whoever starts it, so each errand gets a worker that is a fresh copy of the keeper.

mod build;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_engine::images::Library;
use gabion_engine::images::parcels::Cargo;
use gabion_engine::link::Link;
use gabion_engine::sandboxes::{self, Stored};
use gabion_engine::served::{self, Order, Silence};
use gabion_engine::{Config, MAX_FRAME, prune};
use gabion_image::Images;
use gabion_jail::sys;
use gabion_policy::NetworkRule;
use gabion_policy::image::Reference;
use gabion_store::{Service, Store};
use rustix::process::{PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use build::{From, Recipe, build};

use crate::lock;
use crate::templates::Source;

/// At once. The others wait.
const MOST_WORKERS: usize = 64;

#[derive(Serialize, Deserialize)]
pub enum Errand {
    Create(Order, Option<String>),
    Reboot(Order),
    Stop(String),
    Remove(String),
    Amend(String, Service),
    Deny(String, Vec<String>),
    Snapshot(String, String, gabion_engine::Processes),
    Rollback(String, String),
    Fork(String, Vec<Order>),
    Build(Recipe),
    Release(Vec<Source>),
    /// With its name in a registry, and the server's flags.
    Send(Cargo, String, Vec<(String, String)>),
    Receive(Cargo, String, Vec<(String, String)>),
}

#[derive(Serialize, Deserialize)]
pub enum Word {
    /// A build has begun, and this comes with a handle on its worker.
    Began,
    /// Of a build's log.
    Line(String),
    Done,
    /// The sandbox would have to be restarted, and is at work.
    Busy,
    Forked(Vec<Option<Error>>),
    Failed(Error),
}

pub struct Keeper {
    channel: Mutex<Channel>,
    workers: Semaphore,
}

/// Ends a build that nobody waits for any more. The sandbox of its step ends with it.
struct KilledOnDrop(OwnedFd);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl Keeper {
    pub fn start(store: &Store) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        if sys::fork(UnshareFlags::empty()).cannot("start the keeper")?.is_some() {
            return Ok(Self {
                channel: Mutex::new(Channel::new(ours, 0)),
                workers: Semaphore::new(MOST_WORKERS),
            });
        }
        sys::detached(Channel::new(theirs, 0), |mut server| {
            // Ctrl-C is for the server, which lets the errands end.
            let _ = rustix::process::setsid().and_then(|_| rustix::process::chdir("/"));
            sys::disown_children();
            while let Ok(Some(())) = server.receive() {
                if let (Ok(socket), Ok(None)) = (server.descriptor(), sys::fork(UnshareFlags::empty())) {
                    sys::restore_default_action(nix::libc::SIGCHLD);
                    sys::stripped(Channel::new(socket.into(), MAX_FRAME), |channel| work(store, channel));
                }
            }
            0
        })
    }

    /// It becomes readable when the keeper has gone.
    pub fn lifeline(&self) -> Result<OwnedFd> {
        lock(&self.channel).as_fd().try_clone_to_owned().cannot("watch the keeper")
    }

    pub async fn run(&self, errand: Errand) -> Result<Word> {
        self.follow(errand, |_| ()).await
    }

    pub async fn follow(&self, errand: Errand, mut on_line: impl FnMut(String)) -> Result<Word> {
        // Builds take minutes, and have a limit of their own.
        let _turn = if matches!(errand, Errand::Build(_)) { None } else { self.workers.acquire().await.ok() };
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        lock(&self.channel).send_with(&(), vec![theirs.into()]).cannot("reach the keeper")?;
        let mut worker = Link::new(ours)?;
        worker.post(&errand);
        let mut _builder = None;
        loop {
            match worker
                .receive()
                .await
                .ok_or_else(|| Error::new("the worker ended early, or could not be started"))?
            {
                Word::Began => _builder = worker.descriptor().ok().map(KilledOnDrop),
                Word::Line(line) => on_line(line),
                Word::Failed(error) => return Err(error),
                word => return Ok(word),
            }
        }
    }
}

fn work(store: &Store, mut channel: Channel) -> i32 {
    let Ok(Some(errand)) = channel.receive() else { return 0 };
    let channel = Mutex::new(channel);
    let word = obey(store, errand, &channel).unwrap_or_else(Word::Failed);
    i32::from(lock(&channel).send(&word).is_err())
}

fn obey(store: &Store, errand: Errand, server: &Mutex<Channel>) -> Result<Word> {
    let open = |name: &str| Stored::open(store, name);
    let library = |flags: &[(String, String)]| {
        let config = Config::load(store, &served::selection(store, flags, Service::default())?)?;
        Library::open(store, &config.settings, &Silence)
    };
    // Sandboxes keep the caller's limit, and walks of layers need more.
    if !matches!(errand, Errand::Create(..)) {
        gabion_engine::allow_many_descriptors();
    }
    match errand {
        Errand::Create(order, snapshot) => served::create(store, order, snapshot.as_deref())?,
        Errand::Reboot(order) => open(&order.name)?.reboot(order)?,
        Errand::Stop(name) => open(&name)?.stop(Duration::ZERO).map(drop)?,
        Errand::Remove(name) => sandboxes::remove(store, &name, true, |_| true)?,
        Errand::Amend(name, service) => {
            return open(&name)?.amend(service).map(|is_done| if is_done { Word::Done } else { Word::Busy });
        }
        Errand::Deny(name, rules) => {
            let rules = rules.iter().map(|rule| NetworkRule::parse(rule)).collect::<Result<Vec<_>>>()?;
            open(&name)?.change_rules(&rules, false)?;
        }
        Errand::Snapshot(name, snapshot, processes) => {
            open(&name)?.snapshot(&snapshot, false, false, processes).map(drop)?
        }
        Errand::Rollback(name, snapshot) => open(&name)?.go_back(Some(&snapshot)).map(drop)?,
        Errand::Fork(name, orders) => return open(&name)?.fork_for(orders).map(Word::Forked),
        Errand::Build(recipe) => {
            let own = pidfd_open(getpid(), PidfdFlags::empty()).cannot("begin the build")?;
            lock(server).send_with(&Word::Began, vec![own]).cannot("begin the build")?;
            build(store, &recipe, &build::Reporter::new(server))?;
        }
        Errand::Release(sources) => release(store, &sources),
        Errand::Send(cargo, to, flags) => library(&flags)?.send(&cargo, &Reference::parse(&to)?)?,
        Errand::Receive(cargo, from, flags) => library(&flags)?.receive(cargo, &Reference::parse(&from)?)?,
    }
    Ok(Word::Done)
}

/// Sandboxes that were started from them keep what they need.
pub fn release(store: &Store, sources: &[Source]) {
    for source in sources {
        let _ = match source {
            Source::Snapshot(name) => store.remove_snapshot(name),
            // A build that was ended leaves its parts, whose names start the same.
            Source::Image(name) => Images::open(store, &Silence, 0).map(|images| {
                let own = images.names().into_iter().flatten().filter(|named| named.name.starts_with(name));
                own.flat_map(|named| Reference::parse(&named.name))
                    .for_each(|name| drop(images.forget(&name)));
            }),
        };
    }
    prune::collect_layers(store);
}
