//! What the supervisor tells the relay about the machine to start.

use std::path::PathBuf;
use std::time::Duration;

use gabion_base::raw;
use serde::{Deserialize, Serialize};

use crate::wire::{Mounts, Setup};

/// The supervisor's first message to the relay. Its descriptors are the relay's saved state, if it `resumes`, and then a
/// microVM's wire, control socket and console.
#[derive(Serialize, Deserialize)]
pub struct RelayConfig {
    /// The sandbox's name.
    pub name: String,
    pub setup: Setup,
    pub mounts: Mounts,
    /// The mounts whose files the host may change.
    #[serde(with = "raw::list")]
    pub shared: Vec<PathBuf>,
    /// Whether a mount is all that keeps some file from being removed, such as a hook in a live project.
    pub guards_mount_points: bool,
    pub is_lasting: bool,
    /// Whether the machine is restored from a sandbox's saved memory.
    pub resumes: bool,
    /// What the microVM starts from. This is `None` on gVisor.
    pub vm: Option<Origin>,
    /// The timeout for the kernel's start.
    pub patience: Duration,
}

/// What a microVM starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// The machine boots, and that boot is not saved.
    Boot,
    /// The machine boots with its memory in a file, and is saved as soon as it is up.
    BootToSave,
    /// The machine maps a saved boot's file privately, so that all such machines share what they do not change.
    SavedBoot,
    /// The machine is restored from a sandbox's saved memory.
    Snapshot,
}
