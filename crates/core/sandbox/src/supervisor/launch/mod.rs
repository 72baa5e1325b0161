//! Builds a sandbox, from the supervisor's fork to a first command that is about to run.
//!
//! This file has the order of the phases, and the files beside it have the phases themselves. The order matters twice:
//! - It is the security argument. Each process is forked before the supervisor has read what that process must not know,
//!   and the workload starts only when its limits, its record and its log are in place.
//! - It keeps two cores busy. The guest makes its namespaces while the supervisor plans, and mounts while the supervisor
//!   makes the cgroups and the record.

mod confine;
mod hand_over;
mod plan;
mod prepare;
mod report;

use std::time::Instant;

use gabion_base::channel::Channel;
use gabion_base::{Result, Time};
use gabion_jail::cgroup::{self, Cgroup};
use gabion_jail::{Identity, Jail};
use gabion_store::{Lease, Sandbox, Store};
use gabion_tier::{Layout, SizeLimits};
use gabion_view::{SecretScanner, View};
use rustix::process::Pid;

use super::activity::Activity;
use super::change_log::ChangeLog;
use super::clients::Clients;
use super::guest::Guest;
use super::inbox::Inbox;
use super::network::{Network, WrittenRules, to_strings};
use super::pause::Pause;
use super::resources::Resources;
use super::sessions::Sessions;
use super::shutdown::Shutdown;
use super::state::{StartTime, Storage, Supervisor};
use super::sync::{SyncSetup, Syncs};
use super::tasks::{JobDefaults, SandboxUser, Staleness};
use super::{Past, Run, record};
use crate::watch::{DiskMeter, LimitWatcher};
use plan::{Allowance, KernelChoice};

/// Builds the sandbox of `run`. It runs in the newly forked supervisor, and `starter` leads to the process that forked it.
pub(super) fn launch<'a>(store: &'a Store, run: &'a Run, starter: &mut Channel) -> Result<Supervisor<'a>> {
    // Detach from the caller first, so that nothing which is forked from here on is in the caller's process group.
    prepare::detach_from_caller(run)?;

    // An ordinary user enters a user namespace before the guest is forked, so that the guest's own lies inside it.
    let identity = run.config.identity()?;
    let tier = run.config.tier();
    run.config.enter_user_namespace(false).map_err(|error| tier.explain_failure(error, store))?;

    // Fork the guest before planning anything. No file that the planner reads is then ever in the guest's memory, and the
    // guest makes its namespaces meanwhile.
    let jail = prepare::fork_guest(store, run, identity)?;

    // Forbid core files only now, so that the guest does not inherit that.
    prepare::forbid_core_files(&run.config);

    // Take the lease before any layer is looked for, and hold it until the record names the layers.
    let lease = prepare::lease_layers(store, run)?;

    // Claim the sandbox's directory. From here on, a failure has something to take back.
    let (sandbox, id) = prepare::claim_sandbox(store, run)?;
    let name = sandbox.name.clone();
    log::debug!("{name}: launching in the {} tier", tier.isolation().name());
    let mut cgroup = Cgroup::default();
    let launcher = Launcher { store, run, identity, id };
    let launched = launcher.build(jail, sandbox, &mut cgroup, starter, lease.as_ref());
    if launched.is_err() {
        // `build` has dropped the jail, so no process is left in the cgroups or on the sandbox's files.
        cgroup.remove();
        if !run.is_restart() {
            let _ = prepare::delete_sandbox(store, &name);
        }
    }
    launched
}

/// What every phase needs, once the sandbox has a directory.
struct Launcher<'a> {
    store: &'a Store,
    run: &'a Run,
    identity: Identity,
    /// The sandbox's id, which unlike its name is never used twice.
    id: String,
}

impl<'a> Launcher<'a> {
    /// Runs the phases that follow the claim of the directory. The cgroups that it makes are left in `cgroup`.
    ///
    /// The large values, such as the view and the plan, are locals here. Freeing them then does not delay the command.
    fn build(
        self,
        mut jail: Jail,
        sandbox: Sandbox,
        cgroup: &mut Cgroup,
        starter: &mut Channel,
        lease: Option<&Lease>,
    ) -> Result<Supervisor<'a>> {
        let Self { store, run, identity, .. } = self;
        let config = &run.config;

        // Set up this process. Its title needs the sandbox's name, and the guest must not inherit its higher limit.
        prepare::set_up_supervisor_process(&sandbox.name)?;

        // Fork the processes behind `gabion.internal` while this one has no threads, since they will fork again.
        let doors = self.open_doors(&sandbox.name)?;

        // Decide the limits and the network policy. A parent may narrow both, and all that follows depends on them.
        let created = Time::now();
        let mut record = record::begin(run, &self.id, created);
        let Allowance { limits, policy, expansions, parent } =
            self.decide_allowance(&sandbox.name, &record, created)?;

        // Choose the kernel. Saved memory that it cannot take over fails here, before the project is copied.
        let KernelChoice { mut machine, saved_supervisor, outer_limits } =
            self.choose_kernel(&sandbox, &limits)?;

