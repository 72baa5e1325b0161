//! The state that all of a sandbox's commands share, with the way to send messages to the supervisor.

use std::collections::HashMap;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use gabion_base::channel::{Channel, frame};
use gabion_guest::protocol::{FromGuest, Job};
use gabion_net::Roots;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::files::Files;
use crate::lock;

/// The supervisor's first message after the guest has confined itself.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub name: String,
    pub user: String,
    /// The default job, which has the environment and the directory that each command starts from.
    pub usual: Job,
    /// The limit on the workload's memory, in bytes.
    pub memory: u64,
    /// The limit on the number of commands that run at once.
    pub most_commands: u64,
    /// The certificates that HTTPS requests trust, in PEM.
    #[serde(with = "serde_bytes")]
    pub trusted: Vec<u8>,
}

/// The state that all commands share.
pub struct Sandbox {
    pub files: Files,
    pub config: Brief,
    pub(crate) roots: Roots,
    supervisor: Mutex<UnixStream>,
    /// The next id for a process or a connection. It starts at 2, because the guest counts as process 1.
    next_id: AtomicU32,
    /// The connections that wait for the gateway's verdict, by id. A refusal is an error number.
    pub(crate) verdicts: Mutex<HashMap<u64, oneshot::Sender<Option<i32>>>>,
}

impl Sandbox {
    pub fn new(files: Files, mut config: Brief, supervisor: UnixStream) -> Arc<Self> {
        let roots = Roots::new((std::mem::take(&mut config.trusted), Vec::new()));
        Arc::new(Self {
            files,
            config,
            roots,
            supervisor: supervisor.into(),
            next_id: 2.into(),
            verdicts: Mutex::default(),
        })
    }

    pub(crate) fn allocate_id(&self) -> u32 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Sends `messages` to the supervisor in one write. An error is ignored, because this process dies with
    /// the supervisor.
    pub(crate) fn send(&self, messages: &[FromGuest]) {
        let mut supervisor = lock(&self.supervisor);
        let frames: Vec<_> = messages.iter().flat_map(frame).collect();
        let _ = supervisor.write_all(&frames.concat());
    }

    pub(crate) fn send_with(&self, message: &FromGuest, descriptor: OwnedFd) -> std::io::Result<()> {
        let supervisor = lock(&self.supervisor);
        Channel::new(supervisor.try_clone()?, 0).send_with(message, vec![descriptor])
    }
}
