//! The phases of a launch that decide what the sandbox gets: its limits, its network policy, its kernel and its view.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gabion_base::channel::Channel;
use gabion_base::{Error, Result, Time};
use gabion_jail::cgroup;
use gabion_jail::mount_table::MountTable;
use gabion_net::Authority;
use gabion_policy::NetworkPolicy;
use gabion_store::{Ancestor, Lease, Record, Sandbox};
use gabion_tier::{Machine, MachineRequest};
use gabion_view::{Additions, BaselineStage, Request, View};

use super::Launcher;
use crate::limits::Limits;
use crate::messages::SupervisorReply;
use crate::presets::{self, Expansions};
use crate::supervisor::saved_memory::SavedSupervisor;
use crate::supervisor::tasks::SandboxUser;
use crate::supervisor::{Past, children};

/// What the sandbox may use and reach.
pub(super) struct Allowance {
    pub limits: Limits,
    pub policy: NetworkPolicy,
    /// The rules that each preset in the policy stands for.
    pub expansions: Expansions,
    /// The link to the parent's supervisor, by which a child holds its share.
    pub parent: Option<Channel>,
}

/// The kernel that the sandbox runs on.
pub(super) struct KernelChoice {
    /// The kernel of the sandbox's own, if its tier has one.
    pub machine: Option<Box<dyn Machine>>,
    /// The last supervisor's state, if the sandbox resumes from saved memory.
    pub saved_supervisor: Option<SavedSupervisor>,
    /// The limits for the host's cgroups. They include what the guest, an interpreter or another kernel needs.
    pub outer_limits: cgroup::Limits,
}

/// The values that the request for a view borrows.
pub(super) struct ViewInputs {
    pub mounts: MountTable,
    /// The sandbox's CA, if its policy has rules for which the gateway must open TLS.
    pub authority: Option<Authority>,
    additions: Additions,
}

