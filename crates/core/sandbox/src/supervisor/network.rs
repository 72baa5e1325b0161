//! The supervisor's side of the gateway: its policy, changes to that, and what the gateway reports.

use std::net::UdpSocket;

use gabion_audit::Event;
use gabion_base::Result;
use gabion_guest::protocol::{Inbound, ToGuest};
use gabion_net::{Gateway, Notice};
use gabion_policy::{NetworkPolicy, NetworkRule};

use super::state::Supervisor;
use crate::config::Config;
use crate::doors::Doors;
use crate::limits::Limit;
use crate::messages::{RuleChange, SupervisorReply};
use crate::presets::Expansions;

/// A flood of questions must not keep the event loop from its other work.
const MAX_DNS_QUESTIONS_PER_TURN: usize = 32;
const MAX_DNS_PACKET: usize = 1500;

pub(super) struct Network {
    pub gateway: Gateway,
    pub rules: WrittenRules,
    /// The socket that the sandbox sends its DNS questions to, once the guest has handed it over.
    pub resolver: Option<UdpSocket>,
    /// The processes that answer connections to `gabion.internal`.
    pub doors: Doors,
    /// How many sign-in pages have been accepted in this start of the sandbox.
    pub sign_ins: usize,
}

impl Network {
    pub fn new(gateway: Gateway, rules: WrittenRules, doors: Doors) -> Self {
        Self { gateway, rules, resolver: None, doors, sign_ins: 0 }
    }

    /// Answers the DNS questions that have arrived, without waiting for more.
    pub fn answer_dns(&self) {
        let Some(resolver) = &self.resolver else { return };
        let mut packet = [0; MAX_DNS_PACKET];
        for _ in 0..MAX_DNS_QUESTIONS_PER_TURN {
            let Ok((length, asker)) = resolver.recv_from(&mut packet) else { return };
            if let Some(reply) = self.gateway.answer_dns(&packet[..length]) {
                let _ = resolver.send_to(&reply, asker);
            }
        }
    }

    /// Returns false if `policy` needs a CA and the sandbox was started without one, which only a restart can mend.
    pub fn can_enforce(&self, policy: &NetworkPolicy) -> bool {
        !policy.needs_certificate_authority() || self.gateway.has_authority()
    }
}

/// The network rules as the user wrote them, for `inspect` and the log.
pub(super) struct WrittenRules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    /// The rules that each preset stands for.
    pub expansions: Expansions,
}

impl WrittenRules {
    fn apply(&mut self, change: &RuleChange) {
        for (written, expanded) in &change.rules {
            let keeps_denial = change.allows && !expanded.iter().all(|rule| lifts_denial(change, rule));
            if !keeps_denial {
                self.deny.retain(|known| known != written);
            }
            if change.only_lifted.contains(written) {
                continue;
            }
            if !change.allows {
                self.deny.push(written.clone());
                continue;
            }
            self.allow.retain(|known| known != written);
            self.allow.push(written.clone());
            if written.starts_with('@') {
                self.expansions.insert(written.clone(), expanded.clone());
            }
        }
    }
}

/// Whether `change` takes back a denial of `rule`.
fn lifts_denial(change: &RuleChange, rule: &String) -> bool {
    change.allows && !change.kept_denials.contains(rule)
}

/// Returns `policy` with `change` made. A child cannot allow what its parent does not.
fn changed_policy(policy: &NetworkPolicy, change: &RuleChange) -> Result<NetworkPolicy> {
    let mut policy = policy.clone();
    for text in change.rules.iter().flat_map(|(_, expanded)| expanded) {
        let rule = NetworkRule::parse(text)?;
        if change.allows
            && let Some(parents_policy) = &policy.parent
        {
            parents_policy.check_for_child(&rule)?;
        }
        if lifts_denial(change, text) {
            policy.lift_denial(&rule);
        }
        if !change.only_lifted.contains(text) {
            policy.add(rule, change.allows);
        }
    }
    Ok(policy)
}

