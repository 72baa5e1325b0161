//! What `gabion serve` adds to a sandbox, and where it keeps its own files.

use std::path::PathBuf;

use gabion_base::Time;
use serde::{Deserialize, Serialize};

use crate::{Place, Store};

/// It is in the sandbox's record, so it holds while no server runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    /// The name of its key. A step of a build, and a fork that the operator made, have none.
    pub owner: Option<String>,
    pub deadline: Time,
    pub at_deadline: AtDeadline,
    /// Its image lies over the host's `/usr`.
    pub has_host_tools: bool,
    /// Its limits are a template's wishes, for which the best means available will do.
    pub has_soft_limits: bool,
    /// Each volume's id, and its place inside.
    pub volumes: Vec<(String, Place)>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub headers: Vec<Header>,
    /// The server's own, in JSON.
    pub notes: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AtDeadline {
    #[default]
    Nothing,
    Pause,
    Stop,
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub destination: String,
    pub name: String,
    pub value: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Piece {
    Text(String),
    Secret { id: String, name: String },
}

impl Service {
    /// For one that the operator wakes after its client's time has run out. It goes back to rest by itself.
    pub fn grant_grace(&mut self) {
        const GRACE: std::time::Duration = std::time::Duration::from_secs(300);
        if self.owner.is_some() && self.deadline <= Time::now() {
            (self.deadline, self.at_deadline) = (Time::now().plus(GRACE), AtDeadline::Pause);
        }
    }

    pub fn running_deadline(&self) -> Option<Time> {
        (self.at_deadline != AtDeadline::Nothing).then_some(self.deadline)
    }
}

impl Store {
    pub fn serve_path(&self) -> PathBuf {
        self.root.join("serve")
    }

    /// All that belongs to a key.
    pub fn key_path(&self, key: &str) -> PathBuf {
        self.serve_path().join("keys").join(key)
    }

    pub fn secret_value_path(&self, key: &str, id: &str) -> PathBuf {
        self.key_path(key).join("secrets").join(id)
    }

    pub fn volume_path(&self, key: &str, id: &str) -> PathBuf {
        self.key_path(key).join("volumes").join(id)
    }
}
