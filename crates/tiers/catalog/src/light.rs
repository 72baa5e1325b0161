//! The `wasm` and `simulated` tiers. Their guest is one process with no namespace, which reads the plan itself.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};
use gabion_jail::cgroup::Limits;
use gabion_jail::{Identity, Jail, Kernel, bare};
use gabion_light::Brief;
use gabion_policy::units::MIB;
use gabion_policy::{Access, Isolation};
use gabion_store::Store;
use gabion_tier::{GuestFacts, Tier};
use gabion_view::Additions;

/// The memory that Wasmtime needs beside the workload's: for compiled code, stacks, and the replies that are held whole.
const WASMTIME_MEMORY_OVERHEAD: u64 = 384 * MIB;
const SHELL_MEMORY_OVERHEAD: u64 = 16 * MIB;
/// The threads beside the workload's: the guest's own, and those that wait for a command.
const THREAD_OVERHEAD: u64 = 8;

/// Returns the tier and the directory of its runtimes, if this process was started as the guest of a light tier.
pub fn guest_arguments() -> Option<(Isolation, PathBuf)> {
    let mut arguments = std::env::args_os();
    if arguments.next()? != bare::NAME {
        return None;
    }
    let tier = Isolation::parse(arguments.next()?.to_str()?).ok()?;
    let runtimes = arguments.next()?.into();
    Some((tier, runtimes))
}

pub(crate) struct SimulatedTier;

impl Tier for SimulatedTier {
    fn isolation(&self) -> Isolation {
        Isolation::Simulated
    }

    fn kernel(&self) -> Kernel {
        Kernel::None
    }

    fn spawn_guest(&self, _: &Store, identity: Identity, _: bool) -> Result<Jail> {
        spawn(self.isolation(), identity, Path::new(""))
    }

    fn outer_limits(&self, workload: Limits) -> Limits {
        with_overhead(workload, SHELL_MEMORY_OVERHEAD)
    }

    fn brief_guest(&self, jail: &mut Jail, facts: GuestFacts<'_>) {
        send_brief(jail, facts);
    }
}

pub(crate) struct WasmTier;

impl Tier for WasmTier {
    fn isolation(&self) -> Isolation {
        Isolation::Wasm
    }

    fn kernel(&self) -> Kernel {
        Kernel::None
    }

    fn spawn_guest(&self, store: &Store, identity: Identity, _: bool) -> Result<Jail> {
        spawn(self.isolation(), identity, &store.wasm()?)
    }

    fn outer_limits(&self, workload: Limits) -> Limits {
        with_overhead(workload, WASMTIME_MEMORY_OVERHEAD)
    }

    /// Adds Python's standard library, and a program that the command names outside the project.
    fn add_to_view(&self, store: &Store, program: Option<&Path>, additions: &mut Additions) -> Result<()> {
        let (name, target) = gabion_light::PYTHON_LIBRARY_MOUNT;
        let library = store.wasm()?.join(name);
        // The directory is made even if it stays empty, because Python may be prepared while a sandbox is up.
        std::fs::create_dir_all(&library).cannot_on("make", &library)?;
        additions.prepared_mounts.push((library, target.into(), Access::ReadOnly));
        if let Some(program) = program
            && program.is_file()
        {
            additions.programs.push(program.to_owned());
        }
        Ok(())
    }

    fn brief_guest(&self, jail: &mut Jail, facts: GuestFacts<'_>) {
        send_brief(jail, facts);
    }
}

/// Starts the guest as a new run of the program, so it never has the supervisor's secrets.
fn spawn(tier: Isolation, identity: Identity, runtimes: &Path) -> Result<Jail> {
    Jail::spawn_bare(identity, [tier.name().as_ref(), runtimes.as_ref()])
}

fn with_overhead(workload: Limits, memory: u64) -> Limits {
    Limits { memory: workload.memory + memory, tasks: workload.tasks + THREAD_OVERHEAD, ..workload }
}

/// Errors are ignored: if the guest has failed, its reason is waiting on the channel.
fn send_brief(jail: &mut Jail, facts: GuestFacts<'_>) {
    let own_authority = facts.request.authority.map(gabion_view::pem).unwrap_or_default();
    let _ = jail.channel.post(&Brief {
        name: facts.request.name.to_owned(),
        user: facts.view.user.clone(),
        usual: facts.default_job.clone(),
        memory: facts.memory,
        most_commands: facts.processes,
        trusted: [facts.view.roots.0.clone(), own_authority].concat(),
    });
}
