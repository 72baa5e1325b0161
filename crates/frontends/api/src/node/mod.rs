//! The state that the server has as a node of a cluster, and its calls to the routers.

pub mod claims;
pub mod gates;
pub mod keyring;
pub mod library;
pub mod moves;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_base::{Context, Error, Result, lock, text};
use gabion_engine::worker::Workers;
use gabion_http::{Failure, Outcome, whole};
use gabion_protocol::trust::{self, Role, Trust};
use gabion_protocol::wire::{self, Recipient, Relayed, RouterRequest};
use gabion_store::Store;
use hyper::header::HOST;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::ceiling::Ceiling;
use library::Library;

/// How long to wait for a router's answer.
const TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for a call that a router passes on, which in a move has to wait for the registry.
const RELAY_TIMEOUT: Duration = Duration::from_secs(1800);

/// The flags that make the server a node of a cluster.
pub struct Membership {
    /// The name of the node's pod.
    pub name: String,
    /// The routers' address, as `HOST:PORT`.
    pub routers: String,
    pub certificates: PathBuf,
    pub repository: String,
    /// How long commands may go on once the node drains or stops.
    pub drain_timeout: Duration,
}

/// The state that the server has only as a node of a cluster.
pub struct Node {
    pub name: String,
    pub tag: String,
    routers: String,
    pub drain_timeout: Duration,
    pub trust: Trust,
    pub keyring: keyring::Keyring,
    pub library: Library,
    pub gates: gates::Gates,
    pub claims: claims::Claims,
    pub moves: moves::Moves,
    /// The sandboxes that other nodes created, for as long as their logs are here.
    pub guests: Mutex<BTreeSet<String>>,
    /// Whether the node is being drained or scaled away.
    pub is_leaving: AtomicBool,
    pub is_stopping: AtomicBool,
    /// Whether a router's heartbeat has disagreed with `is_leaving`, so that the node has to ask.
    pub is_in_doubt: AtomicBool,
    /// This lock is held while sandboxes are being moved away.
    pub draining: tokio::sync::Mutex<()>,
}

impl Node {
    pub fn new(
        store: &Store,
        membership: &Membership,
        ceiling: &Ceiling,
        workers: Arc<Workers>,
    ) -> Result<Arc<Self>> {
        let Membership { name, routers, certificates, repository, drain_timeout } = membership;
        if gabion_policy::split_port(routers).1.is_none_or(|port| port.parse::<u16>().is_err()) {
            return Err(Error::new(format!("--routers: `{}` has no port", text::escape(routers)))
                .fix("write HOST:PORT"));
        }
        let node = Self {
            name: name.clone(),
            tag: wire::tag_of(name),
            routers: routers.clone(),
            drain_timeout: *drain_timeout,
            trust: Trust::load(certificates, Role::Node)?,
            keyring: Default::default(),
            library: Library::new(store, repository, ceiling, workers)?,
            gates: Default::default(),
            claims: claims::Claims::load(store),
            moves: moves::Moves::load(store),
            guests: Mutex::default(),
            is_leaving: false.into(),
            is_stopping: false.into(),
            is_in_doubt: false.into(),
            draining: Default::default(),
        };
        node.reload_guests(store);
        Ok(Arc::new(node))
    }

    pub fn is_guest(&self, id: &str) -> bool {
        wire::tag_in(id) != Some(&self.tag)
    }

    pub fn reload_guests(&self, store: &Store) {
        let mut guests = lock(&self.guests);
        let keys = gabion_store::names_in(&store.serve_path().join("keys"));
        let marked =
            keys.iter().flat_map(|key| gabion_store::names_in(&store.key_path(key).join("sandboxes")));
        *guests = marked.filter(|id| self.is_guest(id)).collect();
    }

    pub fn is_open(&self) -> bool {
        !self.is_leaving.load(Ordering::Relaxed) && !self.is_stopping.load(Ordering::Relaxed)
    }

    /// Fails if the node takes no more sandboxes or volumes.
    pub fn check_open(&self) -> Outcome<()> {
        if !self.is_open() {
            return Err(Failure::not_here(format!("the node {} is draining", self.name)));
        }
        Ok(())
    }

    /// Returns the tag of the node that has the key's volumes, if that is another node.
    pub fn volumes_elsewhere(&self, key: &str) -> Option<String> {
        self.keyring.get(key)?.volumes_node().filter(|tag| *tag != self.tag)
    }

    /// Waits until a request about `subject` has held up a move for too long, and returns the failure for that
    /// request.
    pub async fn eviction(&self, subject: &str) -> Failure {
        self.gates.eviction(subject).await;
        Failure::unavailable("the volume is moving to another node; try again")
    }

    /// Sends a request to a router, and returns its answer.
    pub async fn ask<T: DeserializeOwned>(&self, message: &RouterRequest) -> Outcome<T> {
        let unanswered =
            |cause: String| Failure::unavailable(format!("no router answers at {}: {cause}", self.routers));
        let body = whole(serde_json::to_vec(message).cannot("ask a router")?);
        let request =
            hyper::Request::post("/").header(HOST, Role::Router.name()).body(body).cannot("ask a router")?;
        let asked = async {
            let dialled = self.trust.dial(self.routers.as_str()).await;
            let (mut sender, connection) = dialled.map_err(|cause| unanswered(cause.to_string()))?;
            tokio::spawn(connection);
            trust::read_reply(
                sender.send_request(request).await.map_err(|cause| unanswered(cause.to_string()))?,
            )
            .await
        };
        let limit = if matches!(message, RouterRequest::Relay { .. }) { RELAY_TIMEOUT } else { TIMEOUT };
        tokio::time::timeout(limit, asked).await.map_err(|cause| unanswered(cause.to_string()))?
    }

    /// Has a router pass a call on to another node. Returns `None` if that node is gone, and otherwise its answer. The
    /// outer failure means that the call may or may not have been made.
    pub async fn relay(
        &self,
        to: Recipient,
        key: &str,
        call: &str,
        body: Value,
    ) -> Outcome<Option<Outcome<Value>>> {
        let request = RouterRequest::Relay { to, key: key.to_owned(), call: call.to_owned(), body };
        Ok(match self.ask(&request).await? {
            Relayed::Answered(200..300, value) => Some(Ok(value)),
            Relayed::Answered(status, value) => Some(Err(Failure::from_reply(status, &value))),
            Relayed::Gone => None,
        })
    }

    /// Makes a call to the key's home node. Only that node changes the key's named templates, since a registry
    /// cannot refuse a write that is out of date.
    pub async fn ask_home(&self, key: &str, call: &str, body: Value) -> Outcome<Value> {
        let answered = self.relay(Recipient::Home, key, call, body).await?;
        answered.unwrap_or_else(|| Err(Failure::unavailable("no node can record the template")))
    }
}
