//! The stand-in for a command's process, which has its standard streams and the signal that ends it.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use gabion_guest::protocol::{Census, Control, FIRST_JOB, FromGuest, OUTPUT_WINDOW, Report, Stream};
use rustix::io::Errno;
use tokio::sync::Notify;

use crate::files::Files;
use crate::{Sandbox, lock};

/// The limit on the bytes of output in one message.
const MAX_CHUNK_SIZE: usize = 64 * 1024;

/// The error which says that the command has been ended from outside, so its interpreter must unwind.
#[derive(Clone, Copy, Debug)]
pub struct Ended;

impl std::fmt::Display for Ended {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("the command was ended")
    }
}

impl std::error::Error for Ended {}

/// The state of a process's standard streams.
#[derive(Default)]
struct Streams {
    input: VecDeque<u8>,
    input_has_ended: bool,
    /// The number of bytes that the command has taken from its input.
    input_read: usize,
    /// For each [`Stream`], the bytes that have been sent and that the supervisor has not yet written.
    unwritten: [usize; 3],
    /// For each [`Stream`], whether its reader has closed it.
    is_closed: [bool; 3],
}

impl Streams {
    fn is_readable(&self) -> bool {
        !self.input.is_empty() || self.input_has_ended
    }

    /// A closed stream counts as writable, because a write to it fails at once.
    fn is_writable(&self, stream: Stream) -> bool {
        self.is_closed[stream as usize] || self.unwritten[stream as usize] < OUTPUT_WINDOW
    }
}

/// A running command. It has no process of the kernel's, only a thread.
pub struct Process {
    pub sandbox: Arc<Sandbox>,
    pub(crate) job: u32,
    pub(crate) pid: u32,
    /// Whether standard error goes to standard output.
    is_merged: bool,
    streams: Mutex<Streams>,
    /// Wakes the waiters when the streams change or the process is ended.
    changed: Notify,
    /// The signal that has ended the process, or 0.
    signal: AtomicU8,
    /// An interpreter's own flag, which is set when the process is ended.
    end_flag: OnceLock<Arc<AtomicBool>>,
}

impl Process {
    pub fn new(sandbox: &Arc<Sandbox>, job: u32, is_merged: bool) -> Arc<Self> {
        Arc::new(Self {
            sandbox: sandbox.clone(),
            job,
            pid: sandbox.allocate_id(),
            is_merged,
            streams: Mutex::default(),
            changed: Notify::new(),
            signal: 0.into(),
            end_flag: OnceLock::new(),
        })
    }

    pub fn files(&self) -> &Files {
        &self.sandbox.files
    }

    /// Returns whether more commands may follow this one.
    pub fn is_in_lasting_sandbox(&self) -> bool {
        self.job != FIRST_JOB
    }

    /// Ends the process as `signal` would. If it has been ended already, the first signal counts.
    pub fn end(&self, signal: i32) -> Ended {
        let _ = self.signal.compare_exchange(0, signal as u8, Ordering::SeqCst, Ordering::SeqCst);
        if let Some(flag) = self.end_flag.get() {
            flag.store(true, Ordering::SeqCst);
        }
        self.changed.notify_waiters();
        Ended
    }

    /// Has `flag` set when the process is ended, for an interpreter that watches a flag of its own.
    pub fn set_at_end(&self, flag: Arc<AtomicBool>) {
        let flag = self.end_flag.get_or_init(|| flag);
        flag.fetch_or(self.check_running().is_err(), Ordering::SeqCst);
    }

    /// Kills the process, and tells the supervisor that it ran out of memory.
    pub fn end_for_memory(&self) -> Ended {
        self.sandbox.send(&[FromGuest::Census(Census { ran_out_of_memory: true, ..Census::default() })]);
        self.end(libc::SIGKILL)
    }

    /// Passes on the result of a write. As on Linux, a write past the limit on a file's size ends the command.
    pub fn end_if_too_large<T>(&self, result: rustix::io::Result<T>) -> rustix::io::Result<T> {
        if let Err(Errno::FBIG) = result {
            self.end(libc::SIGXFSZ);
        }
        result
    }

    /// Fails if the process has been ended.
    pub fn check_running(&self) -> Result<(), Ended> {
        if self.end_signal().is_some() { Err(Ended) } else { Ok(()) }
    }

    pub(crate) fn end_signal(&self) -> Option<u8> {
        match self.signal.load(Ordering::SeqCst) {
            0 => None,
            signal => Some(signal),
        }
    }

    pub(crate) fn input_read(&self) -> usize {
        lock(&self.streams).input_read
    }

    async fn wait_until(&self, is_ready: impl Fn(&Streams) -> bool) -> Result<(), Ended> {
        loop {
            let changed = self.changed.notified();
            self.check_running()?;
            if is_ready(&lock(&self.streams)) {
                return Ok(());
            }
            changed.await;
        }
    }

