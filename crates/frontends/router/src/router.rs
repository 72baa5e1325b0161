//! The state that all of a router's tasks share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use gabion_base::lock;
use gabion_http::allowance::Allowance;
use gabion_http::observe::Gauges;
use gabion_protocol::trust::Trust;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::fleet::Fleet;
use crate::keys::Keys;
use crate::kubernetes::{Cluster, Mirror, parse_pod_name, wants_ordinal};

/// The state that all of a router's tasks share.
pub struct Router {
    pub cluster: Cluster,
    pub domain: String,
    /// The certificates by which routers and nodes know each other.
    pub trust: Trust,
    /// The TLS settings for clients, if the operator has given a certificate.
    pub tls: Mutex<Option<TlsAcceptor>>,
    pub fleet: Fleet,
    pub keys: Keys,
    pub pods: Arc<Mirror<Pod>>,
    pub sets: Arc<Mirror<StatefulSet>>,
    pub secrets: Arc<Mirror<Secret>>,
    pub ledger: Arc<Mirror<ConfigMap>>,
    /// The names of the nodes in the ledger, by their tags.
    pub ledger_tags: Mutex<HashMap<String, String>>,
    pub gauges: Gauges,
    /// Limits the bytes of request bodies that are held in memory.
    pub bodies: Arc<Allowance>,
    /// Limits each key's calls that ask every node.
    pub lists: Arc<Allowance>,
    /// Limits the searches for the sandbox of a signed URL. Those ask every node too, and anyone can make such a URL up.
    pub searches: Semaphore,
    /// Each request and stream holds a clone, so the reference count says how many are under way.
    pub active_requests: Arc<()>,
    pub is_stopping: AtomicBool,
}

impl Router {
    /// Whether every copy of Kubernetes's objects is up to date.
    pub fn is_current(&self) -> bool {
        self.pods.is_current()
            && self.sets.is_current()
            && self.secrets.is_current()
            && self.ledger.is_current()
    }

    /// Returns the name of the node with this tag, if it has a pod or its volume may hold something. Any other is gone for good.
    pub fn node_name(&self, tag: &str) -> Option<String> {
        match self.fleet.node(tag) {
            Some(node) => Some(node.name.clone()),
            None => lock(&self.ledger_tags).get(tag).cloned(),
        }
    }

    /// Returns the names in the ledger, sorted.
    pub fn ledger_names(&self) -> Vec<String> {
        self.ledger
            .objects()
            .values()
            .flat_map(|map| map.data.iter().flat_map(BTreeMap::keys))
            .cloned()
            .collect()
    }

    /// Whether the node has no pod, and no StatefulSet would make it one.
    pub fn is_scaled_away(&self, name: &str) -> bool {
        let has_pod = self.pods.objects().contains_key(name);
        let is_wanted =
            |(set, ordinal)| self.sets.objects().get(set).is_some_and(|set| wants_ordinal(set, ordinal));
        !has_pod && !parse_pod_name(name).is_some_and(is_wanted)
    }

    /// Says, for a client, why the node with this tag cannot be reached.
    pub fn explain_absence(&self, tag: &str) -> String {
        match self.node_name(tag) {
            Some(name) if self.is_scaled_away(&name) => {
                format!("the node {name} was scaled away, and the operator has to scale up again")
            }
            Some(name) if self.fleet.is_restarting(tag) => {
                format!("the node {name} is restarting; try again")
            }
            Some(name) => format!("the node {name} does not answer, and may be back"),
            None => "its node has gone".to_owned(),
        }
    }
}
