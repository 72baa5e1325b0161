//! The headers and messages between routers and nodes. Those are upgraded one by one, so a new field needs a
//! default.

use std::collections::BTreeMap;

use gabion_base::{Time, digest};
use serde::{Deserialize, Serialize};

use crate::ids::is_id;
use crate::key::Key;

/// Headers that start with this pass only between routers and nodes. [`gabion_http::ELSEWHERE_HEADER`] is one too.
const PREFIX: &str = "gabion-cluster-";
/// The tag of the node that is meant, since a pod's address may have gone to another.
pub const NODE: &str = "gabion-cluster-node";
/// The name of the key whose token the client showed.
pub const KEY: &str = "gabion-cluster-key";
/// How many sandboxes that key has on other nodes.
pub const OTHERS: &str = "gabion-cluster-others";
/// The sandbox that the request is about, or [`volumes_of`] a key.
pub const SUBJECT: &str = "gabion-cluster-subject";
/// This is present if the client used TLS.
pub const ENCRYPTED: &str = "gabion-cluster-encrypted";
/// The name of one of the cluster's own calls. A request with this header is that call, whatever its path.
pub const CALL: &str = "gabion-cluster-call";
/// In a reply, this has a [`Count`].
pub const COUNT: &str = "gabion-cluster-count";

/// The name of the key's file that has the tag of the node with all its volumes.
pub const VOLUMES_NODE: &str = "volumes-node";
const TAG_LENGTH: usize = 10;
const RANDOM_LENGTH: usize = 24;

/// Removes the cluster's headers, which neither a client nor a sandbox may set or see.
pub fn strip(headers: &mut hyper::HeaderMap) {
    let own: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with(PREFIX)).cloned().collect();
    for name in own {
        headers.remove(name);
    }
}

/// Returns a short digest of a name. A node's tag stands for it in ids, and any tag is a position on the ring of
/// nodes.
pub fn tag_of(name: &str) -> String {
    digest(name.as_bytes())[..TAG_LENGTH].to_owned()
}

/// Returns the tag of the node that created the sandbox with this id.
pub fn tag_in(id: &str) -> Option<&str> {
    id.strip_prefix('s').filter(|rest| rest.len() == TAG_LENGTH + RANDOM_LENGTH)?.get(..TAG_LENGTH)
}

/// Returns the [`SUBJECT`] that stands for all of a key's volumes.
pub fn volumes_of(key: &str) -> String {
    format!("volumes.{key}")
}

/// Whether nodes may write this one of a key's files.
pub fn is_writable_by_nodes(file: &str) -> bool {
    file == VOLUMES_NODE || location_of(file).is_some()
}

/// Returns the directory and the name that one of a key's files has on a node.
pub fn location_of(file: &str) -> Option<(&str, &str)> {
    let is_plain = |name: &str| is_id(name.strip_suffix(".json").unwrap_or(name));
    file.split_once('.').filter(|(part, name)| ["secrets", "volumes"].contains(part) && is_plain(name))
}

/// A key as its Secret has it, without its tokens.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharedKey {
    pub key: Key,
    /// The version of the Secret, which only grows.
    pub version: u64,
    /// Whether the key and all that it owns are to be removed.
    pub is_removed: bool,
    pub files: BTreeMap<String, String>,
}

impl SharedKey {
    pub fn volumes_node(&self) -> Option<String> {
        self.files.get(VOLUMES_NODE).cloned()
    }
}

/// The call `offer`. The reply names the keys that the node wants, and `give` brings those.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// Whether the router is in touch with the Kubernetes API.
    pub is_current: bool,
    pub versions: BTreeMap<String, u64>,
}

pub fn digest_of_keys<'a>(versions: impl Iterator<Item = (&'a String, u64)>) -> String {
    tag_of(&versions.map(|(name, version)| format!("{name} {version} ")).collect::<String>())
}

/// The call `status`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// Whether the node is leaving. This only prompts the node to ask, since routers may disagree for a moment.
    pub leaves: bool,
    /// The version of the node's holdings that the router has.
    pub holdings: String,
}

/// A node's reply to a [`Heartbeat`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub as_of: Time,
    /// Whether the node is neither leaving nor stopping.
    pub is_open: bool,
    /// Whether the node is short of memory or disk.
    pub is_strained: bool,
    pub capacity: usize,
    /// The share of its memory that is in use, from 0 to 1.
    pub memory_used: f64,
    /// How many sandboxes each key has, without those that are still starting.
    pub sandboxes: BTreeMap<String, usize>,
    /// The [`digest_of_keys`] of the node's keys. It is empty until the node has been given any.
    pub keys: String,
    /// This is `None` if the router has the current version already.
    pub holdings: Option<Holdings>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    pub version: String,
    /// The ids of the templates that the node can start without the registry.
    pub templates: Vec<String>,
    /// The sandboxes that another node made.
    pub guests: Vec<String>,
}

/// How many sandboxes the caller's key has on the node, after a call.
#[derive(Serialize, Deserialize)]
pub struct Count(pub Time, pub usize);

/// The call `claim`. The reply is the node that an earlier attempt at this create went to, or null.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub attempt: String,
    /// The tag of the node that the router would choose, which is empty if none has room.
    pub proposed: String,
    /// The tags of the nodes that have refused the create.
    pub refused: Vec<String>,
}

/// The call `signer`. The reply is the sandbox whose signed URL that is, or null.
#[derive(Serialize, Deserialize)]
pub struct Signed {
    pub query: String,
    pub is_write: bool,
}

/// What a node asks of a router.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RouterRequest {
    /// Whether the pod of that name is being drained or scaled away.
    Leaves(String),
    /// The pod of that name has nothing left.
    Emptied(String),
    /// The tag of a node, other than this one, that has room for so many sandboxes.
    Place { from: String, room: usize },
    /// Tells the witnesses of a create that its sandbox has moved.
    Reclaim(Claim),
    /// Passes a call on. The reply is a [`Relayed`].
    Relay { to: Recipient, key: String, call: String, body: serde_json::Value },
    /// The tags of the nodes that say they have this sandbox.
    Holders(String),
    /// Changes a key's files, if it is still at that version. The reply is the key, and null if it was not.
    Amend { key: String, version: u64, files: BTreeMap<String, Option<String>> },
    /// A key's running sandboxes on all nodes.
    Running(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recipient {
    Node(String),
    /// The one that changes the key's named templates.
    Home,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Relayed {
    Answered(u16, serde_json::Value),
    /// No pod is that node, and none will be.
    Gone,
}
