//! The guest's event loop.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Error, Result, tree};
use gabion_jail::seccomp::{Answer, Call, Listener, Notification};
use gabion_jail::{Settling, Walls};
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

use crate::caller::Caller;
use crate::connect::{self, Attempt};
use crate::protocol::{Control, FromGuest, HostPort, Report, Status, Stream, ToGuest, VERSION};
use crate::spawn::{self, Progress};
use crate::streams::Streams;
use crate::{exec, rename};

/// Smaller allocations are no faster than writing, so the disk limit need not be asked.
const SMALL_ALLOCATION: u64 = 64 * 1024;
const STREAMS: [Stream; 3] = [Stream::Stdout, Stream::Stderr, Stream::Terminal];

/// Runs one command, and then waits for the host to go.
pub fn main(mut host: Channel, walls: Result<Walls>) -> i32 {
    if let Err(error) = walls.and_then(|walls| serve(&mut host, walls)) {
        let _ = host.send(&FromGuest::Failed { code: 125, error });
    }
    // The host reads the limits' counters now, and systemd removes a scope as soon as it is empty.
    while let Ok(Some(_)) = host.receive::<ToGuest>() {}
    0
}

fn serve(host: &mut Channel, walls: Walls) -> Result<()> {
    let _ = rustix::thread::set_name(c"gabion-guest");
    let processes = tree::open_root(Path::new("/proc")).cannot("open /proc")?;
    let Some(ToGuest::Run { command, host_ports }) = host.receive().cannot("receive the command")? else {
        return Err(Error::new("the guest was given no command"));
    };

    let child_signal = SigSet::from(signal::SIGCHLD);
    child_signal.thread_set_mask().cannot("block SIGCHLD")?;
    let children = SignalFd::with_flags(&child_signal, SfdFlags::SFD_CLOEXEC).cannot("watch for exits")?;
    let (streams, ends) = Streams::open(&command.stdio).cannot("make the command's streams")?;
    let (child, progress) = spawn::spawn(&command, ends, walls.forbid_set_id)?;
    // The kernel takes a while to compile a filter, so this overlaps with the child installing its own.
    // The command cannot start before the loop below answers its `exec`.
    gabion_jail::seccomp::restrict().cannot("install the seccomp filter")?;
    let ready = FromGuest::Ready { version: VERSION, enforced: walls.enforced };
    host.send_with(&ready, vec![walls.resolver, processes]).cannot("reach the supervisor")?;
    // Each waiting connection holds a descriptor. The command keeps the caller's own limit.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut guest = Guest {
        host,
        host_ports,
        streams,
        child,
        command: child,
        progress: Some(progress),
        listener: None,
        attempts: BTreeMap::new(),
        status: None,
    };
    guest.run(&children).cannot("serve the command")
}

struct Guest<'a> {
    host: &'a mut Channel,
    host_ports: Vec<HostPort>,
    streams: Streams,
    /// The command, or the leader of its session when it has a terminal.
    child: Pid,
    command: Pid,
    progress: Option<Channel>,
    listener: Option<Listener>,
    attempts: BTreeMap<u64, Attempt>,
    status: Option<Status>,
}

