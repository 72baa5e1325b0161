//! The `wasm` and `simulated` tiers. Their guest is one process with no namespace, which reads the plan itself.

use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Context, Error, ErrorKind, Result};
use gabion_jail::cgroup::Limits;
use gabion_jail::{Identity, Jail, bare};
pub use gabion_light::Brief;
use gabion_policy::units::MIB;
use gabion_policy::{Access, Isolation, Settings, WorkspaceMode, agent};
use gabion_store::Store;

/// The memory that Wasmtime needs beside the workload's: for compiled code, stacks, and the replies that are held whole.
const WASMTIME_MEMORY_OVERHEAD: u64 = 384 * MIB;
const SHELL_MEMORY_OVERHEAD: u64 = 16 * MIB;
/// The threads beside the workload's: the guest's own, and those that wait for a command.
const THREAD_OVERHEAD: u64 = 8;

/// Starts the guest of a light tier.
pub fn spawn(identity: Identity, tier: Isolation, store: &Store) -> Result<Jail> {
    let runtimes = if tier == Isolation::Wasm { store.wasm()? } else { PathBuf::new() };
    Jail::spawn_bare(identity, [tier.name().as_ref(), runtimes.as_ref()])
}

/// Returns the tier and the directory of its runtimes, if this process was started by [`spawn`].
pub fn guest_arguments() -> Option<(Isolation, PathBuf)> {
    let mut arguments = std::env::args_os();
    if arguments.next()? != bare::NAME {
        return None;
    }
    let tier = Isolation::parse(arguments.next()?.to_str()?).ok()?;
    let runtimes = arguments.next()?.into();
    Some((tier, runtimes))
}

/// Returns the source, the target and the access for a mount of Python's standard library. The source is made even if it
/// stays empty, because Python may be prepared while a sandbox is up.
pub fn python_library_mount(store: &Store) -> Result<(PathBuf, PathBuf, Access)> {
    let (name, target) = gabion_light::PYTHON_LIBRARY_MOUNT;
    let source = store.wasm()?.join(name);
    std::fs::create_dir_all(&source).cannot_on("make", &source)?;
    Ok((source, target.into(), Access::ReadOnly))
}

/// Returns the limits that the host puts on the guest's process, given the workload's.
pub fn outer_limits(tier: Isolation, workload: Limits) -> Limits {
    let overhead = if tier == Isolation::Wasm { WASMTIME_MEMORY_OVERHEAD } else { SHELL_MEMORY_OVERHEAD };
    Limits { memory: workload.memory + overhead, tasks: workload.tasks + THREAD_OVERHEAD, ..workload }
}

/// Returns the error which says that `tier` has no such `feature`.
pub fn lacks(tier: Isolation, feature: &str) -> Error {
    Error::new(format!("the {} tier has no {feature}", tier.name()))
        .with_kind(ErrorKind::Unsupported)
        .fix("leave that out, or use --isolation process")
}

/// Refuses an option that a light tier cannot honour. Any other tier passes.
pub fn check(tier: Isolation, settings: &Settings, has_image: bool, has_volumes: bool) -> Result<()> {
    if !tier.is_light() {
        return Ok(());
    }
    let feature = if has_image || settings.image.is_some() {
        "images (--image)"
    } else if settings.workspace_mode == Some(WorkspaceMode::Live) {
        "way to write to the host (--workspace-mode live)"
    } else if settings.mounts.iter().any(|mount| mount.access == Access::ReadWrite) {
        "way to write to the host (--mount with :rw)"
    } else if settings.delegate == Some(true) {
        "way to run Gabion inside (--delegate)"
    } else if has_volumes {
        "volumes"
    } else if !settings.publish.is_empty() {
        "ports to publish (-p)"
    } else if settings.agents.iter().any(|name| name != agent::NONE) {
        "way to run an agent (--agent)"
    } else {
        return Ok(());
    };
    Err(lacks(tier, feature))
}

/// Deletes the compiled code of programs that have not run for `idle`, for `gabion prune`. The runtimes stay, with their
/// own compiled code.
pub fn forget_unused(store: &Store, idle: Duration) {
    gabion_machine::program::remove_idle_entries(&store.path().join("wasm/compiled"), idle);
}
