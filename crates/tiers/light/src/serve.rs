//! The guest's start, and its loop over the supervisor's messages.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, ErrorKind, Result};
use gabion_guest::protocol::{FIRST_JOB, FromGuest, Job, ToGuest, VERSION};
use gabion_jail::bare;

use crate::files::Files;
use crate::lock;
use crate::workers::Workers;
use crate::{Brief, Process, Runner, Sandbox};

/// The entry point of the process that [`gabion_jail::Jail::spawn_bare`] has started. `prepare` is called
/// before the process confines itself, and while it has only one thread.
pub fn main(prepare: impl FnOnce() -> Result<Box<dyn Runner>>) -> ! {
    bare::run(|supervisor| {
        if let Err(error) = prepare().and_then(|runner| serve(supervisor, runner.into())) {
            let _ = supervisor.send(&FromGuest::Broken(error));
            while let Ok(Some(_)) = supervisor.receive::<ToGuest>() {}
        }
    })
}

fn serve(supervisor: &mut Channel, runner: Arc<dyn Runner>) -> Result<()> {
    let (identity, plan) = bare::receive_plan(supervisor)?;
    let (files, grants) = Files::new(&plan, identity.remapped.is_some())?;
    let enforced = bare::seal(supervisor, identity, plan.largest_file, &grants)?;
    let config: Brief = supervisor
        .receive()
        .cannot("hear the supervisor")?
        .ok_or_else(|| Error::new("the supervisor has gone"))?;
    let sandbox = Sandbox::new(
        files,
        config,
        supervisor.as_fd().try_clone_to_owned().cannot("reach the supervisor")?.into(),
    );
    report_panics(sandbox.clone());
    sandbox.send(&[FromGuest::Ready { version: VERSION, enforced, overlays: Vec::new() }]);
    let guest = Guest { sandbox, runner, workers: Workers::default(), running: Arc::default() };
    while let Some(message) = supervisor.receive().cannot("hear the supervisor")? {
        guest.handle(message);
    }
    Ok(())
}

/// Makes a panic on any thread tell the supervisor, and end the process.
fn report_panics(sandbox: Arc<Sandbox>) {
    std::panic::set_hook(Box::new(move |panic| {
        let reason = gabion_base::text::escape(panic.to_string());
        let error = Error::new(format!("the interpreter has failed: {reason}"));
        sandbox.send(&[FromGuest::Broken(error.fix("its changes are kept; please report this"))]);
        gabion_jail::sys::exit(125)
    }));
}

/// The state of the loop over the supervisor's messages.
struct Guest {
    sandbox: Arc<Sandbox>,
    runner: Arc<dyn Runner>,
    workers: Workers,
    /// The processes that have not finished, by the id of their job.
    running: Arc<Mutex<HashMap<u32, Arc<Process>>>>,
}

impl Guest {
    fn handle(&self, message: ToGuest) {
        match message {
            ToGuest::Begin { first: Some(job), .. } => self.start(FIRST_JOB, job),
            ToGuest::Run(id, job) => self.start(id, job),
            ToGuest::Control(id, control) => self.with_process(id, |process| process.control(control)),
            ToGuest::Kill(id) => self.with_process(id, |process| {
                process.end(libc::SIGKILL);
            }),
            ToGuest::Terminate => {
                for process in lock(&self.running).values() {
                    process.end(libc::SIGTERM);
                }
                self.runner.interrupt();
            }
            ToGuest::Verdict { id, refusal } => {
                let waiting = lock(&self.sandbox.verdicts).remove(&id);
                let is_delivered = match waiting {
                    Some(waiting) => waiting.send(refusal).is_ok(),
                    None => false,
                };
                if !is_delivered {
                    self.sandbox.send(&[FromGuest::Connected { id, succeeded: false }]);
                }
            }
            ToGuest::OpenSockets { id, .. } => self.sandbox.send(&[FromGuest::Sockets { id, count: 0 }]),
            // A pause needs nothing here, because the supervisor stops this process with a signal.
            _ => {}
        }
    }

    /// Calls `act` on the process of a running job, and interrupts the runner if the process has ended.
    fn with_process(&self, id: u32, act: impl FnOnce(&Process)) {
        let Some(process) = lock(&self.running).get(&id).cloned() else { return };
        act(&process);
        if process.check_running().is_err() {
            self.runner.interrupt();
        }
    }

    fn start(&self, id: u32, job: Job) {
        let process = Process::new(&self.sandbox, id, job.stdio.merged);
        let runner = self.runner.clone();
        let running = self.running.clone();
        let max_commands = self.sandbox.config.most_commands;
        let has_room = (lock(&running).len() as u64) < max_commands;
        lock(&running).insert(id, process.clone());
        let task = move |mark_idle: &dyn Fn()| {
            process.perform(job, &*runner, || {
                lock(&running).remove(&id);
                mark_idle();
            })
        };
        let started = if has_room {
            self.workers.start(task).cannot("start the command")
        } else {
            Err(Error::new(format!("the sandbox is running {max_commands} commands already"))
                .with_kind(ErrorKind::TooMany)
                .fix("wait, or raise --pids"))
        };
        if let Err(error) = started {
            lock(&self.running).remove(&id);
            self.sandbox.send(&[FromGuest::Refused { job: id, error }]);
        }
    }
}
