//! Changes a sandbox's network rules, for `gabion allow` and `gabion deny`. The rules become flags of the sandbox, so
//! every later start and every fork has them too.

use std::time::Duration;

use gabion_base::{Error, ErrorKind, Result, text};
use gabion_policy::{Key, NetworkPolicy, NetworkRule, Refusal};

use crate::config::Extensions;
use crate::messages::{CarriedSecrets, RuleChange, Status, SupervisorReply, SupervisorRequest};
use crate::presets;
use crate::sandboxes::StoredSandbox;
use crate::supervisor::Restart;

impl StoredSandbox {
    /// Allows or denies `rules`. Allowing a rule takes back a denial of the same one, unless a settings file has that
    /// denial. Returns the rules on requests that now limit nothing.
    pub fn change_rules(
        &mut self,
        extensions: &'static dyn Extensions,
        rules: &[NetworkRule],
        allows: bool,
    ) -> Result<Vec<(String, String)>> {
        self.occupy()?;
        let status = self.status()?;
        let mut change = change_flags(&self.record.launch.flags, status.as_ref(), rules, allows);
        self.record.launch.flags.clone_from(&change.flags);

        // A settings file that has gone bad must not stand in the way of a denial.
        let mut config = None;
        if allows || rules.iter().any(|rule| matches!(rule, NetworkRule::Preset(_))) {
            let carried = status.as_ref().map(|status| CarriedSecrets::from_names(&status.secret_names));
            config = Some(self.config(extensions, carried.as_ref())?);
        }
        for rule in rules {
            let expanded = presets::expand(&self.store, extensions, config.as_ref(), rule)?;
            change.rules.push((rule.to_string(), expanded.iter().map(ToString::to_string).collect()));
        }
        let mut needless_rules = Vec::new();
        if allows && let Some(config) = config {
            let (policy, _) = presets::network_policy(&self.store, &config)?;
            for rule in rules {
                check_not_denied(&self.sandbox.name, &policy, rule)?;
            }
            change.kept_denials = policy.denials();
            needless_rules = policy.needless_request_rules();
        }
        self.apply_rule_change(extensions, &change, status.is_some())?;
        Ok(needless_rules)
    }

    /// Has the supervisor make the change, or else writes it to the record. An idle sandbox that needs a CA for the
    /// change is restarted.
    fn apply_rule_change(
        &mut self,
        extensions: &'static dyn Extensions,
        change: &RuleChange,
        is_running: bool,
    ) -> Result<()> {
        let mut needs_restart = false;
        if is_running {
            match self.ask(&SupervisorRequest::ChangeRules(change.clone()))? {
                Some((_, SupervisorReply::NeedsAuthority)) => needs_restart = true,
                Some(_) => return Ok(()),
                None => {}
            }
        }
        let mut carried = None;
        if needs_restart {
            carried = self.carried_secrets()?;
            let has_stopped = self.record.lasting && self.stop_if_idle(extensions)?.is_some();
            if !has_stopped {
                return Err(self.lacks_authority());
            }
        }
        self.stop(Duration::ZERO)?;
        self.record.launch.flags.clone_from(&change.flags);
        self.sandbox.save_durably(&self.record)?;
        let written: Vec<&str> = change.rules.iter().map(|(rule, _)| rule.as_str()).collect();
        self.log(if change.allows { "allowed" } else { "denied" }, Some(written.join(", ")));
        if let Some(carried) = carried {
            self.restart(self.config_with_secrets(extensions, Some(&carried))?, Restart::Unnoticed)?;
        }
        Ok(())
    }

    /// Returns the error for a rule that needs a CA, in a sandbox that has none and cannot be restarted now.
    fn lacks_authority(&self) -> Error {
        let name = &self.sandbox.name;
        let fix = if self.record.lasting {
            format!("gabion stop {name}, give the rule again, and then: gabion start {name}")
        } else {
            "give the rule to `gabion run`, or use one for the whole host".to_owned()
        };
        let message = format!(
            "{name} was started with no secret and no rule on requests, so its programs trust no CA of Gabion's"
        );
        Error::new(message).with_kind(ErrorKind::NeedsRestart).fix(fix)
    }
}

