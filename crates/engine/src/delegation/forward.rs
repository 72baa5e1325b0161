//! Runs a parent's command in a process of its own, and forwards its output and its notices to the parent.

use std::cell::RefCell;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use gabion_base::channel::{Channel, wait};
use gabion_base::{Context, Result};
use gabion_image_library::NoProgress;
use gabion_image_library::build::Watcher;
use gabion_jail::sys;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};
use rustix::thread::UnshareFlags;

use super::messages::Reply;
use crate::operation::{Activity, Frontend, WriteReport};

const OUTPUT_CHUNK_SIZE: usize = 64 << 10;

/// Does `work`, which returns whether it has succeeded, and then sends [`Reply::Ended`].
///
/// The work is done in a fork, so that it can be ended when the client goes. `log --follow` would otherwise go on for nobody.
pub(super) fn run_for_client(
    client: &mut Channel,
    work: impl FnOnce(&dyn Frontend) -> Result<bool>,
) -> Result<()> {
    let Some(pid) = sys::fork(UnshareFlags::empty()).cannot("run the command")? else {
        sys::run_with_one_descriptor(client, |client| {
            let frontend = ClientFrontend { client: RefCell::new(client) };
            match work(&frontend) {
                Ok(true) => 0,
                Ok(false) => 1,
                Err(error) => {
                    frontend.warn(&error);
                    1
                }
            }
        })
    };
    let has_exited = wait_for_exit(pid, client);
    if !matches!(has_exited, Ok(true)) {
        kill_process(pid, Signal::TERM).cannot("end the command")?;
        has_exited.cannot("wait")?;
        return Ok(());
    }
    let waited = waitpid(Some(pid), WaitOptions::empty()).cannot("wait")?;
    let has_succeeded = waited.is_some_and(|(_, status)| status.exit_status() == Some(0));
    client.send(&Reply::Ended { has_succeeded }).cannot("answer")
}

/// Returns true when the process has exited, or false if the client goes first.
fn wait_for_exit(pid: Pid, client: &Channel) -> io::Result<bool> {
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    loop {
        let interests = [Some((client.as_fd(), PollFlags::IN)), Some((process.as_fd(), PollFlags::IN))];
        let [client_events, process_events] = wait(interests, None)?;
        // The client sends nothing after its request, so any event means that it has gone.
        if !client_events.is_empty() {
            return Ok(false);
        }
        if !process_events.is_empty() {
            return Ok(true);
        }
    }
}

/// The parent, as the engine's operations see it. It gets finished text, and none of the data that the text was made from.
struct ClientFrontend<'a> {
    client: RefCell<&'a mut Channel>,
}

impl ClientFrontend<'_> {
    fn send(&self, reply: &Reply) -> io::Result<()> {
        self.client.borrow_mut().send(reply)
    }
}

impl Write for &ClientFrontend<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(OUTPUT_CHUNK_SIZE)];
        self.send(&Reply::Output(chunk.to_vec()))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Frontend for ClientFrontend<'_> {
    fn notice(&self, lines: Vec<String>) {
        let _ = self.send(&Reply::Notice(lines));
    }

    fn output(&self, _may_page: bool, write: WriteReport<'_>) -> Result<()> {
        let mut out = BufWriter::with_capacity(OUTPUT_CHUNK_SIZE, self);
        write(&mut out).and_then(|()| out.flush()).cannot("write the report")
    }

    /// None of a parent's commands has progress to show.
    fn progress(&self, _activity: Activity, _done: u64, _total: u64) {}

    /// A parent is never asked, so it has to say `--force`.
    fn confirm(&self, _question: &str) -> Option<bool> {
        None
    }

    fn image_watcher(&self) -> &dyn Watcher {
        &NoProgress
    }
}
