//! The settings from one source, which is the flags, the project's file or the user's, and how sources are
//! merged. Flags and the files' keys share one parser.

use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Error, Result};

use crate::agent::NONE;
use crate::binding::{Binding, SecretSource};
use crate::hide::{HidePattern, PatternArgument};
use crate::image::{Mirror, Reference, Registry};
use crate::lists::{push_unique, union};
use crate::mcp;
use crate::network_rule::NetworkRule;
use crate::paths::Anchors;
use crate::units::{self, MIB};
use crate::values::{Isolation, Mount, Publish, Variable, VmAccel, WorkspaceMode, one_of, parse_port};

/// How many bytes one layer of an image may expand to, unless `--layer-limit` says otherwise.
pub const DEFAULT_LAYER_LIMIT: u64 = 32 << 30;

/// A setting, which has the same name as a flag and as a key in a file. The lists come first, up to `Env`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Allow,
    Deny,
    Publish,
    HostPort,
    Mount,
    Hide,
    Show,
    Secret,
    SecretFrom,
    Agent,
    Mcp,
    RegistryMirror,
    InsecureRegistry,
    Env,
    Ask,
    Delegate,
    Image,
    User,
    LayerLimit,
    Isolation,
    VmAccel,
    WorkspaceMode,
    NoFollow,
    Clipboard,
    Trace,
    Memory,
    Cpus,
    Pids,
    Disk,
    Timeout,
}

impl Key {
    /// Every key with its name, in the order of the variants.
    pub const ALL: [(&str, Self); 30] = [
        ("allow", Self::Allow),
        ("deny", Self::Deny),
        ("publish", Self::Publish),
        ("host-port", Self::HostPort),
        ("mount", Self::Mount),
        ("hide", Self::Hide),
        ("show", Self::Show),
        ("secret", Self::Secret),
        ("secret-from", Self::SecretFrom),
        ("agent", Self::Agent),
        ("mcp", Self::Mcp),
        ("registry-mirror", Self::RegistryMirror),
        ("insecure-registry", Self::InsecureRegistry),
        ("env", Self::Env),
        ("ask", Self::Ask),
        ("delegate", Self::Delegate),
        ("image", Self::Image),
        ("user", Self::User),
        ("layer-limit", Self::LayerLimit),
        ("isolation", Self::Isolation),
        ("vm-accel", Self::VmAccel),
        ("workspace-mode", Self::WorkspaceMode),
        ("no-follow", Self::NoFollow),
        ("clipboard", Self::Clipboard),
        ("trace", Self::Trace),
        ("memory", Self::Memory),
        ("cpus", Self::Cpus),
        ("pids", Self::Pids),
        ("disk", Self::Disk),
        ("timeout", Self::Timeout),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    /// Looks up a key by its name.
    pub fn named(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|(listed, _)| *listed == name).map(|(_, key)| *key);
        found.ok_or_else(|| Error::new(format!("this version has no --{name}")).fix("upgrade Gabion"))
    }

    /// Whether the key's flag takes no value.
    pub fn is_switch(self) -> bool {
        matches!(self, Self::Ask | Self::Delegate | Self::NoFollow | Self::Clipboard | Self::Trace)
    }

    /// Whether each further value of the key is added to the earlier ones, and does not replace them.
    pub fn is_list(self) -> bool {
        self as usize <= Self::Env as usize
    }
}

