//! The flags that say what a sandbox gets. Each is also a key of the settings files.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use gabion_engine::SandboxOptions;
use gabion_policy::Key;

use super::Registries;

#[derive(Args)]
pub struct Policy {
    /// Set a variable, or pass on its current value [default: a clean environment]
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The kind of walls: the host's kernel, gVisor's, a microVM's, or none at all for WebAssembly or a simulated shell [default: process]
    #[arg(long, value_name = "TIER", value_parser = ["process", "gvisor", "microvm", "wasm", "simulated"])]
    isolation: Option<String>,
    /// What runs a microVM. Emulation is for tests: it is slow, and no security boundary [default: kvm]
    #[arg(long, value_name = "HOW", value_parser = ["kvm", "emulated"])]
    vm_accel: Option<String>,
    /// Let its output copy text to your clipboard, where your terminal can do that
    #[arg(long)]
    clipboard: bool,
    /// After each command, list what it looked for that the host has, with the flags that give it. This slows it down
    #[arg(long)]
    trace: bool,

    /// The project [default: the current directory]
    #[arg(long, value_name = "DIR", help_heading = "Files", value_hint = ValueHint::DirPath)]
    workspace: Option<PathBuf>,
    /// What writes to the project do [default: review]
    #[arg(long, value_name = "MODE", help_heading = "Files", value_parser = ["review", "live", "read-only", "none"])]
    workspace_mode: Option<String>,
    /// Bring in your later edits only with `gabion sync`
    #[arg(long, help_heading = "Files")]
    no_follow: bool,
    /// Share another file or directory [default mode: ro]
    #[arg(long, value_name = "SRC[:DST][:ro|rw|cow]", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    mount: Vec<String>,
    /// Offer a port of the sandbox on the host's loopback
    #[arg(short, long, value_name = "[HOSTPORT:]PORT", help_heading = "Network")]
    publish: Vec<String>,
    /// Bring this agent's hosts, settings and key, or `none` [default: by the command's name]
    #[arg(long, value_name = "NAME", help_heading = "Agents and secrets")]
    agent: Vec<String>,
    /// Grant the tools of a server that config.toml names, at $GABION_MCP_URL; TOOL may end in *
    #[arg(long, value_name = "SERVER[:TOOL]", help_heading = "Agents and secrets")]
    mcp: Vec<String>,
    /// Let `gabion` inside make child sandboxes, each with a part of what this one has
    #[arg(long, help_heading = "Agents and secrets")]
    delegate: bool,
    /// Run in this image, with the project at /workspace [default: the host's own tools]
    #[arg(long, value_name = "REF", help_heading = "Images")]
    image: Option<String>,
    /// Run as this user of the image [default: the image's own]
    #[arg(short, long, value_name = "USER[:GROUP]", help_heading = "Images")]
    user: Option<String>,
    #[command(flatten)]
    registries: Registries,
    #[command(flatten)]
    walls: Walls,
}

// The flags of `Policy` that the steps of a build take too. This is no doc comment, since clap would show it as help.
#[derive(Args)]
pub struct Walls {
    /// Hide what a pattern matches, written as in .gitignore
    #[arg(long, value_name = "GLOB", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    hide: Vec<String>,
    /// Show a path that would be hidden, or the secrets that a pattern matches
    #[arg(long, value_name = "PATH", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    show: Vec<String>,

    /// Allow HOST[:PORT], *.HOST, an address, a CIDR, or a preset such as @npm, @pip or @apt [default ports: 80, 443]; or only
    /// 'METHOD HOST/PATH/**', 'git-fetch HOST/REPOSITORY' or 'git-push HOST/REPOSITORY BRANCH'
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    allow: Vec<String>,
    /// Deny the same, whatever allows it [default ports: all]
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    deny: Vec<String>,
    /// Let the sandbox reach this port of the host's loopback
    #[arg(long, value_name = "PORT", help_heading = "Network")]
    host_port: Vec<String>,

