//! The commands and their flags. These names are public.

mod access;
mod lasting;
mod review;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};
use gabion_engine::Selection;
use gabion_policy::Key;

pub use access::*;
pub use lasting::*;
pub use review::*;

/// Runs commands that nobody has read, where they can do no harm, and says what they did
#[derive(Parser)]
#[command(name = "gabion", version, arg_required_else_help = true)]
#[command(after_help = "Examples:
  gabion run -- make test                 Run with no network, and hold its changes for review
  gabion run -- claude                    Run an agent, which uses your key and never sees it
  gabion run --allow @npm -- npm install  Let it reach npm's registry
  gabion diff                             See what the last run changed
  gabion apply                            Bring those changes into the project
  gabion undo                             Take them out again
  gabion log --tree                       See every program that it ran
  gabion create --name dev                Make a sandbox that lasts
  gabion exec dev -- npm test             Run a command in it")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command in a new sandbox
    #[command(after_help = "Examples:
  gabion run -- make test
  gabion run --allow @pip --allow api.example.com -- pytest
  gabion run -- claude --dangerously-skip-permissions
  gabion run --secret GH_TOKEN@api.github.com --allow 'GET api.github.com' -- gh issue list
  gabion run -p 3000 --host-port 5432 -- npm run dev
  gabion run --mount ~/datasets:/data --memory 4g --timeout 10m -- python train.py

Exit status: the command's own; 128+N for signal N; 124 at the timeout; 125 if Gabion failed or
refused; 126 if the command cannot be run; 127 if it was not found.")]
    Run(Box<Run>),
    /// Make a lasting sandbox, and print its name
    #[command(after_help = "Examples:
  gabion create --name dev --allow @npm -p 3000
  gabion create --snapshot deps")]
    Create(Box<Create>),
    /// Run a command in a sandbox that is up
    #[command(after_help = "Examples:
  gabion exec dev -- npm install
  gabion exec dev -- sh -c 'npm run dev & echo started'
  gabion exec --detach dev -- make test

With a terminal, Ctrl-P and then Ctrl-Q leaves the command running. The exit status is as for run.")]
    Exec(Exec),
    /// Open a shell in a sandbox that is up
    #[command(visible_alias = "connect", after_help = "Examples:\n  gabion shell dev")]
    Shell(Shell),
    /// Come back to a detached command
    #[command(after_help = "Examples:
  gabion attach dev
  gabion attach dev 3

