//! Keeps signals from failing audited calls.
//!
//! Until the guest has received a seccomp notification, any signal interrupts the call, and a handler without
//! `SA_RESTART` then makes it fail with EINTR. No program expects that of `execve` or `rename`: a shell goes
//! on to the next directory of `PATH`. No flag closes that window, but a tracer sees each signal before its
//! handler runs, and can have the call restarted.
//!
//! Tracing has a price of its own: the kernel wakes a traced thread even for a signal that it ignores, which
//! cuts a blocking `write` short. So the guest traces only the threads that are being interrupted anyway:
//!
//! - a process with such a handler for SIGCHLD or SIGIO, or with a quick timer, until it runs another
//!   program;
//! - a thread that is about to be sent a signal which it handles, until that has arrived.
//!
//! With `--trace` it traces every program, for [`crate::lookups`].
//!
//! The guest makes way for any debugger.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gabion_jail::seccomp::{self, Answer, Receiver, Timer};
use gabion_jail::tracee::{CALL_STOP_SIGNAL, CAN_RESTART_CALLS, InterruptedCall, Tracee};
use rustix::fs::OFlags;
use rustix::net::{SocketType, sockopt};
use rustix::process::{self, Pid, WaitStatus};

use crate::caller::{Caller, WaitingCall, duplicate_descriptor};
use crate::lookups::{MissingPaths, TracedCall};
use crate::processes::{self, has_signal, status_field};

/// A thread that was let go for a debugger is not traced again for this long, so that the debugger gets there
/// first.
const TIME_TO_ATTACH: Duration = Duration::from_secs(1);

/// The guest remembers this many signals that are on their way to one thread.
const MAX_EXPECTED_SIGNALS: usize = 64;

/// What the guest knows of a thread that it traces.
#[derive(Default)]
struct TracedThread {
    /// The signals for whose sake alone the thread is traced. It is let go when they have arrived. A thread
    /// that stays traced has `None`, as do its children, which the kernel attaches by itself.
    expected_signals: Option<Vec<i32>>,
    /// Whether the kernel has yet to be told to attach the thread's children, because it was traced for one
    /// signal at first.
    must_follow_children: bool,
    /// The inode of the blocking stream socket that the thread last asked the kernel to connect.
    connecting: Option<u64>,
    /// Whether the thread is to be let go at its next stop.
    is_wanted_by_debugger: bool,
    /// The debuggers' calls that wait for the thread to be let go.
    debuggers: Vec<WaitingCall>,
    /// With `--trace`, the call that the thread is in.
    call: TracedCall,
}

/// Traces the threads that signals are interrupting. The guest calls each `before_` method before the call or
/// the signal that it names takes effect.
#[derive(Default)]
pub struct Interruptions {
    traced: HashMap<Pid, TracedThread>,
    /// The threads that were left to a debugger, and when.
    released: HashMap<Pid, Instant>,
    /// While the sandbox is paused, the stops that have not been dealt with.
    deferred_stops: Option<Vec<(Pid, WaitStatus)>>,
    /// With `--trace`, what the traced threads have looked for in vain.
    pub missing_paths: Option<MissingPaths>,
}

impl Interruptions {
    /// With `--trace`, traces a process that is about to run a program. Its children are then traced by themselves.
    pub fn before_exec(&mut self, thread: u32) {
        if self.missing_paths.is_some()
            && let Some(thread) = Pid::from_raw(thread as i32)
            && !self.stays_traced(thread)
        {
            self.trace_process_of(thread);
        }
    }

    /// Traces the caller's process if its `sigaction` sets a handler without `SA_RESTART`. `action` is the
    /// address of the new action.
    pub fn before_setting_action(&mut self, mut caller: Caller, action: u64) {
        let Some(thread) = caller.id() else { return };
        if self.stays_traced(thread) {
            return;
        }
        // The kernel's struct starts with the handler and the flags.
        let Ok(start) = caller.bytes(action, 16) else { return };
        let &[handler, flags] = start.as_chunks::<8>().0 else { return };
        let is_function = ![libc::SIG_DFL, libc::SIG_IGN].contains(&usize::from_ne_bytes(handler));
        if is_function && u64::from_ne_bytes(flags) & libc::SA_RESTART as u64 == 0 {
            self.trace_process_of(thread);
        }
    }

