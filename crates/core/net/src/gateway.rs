//! The gateway as the supervisor drives it.
//!
//! DNS questions and refusals are answered on the supervisor's own thread. The async runtime starts only with the
//! first connection that is allowed or the first published port, so a command that has neither does not pay for it.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Result};
use gabion_policy::{Host, NetworkPolicy};
use rustix::io::Errno;
use tokio::sync::{Semaphore, oneshot};

use crate::notice::Notice;
use crate::outbound::Outbound;
use crate::publish::PublishedPort;
use crate::state::{GatewayAddresses, GatewayState, InterceptKeys, MAX_CONNECTIONS};
use crate::sync::lock;
use crate::verdict;

/// How long the data that a command sent just before it exited may take to leave.
const LINGER: Duration = Duration::from_secs(2);
/// How long a change of policy waits for the open connections to see it.
const POLICY_CHANGE_TIMEOUT: Duration = Duration::from_secs(2);
/// Each look-up of a name takes one of these threads.
const MAX_BLOCKING_THREADS: usize = 32;

/// One sandbox's gateway.
pub struct Gateway {
    state: Arc<GatewayState>,
    resolver: SocketAddr,
    runtime: Option<RuntimeThread>,
}

impl Gateway {
    /// Makes a gateway, which starts no thread yet. It calls `notify` from any thread.
    pub fn new(
        policy: NetworkPolicy,
        keys: InterceptKeys,
        addresses: GatewayAddresses,
        notify: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Self {
        let resolver = addresses.resolver;
        let state = GatewayState::new(policy, keys, addresses, Box::new(notify));
        Self { state: Arc::new(state), resolver, runtime: None }
    }

    pub fn policy(&self) -> Arc<NetworkPolicy> {
        self.state.policy()
    }

    /// Whether the sandbox has a CA, without which TLS cannot be intercepted.
    pub fn has_authority(&self) -> bool {
        self.state.authority.is_some()
    }

    /// Replaces the policy. By the time this returns, nothing more passes on a connection that the new one forbids.
    pub fn set_policy(&self, policy: NetworkPolicy) {
        self.state.keyring.note_headers(&policy.headers);
        self.state.policy.send_replace(Arc::new(policy));
        let Some(runtime) = &self.runtime else { return };
        // The runtime has one thread, and each connection looks at the policy before it does anything else. So it is
        // enough to wait until the runtime has gone through its tasks once.
        let (sender, tasks_have_run) = std::sync::mpsc::channel();
        runtime.handle.spawn(async move {
            tokio::task::yield_now().await;
            sender.send(())
        });
        let _ = tasks_have_run.recv_timeout(POLICY_CHANGE_TIMEOUT);
    }

    /// Returns the destinations that wait for the user to add a rule, each once, oldest first.
    pub fn waiting(&self) -> Vec<(Host, u16)> {
        let all = lock(&self.state.waiting).clone();
        let mut seen = HashSet::new();
        let mut distinct = Vec::new();
        for destination in all {
            if seen.insert(destination.clone()) {
                distinct.push(destination);
            }
        }
        distinct
    }

    /// Returns the names that the sandbox has looked up, and the address of each.
    pub fn names(&self) -> (Vec<String>, Vec<Ipv4Addr>) {
        lock(&self.state.names).save()
    }

    /// Takes over the [`Self::names`] of another gateway, for restored processes that remember its addresses.
    pub fn adopt_names(&self, names: &[String], addresses: &[Ipv4Addr]) {
        lock(&self.state.names).restore(names, addresses);
    }

    /// Logs a DNS question and returns the reply. Returns `None` for a packet that is not a question.
    pub fn answer_dns(&self, packet: &[u8]) -> Option<Vec<u8>> {
        self.state.answer_dns(packet)
    }

    /// Handles the workload's `connect` to an address. A [`Notice::Verdict`] with the same `id` follows.
    pub fn connect(&mut self, id: u64, pid: u32, address: SocketAddr, blocking: bool) -> Result<()> {
        let ip = address.ip().to_canonical();
        let port = address.port();
        let host = match lock(&self.state.names).name_of(ip, &self.policy()) {
            Some(name) => Host::Name(name.clone()),
            None if ip.is_unspecified() => IpAddr::from(Ipv4Addr::LOCALHOST).into(),
            None => ip.into(),
        };
        let outbound = Outbound::new(self.state.clone(), id, pid, host, port);
        let is_dns = SocketAddr::new(ip, port) == self.resolver;
        self.dispatch(outbound, is_dns, blocking)
    }

    /// Like [`Self::connect`], for a guest that gives the host by its name.
    pub fn dial(&mut self, id: u64, pid: u32, host: Host, port: u16) -> Result<()> {
        self.dispatch(Outbound::new(self.state.clone(), id, pid, host, port), false, true)
    }

    /// Refuses a new connection at once, or starts the task that serves it.
    fn dispatch(&mut self, mut outbound: Outbound, is_dns: bool, blocking: bool) -> Result<()> {
        let is_door = self.state.is_door(&outbound.host, outbound.port);
        if !is_dns
            && !is_door
            && let Some(refusal) = verdict::immediate_refusal(&self.policy(), &outbound.host, outbound.port)
        {
            outbound.refuse(&refusal);
            return Ok(());
        }
        let Some(permits) = self.state.acquire_permits() else {
            outbound.fail(Errno::NOBUFS, format!("{MAX_CONNECTIONS} connections are open"));
            return Ok(());
        };
        let runtime = self.ensure_runtime()?;
        if is_dns {
            runtime.spawn(outbound.serve_dns(permits));
        } else if is_door {
            runtime.spawn(outbound.serve_door(permits));
        } else {
            runtime.spawn(outbound.serve(blocking, permits));
        }
        Ok(())
    }

    /// Takes the sockets that the guest sent for the request `id`. An empty list means that the guest failed.
    pub fn deliver(&self, id: u64, descriptors: Vec<OwnedFd>) {
        if let Some(task) = lock(&self.state.pending_sockets).remove(&id) {
            let _ = task.send(descriptors);
        }
    }

    /// Starts to pass connections to these ports of the host into the sandbox.
    pub fn publish(&mut self, ports: Vec<PublishedPort>) -> Result<()> {
        for port in ports {
            let state = self.state.clone();
            self.ensure_runtime()?.spawn(port.serve(state));
        }
        Ok(())
    }

    /// Like [`Self::publish`], but the ports are closed again after `duration`.
    pub fn publish_for(&mut self, ports: Vec<PublishedPort>, duration: Duration) -> Result<()> {
        for port in ports {
            let serving = port.serve(self.state.clone());
            self.ensure_runtime()?.spawn(async move { tokio::time::timeout(duration, serving).await });
        }
        Ok(())
    }

    /// Returns the async runtime, and starts it if it is not running yet.
    fn ensure_runtime(&mut self) -> Result<&tokio::runtime::Handle> {
        let runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => RuntimeThread::start(self.state.upload_permits.clone()).cannot("start the gateway")?,
        };
        Ok(&self.runtime.insert(runtime).handle)
    }

    /// Closes every connection. Each has been reported by the time this returns.
    pub fn stop(&mut self) {
        lock(&self.state.pending_sockets).clear();
        // The connections that still wait for the user's answer are refused.
        if self.policy().asks {
            self.set_policy(NetworkPolicy { asks: false, ..NetworkPolicy::clone(&self.policy()) });
        }
        if let Some(RuntimeThread { stop, thread, .. }) = self.runtime.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// The one thread on which all connections are served.
struct RuntimeThread {
    handle: tokio::runtime::Handle,
    /// Dropping this tells the thread to end.
    stop: oneshot::Sender<()>,
    thread: std::thread::JoinHandle<()>,
}

impl RuntimeThread {
    fn start(upload_permits: Arc<Semaphore>) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("gateway".into()).spawn(move || {
            runtime.block_on(async {
                let _ = stopped.await;
                // All of the permits are free once every upload has been passed on.
                let _ = tokio::time::timeout(LINGER, upload_permits.acquire_many(MAX_CONNECTIONS)).await;
            });
            runtime.shutdown_background();
        })?;
        Ok(Self { handle, stop, thread })
    }
}
