//! Handles the workload's audited calls. Each is answered at once, or waits for the host's verdict, for a
//! rebuild or for a traced thread to stop.

use std::io;

use gabion_jail::seccomp::{Answer, Call, Notification};
use rustix::io::Errno;

use super::Guest;
use crate::caller::{Caller, WaitingCall};
use crate::connect::{self, ConnectAttempt, Outward};
use crate::cores::{self, AffinityRequest};
use crate::protocol::{FromGuest, SMALL_ALLOCATION};
use crate::rename::RenameRequest;
use crate::{docker, exec, link, ports};

/// A call that waits for the host's verdict.
pub(super) struct PendingVerdict {
    call: WaitingCall,
    /// The connection to make if the host agrees. An allocation has none.
    attempt: Option<ConnectAttempt>,
}

impl Guest<'_> {
    pub(super) fn audit(&mut self, job: u32, notification: Notification) -> io::Result<()> {
        let waiting = WaitingCall { job, id: notification.id, thread: notification.thread };
        if let Some(answer) = self.decide(waiting, notification.call)? {
            self.answer(job, notification.id, answer);
        }
        Ok(())
    }

    /// Returns the answer to a call, or `None` if the call has been handed to something else that answers it.
    fn decide(&mut self, waiting: WaitingCall, call: Call) -> io::Result<Option<Answer>> {
        let caller = Caller::new(waiting.thread);
        let confinement = self.settings.confinement;
        // Only a workload that owns its kernel can make containers.
        let may_be_contained = confinement.owns_kernel();
        match call {
            Call::Exec { program, argv } => {
                let record = match exec::inspect(caller, program, argv, may_be_contained) {
                    Ok(record) => record,
                    Err(errno) => return Ok(Some(Answer::Return(Err(errno)))),
                };
                if confinement.owns_kernel() {
                    docker::prepare_for(&record, self.host);
                }
                self.interruptions.before_exec(waiting.thread);
                let is_32_bit = exec::is_32_bit(&Caller::new(waiting.thread), &record);
                let message = if is_32_bit { FromGuest::Exec32Bit(record) } else { FromGuest::Exec(record) };
                // The record is sent before the call goes on, so that no program runs unrecorded.
                self.host.send(&message)?;
            }
            Call::Link { from } => {
                if link::should_be_copied(caller, from) {
                    return Ok(Some(Answer::Return(Err(Errno::XDEV))));
                }
            }
            Call::ReadAffinity { thread, size, buffer } => {
                let request = AffinityRequest { thread, size, buffer };
                let is_waiting = || self.jobs.get(&waiting.job).is_some_and(|job| job.is_waiting(waiting.id));
                if let Some(count) = confinement.visible_cores
                    && let Some(written) = cores::answer(&caller, &request, count, is_waiting)
                {
                    return Ok(Some(Answer::Value(written)));
                }
            }
            Call::Rename { from, to, flags } => {
                if let Some(request) = RenameRequest::read(caller, from, to, flags, confinement) {
                    let answers = self.rebuilds.add(waiting, request);
                    self.answer_renames(answers);
                    return Ok(None);
                }
            }
            Call::Connect { fd, address, length } => {
                match connect::inspect(caller, fd, address, length, &self.host_ports, may_be_contained) {
                    Some(Outward::Stream(attempt)) => {
                        let ConnectAttempt { pid, address, blocking, .. } = attempt;
                        let id = self.hold_for_verdict(waiting, Some(attempt));
                        self.host.send(&FromGuest::Connect { id, pid, address, blocking })?;
                        return Ok(None);
                    }
                    Some(Outward::Datagrams(socket, address)) => {
                        return Ok(Some(Answer::Return(connect::connect_udp(&socket, address))));
                    }
                    None => {}
                }
                self.interruptions.before_connecting(waiting.thread, fd);
                if let Some(port) = ports::loopback_port(Caller::new(waiting.thread), address, length) {
                    self.report_tried_port(port)?;
                }
            }
            Call::Allocate { mode, length, .. } => {
                let frees_space = mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE) != 0;
                if !frees_space && length > SMALL_ALLOCATION {
                    let id = self.hold_for_verdict(waiting, None);
                    self.host.send(&FromGuest::Allocate { id, bytes: length })?;
                    return Ok(None);
                }
            }
            Call::SetSignalAction { action } => self.interruptions.before_setting_action(caller, action),
            Call::SetTimer(timer) => self.interruptions.before_setting_timer(caller, timer),
            Call::SendSignal { receiver, signal } => {
                self.interruptions.before_sending(&caller, receiver, signal)
            }
            Call::StartTracing { thread } => return Ok(self.interruptions.before_debugging(waiting, thread)),
            Call::ReadAttribute { .. } | Call::Unlink { .. } => {}
        }
        Ok(Some(Answer::Continue))
    }

    /// Tells the host of a port of loopback, once. A trace leaves out the sandbox's own servers, which takes some time.
    fn report_tried_port(&mut self, port: u16) -> io::Result<()> {
        let is_new = self.tried_ports.insert(port);
        let is_traced = self.interruptions.missing_paths.is_some();
        if !is_new || (is_traced && ports::listening_ports().contains(&port)) {
            return Ok(());
        }
        self.host.send(&FromGuest::TriedPort(port))
    }

    /// Keeps a call until the host has decided about it, and returns the id that the verdict will have.
    fn hold_for_verdict(&mut self, call: WaitingCall, attempt: Option<ConnectAttempt>) -> u64 {
        self.last_verdict_id += 1;
        self.pending_verdicts.insert(self.last_verdict_id, PendingVerdict { call, attempt });
        self.last_verdict_id
    }

    /// Answers the call that waits for the verdict `id`. `refusal` is the error number, if the host has
    /// refused.
    pub(super) fn apply_verdict(&mut self, id: u64, refusal: Option<i32>) -> io::Result<()> {
        let Some(PendingVerdict { call, attempt }) = self.pending_verdicts.remove(&id) else { return Ok(()) };
        let answer = match (refusal, attempt) {
            (Some(errno), _) => Answer::Return(Err(Errno::from_raw_os_error(errno))),
            (None, None) => Answer::Continue,
            (None, Some(attempt)) => self.complete_connection(id, attempt)?,
        };
        self.answer(call.job, call.id, answer);
        Ok(())
    }

    /// Connects the workload's socket, hands the far end to the host, and returns the answer to the call.
    fn complete_connection(&mut self, id: u64, attempt: ConnectAttempt) -> io::Result<Answer> {
        match attempt.complete() {
            Ok((far_end, result)) => {
                self.host.send_with(&FromGuest::Connected { id, succeeded: true }, vec![far_end.into()])?;
                Ok(Answer::Return(result))
            }
            Err(error) => {
                self.host.send(&FromGuest::Connected { id, succeeded: false })?;
                Ok(Answer::Return(Err(Errno::from_io_error(&error).unwrap_or(Errno::CONNABORTED))))
            }
        }
    }
}
