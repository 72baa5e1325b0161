//! The server's life: from the operator's flags to listening, and on to its shutdown.

use std::fs::File;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result};
use gabion_engine::images::Library;
use gabion_engine::images::NoProgress;
use gabion_engine::link::watch_descriptor;
use gabion_engine::worker::{Role, Workers};
use gabion_http::Failure;
use gabion_http::allowance::Allowance;
use gabion_http::observe::{self, Gauges};
use gabion_image::Progress;
use gabion_policy::image::Reference;
use gabion_policy::split_port;
use gabion_protocol::route::domain_of;
use gabion_protocol::wire;
use gabion_store::Store;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Resource, Rlimit};
use serde_json::json;

use crate::address::{self, Address};
use crate::ceiling::Ceiling;
use crate::node::Node;
use crate::records::json_table;
use crate::records::template::BASE_IMAGE;
use crate::served::launch;
use crate::server::builds::Builds;
use crate::server::index::Index;
use crate::server::meter::Meters;
use crate::server::replies::Replies;
use crate::server::{Options, Server};
use crate::{certificate, cluster, sandboxes, templates};

/// How long the calls that are under way get to finish at a shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

/// Makes the image of the template `base`, and warns of what sandboxes will lack.
fn prepare_base(store: &Store, ceiling: &Ceiling, progress: &dyn Progress) -> Result<()> {
    let image = match &ceiling.settings.image {
        Some(name) => Some(Library::open(store, &ceiling.settings, progress)?.find_or_pull(name)?),
        None => None,
    };
    let library = Library::open(store, &ceiling.settings, &NoProgress)?;
    let exists = |path: &String| match &image {
        Some(image) => library.has(image, path) == Ok(true),
        None => std::path::Path::new(path).exists(),
    };
    for tool in ["bash", "python3", "git"] {
        let paths = ["/usr/bin", "/bin", "/usr/local/bin"].map(|directory| format!("{directory}/{tool}"));
        if !paths.iter().any(exists) {
            let message =
                format!("the template `base` has no {tool}; install it, or name an --image that has it");
            observe::warn("missing-tool", json!({ "message": message }));
        }
    }
    if library.map == gabion_base::ids::IdMap::Single {
        let message =
            "you have no subordinate ids, so sudo and user=\"root\" keep the one id; see `gabion doctor`";
        observe::warn("single-id", json!({ "message": message }));
    }
    library.furnish(image, &Reference::parse(BASE_IMAGE)?).map(drop)
}

/// Runs the server until a signal ends it. Sandboxes go on running afterwards, except on a node.
pub fn serve(store: Store, options: Options, progress: &dyn Progress) -> Result<()> {
    json_table::make_directory(&store.serve_path())?;
    let address_file = address::lock_file(&store)?;
    let listener = TcpListener::bind(options.listen).cannot(&format!("listen on {}", options.listen));
    let listener = listener.map_err(|error| error.fix("choose another address: --listen 127.0.0.1:PORT"))?;
    let listen = listener.local_addr().cannot("listen")?;
    let domain = domain_of(options.domain.as_deref(), listen.port())?;
    // The server enters one user namespace for all sandboxes, so that no start has to run the helpers that map an
    // ordinary user's ids.
    store.make_image_directories()?;
    let entered_namespace = gabion_engine::enter_user_namespace(true);
    let workers = Arc::new(Workers::start(&store, Role::Server)?);

    let max_files = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: max_files, maximum: max_files });
    let ceiling = Ceiling::new(&store, &options.flags, &options.pulls_from)?;
    ceiling.check_apart_from(listen)?;
    let node = match &options.membership {
        Some(membership) => Some(Node::new(&store, membership, &ceiling, workers.clone())?),
        None => None,
    };
    let (tls, authority) = match &node {
        Some(node) => (node.trust.acceptor.clone(), None),
        None => certificate::acceptor(&store, split_port(&domain).0, options.tls.as_ref())?,
    };
    if ceiling.runs_linux_programs() {
        entered_namespace?;
        prepare_base(&store, &ceiling, progress)?;
    }
    templates::fail_interrupted_builds(&store);

    let signals = watch_ending_signals()?;
    let address = Address { listen, domain: domain.clone(), authority };
    let server = Arc::new(Server {
        index: Index::load(&store, options.max_sandboxes, node.clone()),
        store,
        options,
        ceiling,
        domain,
        tls,
        node,
        workers,
        builds: Builds::default(),
        replies: Replies::default(),
        gauges: Gauges::default(),
        streams: Allowance::new(2048, 64, || Failure::too_many("the server has 2048 streams open")),
        calls: Allowance::new(1024, 32, || Failure::unavailable("the server has 1024 calls under way")),
        bodies: Allowance::new(256 << 20, 8 << 20, || {
            Failure::too_many("the server holds 256 MiB of unfinished requests")
        }),
        meters: Meters::default(),
        records: Mutex::default(),
    });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().enable_all().build().cannot("start the server")?;
    let ended = runtime.block_on(run(&server, listener, signals, &address, &address_file));
    runtime.shutdown_background();
    ended
}