To leave again, press Ctrl-P and then Ctrl-Q, or Ctrl-\\ if the command has no terminal.")]
    Attach(Attach),
    /// Copy a file or a tree into or out of a sandbox
    #[command(
        visible_alias = "copy",
        after_help = "Examples:
  gabion cp data.csv dev:/tmp
  gabion cp dev:coverage ./report
  gabion cp dev:dist/. ./site          What is in a directory"
    )]
    Cp(Cp),
    /// Show what a sandbox changed in the project
    #[command(after_help = "Examples:
  gabion diff
  gabion diff brisk-otter --stat
  gabion diff -- src/
  gabion diff --patch | git apply")]
    Diff(Diff),
    /// Bring a sandbox's changes and commits into the project
    #[command(after_help = "Examples:
  gabion apply
  gabion apply --interactive
  gabion apply brisk-otter -- src/ README.md
  gabion apply -- .vscode/settings.json        A held-back file must be named
  gabion apply --prefer sandbox -- src/main.c  Settle a conflict")]
    Apply(Apply),
    /// Put back what the last apply changed
    #[command(after_help = "Examples:\n  gabion undo\n  gabion undo --dry-run")]
    Undo(Undo),
    /// Show the audit trail, also of a sandbox that is gone
    #[command(after_help = "Examples:
  gabion log --tree
  gabion log brisk-otter --type connect,dns --since 10m
  gabion log --follow --json")]
    Log(Log),
    /// List the running sandboxes, and those of this project
    #[command(visible_alias = "list", after_help = "Examples:\n  gabion ls\n  gabion ls --all --json")]
    Ls(Ls),
    /// Describe a sandbox and its commands
    #[command(after_help = "Examples:\n  gabion inspect dev\n  gabion inspect dev --json")]
    Inspect(Inspect),
    /// Show the CPU, memory, processes and disk that sandboxes use
    #[command(after_help = "Examples:\n  gabion stats\n  gabion stats dev --json")]
    Stats(Stats),
    /// End a sandbox's processes, and keep its files
    #[command(after_help = "Examples:\n  gabion stop dev\n  gabion stop --timeout 0 dev")]
    Stop(Stop),
    /// Start a stopped sandbox, which is lasting from then on
    #[command(after_help = "Examples:\n  gabion start dev")]
    Start(Names),
    /// Hold a sandbox's processes still
    #[command(after_help = "Examples:\n  gabion pause dev")]
    Pause(Names),
    /// Let a paused sandbox go on
    #[command(after_help = "Examples:\n  gabion resume dev")]
    Resume(Names),
    /// Throw away all that a sandbox has written since it was created
    #[command(after_help = "Examples:\n  gabion reset dev")]
    Reset(Reset),
    /// Save a sandbox's files, but not its processes or memory
    #[command(
        after_help = "Examples:\n  gabion snapshot dev deps\n  gabion snapshot dev release --with-project"
    )]
    Snapshot(Snapshot),
    /// List or remove snapshots
    #[command(after_help = "Examples:\n  gabion snapshots ls\n  gabion snapshots rm deps")]
    Snapshots(Snapshots),
    /// Throw a sandbox's files away for those of a snapshot
    #[command(after_help = "Examples:\n  gabion rollback dev deps")]
    Rollback(Rollback),
    /// Make lasting sandboxes with another's files and flags, and print their names
    #[command(after_help = "Examples:\n  gabion fork dev\n  gabion fork dev --name idea --count 5")]
    Fork(Fork),
    /// Remove sandboxes, and keep their logs
    #[command(
        visible_alias = "delete",
        after_help = "Examples:\n  gabion rm brisk-otter\n  gabion rm --force brisk-otter"
    )]
    Rm(Rm),
    /// Remove what nothing uses: spent sandboxes, layers, older undos, caches and expired logs
    #[command(after_help = "Examples:\n  gabion prune\n  gabion prune --force")]
    Prune(Prune),
    /// Explain what a run would do with a host or a path
    #[command(after_help = "Examples:
  gabion why api.example.com:8443
  gabion why ./.env
  gabion why --allow '*.example.com' docs.example.com")]
    Why(Box<Why>),
    /// Let a sandbox reach more, at once and from now on
    #[command(
        after_help = "Examples:\n  gabion allow dev @npm docs.example.com\n  gabion allow dev 'git-push github.com/acme/shop agent/*'"
    )]
    Allow(Rules),
    /// Forbid a sandbox something, and close the connections that this covers
    #[command(
        after_help = "Examples:\n  gabion deny dev paste.example\n  gabion deny dev 'DELETE api.example.com'"
    )]
    Deny(Rules),
    /// Decide on the connections that --ask holds; with no terminal, list them
    #[command(after_help = "Examples:\n  gabion ask\n  gabion ask dev --json")]
    Ask(Ask),
    /// List the agents that have a profile
    #[command(after_help = "Examples:\n  gabion agents")]
    Agents(Format),
    /// Log an agent in for all sandboxes, apart from its login on the host
    #[command(after_help = "Examples:\n  gabion login claude\n  gabion login codex -- --device-auth")]
    Login(Login),
    /// Forget that login
    #[command(after_help = "Examples:\n  gabion logout claude")]
    Logout { agent: String },
    /// Write a gabion.toml for this project
    #[command(after_help = "Examples:\n  gabion init\n  gabion init --from brisk-otter")]
    Init(Init),
    /// Approve this project's gabion.toml as it is now, so that it may widen the policy
    #[command(after_help = "Examples:\n  gabion trust\n  gabion trust --revoke")]
    Trust(Trust),
    /// Say what this machine can enforce, and how to fix what it cannot
    #[command(after_help = "Examples:\n  gabion doctor\n  gabion doctor --json")]
    Doctor(Format),
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  gabion completions bash > ~/.local/share/bash-completion/completions/gabion
  gabion completions zsh > ~/.zfunc/_gabion
  gabion completions fish > ~/.config/fish/completions/gabion.fish")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Default)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Run {
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Throw the changes away afterwards
    #[arg(long)]
    pub rm: bool,
    /// Apply the changes afterwards, if the command succeeds
    #[arg(long, conflicts_with = "rm")]
    pub apply: bool,
    #[command(flatten)]
    pub new: New,
}

#[derive(Args)]
pub struct New {
    /// Name the sandbox [default: generated]
    #[arg(long)]
    pub name: Option<String>,
    /// Start in this directory [default: the workspace]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Start with the files of this snapshot
    #[arg(long, value_name = "SNAP")]
    pub snapshot: Option<String>,
    /// Print no banner and no summary, and ask nothing
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub policy: Policy,
}

#[derive(Args)]
pub struct Policy {
    /// Set a variable, or pass on its current value [default: a clean environment]
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The kind of walls [default: process]
    #[arg(long, value_name = "TIER", value_parser = ["process"])]
    isolation: Option<String>,