/// The settings from one source, or from several that have been merged. `None` means that a key is not set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub allow: Vec<NetworkRule>,
    pub deny: Vec<NetworkRule>,
    pub publish: Vec<Publish>,
    pub host_ports: Vec<u16>,
    pub mounts: Vec<Mount>,
    pub hide: Vec<HidePattern>,
    pub show: Vec<PathBuf>,
    /// The values of `show`, as patterns. These reveal only secrets, and not what `hide` matches.
    pub show_patterns: Vec<HidePattern>,
    /// The values of `--hide` and `--show` as the user wrote them.
    pub pattern_arguments: Vec<PatternArgument>,
    pub secrets: Vec<Binding>,
    pub secret_sources: Vec<SecretSource>,
    pub agents: Vec<String>,
    pub env: Vec<Variable>,
    pub ask: Option<bool>,
    pub delegate: Option<bool>,
    pub mcp: Vec<mcp::Grant>,
    /// The MCP servers, which only `config.toml` can define.
    pub mcp_servers: Vec<McpServer>,
    pub mirrors: Vec<Mirror>,
    pub insecure_registries: Vec<Registry>,
    pub image: Option<Reference>,
    /// The image's user to run as, written `USER[:GROUP]`.
    pub user: Option<String>,
    pub layer_limit: Option<u64>,
    pub isolation: Option<Isolation>,
    pub vm_accel: Option<VmAccel>,
    pub workspace_mode: Option<WorkspaceMode>,
    /// Whether the host's edits come in only with `gabion sync`.
    pub no_follow: Option<bool>,
    /// Whether the sandbox's output may set the clipboard.
    pub clipboard: Option<bool>,
    /// Whether the user is told of all that a command has looked for and the host has.
    pub trace: Option<bool>,
    pub memory: Option<u64>,
    /// The limit on processor time, in thousandths of a core.
    pub cpus: Option<u64>,
    pub pids: Option<u64>,
    pub disk: Option<u64>,
    /// The limit on running time. Zero lifts the limit.
    pub timeout: Option<Duration>,
}

/// An MCP server, with the settings of the sandbox in which it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct McpServer {
    pub name: String,
    pub command: Vec<String>,
    pub settings: Settings,
}

impl Settings {
    /// Sets a key, or adds to it if it is a list.
    pub fn set(&mut self, key: Key, value: &str, anchors: Anchors<'_>) -> Result<()> {
        match key {
            Key::Allow => push_unique(&mut self.allow, NetworkRule::parse(value)?),
            Key::Deny => push_unique(&mut self.deny, NetworkRule::parse(value)?),
            Key::Publish => push_unique(&mut self.publish, Publish::parse(value)?),
            Key::HostPort => push_unique(&mut self.host_ports, parse_port(value)?),
            Key::Mount => self.mounts.push(Mount::parse(value, anchors)?),
            Key::Hide => {
                let meanings = HidePattern::meanings(value, anchors)?;
                self.hide = union(std::mem::take(&mut self.hide), meanings.clone());
                push_unique(
                    &mut self.pattern_arguments,
                    PatternArgument { is_to_hide: true, text: value.to_owned(), meanings },
                );
            }
            Key::Show if value.is_empty() => {
                return Err(
                    Error::new("the path to show is empty").fix("name a file or directory, such as .env")
                );
            }
            Key::Show => {
                let path = anchors.resolve(value);
                // As in a `.gitignore`, a name that ends in a slash is a directory's.
                if !value.ends_with('/') || path.is_dir() {
                    push_unique(&mut self.show, path);
                }
                // A value that is not a valid pattern, such as `.` or `a[`, still counts as a path.
                let meanings = HidePattern::meanings(value, anchors).unwrap_or_default();
                self.show_patterns = union(std::mem::take(&mut self.show_patterns), meanings.clone());
                push_unique(
                    &mut self.pattern_arguments,
                    PatternArgument { is_to_hide: false, text: value.to_owned(), meanings },
                );
            }
            Key::Secret => push_unique(&mut self.secrets, Binding::parse(value)?),
            Key::SecretFrom => self.secret_sources.push(SecretSource::parse(value, anchors)?),
            Key::Agent => {
                crate::agent::check_name(value)?;
                push_unique(&mut self.agents, value.to_owned());
            }
            Key::Mcp => push_unique(&mut self.mcp, mcp::Grant::parse(value)?),
            Key::Ask => self.ask = Some(parse_switch(value)?),
            Key::Delegate => self.delegate = Some(parse_switch(value)?),
            Key::NoFollow => self.no_follow = Some(parse_switch(value)?),
            Key::Clipboard => self.clipboard = Some(parse_switch(value)?),
            Key::Trace => self.trace = Some(parse_switch(value)?),
            Key::RegistryMirror => push_unique(&mut self.mirrors, Mirror::parse(value)?),
            Key::InsecureRegistry => push_unique(&mut self.insecure_registries, Registry::parse(value)?),
            Key::Image => self.image = Some(Reference::parse(value)?),
            Key::User => self.user = Some(value.to_owned()),
            Key::LayerLimit => self.layer_limit = Some(parse_size_at_least(MIB, value)?),
            Key::Env => self.env.push(Variable::parse(value)?),
            Key::Isolation => self.isolation = Some(Isolation::parse(value)?),
            Key::VmAccel => self.vm_accel = Some(VmAccel::parse(value)?),
            Key::WorkspaceMode => self.workspace_mode = Some(WorkspaceMode::parse(value)?),
            Key::Memory => self.memory = Some(parse_size_at_least(4 * MIB, value)?),
            Key::Cpus => self.cpus = Some(units::parse_cpus(value)?),
            Key::Pids => self.pids = Some(units::parse_pids(value)?),
            Key::Disk => self.disk = Some(parse_size_at_least(MIB, value)?),
            Key::Timeout => self.timeout = Some(units::parse_duration(value)?),
        }
        Ok(())
    }