    /// Traces the caller if it sets a quick timer. A timer that takes a second or more to expire is a
    /// timeout, which comes too seldom to matter.
    pub fn before_setting_timer(&mut self, mut caller: Caller, timer: Timer) {
        let Some(thread) = caller.id() else { return };
        if self.stays_traced(thread) {
            return;
        }
        let Ok(setting) = caller.bytes(timer.setting, 32) else { return };
        // A time is 8 bytes of seconds, and then 8 bytes of a smaller unit.
        let is_quick = |time: &[u8]| time[..8] == [0; 8] && time[8..] != [0; 8];
        let (interval, delay) = setting.split_at(16);
        if is_quick(interval) {
            self.trace_process_of(thread);
        } else if is_quick(delay) {
            match timer.signal {
                Some(signal) => self.before_signal(vec![thread], signal),
                None => self.trace_process_of(thread),
            }
        }
    }

    /// Traces the threads that a call's signal is about to interrupt.
    pub fn before_sending(&mut self, caller: &Caller, receiver: Receiver, signal: i32) {
        let group_of = |pid: Pid| process::getpgid(Some(pid)).ok();
        let receivers: Vec<Pid> = match receiver {
            Receiver::Thread(number) => {
                // A thread that signals itself is not waiting for the guest when the signal arrives.
                if let Some(thread) = Pid::from_raw(number.max(0))
                    && Some(thread) != caller.id()
                    && !self.stays_traced(thread)
                    && handles(thread, signal)
                {
                    self.expect(thread, signal);
                }
                return;
            }
            Receiver::Number(-1) => processes::others().collect(),
            Receiver::Number(0) => processes::in_group(caller.id().and_then(group_of)),
            Receiver::Number(number) if number < 0 => {
                processes::in_group(Pid::from_raw(number.saturating_neg()))
            }
            Receiver::Number(number) => Pid::from_raw(number).into_iter().collect(),
            Receiver::Descriptor(fd) => caller.process_of_pidfd(fd).into_iter().collect(),
        };
        self.before_signal(receivers, signal);
    }

    /// Traces the thread that will handle a signal in each of these processes. The kernel gives the signal to
    /// the main thread, unless that blocks it.
    pub fn before_signal(&mut self, receivers: Vec<Pid>, signal: i32) {
        for receiver in receivers {
            if !CAN_RESTART_CALLS || self.stays_traced(receiver) || !has_signal(receiver, "SigCgt", signal) {
                continue;
            }
            if let Some(thread) = threads_of(receiver).into_iter().find(|thread| handles(*thread, signal)) {
                self.expect(thread, signal);
            }
        }
    }

    /// Returns whether a thread is traced until it runs another program, and not just for some signals.
    fn stays_traced(&self, id: Pid) -> bool {
        self.traced.get(&id).is_some_and(|thread| thread.expected_signals.is_none())
    }

    /// Starts to trace a thread. Returns false if it has another tracer, or has just been left to one.
    fn seize(&mut self, id: Pid, expected_signals: Option<Vec<i32>>) -> bool {
        self.forget_old_releases();
        if self.released.contains_key(&id) {
            return false;
        }
        let is_seized = Tracee(id).seize(expected_signals.is_none());
        if is_seized {
            self.traced.insert(id, TracedThread { expected_signals, ..TracedThread::default() });
            if self.deferred_stops.is_some() {
                Tracee(id).interrupt();
            }
        }
        is_seized
    }

    fn forget_old_releases(&mut self) {
        self.released.retain(|_, when| when.elapsed() < TIME_TO_ATTACH);
    }

    /// Traces a thread until `signal` has arrived.
    fn expect(&mut self, id: Pid, signal: i32) {
        let Some(thread) = self.traced.get_mut(&id) else {
            self.seize(id, Some(vec![signal]));
            return;
        };
        if let Some(signals) = &mut thread.expected_signals
            && signals.len() < MAX_EXPECTED_SIGNALS
        {
            signals.push(signal);
        }
    }

    /// Traces every thread of the process that `member` belongs to, and their children from now on.
    fn trace_process_of(&mut self, member: Pid) {
        // A thread may make another before its turn has come.
        let mut has_found_more = true;
        while has_found_more {
            has_found_more = false;
            for id in threads_of(member) {
                match self.traced.get_mut(&id) {
                    Some(thread) => {
                        if thread.expected_signals.is_some() {
                            thread.expected_signals = None;
                            thread.must_follow_children = true;
                        }
                    }
                    None => has_found_more |= self.seize(id, None),
                }
            }
        }
    }

