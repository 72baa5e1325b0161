//! The gateway through which a sandbox reaches the user's MCP servers, all at one address. Each server is started at its first
//! use, in a sandbox of its own, and serves only this sandbox. The engine does the starting, as a [`ServerStarter`].

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use gabion_audit::{Event, MAX_LOG_SIZE, Writer};
use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_mcp_protocol::excerpt::Excerpt;
use gabion_mcp_protocol::http::{self, Response};
use gabion_mcp_protocol::{Handler, MAX_MESSAGE_SIZE, Reply, ToolOutput, Toolbox, Upstream};
use gabion_policy::mcp::{Grant, SEPARATOR};
use gabion_sandbox::config::Parent;
use gabion_sandbox::link::Link;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Signal, pidfd_send_signal};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Semaphore};

const MAX_CONNECTIONS: usize = 64;
/// The time that a server gets to start. It is long because the server may have to install itself.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);
/// How much of a call's arguments goes into the audit log.
const MAX_RECORDED_LENGTH: usize = 256 * 1024;
/// How much of a server's or a tool's name goes into the audit log.
const MAX_RECORDED_NAME_LENGTH: usize = 200;
/// How much of a server's standard error is kept, to explain why it did not start.
const MAX_STDERR_SIZE: usize = 2000;

/// Starts the user's MCP servers, each in a sandbox of its own.
pub trait ServerStarter: Send + Sync {
    /// Begins to start the server that has this name in `config.toml`, and returns without waiting for its sandbox. If the start
    /// fails later, the process says why on its standard error, and exits.
    fn start(&self, name: &str) -> Result<ServerProcess>;
}

/// The process on the host that stands in for a server, and the pipes to its standard streams.
pub struct ServerProcess {
    pub handle: KillOnDrop,
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

/// A pidfd of a [`ServerProcess`]. Dropping it kills the process, which ends the server's sandbox.
pub struct KillOnDrop(pub OwnedFd);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

/// One of the user's MCP servers, of which this sandbox has been granted some tools.
struct Server {
    name: String,
    running: Mutex<Option<RunningServer>>,
}

struct RunningServer {
    _process: KillOnDrop,
    upstream: Arc<Upstream>,
}

struct Gateway {
    sandbox: String,
    starter: Box<dyn ServerStarter>,
    log: PathBuf,
    grants: Vec<Grant>,
    servers: Vec<Server>,
}

/// Serves the gateway on each connection that the sandbox's supervisor hands over. Returns when the supervisor has closed the
/// channel.
pub fn serve(parent: &Parent<'_>, supervisor: Channel, starter: Box<dyn ServerStarter>) {
    let settings = &parent.config.settings;
    let granted = settings
        .mcp_servers
        .iter()
        .filter(|server| settings.mcp.iter().any(|grant| grant.server == server.name));
    let handler = Handler::new(Gateway {
        sandbox: parent.name.to_owned(),
        starter,
        log: parent.store.log_path(parent.id, parent.name),
        grants: settings.mcp.clone(),
        servers: granted
            .map(|server| Server { name: server.name.clone(), running: Mutex::default() })
            .collect(),
    });
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else { return };
    runtime.block_on(accept_connections(supervisor, handler));
}

async fn accept_connections(supervisor: Channel, handler: Handler) {
    let Ok(mut supervisor) = Link::of(supervisor) else { return };
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(()) = supervisor.receive().await {
        let Ok(descriptor) = supervisor.descriptor() else { return };
        let socket = std::net::TcpStream::from(descriptor);
        if socket.set_nonblocking(true).is_err() {
            continue;
        }
        let Ok(socket) = tokio::net::TcpStream::from_std(socket) else { continue };
        let Ok(permit) = permits.clone().try_acquire_owned() else { continue };
        let handler = handler.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| answer(handler.clone(), request));
            let mut server = hyper::server::conn::http1::Builder::new();
            let _ = server.timer(TokioTimer::new()).serve_connection(TokioIo::new(socket), service).await;
            drop(permit);
        });
    }
}

async fn answer(handler: Handler, request: Request<Incoming>) -> std::result::Result<Response, Infallible> {
    let (head, body) = request.into_parts();
    if head.headers.contains_key("origin") {
        return Ok(http::refuse(
            StatusCode::FORBIDDEN,
            &json!({ "message": "a web page cannot call these tools" }),
        ));
    }
    if head.uri.path() != "/mcp" {
        return Ok(http::refuse(StatusCode::NOT_FOUND, &json!({ "message": "the tools are at /mcp" })));
    }
    match Limited::new(body, MAX_MESSAGE_SIZE).collect().await {
        Ok(body) => Ok(http::answer(handler, head, body.to_bytes().into()).await),
        Err(_) => Ok(http::too_large()),
    }
}

/// Reads a server's standard error until it closes, and returns its start and its end.
async fn read_stderr(mut stderr: pipe::Receiver) -> String {
    let mut excerpt = Excerpt::new(MAX_STDERR_SIZE);
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        excerpt.push(&buffer[..length]);
    }
    excerpt.into_text("its own log has the rest")
}

fn truncate(text: &str, max_length: usize) -> String {
    text[..text.floor_char_boundary(max_length)].to_owned()
}

