//! Connections to one node, and requests over them.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, lock};
use gabion_http::{Body, Failure, Outcome, whole};
use gabion_protocol::trust::{Role, Trust, read_reply};
use gabion_protocol::wire;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::HOST;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;

/// The time that a node gets to answer a quick call. One that takes longer gets no new sandboxes until it has answered again.
pub const TIMEOUT: Duration = Duration::from_secs(3);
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
    pub offered_generation: AtomicU64,
    /// Held while keys are offered, so that only one offer is under way.
    pub offer_lock: tokio::sync::Mutex<()>,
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
    pub async fn transmit(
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

    pub fn no_answer(&self, cause: &str) -> Failure {
        Failure::unavailable(format!("the node {} does not answer: {cause}", self.name))
    }
}
