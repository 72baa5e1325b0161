//! The server of `gabion console`. It has threads and a token, so it never forks a sandbox: it reads logs itself, and
//! runs the command line for all else.

mod calls;
mod connections;
mod guard;
mod log;
mod page;
mod program;
mod reply;
mod review;
mod sandboxes;
mod sockets;
mod terminal;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gabion_base::{Context, Result};
use gabion_store::Store;

/// A console that has its port, and does not answer yet.
pub struct Console {
    listeners: Vec<TcpListener>,
    address: SocketAddr,
    state: State,
}

struct State {
    store: Store,
    guard: guard::Guard,
    reports: sandboxes::Reports,
    logs: log::Logs,
    terminals: terminal::Terminals,
}

impl Console {
    pub fn bind(store: Store, wanted: SocketAddr) -> Result<Self> {
        let (address, listeners) = sockets::bind(wanted)?;
        let state = State {
            store,
            guard: guard::Guard::new()?,
            reports: Default::default(),
            logs: Default::default(),
            terminals: Default::default(),
        };
        Ok(Self { listeners, address, state })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// It holds the token.
    pub fn url(&self) -> String {
        self.state.guard.url(self.address.port())
    }

    /// Returns only with an error.
    pub fn serve(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.cannot("start the console")?.block_on(connections::serve(self.state, self.listeners))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
