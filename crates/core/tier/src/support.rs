//! Refuses the settings that a tier has no capability for.

use gabion_base::{Error, ErrorKind, Result};
use gabion_policy::{Access, Capabilities, Isolation, Settings, WorkspaceMode, agent};

/// Returns the error which says that `tier` has no such `feature`.
pub fn lacks(tier: Isolation, feature: &str) -> Error {
    Error::new(format!("the {} tier has no {feature}", tier.name()))
        .with_kind(ErrorKind::Unsupported)
        .fix("leave that out, or use --isolation process")
}

/// Refuses an option that `tier` cannot honour.
pub fn check_support(tier: Isolation, settings: &Settings, has_image: bool, has_volumes: bool) -> Result<()> {
    let Capabilities { linux_programs, namespaces, traces_calls, .. } = tier.capabilities();
    let feature = if !linux_programs && (has_image || settings.image.is_some()) {
        "images (--image)"
    } else if !namespaces && settings.workspace_mode == Some(WorkspaceMode::Live) {
        "way to write to the host (--workspace-mode live)"
    } else if !namespaces && settings.mounts.iter().any(|mount| mount.access == Access::ReadWrite) {
        "way to write to the host (--mount with :rw)"
    } else if !linux_programs && settings.delegate == Some(true) {
        "way to run Gabion inside (--delegate)"
    } else if !namespaces && has_volumes {
        "volumes"
    } else if !linux_programs && !settings.publish.is_empty() {
        "ports to publish (-p)"
    } else if !linux_programs && settings.agents.iter().any(|name| name != agent::NONE) {
        "way to run an agent (--agent)"
    } else if !traces_calls && settings.trace == Some(true) {
        "way to see what a command looks for (--trace)"
    } else {
        return Ok(());
    };
    Err(lacks(tier, feature))
}
