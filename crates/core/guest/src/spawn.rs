//! Starts a job's first process.
//!
//! The guest forks a child, which sets itself up and reports to the guest as it goes. For a program, the
//! child then installs the workload's filter, drops the guest's privileges and calls `exec`. For work on
//! files, it drops them and does the work itself.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;

use gabion_base::accounts::Account;
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, ErrorKind, Result, text};
use gabion_jail::seccomp::{self, Listener};
use gabion_jail::{Confinement, Kernel, sys};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions, WaitStatus};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::protocol::{FIRST_JOB, Job, Status, Work};
use crate::streams::CommandStreams;
use crate::{calls, copy, processes, user};

/// gVisor cannot open `/dev/tty`, so there that path is a link to this descriptor.
pub const GVISOR_TERMINAL_FD: i32 = 200;

/// The exit status of a job that failed in Gabion's own code. The next two are those that a shell gives.
const GABION_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The settings that every job starts with.
#[derive(Clone, Copy)]
pub struct JobSettings {
    pub confinement: Confinement,
    /// The limit on open descriptors as the caller had it, before the guest raised its own.
    pub descriptor_limit: Rlimit,
}

/// A message to the guest from the child that it forked for a job.
#[derive(Serialize, Deserialize)]
pub enum ChildEvent {
    /// The command has its filter. This comes with the listener for its audited calls, except on gVisor.
    Filtered { pid: u32 },
    /// The job could not be run, and exits with `code`.
    Failed { code: u8, error: Error },
    /// The leader of a terminal's session has seen the command stop.
    Stopped,
    /// The leader of a terminal's session has seen the command end.
    Ended(Status),
}

/// Returns how a process ended, or `None` if it has only stopped.
pub fn exit_status_of(status: WaitStatus) -> Option<Status> {
    match status.exit_status() {
        Some(code) => Some(Status::Exited(code as u8)),
        None => status.terminating_signal().map(|signal| Status::Signalled(signal as u8)),
    }
}

/// Forks the child for job `id`. Returns its process id, and the channel on which it sends each
/// [`ChildEvent`].
pub fn spawn(id: u32, job: &Job, streams: CommandStreams, settings: JobSettings) -> Result<(Pid, Channel)> {
    const MAX_FRAME: usize = 1 << 20;
    let (guest_end, child_end) = UnixStream::pair().cannot("make a socket pair")?;
    if let Some(child) = sys::fork(UnshareFlags::empty()).cannot("start the command")? {
        return Ok((child, Channel::new(guest_end, MAX_FRAME)));
    }
    run_child(id, job, streams, settings, Channel::new(child_end, MAX_FRAME))
}

fn run_child(id: u32, job: &Job, streams: CommandStreams, settings: JobSettings, mut guest: Channel) -> ! {
    let confinement = settings.confinement;
    let account = match set_up_process(id, job, streams, settings, &mut guest) {
        Ok(account) => account,
        Err(error) => fail(&mut guest, GABION_FAILED, error),
    };
    let account = account.as_ref();
    match &job.work {
        Work::Program(argv) => {
            if let Err(error) = confine_for_exec(confinement, account, &mut guest) {
                fail(&mut guest, GABION_FAILED, error);
            }
            // The job's own variables come later, so they replace the account's.
            let mut environment = account.map(user::environment_of).unwrap_or_default();
            environment.extend_from_slice(&job.environment);
            let (code, error) = exec(argv, &environment, account.is_some());
            fail(&mut guest, code, error)
        }
        Work::Send(path) => run_file_work(guest, confinement, account, || copy::send(path)),
        Work::Receive(path, name) => run_file_work(guest, confinement, account, || copy::receive(path, name)),
        Work::Call(call) => {
            let root = Account::find("", &[], &[]).ok();
            run_file_work(guest, confinement, root.as_ref(), || {
                calls::answer(call, account).cannot("answer a file call")
            })
        }
    }
}

/// Tells the guest why the job failed, and exits.
fn fail(guest: &mut Channel, code: u8, error: Error) -> ! {
    let _ = guest.send(&ChildEvent::Failed { code, error });
    sys::exit(code.into())
}

