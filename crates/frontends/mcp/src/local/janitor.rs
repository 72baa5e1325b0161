//! The janitor is a process that outlives the MCP server, however that ends, and then removes the sandboxes and snapshots that
//! the server made. A sandbox with changes that the user has not applied is only stopped.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gabion_base::channel::{Channel, frame};
use gabion_base::{Context, Result};
use gabion_engine::EXTENSIONS;
use gabion_engine::sandboxes::{self, StoredSandbox};
use gabion_jail::sys;
use gabion_store::Store;
use rustix::net::Shutdown;
use rustix::process::{Pid, WaitOptions};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

/// Something that the server has made for the model, by its name.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Creation {
    Sandbox(String),
    Snapshot(String),
}

/// The server's handle on the janitor, which cleans up once every copy of `socket` has been closed.
pub struct Janitor {
    pid: Pid,
    socket: std::sync::Mutex<Option<UnixStream>>,
}

impl Janitor {
    pub fn start(store: &Store) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        if let Some(pid) = sys::fork(UnshareFlags::empty()).cannot("start the janitor")? {
            // A process that has this socket as its standard input then finds that input empty.
            rustix::net::shutdown(&ours, Shutdown::Read).cannot("start the janitor")?;
            return Ok(Self { pid, socket: Some(ours).into() });
        }
        sys::run_detached(Channel::new(theirs, 1024), |mut server| {
            // A client may kill the server's whole group.
            let _ = rustix::process::setsid();
            let mut creations = Vec::new();
            while let Ok(Some(creation)) = server.receive() {
                creations.push(creation);
            }
            clean_up(store, &creations);
            0
        })
    }

    /// Returns a descriptor for the workers to hold open. The janitor waits until they have ended too.
    pub fn clone_socket(&self) -> Result<OwnedFd> {
        let socket = self.socket.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let copy = match &*socket {
            Some(socket) => socket.as_fd().try_clone_to_owned(),
            None => Err(std::io::ErrorKind::BrokenPipe.into()),
        };
        copy.cannot("reach the janitor")
    }

    /// Tells the janitor of something to remove at the end.
    pub fn register(&self, creation: &Creation) -> Result<()> {
        let mut socket = UnixStream::from(self.clone_socket()?);
        let message = frame(creation).cannot("reach the janitor")?;
        socket.write_all(&message).cannot("reach the janitor")
    }

    /// Closes the server's socket, and waits until the janitor has cleaned up.
    pub fn finish(&self) {
        if let Ok(mut socket) = self.socket.lock() {
            *socket = None;
        }
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

fn clean_up(store: &Store, creations: &[Creation]) {
    if creations.is_empty() {
        return;
    }
    let _ = gabion_engine::enter_user_namespace(store.has_had_images());
    gabion_engine::allow_many_descriptors();
    for creation in creations {
        let _ = match creation {
            Creation::Sandbox(name) => StoredSandbox::open(store, name)
                .and_then(|mut stored| stored.stop(Duration::ZERO))
                .and_then(|_| sandboxes::remove(store, name, false, |_| false)),
            Creation::Snapshot(name) => store.remove_snapshot(name),
        };
    }
    gabion_engine::garbage::collect_layers(store, EXTENSIONS);
}
