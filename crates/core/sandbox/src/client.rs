//! Talks to the supervisor of a sandbox that is up. These calls block; [`crate::link`] is for async code.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gabion_base::channel::Channel;
use gabion_base::{Error, Result};
use gabion_review::SyncReport;

use crate::messages::{
    CarriedSecrets, MAX_FRAME, Started, Status, SupervisorReply, SupervisorRequest, VERSION,
};
use crate::sandboxes::StoredSandbox;

/// How long to wait for a supervisor that is starting or ending.
const TIMEOUT: Duration = Duration::from_secs(120);

impl StoredSandbox {
    /// Returns the error for a command that needs the sandbox to be running.
    pub fn not_running(&self) -> Error {
        let name = &self.sandbox.name;
        let has_failed = self.record.lasting && self.record.ending.is_some_and(|ending| ending.code != 0);
        let hint = if has_failed {
            format!("; `gabion log {name} --type limit,lifecycle` says why")
        } else {
            String::new()
        };
        Error::new(format!("{name} is not running{hint}")).fix(format!("start it: gabion start {name}"))
    }

    /// Sends a request to the supervisor, and returns the channel and the first reply.
    ///
    /// Returns `None` if the sandbox is stopped, or stops before it replies. It waits while another command has the
    /// sandbox down for a moment.
    pub(crate) fn ask(&self, request: &SupervisorRequest) -> Result<Option<(Channel, SupervisorReply)>> {
        let name = &self.sandbox.name;
        let mut waiting_since = Instant::now();
        loop {
            if let Some(answer) = self.ask_once(request)? {
                return Ok(Some(answer));
            }
            if self.busy_lock.is_none() && self.sandbox.is_busy() {
                waiting_since = Instant::now();
            } else if self.is_locked_here || !self.sandbox.is_locked() || !self.sandbox.is_in_place() {
                return Ok(None);
            } else if waiting_since.elapsed() > TIMEOUT {
                return Err(Error::new(format!("{name} does not answer"))
                    .fix(format!("end it: gabion rm --force {name}")));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Returns `None` if no supervisor listens, or if it goes away without a reply.
    fn ask_once(&self, request: &SupervisorRequest) -> Result<Option<(Channel, SupervisorReply)>> {
        let Ok(stream) = UnixStream::connect(self.sandbox.socket_path()) else { return Ok(None) };
        let mut channel = Channel::new(stream, MAX_FRAME);
        if channel.send(&VERSION).is_ok() {
            let _ = channel.send(request);
        }
        if let Ok(Some(version)) = channel.receive::<u32>()
            && version != VERSION
        {
            return Err(self.other_version());
        }
        match channel.receive() {
            Ok(Some(SupervisorReply::Failed(error))) => Err(error),
            Ok(Some(reply)) => Ok(Some((channel, reply))),
            // A reply came but cannot be understood. Asking again would do the same thing twice.
            Err(error) if error.kind() == std::io::ErrorKind::Other => Err(self.other_version()),
            Ok(None) | Err(_) => Ok(None),
        }
    }

    fn other_version(&self) -> Error {
        let name = &self.sandbox.name;
        Error::new(format!("another version of Gabion started {name}"))
            .fix(format!("end it with `gabion stop {name}`, or wait for its command"))
    }

    /// Returns `None` if the sandbox is stopped.
    pub fn status(&self) -> Result<Option<Status>> {
        match self.ask(&SupervisorRequest::Status)? {
            Some((_, SupervisorReply::Status(status))) => Ok(Some(*status)),
            _ => Ok(None),
        }
    }

    /// Returns the secrets and variables that a restart or a fork needs, or `None` if the sandbox is not running.
    pub(crate) fn carried_secrets(&self) -> Result<Option<CarriedSecrets>> {
        match self.ask(&SupervisorRequest::Carried)? {
            Some((_, SupervisorReply::Carried(carried))) => Ok(Some(carried)),
            _ => Ok(None),
        }
    }

    pub fn set_paused(&self, paused: bool) -> Result<()> {
        let request = if paused { SupervisorRequest::Pause } else { SupervisorRequest::Resume };
        match self.ask(&request)? {
            Some(_) => Ok(()),
            None => Err(self.not_running()),
        }
    }

    /// Brings in the host's edits. Also returns how many paths were brought and kept, since the lists may be cut.
    pub fn sync(&self) -> Result<(SyncReport, (usize, usize))> {
        match self.ask(&SupervisorRequest::Sync)? {
            Some((_, SupervisorReply::Synced(report, counts))) => Ok((report, counts)),
            _ => Err(self.not_running()),
        }
    }

    /// Attaches to the command with this number. The channel then carries that command's messages.
    pub fn attach(&self, command: u32) -> Result<(Channel, Started)> {
        match self.ask(&SupervisorRequest::Attach(command))? {
            Some((channel, SupervisorReply::Started(started))) => Ok((channel, started)),
            _ => Err(self.not_running()),
        }
    }
}