    /// Returns the servers of which `--mcp` grants any tool.
    pub fn granted_servers(&self) -> impl Iterator<Item = &McpServer> {
        self.mcp_servers.iter().filter(|server| self.mcp.iter().any(|grant| grant.server == server.name))
    }

    /// Takes back all that `--show` has revealed.
    pub fn show_nothing(&mut self) {
        self.show.clear();
        self.show_patterns.clear();
    }

    /// Merges `upper` over these settings. Lists add up, and a single value of `upper` wins. A deny rule
    /// stays, whichever of the two has it.
    #[must_use]
    pub fn overlaid_with(mut self, upper: Self) -> Self {
        // First drop the entries of lists that `upper` overrides.
        self.show.retain(|path| !upper.hide.iter().any(|pattern| pattern.covers(path, false)));
        self.mounts.retain(|mount| upper.mounts.iter().all(|other| other.target != mount.target));
        self.publish.retain(|port| upper.publish.iter().all(|other| other.host_port != port.host_port));
        self.env.retain(|variable| upper.env.iter().all(|other| other.name != variable.name));
        self.secret_sources
            .retain(|source| upper.secret_sources.iter().all(|other| other.name != source.name));
        if upper.agents.iter().any(|name| name == NONE) {
            self.agents.clear();
        } else if !upper.agents.is_empty() {
            self.agents.retain(|name| name != NONE);
        }
        Self {
            secrets: union(self.secrets, upper.secrets),
            secret_sources: [self.secret_sources, upper.secret_sources].concat(),
            agents: union(self.agents, upper.agents),
            ask: upper.ask.or(self.ask),
            delegate: upper.delegate.or(self.delegate),
            no_follow: upper.no_follow.or(self.no_follow),
            clipboard: upper.clipboard.or(self.clipboard),
            trace: upper.trace.or(self.trace),
            mcp: union(self.mcp, upper.mcp),
            mcp_servers: [self.mcp_servers, upper.mcp_servers].concat(),
            mirrors: union(upper.mirrors, self.mirrors),
            insecure_registries: union(self.insecure_registries, upper.insecure_registries),
            image: upper.image.or(self.image),
            user: upper.user.or(self.user),
            layer_limit: upper.layer_limit.or(self.layer_limit),
            allow: union(self.allow, upper.allow),
            deny: union(self.deny, upper.deny),
            publish: union(self.publish, upper.publish),
            host_ports: union(self.host_ports, upper.host_ports),
            mounts: [self.mounts, upper.mounts].concat(),
            hide: union(self.hide, upper.hide),
            show: union(self.show, upper.show),
            show_patterns: union(self.show_patterns, upper.show_patterns),
            pattern_arguments: union(self.pattern_arguments, upper.pattern_arguments),
            env: [self.env, upper.env].concat(),
            isolation: upper.isolation.or(self.isolation),
            vm_accel: upper.vm_accel.or(self.vm_accel),
            workspace_mode: upper.workspace_mode.or(self.workspace_mode),
            memory: upper.memory.or(self.memory),
            cpus: upper.cpus.or(self.cpus),
            pids: upper.pids.or(self.pids),
            disk: upper.disk.or(self.disk),
            timeout: upper.timeout.or(self.timeout),
        }
    }
}

fn parse_switch(value: &str) -> Result<bool> {
    one_of(value, "a switch", &[("true", true), ("false", false)])
}

fn parse_size_at_least(minimum: u64, value: &str) -> Result<u64> {
    let size = units::parse_size(value)?;
    if size < minimum {
        return Err(Error::new(format!(
            "`{value}` is less than the smallest limit, {}",
            units::show_size(minimum)
        ))
        .fix("give a larger size with its unit, such as 512m or 2g"));
    }
    Ok(size)
}
