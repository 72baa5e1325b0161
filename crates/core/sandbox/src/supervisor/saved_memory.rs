//! Saving the memory of a sandbox that has a kernel of its own, and resuming from it.

use std::net::Ipv4Addr;
use std::path::Path;

use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::ToGuest;
use gabion_tier::RestoreConditions;
use serde::{Deserialize, Serialize};

use super::clients::{ClientId, Role};
use super::sessions::{JobId, SavedSession, Session};
use super::state::Supervisor;
use crate::messages::SupervisorReply;

/// The name of the file with the [`SavedSupervisor`], beside the machine's own files.
const STATE_FILE: &str = "supervisor.json";

/// What the processes in saved memory expect of their supervisor.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedSupervisor {
    /// What a machine must be like to take the processes over.
    pub conditions: RestoreConditions,
    /// The host names that have been looked up.
    names: Vec<String>,
    /// The address that stands for each of those names. Memory that release 0.1.0 saved has none.
    #[serde(default)]
    addresses: Vec<Ipv4Addr>,
    sessions: Vec<(JobId, SavedSession)>,
    /// The highest number that a job has been given.
    jobs_seen: JobId,
}

impl SavedSupervisor {
    /// Reads the state from a directory of saved memory.
    pub fn read(memory: &Path) -> Result<Self> {
        let json = std::fs::read(memory.join(STATE_FILE)).cannot("read it")?;
        serde_json::from_slice(&json).cannot("read it")
    }
}

impl Supervisor<'_> {
    /// Begins to save the memory of a paused sandbox. The client will find the files in the sandbox's directory.
    pub fn save_memory(&mut self, client: ClientId) -> Result<()> {
        if self.run.config.inside_logins().next().is_some() {
            return Err(Error::new("its memory may hold the tokens of an agent's login"));
        }
        let machine = match &self.guest.machine {
            Some(machine) if self.pause.is_paused() && !self.clients.any_saving() => machine,
            _ => return Err(Error::new("it is not being held still")),
        };
        let (directory, files) = machine.begin_saving()?;
        let (names, addresses) = self.network.gateway.names();
        let state = SavedSupervisor {
            conditions: machine.conditions(),
            names,
            addresses,
            sessions: self.sessions.to_saved(),
            jobs_seen: self.sessions.last_job,
        };
        let json = serde_json::to_vec(&state).cannot("save its memory")?;
        std::fs::write(directory.join(STATE_FILE), json).cannot_on("write", directory)?;
        let _ = self.guest.channel_mut().post_with(&ToGuest::Save, files);
        self.clients.set_role(client, Role::Saving);
        Ok(())
    }

    pub fn handle_memory_saved(&mut self, outcome: Result<()>) {
        let news = match outcome {
            Ok(()) => SupervisorReply::Done,
            Err(error) => SupervisorReply::Failed(error),
        };
        for client in self.clients.with_role(|role| matches!(role, Role::Saving)) {
            self.clients.dismiss(client, &news);
        }
    }

    /// Takes over from the supervisor that saved the memory. Its commands go on with nobody attached.
    pub fn restore(&mut self, state: SavedSupervisor) {
        self.network.gateway.adopt_names(&state.names, &state.addresses);
        self.sessions.last_job = state.jobs_seen;
        for (job, saved) in state.sessions {
            self.sessions.insert(job, Session::from_saved(saved));
            self.detach(job);
        }
    }
}
