//! Connections to one node, and the calls that keep the router and it in step.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, lock};
use gabion_http::{Body, Failure, Outcome, observe, whole};
use gabion_protocol::trust::{Role, Trust, read_reply};
use gabion_protocol::wire::{self, Heartbeat, Offer, SharedKey, Status};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::HOST;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::router::Router;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The time that a node gets to answer a quick call. One that takes longer gets no new sandboxes until it has answered again.
const TIMEOUT: Duration = Duration::from_secs(3);
/// After this much silence, a node counts as lost, and every connection to it is broken off.
const LOST_AFTER: Duration = Duration::from_secs(10);
/// How long an idle connection may be reused. It is less than the time for which the node keeps one open.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 32;

pub struct Node {
    pub name: String,
    /// A short digest of the name, which stands for the node in sandboxes' ids.
    pub tag: String,
    pub address: SocketAddr,
    /// The connections that can be reused, each with the time since which it has been idle.
    idle: Mutex<Vec<(SendRequest<Body>, Instant)>>,
    is_lost: watch::Sender<bool>,
    /// The generation of the keys that it was last offered.
    offered_generation: AtomicU64,
    /// Held while keys are offered, so that only one offer is under way.
    offer_lock: tokio::sync::Mutex<()>,
}

/// Why a request to a node got no answer that can be passed to the client.
pub enum SendError {
    /// The node has not seen the request.
    Unsent,
    /// The connection broke, and the node may have acted on the request.
    Broken,
    /// The node has refused the request for this reason, and has done nothing.
    Refused(String),
}

impl Node {
    pub fn new(name: String, address: SocketAddr) -> Arc<Self> {
        Arc::new(Self {
            tag: wire::tag_of(&name),
            name,
            address,
            idle: Mutex::default(),
            is_lost: watch::Sender::new(false),
            offered_generation: AtomicU64::new(0),
            offer_lock: tokio::sync::Mutex::default(),
        })
    }

    /// Marks the node as lost or found. Returns whether that is a change.
    pub fn set_lost(&self, is_lost: bool) -> bool {
        self.is_lost.send_if_modified(|known| std::mem::replace(known, is_lost) != is_lost)
    }

    pub fn is_lost(&self) -> bool {
        *self.is_lost.borrow()
    }

    /// Returns a future that ends the next time that the node is marked as lost.
    pub fn wait_until_lost(&self) -> impl Future<Output = ()> + use<> {
        let mut is_lost = self.is_lost.subscribe();
        async move {
            while is_lost.changed().await.is_ok() {
                if *is_lost.borrow_and_update() {
                    break;
                }
            }
        }
    }

    fn take_idle_connection(&self) -> Option<SendRequest<Body>> {
        let mut idle = lock(&self.idle);
        idle.retain(|(sender, since)| since.elapsed() < IDLE_TIMEOUT && sender.is_ready());
        idle.pop().map(|(sender, _)| sender)
    }

    async fn dial(&self, trust: &Trust) -> std::io::Result<SendRequest<Body>> {
        let lost = self.wait_until_lost();
        let (sender, connection) = trust.dial(self.address).await?;
        tokio::spawn(async move {
            tokio::select! {
                _ = connection.with_upgrades() => {}
                () = lost => {}
            }
        });
        Ok(sender)
    }

    /// Sends the request over an idle connection or a new one. An error comes with its cause in words.
    async fn transmit(
        self: &Arc<Self>,
        trust: &Trust,
        mut request: hyper::Request<Body>,
    ) -> Result<hyper::Response<Incoming>, (SendError, String)> {
        if let Ok(tag) = self.tag.parse() {
            request.headers_mut().insert(wire::NODE, tag);
        }
        loop {
            let idle = self.take_idle_connection();
            let is_fresh = idle.is_none();
            let mut sender = match idle {
                Some(sender) => sender,
                None => self.dial(trust).await.map_err(|cause| (SendError::Unsent, cause.to_string()))?,
            };
            match sender.try_send_request(request).await {
                Ok(response) => {
                    tokio::spawn(self.clone().return_to_pool(sender));
                    return Ok(response);
                }
                Err(mut error) => match error.take_message() {
                    // A reused connection may have closed meanwhile, so the request is tried on another.
                    Some(unsent) if !is_fresh => request = unsent,
                    Some(_) => return Err((SendError::Unsent, error.into_error().to_string())),
                    None => return Err((SendError::Broken, error.into_error().to_string())),
                },
            }
        }
    }

