//! The flags of `serve`, `env`, `keys` and `prepare`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use gabion_api::Membership;
use gabion_policy::Key;
use gabion_policy::units::parse_duration;

use super::policy::flags_of;
use super::{Format, Registries};

#[derive(Args)]
pub struct Serve {
    /// Listen here, for TLS and plain HTTP alike
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7420", value_parser = parse_listen)]
    pub listen: SocketAddr,
    /// Give sandboxes' ports names below this one [default: gabion.localhost]
    #[arg(long, value_name = "NAME[:PORT]")]
    pub domain: Option<String>,
    /// A chain in PEM for *.DOMAIN [default: from the server's own CA]
    #[arg(long, value_name = "FILE", requires = "tls_key", value_hint = ValueHint::FilePath)]
    pub tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_hint = ValueHint::FilePath)]
    pub tls_key: Option<PathBuf>,
    /// The kind of walls: the host's kernel, gVisor's, a microVM's, or none at all for WebAssembly or a simulated shell [default: process]
    #[arg(long, value_name = "TIER", value_parser = ["process", "gvisor", "microvm", "wasm", "simulated"])]
    isolation: Option<String>,
    /// What runs a microVM. Emulation is for tests: it is slow, and no security boundary [default: kvm]
    #[arg(long, value_name = "HOW", value_parser = ["kvm", "emulated"])]
    vm_accel: Option<String>,

    /// Let sandboxes reach this; the rules are those of `gabion run` [default: nothing]
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    allow: Vec<String>,
    /// Deny this, whatever allows it
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    deny: Vec<String>,
    /// Let sandboxes reach this port of the host's loopback
    #[arg(long, value_name = "PORT", help_heading = "Network")]
    host_port: Vec<String>,
    /// Ask for a sandbox's token on each of its ports
    #[arg(long, help_heading = "Network")]
    pub private_ports: bool,

    /// The most memory for a sandbox [default: half of the host's]
    #[arg(long, value_name = "SIZE", help_heading = "Ceilings", allow_hyphen_values = true)]
    memory: Option<String>,
    /// The most cores [default: 95% of the host's]
    #[arg(long, value_name = "CORES", help_heading = "Ceilings", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// The most processes and threads [default: a quarter of yours, at most 8192]
    #[arg(long, value_name = "COUNT", help_heading = "Ceilings", allow_hyphen_values = true)]
    pids: Option<String>,
    /// The most that a sandbox may write, and a volume hold [default: half of the free space]
    #[arg(long, value_name = "SIZE", help_heading = "Ceilings", allow_hyphen_values = true)]
    disk: Option<String>,
    /// The longest timeout that a call may set; 0 for any [default: 24h]
    #[arg(long, value_name = "DURATION", help_heading = "Ceilings", allow_hyphen_values = true)]
    timeout: Option<String>,
    /// The most sandboxes of all keys together, paused ones included
    #[arg(long, value_name = "COUNT", help_heading = "Ceilings", default_value_t = 1024)]
    pub max_sandboxes: usize,
    /// Where there are no cgroups, as in most pods, poll for memory and lower the priority for cores, and do not refuse
    #[arg(long, help_heading = "Ceilings")]
    pub soft_limits: bool,

    /// Make the template `base` of this image [default: the host's /usr]
    #[arg(long, value_name = "REF", help_heading = "Images")]
    image: Option<String>,
    /// Let builds pull from this registry, with your login for it [default: only stored images]
    #[arg(long, value_name = "REGISTRY", help_heading = "Images")]
    pub pull_from: Vec<String>,
    #[command(flatten)]
    registries: Registries,

    /// Be this node of a cluster, which only gabion-router may call. The name is its pod's
    #[arg(long, value_name = "NAME", help_heading = "Cluster", conflicts_with = "tls_cert")]
    #[arg(requires_all = ["routers", "cluster_certs", "repository"])]
    node: Option<String>,
    /// Where the routers listen for nodes
    #[arg(long, value_name = "HOST:PORT", help_heading = "Cluster", requires = "node")]
    routers: Option<String>,
    /// Has ca.crt, tls.crt and tls.key, by which routers and nodes know each other
    #[arg(long, value_name = "DIR", help_heading = "Cluster", requires = "node", value_hint = ValueHint::DirPath)]
    cluster_certs: Option<PathBuf>,
    /// Keep templates and snapshots below this repository of a registry
    #[arg(long, value_name = "HOST/PATH", help_heading = "Cluster", requires = "node")]
    repository: Option<String>,
    /// How long commands may go on once the node drains or stops [default: 30s]
    #[arg(long, value_name = "DURATION", help_heading = "Cluster", requires = "node")]
    drain_timeout: Option<String>,
}

/// Parses the value of `--listen`. A port alone, or after `localhost:`, means that port of 127.0.0.1.
pub(super) fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let address = if let Some(port) = text.strip_prefix("localhost:") {
        format!("127.0.0.1:{port}")
    } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
        format!("127.0.0.1:{text}")
    } else {
        text.to_owned()
    };
    address.parse().map_err(|_| "write PORT, or ADDRESS:PORT such as 127.0.0.1:7420 or [::1]:7420".to_owned())
}

