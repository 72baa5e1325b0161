//! Handles the messages that the guest sends.
//!
//! They are untrusted: the workload may have taken the guest over, and is root in a kernel of the sandbox's own. So a
//! message about an unknown or ended job is ignored, and one that breaks the protocol is an error, which ends the sandbox.
//!
//! Nothing here needs a real sandbox. The tests play the guest over a socket pair, by means of
//! [`GuestProcess`](super::guest::GuestProcess).

#[cfg(test)]
mod fixture;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod no_extensions;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::net::UdpSocket;

use gabion_audit::Event;
use gabion_base::{Context, Error, Result, text};
use gabion_guest::protocol::{
    Census, Control, Exec, FIRST_JOB, FromGuest, Report, Status, Stream, ToGuest, VERSION,
};
use gabion_jail::{Enforced, OverlayHandle};
use gabion_policy::Host;
use rustix::io::Errno;

use super::clients::Role;
use super::guest::HostOverlay;
use super::service::client_of_socket_request;
use super::sessions::{Failure, GABION_FAILED, JobId};
use super::state::Supervisor;
use super::sync::OverlayTop;
use crate::limits::Resource;
use crate::messages::SupervisorReply;
use crate::watch::GUEST_TASKS;

/// How many bytes may wait to be sent to a client, or to the guest for each job. An honest guest keeps within its
/// windows, and at the end empties pipes of at most 1 MiB each.
const MAX_BACKLOG: usize = 8 << 20;
/// `Ready` comes with the DNS socket, `/proc` and `/dev/shm`, except in a light tier.
const KERNEL_DESCRIPTORS: usize = 3;

fn protocol_violation() -> Error {
    Error::new("the guest does not keep to the protocol")
}

