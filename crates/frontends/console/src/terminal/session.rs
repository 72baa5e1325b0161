//! Runs `gabion shell` on a pseudo-terminal, and keeps the screen that it draws.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::lock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use serde_json::Value;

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
    /// It is `None` once the process has been reaped, after which its id may be another process's.
    child: Mutex<Option<Child>>,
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
    /// Starts a shell in the named sandbox, and a thread that reads its output.
    pub fn start(name: &str, size: Size) -> io::Result<Arc<Self>> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        set_size(&master, size)?;
        let device = pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut settings = termios::tcgetattr(&device)?;
        settings.input_modes |= termios::InputModes::IUTF8;
        termios::tcsetattr(&device, termios::OptionalActions::Now, &settings)?;
        // In a group of its own, the shell neither gets the console's Ctrl-C nor can signal the console as part of its job.
        let child = Command::new("/proc/self/exe")
            .arg0("gabion")
            .args(["shell", name])
            .current_dir("/")
            .process_group(0)
            .envs([("TERM", "xterm-256color"), ("COLORTERM", "truecolor")])
            .stdin(device.try_clone()?)
            .stdout(device.try_clone()?)
            .stderr(device)
            .spawn()?;

        let (rows, columns) = size.bounded();
        let parser = vt100::Parser::new_with_callbacks(rows, columns, SCROLLBACK, QueryReplies::default());
        let emulator = Mutex::new(Emulator { parser, version: 0, has_ended: false });
        let session =
            Arc::new(Self { master, child: Mutex::new(Some(child)), emulator, changed: Condvar::new() });
        let reader = session.clone();
        std::thread::Builder::new().spawn(move || reader.read_output())?;
        Ok(session)
    }

    /// Feeds the shell's output to the emulator until the terminal closes, and then reaps the shell.
    fn read_output(&self) {
        let mut chunk = [0; CHUNK_SIZE];
        loop {
            match rustix::io::read(&self.master, &mut chunk) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    if self.wait_for(PollFlags::IN) == Ok(0) {
                        self.continue_if_stopped();
                    }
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
        let child = lock(&self.child).take();
        if let Some(mut child) = child {
            let _ = child.wait();
        }
        self.update(|emulator| emulator.has_ended = true);
    }

    fn wait_for(&self, interest: PollFlags) -> rustix::io::Result<usize> {
        poll(&mut [PollFd::new(&self.master, interest)], Some(&POLL_TIMEOUT))
    }

    /// `gabion shell` stops when its command does, and here no shell is above it to say `fg`.
    fn continue_if_stopped(&self) {
        if self.has_stopped() {
            self.signal(Signal::CONT);
        }
    }

    /// Collects the shell's report that it has stopped, if there is one.
    fn has_stopped(&self) -> bool {
        let child = lock(&self.child);
        let Some(child) = child.as_ref() else { return false };
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
        matches!(rustix::process::waitid(WaitId::Pid(Pid::from_child(child)), options), Ok(Some(_)))
    }

    fn signal(&self, signal: Signal) {
        if let Some(child) = lock(&self.child).as_ref() {
            let _ = rustix::process::kill_process(Pid::from_child(child), signal);
        }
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
        self.signal(Signal::HUP);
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
        // The kernel signals only processes that have this as their controlling terminal, and the shell does not.
        self.signal(Signal::WINCH);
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
