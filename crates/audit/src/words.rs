//! A record in words.

use gabion_base::text::{self, escape};

use crate::{Event, Http};

/// As lines for a person or a model, escaped.
pub fn describe(event: &Event) -> Vec<String> {
    let note = |text: &Option<String>| text.as_ref().map(|text| format!(": {text}")).unwrap_or_default();
    let verdict = |allowed: &bool| if *allowed { "allowed" } else { "blocked" };
    let list = |name: &str, values: &[String]| {
        if values.is_empty() { String::new() } else { format!("{name} {}; ", values.join(" ")) }
    };
    let line = match event {
        Event::Output { pid, stream, text, truncated, .. } => {
            let cut = truncated.then(|| "[truncated: the rest of the output was not kept]".to_owned());
            return text
                .lines()
                .map(|line| format!("[{pid}] {stream}: {}", escape(line)))
                .chain(cut)
                .collect();
        }
        Event::Exec { pid, argv, cwd, truncated, .. } => format!(
            "[{pid}] {}{}{}",
            text::command_line(argv),
            if *truncated { " ..." } else { "" },
            if cwd.is_empty() { String::new() } else { format!("  (in {cwd})") }
        ),
        Event::Exit { pid, code, signal } => {
            format!("[{pid}] status {code}{}", note(&signal.map(|signal| format!("signal {signal}"))))
        }
        Event::File { path, kind, held_back } => {
            format!("{kind} {path}{}", if *held_back { " (held back)" } else { "" })
        }
        Event::Dns { host, query, allowed } => format!("{host} {query} {}", verdict(allowed)),
        Event::Connect { port, inbound: true, reason, .. } => {
            format!("from the host to port {port}{}", note(reason))
        }
        Event::Connect { pid, host, port, allowed, reason, .. } => {
            format!("[{}] {host}:{port} {}{}", pid.unwrap_or(0), verdict(allowed), note(reason))
        }
        Event::Http(Http {
            pid,
            host,
            port,
            method,
            path,
            allowed,
            status,
            reason,
            secrets,
            dropped,
            refs,
            ..
        }) => {
            let lists = [("with", secrets), ("without its own", dropped), ("for", refs)]
                .into_iter()
                .filter(|(_, values)| !values.is_empty());
            let lists: String =
                lists.map(|(word, values)| format!(", {word} {}", values.join(" "))).collect();
            let status = status.map(|status| format!(" {status}")).unwrap_or_default();
            format!(
                "[{pid}] {method} {host}:{port}{path} {}{status}{lists}{}",
                verdict(allowed),
                note(reason)
            )
        }
        Event::Mcp { server, tool, allowed, arguments, reason, .. } => {
            format!("{server} {tool} {arguments} {}{}", verdict(allowed), note(reason))
        }
        Event::Child { name, .. } => format!("started {name}"),
        Event::Limit { message, .. } => message.clone(),
        Event::Policy { allow, deny, host_ports, publish, mounts, secrets, agents, mcp, message, .. } => {
            let host_ports: Vec<String> = host_ports.iter().map(ToString::to_string).collect();
            [
                list("allow", allow),
                list("deny", deny),
                list("secret", secrets),
                list("agent", agents),
                list("mcp", mcp),
                list("host-port", &host_ports),
                list("publish", publish),
                list("mount", mounts),
                message.clone(),
            ]
            .concat()
        }
        Event::Lifecycle { event, name, workspace, message } => {
            format!("{name} {event}{}{}", note(workspace), note(message))
        }
    };
    vec![escape(line)]
}
