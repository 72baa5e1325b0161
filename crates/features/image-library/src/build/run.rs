//! Carries out `RUN`, in a sandbox on the image so far. The sandbox's changes become the image's next layer.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use gabion_base::channel::Channel;
use gabion_base::ids::IdMap;
use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::{Control, Report, Stdio};
use gabion_image::Layer;
use gabion_image::dockerfile::{Instruction, Variables};
use gabion_sandbox::messages::{Summary, SupervisorReply};
use gabion_sandbox::sandboxes::{self, StoredSandbox};
use gabion_sandbox::supervisor::{Afterwards, start};
use gabion_view::find_account;

use super::mount_options::Mount;
use super::mounts::write_file_mount;
use super::step::StepOutput;
use super::{Builder, Stage, expand_flags};

/// A here-document with a `#!` line is run from this path.
const SCRIPT_PATH: &str = "/dev/gabion/script";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// A parsed `RUN` instruction.
struct RunStep {
    line: usize,
    command: Vec<String>,
    script: String,
    /// Whether the script is a here-document with a `#!` line.
    is_program: bool,
    environment: Vec<String>,
    /// The values of `--mount`, with their variables expanded.
    mount_flags: Vec<String>,
    mounts: Vec<Mount>,
    is_offline: bool,
}

impl Builder<'_> {
    pub(super) fn run(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
    ) -> Result<StepOutput> {
        let step = self.parse_run(stage, instruction, variables)?;
        let inputs = self.describe_inputs(stage, &step)?;
        self.cached_layer(stage, instruction, &inputs, |builder| builder.run_in_sandbox(stage, &step))
    }

    fn parse_run(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
    ) -> Result<RunStep> {
        let script = instruction.script();
        let is_program = script.starts_with("#!") && !instruction.documents.is_empty();
        let command = match instruction.list() {
            Some(words) => words,
            None if is_program => vec![SCRIPT_PATH.to_owned()],
            None => stage.configuration.config.in_shell(script.clone()),
        };
        if command.is_empty() {
            return Err(Error::new("RUN needs a command"));
        }
        let mount_flags = expand_flags(instruction, "mount", variables)?;
        let mut mounts = Vec::new();
        for flag in &mount_flags {
            mounts.push(self.parse_mount(stage, flag)?);
        }
        Ok(RunStep {
            line: instruction.line,
            command,
            script,
            is_program,
            environment: variables.values.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            mount_flags,
            mounts,
            is_offline: instruction.flag("network") == Some("none"),
        })
    }

    /// Describes the step for its cache key. Any change to this text makes all cached `RUN` steps miss.
    fn describe_inputs(&self, stage: &Stage, step: &RunStep) -> Result<String> {
        let mut mount_fingerprints = Vec::new();
        for mount in &step.mounts {
            mount_fingerprints.push(self.mount_fingerprint(mount)?);
        }
        let run_config = &stage.configuration.config;
        let inputs = (
            &step.command,
            &step.script,
            &step.environment,
            &run_config.user,
            &run_config.working_dir,
            &step.mount_flags,
            &mount_fingerprints,
            step.is_offline,
        );
        serde_json::to_string(&inputs).cannot("describe the step")
    }

    fn run_in_sandbox(&mut self, stage: &Stage, step: &RunStep) -> Result<Option<Layer>> {
        self.configure_sandbox(stage, step)?;
        let _mount_guard = self.prepare_mounts(&step.mounts)?;
        let draft = self.library.images.draft()?;
        if step.is_program {
            let mount = write_file_mount(&draft.0.join("script"), &step.script, SCRIPT_PATH.into())?;
            self.run.config.additions.prepared_mounts.push(mount);
        }
        self.run.command = step.command.iter().map(OsString::from).collect();
        let layer = self.execute();
        self.run.config.is_offline = false;
        layer
    }

    /// Gives the sandbox the stage's image, and clears what the previous step added to it.
    fn configure_sandbox(&mut self, stage: &Stage, step: &RunStep) -> Result<()> {
        let store = self.library.images.store;
        let image = self.use_stage_image(stage)?;
        image.name = format!("line {}", step.line);
        image.environment.clone_from(&step.environment);
        let account = find_account(&store.rooted(&[], &image.layers)?, &image.user)?;
        if image.map == IdMap::Single {
            image.owner = account.ids;
        }
        let config = &mut self.run.config;
        config.additions.prepared_mounts.clear();
        config.additions.variables.clear();
        config.is_offline = step.is_offline;
        Ok(())
    }

    /// Runs the step's sandbox, and returns its changes as a layer.
    fn execute(&mut self) -> Result<Option<Layer>> {
        let summary = self.run_to_end(Afterwards::KeepOnSuccess)?;
        if summary.code != 0 || summary.error.is_some() {
            let error = self.describe_failure("RUN", summary);
            return Err(self.with_withheld_secrets(error));
        }
        for blocked in &summary.blocked.0 {
            self.watcher.note(&format!("{} was blocked", blocked.destination));
        }
        self.pack_and_delete(&summary.name)
    }

    /// Starts the sandbox as it is configured, and returns when it has ended.
    pub(super) fn run_to_end(&mut self, afterwards: Afterwards) -> Result<Summary> {
        self.run.stdio = Stdio { terminal: None, merged: true };
        self.run.afterwards = afterwards;
        let mut channel = start(self.library.images.store, &self.run)?;
        let summary = self.relay_output(&mut channel)?;
        self.watcher.end_output();
        Ok(summary)
    }

    /// Passes the command's output to the watcher until the sandbox ends. The command gets an empty input.
    fn relay_output(&self, channel: &mut Channel) -> Result<Summary> {
        loop {
            match channel.receive().cannot("hear the supervisor")? {
                Some(SupervisorReply::Started(_)) => {
                    let _ = channel.send(&Control::Input(Vec::new()));
                }
                Some(SupervisorReply::Report(Report::Output(stream, bytes))) => {
                    self.watcher.output(&bytes);
                    let _ = channel.send(&Control::Written(stream, bytes.len()));
                }
                Some(SupervisorReply::Finished(summary)) => return Ok(summary),
                Some(SupervisorReply::Failed(error)) => return Err(error),
                Some(_) => {}
                None => return Err(Error::new("the supervisor ended early")),
            }
        }
    }

    /// Packs the changes of the finished sandbox `name`, and deletes the sandbox even if the packing fails.
    fn pack_and_delete(&self, name: &str) -> Result<Option<Layer>> {
        let store = self.library.images.store;
        let mut stored = StoredSandbox::open(store, name)?;
        if !stored.lock(LOCK_TIMEOUT)? {
            return Err(Error::new(format!("{name} is in use")));
        }
        let Some(root) = stored.record.areas.iter().find(|area| area.target == Path::new("/")) else {
            return Err(Error::new("the step's files are gone"));
        };
        let layer = match store.stack(&stored.sandbox, root) {
            Ok(changes) => self.library.pack_changes(&changes, self.library.map),
            Err(error) => Err(error),
        };
        sandboxes::delete(store, &stored.sandbox)?;
        layer
    }

    /// Returns the sandbox's own error, or else one with the exit status of `program` and all that may have caused it.
    /// It also notes the flags that would let through what was blocked.
    pub(super) fn describe_failure(&mut self, program: &str, summary: Summary) -> Error {
        if let Some(error) = summary.error {
            return error;
        }
        let (blocked, _) = &summary.blocked;
        let mut reasons = vec![format!("{program} exited {}", summary.code)];
        reasons.extend(summary.limits_hit.into_iter().map(|(_, message)| message));
        reasons.extend(blocked.iter().map(|blocked| format!("{} was blocked", blocked.destination)));
        reasons.extend(summary.troubles.into_iter().map(|trouble| trouble.message));
        self.unblocking_flags = blocked.iter().filter_map(|blocked| blocked.remedy.clone()).collect();
        self.unblocking_flags.dedup();
        let fix = if self.unblocking_flags.is_empty() {
            format!("see its output above, or what it ran: gabion log {} --tree", summary.name)
        } else {
            format!("to let that through, add: {}", self.unblocking_flags.join(" "))
        };
        Error::new(reasons.join("; ")).fix(fix)
    }

    /// Adds the files with secrets to a failed command's error, since the command may have needed one of them.
    fn with_withheld_secrets(&self, error: Error) -> Error {
        let Some(withheld) = self.describe_withheld_secrets() else { return error };
        let advice = "if it needs one of those files, add: --show FILE";
        let fix = match &error.fix {
            Some(fix) => format!("{fix}; {advice}"),
            None => advice.to_owned(),
        };
        Error { message: format!("{}; {withheld}", error.message), fix: Some(fix), ..error }
    }
}
