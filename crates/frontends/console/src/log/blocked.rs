//! Collects from a log the connections and requests that a sandbox was refused, and whether a rule has allowed each since.

use std::borrow::Cow;
use std::collections::HashMap;

use gabion_policy::{Host, NetworkRule};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_LISTED: usize = 500;
const MAX_TEXT_LENGTH: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum BlockedState {
    Blocked,
    /// The connection is waiting for the user's answer to `--ask`.
    Waiting,
    Allowed,
}

/// An entry in the page's list of blocked hosts.
#[derive(Serialize)]
pub struct BlockedEntry {
    /// What was refused: `host:port`, or a request's method, host and path.
    subject: String,
    /// The rule that would allow it. A sandbox cannot get a wildcard into this rule.
    pub rule: Option<String>,
    /// The host is an address and not a name, so it may be this machine or its network.
    is_address: bool,
    state: BlockedState,
    reason: String,
    attempts: u64,
    /// The time of the latest attempt.
    latest: String,
    #[serde(skip)]
    destination: Option<(Host, u16)>,
}

/// The fields of a `connect` or an `http` record.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Attempt<'a> {
    #[serde(borrow)]
    time: Cow<'a, str>,
    #[serde(borrow)]
    host: Cow<'a, str>,
    port: u16,
    inbound: bool,
    reason: String,
    method: Option<String>,
    path: String,
    rule: Option<String>,
}

#[derive(Default)]
pub struct BlockedHosts {
    /// Entries are only ever appended, so that a sandbox cannot move another host under the user's pointer.
    pub list: Vec<BlockedEntry>,
    /// The number of attempts for which the list had no room.
    pub unlisted: u64,
    /// For each subject, its positions in `list`. There can be several, since pushes to one repository may each need a rule of
    /// their own.
    positions: HashMap<String, Vec<usize>>,
}

impl BlockedHosts {
    /// Takes in a `connect` or an `http` record.
    pub fn record_attempt(&mut self, line: &[u8], is_allowed: bool) {
        if is_allowed && self.list.is_empty() {
            return;
        }
        let Ok(attempt) = serde_json::from_slice::<Attempt>(line) else { return };
        if attempt.inbound {
            return;
        }
        if !is_allowed {
            if let Some(entry) = self.update_entry(&attempt, BlockedState::Blocked) {
                entry.attempts += 1;
            }
        } else if let Some([position]) = self.positions.get(&attempt.subject()).map(Vec::as_slice) {
            self.list[*position].state = BlockedState::Allowed;
        }
    }

    /// Takes in a `lifecycle` record, which may tell of a new rule, of a question to the user, or of the sandbox's end.
    pub fn record_lifecycle(&mut self, record: &Value) {
        let message = record["message"].as_str().unwrap_or_default();
        match record["event"].as_str() {
            Some("allowed") => self.change_rules(message, BlockedState::Allowed),
            Some("denied") => self.change_rules(message, BlockedState::Blocked),
            Some("asked") => {
                let Some((host, port)) = message.rsplit_once(':') else { return };
                let Ok(port) = port.parse() else { return };
                let attempt = Attempt {
                    time: record["time"].as_str().unwrap_or_default().into(),
                    host: host.into(),
                    port,
                    reason: "no rule allows it".into(),
                    ..Attempt::default()
                };
                self.update_entry(&attempt, BlockedState::Waiting);
            }
            Some("stopped") => {
                for entry in &mut self.list {
                    if entry.state == BlockedState::Waiting {
                        entry.state = BlockedState::Blocked;
                    }
                }
            }
            _ => {}
        }
    }

    /// Sets the state of each entry that one of these rules covers.
    fn change_rules(&mut self, rules: &str, state: BlockedState) {
        for written in rules.split(", ") {
            let rule = NetworkRule::parse(written);
            let covers = |(host, port): &(Host, u16)| match &rule {
                Ok(NetworkRule::Rule(rule)) => rule.allows(host, *port),
                _ => false,
            };
            for blocked in &mut self.list {
                if blocked.rule.as_deref() == Some(written)
                    || blocked.destination.as_ref().is_some_and(covers)
                {
                    blocked.state = state;
                }
            }
        }
    }

    /// Updates the attempt's entry, which is added if need be. Returns `None` if the list has no room for it.
    fn update_entry(&mut self, attempt: &Attempt<'_>, state: BlockedState) -> Option<&mut BlockedEntry> {
        let subject = attempt.subject();
        let host = Host::parse(&attempt.host).ok();
        let rule = match attempt.method {
            Some(_) => attempt.rule.clone().filter(|rule| rule.len() <= MAX_TEXT_LENGTH),
            None => host.as_ref().map(|host| host.with_port(attempt.port)),
        };
        let mut same_subject = self.positions.get(&subject).into_iter().flatten().copied();
        let position =
            same_subject.find(|position| self.list[*position].rule == rule).unwrap_or(self.list.len());
        if position == MAX_LISTED {
            self.unlisted += 1;
            return None;
        }
        if position == self.list.len() {
            self.positions.entry(subject.clone()).or_default().push(position);
            self.list.push(BlockedEntry {
                subject,
                rule,
                is_address: matches!(
                    host.as_ref().map(Host::with_canonical_loopback),
                    Some(Host::Address(_))
                ),
                state,
                reason: String::new(),
                attempts: 0,
                latest: String::new(),
                destination: host.map(|host| (host, attempt.port)),
            });
        }
        let entry = &mut self.list[position];
        entry.state = state;
        entry.reason = truncate(&attempt.reason);
        entry.latest = truncate(&attempt.time);
        Some(entry)
    }
}

impl Attempt<'_> {
    fn subject(&self) -> String {
        let Self { host, port, path, .. } = self;
        let destination = match Host::parse(host) {
            Ok(host) => host.with_port(*port),
            Err(_) => format!("{host}:{port}"),
        };
        match &self.method {
            Some(method) => truncate(&format!("{method} {destination}{path}")),
            None => truncate(&destination),
        }
    }
}

fn truncate(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_LENGTH)].to_owned()
}
