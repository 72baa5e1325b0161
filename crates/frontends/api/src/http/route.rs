//! Decides which part of the API a request is for, and logs it.

use std::sync::Arc;
use std::time::Instant;

use gabion_policy::split_port;
use hyper::{Method, StatusCode};
use serde_json::json;
use tokio_rustls::TlsAcceptor;

use super::{Failure, Front, Health, Outcome, Reply, Request, Response};
use crate::cluster::trust::Role;
use crate::cluster::{self, Admitted, wire};
use crate::observe::{self, Gauges};
use crate::server::Server;
use crate::{control, envd, interpreter, ports, templates, volumes};

/// The id of the sandbox and the port that a request is for, or `None` if it names no sandbox.
type Target = Option<(String, u16)>;

impl Front for Server {
    const MAX_CONNECTIONS: u64 = 4096;
    const PEER: Role = Role::Router;

    fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    fn tls(&self) -> Option<TlsAcceptor> {
        Some(self.tls.clone())
    }

    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        let target = target(&self.domain, &request);
        let entry = Entry::of(&request, &target);
        // Each router makes a call every second, so a node logs such calls, and probes, only if they fail.
        let is_routine =
            self.node.is_some() && (!request.is_from_peer || request.header(wire::CALL).is_some());
        match dispatch(&self, &mut request, target).await {
            Ok(response) if is_routine => response,
            outcome => entry.close(&self.gauges, &mut request, outcome).await,
        }
    }
}

/// A request's line in the log, which is written once the request has been answered.
pub struct Entry {
    started: Instant,
    /// The part of the API that the request is for.
    part: &'static str,
    path: Option<String>,
    sandbox: Option<String>,
}

impl Entry {
    pub fn of(request: &Request, target: &Outcome<Target>) -> Self {
        // The query is not logged, since it may hold a signature. Nor are the paths of a sandbox's own server, which
        // may hold anything.
        let (part, path) = match (target, request.head.uri.path()) {
            (Ok(Some((_, envd::PORT))), path) | (Ok(None), path @ "/files") => ("envd", Some(path)),
            (Ok(Some((_, interpreter::PORT))), path) => ("interpreter", Some(path)),
            (Ok(Some(_)), _) => ("port", None),
            (_, path) => ("control", Some(path)),
        };
        let path = path.map(|path| path[..path.floor_char_boundary(200)].to_owned());
        Self { started: Instant::now(), part, path, sandbox: target.clone().ok().flatten().map(|(id, _)| id) }
    }

    /// Turns the outcome into a response, and counts and logs the request.
    pub async fn close(self, gauges: &Gauges, request: &mut Request, outcome: Outcome<Response>) -> Response {
        let (response, error) = match outcome {
            Ok(response) => (response, None),
            Err(failure) => {
                request.drain().await;
                (Reply::from(failure.clone()).into(), Some(failure))
            }
        };
        let status = response.status();
        let took = self.started.elapsed();
        gauges.count(self.part, status.as_u16(), took);
        let is_internal_error =
            error.as_ref().is_some_and(|failure| failure.status == StatusCode::INTERNAL_SERVER_ERROR);
        let fields = json!({
            "part": self.part,
            "method": request.head.method.as_str(),
            "path": self.path,
            "status": status.as_u16(),
            "ms": took.as_micros() as f64 / 1000.0,
            "key": request.key,
            "sandbox": self.sandbox,
            "message": error.map(|failure| failure.message),
        });
        if is_internal_error {
            observe::warn("request", fields)
        } else {
            observe::info("request", fields)
        }
        response
    }
}

/// Returns the sandbox and the port that the host's name (`PORT-ID.DOMAIN`), or else the headers, name.
pub fn target(own_domain: &str, request: &Request) -> Outcome<Target> {
    let host = split_port(request.host()).0.trim_end_matches('.').to_ascii_lowercase();
    let in_host_name = match host.split_once('.') {
        Some((label, domain)) if domain == split_port(own_domain).0 => label.split_once('-'),
        _ => None,
    };
    let (id, port) = match (in_host_name, request.header("e2b-sandbox-id")) {
        (Some((port, id)), _) => (id, Some(port)),
        (None, Some(id)) => (id, request.header("e2b-sandbox-port")),
        (None, None) => return Ok(None),
    };
    let port = match port.map(str::parse::<u16>) {
        None => envd::PORT,
        Some(Ok(port)) if port > 0 => port,
        Some(_) => return Err(Failure::invalid("the sandbox's port is not a number from 1 to 65535")),
    };
    Ok(Some((id[..id.floor_char_boundary(64)].to_owned(), port)))
}

/// Refuses a request whose headers are too large, or that a web page has sent to anything but a sandbox's own port.
pub fn check_head(request: &Request, target: Outcome<Target>) -> Outcome<Target> {
    let head_size: usize =
        request.head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    // The parser's own limit is a rough one.
    if head_size > super::listen::MAX_HEAD_SIZE {
        return Err(Failure::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the headers are over 64 KiB"));
    }
    let target = target?;
    let is_for_browsers =
        target.as_ref().is_some_and(|(_, port)| ![envd::PORT, interpreter::PORT].contains(port));
    if request.head.headers.contains_key("origin") && !is_for_browsers {
        return Err(Failure::forbidden("a web page cannot call this API"));
    }
    Ok(target)
}

async fn dispatch(server: &Arc<Server>, request: &mut Request, target: Outcome<Target>) -> Outcome<Response> {
    let target = check_head(request, target)?;
    let _pass = match &server.node {
        Some(node) => match cluster::admit(server, node, request).await? {
            Admitted::Answered(response) => return Ok(response),
            Admitted::Passed(pass) => pass,
        },
        None => None,
    };
    let segments = request.segments();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    match (target, &request.head.method, &segments[..]) {
        (Some((id, envd::PORT)), ..) => envd::answer(server, Some(&id), request).await,
        (Some((id, interpreter::PORT)), ..) => interpreter::answer(server, &id, request).await,
        (Some((id, port)), ..) => ports::answer(server, &id, port, request).await,
        (None, _, ["files"]) => envd::answer(server, None, request).await,
        (None, &Method::GET, ["health"]) => Ok(Reply::ok(Health::OK).into()),
        (None, _, ["volumecontent", id, what]) => {
            let subject = request.header(wire::SUBJECT).map(str::to_owned);
            let evicted = async {
                let node = server.node.as_ref()?;
                Some(node.eviction(subject.as_ref()?).await)
            };
            tokio::select! {
                answer = volumes::content::answer(server, id, what, request) => answer,
                Some(failure) = evicted => Err(failure),
            }
        }
        (None, &Method::PUT, ["gabion", "v1", "uploads", key, hash]) => {
            templates::uploads::receive(server, key, hash, request).await
        }
        _ => control::answer(server, request).await,
    }
}
