//! Makes the summary of a sandbox that has ended: how it ended, what was blocked, and what it changed.

use std::path::Path;
use std::time::Duration;

use gabion_audit::Event;
use gabion_base::{Result, Time, tree};
use gabion_guest::protocol::FIRST_JOB;
use gabion_policy::{Host, WorkspaceMode};
use gabion_review::{Changes, Kind};
use gabion_store::{Area, AreaKind};

use super::activity::{Refusals, examples_and_count};
use super::change_log::{LiveMount, file_event};
use super::sessions::{GABION_FAILED, Outcome, Session};
use super::shutdown::Interruption;
use super::state::{Storage, Supervisor};
use crate::limits::Resource;
use crate::messages::{Blocked, Summary};
use crate::presets;

/// How many blocked destinations a summary names.
const MAX_BLOCKED_NAMED: usize = 10;

impl Supervisor<'_> {
    /// Logs the first job's exit, and returns the summary without the changes. The sandbox was up for `duration`.
    pub fn summarize(&mut self, duration: Duration) -> Summary {
        let mut first_job = self.sessions.remove(FIRST_JOB);
        let Outcome { code, signal, error } = self.take_outcome(first_job.as_mut());
        let mut summary = Summary {
            name: self.storage.name().to_owned(),
            code,
            signal,
            error,
            duration,
            commands: self.activity.exec_count,
            hosts_reached: self.activity.hosts_reached.len(),
            limits_hit: std::mem::take(&mut self.resources.hits),
            sync_waits_because: self.syncs.waits_because.take(),
            ..Summary::default()
        };
        if let Some(mut first_job) = first_job {
            if self.guest.is_ready {
                self.log.end_output(first_job.pid, true);
                self.log.record(Event::Exit { pid: first_job.pid, code, signal });
            }
            summary.blocked = self.describe_blocked(&first_job.refusals);
            summary.clues = self.take_clues(&mut first_job, code);
            summary.troubles = first_job.refusals.troubles;
            summary.input_read = first_job.input_read;
        }
        summary.troubles.extend(self.run.config.changes_of_account());
        summary
    }

    /// Returns how the sandbox ended. A lasting sandbox has no first job.
    fn take_outcome(&mut self, first_job: Option<&mut Session>) -> Outcome {
        match (self.shutdown.interruption.take(), first_job) {
            (Some(Interruption::Fault(error)), _) => {
                Outcome { code: GABION_FAILED, signal: None, error: Some(error) }
            }
            (Some(Interruption::Limit(Resource::Timeout)), _) => Outcome::TIMED_OUT,
            (_, Some(first_job)) => first_job.take_outcome(),
            (Some(Interruption::Limit(_)), None) => Outcome::KILLED,
            (Some(Interruption::Abandoned) | None, None) => Outcome::SUCCESS,
        }
    }

    /// Returns the first few blocked destinations, each with its remedy, and how many there are in all.
    pub fn describe_blocked(&self, refusals: &Refusals) -> (Vec<Blocked>, usize) {
        (self.describe_first_blocked(refusals, MAX_BLOCKED_NAMED), refusals.blocked.len())
    }

    /// Returns the first `count` blocked destinations, each with its remedy.
    pub fn describe_first_blocked(&self, refusals: &Refusals, count: usize) -> Vec<Blocked> {
        let mut named = Vec::new();
        for gabion_net::Blocked { host, port, request, remedy } in refusals.blocked.iter().take(count) {
            let mut destination = host.with_port(*port);
            let mut remedy = remedy.clone();
            if let Some((method, path)) = request {
                destination = format!("{method} {destination}{path}");
            } else if remedy.is_some() {
                remedy = self.better_remedy(host, *port).or(remedy);
            }
            named.push(Blocked { destination, remedy });
        }
        named
    }

    /// Returns a remedy for a blocked host that is better than allowing just that host, if there is one.
    fn better_remedy(&self, host: &Host, port: u16) -> Option<String> {
        let config = &self.run.config;
        // A login that was made in this sandbox would leave its tokens in the sandbox's files.
        if let Some(agent) = config.agents.iter().find(|agent| is_login_host(agent.profile(), host)) {
            return Some(format!("gabion login {}", agent.profile().name));
        }
        let preset =
            presets::covering(self.storage.store, config, &self.activity.package_managers, host, port)?;
        Some(format!("--allow {}", preset.name()))
    }

    /// Logs the changed files, and counts them in `summary`.
    ///
    /// A file of the project is logged by its relative path, and one of a writable mount by its full path.
    pub fn log_final_changes(&mut self, summary: &mut Summary) -> Result<()> {
        let record = &self.storage.record;
        let started = self.start_time.wall_clock;
        let mut project = self.storage.final_project_changes()?;
        for LiveMount { path, survey } in std::mem::take(&mut self.change_log.live_mounts) {
            let Some(survey) = survey else {
                if rustix::fs::stat(&path).is_ok_and(|stat| Time::changed(&stat) >= started) {
                    self.log.record(file_event(&path, Kind::Modified, false));
                    summary.changed_in_mounts += 1;
                }
                continue;
            };
            let changes = gabion_review::live_changes(&path, &survey, started)?;
            if path == record.workspace && record.workspace_mode == WorkspaceMode::Live {
                project = changes;
            } else {
                self.change_log.log_changes(&mut self.log, &path, changes.listed(), false);
                summary.changed_in_mounts += changes.listed().len();
            }
        }
        self.change_log.log_changes(&mut self.log, Path::new(""), project.listed(), record.is_reviewed());
        summary.changes = project.count_changes();
        let held_back =
            project.listed().into_iter().filter(|change| change.hold.is_some() && change.ignored.is_none());
        (summary.held_back, _) = examples_and_count(held_back.map(|change| change.path.as_path()));
        Ok(())
    }
}

impl Storage<'_> {
    /// Returns the changes in the project's overlays, after mending any rename that the sandbox's end cut short.
    fn final_project_changes(&self) -> Result<Changes> {
        if !self.has_written_to_project() {
            return Ok(Changes::default());
        }
        let changes = gabion_review::changes(self.subject())?;
        if !changes.has_unfinished_rename {
            return Ok(changes);
        }
        gabion_review::roll_back_renames(self.subject())?;
        gabion_review::changes(self.subject())
    }

    /// Whether the sandbox has written to the project itself, and does not only have a snapshot's changes.
    fn has_written_to_project(&self) -> bool {
        let may_have_entries = |area: &Area| {
            let Some(upper) = &area.upper else { return false };
            let entries = tree::open_dir(&self.sandbox, &upper.0).and_then(tree::entries);
            !entries.is_ok_and(|entries| entries.is_empty())
        };
        self.record.areas.iter().filter(|area| area.part != AreaKind::Other).any(may_have_entries)
    }
}

/// Returns whether the agent of `profile` asks `host` for its tokens.
fn is_login_host(profile: &gabion_policy::agent::Profile, host: &Host) -> bool {
    let Some(login) = &profile.login else { return false };
    let Some(refresh) = &login.refresh else { return false };
    refresh.url.split('/').nth(2) == Some(host.to_string().as_str())
}
