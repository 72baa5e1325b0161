//! The router's life: from the operator's flags, through waiting until it knows the cluster, to shutdown.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, Result, lock};
use gabion_http::allowance::Allowance;
use gabion_http::observe::{self, Gauges};
use gabion_http::{Failure, tls};
use gabion_protocol::route::domain_of;
use gabion_protocol::trust::{Role, Trust};
use gabion_protocol::wire;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Config;
use rustix::process::{Resource, Rlimit};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use crate::fleet::{Fleet, NodePod};
use crate::keys::{self, Keys};
use crate::kubernetes::{self, Cluster, Mirror, NODE_LABELS};
use crate::node_requests::NodeRequests;
use crate::router::Router;
use crate::{ledger, node_calls};

/// How long the router goes on after the signal to end, so that Services can stop sending it requests.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(5);
/// How long it then waits for the requests that are under way.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
const CERTIFICATE_RELOAD_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// Listen here for clients, for TLS and plain HTTP alike
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7420")]
    listen: SocketAddr,
    /// Listen here for nodes
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7421")]
    cluster_listen: SocketAddr,
    /// Where nodes listen, on their pods' addresses
    #[arg(long, value_name = "PORT", default_value_t = 7420)]
    node_port: u16,
    /// The same as the nodes' [default: gabion.localhost]
    #[arg(long, value_name = "NAME[:PORT]")]
    domain: Option<String>,
    /// Has ca.crt, tls.crt and tls.key, by which routers and nodes know each other
    #[arg(long, value_name = "DIR")]
    cluster_certs: PathBuf,
    /// Has tls.crt and tls.key for *.DOMAIN, and is read every minute. Without those there is only plain HTTP
    #[arg(long, value_name = "DIR")]
    tls_certs: Option<PathBuf>,
}

impl Router {
    fn new(cluster: Cluster, options: &Options, changed: watch::Sender<()>) -> Result<Self> {
        let ledger_by_name = Config::default().fields(&format!("metadata.name={}", ledger::NAME));
        Ok(Self {
            domain: domain_of(options.domain.as_deref(), options.listen.port())?,
            trust: Trust::load(&options.cluster_certs, Role::Router)?,
            tls: Mutex::default(),
            fleet: Fleet::default(),
            keys: Keys::default(),
            pods: Mirror::start(&cluster, Config::default().labels(NODE_LABELS), changed.clone()),
            sets: Mirror::start(&cluster, Config::default().labels(NODE_LABELS), changed.clone()),
            secrets: Mirror::start(&cluster, Config::default().labels(keys::LABEL), changed.clone()),
            ledger: Mirror::start(&cluster, ledger_by_name, changed),
            ledger_tags: Mutex::default(),
            cluster,
            gauges: Gauges::default(),
            bodies: Allowance::new(256 << 20, 8 << 20, || {
                Failure::too_many("the router holds 256 MiB of unfinished requests")
            }),
            lists: Allowance::new(64, 4, || Failure::unavailable("the router has 64 lists under way")),
            searches: Semaphore::new(8),
            active_requests: Arc::default(),
            is_stopping: false.into(),
        })
    }

    /// Brings the keys and the fleet into line with Kubernetes's objects, and starts heartbeats to each new node.
    fn reconcile(self: &Arc<Self>, node_port: u16) {
        self.keys.reconcile(&self.secrets.objects());
        *lock(&self.ledger_tags) =
            self.ledger_names().into_iter().map(|name| (wire::tag_of(&name), name)).collect();
        let pods = self.pods.objects();
        let sets = self.sets.objects();
        let node_pods =
            pods.iter().filter_map(|(name, pod)| describe_pod(name, pod, &sets, node_port)).collect();
        for node in self.fleet.reconcile(node_pods) {
            tokio::spawn(node_calls::send_heartbeats(self.clone(), node));
        }
    }