impl Gateway {
    fn is_granted(&self, server: &str, tool: &str) -> bool {
        self.grants.iter().any(|grant| grant.covers(server, tool))
    }

    fn record(&self, event: Event) -> Result<()> {
        if self.log.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_SIZE) {
            return Err(Error::new("the audit log has passed 1 GiB"));
        }
        Writer::append_to(&self.log, event).cannot("write the audit log")
    }

    /// Starts a server and connects to it. If that fails, the error has what the server printed, if it printed anything.
    async fn start(&self, name: &str) -> Result<RunningServer> {
        let ServerProcess { handle, stdin, stdout, stderr } = self.starter.start(name)?;
        let input = pipe::Receiver::from_owned_fd(stdout).cannot("start it")?;
        let output = pipe::Sender::from_owned_fd(stdin).cannot("start it")?;
        let stderr = pipe::Receiver::from_owned_fd(stderr).cannot("start it")?;
        let stderr_reader = tokio::spawn(read_stderr(stderr));
        let reason = match tokio::time::timeout(START_TIMEOUT, Upstream::connect(input, output)).await {
            Ok(Ok(upstream)) => return Ok(RunningServer { _process: handle, upstream: Arc::new(upstream) }),
            Ok(Err(error)) => error.message,
            Err(_) => "it did not answer in 2 minutes".to_owned(),
        };
        match tokio::time::timeout(Duration::from_secs(1), stderr_reader).await {
            Ok(Ok(printed)) if !printed.is_empty() => Err(Error::new(printed)),
            _ => Err(Error::new(reason)),
        }
    }

    /// Returns the connection to the server, which is started unless it is running.
    async fn upstream(&self, server: &Server) -> Result<Arc<Upstream>> {
        let name = &server.name;
        let mut running = server.running.lock().await;
        if let Some(RunningServer { upstream, .. }) = &*running
            && !upstream.is_closed()
        {
            return Ok(upstream.clone());
        }
        *running = None;
        match self.start(name).await {
            Ok(started) => Ok(running.insert(started).upstream.clone()),
            Err(error) => {
                // The reason may reveal something of the host, so it goes to the user's log and not to the sandbox.
                let message = format!("{name}: {}", error.message.trim_end());
                let _ = self.record(Event::lifecycle("mcp-failed", &self.sandbox, Some(message)));
                Err(Error::new(format!("the MCP server {name} did not start"))
                    .fix(format!("the user can see why with: gabion mcp --server {name}")))
            }
        }
    }

    /// Lists the server's tools that this sandbox may call, each with the server's name before its own.
    async fn granted_tools(&self, server: &Server) -> Result<Vec<Value>> {
        let upstream = self.upstream(server).await?;
        let tools =
            tokio::time::timeout(START_TIMEOUT, upstream.tools()).await.cannot("list the tools")??;
        let mut granted = Vec::new();
        for mut tool in tools {
            if let Some(name) = tool["name"].as_str()
                && self.is_granted(&server.name, name)
            {
                tool["name"] = format!("{}{SEPARATOR}{name}", server.name).into();
                granted.push(tool);
            }
        }
        Ok(granted)
    }
}

impl Toolbox for Gateway {
    fn instructions(&self) -> String {
        format!("The tools that the user has granted this sandbox, each named SERVER{SEPARATOR}TOOL.")
    }

    /// Lists the tools of every server that answers. A server's failure is an error only if no tool is left to list.
    fn list(&self) -> Reply<'_, Value> {
        Box::pin(async {
            let mut tools = Vec::new();
            let mut failure = None;
            for listed in join_all(self.servers.iter().map(|server| self.granted_tools(server))).await {
                match listed {
                    Ok(listed) => tools.extend(listed),
                    Err(error) => failure = Some(error),
                }
            }
            match failure {
                Some(error) if tools.is_empty() => Err(error),
                _ => Ok(tools.into()),
            }
        })
    }

    fn call(&self, name: String, arguments: Value) -> Reply<'_, ToolOutput> {
        Box::pin(async move {
            let (server, tool) = name.split_once(SEPARATOR).unwrap_or(("", &name));
            let found =
                self.servers.iter().find(|known| known.name == server && self.is_granted(server, tool));
            let arguments_json = arguments.to_string();
            self.record(Event::Mcp {
                server: truncate(server, MAX_RECORDED_NAME_LENGTH),
                tool: truncate(tool, MAX_RECORDED_NAME_LENGTH),
                allowed: found.is_some(),
                arguments: truncate(&arguments_json, MAX_RECORDED_LENGTH),
                truncated: arguments_json.len() > MAX_RECORDED_LENGTH,
                reason: if found.is_some() { None } else { Some("it was not granted".to_owned()) },
            })?;
            let Some(found) = found else { return Ok(ToolOutput::UnknownTool) };
            let upstream = self.upstream(found).await?;
            match tokio::time::timeout(CALL_TIMEOUT, upstream.call(tool, arguments)).await {
                Ok(output) => output.map_err(|error| error.at(server)),
                Err(_) => Err(Error::new("it did not answer in an hour").at(server)),
            }
        })
    }
}
