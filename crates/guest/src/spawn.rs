//! Starts a job's first process.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use gabion_base::accounts::Account;
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, text};
use gabion_jail::seccomp::{self, Listener};
use gabion_jail::{Confinement, Kernel, sys};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions, WaitStatus};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::protocol::{FIRST_JOB, Job, Status, Work};
use crate::streams::Ends;
use crate::{calls, files, processes, user};

/// gVisor cannot open `/dev/tty`, so there it is a link to this descriptor.
pub const OWN_TERMINAL: i32 = 200;

/// What every job starts with.
#[derive(Clone, Copy)]
pub struct Inheritance {
    pub confinement: Confinement,
    pub descriptors: Rlimit,
}

/// What the guest's children tell it.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// Comes with the listener for the command's audited calls.
    Filtered {
        pid: u32,
    },
    Failed {
        code: u8,
        error: Error,
    },
    Stopped,
    Ended(Status),
}

pub fn status_of(status: WaitStatus) -> Option<Status> {
    let exited = status.exit_status().map(|code| Status::Exited(code as u8));
    exited.or(status.terminating_signal().map(|signal| Status::Signalled(signal as u8)))
}

/// Returns the guest's own child, and the channel of [`Progress`].
pub fn spawn(id: u32, job: &Job, ends: Ends, inheritance: Inheritance) -> Result<(Pid, Channel)> {
    const MAX_FRAME: usize = 1 << 20;
    let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
    if let Some(child) = sys::fork(UnshareFlags::empty()).cannot("start the command")? {
        return Ok((child, Channel::new(ours, MAX_FRAME)));
    }
    let mut progress = Channel::new(theirs, MAX_FRAME);
    let (code, error) = match (prepare(id, job, ends, inheritance, &mut progress), &job.work) {
        (Err(error), _) => (125, error),
        (Ok(account), Work::Program(argv)) => {
            match be_audited(inheritance, account.as_ref(), &mut progress) {
                Ok(()) => exec(
                    argv,
                    &user::variables(account.as_ref()).chain(job.environment.clone()).collect::<Vec<_>>(),
                    account.is_some(),
                ),
                Err(error) => (125, error),
            }
        }
        (Ok(account), Work::Send(path)) => copy(progress, inheritance, account, || files::send(path)),
        (Ok(account), Work::Receive(path, name)) => copy(progress, inheritance, account, || {
            files::receive(path, Some(name.as_os_str()).filter(|name| !name.is_empty()))
        }),
        (Ok(account), Work::Call(call)) => {
            let root = Account::find("", &[], &[]).ok();
            copy(progress, inheritance, root, || {
                calls::answer(call, account.as_ref()).cannot("answer a file call")
            })
        }
    };
    let _ = progress.send(&Progress::Failed { code, error });
    sys::exit(code.into())
}

/// The workload chooses where its links lead, so this keeps nothing of the guest's for them to lead to.
fn copy(
    progress: Channel,
    inheritance: Inheritance,
    account: Option<Account>,
    work: impl FnOnce() -> Result<()>,
) -> ! {
    sys::stripped(progress, |mut progress| {
        let Err(error) = inheritance
            .confinement
            .become_user(account.as_ref())
            .cannot("drop capabilities")
            .and_then(|()| work())
        else {
            return 0;
        };
        let _ = progress.send(&Progress::Failed { code: 125, error });
        125
    })
}

fn prepare(
    id: u32,
    job: &Job,
    ends: Ends,
    inheritance: Inheritance,
    progress: &mut Channel,
) -> Result<Option<Account>> {
    process::setsid().cannot("start a session")?;
    let account =
        job.user.as_deref().map(|user| user::find(user, inheritance.confinement.users)).transpose()?;
    account.iter().for_each(|account| user::hand_over(&ends, account));
    if id != FIRST_JOB {
        processes::mark_self(id, inheritance.confinement.kernel)
            .and_then(|()| process::setrlimit(Resource::Nofile, inheritance.descriptors))
            .cannot("set resource limits")?;
    }
    if let Some(terminal) = &ends.terminal {
        lead_session(terminal, progress).cannot("give the command its terminal")?;
        if inheritance.confinement.kernel == Kernel::Gvisor {
            let kept = rustix::io::fcntl_dupfd_cloexec(terminal, OWN_TERMINAL);
            let _ = kept.and_then(|kept| {
                rustix::io::fcntl_setfd(&kept, rustix::io::FdFlags::empty()).map(|()| std::mem::forget(kept))
            });
        }
    }
    let [stdin, stdout, stderr] = &ends.standard;
    rustix::stdio::dup2_stdin(stdin)
        .and_then(|()| rustix::stdio::dup2_stdout(stdout))
        .and_then(|()| rustix::stdio::dup2_stderr(stderr))
        .cannot("connect the command's streams")?;
    let home = account.as_ref().and_then(|account| account.home.as_deref()).filter(|home| home.is_dir());
    let in_home = job.directory.strip_prefix("~").map(|rest| home.unwrap_or("/".as_ref()).join(rest));
    let directory = in_home.as_ref().unwrap_or(&job.directory);
    process::chdir(directory)
        .cannot_on("enter", directory)
        .map_err(|error| error.fix("give -w a directory that the sandbox has"))?;
    SigSet::empty().thread_set_mask().cannot("unblock signals").map(|()| account)
}

