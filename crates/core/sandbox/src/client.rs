//! Talks to the supervisor of a sandbox that is up. These calls block; [`crate::link`] is for async code.

use gabion_base::channel::Channel;
use gabion_base::{Error, Result};
use gabion_review::SyncReport;

use crate::dial::{Dialer, LinkError, RETRY_INTERVAL};
use crate::messages::{CarriedSecrets, Started, Status, SupervisorReply, SupervisorRequest};
use crate::sandboxes::StoredSandbox;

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
        match self.ask_until_answered(request).map_err(|error| self.explain(error))? {
            Some((_, SupervisorReply::Failed(error))) => Err(error),
            answer => Ok(answer),
        }
    }

    fn ask_until_answered(
        &self,
        request: &SupervisorRequest,
    ) -> std::result::Result<Option<(Channel, SupervisorReply)>, LinkError> {
        let mut dialer = Dialer::new(&self.sandbox);
        loop {
            if let Some(mut channel) = dialer.connect(true)? {
                let _ = channel.send(request);
                Dialer::check_version(channel.receive().unwrap_or(None))?;
                match channel.receive() {
                    Ok(Some(reply)) => return Ok(Some((channel, reply))),
                    // A reply came but cannot be understood. Asking again would do the same thing twice.
                    Err(error) if error.kind() == std::io::ErrorKind::Other => {
                        return Err(LinkError::OtherVersion);
                    }
                    Ok(None) | Err(_) => {}
                }
            }
            if self.busy_lock.is_none() && self.sandbox.is_busy() {
                dialer.restart_timeout();
            } else if !dialer.should_retry(!self.is_locked_here && self.sandbox.is_locked())? {
                return Ok(None);
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn explain(&self, error: LinkError) -> Error {
        let name = &self.sandbox.name;
        match error {
            LinkError::OtherVersion => Error::new(format!("another version of Gabion started {name}"))
                .fix(format!("end it with `gabion stop {name}`, or wait for its command")),
            LinkError::Silent => {
                Error::new(format!("{name} does not answer")).fix(format!("end it: gabion rm --force {name}"))
            }
            LinkError::Broken(error) => error,
        }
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
