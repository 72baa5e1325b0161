//! Carries out a template's build in the background, and records its result.

use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Time, lock};
use gabion_engine::images::build::{StepFailure, StepStart};
use gabion_engine::images::template::{Recipe, TemplateSource};
use gabion_engine::operation::Operation;
use gabion_engine::worker::Event;
use gabion_http::{Failure, observe};
use gabion_policy::units::show_duration;
use gabion_protocol::key::Key;
use serde_json::json;
use tokio::sync::Notify;

use super::build_log::BuildLog;
use super::dockerfile::Dockerfile;
use super::release;
use crate::records::template::{Build, Status};
use crate::served::launch;
use crate::server::Server;

/// A build that is under way.
pub(super) struct BuildJob {
    pub server: Arc<Server>,
    pub key: Key,
    pub template: String,
    pub build: Build,
    pub dockerfile: Dockerfile,
    pub log: BuildLog,
}

/// Logs the start of a step, unless the builder added that step itself.
fn log_step(log: &mut BuildLog, dockerfile: &Dockerfile, start: &StepStart) {
    let Some(step) = dockerfile.step_at(start.line) else { return };
    let cached = if start.is_cached { " (cached)" } else { "" };
    log.add("info", &format!("[step {step}] {}{cached}", Dockerfile::to_client_form(&start.text)));
}

fn describe_failure(step: usize, failure: &StepFailure) -> String {
    let mut message = format!("step {step} failed: {}", failure.reason);
    if !failure.flags.is_empty() {
        message += &format!("; the operator can let that through: gabion serve {}", failure.flags.join(" "));
    }
    message
}

impl BuildJob {
    /// Builds the image, tries its start command, and in a cluster publishes it. The error has the message and the
    /// step.
    async fn build_image(&mut self, recipe: Recipe) -> Result<(), (String, Option<String>)> {
        let dockerfile = &self.dockerfile;
        let log = &mut self.log;
        self.build.source = Some(TemplateSource::Image(recipe.name.clone()));
        let mut step_failure = None;
        let built = self.server.workers.follow(Operation::BuildTemplate(recipe), |event| match event {
            Event::ImageLog(line) => log.add("info", &line),
            Event::StepStarted(start) => log_step(log, dockerfile, &start),
            Event::StepFailed(failure) => step_failure = Some(failure),
            Event::Notice(_) | Event::Output(_) => {}
        });
        if let Err(error) = built.await {
            if let Some(failure) = step_failure
                && let Some(step) = dockerfile.step_at(failure.line)
            {
                return Err((describe_failure(step, &failure), Some(step.to_string())));
            }
            return Err((Failure::from(error).message, Some("base".to_owned())));
        }
        if self.build.start.is_some() {
            self.log.add("info", "trying the start command");
            launch::try_build(&self.server, &self.build, true)
                .await
                .map_err(|failure| (failure.message, Some("finalize".to_owned())))?;
        }
        if let Some(node) = &self.server.node
            && let Some(source) = &self.build.source
        {
            self.log.add("info", "sending it to the cluster's registry");
            let sent = node.library.publish(Some(&self.key.name), &self.template, source).await;
            sent.map_err(|failure| (failure.message, Some("finalize".to_owned())))?;
        }
        Ok(())
    }

    /// Builds until that ends, times out or is cancelled, and records the result.
    pub async fn run(mut self, recipe: Recipe, cancelled: Arc<Notify>) {
        let time_limit = self.server.ceiling.max_lifetime.unwrap_or(Duration::MAX);
        let too_long = format!(
            "the build took over {}; the operator can raise that: gabion serve --timeout",
            show_duration(time_limit)
        );
        let failure = tokio::select! {
            made = tokio::time::timeout(time_limit, self.build_image(recipe)) => made.unwrap_or(Err((too_long, None))).err(),
            () = cancelled.notified() => Some(("the template was deleted".to_owned(), None)),
        };
        if let Some((message, _)) = &failure {
            self.log.add("error", message);
        }
        let status = if failure.is_some() { Status::Error } else { Status::Ready };
        let build = Build { status, failure, finished: Some(Time::now()), ..self.build };
        let records = self.server.templates(Some(&self.key.name));
        observe::info(
            "built",
            json!({ "key": self.key.name, "template": self.template, "build": build.id, "status": status }),
        );
        let released = tokio::task::block_in_place(|| {
            let _guard = lock(&self.server.records);
            // The template may have been deleted meanwhile.
            let mut template = records.get(&self.template, false).ok()??;
            *template.builds.iter_mut().find(|known| known.id == build.id)? = build.clone();
            if status == Status::Ready
                && let Err(failure) = template.tag(&build.id, &build.tags)
            {
                let failed = template.builds.iter_mut().find(|known| known.id == build.id)?;
                failed.status = Status::Error;
                failed.failure = Some((failure.message, None));
            }
            // A record that fails to be saved may have been written all the same, so no files are released then.
            Some(template.save(&records, &self.key).unwrap_or_default())
        });
        self.server.builds.note_finished(&build.id);
        let _ =
            release(&self.server, &self.key, released.unwrap_or_else(|| Vec::from_iter(build.source))).await;
    }
}