    /// Waits until the connection is free again, and keeps it for reuse.
    async fn return_to_pool(self: Arc<Self>, mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            let mut idle = lock(&self.idle);
            if idle.len() < MAX_IDLE_CONNECTIONS {
                idle.push((sender, Instant::now()));
            }
        }
    }

    /// Sends a request of the API, after making sure that the node has every key that this router has.
    pub async fn send(
        self: &Arc<Self>,
        router: &Router,
        request: hyper::Request<Body>,
    ) -> Result<hyper::Response<Incoming>, SendError> {
        if self.is_lost() {
            return Err(SendError::Unsent);
        }
        self.offer_keys(router).await.map_err(|_| SendError::Unsent)?;
        self.transmit(&router.trust, request).await.map_err(|(error, _)| error)
    }

    /// Makes one of the cluster's own calls, on behalf of `key`. The outer failure is that the node did not answer, and the inner one
    /// is the node's own.
    pub async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        trust: &Trust,
        call: &str,
        key: &str,
        body: &impl Serialize,
    ) -> Outcome<Outcome<T>> {
        let request = hyper::Request::post("/")
            .header(HOST, Role::Node.name())
            .header(wire::CALL, call)
            .header(wire::KEY, key);
        let request =
            request.body(whole(serde_json::to_vec(body).cannot("call a node")?)).cannot("call a node")?;
        let response = self.transmit(trust, request).await.map_err(|(_, cause)| self.no_answer(&cause))?;
        Ok(read_reply(response).await)
    }

    /// Makes one of the cluster's own calls that is quick, and is on behalf of no key.
    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        trust: &Trust,
        call: &str,
        body: &impl Serialize,
    ) -> Outcome<T> {
        timeout(TIMEOUT, self.ask(trust, call, "", body))
            .await
            .map_err(|_| self.no_answer("it is silent"))??
    }

    fn no_answer(&self, cause: &str) -> Failure {
        Failure::unavailable(format!("the node {} does not answer: {cause}", self.name))
    }

    /// Brings the node's keys up to date, unless it has been offered the current ones. The node is told each key's version, and
    /// is then given the keys that it asks for.
    pub async fn offer_keys(self: &Arc<Self>, router: &Router) -> Outcome<()> {
        let generation = *router.keys.generation.borrow();
        let is_offered = || self.offered_generation.load(Ordering::Relaxed) >= generation;
        if is_offered() {
            return Ok(());
        }
        let _guard =
            timeout(LOST_AFTER, self.offer_lock.lock()).await.map_err(|_| self.no_answer("it is busy"))?;
        if is_offered() {
            return Ok(());
        }
        let latest = *router.keys.generation.borrow();
        let offer = Offer { is_current: router.secrets.is_current(), versions: router.keys.versions() };
        let wanted: Vec<String> = self.call(&router.trust, "offer", &offer).await?;
        let keys: Vec<Arc<SharedKey>> = wanted.iter().filter_map(|name| router.keys.named(name)).collect();
        if !keys.is_empty() {
            let keys: Vec<&SharedKey> = keys.iter().map(Arc::as_ref).collect();
            let given = timeout(LOST_AFTER, self.ask::<()>(&router.trust, "give", "", &keys)).await;
            given.map_err(|_| self.no_answer("it is silent"))???;
        }
        self.offered_generation.store(latest, Ordering::Relaxed);
        Ok(())
    }

    /// Sends one heartbeat, records the node's status in the fleet, and brings its keys up to date.
    pub async fn refresh(self: &Arc<Self>, router: &Router) -> Outcome<()> {
        let heartbeat: Heartbeat = router.fleet.heartbeat_for(self);
        let status: Status = match self.call(&router.trust, "status", &heartbeat).await {
            Ok(status) => status,
            Err(failure) => {
                router.fleet.record_silence(self);
                return Err(failure);
            }
        };
        if status.keys != router.keys.digest() {
            self.offered_generation.store(0, Ordering::Relaxed);
        }
        if self.set_lost(false) {
            observe::info("found", json!({ "node": self.name }));
        }
        router.fleet.record_status(self, status);
        self.offer_keys(router).await
    }

    /// Refreshes the node at each interval and at each change of the keys, for as long as it is in the fleet.
    pub async fn send_heartbeats(self: Arc<Self>, router: Arc<Router>) {
        let mut keys = router.keys.generation.subscribe();
        let mut silent_since = None;
        // The first pause is random, so that a large fleet's heartbeats do not all come at once.
        let mut pause = HEARTBEAT_INTERVAL.mul_f32(fastrand::f32());
        while router.fleet.has(&self) {
            let began = Instant::now();
            match self.refresh(&router).await {
                Ok(()) => silent_since = None,
                Err(failure) => {
                    let silence = began - *silent_since.get_or_insert(began);
                    let is_newly_lost =
                        if silence >= LOST_AFTER - TIMEOUT { self.set_lost(true) } else { false };
                    if is_newly_lost {
                        router.fleet.record_loss(&self);
                        observe::warn("lost", json!({ "node": self.name, "message": failure.message }));
                    }
                }
            }
            tokio::select! {
                () = sleep(pause) => {}
                _ = keys.changed() => {}
            }
            pause = HEARTBEAT_INTERVAL;
        }
        self.set_lost(true);
    }
}