    /// Awaits `work`, and abandons it if the process is ended first.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T, Ended> {
        tokio::select! {
            biased;
            _ = self.wait_until(|_| false) => Err(Ended),
            value = work => Ok(value),
        }
    }

    /// Applies a message of the supervisor's about this process.
    pub(crate) fn control(&self, control: Control) {
        let mut streams = lock(&self.streams);
        match control {
            Control::Input(chunk) if chunk.is_empty() => streams.input_has_ended = true,
            Control::Input(chunk) => streams.input.extend(chunk),
            Control::Written(stream, count) => {
                streams.unwritten[stream as usize] = streams.unwritten[stream as usize].saturating_sub(count)
            }
            Control::Close(stream) => streams.is_closed[stream as usize] = true,
            Control::Signal { number, .. } if is_fatal(number) => {
                self.end(number);
            }
            Control::Signal { .. } | Control::Keys(_) | Control::Resize(_) => {}
        }
        self.changed.notify_waiters();
    }

    /// Waits until there is input, or until the input has ended.
    pub async fn readable(&self) -> Result<(), Ended> {
        self.wait_until(Streams::is_readable).await
    }

    /// Returns up to `max_length` bytes of the input that has arrived, which may be none. Returns `None` at
    /// the end of the input.
    pub fn read_now(&self, max_length: usize) -> Option<Vec<u8>> {
        self.take_input(|input| input.len().min(max_length))
    }

    /// Takes as many bytes as `count` chooses from the input, or returns `None` at its end.
    fn take_input(&self, count: impl FnOnce(&VecDeque<u8>) -> usize) -> Option<Vec<u8>> {
        let mut streams = lock(&self.streams);
        if streams.input.is_empty() && streams.input_has_ended {
            return None;
        }
        let count = count(&streams.input);
        let bytes = streams.input.drain(..count).collect();
        let is_drained = count > 0 && streams.input.is_empty();
        streams.input_read += count;
        drop(streams);
        if is_drained {
            self.sandbox.send(&[FromGuest::Report(self.job, Report::InputTaken)]);
        }
        Some(bytes)
    }

    /// Waits for input, and returns up to `max_length` bytes. They are empty at the end of the input.
    pub async fn read(&self, max_length: usize) -> Result<Vec<u8>, Ended> {
        self.readable().await?;
        Ok(self.read_now(max_length).unwrap_or_default())
    }

    /// Reads up to and including `delimiter`, or else to the end of the input. Reading more than the
    /// sandbox's memory ends the command.
    pub async fn read_until(&self, delimiter: Option<u8>) -> Result<Vec<u8>, Ended> {
        let length = |input: &VecDeque<u8>| {
            input.iter().position(|byte| Some(*byte) == delimiter).map_or(input.len(), |at| at + 1)
        };
        let mut bytes = Vec::new();
        while delimiter.is_none() || bytes.last().copied() != delimiter {
            self.readable().await?;
            let Some(chunk) = self.take_input(length) else { break };
            bytes.extend(chunk);
            if bytes.len() as u64 > self.sandbox.config.memory {
                return Err(self.end_for_memory());
            }
        }
        Ok(bytes)
    }

    /// Returns the stream on which output for `stream` is sent.
    fn route(&self, stream: Stream) -> Stream {
        if self.is_merged { Stream::Stdout } else { stream }
    }

    /// Returns how many bytes can be written without waiting.
    pub fn write_capacity(&self, stream: Stream) -> usize {
        if lock(&self.streams).is_writable(self.route(stream)) { MAX_CHUNK_SIZE } else { 0 }
    }

    /// Waits until `stream` can take more output.
    pub async fn writable(&self, stream: Stream) -> Result<(), Ended> {
        let stream = self.route(stream);
        self.wait_until(|streams| streams.is_writable(stream)).await
    }

    /// Writes without waiting. The caller keeps to what [`Self::write_capacity`] has allowed.
    pub fn write_now(&self, stream: Stream, bytes: &[u8]) -> Result<(), Ended> {
        let stream = self.route(stream);
        let mut streams = lock(&self.streams);
        if streams.is_closed[stream as usize] {
            return Err(self.end(libc::SIGPIPE));
        }
        streams.unwritten[stream as usize] += bytes.len();
        drop(streams);
        self.sandbox.send(&[FromGuest::Report(self.job, Report::Output(stream, bytes.to_vec()))]);
        Ok(())
    }

    /// Writes all of `bytes`, waiting whenever the reader is behind.
    pub async fn write(&self, stream: Stream, bytes: &[u8]) -> Result<(), Ended> {
        for chunk in bytes.chunks(MAX_CHUNK_SIZE) {
            self.writable(stream).await?;
            self.write_now(stream, chunk)?;
        }
        Ok(())
    }
}

/// Returns whether `signal` ends a command. Nothing here can catch a signal, or be stopped by one.
fn is_fatal(signal: i32) -> bool {
    let is_ignored = [0, libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH].contains(&signal);
    let is_job_control = (libc::SIGCONT..=libc::SIGTTOU).contains(&signal);
    !is_ignored && !is_job_control
}

/// Blocking access to standard output, for the work that Gabion does itself.
impl Write for &Process {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        crate::block_on(Process::write(self, Stream::Stdout, bytes))?.map_err(std::io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Blocking access to standard input, for the same work.
impl std::io::Read for &Process {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let bytes = crate::block_on(Process::read(self, buffer.len()))?.map_err(std::io::Error::other)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
