//! A pseudo-terminal with a shell behind it, and the screen that the shell draws.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use serde_json::Value;

use super::shell::{self, Signals, Target};
use super::{ScreenRequest, Size, frame};

const SCROLLBACK: usize = 2000;
/// A few bytes can ask for 65,535 repeats of a character, so only this many are processed each time that the screen is locked.
const CHUNK_SIZE: usize = 512;
/// How long a request for the screen waits for a change.
const MAX_WAIT_TIME: Duration = Duration::from_secs(20);
const TYPING_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

pub struct Session {
    master: OwnedFd,
    signals: Signals,
    emulator: Mutex<Emulator>,
    changed: Condvar,
}

struct Emulator {
    parser: vt100::Parser<QueryReplies>,
    /// Counts the changes, so that the page can wait for the next.
    version: u64,
    has_ended: bool,
}

/// The pending replies to a program's queries about the terminal. Some programs wait for these before they draw. No reply repeats
/// anything that the program sent.
#[derive(Default)]
struct QueryReplies(String);

impl vt100::Callbacks for QueryReplies {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        parameters: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        match (prefix, action, parameters.first().and_then(|values| values.first())) {
            // These ask for the terminal's status, for the cursor's position, and for the device's attributes.
            (None, 'n', Some(5)) => self.0 += "\x1b[0n",
            (None, 'n', Some(6)) => self.0 += &format!("\x1b[{};{}R", row + 1, column + 1),
            (None, 'c', None | Some(0)) => self.0 += "\x1b[?1;2c",
            _ => {}
        }
    }
}

impl Session {
    /// Starts a thread that relays a shell in the sandbox, and another that reads its output. The caller is on one of the
    /// runtime's threads.
    pub fn start(target: Target, size: Size) -> io::Result<Arc<Self>> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        set_size(&master, size)?;
        let device = pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut settings = termios::tcgetattr(&device)?;
        settings.input_modes |= termios::InputModes::IUTF8;
        termios::tcsetattr(&device, termios::OptionalActions::Now, &settings)?;
        rustix::io::ioctl_fionbio(&device, true)?;

        let (rows, columns) = size.bounded();
        let parser = vt100::Parser::new_with_callbacks(rows, columns, SCROLLBACK, QueryReplies::default());
        let emulator = Mutex::new(Emulator { parser, version: 0, has_ended: false });
        let session =
            Arc::new(Self { master, signals: Signals::default(), emulator, changed: Condvar::new() });
        let reader = session.clone();
        std::thread::Builder::new().spawn(move || reader.read_output())?;
        // Filtering a flood of output would hold up the runtime's only thread, so the relay has a thread of its own.
        let runtime = tokio::runtime::Handle::current();
        let relayed = session.clone();
        std::thread::Builder::new()
            .spawn(move || runtime.block_on(shell::run(target, device, &relayed.signals)))?;
        Ok(session)
    }

    /// Feeds the shell's output to the emulator until the relay closes its end of the terminal.
    fn read_output(&self) {
        let mut chunk = [0; CHUNK_SIZE];
        loop {
            match rustix::io::read(&self.master, &mut chunk) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = self.wait_for(PollFlags::IN);
                }
                Ok(0) | Err(_) => break,
                Ok(length) => {
                    let replies = self.update(|emulator| {
                        emulator.parser.process(&chunk[..length]);
                        std::mem::take(&mut emulator.parser.callbacks_mut().0)
                    });
                    // A program that does not read its input loses the replies.
                    let _ = rustix::io::write(&self.master, replies.as_bytes());
                }
            }
        }
        self.update(|emulator| emulator.has_ended = true);
    }

    fn wait_for(&self, interest: PollFlags) -> rustix::io::Result<usize> {
        poll(&mut [PollFd::new(&self.master, interest)], Some(&POLL_TIMEOUT))
    }

    /// Changes the emulator, and wakes the requests that wait for a new version of the screen.
    fn update<T>(&self, change: impl FnOnce(&mut Emulator) -> T) -> T {
        let mut emulator = lock(&self.emulator);
        emulator.version += 1;
        self.changed.notify_all();
        change(&mut emulator)
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.emulator).has_ended
    }

    /// Detaches the shell, as closing a real terminal would.
    pub fn hang_up(&self) {
        self.signals.hung_up.notify_one();
    }

    /// Returns the screen, once it differs from the version that the page has or `MAX_WAIT_TIME` has passed.
    pub fn screen(&self, request: &ScreenRequest) -> Value {
        // The page has given up its previous request. That is woken here, or it would keep a thread until it timed out.
        if request.after.is_none() {
            self.update(|_| ());
        }
        let is_unchanged =
            |emulator: &mut Emulator| request.after == Some(emulator.version) && !emulator.has_ended;
        let waited = self.changed.wait_timeout_while(lock(&self.emulator), MAX_WAIT_TIME, is_unchanged);
        let (mut emulator, _) = waited.unwrap_or_else(PoisonError::into_inner);
        emulator.parser.screen_mut().set_scrollback(request.back);
        let mut frame = frame::render(emulator.parser.screen());
        emulator.parser.screen_mut().set_scrollback(0);
        frame["version"] = emulator.version.into();
        frame["has_ended"] = emulator.has_ended.into();
        frame
    }

    pub fn type_keys(&self, mut keys: &[u8]) -> io::Result<()> {
        let began = Instant::now();
        while !keys.is_empty() && !self.has_ended() {
            match rustix::io::write(&self.master, keys) {
                Ok(length) => keys = &keys[length..],
                Err(Errno::AGAIN | Errno::INTR) if began.elapsed() < TYPING_TIMEOUT => {
                    let _ = self.wait_for(PollFlags::OUT);
                }
                Err(Errno::AGAIN) => return Err(io::Error::other("its program does not read them")),
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    pub fn resize(&self, size: Size) -> io::Result<()> {
        let (rows, columns) = size.bounded();
        self.update(|emulator| emulator.parser.set_size(rows, columns));
        set_size(&self.master, size)?;
        self.signals.resized.notify_one();
        Ok(())
    }
}

fn set_size(master: &OwnedFd, size: Size) -> rustix::io::Result<()> {
    let (rows, columns) = size.bounded();
    termios::tcsetwinsize(
        master,
        Winsize { ws_row: rows.get(), ws_col: columns.get(), ws_xpixel: 0, ws_ypixel: 0 },
    )
}
