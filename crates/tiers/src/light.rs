//! The `wasm` and `simulated` tiers. Their guest is one process with no namespace, which reads the plan itself.

use std::path::PathBuf;

use gabion_base::{Context, Error, Result};
use gabion_jail::cgroup::Limits;
use gabion_jail::{Identity, Jail, bare};
pub use gabion_light::Brief;
use gabion_policy::units::MIB;
use gabion_policy::{Access, Isolation, Settings, WorkspaceMode, agent};
use gabion_store::Store;

/// Compiled code, stacks, and the replies that are held whole.
const FOR_WASMTIME: u64 = 384 * MIB;
const FOR_SHELL: u64 = 16 * MIB;
/// The guest's own thread, and those that wait for a command.
const SPARE_THREADS: u64 = 8;

pub fn spawn(identity: Identity, tier: Isolation, store: &Store) -> Result<Jail> {
    let shelf = if tier == Isolation::Wasm { store.wasm()? } else { PathBuf::new() };
    Jail::spawn_bare(identity, [tier.name().as_ref(), shelf.as_ref()])
}

/// The tier and the shelf, if this process was started by [`spawn`].
pub fn asked() -> Option<(Isolation, PathBuf)> {
    let mut words = std::env::args_os();
    words.next().filter(|name| name == bare::NAME)?;
    Some((Isolation::parse(words.next()?.to_str()?).ok()?, words.next()?.into()))
}

/// Python's standard library, and its place inside. It may be prepared while a sandbox is up.
pub fn libraries(store: &Store) -> Result<(PathBuf, PathBuf, Access)> {
    let source = store.wasm()?.join(gabion_light::LIBRARIES.0);
    std::fs::create_dir_all(&source).cannot_on("make", &source)?;
    Ok((source, gabion_light::LIBRARIES.1.into(), Access::ReadOnly))
}

/// What the host holds the guest's process to.
pub fn outer_limits(tier: Isolation, own: Limits) -> Limits {
    let beside = if tier == Isolation::Wasm { FOR_WASMTIME } else { FOR_SHELL };
    Limits { memory: own.memory + beside, tasks: own.tasks + SPARE_THREADS, ..own }
}

/// Says that `tier` cannot do `what`.
pub fn lacks(tier: Isolation, what: &str) -> Error {
    Error::new(format!("the {} tier has no {what}", tier.name()))
        .fix("leave that out, or use --isolation process")
}

/// An option that the tier cannot honour is an error.
pub fn check(tier: Isolation, settings: &Settings, has_image: bool, has_volumes: bool) -> Result<()> {
    let refused = [
        (has_image || settings.image.is_some(), "images (--image)"),
        (
            settings.workspace_mode == Some(WorkspaceMode::Live),
            "way to write to the host (--workspace-mode live)",
        ),
        (
            settings.mounts.iter().any(|mount| mount.access == Access::ReadWrite),
            "way to write to the host (--mount with :rw)",
        ),
        (settings.delegate == Some(true), "way to run Gabion inside (--delegate)"),
        (has_volumes, "volumes"),
        (!settings.publish.is_empty(), "ports to publish (-p)"),
        (settings.agents.iter().any(|name| name != agent::NONE), "way to run an agent (--agent)"),
    ];
    refused
        .into_iter()
        .find(|(is_asked, _)| tier.is_light() && *is_asked)
        .map_or(Ok(()), |(_, what)| Err(lacks(tier, what)))
}

/// For `gabion prune`. The runtimes stay, with their own compiled code.
pub fn forget_unused(store: &Store, idle: std::time::Duration) {
    crate::machine::forget_all(&store.path().join("wasm/compiled"), idle);
}
