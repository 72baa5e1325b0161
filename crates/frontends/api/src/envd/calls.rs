//! The server's end of a file call, which a process inside the sandbox answers.

use std::time::Duration;

use gabion_base::channel::unframe;
use gabion_engine::link::Link;
use gabion_engine::{SupervisorReply, SupervisorRequest, Task};
use gabion_guest::calls::{Action, Answer, Call, Entry};
use gabion_guest::protocol::{Control, Report, Stdio, Stream, Work};
use gabion_http::{Failure, Outcome};
use rustix::io::Errno;

use super::refusal;
use crate::served::ServedSandbox;

const MAX_ANSWER_SIZE: usize = 256 * 1024;
/// The limit on the size of all the answers that make one reply.
const MAX_BATCH_SIZE: usize = 32 << 20;
const MAX_PATH_LENGTH: usize = 4096;
/// The label of a watch that is polled, and that therefore outlasts its client.
pub const WATCHER: &str = "watcher";

/// A file call that is under way, from which answers are read.
pub struct FileCall {
    pub job: u32,
    link: Link,
    unread: Vec<u8>,
    /// Whether the call has yet to take the last chunk of input that was sent.
    has_pending_input: bool,
    has_ended: bool,
}

impl FileCall {
    pub async fn start(
        served: &ServedSandbox,
        user: Option<String>,
        path: String,
        action: Action,
    ) -> Outcome<Self> {
        let other = if let Action::MoveTo(other) = &action { other } else { &path };
        if [&path, other].iter().any(|path| path.len() > MAX_PATH_LENGTH || path.contains('\0')) {
            return Err(Failure::invalid("the path is over 4096 bytes, or has a NUL in it"));
        }
        let task = Task {
            label: matches!(action, Action::Watch { is_polled: true, .. }).then(|| WATCHER.to_owned()),
            work: Work::Call(Call { path, action }),
            environment: Vec::new(),
            directory: Some(gabion_store::StoredPath("/".into())),
            stdio: Stdio::default(),
            is_input_null: false,
            timeout: Some(Duration::ZERO),
            user,
            is_detached: false,
        };
        Self::from_reply(served.ask(&SupervisorRequest::Run { task, may_be_stale: false }, refusal).await?)
    }

    pub fn from_reply(answer: (Link, SupervisorReply)) -> Outcome<Self> {
        let (link, SupervisorReply::Started(started)) = answer else { return Err(Failure::gone()) };
        Ok(Self {
            job: started.command,
            link,
            unread: Vec::new(),
            has_pending_input: false,
            has_ended: false,
        })
    }

    /// Waits for the supervisor's next message, and takes it into account.
    async fn receive(&mut self) -> Outcome<()> {
        match self.link.receive().await.ok_or_else(Failure::gone)? {
            SupervisorReply::Report(Report::Output(stream, bytes)) => {
                self.link.post(&Control::Written(stream, bytes.len()));
                if stream == Stream::Stdout {
                    self.unread.extend_from_slice(&bytes);
                }
            }
            SupervisorReply::Report(Report::InputTaken) => self.has_pending_input = false,
            SupervisorReply::Finished(summary) => {
                self.has_ended = true;
                if summary.signal == Some(nix::libc::SIGXFSZ as u8) {
                    return Err(Failure::no_space("the file is larger than the sandbox's disk"));
                }
                if let Some(error) = summary.error {
                    return Err(refusal(error));
                }
                if summary.code != 0 {
                    return Err(refusal(gabion_base::Error::new(
                        "the file call was killed inside the sandbox",
                    )));
                }
            }
            SupervisorReply::Detached => return Err(Failure::conflict("another call is using the watcher")),
            _ => {}
        }
        Ok(())
    }

    /// Returns the next answer, with the length of its frame. It is safe to cancel.
    async fn next_with_length(&mut self) -> Outcome<(Answer, usize)> {
        let garbled =
            || Failure::from(gabion_base::Error::new("the sandbox garbled the answer to a file call"));
        loop {
            match unframe(&self.unread, MAX_ANSWER_SIZE).map_err(|_| garbled())? {
                Some((Answer::Failed { errno, path }, _)) => {
                    return Err(Failure::of_file(Errno::from_raw_os_error(errno.clamp(1, 4095)), &path));
                }
                Some((answer, length)) => {
                    self.unread.drain(..length);
                    return Ok((answer, length));
                }
                None if self.has_ended => return Err(garbled()),
                None => self.receive().await?,
            }
        }
    }

    pub async fn next(&mut self) -> Outcome<Answer> {
        self.next_with_length().await.map(|(answer, _)| answer)
    }

    /// Returns all answers up to the next [`Answer::Done`].
    pub async fn batch(&mut self) -> Outcome<Vec<Answer>> {
        let mut batch = Vec::new();
        let mut size = 0;
        loop {
            let (answer, length) = self.next_with_length().await?;
            if let Answer::Done = answer {
                return Ok(batch);
            }
            size += length + size_of::<Answer>();
            batch.push(answer);
            if size > MAX_BATCH_SIZE {
                return Err(Failure::too_large("the answer is over 32 MiB; ask for less"));
            }
        }
    }

    pub async fn entry(&mut self) -> Outcome<Entry> {
        if let Answer::Entry(entry) = self.next().await? {
            Ok(entry)
        } else {
            Err(gabion_base::Error::new("a file call gave no entry").into())
        }
    }

    /// Returns the next chunk of a file that is being read, whose content follows its entry.
    pub async fn bytes(&mut self) -> Outcome<Option<Vec<u8>>> {
        while self.unread.is_empty() && !self.has_ended {
            self.receive().await?;
        }
        let bytes = std::mem::take(&mut self.unread);
        Ok(if bytes.is_empty() { None } else { Some(bytes) })
    }

    /// Sends a chunk of input, once the chunk before has been taken. An empty chunk ends the input.
    pub async fn feed(&mut self, chunk: Vec<u8>) -> Outcome<()> {
        while self.has_pending_input && !self.has_ended && self.unread.is_empty() {
            self.receive().await?;
        }
        // A call that answers before the end of its input has failed.
        if self.has_pending_input {
            return Err(self.next().await.err().unwrap_or_else(Failure::gone));
        }
        self.has_pending_input = !chunk.is_empty();
        self.link.post(&Control::Input(chunk));
        Ok(())
    }
}
