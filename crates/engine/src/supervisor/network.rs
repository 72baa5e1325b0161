//! The supervisor's side of the gateway: its policy, changes to that, and what it reports.

use gabion_audit::Event;
use gabion_base::{Error, Result};
use gabion_guest::protocol::{Inbound, ToGuest};
use gabion_net::Notice;
use gabion_policy::NetworkRule;

use super::clients::Role;
use super::serve::Running;
use crate::news::{News, RuleChange};
use crate::presets::Expansions;

const DNS_QUESTIONS_PER_TURN: usize = 32;

/// As the user wrote them.
pub(super) struct Rules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub expansions: Expansions,
}

pub(super) fn texts<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

impl Running<'_> {
    pub fn answer_dns(&self) {
        let Some(resolver) = &self.resolver else { return };
        let mut packet = [0; 1500];
        for _ in 0..DNS_QUESTIONS_PER_TURN {
            let Ok((length, asker)) = resolver.recv_from(&mut packet) else { return };
            self.gateway.answer_dns(&packet[..length]).map(|reply| resolver.send_to(&reply, asker));
        }
    }

    pub fn hear_gateway(&mut self, notice: Notice) {
        let concerned = self.sessions.values_mut().filter(|session| session.is_concerned());
        match notice {
            Notice::Record(event) => self.log.record(event),
            Notice::Reached(host) => self.observed.note_reached(host),
            Notice::Blocked(blocked) => {
                concerned.for_each(|session| session.refusals.note(&blocked));
                if blocked.remedy.is_some() && self.observed.first_blocked.blocked.is_empty() {
                    self.observed.first_blocked.note(&blocked);
                }
            }
            Notice::Trouble(trouble) => concerned.for_each(|session| session.refusals.note_trouble(&trouble)),
            Notice::Door(port, socket) => self.doors.admit(port, socket),
            Notice::Verdict { id, refusal } => self.tell_guest(&ToGuest::Verdict { id, refusal }),
            Notice::NeedSockets { id, port } => {
                self.tell_guest(&ToGuest::OpenSockets { id, port: Inbound { port, on_loopback: true } })
            }
            Notice::Asked(host, port) => {
                let (name, destination) = (&self.sandbox.name, host.with_port(port));
                self.log.record(Event::lifecycle("asked", name, Some(destination.clone())));
                let note =
                    News::Note(format!("a connection to {destination} waits; to decide: gabion ask {name}"));
                self.clients_in(|role| matches!(role, Role::Attached(_)))
                    .into_iter()
                    .for_each(|id| self.tell(id, &note));
            }
        }
    }

    /// Returns the news for the client.
    pub fn change_rules(&mut self, change: RuleChange) -> Result<News> {
        let mut policy = (*self.gateway.policy()).clone();
        let is_lifted = |rule: &String| change.allows && !change.kept_denials.contains(rule);
        for written in change.rules.iter().flat_map(|(_, expanded)| expanded) {
            let rule = NetworkRule::parse(written)?;
            if let Some(above) = policy.above.as_ref().filter(|_| change.allows) {
                above.check_for_child(&rule)?;
            }
            if is_lifted(written) {
                policy.lift_denial(&rule);
            }
            if !change.only_lifted.contains(written) {
                policy.add(rule, change.allows);
            }
        }
        if policy.needs_authority() && !self.gateway.has_authority() {
            return Ok(News::Stale);
        }
        self.tell_guest(&ToGuest::HostPorts(policy.loopback_ports()));
        self.gateway.set_policy(policy);
        self.pass_policy_down();
        for (written, expanded) in &change.rules {
            self.rules
                .deny
                .retain(|known| known != written || (change.allows && !expanded.iter().all(is_lifted)));
            if change.only_lifted.contains(written) {
                continue;
            }
            self.rules.allow.retain(|known| known != written || !change.allows);
            if change.allows { &mut self.rules.allow } else { &mut self.rules.deny }.push(written.clone());
            self.rules.expansions.extend(
                (change.allows && written.starts_with('@')).then(|| (written.clone(), expanded.clone())),
            );
        }
        let written = change.rules.iter().map(|(written, _)| written.as_str()).collect::<Vec<_>>().join(", ");
        self.log.record(Event::lifecycle(
            if change.allows { "allowed" } else { "denied" },
            &self.sandbox.name,
            Some(written),
        ));
        self.log.record(policy_event(
            &self.run.config,
            &self.gateway.policy(),
            &self.rules,
            &self.started.limits,
        ));
        self.read_inbox();
        let _ = self.log.flush();
        self.record.launch.iter_mut().for_each(|launch| launch.flags = change.flags.clone());
        let unsaved = |error: Error| error.at("the rule holds now, but not after a restart");
        self.sandbox.save_durably(&self.record).map(|()| News::Done).map_err(unsaved)
    }
}

pub(super) fn policy_event(
    config: &crate::Config,
    policy: &gabion_policy::NetworkPolicy,
    rules: &Rules,
    limits: &[crate::Limit],
) -> Event {
    let describe = |limit: &crate::Limit| {
        format!("{} {} ({})", limit.resource.name(), limit.value, limit.enforcement.describe())
    };
    let [allow_out, deny_out] = policy.narrowing.written();
    Event::Policy {
        allow_out,
        deny_out,
        headers: policy.headers.iter().map(|rule| format!("{}@{}", rule.name, rule.destination)).collect(),
        allow: [texts(&policy.allow), texts(&policy.allow_requests)].concat(),
        deny: policy.denials(),
        host_ports: config.settings.host_ports.clone(),
        publish: texts(&config.settings.publish),
        mounts: texts(&config.settings.mounts),
        secrets: texts(&policy.secrets),
        agents: config.agents.iter().map(|agent| agent.profile.name.clone()).collect(),
        mcp: texts(&config.settings.mcp),
        delegate: config.delegates(),
        presets: rules.expansions.clone(),
        limits: limits.iter().map(crate::Limit::field).collect(),
        message: limits.iter().map(describe).collect::<Vec<_>>().join(", "),
    }
}
