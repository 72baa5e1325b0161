//! The limits of a running sandbox, and what the supervisor does when one is hit.
//!
//! The cgroups and the thread in [`crate::watch`] enforce the limits. This module logs the hits and reports them.

use gabion_audit::Event;
use gabion_jail::cgroup::{Cgroup, Controller};

use super::shutdown::Interruption;
use super::state::{StartTime, Supervisor};
use crate::limits::{Limits, Resource};
use crate::watch::LimitWatcher;

pub(super) struct Resources {
    pub cgroup: Cgroup,
    pub limits: Limits,
    pub watcher: LimitWatcher,
    /// Each limit that has been hit, with the message for the first time.
    pub hits: Vec<(Resource, String)>,
    /// What the cgroup had counted when a command last failed.
    counted_memory_hits: u64,
    counted_pids_hits: u64,
}

impl Resources {
    pub fn new(cgroup: Cgroup, limits: Limits, watcher: LimitWatcher) -> Self {
        Self { cgroup, limits, watcher, hits: Vec::new(), counted_memory_hits: 0, counted_pids_hits: 0 }
    }

    pub fn has_hit(&self, resource: Resource) -> bool {
        contains(&self.hits, resource)
    }

    pub fn is_past_deadline(&self, start_time: StartTime) -> bool {
        self.limits.timeout.is_some_and(|timeout| start_time.elapsed() >= timeout)
    }

    /// Returns the limits on memory and processes that the kernel has had to hold since the last call.
    pub fn take_new_cgroup_hits(&mut self) -> Vec<Resource> {
        let mut hit = Vec::new();
        for (resource, controller, counted) in [
            (Resource::Memory, Controller::Memory, &mut self.counted_memory_hits),
            (Resource::Pids, Controller::Pids, &mut self.counted_pids_hits),
        ] {
            let count = self.cgroup.hits(controller);
            if count > *counted {
                hit.push(resource);
            }
            *counted = count;
        }
        hit
    }
}

fn contains(hits: &[(Resource, String)], resource: Resource) -> bool {
    hits.iter().any(|(known, _)| *known == resource)
}

impl Supervisor<'_> {
    /// Reports a limit that has held without ending the sandbox.
    pub fn note_limit_hit(&mut self, resource: Resource) {
        let effect = match resource {
            Resource::Memory => "a process was killed",
            Resource::Cpus => "the sandbox was slowed",
            Resource::Pids => "no more processes could start",
            Resource::Disk | Resource::Timeout => "no more could be written",
        };
        self.report_limit(resource, self.resources.limits.show(resource), effect);
    }

    /// Ends the sandbox, since nothing else holds this limit.
    pub fn stop_at_limit(&mut self, resource: Resource) {
        self.stop_and_report_limit(resource, self.resources.limits.show(resource));
    }

    /// Ends the sandbox, since nothing else holds the `timeout` of one command.
    pub fn stop_at_command_timeout(&mut self, timeout: String) {
        self.stop_and_report_limit(Resource::Timeout, timeout);
    }

    fn stop_and_report_limit(&mut self, resource: Resource, value: String) {
        if !self.is_over() {
            self.shutdown.interruption = Some(Interruption::Limit(resource));
        }
        self.report_limit(resource, value, "the sandbox was stopped");
    }

    /// Puts a limit in the log and in the summaries that are still to be made. Each gets only its first hit.
    fn report_limit(&mut self, resource: Resource, value: String, effect: &str) {
        let flag = resource.name();
        let noun = if resource == Resource::Timeout { "time" } else { flag };
        let message = format!("{noun} limit reached (--{flag} {value}): {effect}");
        for session in self.sessions.unconcluded_mut() {
            if !contains(&session.limits_hit, resource) {
                session.limits_hit.push((resource, message.clone()));
            }
        }
        if !self.resources.has_hit(resource) {
            self.log.record(Event::Limit { limit: flag.to_owned(), value, message: message.clone() });
            self.resources.hits.push((resource, message));
        }
    }

    /// Whether a lack of memory may be what ended the guest, or the sandbox's own kernel.
    pub fn has_run_out_of_memory(&self) -> bool {
        self.resources.cgroup.hits(Controller::Memory) > 0 || self.guest.census.ran_out_of_memory
    }

    /// Whether nothing runs in the sandbox but the guest.
    pub fn has_no_processes(&self) -> bool {
        if self.guest.capabilities.visible_processes {
            return self.resources.watcher.has_no_processes();
        }
        // A job is said to be spent a moment after its end, and the census comes with that.
        if self.guest.census.processes == 0 {
            !self.sessions.any_running()
        } else {
            !self.sessions.any_alive()
        }
    }
}