    /// Hold a connection that no rule covers, until `gabion ask`, `allow` or `deny` decides
    #[arg(long, help_heading = "Network")]
    ask: bool,

    /// Set NAME to a placeholder, which becomes the secret in requests to that host alone [default port: 443]
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = "Agents and secrets")]
    secret: Vec<String>,
    /// Take a secret from env:VARIABLE, file:PATH or cmd:COMMAND [default: the variable NAME]
    #[arg(long, value_name = "NAME=SOURCE", help_heading = "Agents and secrets")]
    secret_from: Vec<String>,

    /// Such as 512m or 2GiB [default: half of the host's]
    #[arg(long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    memory: Option<String>,
    /// Such as 2 or 0.5 [default: 95% of the host's]
    #[arg(long, value_name = "CORES", help_heading = "Limits", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// Processes and threads [default: a quarter of yours, at most 8192]
    #[arg(long, value_name = "COUNT", help_heading = "Limits", allow_hyphen_values = true)]
    pids: Option<String>,
    /// How much it may write [default: half of the free space]
    #[arg(long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    disk: Option<String>,
    /// Such as 90s or 5m; 0 for none [default: 1h; none with a terminal, or for a lasting sandbox]
    #[arg(long, value_name = "DURATION", help_heading = "Limits", allow_hyphen_values = true)]
    timeout: Option<String>,
}

/// Flattens the values of each key into one pair for each value.
pub(super) fn flags_of<const N: usize>(values: [(Key, Vec<String>); N]) -> Vec<(Key, String)> {
    let mut flags = Vec::new();
    for (key, values) in values {
        for value in values {
            flags.push((key, value));
        }
    }
    flags
}

/// Returns the values of a flag that takes none: `true` if it was given, and otherwise nothing.
fn switch_values(is_given: bool) -> Vec<String> {
    if is_given { vec![true.to_string()] } else { Vec::new() }
}

impl Walls {
    /// Returns the flags that were given, as settings.
    pub fn flags(self) -> Vec<(Key, String)> {
        flags_of([
            (Key::Hide, self.hide),
            (Key::Show, self.show),
            (Key::Allow, self.allow),
            (Key::Deny, self.deny),
            (Key::HostPort, self.host_port),
            (Key::Secret, self.secret),
            (Key::SecretFrom, self.secret_from),
            (Key::Ask, switch_values(self.ask)),
            (Key::Memory, Vec::from_iter(self.memory)),
            (Key::Cpus, Vec::from_iter(self.cpus)),
            (Key::Pids, Vec::from_iter(self.pids)),
            (Key::Disk, Vec::from_iter(self.disk)),
            (Key::Timeout, Vec::from_iter(self.timeout)),
        ])
    }
}

impl From<Policy> for SandboxOptions {
    fn from(policy: Policy) -> Self {
        let own_flags = flags_of([
            (Key::Env, policy.env),
            (Key::Mount, policy.mount),
            (Key::Publish, policy.publish),
            (Key::Agent, policy.agent),
            (Key::Mcp, policy.mcp),
            (Key::Delegate, switch_values(policy.delegate)),
            (Key::Image, Vec::from_iter(policy.image)),
            (Key::User, Vec::from_iter(policy.user)),
            (Key::Isolation, Vec::from_iter(policy.isolation)),
            (Key::VmAccel, Vec::from_iter(policy.vm_accel)),
            (Key::NoFollow, switch_values(policy.no_follow)),
            (Key::Clipboard, switch_values(policy.clipboard)),
            (Key::Trace, switch_values(policy.trace)),
            (Key::WorkspaceMode, Vec::from_iter(policy.workspace_mode)),
        ]);
        let flags = [own_flags, policy.walls.flags(), policy.registries.flags()].concat();
        Self { workspace: policy.workspace, flags, ..Self::default() }
    }
}
