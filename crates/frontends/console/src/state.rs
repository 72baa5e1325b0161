//! The state that all of the console's calls share.

use std::sync::Arc;

use gabion_engine::worker::Workers;
use gabion_store::Store;

use crate::{access, log, sandboxes, terminal};

/// What all of the console's calls share.
pub struct State {
    pub store: Store,
    pub workers: Arc<Workers>,
    pub access: access::AccessControl,
    pub reports: sandboxes::Reports,
    pub logs: log::Logs,
    pub terminals: terminal::Terminals,
}