    /// Notes a `connect` that is left to the kernel. That may wait for a long time, and a signal has to end
    /// the wait as usual.
    pub fn before_connecting(&mut self, thread: u32, fd: i32) {
        let Some(id) = Pid::from_raw(thread as i32) else { return };
        if let Some(traced) = self.traced.get_mut(&id) {
            traced.connecting = blocking_socket_inode(id, fd);
        }
    }

    /// Makes way for a `ptrace` that would give `target` a tracer, of which a thread can have only one.
    /// Returns `None` if the call has to wait until [`Self::handle_wait_status`] returns it.
    pub fn before_debugging(&mut self, call: WaitingCall, target: u32) -> Option<Answer> {
        let is_caller = target == call.thread;
        let Some(target) = Pid::from_raw(target.min(i32::MAX as u32) as i32) else {
            return Some(Answer::Continue);
        };
        let target = if is_caller { target } else { self.as_guest_sees(call.thread, target) };
        let is_traced_by_guest = Tracee(target).interrupt();
        if !is_traced_by_guest || is_zombie(target) {
            self.forget_old_releases();
            self.released.insert(target, Instant::now());
            return Some(Answer::Continue);
        }
        let traced = self.traced.entry(target).or_default();
        traced.is_wanted_by_debugger = true;
        if is_caller {
            // The thread cannot stop before its call has been answered.
            return Some(Answer::Restart);
        }
        traced.debuggers.push(call);
        None
    }

    /// Translates a caller's id for a traced thread into the guest's. A caller in a container of a microVM
    /// has its own ids for threads.
    fn as_guest_sees(&self, caller: u32, target: Pid) -> Pid {
        let namespace_of = |thread: i32| std::fs::read_link(format!("/proc/{thread}/ns/pid")).ok();
        let namespace = namespace_of(caller as i32);
        if namespace == namespace_of(1) {
            return target;
        }
        for thread in self.traced.keys() {
            let numbers = status_field(*thread, "NSpid").unwrap_or_default();
            let innermost = numbers.split_whitespace().last().and_then(|number| number.parse().ok());
            if innermost == Some(target.as_raw_pid()) && namespace_of(thread.as_raw_pid()) == namespace {
                return *thread;
            }
        }
        target
    }

    /// Handles one report of `wait`, all of which have to come here. Returns the debuggers' calls that can go
    /// on now.
    pub fn handle_wait_status(&mut self, id: Pid, status: WaitStatus) -> Vec<WaitingCall> {
        if !status.stopped() {
            return self.forget(id);
        }
        if let Some(deferred_stops) = &mut self.deferred_stops {
            deferred_stops.push((id, status));
            return Vec::new();
        }
        self.handle_stop(id, status)
    }

    /// Forgets a thread that is no longer traced, and returns the debuggers' calls that waited for that.
    fn forget(&mut self, id: Pid) -> Vec<WaitingCall> {
        self.traced.remove(&id).unwrap_or_default().debuggers
    }

