//! The state that all requests share. Each of its larger parts has a file here.

pub mod builds;
pub mod feeds;
pub mod index;
pub mod meter;
pub mod replies;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use gabion_engine::worker::Workers;
use gabion_http::allowance::Allowance;
use gabion_http::observe::Gauges;
use gabion_http::{Failure, Outcome};
use gabion_policy::Key;
use gabion_store::Store;
use tokio_rustls::TlsAcceptor;

use crate::ceiling::Ceiling;
use crate::node::{Membership, Node};
use builds::Builds;
use index::Index;
use meter::Meters;
use replies::Replies;

/// The operator's flags for `gabion serve`.
pub struct Options {
    pub listen: SocketAddr,
    pub domain: Option<String>,
    /// The files of the operator's certificate and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The flags that set the ceiling, and the image of the template `base`.
    pub flags: Vec<(Key, String)>,
    /// The registries from which builds may pull images.
    pub pulls_from: Vec<String>,
    pub max_sandboxes: usize,
    /// Whether every sandbox's ports need its token.
    pub has_private_ports: bool,
    pub has_soft_limits: bool,
    /// This is set if the server is a node of a cluster.
    pub membership: Option<Membership>,
}

/// The state that all requests share.
pub struct Server {
    pub store: Store,
    pub options: Options,
    pub ceiling: Ceiling,
    /// The server's domain, with its port.
    pub domain: String,
    pub tls: TlsAcceptor,
    pub node: Option<Arc<Node>>,
    /// The workers that carry out the engine's operations, since the server itself must not fork.
    pub workers: Arc<Workers>,
    pub index: Index,
    pub builds: Builds,
    pub replies: Replies,
    pub gauges: Gauges,
    /// Limits connections to sandboxes' ports, audit streams, and transfers of volumes and builds.
    pub streams: Arc<Allowance>,
    /// Limits the calls to the control plane that are under way.
    pub calls: Arc<Allowance>,
    /// Limits the bytes of requests' bodies that are buffered.
    pub bodies: Arc<Allowance>,
    pub meters: Meters,
    /// This lock is held while a record of a template, volume or secret is changed.
    pub records: Mutex<()>,
}

impl Server {
    /// Fails if another node has the key's volumes. In a cluster one node has them all, so that a sandbox can mount any
    /// of them.
    pub fn check_volumes_here(&self, key: &str) -> Outcome<()> {
        if let Some(node) = &self.node
            && let Some(tag) = node.volumes_elsewhere(key)
        {
            return Err(Failure::elsewhere(&tag));
        }
        Ok(())
    }
}
