//! The command's standard streams. They are pipes and a terminal of the sandbox's own, never the host's.
//!
//! Each direction has flow control. An output is read only while the host has room for it, and input is
//! acknowledged only once the command has made room for more.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use gabion_jail::{Confinement, Kernel, Users, sys};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, SpecialCodeIndex, Winsize};

use crate::protocol::{
    BULK_INPUT_CHUNK, END_OF_FILE_KEY, FIRST_INPUT_CHUNK, Job, OUTPUT_WINDOW, Report, Stream, Terminal,
    WindowSize,
};

const READ_SIZE: usize = 64 * 1024;
const MAX_RECHECK_DELAY: Duration = Duration::from_millis(50);
const FIRST_RECHECK_DELAY: Duration = Duration::from_micros(500);

/// The ends of the streams that the command gets.
pub struct CommandStreams {
    /// Standard input, output and error.
    pub standard: [OwnedFd; 3],
    pub terminal: Option<OwnedFd>,
}

/// The ends of a job's streams that the guest keeps.
#[derive(Default)]
pub struct Streams {
    /// The outputs that are open, indexed by [`Stream`]. The terminal's is its master.
    outputs: [Option<OwnedFd>; 3],
    /// For each output, the bytes that have been sent and that the reader has not written out yet.
    unacknowledged: [usize; 3],
    /// Whether the host's terminal still edits lines for the command.
    terminal_is_shared: bool,
    /// Whether each read of the terminal starts with a status byte.
    is_packet_mode: bool,
    /// Whether the pipes have to be named ones. See [`Self::pipe`].
    needs_fifos: bool,
    /// This copy keeps the terminal from hanging up while the command has it closed.
    terminal_slave: Option<OwnedFd>,
    /// The keys that have not been written to the terminal yet.
    keys: Vec<u8>,
    /// The writing end of standard input.
    input: Option<OwnedFd>,
    /// The reading end of standard input, which is kept to count what the command leaves unread.
    input_reader: Option<OwnedFd>,
    /// The unwritten rest of the current chunk of input. It stays, empty, until the command has taken the
    /// chunk.
    chunk: Option<Vec<u8>>,
    /// The bytes of input that have come from the host so far.
    input_received: usize,
    input_has_ended: bool,
    recheck: Option<Recheck>,
}

/// A wait before looking again whether the command has read its input.
#[derive(Clone, Copy)]
struct Recheck {
    due: Instant,
    /// The length of this wait. The next one is twice as long.
    delay: Duration,
}

impl Streams {
    /// Makes the streams that `job` asks for, and returns the guest's ends and the command's.
    pub fn open(job: &Job, confinement: Confinement) -> io::Result<(Self, CommandStreams)> {
        let needs_fifos = confinement.kernel == Kernel::Gvisor && confinement.users == Users::Many;
        let mut streams = Self { needs_fifos, ..Self::default() };
        let mut terminal = None;
        let mut is_on_terminal = [false; 3];
        if let Some(wanted) = &job.stdio.terminal {
            terminal = Some(streams.open_terminal(wanted)?);
            is_on_terminal = wanted.streams;
        }
        let stdin = match &terminal {
            Some(terminal) if is_on_terminal[0] => terminal.try_clone()?,
            _ if job.is_input_null => std::fs::File::open("/dev/null")?.into(),
            _ => streams.open_input()?,
        };
        let stdout = match &terminal {
            Some(terminal) if is_on_terminal[1] => terminal.try_clone()?,
            _ => streams.open_output(Stream::Stdout)?,
        };
        let stderr = match &terminal {
            Some(terminal) if is_on_terminal[2] => terminal.try_clone()?,
            _ if job.stdio.merged => stdout.try_clone()?,
            _ => streams.open_output(Stream::Stderr)?,
        };
        Ok((streams, CommandStreams { standard: [stdin, stdout, stderr], terminal }))
    }

    /// Returns the reading and the writing end of a new pipe. On gVisor with several users it is a named one,
    /// because the mode of gVisor's other pipes cannot be changed, and then no other user could open
    /// `/dev/stdout`.
    fn pipe(&self) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
        if !self.needs_fifos {
            return pipe_with(PipeFlags::CLOEXEC);
        }
        let path = format!("/dev/.pipe-{}", gabion_base::Time::now().0);
        fs::mknodat(fs::CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        let open = |flags| fs::open(&path, flags | OFlags::CLOEXEC, Mode::empty());
        // The reader is opened first and without blocking, since each end would otherwise wait for the other
        // (see fifo(7)). The name is removed even after a failure.
        let opened = open(OFlags::NONBLOCK).and_then(|reader| Ok((reader, open(OFlags::WRONLY)?)));
        fs::unlink(&path)?;
        let (reader, writer) = opened?;
        rustix::io::ioctl_fionbio(&reader, false)?;
        Ok((reader, writer))
    }

