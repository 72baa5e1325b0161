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
mod state;
mod terminal;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use gabion_base::{Context, Result};
use gabion_engine::worker::{Role, Workers};
use gabion_store::Store;

use state::State;

/// A console that has its port, and does not answer yet.
pub struct Console {
    listeners: Vec<TcpListener>,
    address: SocketAddr,
    state: State,
}

impl Console {
    /// Starts the workers and takes the port. If the port of `requested` is 0, the kernel picks one.
    pub fn bind(store: Store, requested: SocketAddr) -> Result<Self> {
        // The workers come first, so that no sandbox is ever a copy of a process that had the token.
        let workers = Arc::new(Workers::start(&store, Role::Console)?);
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