    /// Lets a stopped thread go on, with or without its tracer. ptrace(2) describes the kinds of stop.
    fn handle_stop(&mut self, id: Pid, status: WaitStatus) -> Vec<WaitingCall> {
        let tracee = Tracee(id);
        let thread = self.traced.entry(id).or_default();
        let event = status.as_raw() >> 16;
        let stop_signal = libc::WSTOPSIG(status.as_raw());
        let is_call_stop = stop_signal == CALL_STOP_SIGNAL;
        // Any other stop with no event is the delivery of a signal, which has to be passed on.
        let mut delivered = 0;
        if event == 0 && !is_call_stop {
            delivered = stop_signal;
            tracee.restart_call_if(|call| was_waiting_for_guest(id, thread, &call));
        }
        let mut traces_calls = false;
        if let Some(missing_paths) = &mut self.missing_paths
            && thread.expected_signals.is_none()
        {
            traces_calls = true;
            if !is_call_stop {
                thread.call.handle_other_stop(id, delivered);
            } else if let Some(path) = thread.call.handle_call_stop(id) {
                missing_paths.add(path);
            }
        }
        // A new program has none of the old one's handlers. With `--trace` it stays traced all the same.
        let stays_after_exec = traces_calls && !thread.is_wanted_by_debugger;
        if event == libc::PTRACE_EVENT_EXEC && stays_after_exec {
            let former_id = tracee.former_id();
            tracee.follow_children();
            tracee.resume_to_next_call(0);
            return match former_id {
                Some(former_id) if former_id != id => self.forget(former_id),
                _ => Vec::new(),
            };
        }
        if event == libc::PTRACE_EVENT_EXEC {
            let mut calls = match tracee.former_id() {
                Some(former_id) => self.forget(former_id),
                None => Vec::new(),
            };
            tracee.detach(0);
            calls.extend(self.forget(id));
            return calls;
        }
        if thread.is_wanted_by_debugger && !thread.call.is_finishing_write() {
            tracee.detach(delivered);
            self.released.insert(id, Instant::now());
            return self.forget(id);
        }
        if let Some(expected) = &mut thread.expected_signals {
            if let Some(position) = expected.iter().position(|signal| *signal == delivered) {
                expected.remove(position);
            }
            if expected.is_empty() {
                tracee.detach(delivered);
                self.traced.remove(&id);
                return Vec::new();
            }
        }
        if thread.must_follow_children {
            thread.must_follow_children = false;
            tracee.follow_children();
        }
        let is_job_control_stop = event == libc::PTRACE_EVENT_STOP && stop_signal != libc::SIGTRAP;
        if is_job_control_stop {
            tracee.wait_for_continue();
        } else if traces_calls {
            tracee.resume_to_next_call(delivered);
        } else {
            tracee.resume(delivered);
        }
        Vec::new()
    }

    /// Stops the traced threads for a pause, which no other tracer can do.
    pub fn pause(&mut self) {
        self.deferred_stops.get_or_insert_default();
        for thread in self.traced.keys() {
            Tracee(*thread).interrupt();
        }
    }

    /// Ends a pause. Returns the debuggers' calls that can go on now.
    pub fn resume(&mut self) -> Vec<WaitingCall> {
        let mut calls = Vec::new();
        for (thread, status) in self.deferred_stops.take().unwrap_or_default() {
            // A thread that was killed meanwhile may have been reported as gone already.
            if !is_zombie(thread) {
                calls.extend(self.handle_wait_status(thread, status));
            }
        }
        calls
    }
}

/// Returns the threads of the process that `member` belongs to. The main thread is the first.
fn threads_of(member: Pid) -> Vec<Pid> {
    processes::ids_in(format!("/proc/{}/task", member.as_raw_pid()))
}

/// Returns whether the signal would make this thread run a handler at once.
fn handles(thread: Pid, signal: i32) -> bool {
    has_signal(thread, "SigCgt", signal) && !has_signal(thread, "SigBlk", signal)
}

/// Returns whether an interrupted call was still waiting for the guest. Of the audited calls, only a
/// `connect` can also be interrupted after the guest has let it go on.
fn was_waiting_for_guest(id: Pid, thread: &TracedThread, call: &InterruptedCall) -> bool {
    let was_connecting = call.number == libc::SYS_connect
        && thread.connecting.is_some()
        && thread.connecting == blocking_socket_inode(id, call.first_argument as i32);
    seccomp::is_audited(call.number) && !was_connecting
}

/// Returns the inode of the thread's socket, if a `connect` on that socket can wait.
fn blocking_socket_inode(thread: Pid, fd: i32) -> Option<u64> {
    let (process, _parent) = Caller::new(thread.as_raw_pid() as u32).process_and_parent();
    let socket = duplicate_descriptor(process, fd).ok()?;
    let can_wait = sockopt::socket_type(&socket).ok()? != SocketType::DGRAM
        && !rustix::fs::fcntl_getfl(&socket).ok()?.contains(OFlags::NONBLOCK);
    if !can_wait {
        return None;
    }
    Some(rustix::fs::fstat(&socket).ok()?.st_ino)
}

/// Returns whether a thread has died. That is also true of a thread that is gone.
fn is_zombie(thread: Pid) -> bool {
    status_field(thread, "State").is_none_or(|state| state.starts_with(['Z', 'X']))
}
