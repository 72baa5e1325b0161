//! From the end of a sandbox to the exit of its supervisor. What only tidies up is done after the client has its summary.

use std::time::Duration;

use gabion_base::{Error, ErrorKind, Time};
use gabion_guest::protocol::FIRST_JOB;
use gabion_store::{AtDeadline, Discarded, Ending};

use super::clients::Role;
use super::sessions::{Failure, JobId, KILLED, Session};
use super::shutdown::Interruption;
use super::state::Supervisor;
use super::{Afterwards, Past, Restart};
use crate::doors::Doors;
use crate::history;
use crate::limits::Resource;
use crate::messages::{Summary, SupervisorReply};
use crate::sandboxes::relatives;
use crate::{garbage, remains};

/// The highest nice value, as in setpriority(2).
const LOWEST_PRIORITY: i32 = 19;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(3600);

/// The work that can wait until the clients have been answered.
struct Cleanup {
    /// The sandbox's directory, if the sandbox is not kept.
    discarded: Option<Discarded>,
    /// Whether files that the sandbox left outside its project have been kept, so that older ones may have to go.
    has_remains: bool,
    /// Whether it is this supervisor's turn to remove what has expired in the state directory.
    does_housekeeping: bool,
}

impl Supervisor<'_> {
    pub fn finish(mut self) {
        let duration = self.start_time.elapsed();
        self.stop_everything();
        self.clients.withhold_messages();
        self.conclude_other_commands();
        history::keep(self.storage.subject(), &self.change_log.histories);

        let has_expired = matches!(self.shutdown.interruption, Some(Interruption::Limit(Resource::Timeout)))
            && self.storage.action_at_deadline() == AtDeadline::Remove;
        let mut summary = self.summarize(duration);
        log::debug!("{}: finished with status {}, after {duration:?}", self.storage.name(), summary.code);
        self.decide_whether_to_keep(&mut summary, has_expired);
        if !summary.kept && self.run.config.delegates() {
            relatives::remove_descendants(self.storage.store, &self.storage.record.id);
        }
        self.keep_remains(&mut summary);

        let has_remains = summary.left_behind.files > 0;
        let discarded = self.close_record_and_log(&mut summary);
        self.parent = None;
        let does_housekeeping = self.storage.store.claim_housekeeping(HOUSEKEEPING_INTERVAL);
        self.send_last_messages(summary);
        self.clean_up(Cleanup { discarded, has_remains, does_housekeeping });
    }

    /// Ends the workload, the children and the supervisor's threads, and collects what they have yet to report.
    fn stop_everything(&mut self) {
        self.clients.stop_listening(&self.storage.sandbox);
        self.syncs.stop();
        // The kernel's counters may go with the guest, so they are read first.
        let mut limits_hit =
            self.resources.watcher.limits_held_by_kernel(self.activity.orphans, self.resources.limits.pids);
        // After the first job's exit, the guest has killed all else itself.
        if self.sessions.get(FIRST_JOB).is_none_or(Session::is_running) {
            self.guest.kill_and_wait();
            // The reports of what ran just before the end are still on their way.
            while self.read_guest().unwrap_or(false) {}
        }
        self.network.doors = Doors::default();
        self.clients.end_children();

        let wrote_too_large_file = self.sessions.get(FIRST_JOB).is_some_and(Session::wrote_too_large_file);
        let is_disk_full = self.resources.watcher.stop();
        if is_disk_full || wrote_too_large_file {
            limits_hit.push(Resource::Disk);
        }
        for resource in limits_hit {
            self.note_limit_hit(resource);
        }
        self.network.answer_dns();
        self.network.gateway.stop();
        self.read_inbox();

        // Nothing runs inside any more, so the kernel can take the namespaces down while the summary is made.
        self.guest.kill();
        if self.run.is_lasting() {
            // Closing the last handle on an overlay syncs it, and the next start needs it gone.
            self.guest.host_overlays.clear();
        }
    }

    /// Gives each later command that was still running a summary, which says why it was cut short.
    fn conclude_other_commands(&mut self) {
        let cause = match &self.shutdown.interruption {
            Some(Interruption::Fault(error)) => error.clone(),
            _ => Error::new(format!("{} was stopped", self.storage.name())).with_kind(ErrorKind::NotRunning),
        };
        let jobs: Vec<JobId> = self.sessions.running_jobs().filter(|job| *job != FIRST_JOB).collect();
        for job in jobs {
            if let Some(session) = self.sessions.get_mut(job) {
                session.failure = Some(Failure { code: KILLED, error: cause.clone() });
            }
            self.conclude_command(job);
        }
    }

    /// Adds the sandbox's changes to `summary`, and sets `kept`. `has_expired` means that its deadline removes it.
    fn decide_whether_to_keep(&mut self, summary: &mut Summary, has_expired: bool) {
        let mut has_work = match self.log_final_changes(summary) {
            Ok(()) => self.storage.record.is_reviewed() && !summary.changes.is_empty(),
            // Changes that could not be listed must not be lost.
            Err(error) => {
                summary.error.get_or_insert(error);
                true
            }
        };
        if self.run.config.delegates()
            && self.is_run_for_review()
            && let Some(notice) =
                relatives::child_with_work(self.storage.store, &self.storage.sandbox, &self.storage.record)
        {
            has_work = true;
            summary.troubles.push(notice);
        }
        let is_wanted = match self.run.afterwards {
            Afterwards::KeepForReview => !has_expired && (has_work || self.run.is_lasting()),
            Afterwards::Remove => false,
            Afterwards::KeepOnSuccess => summary.code == 0 && summary.error.is_none(),
        };
        // A sandbox that never came up goes again, unless it has run before.
        summary.kept = is_wanted && (self.guest.is_ready || self.storage.record.generation > 0);
    }

    /// Whether the sandbox was started for one command, and is kept only if it has something to review.
    fn is_run_for_review(&self) -> bool {
        !self.run.is_lasting() && self.run.afterwards == Afterwards::KeepForReview
    }

    /// Keeps the files that a run of the user's own has left outside its project. A lasting sandbox keeps them itself.
    fn keep_remains(&self, summary: &mut Summary) {
        if !self.run.config.is_users_own() || !self.guest.is_ready || !self.is_run_for_review() {
            return;
        }
        match remains::keep(self.storage.subject(), &crate::config::real_home()) {
            Ok(left_behind) => summary.left_behind = left_behind,
            Err(error) => {
                summary.kept = true;
                summary.troubles.push(error);
            }
        }
    }

    /// Records the end, and unlocks the sandbox for other commands. Returns its directory if that is to be deleted.
    fn close_record_and_log(&mut self, summary: &mut Summary) -> Option<Discarded> {
        self.log_lifecycle("stopped", summary.error.as_ref().map(|error| error.message.clone()));
        let record = &mut self.storage.record;
        record.ending = Some(Ending { time: Time::now(), code: summary.code });
        record.paused = false;
        // A start that was only for copies does not change when and how the sandbox last ended.
        if let Past::Own { record: earlier, restart: Restart::Brief, .. } = &self.run.past {
            record.ending = earlier.ending.or(record.ending);
        }
        let stored = if !summary.kept {
            self.log_lifecycle("removed", None);
            self.storage.store.discard_sandbox(&self.storage.sandbox).map(Some)
        } else if self.run.is_lasting() {
            self.storage.sandbox.save_durably(record).map(|()| None)
        } else {
            self.storage.sandbox.save(record).map(|()| None)
        };
        let flushed = self.flush_log();
        let closed = flushed.and(stored);
        self.storage.sandbox.unlock();
        match closed {
            Ok(discarded) => discarded,
            Err(error) => {
                summary.fail(error);
                None
            }
        }
    }

    /// Sends the starter the summary and the other clients what has been withheld, and closes every client's channel.
    fn send_last_messages(&mut self, summary: Summary) {
        let news = match summary.error {
            Some(error) if !self.guest.is_ready => SupervisorReply::Failed(error),
            _ => SupervisorReply::Finished(summary),
        };
        for mut client in self.clients.remove_all() {
            let _ = match client.role {
                Role::Attached(FIRST_JOB) | Role::Starter => client.channel.send(&news),
                Role::Dismissed => client.channel.drain(),
                _ => Ok(()),
            };
        }
    }

    fn clean_up(&mut self, cleanup: Cleanup) {
        let store = self.storage.store;
        // Whatever the user runs next goes first.
        let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
        self.guest.release();
        self.resources.cgroup.remove();
        if let Some(discarded) = cleanup.discarded {
            let _ = discarded.delete();
        }
        if cleanup.has_remains {
            remains::expire(store);
        }
        if cleanup.does_housekeeping {
            self.run.config.extensions.run_housekeeping(store);
        }
        if let Some(baseline) = &self.storage.record.baseline {
            garbage::maintain_baseline(store, baseline, self.start_time.wall_clock);
        }
    }
}
