//! Finds out which sandbox and port a request is for, checks its head, and logs it.

use std::time::Instant;

use gabion_base::{Error, Result, text};
use gabion_http::observe::{self, Gauges};
use gabion_http::{Failure, MAX_HEAD_SIZE, Outcome, Reply, Request, Response};
use gabion_policy::{HostName, split_port};
use hyper::StatusCode;
use serde_json::json;

/// The port of `envd`, by which the SDKs run commands and reach files.
pub const ENVD_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;
const DEFAULT_DOMAIN: &str = "gabion.localhost";

/// The id of the sandbox and the port that a request is for, or `None` if it names no sandbox.
pub type Target = Option<(String, u16)>;

/// Checks the value of `--domain`, and returns the domain with its port. That is `port` unless the value has its
/// own, and 443 is left out.
pub fn domain_of(asked: Option<&str>, port: u16) -> Result<String> {
    let asked = asked.unwrap_or(DEFAULT_DOMAIN);
    let (name, given) = split_port(asked);
    let invalid = |reason: &str| {
        Error::new(format!("--domain: `{}` is no domain: {reason}", text::escape(asked)))
            .fix("write NAME[:PORT], such as sandboxes.example.com")
    };
    if asked.contains('/') || name.parse::<std::net::IpAddr>().is_ok() {
        return Err(invalid("it is a URL or an address"));
    }
    let name = HostName::parse(name).map_err(invalid)?;
    let port = given.map_or(Ok(port), str::parse).map_err(|_| invalid("its port is not a number"))?;
    Ok(if port == 443 { name.to_string() } else { format!("{name}:{port}") })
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
        None => ENVD_PORT,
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
    if head_size > MAX_HEAD_SIZE {
        return Err(Failure::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the headers are over 64 KiB"));
    }
    let target = target?;
    let is_for_browsers =
        target.as_ref().is_some_and(|(_, port)| ![ENVD_PORT, INTERPRETER_PORT].contains(port));
    if request.head.headers.contains_key("origin") && !is_for_browsers {
        return Err(Failure::forbidden("a web page cannot call this API"));
    }
    Ok(target)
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
            (Ok(Some((_, ENVD_PORT))), path) | (Ok(None), path @ "/files") => ("envd", Some(path)),
            (Ok(Some((_, INTERPRETER_PORT))), path) => ("interpreter", Some(path)),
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
