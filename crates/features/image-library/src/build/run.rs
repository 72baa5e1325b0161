//! `RUN`: a sandbox in the image so far, whose own layer becomes the image's next.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Error, Result, Time};
use gabion_guest::protocol::{Control, Report, Stdio};
use gabion_image::Layer;
use gabion_image::dockerfile::{Instruction, Variables};
use gabion_store::SandboxImage;
use gabion_view::find_account;

use super::{Builder, Stage};
use gabion_sandbox::messages::{Summary, SupervisorReply};
use gabion_sandbox::sandboxes::{self, StoredSandbox};
use gabion_sandbox::supervisor::{Afterwards, start};

/// Where a here-document with a `#!` line is run from.
const SCRIPT: &str = "/dev/gabion/script";

impl Builder<'_> {
    pub(super) fn run(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        variables: &Variables,
    ) -> Result<(Option<Layer>, Time)> {
        let (runtime, script) = (&stage.configuration.config, instruction.script());
        let is_program = script.starts_with("#!") && !instruction.documents.is_empty();
        let command = instruction.list().unwrap_or_else(|| {
            if is_program { vec![SCRIPT.to_owned()] } else { runtime.in_shell(script.clone()) }
        });
        if command.is_empty() {
            return Err(Error::new("RUN needs a command"));
        }
        let written = instruction
            .flags
            .iter()
            .filter(|(name, _)| name == "mount")
            .map(|(_, value)| variables.word(value));
        let written = written.collect::<Result<Vec<_>>>()?;
        let mounts =
            written.iter().map(|mount| self.parse_mount(stage, mount)).collect::<Result<Vec<_>>>()?;
        let mounted = mounts.iter().map(|mount| self.mount_inputs(mount)).collect::<Result<Vec<_>>>()?;
        let environment: Vec<String> =
            variables.values.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let is_offline = instruction.flag("network") == Some("none");
        let inputs = (
            &command,
            &script,
            &environment,
            &runtime.user,
            &runtime.working_dir,
            &written,
            &mounted,
            is_offline,
        );
        let inputs = serde_json::to_string(&inputs).cannot("describe the step")?;
        self.layer(stage, instruction, &inputs, |builder| {
            let (library, map) = (builder.library, builder.library.map);
            let layers = library.unpack(&stage.layers, map)?;
            let account = find_account(&library.images.store.rooted(&[], &layers)?, &runtime.user)?;
            let config = &mut builder.run.config;
            config.built_layers = layers.len() - stage.inherited;
            config.image = Some(SandboxImage {
                name: format!("line {}", instruction.line),
                manifest: None,
                layers,
                map,
                owner: if map == IdMap::Single { account.ids } else { Ids::ORDINARY },
                user: runtime.user.clone(),
                environment,
                directory: Some(runtime.absolute("")),
                volumes: runtime.volumes(),
                has_host_tools: config.launch.service.as_ref().is_some_and(|service| service.has_host_tools),
            });
            (config.additions.prepared_mounts, config.additions.variables, config.is_offline) =
                (Vec::new(), Vec::new(), is_offline);
            let (_held, draft) = (builder.prepare_mounts(&mounts)?, library.images.draft()?);
            let program = is_program
                .then(|| builder.file_mount(&draft.0.join("script"), &script, SCRIPT.into()))
                .transpose()?;
            builder.run.config.additions.prepared_mounts.extend(program);
            builder.run.command = command.iter().map(OsString::from).collect();
            let layer = builder.execute();
            builder.run.config.is_offline = false;
            layer
        })
    }

    fn execute(&mut self) -> Result<Option<Layer>> {
        let store = self.library.images.store;
        (self.run.stdio, self.run.afterwards) =
            (Stdio { terminal: None, merged: true }, Afterwards::KeepOnSuccess);
        let mut news = start(store, &self.run)?;
        let summary = loop {
            let answer = match news.receive().cannot("hear the supervisor")? {
                Some(SupervisorReply::Started(_)) => Control::Input(Vec::new()),
                Some(SupervisorReply::Report(Report::Output(stream, bytes))) => {
                    self.watcher.output(&bytes);
                    Control::Written(stream, bytes.len())
                }
                Some(SupervisorReply::Finished(summary)) => break summary,
                Some(SupervisorReply::Failed(error)) => return Err(error),
                Some(_) => continue,
                None => return Err(Error::new("the supervisor ended early")),
            };
            let _ = news.send(&answer);
        };
        self.watcher.end_output();
        if summary.code != 0 || summary.error.is_some() {
            return Err(failure(summary));
        }
        summary
            .blocked
            .0
            .iter()
            .for_each(|blocked| self.watcher.note(&format!("{} was blocked", blocked.destination)));
        let mut stored = StoredSandbox::open(store, &summary.name)?;
        stored
            .lock(Duration::from_secs(5))?
            .then_some(())
            .ok_or_else(|| Error::new(format!("{} is in use", summary.name)))?;
        let root = stored.record.areas.iter().find(|area| area.target == Path::new("/"));
        let changes =
            store.stack(&stored.sandbox, root.ok_or_else(|| Error::new("the step's files are gone"))?);
        let layer = changes.and_then(|changes| self.library.layer_of(&changes, self.library.map));
        sandboxes::delete(store, &stored.sandbox).and(layer)
    }
}

fn failure(Summary { name, code, error, limits_hit, blocked: (blocked, _), troubles, .. }: Summary) -> Error {
    let destinations = blocked.iter().map(|blocked| format!("{} was blocked", blocked.destination));
    let reasons = limits_hit
        .into_iter()
        .map(|(_, message)| message)
        .chain(destinations)
        .chain(troubles.into_iter().map(|trouble| trouble.message));
    let mut remedies: Vec<&str> = blocked.iter().filter_map(|blocked| blocked.remedy.as_deref()).collect();
    remedies.dedup();
    let fix = match remedies.is_empty() {
        true => format!("see its output above, or what it ran: gabion log {name} --tree"),
        false => format!("to let that through, add: {}", remedies.join(" ")),
    };
    error.unwrap_or_else(|| {
        Error::new(
            std::iter::once(format!("RUN exited {code}")).chain(reasons).collect::<Vec<_>>().join("; "),
        )
        .fix(fix)
    })
}
