//! The supervisor: a process apart from the one at the terminal, so that limits hold while that one is
//! suspended, and so that the sandbox is ended and recorded when that one is killed.

mod finish;
mod inbox;
mod launch;
mod observed;
mod serve;

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use gabion_base::channel::Channel;
use gabion_base::{Context, Result};
use gabion_guest::protocol::Stdio;
use gabion_jail::sys;
use gabion_store::Store;
use rustix::thread::UnshareFlags;

use crate::config::Config;
use crate::news::News;

pub(crate) use inbox::{Inbox, Message, Postman};

const MAX_FRAME: usize = 4 << 20;

/// A new sandbox, for one command.
pub struct Run {
    pub config: Config,
    pub name: Option<String>,
    pub command: Vec<OsString>,
    /// Inside. The default is the workspace.
    pub directory: Option<PathBuf>,
    pub stdio: Stdio,
    /// Whether to throw its changes away afterwards.
    pub remove: bool,
}

/// Starts a supervisor, and returns the channel of its [`News`]. Closing that ends the sandbox.
pub fn start(store: &Store, run: &Run) -> Result<Channel> {
    run.config.check_workspace()?;
    run.name.as_deref().map_or(Ok(()), gabion_store::check_name)?;
    let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
    if sys::fork(UnshareFlags::empty()).cannot("start the supervisor")?.is_some() {
        return Ok(Channel::new(ours, MAX_FRAME));
    }
    sys::detached(Channel::new(theirs, MAX_FRAME), |mut client| {
        match launch::launch(store, run, &client) {
            Ok(running) => running.supervise(client),
            Err(error) => drop(client.send(&News::Failed(error))),
        }
        0
    })
}

/// What `ps` shows for a supervisor.
pub(crate) fn title(name: &str) -> String {
    format!("gabion {name}")
}
