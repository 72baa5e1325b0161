//! What `gabion serve` adds to a sandbox, and where it keeps its own files.

use std::path::PathBuf;

use gabion_base::Time;
use serde::{Deserialize, Serialize};

use crate::{Store, StoredPath};

/// The server's settings for one sandbox. They are in the sandbox's record, so they hold while no server runs.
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
    pub volumes: Vec<(String, StoredPath)>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub headers: Vec<Header>,
    /// The server's own notes on the sandbox, in JSON.
    pub notes: String,
}

/// What happens to a sandbox when its deadline comes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AtDeadline {
    #[default]
    Nothing,
    Pause,
    Stop,
    Remove,
}

/// An HTTP header that is added to the sandbox's requests to `destination`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub destination: String,
    pub name: String,
    pub value: Vec<HeaderPart>,
}

/// A part of a header's value: plain text, or a reference to a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HeaderPart {
    Text(String),
    Secret { id: String, name: String },
}

impl Service {
    /// Gives a few minutes to a sandbox that the operator wakes after its client's time has run out. Then it pauses by itself.
    pub fn grant_grace(&mut self) {
        const GRACE: std::time::Duration = std::time::Duration::from_secs(300);
        if self.owner.is_some() && self.deadline <= Time::now() {
            self.deadline = Time::now().plus(GRACE);
            self.at_deadline = AtDeadline::Pause;
        }
    }

    /// Returns the deadline, unless nothing happens at it.
    pub fn running_deadline(&self) -> Option<Time> {
        if self.at_deadline == AtDeadline::Nothing { None } else { Some(self.deadline) }
    }
}

impl Store {
    pub fn serve_path(&self) -> PathBuf {
        self.root.join("serve")
    }

    /// Returns the directory with all that belongs to an API key.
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