impl Launcher<'_> {
    pub(super) fn decide_allowance(&self, name: &str, record: &Record, now: Time) -> Result<Allowance> {
        let config = &self.run.config;
        let deadline = if self.run.is_only_for_copies() { None } else { record.deadline };
        let timeout = deadline.map(|deadline| deadline.since(now));
        let mut limits = Limits::new(&config.settings, self.store.path(), timeout);
        let (mut policy, expansions) = presets::network_policy(self.store, config)?;
        let parent = self.join_parent(name, &mut limits, &mut policy)?;
        Ok(Allowance { limits, policy, expansions, parent })
    }

    /// Puts a child's `limits` and `policy` under its parent's, and returns the link to the parent.
    fn join_parent(
        &self,
        name: &str,
        limits: &mut Limits,
        policy: &mut NetworkPolicy,
    ) -> Result<Option<Channel>> {
        let config = &self.run.config;
        let Some(parent) = config.launch.ancestors.first() else { return Ok(None) };
        // A sandbox that runs no program needs nothing of its parent's.
        if self.run.is_only_for_copies() {
            return Ok(None);
        }
        let child = Ancestor { name: name.to_owned(), id: self.id.clone() };
        let link = children::join_parent(self.store, parent, child, &config.settings, limits, policy)?;
        // A later start keeps the rules that the parent has lost since, and they have no effect.
        if !self.run.is_restart()
            && let Some(parents_policy) = &policy.parent
        {
            for written in &config.settings.allow {
                for rule in presets::expand(self.store, config.extensions, Some(config), written)? {
                    parents_policy.check_for_child(&rule)?;
                }
            }
        }
        Ok(Some(link))
    }

    pub(super) fn choose_kernel(&self, sandbox: &Sandbox, limits: &Limits) -> Result<KernelChoice> {
        let Self { store, run, identity, .. } = *self;
        let tier = run.config.tier();
        // PID 1, and with a terminal the leader of its session, do not count against the command.
        let tasks = limits.pids + 1 + u64::from(run.stdio.terminal.is_some());
        let inner_limits = cgroup::Limits { memory: limits.memory, cpus: limits.cpus, tasks };

        let saved_memory = run.memory.as_ref().map(|layer| store.layer_path(layer));
        let saved_supervisor = saved_memory.as_deref().map(SavedSupervisor::read).transpose()?;
        let saving =
            if run.is_lasting() { Some(sandbox.path().join(gabion_store::MEMORY_DIRECTORY)) } else { None };
        let machine = tier.find_machine(MachineRequest {
            store,
            project: &run.config.workspace,
            identity,
            accel: run.config.settings.vm_accel.unwrap_or_default(),
            limits: inner_limits,
            max_file_size: limits.disk,
            saving,
            saved: saved_memory,
        })?;
        if let Some(state) = &saved_supervisor {
            let Some(machine) = &machine else {
                return Err(Error::new(format!(
                    "the {} tier cannot take them over",
                    tier.isolation().name()
                )));
            };
            machine.conditions().check_match(&state.conditions)?;
        }

        let outer_limits = match &machine {
            Some(machine) => machine.outer_limits(),
            None => tier.outer_limits(inner_limits),
        };
        Ok(KernelChoice { machine, saved_supervisor, outer_limits })
    }

    pub(super) fn gather_view_inputs(&self, name: &str, policy: &NetworkPolicy) -> Result<ViewInputs> {
        let config = &self.run.config;
        let mounts = MountTable::read()?;
        let authority = if policy.needs_certificate_authority() { Some(Authority::new(name)?) } else { None };
        let mut additions = config.additions.clone();
        let program = config.launch.program.as_ref().map(|path| path.0.as_path());
        config.tier().add_to_view(self.store, program, &mut additions)?;
        config.add_doors(self.store, &mut additions)?;
        Ok(ViewInputs { mounts, authority, additions })
    }

    pub(super) fn view_request<'r>(&'r self, name: &'r str, inputs: &'r ViewInputs) -> Request<'r> {
        let mut past = self.run.past.for_view();
        // Saved processes go on with what they lay on. Those of format 2 had no baseline, and their guest knows no sync.
        if self.run.memory.is_some() && past.baseline.is_none() {
            past.stays_on_host = true;
        }
        Request {
            past,
            additions: &inputs.additions,
            authority: inputs.authority.as_ref().map(Authority::certificate),
            ..self.run.config.view_request(name, self.identity, self.store, &inputs.mounts)
        }
    }

    /// Fails if a new sandbox with the host's tools is asked for another user than its only one.
    pub(super) fn check_requested_user(&self, user: &SandboxUser) -> Result<()> {
        let config = &self.run.config;
        if config.image.is_none()
            && matches!(self.run.past, Past::None)
            && let Some(requested) = &config.settings.user
        {
            user.check_is(requested)?;
        }
        Ok(())
    }
}

/// Adds the project and the tools to the view of the system. With a `lease`, the project may get a baseline.
pub(super) fn complete_view(
    system: View,
    request: &Request<'_>,
    lease: Option<&Lease>,
    starter: &mut Channel,
) -> Result<View> {
    let Some(lease) = lease else { return system.complete(request) };
    let progress = Mutex::new(CopyProgress::new(starter));
    system.complete_with_baseline(request, lease, &|stage, done, total| {
        progress.lock().unwrap_or_else(PoisonError::into_inner).report(stage, done, total)
    })
}

/// Tells the starter how a long copy of the project is getting on.
struct CopyProgress<'a> {
    starter: &'a mut Channel,
    next_report: Instant,
    /// Whether the last report was of an unfinished stage, whose end must then be reported too.
    is_unfinished: bool,
}

impl<'a> CopyProgress<'a> {
    /// A copy that ends sooner is not reported at all.
    const FIRST_REPORT_DELAY: Duration = Duration::from_millis(300);
    const INTERVAL: Duration = Duration::from_millis(100);

    fn new(starter: &'a mut Channel) -> Self {
        Self { starter, next_report: Instant::now() + Self::FIRST_REPORT_DELAY, is_unfinished: false }
    }

    /// Fails if the starter has gone, which stops the copy.
    fn report(&mut self, stage: BaselineStage, done: u64, total: u64) -> Result<()> {
        let is_due = if done == total { self.is_unfinished } else { Instant::now() >= self.next_report };
        if !is_due {
            return Ok(());
        }
        self.next_report = Instant::now() + Self::INTERVAL;
        self.is_unfinished = done < total;
        let sent = self.starter.send(&SupervisorReply::Copying { stage, done, total });
        sent.map_err(|_| Error::new("the run was interrupted"))
    }
}
