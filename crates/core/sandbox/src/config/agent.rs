//! What a sandbox needs to know of a coding agent. `gabion_agents` has the agents themselves.

use std::sync::Arc;

use gabion_base::{Error, Result};
use gabion_net::Login;
use gabion_policy::agent::{self, Profile};
use gabion_policy::{Binding, NetworkRule};
use gabion_store::Store;

use super::Config;

/// What an agent is given for a browser. The supervisor sees the address in the record of that program's start.
pub const BROWSER_INSIDE: &str = "/bin/true";

/// An agent's profile, with the credential and the network rules that it has in one sandbox.
pub trait Agent: Send + Sync {
    fn profile(&self) -> &Profile;

    /// Returns the hosts that its credential may go to.
    fn bindings(&self) -> &[Binding];

    fn allowed(&self) -> &[NetworkRule];

    fn denied(&self) -> &[NetworkRule];

    /// Returns the login that Gabion holds for the agent, if `secret` is the name of that.
    fn held_login(&self, secret: &str) -> Option<Arc<dyn Login>>;

    /// Returns the profile of its login, if the tokens of that are in the sandbox.
    fn inside_login(&self) -> Option<&agent::Login>;

    /// Returns a warning if the login inside may now be of another account.
    fn change_of_account(&self) -> Option<Error>;

    /// Describes the credential that the agent has a placeholder for, unless the user has bound that.
    fn credential_name(&self) -> Option<String>;

    fn lacks_credential(&self) -> bool;

    /// Returns the same agent with no credential, for a sandbox that runs no program.
    fn without_credential(&self) -> Arc<dyn Agent>;

    /// Adds the agent's program, settings, history and placeholders to `config`, whose secrets have been fetched.
    fn add_to_sandbox(&self, store: &Store, config: &mut Config) -> Result<()>;
}

impl Config {
    /// Adds to the sandbox's view all that its agents need. The secrets have been fetched already.
    pub fn prepare_agents(mut self, store: &Store) -> Result<Self> {
        for agent in self.agents.clone() {
            agent.add_to_sandbox(store, &mut self).map_err(|error| error.at(&agent.profile().name))?;
        }
        Ok(self)
    }

    /// Returns the profiles of the logins whose tokens are in the sandbox.
    pub(crate) fn inside_logins(&self) -> impl Iterator<Item = &agent::Login> {
        self.agents.iter().filter_map(|agent| agent.inside_login())
    }

    /// Returns a warning for each login that may be of another account at the end of a run. The next start warns again.
    pub(crate) fn changes_of_account(&self) -> Vec<Error> {
        if self.is_signing_in {
            return Vec::new();
        }
        self.agents.iter().filter_map(|agent| agent.change_of_account()).collect()
    }
}
