//! What clients do with a job once it has been started: attach to it, send it input, leave it, and get its summary.

use gabion_audit::Event;
use gabion_base::{Error, ErrorKind, Result};
use gabion_guest::protocol::{Control, FIRST_JOB, OUTPUT_WINDOW, Report, Status, Stream, ToGuest};
use gabion_policy::WorkspaceMode;

use super::clients::{ClientId, Role};
use super::sessions::{JobId, Outcome, SIGKILL, Session};
use super::state::Supervisor;
use crate::limits::Resource;
use crate::messages::{Started, Summary, SupervisorReply};

impl Supervisor<'_> {
    /// Attaches a client to a job, in place of any other client. It first gets the output that nobody has seen.
    pub fn attach(&mut self, client: ClientId, job: JobId) -> Result<()> {
        if job == FIRST_JOB || !self.sessions.get(job).is_some_and(Session::is_listed) {
            let name = self.storage.name();
            return Err(Error::new(format!("{name} has no command {job} to attach to"))
                .fix(format!("list them with: gabion inspect {name}")));
        }
        self.clients
            .send(client, &SupervisorReply::Started(Started { command: job, ..self.start_report.clone() }));
        if let Some(earlier) = self.sessions.get(job).and_then(|session| session.client) {
            self.clients.dismiss(earlier, &SupervisorReply::Detached);
            self.detach(job);
        }
        let Some(session) = self.sessions.get_mut(job) else { return Ok(()) };
        self.clients.set_role(client, Role::Attached(job));
        for (stream, data) in session.missed_output.take() {
            self.clients.send(client, &SupervisorReply::Report(Report::Output(stream, data)));
        }
        match session.unclaimed_summary.take() {
            Some(summary) => self.clients.dismiss(client, &SupervisorReply::Finished(summary)),
            None => session.client = Some(client),
        }
        self.sessions.forget_finished();
        Ok(())
    }

    /// Lets a job go on without a client. A copy that is of no use without one has its streams closed.
    pub fn detach(&mut self, job: JobId) {
        let Some(session) = self.sessions.get_mut(job) else { return };
        session.client = None;
        if !session.outlasts_client() {
            self.guest.send_control(job, Control::Input(Vec::new()));
            self.guest.send_control(job, Control::Close(Stream::Stdout));
        }
        // The client will not acknowledge the output that it was sent, so all of it is acknowledged here.
        for stream in [Stream::Stdout, Stream::Stderr, Stream::Terminal] {
            self.guest.send_control(job, Control::Written(stream, usize::MAX));
        }
    }

    /// Passes on a message from the client that is attached to `job`.
    pub fn forward_control(&mut self, job: JobId, control: Control) {
        if is_end_of_input(&control)
            && let Some(session) = self.sessions.get_mut(job)
        {
            session.is_input_closed = true;
        }
        self.guest.send_control(job, control);
    }

    /// Passes on a message from a client that is not attached to `job`, and answers the client.
    ///
    /// The client waits while the job is a window behind with its input.
    pub fn send_control_for(&mut self, client: ClientId, job: JobId, control: Control) -> Result<()> {
        let Some(session) = self.sessions.running_mut(job) else {
            return Err(Error::new(format!("command {job} has ended")).with_kind(ErrorKind::CommandEnded));
        };
        if is_end_of_input(&control) {
            session.is_input_closed = true;
        } else if let Control::Input(bytes) | Control::Keys(bytes) = &control {
            if !bytes.is_empty() && session.unread_input >= OUTPUT_WINDOW {
                self.clients.set_role(client, Role::SendingInput(job, control));
                return Ok(());
            }
            if matches!(control, Control::Input(_)) && session.is_input_closed {
                return Err(
                    Error::new("the command's standard input is closed").with_kind(ErrorKind::InputClosed)
                );
            }
            session.unread_input += bytes.len();
        }
        self.guest.send_control(job, control);
        self.clients.dismiss(client, &SupervisorReply::Done);
        Ok(())
    }

    /// Goes on with the clients that wait to send input to `job`, which has taken its input or has ended.
    pub fn send_waiting_input(&mut self, job: JobId) {
        if let Some(session) = self.sessions.get_mut(job) {
            session.unread_input = 0;
        }
        let is_waiting = |role: &Role| matches!(role, Role::SendingInput(target, _) if *target == job);
        for client in self.clients.with_role(is_waiting) {
            let Some(Role::SendingInput(_, control)) = self.clients.take_role(client) else { continue };
            if let Err(error) = self.send_control_for(client, job, control) {
                self.clients.dismiss(client, &SupervisorReply::Failed(error));
            }
        }
    }

    /// Has the guest kill each job that is past its timeout, and ends the sandbox if the guest has not obeyed.
    pub fn enforce_command_timeouts(&mut self) {
        let overdue = self.sessions.check_timeouts(self.pause.is_unpaused(), &mut self.log);
        for job in overdue.to_kill {
            self.guest.send(&ToGuest::Kill(job));
        }
        if let Some(timeout) = overdue.unenforced_timeout {
            self.stop_at_command_timeout(timeout);
        }
    }

    /// Logs the end of a job, and sends its summary to its client or keeps it for the next one.
    ///
    /// This is not for the first job, whose summary is the sandbox's.
    pub fn conclude_command(&mut self, job: JobId) {
        // What the gateway and the watcher have yet to report belongs in the summary.
        self.network.answer_dns();
        self.read_inbox();
        self.note_limits_behind_failure(job);

        let Some(mut session) = self.sessions.remove(job) else { return };
        let mut summary = self.summarize_command(&mut session);
        session.is_concluded = true;
        session.status.get_or_insert(Status::Signalled(SIGKILL));
        // Whoever reads the log next must find the command in it.
        if let Err(error) = self.flush_log() {
            summary.fail(error);
        }
        if let Some(client) = session.client.take() {
            self.clients.dismiss(client, &SupervisorReply::Finished(summary));
        } else if session.is_program() {
            session.unclaimed_summary = Some(summary);
        }
        self.sessions.insert(job, session);

        self.send_waiting_input(job);
        if self.storage.record.workspace_mode != WorkspaceMode::None || !self.change_log.histories.is_empty()
        {
            self.change_log.schedule_scan();
        }
    }

    /// Logs the exit of a job, and moves what its session has collected into a summary.
    fn summarize_command(&mut self, session: &mut Session) -> Summary {
        let Outcome { code, signal, error } = session.take_outcome();
        if session.is_program() {
            self.log.end_output(session.pid, false);
            self.log.record(Event::Exit { pid: session.pid, code, signal });
        }
        let duration = session.elapsed();
        let blocked = self.describe_blocked(&session.refusals);
        let mut troubles = std::mem::take(&mut session.refusals.troubles);
        troubles.extend(self.run.config.changes_of_account());
        Summary {
            name: self.storage.name().to_owned(),
            code,
            signal,
            error,
            duration,
            blocked,
            troubles,
            limits_hit: std::mem::take(&mut session.limits_hit),
            input_read: session.input_read,
            clues: self.take_clues(session, code),
            ..Summary::default()
        }
    }

    /// If `job` has failed, notes the limits that may be the cause.
    ///
    /// The watcher reports only the first hit of each limit, but the kernel counts every one.
    fn note_limits_behind_failure(&mut self, job: JobId) {
        let Some(session) = self.sessions.get(job) else { return };
        if session.status == Some(Status::Exited(0)) {
            return;
        }
        if session.wrote_too_large_file() {
            self.note_limit_hit(Resource::Disk);
        }
        for resource in self.resources.take_new_cgroup_hits() {
            self.note_limit_hit(resource);
        }
    }
}

fn is_end_of_input(control: &Control) -> bool {
    matches!(control, Control::Input(bytes) if bytes.is_empty())
}
