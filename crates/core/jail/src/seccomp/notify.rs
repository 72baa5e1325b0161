//! Receives and answers the workload's audited calls, which wait for PID 1 as seccomp_unotify(2) describes.
//!
//! Another thread can change what a call's pointers lead to at any moment. So a call may be recorded, refused
//! or served, but never granted anything on the basis of that memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;

use super::{bpf, rules};
use crate::{Confinement, sys};

/// A directory descriptor of the caller, and the address of a path relative to it.
type PathAt = (i32, u64);

/// An audited call, with the arguments that matter. An address is one in the caller's memory.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// `execve` or `execveat`.
    Exec { program: PathAt, argv: u64 },
    /// `rename`, `renameat` or `renameat2`.
    Rename { from: PathAt, to: PathAt, flags: u32 },
    /// `connect`.
    Connect { fd: i32, address: u64, length: u32 },
    /// `link`, or `linkat` on an architecture that has no other.
    Link { from: PathAt },
    /// `sched_getaffinity`, which is audited only where the limit on CPU is worth fewer cores than there are.
    ReadAffinity { thread: i32, size: u32, buffer: u64 },
    /// `unlinkat`, which is audited only around gVisor.
    Unlink { entry: PathAt, flags: u32 },
    /// `fgetxattr`, which is audited only around gVisor.
    ReadAttribute { fd: i32 },
    /// `fallocate`.
    Allocate { fd: i32, mode: i32, length: u64 },
    /// `rt_sigaction`, with the address of the new action.
    SetSignalAction { action: u64 },
    /// `kill` or one of its relatives.
    SendSignal { receiver: Receiver, signal: i32 },
    /// `setitimer` or `timer_settime`.
    SetTimer(Timer),
    /// A `ptrace` that would give `thread` a tracer.
    StartTracing { thread: u32 },
}

/// A timer that is about to be set.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    /// The address of the timer's interval and its first delay, each in seconds and in a smaller unit.
    pub setting: u64,
    /// The signal that the timer sends. It is known only for the timers of `setitimer`.
    pub signal: Option<i32>,
}

/// Whom a signal is for.
#[derive(Clone, Copy, Debug)]
pub enum Receiver {
    /// A number as `kill` takes it: a process, 0 for the caller's group, -1 for everyone, or minus a group.
    Number(i32),
    Thread(i32),
    /// A pidfd of the caller's.
    Descriptor(i32),
}

/// A call that waits for its [`Answer`].
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    /// The kernel's id for this notification, which the answer has to name.
    pub id: u64,
    /// The thread that made the call.
    pub thread: u32,
    pub call: Call,
}

/// What becomes of an audited call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The kernel runs the call, behind all the other walls.
    Continue,
    /// The call is not run, and returns this result.
    Return(Result<(), Errno>),
    /// The call is not run, and returns this number.
    Value(u32),
    /// The caller makes the call again. That works only if it has a signal or a tracer's interruption
    /// pending.
    Restart,
}

/// The descriptor on which the audited calls of one filter arrive.
pub struct Listener(pub OwnedFd);

impl Listener {
    /// Filters the calling process and all that it starts. Another process must take the listener.
    pub fn install(confinement: Confinement) -> io::Result<Self> {
        sys::install_notifying_filter(&bpf::compile(&rules::audited(confinement))).map(Self)
    }

    /// Does the same as [`Self::install`] for runsc, which has allow-lists of its own.
    pub fn install_around_gvisor(confinement: Confinement, audits_unlink: bool) -> io::Result<Self> {
        sys::install_notifying_filter(&bpf::compile(&rules::around_gvisor(confinement, audits_unlink)))
            .map(Self)
    }

    /// Takes the next call. Returns `None` if its caller was interrupted or killed first.
    pub fn receive(&self) -> Option<Notification> {
        let notification = sys::receive_notification(self.0.as_fd()).ok()?;
        let [first, second, third, fourth, fifth, _] = notification.data.args;
        let rename_at =
            |flags| Call::Rename { from: (first as i32, second), to: (third as i32, fourth), flags };
        let send = |receiver, signal: u64| Call::SendSignal { receiver, signal: signal as i32 };
        let call = match libc::c_long::from(notification.data.nr) {
            libc::SYS_execve => Call::Exec { program: (libc::AT_FDCWD, first), argv: second },
            libc::SYS_execveat => Call::Exec { program: (first as i32, second), argv: third },
            libc::SYS_connect => Call::Connect { fd: first as i32, address: second, length: third as u32 },
            libc::SYS_fallocate => Call::Allocate { fd: first as i32, mode: second as i32, length: fourth },
            #[cfg(target_arch = "x86_64")]
            libc::SYS_link => Call::Link { from: (libc::AT_FDCWD, first) },
            libc::SYS_linkat => Call::Link { from: (first as i32, second) },
            libc::SYS_sched_getaffinity => {
                Call::ReadAffinity { thread: first as i32, size: second as u32, buffer: third }
            }
            libc::SYS_unlinkat => Call::Unlink { entry: (first as i32, second), flags: third as u32 },
            libc::SYS_fgetxattr => Call::ReadAttribute { fd: first as i32 },
            libc::SYS_rt_sigaction => Call::SetSignalAction { action: second },
            libc::SYS_kill | libc::SYS_rt_sigqueueinfo => send(Receiver::Number(first as i32), second),
            libc::SYS_tkill => send(Receiver::Thread(first as i32), second),
            libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => send(Receiver::Thread(second as i32), third),
            libc::SYS_setitimer => {
                let signal = [libc::SIGALRM, libc::SIGVTALRM, libc::SIGPROF].get(first as usize).copied();
                Call::SetTimer(Timer { setting: second, signal })
            }
            libc::SYS_timer_settime => Call::SetTimer(Timer { setting: third, signal: None }),
            libc::SYS_pidfd_send_signal => send(Receiver::Descriptor(first as i32), second),
            libc::SYS_ptrace if first as u32 == libc::PTRACE_TRACEME => {
                Call::StartTracing { thread: notification.pid }
            }
            libc::SYS_ptrace => Call::StartTracing { thread: second as u32 },
            libc::SYS_renameat => rename_at(0),
            libc::SYS_renameat2 => rename_at(fifth as u32),
            // The one call left is the old `rename`.
            _ => Call::Rename { from: (libc::AT_FDCWD, first), to: (libc::AT_FDCWD, second), flags: 0 },
        };
        Some(Notification { id: notification.id, thread: notification.pid, call })
    }

    /// Returns whether the call of the notification `id` still waits, and so whether its caller is still alive.
    pub fn is_waiting(&self, id: u64) -> bool {
        sys::is_notification_valid(self.0.as_fd(), id)
    }

    /// Answers the notification `id`. This does nothing if its caller has died.
    pub fn answer(&self, id: u64, answer: Answer) {
        let (error, flags) = match answer {
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Answer::Return(Ok(())) | Answer::Value(_) => (0, 0),
            Answer::Return(Err(errno)) => (-errno.raw_os_error(), 0),
            Answer::Restart => (crate::tracee::ALWAYS_RESTART, 0),
        };
        let val = if let Answer::Value(value) = answer { value.into() } else { 0 };
        let _ = sys::answer_notification(self.0.as_fd(), libc::seccomp_notif_resp { id, val, error, flags });
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
