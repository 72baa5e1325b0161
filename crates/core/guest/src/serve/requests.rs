//! Handles the messages that the host sends to the guest.

use std::io;

use gabion_jail::Kernel;
use nix::sys::signal::Signal;

use super::{Guest, signal_everyone};
use crate::job::{RunningJob, sync_if_vm};
use crate::pause::Pause;
use crate::protocol::{Control, FromGuest, ToGuest};
use crate::{connect, touch};

impl Guest<'_> {
    pub(super) fn handle_request(&mut self, message: ToGuest) -> io::Result<()> {
        match message {
            ToGuest::Begin { .. } => return Err(io::Error::other("the guest has begun already")),
            ToGuest::Run(id, job) => match RunningJob::start(id, &job, self.settings) {
                Ok(running) => {
                    self.jobs.insert(id, running);
                    self.begin_reports_for(&job);
                }
                Err(error) => self.host.send(&FromGuest::Refused { job: id, error })?,
            },
            ToGuest::Control(id, control) => self.control_job(id, &control),
            ToGuest::Kill(id) => {
                if let Some(job) = self.jobs.get_mut(&id) {
                    job.kill();
                }
            }
            ToGuest::HostPorts(ports) => self.host_ports = ports,
            ToGuest::Pause => self.begin_pause()?,
            ToGuest::Resume => self.resume(),
            ToGuest::Terminate => self.terminate(),
            ToGuest::Verdict { id, refusal } => self.apply_verdict(id, refusal)?,
            ToGuest::Touch(paths) => {
                for path in paths {
                    touch::notify_watchers(&path);
                }
            }
            // These are for the relay and the tunnel of another kernel.
            ToGuest::Answer(..) | ToGuest::Save => {}
            ToGuest::OpenSockets { id, .. } => {
                let sockets = connect::open_sockets();
                self.host.send_with(&FromGuest::Sockets { id, count: sockets.len() as u8 }, sockets)?;
            }
        }
        Ok(())
    }

    fn control_job(&mut self, id: u32, control: &Control) {
        let kernel = self.kernel();
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // The receivers are traced before the signal is sent, so that it cannot fail an audited call.
        if let Control::Signal { number, whole_group } = *control
            && kernel != Kernel::Gvisor
        {
            self.interruptions.before_signal(job.signal_receivers(whole_group), number);
        }
        job.control(control);
    }

    /// Starts to stop every process. On the host's kernel, the event loop reports the outcome once it is
    /// known.
    fn begin_pause(&mut self) -> io::Result<()> {
        if self.kernel() != Kernel::Host {
            // The relay stops the whole kernel afterwards.
            sync_if_vm(self.kernel());
            return self.host.send(&FromGuest::Paused(true));
        }
        // The rebuilds are finished first, so that no directory is half moved during the pause.
        if self.pause.is_none() {
            let answers = self.rebuilds.finish();
            self.answer_renames(answers);
        }
        // The guest stops the threads that it traces itself, since the pause's tracer cannot attach to them.
        self.interruptions.pause();
        self.pause = Pause::begin().ok();
        if self.pause.is_none() {
            self.resume();
            self.host.send(&FromGuest::Paused(false))?;
        }
        Ok(())
    }

    /// Asks every process to end.
    fn terminate(&mut self) {
        // Any pause ends first, because a stopped process cannot handle a signal.
        if let Some(pause) = self.pause.take() {
            pause.end();
        }
        self.resume();
        for job in self.jobs.values() {
            job.hang_up();
        }
        let _ = signal_everyone(Signal::SIGTERM);
        let _ = signal_everyone(Signal::SIGCONT);
    }
}
