//! A call to the control plane, as its handler gets it.

use std::sync::Arc;

use gabion_base::lock;
use gabion_http::{Outcome, Query, parse_json};
use gabion_protocol::key::Key;
use hyper::Method;
use serde::de::DeserializeOwned;

use crate::server::Server;

/// An authenticated call to the control plane, with its whole body.
pub struct Call {
    pub server: Arc<Server>,
    pub key: Key,
    /// The scheme and host that the client used.
    pub base_url: String,
    /// The digest of the call's `Idempotency-Key`, the key's name and the path. All retries of a call share it.
    pub attempt: Option<String>,
    /// How many sandboxes the key has on a cluster's other nodes.
    pub sandboxes_elsewhere: usize,
    pub method: Method,
    pub segments: Vec<String>,
    pub query: String,
    pub body: Vec<u8>,
}

impl Call {
    pub fn json<T: DeserializeOwned>(&self) -> Outcome<T> {
        parse_json(&self.body)
    }

    /// Makes an empty call on behalf of a key, for work that no client has asked this server for directly.
    pub fn internal(server: &Arc<Server>, key: Key) -> Self {
        Self {
            server: server.clone(),
            key,
            base_url: String::new(),
            attempt: None,
            sandboxes_elsewhere: 0,
            method: Method::POST,
            segments: Vec::new(),
            query: String::new(),
            body: Vec::new(),
        }
    }

    /// Makes another call by the same key, with this body and query.
    pub fn subcall(&self, body: &serde_json::Value, query: &str) -> Self {
        Self {
            base_url: self.base_url.clone(),
            sandboxes_elsewhere: self.sandboxes_elsewhere,
            query: query.to_owned(),
            body: body.to_string().into(),
            ..Self::internal(&self.server, self.key.clone())
        }
    }

    /// Parses the query, and refuses any parameter that is not in `known`.
    pub fn query(&self, known: &[&str]) -> Outcome<Query> {
        Query::parse(&self.query, known)
    }

    /// Runs `work` under the lock on the keys' records. It may block on the disk.
    pub fn with_records<T>(&self, work: impl FnOnce() -> T) -> T {
        tokio::task::block_in_place(|| {
            let _guard = lock(&self.server.records);
            work()
        })
    }
}
