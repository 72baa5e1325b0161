//! What a supervisor tells the process that started it. That one answers with the guest's `Control`.

use std::time::Duration;

use gabion_base::Error;
use gabion_guest::protocol::Report;
use gabion_jail::cgroup::Backend;
use gabion_review::Tally;
use serde::{Deserialize, Serialize};

use crate::limits::{Limit, Resource};

#[derive(Serialize, Deserialize)]
pub enum News {
    /// The walls stand. Always before any output.
    Started(Started),
    Report(Report),
    Finished(Summary),
    /// The command was never started.
    Failed(Error),
}

/// Paths are relative to the project, and escaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Started {
    pub name: String,
    pub id: String,
    pub landlock: u8,
    pub limits: Vec<Limit>,
    pub cgroup_obstacle: Option<(Backend, String)>,
    /// The first few, and how many there are.
    pub hidden: (Vec<String>, usize),
    pub tracked_secrets: (Vec<String>, usize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocked {
    pub destination: String,
    /// The flag that would allow it.
    pub remedy: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    /// The exit status of the run.
    pub code: u8,
    pub signal: Option<u8>,
    pub duration: Duration,
    pub error: Option<Error>,
    pub commands: usize,
    pub hosts_reached: usize,
    /// The first few, and how many there are.
    pub blocked: (Vec<Blocked>, usize),
    pub limits_hit: Vec<(Resource, String)>,
    pub changes: Tally,
    /// Files of the host, through `rw` mounts.
    pub changed_in_mounts: usize,
    /// The first few.
    pub held_back: Vec<String>,
    pub kept: bool,
    /// How much of its standard input the command read, unless the sandbox was killed.
    pub input_read: Option<usize>,
}
