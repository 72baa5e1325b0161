//! `record.json`: what a sandbox is.

use std::ffi::OsString;
use std::path::PathBuf;

use gabion_base::{Time, raw};
use gabion_policy::{Isolation, WorkspaceMode};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Unlike the name, never used twice.
    pub id: String,
    /// Taken before the project was looked at: a file changed since is one that the host changed meanwhile.
    pub created: Time,
    pub isolation: Isolation,
    #[serde(with = "raw")]
    pub workspace: PathBuf,
    pub workspace_mode: WorkspaceMode,
    #[serde(with = "raw::list")]
    pub command: Vec<OsString>,
    pub supervisor: i32,
    /// The kernel's boot id. Changes are not synced, so they may not have survived into another boot.
    pub boot: String,
    #[serde(with = "raw::list")]
    pub cgroups: Vec<PathBuf>,
    pub remove_afterwards: bool,
    pub layers: Vec<ChangeLayer>,
    /// Paths of the project that the sandbox did not see as they are, so `apply` leaves them alone.
    #[serde(with = "raw::list")]
    pub withheld: Vec<PathBuf>,
    /// Paths of the project that the host trusts later, though their names do not say so.
    #[serde(with = "raw::list")]
    pub trusted: Vec<PathBuf>,
    pub ending: Option<Ending>,
    #[serde(with = "raw::list")]
    pub applied: Vec<PathBuf>,
}

/// Where the changes to a part of the project are. There are several when it spans mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeLayer {
    #[serde(with = "raw")]
    pub prefix: PathBuf,
    /// In the sandbox's directory.
    pub directory: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub time: Time,
    pub code: u8,
}
