//! Controls a thread that this process traces with ptrace(2).

use nix::sys::ptrace::{self, Options};
use rustix::process::Pid;

use crate::sys;

/// Whether a tracer can have an interrupted call made again. On arm64 the kernel has settled how such a call
/// ends before the tracer is asked.
pub const CAN_RESTART_CALLS: bool = cfg!(target_arch = "x86_64");
/// The kernel's `-ERESTARTNOINTR`: a call with this result is made again after any signal handler.
pub(crate) const ALWAYS_RESTART: i32 = -513;

/// The signal that `wait` reports for a stop at the entry or the exit of a call.
pub const CALL_STOP_SIGNAL: i32 = libc::SIGTRAP | 0x80;

const FOLLOW_CHILDREN: Options = Options::PTRACE_O_TRACECLONE
    .union(Options::PTRACE_O_TRACESYSGOOD)
    .union(Options::PTRACE_O_TRACEFORK)
    .union(Options::PTRACE_O_TRACEVFORK)
    .union(Options::PTRACE_O_TRACEEXEC);

/// A call that a signal has interrupted, and that fails with EINTR unless its handler has `SA_RESTART`.
pub struct InterruptedCall {
    pub number: libc::c_long,
    pub first_argument: u64,
}

/// Where in a call a thread has stopped.
pub enum CallStop {
    /// The call is about to be made, with these as its first arguments.
    Entry { number: libc::c_long, arguments: [u64; 2] },
    /// The call has been made. A negative result is an error number.
    Exit { result: i64 },
}

/// A write that was cut short, and of which the thread has been set to write the rest. It has the registers that the
/// thread had when the first part returned.
pub struct UnfinishedWrite(#[cfg(target_arch = "x86_64")] libc::user_regs_struct);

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

    /// Like [`Self::resume`], and the thread stops at the next entry or exit of a call. Its children must be followed.
    pub fn resume_to_next_call(self, signal: i32) {
        sys::resume_tracee(sys::Resumption::ToNextCall, self.0, signal);
    }

    /// Describes a stop that has [`CALL_STOP_SIGNAL`].
    pub fn call_stop(self) -> Option<CallStop> {
        const ENTRY: u8 = 1;
        const EXIT: u8 = 2;
        let [header, _instruction, _stack, value, first, second] = sys::call_info(self.0).ok()?;
        match header.to_ne_bytes()[0] {
            ENTRY => Some(CallStop::Entry { number: value as libc::c_long, arguments: [first, second] }),
            EXIT => Some(CallStop::Exit { result: value as i64 }),
            _ => None,
        }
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

    /// Makes the thread go on with a call that has returned early because of a signal which it ignores. The thread must
    /// have stopped for that signal. A write that is returned has to be given to [`Self::end_write`].
    #[cfg(target_arch = "x86_64")]
    pub fn undo_interruption(self) -> Option<UnfinishedWrite> {
        /// The kernel's `-ERESTARTNOHAND`: the call is made again, unless some handler runs first.
        const RESTART_UNLESS_HANDLED: i64 = -514;
        /// The length of the instruction `syscall`.
        const INSTRUCTION_LENGTH: u64 = 2;
        let original = ptrace::getregs(self.id()).ok()?;
        let mut registers = original;
        let number = original.orig_rax as i64;
        let result = original.rax as i64;
        // The kernel restarts most calls by itself. signal(7) lists those that it does not, such as `epoll_wait`.
        if result == -i64::from(libc::EINTR) && number >= 0 && number != libc::SYS_close {
            registers.rax = RESTART_UNLESS_HANDLED as u64;
            let _ = ptrace::setregs(self.id(), registers);
            return None;
        }
        let is_write = number == libc::SYS_write || number == libc::SYS_sendto;
        if !is_write || result <= 0 || original.rax >= original.rdx {
            return None;
        }
        // Both calls have their buffer in `rsi`, and its length in `rdx`.
        registers.rsi = original.rsi.wrapping_add(original.rax);
        registers.rdx = original.rdx - original.rax;
        registers.rax = original.orig_rax;
        registers.rip = original.rip.wrapping_sub(INSTRUCTION_LENGTH);
        ptrace::setregs(self.id(), registers).ok()?;
        Some(UnfinishedWrite(original))
    }

    /// Makes the two parts of a write look like one call. `result` is that of the second part.
    #[cfg(target_arch = "x86_64")]
    pub fn end_write(self, write: UnfinishedWrite, result: i64) {
        let mut registers = write.0;
        registers.rax += result.max(0) as u64;
        let _ = ptrace::setregs(self.id(), registers);
    }

    /// Does nothing on this architecture: see [`CAN_RESTART_CALLS`].
    #[cfg(not(target_arch = "x86_64"))]
    pub fn undo_interruption(self) -> Option<UnfinishedWrite> {
        None
    }

    /// Does nothing on this architecture, where no write is ever continued.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn end_write(self, _write: UnfinishedWrite, _result: i64) {}
}
