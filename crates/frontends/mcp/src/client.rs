//! Runs commands and file calls in a sandbox, by asking its supervisor.

use std::time::Duration;

use gabion_base::channel::unframe;
use gabion_base::{Error, Result, text};
use gabion_engine::link::Link;
use gabion_engine::{Started, Summary, SupervisorReply, SupervisorRequest, Task};
use gabion_guest::calls::{Action, Answer, Call};
use gabion_guest::protocol::{BULK_INPUT_CHUNK, Control, Report, Stdio, Stream, Work};
use gabion_policy::Isolation;

use crate::backend::{Backend, ReachedSandbox, SandboxAction};

/// The limit on a file that is read or edited, and on a screenshot.
pub const MAX_FILE_SIZE: usize = 16 << 20;
const FILE_TIMEOUT: Duration = Duration::from_secs(60);

/// One tool call's access to a sandbox.
pub struct SandboxClient<'a> {
    backend: &'a dyn Backend,
    sandbox: ReachedSandbox,
    /// The timeout of a task that has none of its own.
    timeout: Duration,
}

/// A task that has started in the sandbox. Dropping it kills the task, so a call that is given up takes its command with it.
pub struct Job {
    link: Link,
    pub started: Started,
    /// It is false for a task that is detached, or has finished.
    kill_on_drop: bool,
}

/// How a task ended, with all that it wrote.
pub struct JobOutput {
    pub summary: Summary,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.kill_on_drop {
            self.link.post(&Control::Signal { number: nix::libc::SIGKILL, whole_group: true });
        }
    }
}

/// Returns a task for `work`, with the defaults for all else.
pub fn default_task(work: Work) -> Task {
    Task {
        work,
        environment: Vec::new(),
        directory: None,
        stdio: Stdio::default(),
        is_input_null: false,
        timeout: None,
        user: None,
        is_detached: false,
        label: None,
    }
}

impl<'a> SandboxClient<'a> {
    /// Looks the sandbox up. Without a `timeout`, that of file calls applies.
    pub async fn new(backend: &'a dyn Backend, name: String, timeout: Option<Duration>) -> Result<Self> {
        let timeout = timeout.unwrap_or(FILE_TIMEOUT);
        let sandbox = backend.reach(name, timeout).await?;
        Ok(Self { backend, sandbox, timeout })
    }

    pub fn tier(&self) -> Isolation {
        self.sandbox.stored.record.isolation
    }

    /// Starts the task. If the sandbox has fallen behind its project, it is restarted first.
    pub async fn start(&self, task: Task) -> Result<Job> {
        let ReachedSandbox { stored, may_be_stale } = &self.sandbox;
        let kill_on_drop = !task.is_detached;
        let task = Task { timeout: task.timeout.or(Some(self.timeout)), ..task };
        let request = |may_be_stale| SupervisorRequest::Run { task: task.clone(), may_be_stale };
        let mut answer = Link::ask(&stored.sandbox, &request(*may_be_stale)).await?;
        if let Some((_, SupervisorReply::Stale)) = answer {
            self.backend.obey(SandboxAction::CatchUp(stored.sandbox.name.clone())).await?;
            answer = Link::ask(&stored.sandbox, &request(false)).await?;
        }
        match answer {
            Some((link, SupervisorReply::Started(started))) => Ok(Job { link, started, kill_on_drop }),
            Some((_, SupervisorReply::Failed(error))) => Err(error),
            _ => Err(Error::new(format!("{} has stopped", stored.sandbox.name))
                .fix("read_log says why; fork it to go on")),
        }
    }

    /// Has the guest act on a file. Returns the bytes that follow its first answer, which for a read are the file's content.
    async fn file_call(&self, path: &str, action: Action, input: &[u8]) -> Result<Vec<u8>> {
        let failed = |reason: &dyn std::fmt::Display| Error::new(format!("{}: {reason}", text::escape(path)));
        if path.is_empty() || path.len() > 4096 || path.contains('\0') {
            return Err(Error::new("the path is empty, is over 4096 bytes, or has a NUL in it"));
        }
        let job = self.start(default_task(Work::Call(Call { path: path.to_owned(), action }))).await?;
        let JobOutput { summary, stdout: mut output, .. } =
            job.collect(input).await.map_err(|error| failed(&error))?;
        match (unframe(&output, MAX_FILE_SIZE), summary.error) {
            (Ok(Some((Answer::Failed { errno, .. }, _))), _) => {
                Err(failed(&nix::errno::Errno::from_raw(errno).desc()))
            }
            (Ok(Some((Answer::Entry(_), length))), None) if summary.code == 0 => Ok(output.split_off(length)),
            (_, Some(error)) => Err(error),
            _ => Err(failed(&format!("the call ended with status {}", summary.code))),
        }
    }

    /// Reads a file, which has to be UTF-8 text.
    pub async fn read(&self, path: &str) -> Result<String> {
        let bytes = self.file_call(path, Action::Read, &[]).await?;
        match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => Ok(text),
            _ => Err(Error::new(format!("{} is not UTF-8 text", text::escape(path)))
                .fix("look at it with run_command")),
        }
    }

    pub async fn write(&self, path: &str, content: &str) -> Result<()> {
        self.file_call(path, Action::Write(Vec::new()), content.as_bytes()).await?;
        Ok(())
    }
}

impl Job {
    /// Feeds `input` to the task and passes its output to `on_output`, until the task has finished.
    pub async fn follow(
        mut self,
        input: &[u8],
        mut on_output: impl FnMut(Stream, &[u8]) -> Result<()> + Send,
    ) -> Result<Summary> {
        // An empty chunk ends the input, and need not wait for the one before to be taken.
        let mut chunks = input.chunks(BULK_INPUT_CHUNK).chain([&[][..]]);
        self.link.post(&Control::Input(chunks.next().unwrap_or_default().to_vec()));
        loop {
            match self.link.receive().await.ok_or_else(|| Error::new("the sandbox was killed"))? {
                SupervisorReply::Report(Report::Output(stream, bytes)) => {
                    on_output(stream, &bytes)?;
                    self.link.post(&Control::Written(stream, bytes.len()));
                }
                SupervisorReply::Report(Report::InputTaken) => {
                    if let Some(chunk) = chunks.next() {
                        self.link.post(&Control::Input(chunk.to_vec()));
                    }
                }
                SupervisorReply::Finished(summary) => {
                    self.kill_on_drop = false;
                    return Ok(summary);
                }
                SupervisorReply::Detached => return Err(Error::new("the user has taken the command over")),
                _ => {}
            }
        }
    }

    /// Feeds `input` to the task, and returns all of its standard output and error once it has finished.
    pub async fn collect(self, input: &[u8]) -> Result<JobOutput> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let on_output = |stream: Stream, bytes: &[u8]| {
            let kept = if stream == Stream::Stderr { &mut stderr } else { &mut stdout };
            kept.extend(bytes);
            if kept.len() > MAX_FILE_SIZE {
                return Err(Error::new("it is over 16 MiB; use run_command"));
            }
            Ok(())
        };
        let summary = self.follow(input, on_output).await?;
        Ok(JobOutput { summary, stdout, stderr })
    }
}