fn be_audited(inheritance: Inheritance, account: Option<&Account>, progress: &mut Channel) -> Result<()> {
    let listener = match inheritance.confinement.kernel {
        // Its trace points take the listener's place.
        Kernel::Gvisor => seccomp::restrict_unaudited(inheritance.confinement).map(|()| Vec::new()),
        _ => Listener::install(inheritance.confinement).map(|listener| vec![listener.0]),
    };
    let listener = listener.cannot("install the audit filter")?;
    inheritance.confinement.become_user(account).cannot("become the command's user")?;
    // The guest audits this `exec` like any other, so it must be able to read its arguments.
    process::set_dumpable_behavior(process::DumpableBehavior::Dumpable).cannot("be audited")?;
    // When memory runs out, the kernel should pick the workload, and not the guest or the user's programs.
    std::fs::write("/proc/self/oom_score_adj", "1000").cannot("set the out-of-memory score")?;
    let pid = process::getpid().as_raw_nonzero().get() as u32;
    progress.send_with(&Progress::Filtered { pid }, listener).cannot("reach the guest")
}

/// Forks, and returns in the child alone. The parent stays as a shell would: the kernel ignores Ctrl-Z
/// for a process group that has no parent in its session.
fn lead_session(terminal: &OwnedFd, progress: &mut Channel) -> io::Result<()> {
    process::ioctl_tiocsctty(terminal)?;
    (SigSet::from(Signal::SIGTTOU) | Signal::SIGHUP).thread_block()?;
    let Some(command) = sys::fork(UnshareFlags::empty())? else {
        process::setpgid(None, None)?;
        return Ok(rustix::termios::tcsetpgrp(terminal, process::getpid())?);
    };
    sys::detached(progress, |progress| {
        while let Ok(Some((_, status))) = process::waitpid(Some(command), WaitOptions::UNTRACED) {
            // The exit of a session's leader hangs up on the foreground, where background jobs of a script are.
            if let Some(Ok(terminal)) = status_of(status).map(|_| std::fs::File::open("/dev/tty")) {
                let _ = rustix::termios::tcsetpgrp(terminal, process::getpid());
            }
            let _ = progress.send(&status_of(status).map_or(Progress::Stopped, Progress::Ended));
        }
        0
    })
}

/// Returns only on failure, with the status that a shell would give.
fn exec(argv: &[OsString], environment: &[OsString], is_in_image: bool) -> (u8, Error) {
    let Some((program, arguments)) = argv.split_first() else {
        return (125, Error::new("there is no command to run"));
    };
    let variables = environment.iter().filter_map(|entry| gabion_base::text::assignment(entry));
    let cause = std::process::Command::new(program).args(arguments).env_clear().envs(variables).exec();
    let name = text::escape(program.as_bytes());
    if cause.kind() != ErrorKind::NotFound {
        return (126, Error::cannot(&format!("run {name}"), &cause));
    }
    let error = if std::path::Path::new(program).is_file() && name.contains('/') {
        Error::new(format!("{name}: its interpreter was not found")).fix("check its #! line")
    } else {
        Error::new(format!("{name}: command not found")).fix(
            match name.find([' ', '=']).map(|at| &name[at..=at]) {
                Some(" ") => "give the words apart, or use: sh -c '...'",
                Some(_) => "set a variable with -e NAME=VALUE, before the command",
                None if is_in_image => "install it in the image, or give its whole path",
                None => "if the host has it, `gabion why PATH` says how to show it to the sandbox",
            },
        )
    };
    (127, error)
}
