//! `allow`, `deny` and `ask`: change a sandbox's network rules, and decide on the connections that wait for one.

use std::collections::HashSet;
use std::time::Duration;

use gabion_base::{Error, Result};
use gabion_engine::operation::{Operation, check_rules_are_whole};
use gabion_engine::sandboxes::{self, State, StoredSandbox};
use gabion_policy::{Host, Rule};
use gabion_store::Store;
use serde::Serialize;

use crate::frontend::perform;
use crate::{arguments, ask, say};

/// How often `ask` looks for connections that wait.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum RuleKind {
    Allow,
    Deny,
}

/// Adds the rules of `allow` or `deny` to a sandbox.
pub fn change(store: &Store, arguments: &arguments::Rules, kind: RuleKind) -> Result<()> {
    check_rules_are_whole(&arguments.rules)?;
    add_rules(store, arguments.name.clone(), arguments.rules.clone(), kind)
}

fn add_rules(store: &Store, name: String, rules: Vec<String>, kind: RuleKind) -> Result<()> {
    let operation = match kind {
        RuleKind::Allow => Operation::Allow { name, rules },
        RuleKind::Deny => Operation::Deny { name, rules },
    };
    perform(store, operation)
}

/// A connection that `--ask` holds until there is a rule for it.
#[derive(PartialEq, Eq, Hash, Serialize)]
struct WaitingConnection {
    /// The name of the sandbox.
    name: String,
    host: String,
    port: u16,
}

/// Lists the waiting connections of one sandbox or of all. Returns `None` if none of them is running with `--ask`.
fn waiting_connections(store: &Store, name: Option<&str>) -> Option<Vec<WaitingConnection>> {
    let (all, _damaged) = sandboxes::all(store);
    let mut any_asks = false;
    let mut connections = Vec::new();
    for stored in all {
        if name.is_some_and(|name| name != stored.sandbox.name) || stored.state() == State::Stopped {
            continue;
        }
        let Ok(Some(status)) = stored.status() else { continue };
        if !status.asks {
            continue;
        }
        any_asks = true;
        for (host, port) in status.waiting {
            connections.push(WaitingConnection { name: stored.sandbox.name.clone(), host, port });
        }
    }
    if any_asks { Some(connections) } else { None }
}

pub fn ask(store: &Store, arguments: &arguments::Ask) -> Result<()> {
    let name = arguments.name.as_deref();
    // A name that no sandbox has gets an error of its own.
    if let Some(name) = name {
        StoredSandbox::open(store, name)?;
    }
    let Some(connections) = waiting_connections(store, name) else {
        let message = match name {
            Some(name) => format!("{name} is not running with --ask"),
            None => "no sandbox is running with --ask".to_owned(),
        };
        return Err(
            Error::new(message).fix("start it with --ask, or change its rules with: gabion allow NAME RULE")
        );
    };
    if arguments.format.json {
        return say::json(&connections);
    }
    if ask::is_possible() {
        return ask_about_each_connection(store, name);
    }
    let mut rows = vec![["NAME", "HOST", "PORT"].map(str::to_owned)];
    for WaitingConnection { name, host, port } in connections {
        rows.push([name, host, port.to_string()]);
    }
    say::table(&rows)
}

/// Asks about connections as they come, until the input ends or no sandbox with `--ask` is left.
fn ask_about_each_connection(store: &Store, name: Option<&str>) -> Result<()> {
    say::line("each connection that has no rule will be asked about here; Ctrl-C ends this");
    let mut skipped = HashSet::new();
    while let Some(waiting) = waiting_connections(store, name) {
        skipped.retain(|connection| waiting.contains(connection));
        let Some(next) = waiting.into_iter().find(|next| !skipped.contains(next)) else {
            std::thread::sleep(POLL_INTERVAL);
            continue;
        };
        let host = Host::parse(&next.host).map_err(Error::new)?;
        // An answer that was typed ahead was not meant for this host.
        ask::discard_typed_input();
        let question = format!("{} wants {}: [a]llow, [d]eny, [s]kip?", next.name, host.with_port(next.port));
        let Some(answer) = ask::choice(&question, &["allow", "deny", "skip"]) else { return Ok(()) };
        let rule = Rule::exactly(host, Some(next.port)).to_string();
        if answer == 's' {
            skipped.insert(next);
        } else {
            let kind = if answer == 'a' { RuleKind::Allow } else { RuleKind::Deny };
            if let Err(error) = add_rules(store, next.name.clone(), vec![rule], kind) {
                say::error(&error);
                skipped.insert(next);
            }
        }
        // The connection takes a moment to stop waiting.
        std::thread::sleep(POLL_INTERVAL);
    }
    say::line("nothing that would ask is running any more");
    Ok(())
}