    fn open_input(&mut self) -> io::Result<OwnedFd> {
        let (reader, writer) = self.pipe()?;
        // With room for one chunk, "writable" means that the command has read all of the last one.
        fcntl_setpipe_size(&writer, FIRST_INPUT_CHUNK)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        self.input_reader = Some(reader.try_clone()?);
        self.input = Some(writer);
        Ok(reader)
    }

    fn open_output(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (reader, writer) = self.pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.outputs[stream as usize] = Some(reader);
        Ok(writer)
    }

    fn open_terminal(&mut self, wanted: &Terminal) -> io::Result<OwnedFd> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        // gVisor has neither this request nor packet mode.
        let slave = pty::ioctl_tiocgptpeer(&master, flags)
            .or_else(|_| fs::open(pty::ptsname(&master, Vec::new())?, flags.into(), Mode::empty()))?;
        let mut settings = termios::tcgetattr(&slave)?;
        settings.special_codes[SpecialCodeIndex::VERASE] = wanted.erase;
        settings.input_modes.set(InputModes::IUTF8, wanted.utf8);
        // EXTPROC leaves echo and editing to the host's terminal, and reports any change of settings.
        settings.local_modes.set(LocalModes::EXTPROC, wanted.shared);
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        // Packet mode comes only now, or the change above would be the first packet.
        self.is_packet_mode = sys::set_packet_mode(master.as_fd()).is_ok();
        rustix::io::ioctl_fionbio(&master, true)?;
        self.outputs[Stream::Terminal as usize] = Some(master);
        self.terminal_slave = Some(slave.try_clone()?);
        self.terminal_is_shared = wanted.shared;
        self.resize(wanted.size);
        Ok(slave)
    }

    /// Returns the terminal's master, while it is open.
    pub fn terminal(&self) -> Option<BorrowedFd<'_>> {
        self.outputs[Stream::Terminal as usize].as_ref().map(AsFd::as_fd)
    }

    pub fn resize(&self, size: WindowSize) {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        if let Some(master) = self.terminal() {
            let _ = termios::tcsetwinsize(master, size);
        }
    }

    /// Returns what to poll for an output. An output is not read while its reader is behind, so the command
    /// waits, as on any full pipe.
    pub fn output_interest(&self, stream: Stream) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let output = self.outputs[stream as usize].as_ref()?;
        if self.unacknowledged[stream as usize] >= OUTPUT_WINDOW {
            return None;
        }
        Some((output.as_fd(), PollFlags::IN))
    }

    /// Returns what to poll for standard input, while there is a chunk in hand and no wait for a recheck.
    pub fn input_interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let input = self.input.as_ref()?;
        if self.chunk.is_none() || self.next_recheck().is_some() {
            return None;
        }
        Some((input.as_fd(), PollFlags::OUT))
    }

    /// Returns when to look at the input again, if that time is still to come.
    pub fn next_recheck(&self) -> Option<Instant> {
        self.recheck.map(|recheck| recheck.due).filter(|due| *due > Instant::now())
    }

    /// Returns what to poll for the terminal's input, while there are keys to write.
    pub fn keys_interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        if self.keys.is_empty() {
            return None;
        }
        Some((self.terminal()?, PollFlags::OUT))
    }

    /// Returns the next thing that an output has to report, if there is one now.
    pub fn read(&mut self, stream: Stream) -> Option<Report> {
        // A packet's status is either the first of these, or flags among which the second means a change of
        // settings.
        const TIOCPKT_DATA: u8 = 0;
        const TIOCPKT_IOCTL: u8 = 0x40;
        loop {
            let mut data = Vec::with_capacity(READ_SIZE);
            match rustix::io::read(self.outputs[stream as usize].as_ref()?, spare_capacity(&mut data)) {
                Err(Errno::AGAIN) => return None,
                Ok(0) | Err(_) => {
                    self.close(stream);
                    return None;
                }
                Ok(_) => {}
            }
            let status =
                if stream == Stream::Terminal && self.is_packet_mode { data.remove(0) } else { TIOCPKT_DATA };
            if status == TIOCPKT_DATA {
                self.unacknowledged[stream as usize] += data.len();
                return Some(Report::Output(stream, data));
            }
            if status & TIOCPKT_IOCTL != 0
                && let Some(report) = self.take_over_terminal()
            {
                return Some(report);
            }
        }
    }

    /// Takes over a terminal that has no packet mode. A change of its settings would go unnoticed, so it
    /// needs every key from the start.
    pub fn claim_terminal(&mut self) -> Option<Report> {
        if self.is_packet_mode { None } else { self.take_over_terminal() }
    }

    /// Moves echo and editing inside, and returns the report that tells the host, unless that has been told
    /// already.
    fn take_over_terminal(&mut self) -> Option<Report> {
        // This is done every time, because a program that restores the settings that it found brings EXTPROC
        // back.
        self.edit_lines_inside();
        if !self.terminal_is_shared {
            return None;
        }
        self.terminal_is_shared = false;
        Some(Report::TerminalWanted)
    }

    /// Turns EXTPROC off, so that the sandbox's terminal echoes and edits lines itself.
    fn edit_lines_inside(&self) {
        if let Some(master) = self.terminal()
            && let Ok(mut settings) = termios::tcgetattr(master)
            && settings.local_modes.contains(LocalModes::EXTPROC)
        {
            settings.local_modes.remove(LocalModes::EXTPROC);
            let _ = termios::tcsetattr(master, OptionalActions::Now, &settings);
        }
    }

    /// Notes that the reader has written out `count` bytes of an output.
    pub fn acknowledge_output(&mut self, stream: Stream, count: usize) {
        self.unacknowledged[stream as usize] = self.unacknowledged[stream as usize].saturating_sub(count);
    }

    pub fn close(&mut self, stream: Stream) {
        self.outputs[stream as usize] = None;
    }

    pub fn is_open(&self, stream: Stream) -> bool {
        self.outputs[stream as usize].is_some()
    }

    /// Ends the input once the command has ended. What the command left running can go on writing.
    pub fn leave_to_background(&mut self) {
        self.input = None;
        self.input_reader = None;
        self.chunk = None;
        self.terminal_slave = None;
        self.unacknowledged = [0; 3];
        self.keys = Vec::new();
    }

    /// Queues keys for the terminal.
    pub fn accept_keys(&mut self, keys: &[u8]) {
        // Under EXTPROC this key would be plain data, unless all before it had been read.
        if keys == [END_OF_FILE_KEY] {
            self.edit_lines_inside();
        }
        self.keys.extend(keys);
    }

    /// Writes as many keys as the terminal takes, and drops them all if it fails. Returns a report once none
    /// is left.
    pub fn write_keys(&mut self) -> Option<Report> {
        let count = match rustix::io::write(self.terminal()?, &self.keys) {
            Err(Errno::AGAIN) => 0,
            written => written.unwrap_or(self.keys.len()),
        };
        self.keys.drain(..count);
        if self.keys.is_empty() { Some(Report::KeysTaken) } else { None }
    }

    /// Queues a chunk of standard input. An empty chunk ends the input.
    pub fn accept_input(&mut self, chunk: &[u8]) {
        if chunk.is_empty() {
            self.input_has_ended = true;
            if self.chunk.is_none() {
                self.input = None;
            }
            return;
        }
        let was_bulk = self.is_bulk_input();
        self.input_received += chunk.len();
        if !was_bulk
            && self.is_bulk_input()
            && let Some(input) = &self.input
        {
            let _ = fcntl_setpipe_size(input, 2 * BULK_INPUT_CHUNK);
        }
        // A client that attached earlier may have left a chunk.
        self.chunk.get_or_insert_default().extend(chunk);
    }

    /// Returns whether so much input has come that the command is plainly reading it.
    fn is_bulk_input(&self) -> bool {
        self.input_received >= BULK_INPUT_CHUNK
    }

    /// Writes more of the current chunk, when the pipe has room. Returns a report once the command has taken
    /// it.
    pub fn write_input(&mut self) -> Option<Report> {
        let chunk = self.chunk.as_mut()?;
        if !chunk.is_empty() {
            let written = rustix::io::write(self.input.as_ref()?, chunk).unwrap_or(0);
            chunk.drain(..written);
            return None;
        }
        // On gVisor a pipe is writable while it has any room left, so that does not prove that the chunk was
        // read.
        if !self.is_bulk_input() && self.unread_in_pipe() > 0 {
            let delay =
                self.recheck.map_or(FIRST_RECHECK_DELAY, |last| MAX_RECHECK_DELAY.min(last.delay * 2));
            self.recheck = Some(Recheck { due: Instant::now() + delay, delay });
            return None;
        }
        self.chunk = None;
        self.recheck = None;
        if self.input_has_ended {
            self.input = None;
        }
        Some(Report::InputTaken)
    }

    fn unread_in_pipe(&self) -> usize {
        let Some(reader) = &self.input_reader else { return 0 };
        rustix::io::ioctl_fionread(reader).unwrap_or(0) as usize
    }

    /// Returns how many bytes of its input the command has read.
    pub fn input_read(&self) -> usize {
        let unwritten = self.chunk.as_ref().map_or(0, Vec::len);
        self.input_received.saturating_sub(self.unread_in_pipe() + unwritten)
    }
}