impl Serve {
    /// Takes out the flags that make the server a node of a cluster. Returns `None` without `--node`.
    pub fn take_membership(&mut self) -> gabion_base::Result<Option<Membership>> {
        let drain_timeout = parse_duration(self.drain_timeout.as_deref().unwrap_or("30s"))
            .map_err(|error| error.at("--drain-timeout"))?;
        let Some(name) = self.node.take() else { return Ok(None) };
        // Clap has checked that these come with `--node`.
        let Some(routers) = self.routers.take() else { return Ok(None) };
        let Some(repository) = self.repository.take() else { return Ok(None) };
        let Some(certificates) = self.cluster_certs.take() else { return Ok(None) };
        Ok(Some(Membership { name, routers, certificates, repository, drain_timeout }))
    }

    /// Returns the flags that are settings for the server's sandboxes.
    pub fn flags(self) -> Vec<(Key, String)> {
        let own_flags = flags_of([
            (Key::Isolation, Vec::from_iter(self.isolation)),
            (Key::VmAccel, Vec::from_iter(self.vm_accel)),
            (Key::Allow, self.allow),
            (Key::Deny, self.deny),
            (Key::HostPort, self.host_port),
            (Key::Memory, Vec::from_iter(self.memory)),
            (Key::Cpus, Vec::from_iter(self.cpus)),
            (Key::Pids, Vec::from_iter(self.pids)),
            (Key::Disk, Vec::from_iter(self.disk)),
            (Key::Timeout, Vec::from_iter(self.timeout)),
            (Key::Image, Vec::from_iter(self.image)),
        ]);
        [own_flags, self.registries.flags()].concat()
    }
}

#[derive(Args)]
pub struct Env {
    /// Print a new token of this key [default: `default`, which is made if need be]
    #[arg(long, value_name = "NAME")]
    pub key: Option<String>,
    /// `plain` is HTTP to one address; `domain` is TLS to names below the server's domain
    #[arg(long, value_name = "MODE", value_parser = ["plain", "domain"], default_value = "plain")]
    pub mode: String,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum KeysCommand {
    /// Print a new token of a key, and make the key if it is new
    #[command(after_help = "Examples:\n  gabion keys create ci --max-sandboxes 20")]
    Create(KeyQuotas),
    /// Change a key's quotas
    #[command(after_help = "Examples:\n  gabion keys set ci --max-sandboxes 50")]
    Set(KeyQuotas),
    /// List the keys, with what each has and may have
    #[command(visible_alias = "list", after_help = "Examples:\n  gabion keys ls --json")]
    Ls(Format),
    /// End all of a key's tokens, and keep what it owns
    #[command(after_help = "Examples:\n  gabion keys revoke ci")]
    Revoke {
        /// The key
        name: String,
    },
    /// Remove a key that owns nothing
    #[command(visible_alias = "delete", after_help = "Examples:\n  gabion keys rm ci")]
    Rm {
        /// The key
        name: String,
        /// Remove its sandboxes, templates, volumes and secrets with it
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct KeyQuotas {
    /// The key
    pub name: String,
    /// Paused ones included [default: 1024]
    #[arg(long, value_name = "COUNT")]
    pub max_sandboxes: Option<usize>,
    /// Tagged builds and snapshots [default: 256]
    #[arg(long, value_name = "COUNT")]
    pub max_templates: Option<usize>,
    /// [default: 64]
    #[arg(long, value_name = "COUNT")]
    pub max_volumes: Option<usize>,
    /// [default: 256]
    #[arg(long, value_name = "COUNT")]
    pub max_secrets: Option<usize>,
}

#[derive(Args)]
pub struct Prepare {
    /// The template that `run_code` needs, the workstation's image, the kernel of the microvm tier, or the wasm tier's python, its js, or both
    #[arg(value_name = "WHAT", value_parser = ["code-interpreter", "workstation", "microvm", "wasm", "python", "js"])]
    pub what: String,
    /// For microvm: this vmlinuz [default: the distribution's, through apt, or else the host's own]
    #[arg(long, value_name = "FILE", requires = "modules", conflicts_with_all = ["image", "allow"])]
    pub kernel: Option<PathBuf>,
    /// Its directory of modules, as it would be below /lib/modules
    #[arg(long, value_name = "DIR", requires = "kernel")]
    pub modules: Option<PathBuf>,
    /// For python or js: its package, which has been downloaded already [default: through cargo or npm]
    #[arg(long, value_name = "FILE")]
    pub package: Option<PathBuf>,
    /// Build it on this image, which needs bash and Python 3.11 or later [default: the host's /usr]; for workstation, on this Debian [default: node:24-bookworm-slim]
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Let its steps reach this too, beside @pip, and for workstation @apt and @npm
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Print no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    registries: Registries,
}

impl Prepare {
    /// Returns the flags that are settings for the build.
    pub fn flags(self) -> Vec<(Key, String)> {
        let own_flags = flags_of([(Key::Image, Vec::from_iter(self.image)), (Key::Allow, self.allow)]);
        [own_flags, self.registries.flags()].concat()
    }
}
