//! The doors at `gabion.internal`, through which a sandbox can ask Gabion itself for child sandboxes and MCP tools.
//!
//! Behind each door is a broker: a fork of the supervisor, from before that had threads. The broker has the sandbox's
//! settings as they were at the start, and gets each connection that is made to its port.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_jail::sys;
pub use gabion_net::DOOR_HOST;
use gabion_policy::Access;
use gabion_store::Store;
use gabion_view::Additions;
use rustix::process::{WaitOptions, wait};
use rustix::thread::UnshareFlags;

use crate::config::{Config, Parent};

/// The variable that has the address of the door for children. Where it is set, `gabion` sends every command there.
pub const DELEGATE_VARIABLE: &str = "GABION_DELEGATE";
const TOOLS_PORT: u16 = 80;
const CHILDREN_PORT: u16 = 81;
/// The directory in which a sandbox that may have children finds `gabion`.
const PROGRAM_DIRECTORY: &str = "/dev/gabion/bin";
/// The limit on a parent's commands that are under way at once.
const MAX_CONNECTIONS: usize = 64;

/// The open doors of one sandbox.
#[derive(Default)]
pub(crate) struct Doors(Vec<Door>);

struct Door {
    port: u16,
    broker: Channel,
}

impl Config {
    /// Adds the variables and the program with which the sandbox finds its doors.
    pub(crate) fn add_doors(&self, store: &Store, additions: &mut Additions) -> Result<()> {
        if !self.settings.mcp.is_empty() {
            additions.addresses.push(("GABION_MCP_URL".into(), format!("http://{DOOR_HOST}/mcp")));
        }
        if self.delegates() {
            let program = self.extensions.guest_program(store)?;
            additions.prepared_mounts.push((
                program,
                Path::new(PROGRAM_DIRECTORY).join("gabion"),
                Access::ReadOnly,
            ));
            additions.search_path.push(PROGRAM_DIRECTORY.into());
            additions.addresses.push((DELEGATE_VARIABLE.into(), format!("{DOOR_HOST}:{CHILDREN_PORT}")));
        }
        Ok(())
    }
}

impl Doors {
    /// Forks a broker for each door that the sandbox's settings give it.
    pub fn open(parent: &Parent<'_>) -> Result<Self> {
        let mut doors = Vec::new();
        if !parent.config.settings.mcp.is_empty() {
            doors.push(Door::open(parent, TOOLS_PORT)?);
        }
        if parent.config.delegates() {
            doors.push(Door::open(parent, CHILDREN_PORT)?);
        }
        Ok(Self(doors))
    }

    pub fn ports(&self) -> Vec<u16> {
        self.0.iter().map(|door| door.port).collect()
    }

    /// Hands a connection to the broker of `port`. If that broker is far behind or has gone, the connection is dropped.
    pub fn admit(&mut self, port: u16, socket: OwnedFd) {
        let Some(Door { broker, .. }) = self.0.iter_mut().find(|door| door.port == port) else { return };
        let flushed = broker.flush();
        if flushed.is_ok() && broker.backlog() == 0 {
            let _ = broker.post_with(&(), vec![socket]);
        }
    }
}

impl Door {
    fn open(parent: &Parent<'_>, port: u16) -> Result<Self> {
        let (supervisor_end, broker_end) = UnixStream::pair().cannot("make a socket pair")?;
        let broker_process = sys::fork(UnshareFlags::empty()).cannot("start a broker")?;
        if broker_process.is_some() {
            return Ok(Self { port, broker: Channel::new(supervisor_end, 0) });
        }
        sys::run_detached(Channel::new(broker_end, 0), |supervisor| {
            run_broker(parent, port, supervisor);
            0
        })
    }
}

fn run_broker(parent: &Parent<'_>, port: u16, supervisor: Channel) {
    // If the broker kept the user's terminal, a question that is meant for the sandbox would be put to the user.
    if rustix::process::setsid().is_err() || rustix::process::chdir("/").is_err() {
        return;
    }
    let _ = sys::set_title(&format!("gabion door of {}", parent.name));
    if port == TOOLS_PORT {
        parent.config.extensions.serve_tools(parent, supervisor);
    } else {
        fork_for_each_connection(supervisor, |socket| {
            parent.config.extensions.serve_children(parent, socket)
        });
    }
}

/// Answers each connection that the supervisor passes on in a process of its own, until the supervisor has gone.
fn fork_for_each_connection(mut supervisor: Channel, answer: impl Fn(UnixStream)) {
    let mut connections = 0_usize;
    while let Ok(Some(())) = supervisor.receive() {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {
            connections = connections.saturating_sub(1);
        }
        let Ok(socket) = supervisor.descriptor() else { continue };
        if connections >= MAX_CONNECTIONS {
            continue;
        }
        match sys::fork(UnshareFlags::empty()) {
            Ok(None) => sys::run_with_one_descriptor(UnixStream::from(socket), |socket| {
                answer(socket);
                0
            }),
            Ok(Some(_)) => connections += 1,
            Err(_) => {}
        }
    }
}
