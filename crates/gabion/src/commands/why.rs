use std::io::Write;
use std::path::Path;

use gabion_base::{Error, Result, text};
use gabion_engine::{Config, why};
use gabion_policy::{Host, split_port};

use super::summary;
use crate::{arguments, say};

pub fn why(arguments: arguments::Why) -> Result<()> {
    let store = super::store()?;
    let config = Config::load(&store, &arguments.policy.into())?;
    summary::warn_untrusted(&config);
    let (subject, json) = (Path::new(&arguments.subject), arguments.format.json);
    let written = subject.to_string_lossy();
    let is_path = !written.contains("://")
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
    let (host, port) = destination(&written).map_err(|reason| {
        Error::new(format!("`{}` is not a host: {reason}", text::escape(written.as_bytes())))
            .fix("write HOST[:PORT], a URL, or ./NAME for a file")
    })?;
    let verdict = why::host(&store, &config, &host, port)?;
    let word = if verdict.allowed { "allowed" } else { "blocked" };
    if json {
        say::json(&verdict)
    } else {
        print(&host.with_port(port), word, &verdict.reason, verdict.fix.as_deref())
    }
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