/// Does `work` as `account`, and exits.
fn run_file_work(
    guest: Channel,
    confinement: Confinement,
    account: Option<&Account>,
    work: impl FnOnce() -> Result<()>,
) -> ! {
    // The guest's descriptors are closed first. The workload chooses where its links lead, so nothing of the
    // guest's must be left for them to lead to.
    sys::run_with_one_descriptor(guest, |mut guest| {
        if let Err(error) = confinement.become_user(account).cannot("drop capabilities") {
            fail(&mut guest, GABION_FAILED, error);
        }
        if let Err(error) = work() {
            fail(&mut guest, GABION_FAILED, error);
        }
        0
    })
}

/// Gives the child its session, limits, streams and directory. Returns the account of the job's user, if it
/// names one.
fn set_up_process(
    id: u32,
    job: &Job,
    streams: CommandStreams,
    settings: JobSettings,
    guest: &mut Channel,
) -> Result<Option<Account>> {
    let kernel = settings.confinement.kernel;
    // The session comes first, because only a session's leader can take a controlling terminal.
    process::setsid().cannot("start a session")?;
    // The streams are granted now, while this process still has the right to change their owner.
    let mut account = None;
    if let Some(name) = &job.user {
        let found = user::find_account(name, settings.confinement.users)?;
        user::grant_streams(&streams.standard, &found);
        account = Some(found);
    }
    // The mark comes before any further fork, so that every process of the job has it. The first job needs
    // none, since the sandbox ends with it, and it was forked before the guest raised its limit.
    if id != FIRST_JOB {
        processes::mark_self(id, kernel).cannot("set resource limits")?;
        process::setrlimit(Resource::Nofile, settings.descriptor_limit).cannot("set resource limits")?;
    }
    if let Some(terminal) = &streams.terminal {
        fork_under_session_leader(terminal, guest).cannot("give the command its terminal")?;
        if kernel == Kernel::Gvisor {
            let _ = keep_terminal_across_exec(terminal);
        }
    }
    set_standard_streams(&streams.standard).cannot("connect the command's streams")?;
    enter_directory(&job.directory, account.as_ref())?;
    // `exec` would keep the signals blocked that the guest and the session's leader have blocked.
    SigSet::empty().thread_set_mask().cannot("unblock signals")?;
    Ok(account)
}

/// Leaves a copy of the terminal open at [`GVISOR_TERMINAL_FD`].
fn keep_terminal_across_exec(terminal: &OwnedFd) -> rustix::io::Result<()> {
    let copy = rustix::io::fcntl_dupfd_cloexec(terminal, GVISOR_TERMINAL_FD)?;
    rustix::io::fcntl_setfd(&copy, rustix::io::FdFlags::empty())?;
    std::mem::forget(copy);
    Ok(())
}

fn set_standard_streams(streams: &[OwnedFd; 3]) -> rustix::io::Result<()> {
    let [stdin, stdout, stderr] = streams;
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)
}

/// Changes to `directory`. A leading `~` stands for the account's home, or for `/` if there is no such
/// directory.
fn enter_directory(directory: &Path, account: Option<&Account>) -> Result<()> {
    let home = match account.and_then(|account| account.home.as_deref()) {
        Some(home) if home.is_dir() => home,
        _ => Path::new("/"),
    };
    let expanded = directory.strip_prefix("~").map(|rest| home.join(rest));
    let directory = expanded.as_deref().unwrap_or(directory);
    process::chdir(directory).cannot_on("enter", directory).map_err(|error| {
        error.with_kind(ErrorKind::BadDirectory).fix("give -w a directory that the sandbox has")
    })
}

