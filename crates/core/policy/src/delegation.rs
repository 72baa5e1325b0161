//! Decides what a child sandbox may have of its parent's settings.
//!
//! Each connection of a child is also decided under every ancestor's policy. So the checks on network rules
//! here are not what confines it: they only refuse early, and by name, a rule that would never work.

use std::sync::Arc;

use gabion_base::{Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::binding::Binding;
use crate::network::{NetworkPolicy, Refusal};
use crate::network_rule::NetworkRule;
use crate::paths::Anchors;
use crate::request::RequestRule;
use crate::rule::Rule;
use crate::settings::{Key, Settings};
use crate::values::{Access, Mount, WorkspaceMode};

/// A policy and those of its ancestors, nearest first, in the form in which a supervisor sends them to a
/// child's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SerializedPolicy(Vec<PolicyLevel>);

/// One sandbox's policy, with its rules as text.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct PolicyLevel {
    allow: Vec<String>,
    deny: Vec<String>,
    host_ports: Vec<u16>,
    secrets: Vec<String>,
}

fn exceeds_parent(key: Key, value: impl ToString, reason: &str) -> Error {
    Error::new(format!(
        "--{} {} is more than the parent has: {reason}",
        key.name(),
        text::word(value.to_string())
    ))
    .fix("leave it out, or ask for less")
}

impl NetworkPolicy {
    /// Returns this policy and its ancestors' in a form that can be sent to another process.
    pub fn written(&self) -> SerializedPolicy {
        SerializedPolicy(self.chain().map(Self::to_level).collect())
    }

    fn to_level(&self) -> PolicyLevel {
        let hosts = self.allow.iter().map(ToString::to_string);
        let requests = self.allow_requests.iter().map(ToString::to_string);
        PolicyLevel {
            allow: hosts.chain(requests).collect(),
            deny: self.denials(),
            host_ports: self.host_ports.clone(),
            secrets: self.secrets.iter().map(ToString::to_string).collect(),
        }
    }

    /// Whether this policy allows every request, and not only some, to all the hosts and ports of `rule`.
    fn allows_all_of(&self, rule: &Rule) -> bool {
        // A secret allows its whole destination, unless a rule on requests restricts that.
        let is_unrestricted = |secret: &&Binding| {
            self.allow_requests.iter().all(|rule| !rule.destination.allows(&secret.host, secret.port))
        };
        rule.ports().into_iter().all(|port| {
            let on_this_port = Rule { port: Some(port), ..rule.clone() };
            let of_secrets = self.secrets.iter().filter(is_unrestricted).map(Binding::rule);
            self.allow.iter().chain(of_secrets).any(|allowed| allowed.contains(&on_this_port))
        })
    }

    /// Whether a host port or a rule on requests of this policy allows every request that `rule` does.
    fn allows_requests_of(&self, rule: &RequestRule) -> bool {
        let destination = rule.destination();
        let is_host_port = destination.host().is_some_and(|host| host.is_loopback())
            && self.host_ports.contains(&destination.ports()[0]);
        is_host_port || self.allow_requests.iter().any(|allowed| allowed.contains(rule))
    }

    /// Fails if a child of this sandbox asks for an allow rule that this policy or an ancestor's does not
    /// cover. A preset has to be expanded first.
    pub fn check_for_child(&self, requested: &NetworkRule) -> Result<()> {
        let (destination, request_rule) = match requested {
            NetworkRule::Rule(rule) => (rule, None),
            NetworkRule::Request(rule) => (rule.destination(), Some(rule)),
            NetworkRule::Preset(_) | NetworkRule::Agent(_) => return Ok(()),
        };
        for policy in self.chain() {
            let allows_requests = request_rule.is_some_and(|rule| policy.allows_requests_of(rule));
            if !allows_requests && !policy.allows_all_of(destination) {
                return Err(exceeds_parent(Key::Allow, requested, "none of its rules allows all of that"));
            }
            // A deny rule makes the rule useless only if none of its ports is left.
            if let Some(host) = destination.host()
                && let [Err(refusal @ Refusal::Denied(_)), Err(_)] =
                    destination.ports().map(|port| policy.decide(&host, port))
            {
                return Err(exceeds_parent(Key::Allow, requested, &refusal.to_string()));
            }
        }
        Ok(())
    }
}

impl SerializedPolicy {
    /// Rebuilds the policy, linked to those of its ancestors.
    pub fn parse(&self) -> Result<Option<Arc<NetworkPolicy>>> {
        let mut parent = None;
        for level in self.0.iter().rev() {
            let secrets =
                level.secrets.iter().map(|binding| Binding::parse_stored(binding)).collect::<Result<_>>()?;
            let mut policy =
                NetworkPolicy { parent, secrets, host_ports: level.host_ports.clone(), ..Default::default() };
            for rule in &level.allow {
                policy.add(NetworkRule::parse(rule)?, true);
            }
            for rule in &level.deny {
                policy.add(NetworkRule::parse(rule)?, false);
            }
            parent = Some(Arc::new(policy));
        }
        Ok(parent)
    }
}