    /// The project [default: the current directory]
    #[arg(long, value_name = "DIR", help_heading = "Files", value_hint = ValueHint::DirPath)]
    workspace: Option<PathBuf>,
    /// What writes to the project do [default: review]
    #[arg(long, value_name = "MODE", help_heading = "Files", value_parser = ["review", "live", "read-only", "none"])]
    workspace_mode: Option<String>,
    /// Share another file or directory [default mode: ro]
    #[arg(long, value_name = "SRC[:DST][:ro|rw|cow]", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    mount: Vec<String>,
    /// Hide a name at any depth, or a path
    #[arg(long, value_name = "GLOB", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    hide: Vec<String>,
    /// Show something that would be hidden
    #[arg(long, value_name = "PATH", help_heading = "Files", value_hint = ValueHint::AnyPath)]
    show: Vec<String>,

    /// Allow HOST[:PORT], *.HOST, an address, a CIDR, @npm, @pip, @cargo or @apt [default ports: 80, 443]; or only
    /// 'METHOD HOST/PATH/**', 'git-fetch HOST/REPOSITORY' or 'git-push HOST/REPOSITORY BRANCH'
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    allow: Vec<String>,
    /// Deny the same, whatever allows it [default ports: all]
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    deny: Vec<String>,
    /// Offer a port of the sandbox on the host's loopback
    #[arg(short, long, value_name = "[HOSTPORT:]PORT", help_heading = "Network")]
    publish: Vec<String>,
    /// Let the sandbox reach this port of the host's loopback
    #[arg(long, value_name = "PORT", help_heading = "Network")]
    host_port: Vec<String>,

    /// Hold a connection that no rule covers, until `gabion ask`, `allow` or `deny` decides
    #[arg(long, help_heading = "Network")]
    ask: bool,

    /// Bring this agent's hosts, settings and key, or `none` [default: by the command's name]
    #[arg(long, value_name = "NAME", help_heading = "Agents and secrets")]
    agent: Vec<String>,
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

impl From<Policy> for Selection {
    fn from(policy: Policy) -> Self {
        let values = [
            (Key::Env, policy.env),
            (Key::Mount, policy.mount),
            (Key::Hide, policy.hide),
            (Key::Show, policy.show),
            (Key::Allow, policy.allow),
            (Key::Deny, policy.deny),
            (Key::Publish, policy.publish),
            (Key::HostPort, policy.host_port),
            (Key::Agent, policy.agent),
            (Key::Secret, policy.secret),
            (Key::SecretFrom, policy.secret_from),
            (Key::Ask, Vec::from_iter(policy.ask.then(|| true.to_string()))),
            (Key::Isolation, Vec::from_iter(policy.isolation)),
            (Key::WorkspaceMode, Vec::from_iter(policy.workspace_mode)),
            (Key::Memory, Vec::from_iter(policy.memory)),
            (Key::Cpus, Vec::from_iter(policy.cpus)),
            (Key::Pids, Vec::from_iter(policy.pids)),
            (Key::Disk, Vec::from_iter(policy.disk)),
            (Key::Timeout, Vec::from_iter(policy.timeout)),
        ];
        let flags =
            values.into_iter().flat_map(|(key, values)| values.into_iter().map(move |value| (key, value)));
        Self { workspace: policy.workspace, flags: flags.collect(), program: None }
    }
}

#[derive(Args)]
pub struct Log {
    /// The sandbox, by name or id [default: this project's latest]
    pub name: Option<String>,
    /// Show only records of these types
    #[arg(short, long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = gabion_audit::TYPES)]
    pub types: Vec<String>,
    /// Show records from this time, or from this long ago
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Show records up to this time, or up to this long ago
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
    /// Show the programs as a process tree
    #[arg(long, conflicts_with_all = ["types", "follow", "json"])]
    pub tree: bool,
    /// Keep printing until the sandbox stops
    #[arg(short, long)]
    pub follow: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Ls {
    /// Also list the stopped sandboxes of other projects
    #[arg(short, long)]
    pub all: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Rm {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
    /// Remove it even if it is running or has unapplied changes
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Prune {
    /// Also remove stopped sandboxes that are lasting or have unapplied changes, and the last undo
    #[arg(short, long)]
    pub force: bool,
    /// Also forget the agents' history in this project
    #[arg(long)]
    pub history: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Why {
    /// A host, a URL, 'METHOD URL' or a path; write ./NAME for a file that does not exist yet
    #[arg(value_name = "HOST|PATH", value_hint = ValueHint::AnyPath)]
    pub subject: OsString,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub policy: Policy,
}

#[derive(Args)]
pub struct Trust {
    /// Withdraw the approval
    #[arg(long)]
    pub revoke: bool,
}