/// Installs the workload's filter, drops the guest's privileges, and sends the guest the filter's listener.
fn confine_for_exec(confinement: Confinement, account: Option<&Account>, guest: &mut Channel) -> Result<()> {
    // The filter comes first, because in an image installing it takes a capability that the next step drops.
    let mut descriptors = Vec::new();
    if confinement.kernel == Kernel::Gvisor {
        // gVisor's trace points take the listener's place.
        seccomp::restrict_unaudited(confinement).cannot("install the audit filter")?;
    } else {
        let listener = Listener::install(confinement).cannot("install the audit filter")?;
        descriptors.push(listener.0);
    }
    confinement.become_user(account).cannot("become the command's user")?;
    // The guest audits the coming `exec` like any other, so it must be able to read its arguments. This
    // follows the change of user, which would reset it.
    process::set_dumpable_behavior(process::DumpableBehavior::Dumpable).cannot("be audited")?;
    // When memory runs out, the kernel should pick the workload, and not the guest or the user's programs.
    // Only a dumpable process owns this file.
    std::fs::write("/proc/self/oom_score_adj", "1000").cannot("set the out-of-memory score")?;
    // The listener leaves before `exec`, which waits for an answer from whoever has it.
    let pid = process::getpid().as_raw_nonzero().get() as u32;
    guest.send_with(&ChildEvent::Filtered { pid }, descriptors).cannot("reach the guest")
}

/// Takes the terminal and forks. This returns only in the child, which is then the foreground process group.
///
/// The parent stays as the session's leader, as a shell would, because the kernel ignores Ctrl-Z for a
/// process group that has no parent in its session.
fn fork_under_session_leader(terminal: &OwnedFd, guest: &mut Channel) -> io::Result<()> {
    process::ioctl_tiocsctty(terminal)?;
    // A background process that sets the foreground group gets SIGTTOU, and the leader must outlive a hangup.
    (SigSet::from(Signal::SIGTTOU) | Signal::SIGHUP).thread_block()?;
    let Some(command) = sys::fork(UnshareFlags::empty())? else {
        process::setpgid(None, None)?;
        return Ok(rustix::termios::tcsetpgrp(terminal, process::getpid())?);
    };
    sys::run_detached(guest, |guest| {
        lead_session(command, guest);
        0
    })
}

/// Tells the guest each time that `command` stops, until it has ended.
fn lead_session(command: Pid, guest: &mut Channel) {
    while let Ok(Some((_, status))) = process::waitpid(Some(command), WaitOptions::UNTRACED) {
        let Some(status) = exit_status_of(status) else {
            let _ = guest.send(&ChildEvent::Stopped);
            continue;
        };
        // The exit of a session's leader hangs up on the foreground group, where the background jobs of a
        // script are. So the leader first takes the foreground itself.
        if let Ok(terminal) = std::fs::File::open("/dev/tty") {
            let _ = rustix::termios::tcsetpgrp(terminal, process::getpid());
        }
        let _ = guest.send(&ChildEvent::Ended(status));
    }
}

/// Runs the program. This returns only on failure, with the exit status that a shell would give.
fn exec(argv: &[OsString], environment: &[OsString], is_in_image: bool) -> (u8, Error) {
    let Some((program, arguments)) = argv.split_first() else {
        return (GABION_FAILED, Error::new("there is no command to run"));
    };
    let variables = environment.iter().filter_map(|entry| text::assignment(entry));
    let cause = std::process::Command::new(program).args(arguments).env_clear().envs(variables).exec();
    let name = text::escape(program.as_bytes());
    if cause.kind() != io::ErrorKind::NotFound {
        return (CANNOT_RUN, Error::cannot(&format!("run {name}"), &cause));
    }
    if Path::new(program).is_file() && name.contains('/') {
        return (
            NOT_FOUND,
            Error::new(format!("{name}: its interpreter was not found")).fix("check its #! line"),
        );
    }
    let fix = match name.chars().find(|character| [' ', '='].contains(character)) {
        Some(' ') => "give the words apart, or use: sh -c '...'",
        Some(_) => "set a variable with -e NAME=VALUE, before the command",
        None if is_in_image => "install it in the image, or give its whole path",
        None => "if the host has it, `gabion why PATH` says how to show it to the sandbox",
    };
    (NOT_FOUND, Error::new(format!("{name}: command not found")).fix(fix))
}