    /// Loads the certificate for clients, if the directory has one.
    fn read_certificate(&self, directory: &Path) -> Result<()> {
        let certificate = directory.join("tls.crt");
        if certificate.exists() {
            let files = (certificate, directory.join("tls.key"));
            let name = self.domain.split(':').next().unwrap_or_default();
            *lock(&self.tls) = Some(tls::acceptor_of(tls::read(&files)?, name)?);
        }
        Ok(())
    }

    async fn reload_certificate_periodically(&self, directory: Option<&Path>) {
        loop {
            sleep(CERTIFICATE_RELOAD_INTERVAL).await;
            if let Some(directory) = directory
                && let Err(error) = self.read_certificate(directory)
            {
                observe::warn("certificate", json!({ "message": error.message }));
            }
        }
    }

    /// Waits until Kubernetes's objects have been listed, and each node has been asked for its status. Before that, the router
    /// would take every token for a wrong one, and every sandbox for a lost one.
    async fn wait_until_ready(self: &Arc<Self>, changes: &mut watch::Receiver<()>, node_port: u16) {
        while !self.is_current() {
            let _ = changes.changed().await;
        }
        self.reconcile(node_port);
        while !self.fleet.has_asked_all() {
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn follow_changes(self: &Arc<Self>, changes: &mut watch::Receiver<()>, node_port: u16) {
        while changes.changed().await.is_ok() {
            self.reconcile(node_port);
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Starts to fail health checks, and waits for the requests that are under way.
    async fn shut_down(&self) {
        observe::info("stopping", json!({}));
        self.is_stopping.store(true, Ordering::Relaxed);
        sleep(SHUTDOWN_DELAY).await;
        let began = Instant::now();
        while Arc::strong_count(&self.active_requests) > 1 && began.elapsed() < SHUTDOWN_TIMEOUT {
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Returns `None` for a pod that has ended, or has no address yet.
fn describe_pod(
    name: &str,
    pod: &Pod,
    sets: &BTreeMap<String, StatefulSet>,
    node_port: u16,
) -> Option<NodePod> {
    let status = pod.status.as_ref()?;
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return None;
    }
    let set = kubernetes::parse_pod_name(name).and_then(|(set, _)| sets.get(set));
    Some(NodePod {
        name: name.to_owned(),
        address: SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, node_port),
        is_leaving: kubernetes::is_leaving(name, Some(pod), set),
        is_terminating: pod.metadata.deletion_timestamp.is_some(),
    })
}

/// The signals that end the router.
struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn wait(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).cannot(&format!("listen on {address}"))
}

/// Runs a router until a signal ends it.
pub async fn serve(cluster: Cluster, options: Options) -> Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (changed, mut changes) = watch::channel(());
    let router = Arc::new(Router::new(cluster, &options, changed)?);
    if let Some(directory) = &options.tls_certs {
        router.read_certificate(directory)?;
    }
    let mut stop_signals = StopSignals::new().cannot("watch for signals")?;
    tokio::select! {
        () = router.wait_until_ready(&mut changes, options.node_port) => {}
        () = stop_signals.wait() => return Ok(()),
    }

    let for_clients = bind(options.listen)?;
    let for_nodes = bind(options.cluster_listen)?;
    let fields =
        json!({ "address": options.listen, "domain": router.domain, "tls": lock(&router.tls).is_some() });
    observe::info("listening", fields);
    tokio::spawn(ledger::maintain(router.clone()));
    let node_requests = Arc::new(NodeRequests { router: router.clone(), gauges: Gauges::default() });
    let stay_current = async {
        tokio::join!(
            router.follow_changes(&mut changes, options.node_port),
            router.reload_certificate_periodically(options.tls_certs.as_deref()),
        );
    };
    let stop = async {
        stop_signals.wait().await;
        router.shut_down().await;
    };
    tokio::select! {
        failed = gabion_http::listen(router.clone(), for_clients) => failed,
        failed = gabion_http::listen(node_requests, for_nodes) => failed,
        () = stay_current => Ok(()),
        () = stop => Ok(()),
    }
}
