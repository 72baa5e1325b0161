//! Describes the records of an audit log in words.

use gabion_base::text::{self, escape};

use crate::{Event, Http};

/// Describes an event as escaped lines, for a person or a model to read.
pub fn describe(event: &Event) -> Vec<String> {
    let line = match event {
        Event::Output { pid, stream, text, truncated, .. } => {
            let mut lines: Vec<String> =
                text.lines().map(|line| format!("[{pid}] {stream}: {}", escape(line))).collect();
            if *truncated {
                lines.push("[truncated: the rest of the output was not kept]".to_owned());
            }
            return lines;
        }
        Event::Exec { pid, argv, cwd, truncated, .. } => {
            let ellipsis = if *truncated { " ..." } else { "" };
            let directory = if cwd.is_empty() { String::new() } else { format!("  (in {cwd})") };
            format!("[{pid}] {}{ellipsis}{directory}", text::command_line(argv))
        }
        Event::Exit { pid, code, signal: None } => format!("[{pid}] status {code}"),
        Event::Exit { pid, code, signal: Some(signal) } => format!("[{pid}] status {code}: signal {signal}"),
        Event::File { path, kind, held_back } => {
            format!("{kind} {path}{}", if *held_back { " (held back)" } else { "" })
        }
        Event::Dns { host, query, allowed } => format!("{host} {query} {}", verdict(*allowed)),
        Event::Connect { port, inbound: true, reason, .. } => {
            format!("from the host to port {port}{}", detail(reason))
        }
        Event::Connect { pid, host, port, allowed, reason, .. } => {
            format!("[{}] {host}:{port} {}{}", pid.unwrap_or(0), verdict(*allowed), detail(reason))
        }
        Event::Http(request) => describe_request(request),
        Event::Mcp { server, tool, allowed, arguments, reason, .. } => {
            format!("{server} {tool} {arguments} {}{}", verdict(*allowed), detail(reason))
        }
        Event::Child { name, .. } => format!("started {name}"),
        Event::Limit { message, .. } => message.clone(),
        Event::Policy { allow, deny, host_ports, publish, mounts, secrets, agents, mcp, message, .. } => {
            let host_ports: Vec<String> = host_ports.iter().map(ToString::to_string).collect();
            [
                setting("allow", allow),
                setting("deny", deny),
                setting("secret", secrets),
                setting("agent", agents),
                setting("mcp", mcp),
                setting("host-port", &host_ports),
                setting("publish", publish),
                setting("mount", mounts),
                message.clone(),
            ]
            .concat()
        }
        Event::Lifecycle { event, name, workspace, message } => {
            format!("{name} {event}{}{}", detail(workspace), detail(message))
        }
    };
    vec![escape(line)]
}

fn describe_request(request: &Http) -> String {
    let Http { pid, host, port, method, path, allowed, status, reason, secrets, dropped, refs, .. } = request;
    let mut line = format!("[{pid}] {method} {host}:{port}{path} {}", verdict(*allowed));
    if let Some(status) = status {
        line += &format!(" {status}");
    }
    for (label, values) in [("with", secrets), ("without its own", dropped), ("for", refs)] {
        if !values.is_empty() {
            line += &format!(", {label} {}", values.join(" "));
        }
    }
    line + &detail(reason)
}

fn verdict(allowed: bool) -> &'static str {
    if allowed { "allowed" } else { "blocked" }
}

/// Returns `: TEXT`, or nothing if there is no text.
fn detail(text: &Option<String>) -> String {
    text.as_ref().map(|text| format!(": {text}")).unwrap_or_default()
}

/// Returns `NAME VALUES; `, or nothing if there are no values.
fn setting(name: &str, values: &[String]) -> String {
    if values.is_empty() { String::new() } else { format!("{name} {}; ", values.join(" ")) }
}
