//! `allow`, `deny` and `ask`.

use std::collections::HashSet;
use std::time::Duration;

use gabion_base::{Error, Result};
use gabion_engine::sandboxes::{self, State, Stored};
use gabion_policy::{Host, NetworkRule, Rule};
use gabion_store::Store;
use serde::Serialize;

use crate::{arguments, ask, say};

const PAUSE: Duration = Duration::from_millis(100);

pub fn change(store: &Store, arguments: &arguments::Rules, allows: bool) -> Result<()> {
    let is_action = |word: &&String| {
        word.starts_with("git-") && !word.contains(['.', ' '])
            || word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b',')
    };
    // Read as two rules, these words would allow the whole host.
    if arguments.rules.iter().rev().skip(1).any(|word| is_action(&word)) {
        return Err(Error::new("a rule that has spaces must be one argument")
            .fix(format!("quote it: '{}'", arguments.rules.join(" "))));
    }
    let rules = arguments.rules.iter().map(|rule| NetworkRule::parse(rule)).collect::<Result<Vec<_>>>()?;
    apply(store, &arguments.name, &rules, allows)
}

fn apply(store: &Store, name: &str, rules: &[NetworkRule], allows: bool) -> Result<()> {
    let needless = Stored::open(store, name)?.change_rules(rules, allows)?;
    let rules: Vec<String> = rules.iter().map(ToString::to_string).collect();
    let done = format!("{name} now {} {}", if allows { "allows" } else { "denies" }, rules.join(", "));
    say::lines(std::iter::once(done).chain(needless.iter().map(super::summary::needless)));
    Ok(())
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Waiting {
    name: String,
    host: String,
    port: u16,
}

/// `None` if no sandbox that would ask is running.
fn waiting(store: &Store, name: Option<&str>) -> Option<Vec<Waiting>> {
    let all = sandboxes::all(store).0.into_iter();
    let chosen = all.filter(|stored| {
        name.is_none_or(|name| name == stored.sandbox.name) && stored.state() != State::Stopped
    });
    let of_each = chosen.filter_map(|stored| {
        let status = stored.status().ok()?.filter(|status| status.asks)?;
        Some(
            status
                .waiting
                .into_iter()
                .map(|(host, port)| Waiting { name: stored.sandbox.name.clone(), host, port })
                .collect::<Vec<_>>(),
        )
    });
    of_each.reduce(|all, more| [all, more].concat())
}

pub fn ask(store: &Store, arguments: &arguments::Ask) -> Result<()> {
    let name = arguments.name.as_deref();
    name.map(|name| Stored::open(store, name)).transpose()?;
    let first = waiting(store, name).ok_or_else(|| {
        let message = name.map_or("no sandbox is running with --ask".to_owned(), |name| {
            format!("{name} is not running with --ask")
        });
        Error::new(message).fix("start it with --ask, or change its rules with: gabion allow NAME RULE")
    })?;
    if arguments.format.json {
        return say::json(&first);
    }
    if !ask::is_possible() {
        let rows = first.into_iter().map(|Waiting { name, host, port }| [name, host, port.to_string()]);
        return say::table(
            &std::iter::once(["NAME", "HOST", "PORT"].map(str::to_owned)).chain(rows).collect::<Vec<_>>(),
        );
    }
    say::line("each connection that has no rule will be asked about here; Ctrl-C ends this");
    let mut skipped = HashSet::new();
    while let Some(waiting) = waiting(store, name) {
        skipped.retain(|known| waiting.contains(known));
        let Some(next) = waiting.into_iter().find(|next| !skipped.contains(next)) else {
            std::thread::sleep(PAUSE);
            continue;
        };
        let host = Host::parse(&next.host).map_err(Error::new)?;
        // An answer that was typed ahead was not meant for this host.
        ask::forget_typed();
        let question = format!("{} wants {}: [a]llow, [d]eny, [s]kip?", next.name, host.with_port(next.port));
        let Some(answer) = ask::choice(&question, &["allow", "deny", "skip"]) else { return Ok(()) };
        let rule = NetworkRule::Rule(Rule::exactly(host, Some(next.port)));
        if answer == 's' || apply(store, &next.name, &[rule], answer == 'a').inspect_err(say::error).is_err()
        {
            skipped.insert(next);
        }
        // The connection takes a moment to stop waiting.
        std::thread::sleep(PAUSE);
    }
    say::line("nothing that would ask is running any more");
    Ok(())
}
