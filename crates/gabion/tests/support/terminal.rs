//! An interactive shell on a terminal, and the screen that a user would see.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::Child;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use super::{PATIENCE, World};

pub struct Session {
    master: Option<File>,
    pub shell: Child,
    pub screen: vt100::Parser,
}

impl Session {
    /// `gabion` is on its path. Unlike bash, dash does not repair the terminal after a job.
    pub fn open(world: &World) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = || pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        world.write_script("~/bin/gabion", "exec \"$GABION\" \"$@\"");
        let mut shell = world.command("setsid");
        let shell = shell
            .args(["--ctty", "dash", "-i"])
            .env("PS1", "ready> ")
            .stdin(slave())
            .stdout(slave())
            .stderr(slave())
            .spawn()
            .unwrap();
        let mut session = Self {
            master: Some(master.into()),
            shell,
            screen: vt100::Parser::new(50.try_into().unwrap(), 160.try_into().unwrap(), 0),
        };
        session.resize(50, 160);
        session.expect_prompt();
        session
    }

    fn master(&self) -> &File {
        self.master.as_ref().unwrap()
    }

    pub fn press(&mut self, keys: &str) {
        self.master().write_all(keys.as_bytes()).unwrap();
    }

    /// Clears the screen, and types a line.
    pub fn enter(&mut self, line: &str) {
        self.screen.process(b"\x1b[2J\x1b[H");
        self.press(&format!("{line}\r"));
    }

    pub fn resize(&mut self, rows: u16, columns: u16) {
        termios::tcsetwinsize(
            self.master(),
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }

    pub fn settings(&self) -> String {
        format!("{:?}", termios::tcgetattr(self.master()).unwrap())
    }

    #[track_caller]
    fn wait_for(&mut self, what: &str, is_shown: impl Fn(&str) -> bool) {
        let began = Instant::now();
        while !is_shown(&self.screen.screen().contents()) {
            assert!(
                began.elapsed() < PATIENCE,
                "no {what:?} on the screen:\n{}",
                self.screen.screen().contents()
            );
            let [ready] = gabion_base::channel::wait(
                [Some((self.master().as_fd(), PollFlags::IN))],
                Some(Duration::from_millis(100)),
            )
            .unwrap();
            let mut bytes = [0; 4096];
            let length = if ready.is_empty() { 0 } else { self.master().read(&mut bytes).unwrap() };
            self.screen.process(&bytes[..length]);
        }
    }

    /// Waits for a line that is exactly this, so that the echo of a command does not count.
    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        self.wait_for(line, |screen| {
            screen.lines().any(|shown| shown.trim_end().trim_start_matches("^C") == line)
        });
    }

    #[track_caller]
    pub fn expect_words(&mut self, words: &str) {
        self.wait_for(words, |screen| screen.contains(words));
    }

    #[track_caller]
    pub fn expect_question(&mut self, ending: &str) {
        self.wait_for(ending, |screen| screen.trim_end().ends_with(ending));
    }

    #[track_caller]
    pub fn expect_prompt(&mut self) {
        self.wait_for("prompt", |screen| screen.trim_end().ends_with("ready>"));
    }

    pub fn hang_up(&mut self) {
        self.master = None;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.shell.kill().and_then(|()| self.shell.wait());
    }
}
