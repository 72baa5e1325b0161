//! The server of `gabion console`. It has threads and a token, so it never forks a sandbox: it reads logs itself, and
//! has the engine's workers do all else.

mod access;
mod calls;
mod connections;
mod log;
mod operations;
mod page;
mod reply;
mod review;
mod sandboxes;
mod sockets;
mod terminal;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gabion_base::{Context, Result};
use gabion_engine::worker::{Role, Workers};
use gabion_store::Store;

/// A console that has its port, and does not answer yet.
pub struct Console {
    listeners: Vec<TcpListener>,
    address: SocketAddr,
    state: State,
}

/// What all of the console's calls share.
struct State {
    store: Store,
    workers: Workers,
    access: access::AccessControl,
    reports: sandboxes::Reports,
    logs: log::Logs,
    terminals: terminal::Terminals,
}

impl Console {
    /// Starts the workers and takes the port. If the port of `requested` is 0, the kernel picks one.
    pub fn bind(store: Store, requested: SocketAddr) -> Result<Self> {
        // The workers come first, so that no sandbox is ever a copy of a process that had the token.
        let workers = Workers::start(&store, Role::Console)?;
        let (address, listeners) = sockets::bind(requested)?;
        let state = State {
            store,
            workers,
            access: access::AccessControl::new()?,
            reports: Default::default(),
            logs: Default::default(),
            terminals: Default::default(),
        };
        Ok(Self { listeners, address, state })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the URL of the page, which has the secret token in it.
    pub fn url(&self) -> String {
        self.state.access.url(self.address.port())
    }

    /// Answers requests for ever. It returns only if it cannot start.
    pub fn serve(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.cannot("start the console")?.block_on(connections::serve(self.state, self.listeners))
    }
}

fn to_json(reply: impl serde::Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(reply).cannot("write the reply")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
