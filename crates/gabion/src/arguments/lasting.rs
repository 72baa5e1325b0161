//! The flags of the commands for lasting sandboxes and their saved states.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};

use super::{Format, New};

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    pub new: New,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Exec {
    /// The sandbox
    pub name: String,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Leave it running, and print its number for `gabion attach`
    #[arg(short, long)]
    pub detach: bool,
    /// Give it a terminal, even if it is detached or you have none
    #[arg(short, long)]
    pub tty: bool,
    /// Standard input is always passed on
    #[arg(short, long, hide = true)]
    pub interactive: bool,
    #[command(flatten)]
    pub options: CommandOptions,
}

#[derive(Args)]
pub struct Shell {
    /// The sandbox
    pub name: String,
    #[command(flatten)]
    pub options: CommandOptions,
}

#[derive(Args)]
pub struct CommandOptions {
    /// Set a variable, or pass on its current value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// Start in this directory [default: the sandbox's own]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Run as this user of its image; a sandbox with the host's tools has only one
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    /// End it and all that it started after this long; 0 for never [default: 1h, or none with a terminal or --detach]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    pub timeout: Option<String>,
    /// Print no notes, such as of the hosts that were blocked
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct Attach {
    /// The sandbox
    pub name: String,
    /// The command's number [default: the latest, and one that is detached before any other]
    pub number: Option<u32>,
}

#[derive(Args)]
pub struct Cp {
    /// A file or directory: PATH on the host, or NAME:PATH in a sandbox
    #[arg(value_name = "SRC", value_hint = ValueHint::AnyPath)]
    pub source: OsString,
    /// Where it goes, on the other side
    #[arg(value_name = "DST", value_hint = ValueHint::AnyPath)]
    pub destination: OsString,
}

#[derive(Args)]
pub struct Names {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct Stop {
    #[command(flatten)]
    pub sandboxes: Names,
    /// How long its processes get between SIGTERM and SIGKILL
    #[arg(short, long, value_name = "DURATION", default_value = "10s", allow_hyphen_values = true)]
    pub timeout: String,
}

#[derive(Args)]
pub struct Reset {
    /// The sandbox
    pub name: String,
    /// Do not ask about unapplied changes
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Inspect {
    /// The sandbox
    pub name: String,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Stats {
    /// The sandboxes [default: all that are running]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Snapshot {
    /// The sandbox
    pub name: String,
    /// What to call the snapshot
    #[arg(value_name = "SNAP")]
    pub snapshot: String,
    /// Also copy the project, without its secrets, so that the snapshot stands alone
    #[arg(long)]
    pub with_project: bool,
    /// Leave out the processes and memory, which the gvisor and microvm tiers save too
    #[arg(long)]
    pub files_only: bool,
    /// Replace a snapshot of that name
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Snapshots {
    #[command(subcommand)]
    pub action: Option<SnapshotsAction>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum SnapshotsAction {
    /// List the snapshots
    #[command(visible_alias = "list")]
    Ls(Format),
    /// Remove snapshots; the sandboxes that came from them go on working
    #[command(visible_alias = "delete")]
    Rm {
        /// The snapshots
        #[arg(required = true, value_name = "SNAP")]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct Rollback {
    /// The sandbox
    pub name: String,
    /// The snapshot
    #[arg(value_name = "SNAP")]
    pub snapshot: String,
    /// Do not ask about unapplied changes
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Fork {
    /// The sandbox
    #[arg(value_name = "NAME")]
    pub source: String,
    /// Name the fork; several get -1, -2 and so on after it [default: generated]
    #[arg(long)]
    pub name: Option<String>,
    /// How many forks to make
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub count: u16,
    #[command(flatten)]
    pub format: Format,
}