/// Blocks the signals that end the server, and returns a descriptor that reports them. An ignored SIGHUP stays ignored.
fn watch_ending_signals() -> Result<SignalFd> {
    let mut signals = SigSet::from(Signal::SIGTERM) | Signal::SIGINT;
    if !gabion_engine::signal_is_ignored(Signal::SIGHUP as i32) {
        signals.add(Signal::SIGHUP);
    }
    signals.thread_block().cannot("watch for signals")?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC).cannot("watch for signals")
}

/// Checks that a sandbox can start, publishes the address, and answers requests until the server has to stop.
async fn run(
    server: &Arc<Server>,
    listener: TcpListener,
    signals: SignalFd,
    address: &Address,
    address_file: &File,
) -> Result<()> {
    check_can_start(server).await?;
    let signals = watch_descriptor(signals)?;
    let lifeline = watch_descriptor(server.workers.lifeline()?)?;
    address.publish(address_file)?;
    announce(server, address);
    tokio::spawn(sandboxes::maintain(server.clone()));
    if let Some(node) = &server.node {
        cluster::revive(server, node).await;
        tokio::spawn(cluster::maintain(server.clone(), node.clone()));
    }
    let shutdown = async {
        let _ = signals.readable().await;
        if let Some(node) = &server.node {
            cluster::shut_down(server, node).await;
        }
    };
    let mut listening = tokio::spawn(gabion_http::listen(server.clone(), listener));
    let ended = tokio::select! {
        failed = &mut listening => failed.cannot("listen").flatten(),
        () = shutdown => Ok(()),
        _ = lifeline.readable() => Err(Error::new("the server's fork server was killed").fix("start the server again")),
    };
    listening.abort();
    observe::info("stopping", json!({ "sandboxes": server.index.len() }));
    wait_for_calls(server).await;
    ended
}

async fn wait_for_calls(server: &Server) {
    let started = Instant::now();
    while !server.calls.is_unused() && started.elapsed() < SHUTDOWN_GRACE {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // This gives the last replies time to be written.
    tokio::time::sleep(Duration::from_millis(50)).await;
}

fn announce(server: &Server, address: &Address) {
    if let Some(membership) = &server.options.membership {
        let fields = json!({ "node": membership.name, "tag": wire::tag_of(&membership.name), "sandboxes": server.index.len() });
        return observe::info("listening", fields);
    }
    let message = "to point E2B's SDKs here: eval \"$(gabion env)\"";
    let fields = json!({ "url": address.url(), "domain": server.domain, "sandboxes": server.index.len(), "message": message });
    observe::info("listening", fields);
    if !address.listen.ip().is_loopback() {
        let message = "other machines can connect, and plain HTTP shows their keys to the network; give them domain mode";
        observe::warn("exposed", json!({ "message": message }));
    }
}

/// Tries the template `base` out, because a server that can start no sandbox, or cannot enforce its ceiling, should
/// say so before it listens.
async fn check_can_start(server: &Server) -> Result<()> {
    let tried = launch::try_build(server, &templates::base_build(server), false).await;
    tried.map_err(|failure| Error::new(failure.message).at("no sandbox can be started"))
}