        // Have the guest mount what does not depend on the project: `/etc`, `/dev` and `/proc`.
        let inputs = self.gather_view_inputs(&sandbox.name, &policy)?;
        let request = self.view_request(&sandbox.name, &inputs);
        let sizes = SizeLimits {
            max_file_size: limits.disk,
            shared_memory: limits.memory,
            visible_cores: limits.visible_cores(),
        };
        let system_view = View::of_system(&request);
        jail.begin(Layout::early_entries(&system_view, sizes, identity.kernel));

        // Meanwhile, survey the project and the tools, and find or make the baseline. This is the slow phase.
        let mut view = plan::complete_view(system_view, &request, lease, starter)?;
        log::debug!(
            "{}: the view has {} shares and {} masks",
            sandbox.name,
            view.shares.len(),
            view.masks.len()
        );
        let user = SandboxUser { name: view.user.clone(), uid: identity.inside.uid };
        self.check_requested_user(&user)?;

        // Have the guest mount the rest. It does so during the next two phases.
        let Layout { mut plan, areas, cached_directories, baseline_overlays } =
            self.lay_out(&sandbox, &record, &view, &request, sizes)?;
        let meminfo = self.create_meminfo(&sandbox, &limits)?;
        self.build_filesystem(&mut jail, machine.as_mut(), &mut plan)?;

        // Make the cgroups, and have the guest join them and give up its privileges. Another kernel boots only then.
        let mut jails = confine::all_jails(&mut jail, machine.as_mut());
        let members: Vec<Pid> = jails.iter().map(|jail| jail.pid()).collect();
        let cgroup_name = cgroup::name(&self.id, record.generation);
        let cgroup_handles;
        (*cgroup, cgroup_handles) = Cgroup::create(&cgroup_name, outer_limits, &members, &inputs.mounts);
        let enforcement = self.check_enforcement(&limits, cgroup)?;
        confine::seal(&mut jails, cgroup, &cgroup_handles, &self.cgroup_mounts(cgroup), outer_limits)?;
        if let Some(machine) = &mut machine {
            machine.begin(&mut jail, &sandbox.name, &plan)?;
        }

        // Write the record and the log before the workload runs, so that nothing runs unrecorded. A port that is in use, or
        // a starter that has gone, fails first and so leaves no log.
        let published_ports = self.listen_on_published_ports()?;
        hand_over::check_starter_is_there(starter)?;
        record.areas = areas;
        record.cgroups = cgroup.made.clone();
        record::complete_and_save(store, run, &sandbox, &view, &mut record)?;
        let rules = WrittenRules {
            allow: to_strings(&config.settings.allow),
            deny: to_strings(&config.settings.deny),
            expansions,
        };
        let log = self.open_log(&sandbox.name, &record, &policy, &rules, &enforcement)?;

        // Let the workload run. What it asks of the supervisor waits in the guest's channel until the event loop starts.
        hand_over::wait_for_file_clock(&view, created);
        let template = self.first_job(&mut view);
        self.begin_workload(&mut jail, &request, &view, &template, &limits, &policy);

        // While the command starts, make the parts that only the event loop needs.
        let staleness = Staleness::new(SecretScanner::new(&view, &request));
        let syncs =
            Syncs::new(SyncSetup::new(&mut view, config, identity, &inputs.mounts, baseline_overlays));
        let writable_paths = hand_over::writable_host_paths(&view);
        let live_mounts = hand_over::take_live_mounts(&mut view);
        let inbox = Inbox::new()?;
        let start_report = self.start_report(&sandbox.name, &view, cgroup, &policy, enforcement);
        let change_log = ChangeLog::new(hand_over::agent_histories(&view), live_mounts, created);
        let mut gateway = self.make_gateway(policy, inputs.authority, &mut view, &doors, &inbox);
        gateway.publish(published_ports)?;
        let mut watcher = LimitWatcher::new(
            limits,
            &config.settings,
            cgroup.clone(),
            outer_limits,
            DiskMeter::new(limits.disk, sandbox.path(), &writable_paths, created)?,
        );
        watcher.set_meminfo(meminfo);
        self.configure_watcher(&mut watcher, &record, outer_limits, &members)?;
        if let Past::Own { record: last, .. } = &run.past {
            let may_be_over = last.is_over_disk || last.ending.is_some_and(|ending| ending.code != 0);
            record.is_over_disk = watcher.account_for_existing_files(may_be_over);
        }

        // No relative path is used from here on, and the supervisor must not keep the caller's directory busy.
        let _ = rustix::process::chdir("/");
        let mut supervisor = Supervisor {
            run,
            guest: Guest::new(jail, machine, config.isolation()),
            storage: Storage { store, sandbox, record },
            start_report,
            start_time: StartTime { instant: Instant::now(), wall_clock: created },
            resources: Resources::new(cgroup.clone(), limits, watcher),
            network: Network::new(gateway, rules, doors),
            log,
            inbox,
            change_log,
            _cached_directories: cached_directories,
            activity: Activity::default(),
            job_defaults: JobDefaults { template, user, home: view.place(&config.home) },
            outline: view.into_outline(&config.workspace, &config.private),
            staleness,
            syncs,
            clients: Clients::default(),
            sessions: Sessions::default(),
            pause: Pause::default(),
            shutdown: Shutdown::default(),
            parent,
        };
        if let Some(state) = saved_supervisor {
            supervisor.restore(state);
        }
        Ok(supervisor)
    }
}
