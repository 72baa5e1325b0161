//! Controls a thread that this process traces with ptrace(2).

use nix::sys::ptrace::{self, Options};
use rustix::process::Pid;

use crate::sys;

/// Whether a tracer can have an interrupted call made again. On arm64 the kernel has settled how such a call
/// ends before the tracer is asked.
pub const CAN_RESTART_CALLS: bool = cfg!(target_arch = "x86_64");
/// The kernel's `-ERESTARTNOINTR`: a call with this result is made again after any signal handler.
pub(crate) const ALWAYS_RESTART: i32 = -513;

const FOLLOW_CHILDREN: Options = Options::PTRACE_O_TRACECLONE
    .union(Options::PTRACE_O_TRACEFORK)
    .union(Options::PTRACE_O_TRACEVFORK)
    .union(Options::PTRACE_O_TRACEEXEC);

/// A call that a signal has interrupted, and that fails with EINTR unless its handler has `SA_RESTART`.
pub struct InterruptedCall {
    pub number: libc::c_long,
    pub first_argument: u64,
}

/// A traced thread. Every method but `seize` and `interrupt` needs the thread to be stopped, and does nothing
/// if it has been killed meanwhile.
#[derive(Clone, Copy)]
pub struct Tracee(pub Pid);

impl Tracee {
    fn id(self) -> nix::unistd::Pid {
        nix::unistd::Pid::from_raw(self.0.as_raw_pid())
    }

    /// Starts to trace the thread. Returns false if it has a tracer already.
    pub fn seize(self, follows_children: bool) -> bool {
        let options = if follows_children { FOLLOW_CHILDREN } else { Options::PTRACE_O_TRACEEXEC };
        ptrace::seize(self.id(), options).is_ok()
    }

    /// Also traces the threads and processes that the thread makes from now on.
    pub fn follow_children(self) {
        let _ = ptrace::setoptions(self.id(), FOLLOW_CHILDREN);
    }

    /// Makes the thread stop soon. Returns false if this process is not its tracer.
    pub fn interrupt(self) -> bool {
        ptrace::interrupt(self.id()).is_ok()
    }

    /// Lets the thread run, and delivers `signal` unless that is 0.
    pub fn resume(self, signal: i32) {
        sys::resume_tracee(sys::Resumption::Continue, self.0, signal);
    }

    /// Ends the tracing, lets the thread run, and delivers `signal` unless that is 0.
    pub fn detach(self, signal: i32) {
        sys::resume_tracee(sys::Resumption::Detach, self.0, signal);
    }

    /// Leaves the thread stopped, as job control has asked, until SIGCONT comes.
    pub fn wait_for_continue(self) {
        sys::resume_tracee(sys::Resumption::Listen, self.0, 0);
    }

    /// Returns the id that the thread had before its `exec`. A thread that runs a program takes the id of its
    /// process.
    pub fn former_id(self) -> Option<Pid> {
        Pid::from_raw(ptrace::getevent(self.id()).ok()? as i32)
    }

    /// Has the call that a signal interrupted made again, if `should_restart` agrees. The thread must have
    /// stopped for that signal.
    #[cfg(target_arch = "x86_64")]
    pub fn restart_call_if(self, should_restart: impl FnOnce(InterruptedCall) -> bool) {
        /// The kernel's `-ERESTARTSYS`.
        const RESTART_IF_ASKED: i64 = -512;
        let Ok(mut registers) = ptrace::getregs(self.id()) else { return };
        let call = InterruptedCall { number: registers.orig_rax as i64, first_argument: registers.rdi };
        if registers.rax as i64 == RESTART_IF_ASKED && should_restart(call) {
            registers.rax = i64::from(ALWAYS_RESTART) as u64;
            let _ = ptrace::setregs(self.id(), registers);
        }
    }

    /// Does nothing on this architecture: see [`CAN_RESTART_CALLS`].
    #[cfg(not(target_arch = "x86_64"))]
    pub fn restart_call_if(self, _should_restart: impl FnOnce(InterruptedCall) -> bool) {}
}
