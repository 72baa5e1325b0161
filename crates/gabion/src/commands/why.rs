use std::io::Write;
use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_engine::{Config, why};
use gabion_policy::{Host, Request, RequestPath, split_port};

use super::summary;
use crate::{arguments, say};

pub fn why(arguments: arguments::Why) -> Result<()> {
    let store = super::store()?;
    let config = Config::load(&store, &arguments.policy.into())?;
    summary::warn(&config);
    let (subject, json) = (Path::new(&arguments.subject), arguments.format.json);
    let written = subject.to_string_lossy();
    let is_method = |word: &str| word.bytes().all(|byte| byte.is_ascii_uppercase());
    let (method, written) =
        match written.split_once(' ').filter(|(method, _)| is_method(method) && !subject.exists()) {
            Some((method, url)) => (Some(method), url.trim_start()),
            None => (None, &*written),
        };
    let is_path = method.is_none()
        && !written.contains("://")
        && (written.contains('/') || written.starts_with(['.', '~']) || subject.symlink_metadata().is_ok());
    if is_path {
        let verdict = why::path(&store, &config, subject)?;
        let word = if verdict.visible { "visible" } else { "hidden" };
        return if json {
            say::json(&verdict)
        } else {
            print(&verdict.path, word, &verdict.reason, verdict.fix.as_deref())
        };
    }
    let (host, port) = destination(written).map_err(|reason| {
        Error::new(format!("`{}` is not a host: {reason}", text::escape(written.as_bytes())))
            .fix("write HOST[:PORT], a URL, or ./NAME for a file")
    })?;
    let verdict = why::host(&store, &config, &host, port, request(method, written)?.as_ref())?;
    let word = if verdict.allowed { "allowed" } else { "blocked" };
    if json {
        say::json(&verdict)
    } else {
        print(&host.with_port(port), word, &verdict.reason, verdict.fix.as_deref())
    }
}

/// `None` for a host alone.
fn request(method: Option<&str>, url: &str) -> Result<Option<Request>> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest).split('#').next().unwrap_or_default();
    let Some(target) = rest.find('/').map(|start| &rest[start..]).or(method.map(|_| "/")) else {
        return Ok(None);
    };
    let (path, query) =
        target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query.to_owned())));
    let path =
        RequestPath::parse(path).map_err(|reason| Error::new(format!("that request is ambiguous: {reason}")));
    // Without a method it may be only the host that is asked about.
    let path = if method.is_some() { Some(path?) } else { path.ok() };
    Ok(path.map(|path| Request {
        method: method.unwrap_or("GET").to_owned(),
        path,
        query,
        updates: Vec::new(),
    }))
}

fn destination(written: &str) -> std::result::Result<(Host, u16), &'static str> {
    let (scheme, rest) = written.split_once("://").unwrap_or(("https", written));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    let (host, port) = split_port(
        authority.rsplit_once('@').filter(|(user, _)| !user.is_empty()).map_or(authority, |(_, host)| host),
    );
    let usual = match scheme {
        "http" | "ws" => 80,
        "ssh" => 22,
        _ => 443,
    };
    Ok((
        Host::parse(host)?,
        port.map_or(Ok(usual), str::parse).map_err(|_| "its port is not a number up to 65535")?,
    ))
}

fn print(subject: &str, verdict: &str, reason: &str, fix: Option<&str>) -> Result<()> {
    say::report(|out| {
        writeln!(out, "{}", text::escape(format!("{subject} is {verdict}: {reason}")))?;
        fix.map_or(Ok(()), |fix| writeln!(out, "to change that, add: {fix}"))
    })
}
