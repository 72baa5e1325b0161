//! `why`: explains what a run would do with a host, a request or a path.

use std::io::Write;
use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::{Config, why};
use gabion_policy::{Host, Request, RequestPath, split_port};
use gabion_store::Store;

use crate::{arguments, say};

pub fn why(arguments: arguments::Why) -> Result<()> {
    let store = super::store()?;
    let config = Config::load(&store, EXTENSIONS, &arguments.policy.into())?;
    say::warn_about_settings(&config);
    let subject = Path::new(&arguments.subject);
    let is_json = arguments.format.json;
    let typed = subject.to_string_lossy();
    if let Some((method, url)) = typed.split_once(' ')
        && method.bytes().all(|byte| byte.is_ascii_uppercase())
        && !subject.exists()
    {
        return explain_host(&store, &config, Some(method), url.trim_start(), is_json);
    }
    let is_path = !typed.contains("://")
        && (typed.contains('/') || typed.starts_with(['.', '~']) || subject.symlink_metadata().is_ok());
    if is_path {
        explain_path(&store, &config, subject, is_json)
    } else {
        explain_host(&store, &config, None, &typed, is_json)
    }
}

fn explain_path(store: &Store, config: &Config, path: &Path, is_json: bool) -> Result<()> {
    let verdict = why::path(store, config, path)?;
    if is_json {
        return say::json(&verdict);
    }
    let word = if verdict.visible { "visible" } else { "hidden" };
    print_verdict(&verdict.path, word, &verdict.reason, verdict.fix.as_deref())
}

/// `url` may also be a host alone, with or without a port.
fn explain_host(
    store: &Store,
    config: &Config,
    method: Option<&str>,
    url: &str,
    is_json: bool,
) -> Result<()> {
    let (host, port) = parse_destination(url).map_err(|reason| {
        Error::new(format!("`{}` is not a host: {reason}", text::escape(url.as_bytes())))
            .fix("write HOST[:PORT], a URL, or ./NAME for a file")
    })?;
    let request = parse_request(method, url)?;
    let verdict = why::host(store, config, &host, port, request.as_ref())?;
    if is_json {
        return say::json(&verdict);
    }
    let word = if verdict.allowed { "allowed" } else { "blocked" };
    print_verdict(&host.with_port(port), word, &verdict.reason, verdict.fix.as_deref())
}

/// Returns the HTTP request that the user asks about, or `None` if they ask about a host alone.
fn parse_request(method: Option<&str>, url: &str) -> Result<Option<Request>> {
    let without_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let without_fragment = without_scheme.split('#').next().unwrap_or_default();
    let target = match without_fragment.find('/') {
        Some(start) => &without_fragment[start..],
        None if method.is_some() => "/",
        None => return Ok(None),
    };
    let (path, query) = match target.split_once('?') {
        Some((path, query)) => (path, Some(query.to_owned())),
        None => (target, None),
    };
    let path = match RequestPath::parse(path) {
        Ok(path) => path,
        // Without a method, the user may be asking only about the host.
        Err(_) if method.is_none() => return Ok(None),
        Err(reason) => return Err(Error::new(format!("that request is ambiguous: {reason}"))),
    };
    Ok(Some(Request { method: method.unwrap_or("GET").to_owned(), path, query, updates: Vec::new() }))
}

/// Returns the host and the port of a URL, or the reason why it has none.
fn parse_destination(url: &str) -> std::result::Result<(Host, u16), &'static str> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    let host_and_port = match authority.rsplit_once('@') {
        Some((user, host_and_port)) if !user.is_empty() => host_and_port,
        _ => authority,
    };
    let (host, port) = split_port(host_and_port);
    let host = Host::parse(host)?;
    let port = match port {
        Some(port) => port.parse().map_err(|_| "its port is not a number up to 65535")?,
        None => default_port(scheme),
    };
    Ok((host, port))
}

fn default_port(scheme: &str) -> u16 {
    match scheme {
        "http" | "ws" => 80,
        "ssh" => 22,
        _ => 443,
    }
}

fn print_verdict(subject: &str, verdict: &str, reason: &str, fix: Option<&str>) -> Result<()> {
    say::report(|out| {
        writeln!(out, "{}", text::escape(format!("{subject} is {verdict}: {reason}")))?;
        if let Some(fix) = fix {
            writeln!(out, "to change that, add: {fix}")?;
        }
        Ok(())
    })
}
