//! Simulates any number of nodes for `tests/cluster/bench.py`, on one port of every address. They only count their sandboxes.
//!
//!     simulated_nodes CERTIFICATES PORT

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gabion_base::{Context, Error, Result, Time, lock};
use gabion_http::observe::Gauges;
use gabion_http::{Front, Outcome, Reply, Request, Response, parse_json};
use gabion_protocol::ids;
use gabion_protocol::trust::{Role, Trust};
use gabion_protocol::wire::{self, Count, Offer, Status};
use serde_json::json;
use tokio_rustls::TlsAcceptor;

const CAPACITY: usize = 100_000;

#[derive(Default)]
struct Node {
    /// The digest of the keys that it was last offered.
    keys: String,
    /// The key that made its latest sandbox, and to which all of them are counted.
    owner: String,
    sandboxes: usize,
}

struct Nodes {
    trust: Trust,
    gauges: Gauges,
    /// By tag.
    all: Mutex<HashMap<String, Node>>,
}

impl Nodes {
    async fn reply(&self, request: &mut Request) -> Outcome<Response> {
        let body = request.read_body(1 << 20).await?;
        let tag = request.header(wire::NODE).unwrap_or_default();
        let mut all = lock(&self.all);
        let node = all.entry(tag.to_owned()).or_default();
        let reply = match (request.header(wire::CALL), request.head.method.as_str(), request.head.uri.path())
        {
            (Some("status"), ..) => json!(Status {
                as_of: Time::now(),
                is_open: true,
                capacity: CAPACITY,
                sandboxes: [(node.owner.clone(), node.sandboxes)].into(),
                keys: node.keys.clone(),
                ..Status::default()
            }),
            (Some("offer"), ..) => {
                let Offer { versions, .. } = parse_json(&body)?;
                node.keys = wire::digest_of_keys(versions.iter().map(|(name, version)| (name, *version)));
                json!([])
            }
            (None, "POST", "/v2/sandboxes") => {
                node.owner = request.header(wire::KEY).unwrap_or_default().to_owned();
                node.sandboxes += 1;
                let id = format!("s{tag}{}", ids::random(12)?);
                let mut response = Response::from(Reply::created(json!({ "sandboxID": id })));
                let count = json!(Count(Time::now(), node.sandboxes)).to_string();
                response.headers_mut().insert(wire::COUNT, count.parse().cannot("count")?);
                return Ok(response);
            }
            (None, "GET", "/v2/sandboxes") => {
                let row = |number| json!({ "sandboxID": format!("s{tag}{number:024}"), "startedAt": Time::now(), "rest": "x".repeat(350) });
                (0..node.sandboxes.min(100)).map(row).collect()
            }
            _ => json!(null),
        };
        Ok(Reply::ok(reply).into())
    }
}

impl Front for Nodes {
    const MAX_CONNECTIONS: u64 = 16_384;
    const PEER: &'static str = Role::Router.name();

    fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    fn tls(&self) -> Option<TlsAcceptor> {
        Some(self.trust.acceptor.clone())
    }

    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        self.reply(&mut request).await.unwrap_or_else(|failure| Reply::from(failure).into())
    }
}

fn main() -> Result<()> {
    let [_, certificates, port] = &Vec::from_iter(std::env::args())[..] else {
        return Err(Error::new("give CERTIFICATES PORT"));
    };
    let nodes = Nodes {
        trust: Trust::load(certificates.as_ref(), Role::Node)?,
        gauges: Gauges::default(),
        all: Mutex::default(),
    };
    let listener = std::net::TcpListener::bind(format!("0.0.0.0:{port}")).cannot("listen")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().cannot("start")?;
    runtime.block_on(gabion_http::listen(Arc::new(nodes), listener))
}