/// Works out the sandbox's new flags. The caller fills in the change's `rules` and `kept_denials`.
fn change_flags(
    old_flags: &[(String, String)],
    status: Option<&Status>,
    rules: &[NetworkRule],
    allows: bool,
) -> RuleChange {
    // Taking back a denial must not also void the rules on requests that held before it.
    let mut only_lifted = Vec::new();
    if allows {
        let request_rules = allowed_request_rules(old_flags, status);
        for denial in rules_in_flags(old_flags, Key::Deny) {
            if rules.contains(&denial) && would_void(&denial, &request_rules) {
                only_lifted.push(denial.to_string());
            }
        }
    }
    let key = if allows { Key::Allow } else { Key::Deny };
    let mut flags = old_flags.to_vec();
    flags.retain(|(name, value)| {
        let is_replaceable = name == Key::Deny.name() || name == key.name();
        !(is_replaceable && NetworkRule::parse(value).is_ok_and(|rule| rules.contains(&rule)))
    });
    for rule in rules.iter().map(ToString::to_string) {
        if !only_lifted.contains(&rule) {
            flags.push((key.name().to_owned(), rule));
        }
    }
    RuleChange { allows, flags, only_lifted, rules: Vec::new(), kept_denials: Vec::new() }
}

fn rules_in_flags(flags: &[(String, String)], key: Key) -> impl Iterator<Item = NetworkRule> {
    flags
        .iter()
        .filter(move |(name, _)| name == key.name())
        .filter_map(|(_, rule)| NetworkRule::parse(rule).ok())
}

/// Returns the rules on requests that the running sandbox has, and those of its flags.
fn allowed_request_rules(flags: &[(String, String)], status: Option<&Status>) -> Vec<NetworkRule> {
    let in_force =
        status.iter().flat_map(|status| &status.allow).filter_map(|rule| NetworkRule::parse(rule).ok());
    in_force
        .chain(rules_in_flags(flags, Key::Allow))
        .filter(|rule| matches!(rule, NetworkRule::Request(_)))
        .collect()
}

/// Returns whether allowing `rule` would leave one of `request_rules` with nothing to limit.
fn would_void(rule: &NetworkRule, request_rules: &[NetworkRule]) -> bool {
    let mut policy = NetworkPolicy::default();
    for request_rule in request_rules {
        policy.add(request_rule.clone(), true);
    }
    policy.add(rule.clone(), true);
    !policy.needless_request_rules().is_empty()
}

/// Refuses an allow rule that would have no effect, because a denial covers it.
fn check_not_denied(sandbox: &str, policy: &NetworkPolicy, rule: &NetworkRule) -> Result<()> {
    let same_denial = policy.denials().into_iter().find(|denial| *denial == rule.to_string());
    let Some(denial) = same_denial.or_else(|| covering_denial(policy, rule)) else { return Ok(()) };
    Err(Error::new(format!("the deny rule {denial} covers {rule}, and deny beats allow")).fix(format!(
        "take it out of the settings file that has it, or if none does: gabion allow {sandbox} {}",
        text::word(&denial)
    )))
}

fn covering_denial(policy: &NetworkPolicy, rule: &NetworkRule) -> Option<String> {
    let destination = match rule {
        NetworkRule::Rule(rule) => rule,
        NetworkRule::Request(rule) => rule.destination(),
        _ => return None,
    };
    let host = destination.host()?;
    match destination.ports().map(|port| policy.decide(&host, port)) {
        [Err(Refusal::Denied(denial)), Err(_)] => Some(denial.to_string()),
        _ => None,
    }
}
