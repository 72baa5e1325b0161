//! Runs a job in a [`Process`], and reports its start, the commands that it runs and its end to the supervisor.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gabion_base::{Context, Error, ErrorKind};
use gabion_guest::protocol::{Exec, FromGuest, Job, MAX_ARGUMENT_BYTES, Status, Work};

use crate::files::FinalLink;
use crate::{Command, Outcome, Process, Runner, calls, copy};

impl Process {
    /// Records in the log a command that this process is about to run.
    pub fn record_child(&self, argv: &[OsString]) {
        self.sandbox.send(&[exec_record(self.sandbox.allocate_id(), self.pid, argv, Path::new(""))]);
    }

    /// Runs `job`, and reports its start and its end to the supervisor. `on_finish` is called just before the
    /// end is reported.
    pub fn perform(self: &Arc<Self>, job: Job, runner: &dyn Runner, on_finish: impl FnOnce()) {
        let outcome = self.run_job(job, runner);
        let input_read = self.input_read();
        let mut messages = Vec::new();
        let status = match (self.end_signal(), outcome) {
            (Some(signal), _) => Status::Signalled(signal),
            (None, Ok(code)) => Status::Exited(code),
            (None, Err((code, error))) => {
                messages.push(FromGuest::Failed { job: self.job, code, error });
                Status::Exited(code)
            }
        };
        on_finish();
        messages.push(FromGuest::Exited { job: self.job, status, input_read, orphans: 0 });
        if self.is_in_lasting_sandbox() {
            messages.push(FromGuest::Spent { job: self.job });
        }
        self.sandbox.send(&messages);
    }

    fn run_job(self: &Arc<Self>, job: Job, runner: &dyn Runner) -> Outcome {
        let Job { work, environment, directory, .. } = job;
        if let Err(error) =
            self.files().stat(&directory.join("."), FinalLink::Follow).cannot_on("enter", &directory)
        {
            return Err((
                125,
                error.with_kind(ErrorKind::BadDirectory).fix("give -w a directory that the sandbox has"),
            ));
        }
        let mut messages = vec![FromGuest::Started { job: self.job, pid: self.pid }];
        if let Work::Program(argv) = &work {
            messages.push(exec_record(self.pid, 1, argv, &directory));
        }
        self.sandbox.send(&messages);
        let result = match work {
            Work::Program(argv) if argv.is_empty() => Err(Error::new("there is no command to run")),
            Work::Program(argv) => return runner.run(self, Command { argv, environment, directory }),
            Work::Send(path) => copy::send(self, &directory, &path),
            Work::Receive(path, name) => copy::receive(self, &directory, &path, &name),
            Work::Call(call) => calls::answer(self, &call).cannot("answer a file call"),
        };
        match result {
            Ok(()) => Ok(0),
            Err(error) => Err((125, error)),
        }
    }
}

/// Returns the message that logs a command, with as many of its arguments as fit in [`MAX_ARGUMENT_BYTES`].
fn exec_record(pid: u32, parent: u32, argv: &[OsString], directory: &Path) -> FromGuest {
    let mut kept = Vec::new();
    let mut size = 0;
    for argument in argv {
        size += argument.len() + size_of::<u64>();
        if size > MAX_ARGUMENT_BYTES {
            break;
        }
        kept.push(argument.clone());
    }
    let program = kept.first().map(PathBuf::from).unwrap_or_default();
    let truncated = kept.len() < argv.len();
    FromGuest::Exec(Exec { pid, parent, program, argv: kept, truncated, directory: directory.to_owned() })
}