impl Guest<'_> {
    fn run(&mut self, children: &SignalFd) -> io::Result<()> {
        let mut settling = Settling::begin();
        let status = loop {
            while let Some(message) = self.host.take()? {
                self.obey(message)?;
            }
            if let Some(status) = self.status {
                break status;
            }
            let readable = |fd| (fd, PollFlags::IN);
            let [host, progress, call, exited, input, keys, outputs @ ..] = wait(
                [
                    Some(readable(self.host.as_fd())),
                    self.progress.as_ref().map(AsFd::as_fd).map(readable),
                    self.listener.as_ref().map(AsFd::as_fd).map(readable),
                    Some(readable(children.as_fd())),
                    self.streams.input_interest(),
                    self.streams.keys_interest(),
                    self.streams.output_interest(Stream::Stdout),
                    self.streams.output_interest(Stream::Stderr),
                    self.streams.output_interest(Stream::Terminal),
                ],
                settling.turn(None),
            )?;
            if !host.is_empty() && !self.host.fill()? {
                return Ok(());
            }
            for (stream, _) in STREAMS.into_iter().zip(outputs).filter(|(_, ready)| !ready.is_empty()) {
                let output = self.streams.read(stream);
                self.report(output)?;
            }
            if !input.is_empty() {
                let taken = self.streams.write_input();
                self.report(taken)?;
            }
            if !keys.is_empty() {
                let taken = self.streams.write_keys();
                self.report(taken)?;
            }
            if call.contains(PollFlags::IN) {
                self.listener.as_ref().and_then(Listener::receive).map_or(Ok(()), |call| self.audit(call))?;
            } else if !call.is_empty() {
                self.listener = None;
            }
            if !progress.is_empty() {
                self.follow_progress()?;
            }
            if !exited.is_empty() {
                children.read_signal()?;
                self.reap()?;
            }
        };
        self.finish(status)
    }

    fn report(&mut self, report: Option<Report>) -> io::Result<()> {
        report.map_or(Ok(()), |report| self.host.send(&FromGuest::Report(report)))
    }

    fn follow_progress(&mut self) -> io::Result<()> {
        let Some(mut progress) = self.progress.take() else { return Ok(()) };
        let open = progress.fill()?;
        while let Some(news) = progress.take()? {
            match news {
                Progress::Filtered { pid } => {
                    self.listener = Some(Listener(progress.descriptor()?));
                    self.command = Pid::from_raw(pid as i32).unwrap_or(self.child);
                    self.host.send(&FromGuest::Started { pid })?;
                }
                Progress::Failed { code, error } => self.host.send(&FromGuest::Failed { code, error })?,
                Progress::Stopped => {
                    let last_words = self.streams.read(Stream::Terminal);
                    self.report(last_words)?;
                    self.report(Some(Report::Stopped))?;
                }
                Progress::Ended(status) => self.status = Some(status),
            }
        }
        self.progress = open.then_some(progress);
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == self.child {
                self.follow_progress()?;
                self.status = self.status.or(spawn::status_of(status));
            }
        }
        Ok(())
    }

    /// Ends what the command left running, and sends what is still in the pipes.
    fn finish(&mut self, status: Status) -> io::Result<()> {
        let everyone = nix::unistd::Pid::from_raw(-1);
        let mut orphans = 0;
        while signal::kill(everyone, signal::SIGKILL).is_ok() && process::wait(WaitOptions::empty()).is_ok() {
            orphans += 1 + std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok()?).count() as u64;
        }
        for stream in STREAMS {
            while let Some(output) = self.streams.read(stream) {
                self.report(Some(output))?;
            }
        }
        self.host.send(&FromGuest::Exited { status, input_read: self.streams.input_read(), orphans })
    }

    fn answer(&self, id: u64, answer: Answer) {
        if let Some(listener) = &self.listener {
            listener.answer(id, answer);
        }
    }

    fn audit(&mut self, Notification { id, thread, call }: Notification) -> io::Result<()> {
        let caller = Caller::new(thread);
        let answer = match call {
            Call::Exec { program, argv } => match exec::inspect(caller, program, argv) {
                Ok(record) => self.host.send(&FromGuest::Exec(record)).map(|()| Answer::Continue)?,
                Err(errno) => Answer::Return(Err(errno)),
            },
            Call::Rename { from, to, flags } => rename::handle(caller, from, to, flags),
            Call::Connect { fd, address, length } => {
                match connect::inspect(caller, fd, address, length, &self.host_ports) {
                    Some(attempt) => {
                        let Attempt { pid, address, blocking, .. } = attempt;
                        self.attempts.insert(id, attempt);
                        return self.host.send(&FromGuest::Connect { id, pid, address, blocking });
                    }
                    None => Answer::Continue,
                }
            }
            Call::Allocate { mode, length } => {
                let frees = mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_COLLAPSE_RANGE) != 0;
                if !frees && length > SMALL_ALLOCATION {
                    return self.host.send(&FromGuest::Allocate { id, bytes: length });
                }
                Answer::Continue
            }
        };
        self.answer(id, answer);
        Ok(())
    }

    fn obey(&mut self, message: ToGuest) -> io::Result<()> {
        match message {
            ToGuest::Run { .. } => return Err(io::Error::other("a command is already running")),
            ToGuest::Control(Control::Input(chunk)) => self.streams.accept_input(chunk),
            ToGuest::Control(Control::Keys(keys)) => self.streams.accept_keys(&keys),
            ToGuest::Control(Control::Written(stream, count)) => self.streams.written(stream, count),
            ToGuest::Control(Control::Close(stream)) => self.streams.close(stream),
            ToGuest::Control(Control::Resize(size)) => self.streams.resize(size),
            ToGuest::Control(Control::Signal { number, whole_group }) => self.signal(number, whole_group),
            ToGuest::Verdict { id, refusal } => return self.conclude(id, refusal),
            ToGuest::OpenSockets { id } => {
                let sockets = connect::open_sockets();
                return self.host.send_with(&FromGuest::Sockets { id, count: sockets.len() as u8 }, sockets);
            }
        }
        Ok(())
    }

    fn signal(&self, number: i32, whole_group: bool) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        if !whole_group || process::kill_process_group(self.command, signal).is_err() {
            let _ = process::kill_process(self.command, signal);
        }
    }

    fn conclude(&mut self, id: u64, refusal: Option<i32>) -> io::Result<()> {
        let answer = match (refusal, self.attempts.remove(&id)) {
            (Some(errno), _) => Answer::Return(Err(Errno::from_raw_os_error(errno))),
            (None, None) => Answer::Continue,
            (None, Some(attempt)) => match attempt.complete() {
                Ok((far_end, result)) => {
                    self.host
                        .send_with(&FromGuest::Connected { id, succeeded: true }, vec![far_end.into()])?;
                    Answer::Return(result)
                }
                Err(error) => {
                    self.host.send(&FromGuest::Connected { id, succeeded: false })?;
                    Answer::Return(Err(Errno::from_io_error(&error).unwrap_or(Errno::CONNABORTED)))
                }
            },
        };
        self.answer(id, answer);
        Ok(())
    }
}