impl Settings {
    /// Returns the settings of a child that has asked for `flags`. The child sees the files that its parent
    /// does, but writes nothing to the host. It has no network, secret, agent or tool that it has not asked
    /// for.
    pub fn for_child(&self, flags: &[(String, String)]) -> Result<Self> {
        let requested = parse_child_flags(flags)?;
        self.check_child(&requested)?;
        let without_host_writes = |mount: &Mount| match mount.access {
            Access::ReadWrite => Mount { access: Access::CopyOnWrite, ..mount.clone() },
            _ => mount.clone(),
        };
        let inherited = Self {
            mounts: self.mounts.iter().map(without_host_writes).collect(),
            hide: self.hide.clone(),
            show: self.show.clone(),
            show_patterns: self.show_patterns.clone(),
            secret_sources: self.secret_sources.clone(),
            mcp_servers: self.mcp_servers.clone(),
            env: self.env.clone(),
            image: self.image.clone(),
            user: self.user.clone(),
            isolation: self.isolation,
            vm_accel: self.vm_accel,
            workspace_mode: Some(self.mode_for_child()),
            ..Self::default()
        };
        Ok(inherited.overlaid_with(requested))
    }

    /// Returns the most access to the project that a child may have, which is never `live`.
    fn mode_for_child(&self) -> WorkspaceMode {
        self.workspace_mode.unwrap_or_default().min(WorkspaceMode::Review)
    }

    /// Fails if a child has asked for anything that these settings do not have.
    fn check_child(&self, requested: &Self) -> Result<()> {
        check_subset(Key::HostPort, &requested.host_ports, &self.host_ports)?;
        check_subset(Key::Secret, &requested.secrets, &self.secrets)?;
        let agents = [&self.agents[..], &[crate::agent::NONE.to_owned()]].concat();
        check_subset(Key::Agent, &requested.agents, &agents)?;
        if let Some(grant) =
            requested.mcp.iter().find(|grant| !self.mcp.iter().any(|granted| granted.contains(grant)))
        {
            return Err(exceeds_parent(Key::Mcp, grant, "it was not granted those tools"));
        }
        if let Some(variable) = requested.env.iter().find(|variable| variable.value.is_none()) {
            return Err(exceeds_parent(
                Key::Env,
                &variable.name,
                "the host's variables are not its to pass on",
            ));
        }
        if let Some(tier) = requested.isolation
            && tier != self.isolation.unwrap_or_default()
        {
            return Err(exceeds_parent(Key::Isolation, tier.name(), "a child is in its parent's tier"));
        }
        let max_mode = self.mode_for_child();
        if let Some(mode) = requested.workspace_mode
            && mode > max_mode
        {
            return Err(exceeds_parent(Key::WorkspaceMode, mode, &format!("a child has at most {max_mode}")));
        }
        Ok(())
    }
}

/// Parses a child's flags, and refuses those that no child may give.
fn parse_child_flags(flags: &[(String, String)]) -> Result<Settings> {
    // No flag that a child may give takes a path, so the anchors do not matter.
    let anchors = Anchors { base: "/".as_ref(), home: "/".as_ref() };
    let mut settings = Settings::default();
    for (name, value) in flags {
        let key = Key::named(name)?;
        match key {
            Key::Allow
            | Key::Deny
            | Key::HostPort
            | Key::Secret
            | Key::Agent
            | Key::Mcp
            | Key::Env
            | Key::Delegate
            | Key::Isolation
            | Key::WorkspaceMode
            | Key::Memory
            | Key::Cpus
            | Key::Pids
            | Key::Disk
            | Key::Timeout => {
                settings.set(key, value, anchors).map_err(|error| error.at(format!("--{name}")))?;
            }
            Key::Hide | Key::Ask | Key::NoFollow | Key::Clipboard | Key::Trace => {
                return Err(
                    Error::new(format!("a child cannot have --{name} of its own")).fix("leave it out")
                );
            }
            _ => {
                let reason = "a child has its parent's files, image and user, and no port of the host's";
                return Err(exceeds_parent(key, value, reason));
            }
        }
    }
    Ok(settings)
}

fn check_subset<T: PartialEq + ToString>(key: Key, of_child: &[T], of_parent: &[T]) -> Result<()> {
    match of_child.iter().find(|value| !of_parent.contains(value)) {
        Some(value) => Err(exceeds_parent(key, value.to_string(), "it was not given that")),
        None => Ok(()),
    }
}