impl Supervisor<'_> {
    /// Reads and handles what the guest has sent, without waiting. Returns false when the guest has gone.
    pub fn read_guest(&mut self) -> Result<bool> {
        let _ = self.guest.channel_mut().flush();
        let is_open = self.guest.channel_mut().fill().cannot("hear the guest")?;
        while let Some(message) = self.guest.channel_mut().take().cannot("understand the guest")? {
            self.handle_guest_message(message)?;
        }
        // A guest that ignores its windows, or reads no answers, would otherwise fill the supervisor's memory.
        let max_guest_backlog = MAX_BACKLOG * (1 + self.sessions.count());
        if self.clients.channels().any(|(_, channel)| channel.backlog() > MAX_BACKLOG)
            || self.guest.channel().backlog() > max_guest_backlog
        {
            return Err(protocol_violation());
        }
        Ok(is_open)
    }

    /// Handles a guest that has gone while the sandbox should be up. The kernel may have picked it when memory ran out.
    pub fn handle_lost_guest(&mut self) -> Result<()> {
        if !self.has_run_out_of_memory() {
            return Err(Error::new("the sandbox's first process was killed"));
        }
        self.stop_at_limit(Resource::Memory);
        Ok(())
    }

    fn handle_guest_message(&mut self, message: FromGuest) -> Result<()> {
        match message {
            // The sandbox as a whole.
            FromGuest::Ready { version, enforced, overlays } => {
                self.handle_ready(version, enforced, overlays)?
            }
            FromGuest::Broken(error) => self.handle_broken(error)?,
            FromGuest::Paused(has_paused) => self.handle_paused(has_paused),
            FromGuest::Saved(outcome) => self.handle_memory_saved(outcome),
            FromGuest::Census(census) => self.handle_census(census),
            FromGuest::Allocate { id, bytes } => self.handle_allocate(id, bytes),
            FromGuest::MissingPath(path) => self.handle_missing_path(&path),
            FromGuest::TriedPort(port) => {
                for session in self.sessions.unconcluded_mut() {
                    session.clues.note_port(port);
                }
            }
            FromGuest::Exec(exec) => self.handle_exec(&exec, false)?,
            FromGuest::Exec32Bit(exec) => self.handle_exec(&exec, true)?,

            // One job.
            FromGuest::Refused { job, error } => self.handle_job_refused(job, error),
            FromGuest::Failed { job, code, error } => self.handle_job_failed(job, Failure { code, error }),
            FromGuest::Started { job, pid } => self.handle_job_started(job, pid),
            FromGuest::Report(job, report) => self.handle_job_report(job, report),
            FromGuest::Exited { job, status, input_read, orphans } => {
                self.handle_job_exited(job, status, input_read, orphans);
            }
            FromGuest::Spent { job } => self.handle_job_spent(job),

            // The network.
            FromGuest::Question(asker, packet) => {
                if let Some(reply) = self.network.gateway.answer_dns(&packet) {
                    self.guest.send(&ToGuest::Answer(asker, reply));
                }
            }
            FromGuest::Connect { id, pid, address, blocking } => {
                self.network.gateway.connect(id, pid, address, blocking)?;
            }
            FromGuest::Dial { id, pid, host, port } => {
                let host = Host::parse(&host).map_err(|_| protocol_violation())?;
                self.network.gateway.dial(id, pid, host, port)?;
            }
            FromGuest::Connected { id, succeeded } => {
                let sockets = self.guest.take_descriptors(u8::from(succeeded))?;
                self.network.gateway.deliver(id, sockets);
            }
            FromGuest::Sockets { id, count } => {
                let sockets = self.guest.take_descriptors(count)?;
                match client_of_socket_request(id) {
                    Some(client) => self.clients.send_sockets(client, sockets),
                    None => self.network.gateway.deliver(id, sockets),
                }
            }
        }
        Ok(())
    }

    /// Takes the descriptors that the guest hands over, and tells the starter that the sandbox is up.
    fn handle_ready(&mut self, version: u32, enforced: Enforced, overlays: Vec<OverlayHandle>) -> Result<()> {
        if version != VERSION || self.guest.is_ready {
            return Err(Error::new("the guest speaks another protocol"));
        }
        let overlay_tops = self.take_ready_descriptors(overlays)?;
        self.begin_syncs(overlay_tops)?;
        if self.run.is_lasting() {
            self.clients.listen(&self.storage.sandbox)?;
        }
        self.guest.is_ready = true;
        log::debug!("{}: the walls stand", self.storage.name());
        self.start_report.landlock = enforced.landlock;
        let started = SupervisorReply::Started(self.start_report.clone());
        self.clients.send_to_attached(&started);
        for client in self.clients.with_role(|role| matches!(role, Role::Starter)) {
            self.clients.dismiss(client, &started);
        }
        Ok(())
    }

    /// Gives each descriptor that comes with `Ready` to the part that needs it, and returns those for the syncs.
    fn take_ready_descriptors(&mut self, overlays: Vec<OverlayHandle>) -> Result<Vec<OverlayTop>> {
        let kernel_descriptors = if self.guest.capabilities.namespaces { KERNEL_DESCRIPTORS } else { 0 };
        let count = u8::try_from(overlays.len() + kernel_descriptors).unwrap_or(u8::MAX);
        let mut descriptors = self.guest.take_descriptors(count)?.into_iter();
        self.network.resolver = descriptors.next().map(UdpSocket::from);
        self.resources.watcher.set_proc(descriptors.next());
        self.guest.shared_memory = descriptors.next();
        let mut tops = Vec::new();
        for (handle, kind) in descriptors.zip(overlays) {
            match kind {
                OverlayHandle::Remount { is_writable } => {
                    self.guest.host_overlays.push(HostOverlay { handle, is_writable });
                }
                OverlayHandle::Top(index) => tops.push(OverlayTop { index, directory: handle }),
            }
        }
        Ok(tops)
    }

    /// The guest cannot go on. Its error ends the sandbox, unless the limit on memory is to blame.
    fn handle_broken(&mut self, error: Error) -> Result<()> {
        if !self.guest.is_ready {
            return Err(self.run.config.tier().explain_failure(error, self.storage.store));
        }
        if self.guest.capabilities.own_kernel && self.has_run_out_of_memory() {
            self.stop_at_limit(Resource::Memory);
            return Ok(());
        }
        Err(error)
    }

    /// The guest says what the workload uses. On the host's kernel, the supervisor measures that itself.
    fn handle_census(&mut self, census: Census) {
        if self.guest.capabilities.visible_processes {
            return;
        }
        // A light tier's process outlives the command that ran out, so its census must not be blamed later.
        self.guest.census = if self.guest.capabilities.own_kernel { census } else { Census::default() };
        if census.ran_out_of_memory {
            self.note_limit_hit(Resource::Memory);
        }
        // gVisor counts each of an image's users apart, and does not say when it refuses a process.
        let max_tasks = self.resources.limits.pids;
        if census.ran_out_of_processes || (census.tasks > 1 && census.tasks.saturating_add(1) >= max_tasks) {
            if census.tasks > max_tasks + GUEST_TASKS + self.sessions.count() as u64 {
                self.stop_at_limit(Resource::Pids);
            } else {
                self.note_limit_hit(Resource::Pids);
            }
        }
    }

    /// A process waits in `fallocate`, which would take the disk faster than the watcher could notice.
    fn handle_allocate(&mut self, id: u64, bytes: u64) {
        let mut refusal = None;
        if !self.resources.watcher.try_reserve_disk(bytes) {
            self.note_limit_hit(Resource::Disk);
            refusal = Some(Errno::NOSPC.raw_os_error());
        }
        self.guest.send(&ToGuest::Verdict { id, refusal });
    }

    fn handle_exec(&mut self, exec: &Exec, is_32_bit: bool) -> Result<()> {
        self.activity.note_exec(exec);
        for session in self.sessions.unconcluded_mut() {
            session.clues.note_exec(exec);
        }
        self.log.record(exec_event(exec, is_32_bit));
        if is_32_bit {
            let program = text::path(&exec.program);
            let trouble = Error::new(format!(
                "{program} is a 32-bit program, and a sandbox allows no 32-bit system calls"
            ))
            .fix("use a 64-bit build of it");
            for session in self.sessions.unconcluded_mut() {
                session.refusals.note_trouble(&trouble);
            }
        }
        self.help_to_sign_in(exec)
    }

    /// Nothing was started, and the guest will say no more of the job. So this stands for all of a job's messages.
    fn handle_job_refused(&mut self, job: JobId, error: Error) {
        self.handle_job_failed(job, Failure { code: GABION_FAILED, error });
        self.handle_job_exited(job, Status::Exited(GABION_FAILED), 0, 0);
        self.handle_job_spent(job);
    }

    fn handle_job_failed(&mut self, job: JobId, failure: Failure) {
        if let Some(session) = self.sessions.running_mut(job) {
            session.failure = Some(failure);
        }
    }

    fn handle_job_started(&mut self, job: JobId, pid: u32) {
        let Some(session) = self.sessions.running_mut(job) else { return };
        session.pid = pid;
        if session.label.is_some()
            && let Some(client) = session.client
        {
            self.clients.send(client, &SupervisorReply::Spawned(pid));
        }
    }

    /// Logs a job's output, and passes the report on to the attached client or keeps the output for the next one.
    fn handle_job_report(&mut self, job: JobId, report: Report) {
        if matches!(report, Report::InputTaken | Report::KeysTaken) {
            self.send_waiting_input(job);
        }
        let Some(session) = self.sessions.get_mut(job) else { return };
        if let Report::Output(stream, data) = &report
            && session.is_program()
        {
            self.log.output(session.pid, stream_name(*stream), data);
            if !session.is_concluded {
                session.clues.note_output(*stream, data);
            }
        }
        if let Some(client) = session.client {
            self.clients.send(client, &SupervisorReply::Report(report));
        } else if let Report::Output(stream, data) = report {
            // With no client to acknowledge the output, the supervisor does so, or the command would block.
            let acknowledgement = Control::Written(stream, data.len());
            if session.is_running() {
                session.missed_output.push(stream, data);
            }
            self.guest.send_control(job, acknowledgement);
        }
    }

    fn handle_job_exited(&mut self, job: JobId, status: Status, input_read: usize, orphans: u64) {
        let Some(session) = self.sessions.running_mut(job) else { return };
        session.status = Some(status);
        session.input_read = Some(input_read);
        if job == FIRST_JOB {
            // The sandbox ends with this job, and `finish` makes its summary.
            self.activity.orphans = orphans;
        } else {
            self.conclude_command(job);
        }
    }

    /// No process that the job started is left.
    fn handle_job_spent(&mut self, job: JobId) {
        if let Some(session) = self.sessions.get_mut(job) {
            session.is_spent = true;
            self.log.end_output(session.pid, true);
        }
        self.sessions.forget_finished();
    }
}

/// Returns the name that the audit log has for a stream.
fn stream_name(stream: Stream) -> &'static str {
    match stream {
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
        Stream::Terminal => "terminal",
    }
}

fn exec_event(exec: &Exec, is_32_bit: bool) -> Event {
    let lossy = |text: &OsStr| text::lossy(text.as_encoded_bytes());
    Event::Exec {
        pid: exec.pid,
        ppid: exec.parent,
        path: lossy(exec.program.as_os_str()),
        argv: exec.argv.iter().map(|word| lossy(word)).collect(),
        cwd: lossy(exec.directory.as_os_str()),
        truncated: exec.truncated,
        is_32_bit,
    }
}
