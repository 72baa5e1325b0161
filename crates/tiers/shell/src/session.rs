//! Runs the script of one command, or an interactive prompt, and turns the result into an exit status.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bashkit::{Bash, ExecOptions};
use gabion_base::{Context, Error, text};
use gabion_light::{Command, Outcome, Process, Stream};

use crate::files::ShellFiles;
use crate::input;
use crate::interpreter::{self, HookFlags};
use crate::invocation::{Invocation, ScriptSource};
use crate::limits::MAX_SCRIPT_SIZE;
use crate::refusals::Refusals;
use crate::state::SavedState;

/// Runs `invocation` in a new interpreter. A lasting sandbox's shell state is restored before, and saved after.
pub async fn run(process: &Arc<Process>, command: &Command, invocation: Invocation) -> Outcome {
    let flags = Arc::new(HookFlags::default());
    let refusals = Arc::new(Refusals::default());
    let files = Arc::new(ShellFiles::new(process.clone(), refusals.clone()));
    let mut bash = interpreter::build(process, command, files.clone(), refusals.clone(), flags.clone());
    refusals.cancellation.get_or_init(|| bash.cancellation_token());
    process.set_at_end(bash.cancellation_token());
    let state = SavedState::restore(process, command, &mut bash).await;
    flags.is_logged.store(invocation.is_one_command, Ordering::Relaxed);

    let prefix = if invocation.options.is_empty() {
        String::new()
    } else {
        format!("set {}; ", invocation.options.join(" "))
    };
    let session =
        Session { process, directory: &command.directory, files: &files, refusals: &refusals, prefix };
    let options = || ExecOptions::new().arg0(&invocation.name).positional(&invocation.arguments);
    let outcome = match &invocation.source {
        ScriptSource::Text(script) => session.run_script(&mut bash, script, options()).await,
        ScriptSource::File(name) => {
            let script = process.files().read(&command.directory.join(name), MAX_SCRIPT_SIZE);
            let script = script.cannot_on("read", name).map_err(|error| (127, error))?;
            session.run_script(&mut bash, &String::from_utf8_lossy(&script), options()).await
        }
        ScriptSource::Input => {
            let Ok(script) = process.read_until(None).await else { return Ok(0) };
            session.execute(&mut bash, &String::from_utf8_lossy(&script), options()).await
        }
        ScriptSource::Prompt => session.run_prompt(&mut bash, &flags.has_exited).await,
    };
    if let Some(state) = state {
        state.save(&bash);
    }
    outcome
}

/// What the scripts of one command share.
struct Session<'a> {
    process: &'a Arc<Process>,
    directory: &'a Path,
    files: &'a ShellFiles,
    refusals: &'a Refusals,
    /// The `set` command that goes before each script, on its first line. Options last for only one script.
    prefix: String,
}

impl Session<'_> {
    /// Runs `script`, after reading all of the standard input if the script uses it.
    async fn run_script(&self, bash: &mut Bash, script: &str, mut options: ExecOptions) -> Outcome {
        if input::is_read_by(script, self.process.files(), self.directory) {
            let Ok(input) = self.process.read_until(None).await else { return Ok(0) };
            self.files.note_read(&input);
            options = options.stdin(input);
        }
        self.execute(bash, script, options).await
    }

    /// Runs `script`, unless it is refused, and streams its output.
    async fn execute(&self, bash: &mut Bash, script: &str, options: ExecOptions) -> Outcome {
        self.refusals.check_script(script, self.process.files(), self.directory);
        if let Some(error) = self.refusals.error() {
            return Err((125, error));
        }
        // bashkit buffers a few KiB of each stream. After a refusal it still hands over one of those buffers, which has
        // only earlier output in it, but it no longer awaits the write.
        let last_output = &OnceLock::new();
        let writer = |stream: Stream| {
            move |bytes: Vec<u8>| {
                if self.refusals.error().is_some() && !self.files.is_corrupted(&bytes) {
                    last_output.get_or_init(|| (stream, bytes.clone()));
                }
                self.write_output(stream, bytes)
            }
        };
        let script = format!("{}{script}", self.prefix);
        let result = bash
            .execute(&script)
            .options(options)
            .stdout_fn(writer(Stream::Stdout))
            .stderr_fn(writer(Stream::Stderr))
            .await;
        if let Some(error) = self.refusals.error() {
            if let Some((stream, bytes)) = last_output.get() {
                let _ = self.process.write(*stream, bytes).await;
            }
            return Err((125, error));
        }
        match result {
            Ok(result) => Ok(result.exit_code as u8),
            Err(error @ bashkit::Error::ResourceLimit(_)) => Err((
                125,
                Error::new(format!("the simulated shell gave up: {}", text::escape(error.to_string())))
                    .fix("use --isolation process, or raise --memory if the limit is one of bytes"),
            )),
            Err(error) => {
                let _ = self.process.write(Stream::Stderr, format!("bash: {error}\n").as_bytes()).await;
                Ok(if matches!(error, bashkit::Error::Parse { .. }) { 2 } else { 1 })
            }
        }
    }

    async fn write_output(&self, stream: Stream, bytes: Vec<u8>) -> bashkit::Result<()> {
        if stream == Stream::Stdout && self.files.is_corrupted(&bytes) {
            self.refusals.refuse("text that is not UTF-8, which iconv can convert".to_owned());
        }
        if self.refusals.error().is_some() {
            return Err(bashkit::Error::Cancelled);
        }
        self.process.write(stream, &bytes).await.map_err(|_| bashkit::Error::Cancelled)
    }

    /// Prompts for commands and runs them, until `exit` or the end of the input.
    async fn run_prompt(&self, bash: &mut Bash, has_exited: &AtomicBool) -> Outcome {
        let mut script = String::new();
        let mut code = 0;
        while !has_exited.load(Ordering::Relaxed) {
            let prompt = if script.is_empty() {
                format!("{}$ ", self.process.sandbox.config.name)
            } else {
                "> ".into()
            };
            let _ = self.process.write(Stream::Stderr, prompt.as_bytes()).await;
            let line = self.process.read_until(Some(b'\n')).await.unwrap_or_default();
            if line.is_empty() {
                break;
            }
            script += &String::from_utf8_lossy(&line);
            // An empty line runs even an incomplete script, so that the user sees its syntax error.
            if line == b"\n" || (!line.ends_with(b"\\\n") && bash.analyze(&script).is_ok()) {
                code = self.execute(bash, &std::mem::take(&mut script), ExecOptions::new()).await?;
            }
        }
        Ok(code)
    }
}
