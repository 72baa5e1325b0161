//! From the end of the command to the summary. What only tidies up is done after the client has it.

use std::path::Path;

use gabion_audit::Event;
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, Time, text};
use gabion_guest::protocol::Status;
use gabion_policy::WorkspaceMode;
use gabion_review::Changes;
use gabion_store::Ending;

use super::observed::{Interruption, first_few};
use super::serve::Running;
use crate::limits::Resource;
use crate::news::{Blocked, News, Summary};
use crate::{presets, sandboxes};

const LOWEST_PRIORITY: i32 = 19;
const FILE_TOO_LARGE: u8 = nix::libc::SIGXFSZ as u8;
const MOST_BLOCKED_NAMED: usize = 10;
const KILLED: u8 = nix::libc::SIGKILL as u8;

impl Running<'_> {
    pub fn finish(mut self, mut client: Channel) {
        let duration = self.began.elapsed();
        let mut limits_hit = self.watch.counted_hits(self.observed.orphans);
        if self.observed.status.is_none() {
            self.jail.end();
            // What ran just before the end is still on its way.
            while self.hear_guest(&mut client).unwrap_or(false) {}
        }
        // A sparse file can reach the limit on one file's size without using any disk.
        let too_large = [Status::Signalled(FILE_TOO_LARGE), Status::Exited(128 + FILE_TOO_LARGE)].map(Some);
        limits_hit.extend(
            self.watch.stop().or(too_large.contains(&self.observed.status).then_some(Resource::Disk)),
        );
        limits_hit.into_iter().for_each(|resource| self.hit(resource, false));
        self.answer_dns();
        self.gateway.stop();
        self.read_inbox();
        // Nothing runs inside any more, so the kernel can take the namespaces down meanwhile.
        self.jail.kill();

        let mut summary = Summary { duration, ..self.outcome() };
        self.log.end_output(self.observed.pid);
        if self.observed.is_ready {
            self.log.record(Event::Exit {
                pid: self.observed.pid,
                code: summary.code,
                signal: summary.signal,
            });
        }
        match self.record_changes(&mut summary) {
            Ok(()) => {
                summary.kept = self.run.config.mode() == WorkspaceMode::Review && !summary.changes.is_empty()
            }
            Err(error) => (summary.kept, summary.error) = (true, Some(error)),
        }
        summary.kept &= !self.run.remove;
        let discarded = self.close_records(&mut summary);
        let housekeeping = self.store.claim_housekeeping(sandboxes::HOUSEKEEPING_INTERVAL);
        let news = match summary.error.take_if(|_| !self.observed.is_ready) {
            Some(error) => News::Failed(error),
            None => News::Finished(summary),
        };
        let _ = client.send(&news);
        drop(client);

        // Whatever the user runs next goes first.
        let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
        self.jail.end();
        self.cgroup.remove();
        discarded.map(gabion_store::Discarded::delete);
        if housekeeping {
            sandboxes::keep_house(self.store);
        }
    }

    fn outcome(&mut self) -> Summary {
        let observed = &mut self.observed;
        let (code, signal, error) =
            match (observed.interruption.take(), observed.failure.take(), observed.status) {
                (Some(Interruption::Fault(error)), ..) => (125, None, Some(error)),
                (Some(Interruption::Limit(Resource::Timeout)), ..) => (124, Some(KILLED), None),
                (_, Some((code, error)), _) => (code, None, Some(error)),
                (_, _, Some(Status::Exited(code))) => (code, None, None),
                (_, _, Some(Status::Signalled(signal))) => (signal.saturating_add(128), Some(signal), None),
                (_, _, None) => (128 + KILLED, Some(KILLED), None),
            };
        let blocked = observed.blocked.iter().take(MOST_BLOCKED_NAMED).map(|(host, port, remedy)| {
            let preset = remedy.as_ref().and_then(|_| {
                presets::covering(self.store, &self.run.config, &observed.managers, host, *port)
            });
            let remedy = preset.map(|preset| format!("--allow {}", preset.name())).or(remedy.clone());
            Blocked { destination: host.with_port(*port), remedy }
        });
        Summary {
            name: self.sandbox.name.clone(),
            code,
            signal,
            error,
            commands: observed.commands,
            hosts_reached: observed.reached.len(),
            blocked: (blocked.collect(), observed.blocked.len()),
            limits_hit: std::mem::take(&mut observed.limits_hit),
            input_read: observed.input_read,
            ..Summary::default()
        }
    }

    /// Logs each changed file of the project by its relative path, and of a writable mount by its full one.
    fn record_changes(&mut self, summary: &mut Summary) -> Result<()> {
        let mut project = gabion_review::changes(&self.sandbox, &self.record)?;
        for (root, survey) in std::mem::take(&mut self.live) {
            let Some(survey) = survey else {
                if rustix::fs::stat(&root).is_ok_and(|stat| Time::changed(&stat) >= self.record.created) {
                    self.log.record(file_event(&root, gabion_review::Kind::Modified, false));
                    summary.changed_in_mounts += 1;
                }
                continue;
            };
            let changes = gabion_review::live_changes(&root, &survey, self.record.created)?;
            if root == self.record.workspace && self.record.workspace_mode == WorkspaceMode::Live {
                project = changes;
            } else {
                self.log_changes(&root, &changes, false);
                summary.changed_in_mounts += changes.listed().len();
            }
        }
        self.log_changes(Path::new(""), &project, self.run.config.mode() == WorkspaceMode::Review);
        summary.changes = project.tally();
        let held =
            project.listed().into_iter().filter(|change| change.hold.is_some() && change.ignored.is_none());
        summary.held_back = first_few(held.map(|change| change.path.as_path())).0;
        Ok(())
    }

    fn log_changes(&mut self, root: &Path, changes: &Changes, can_hold: bool) {
        for change in changes.listed() {
            self.log.record(file_event(
                &root.join(&change.path),
                change.kind,
                can_hold && change.hold.is_some(),
            ));
        }
    }

    /// Afterwards other commands may have the sandbox.
    fn close_records(&mut self, summary: &mut Summary) -> Option<gabion_store::Discarded> {
        let name = &self.sandbox.name;
        let message = summary.error.as_ref().map(|error: &Error| error.message.clone());
        self.log.record(Event::lifecycle("stopped", name, message));
        self.record.ending = Some(Ending { time: Time::now(), code: summary.code });
        let closed = if summary.kept {
            self.sandbox.save(&self.record).map(|()| None)
        } else {
            self.log.record(Event::lifecycle("removed", name, None));
            self.store.discard_sandbox(&self.sandbox).map(Some)
        };
        let closed = self.log.flush().cannot("write the audit log").and(closed);
        self.sandbox.unlock();
        closed.unwrap_or_else(|error| {
            summary.error.get_or_insert(error);
            None
        })
    }
}

fn file_event(path: &Path, kind: gabion_review::Kind, held_back: bool) -> Event {
    Event::File {
        path: text::lossy(path.as_os_str().as_encoded_bytes()),
        kind: kind.name().to_owned(),
        held_back,
    }
}