impl Supervisor<'_> {
    pub fn handle_gateway_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Record(event) => self.log.record(event),
            Notice::Reached(host) => self.activity.note_reached(host),
            Notice::Blocked(blocked) => {
                for session in self.sessions.unconcluded_mut() {
                    session.refusals.note_blocked(&blocked);
                }
                self.activity.note_blocked(&blocked);
            }
            Notice::Trouble(trouble) => {
                for session in self.sessions.unconcluded_mut() {
                    session.refusals.note_trouble(&trouble);
                }
            }
            Notice::Door(port, socket) => self.network.doors.admit(port, socket),
            Notice::Verdict { id, refusal } => self.guest.send(&ToGuest::Verdict { id, refusal }),
            Notice::NeedSockets { id, port } => {
                self.guest.send(&ToGuest::OpenSockets { id, port: Inbound { port, on_loopback: true } });
            }
            Notice::Asked(host, port) => {
                let destination = host.with_port(port);
                self.log_lifecycle("asked", Some(destination.clone()));
                let name = self.storage.name();
                let note = format!("a connection to {destination} waits; to decide: gabion ask {name}");
                self.clients.send_to_attached(&SupervisorReply::Note(note));
            }
        }
    }

    /// Allows or denies destinations from now on, also for the children, and returns the answer for the client.
    pub fn change_rules(&mut self, change: RuleChange) -> Result<SupervisorReply> {
        let policy = changed_policy(&self.network.gateway.policy(), &change)?;
        if !self.network.can_enforce(&policy) {
            return Ok(SupervisorReply::NeedsAuthority);
        }
        self.guest.send(&ToGuest::HostPorts(policy.loopback_ports()));
        self.network.gateway.set_policy(policy);
        self.clients.send_policy_to_children(&self.network.gateway.policy());
        self.network.rules.apply(&change);

        let written: Vec<&str> = change.rules.iter().map(|(written, _)| written.as_str()).collect();
        self.log_lifecycle(if change.allows { "allowed" } else { "denied" }, Some(written.join(", ")));
        self.log.record(self.policy_event(&self.network.gateway.policy()));
        // The client must find in the log what the new policy has done to open and waiting connections.
        self.read_inbox();
        let _ = self.log.flush();

        self.storage.record.launch.flags = change.flags;
        let saved = self.storage.sandbox.save_durably(&self.storage.record);
        saved.map_err(|error| error.at("the rule holds now, but not after a restart"))?;
        Ok(SupervisorReply::Done)
    }

    /// Describes the running sandbox under `policy`, for the log.
    pub fn policy_event(&self, policy: &NetworkPolicy) -> Event {
        policy_event(&self.run.config, policy, &self.network.rules, &self.start_report.limits)
    }
}

/// Describes all that a sandbox is allowed, for the log.
pub(super) fn policy_event(
    config: &Config,
    policy: &NetworkPolicy,
    rules: &WrittenRules,
    limits: &[Limit],
) -> Event {
    let describe = |limit: &Limit| {
        format!("{} {} ({})", limit.resource.name(), limit.value, limit.enforcement.describe())
    };
    let [allow_out, deny_out] = policy.narrowing.written();
    Event::Policy {
        allow_out,
        deny_out,
        headers: policy.headers.iter().map(|rule| format!("{}@{}", rule.name, rule.destination)).collect(),
        allow: [to_strings(&policy.allow), to_strings(&policy.allow_requests)].concat(),
        deny: policy.denials(),
        host_ports: config.settings.host_ports.clone(),
        publish: to_strings(&config.settings.publish),
        mounts: to_strings(&config.settings.mounts),
        secrets: to_strings(&policy.secrets),
        agents: config.agents.iter().map(|agent| agent.profile().name.clone()).collect(),
        mcp: to_strings(&config.settings.mcp),
        delegate: config.delegates(),
        presets: rules.expansions.clone(),
        limits: limits.iter().map(Limit::field).collect(),
        message: limits.iter().map(describe).collect::<Vec<_>>().join(", "),
    }
}

pub(super) fn to_strings<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}
