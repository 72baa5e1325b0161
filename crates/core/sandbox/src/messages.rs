//! The messages between a supervisor and its clients. A client that is attached to a command also sends the guest's
//! `Control`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use gabion_base::{Error, Time, raw};
use gabion_guest::protocol::{Control, Inbound, Report, Stdio, Work};
use gabion_jail::cgroup::Backend;
use gabion_policy::{Isolation, SerializedPolicy};
use gabion_review::{ChangeCounts, SyncReport};
use gabion_store::{Ancestor, Service, StoredPath};
use gabion_view::{BaselineStage, Outline};
use serde::{Deserialize, Serialize};

use crate::limits::{Limit, Resource};

/// A supervisor outlives an upgrade of the binary, so a client's first frame is this number.
pub const VERSION: u32 = 8;
/// The size in bytes of the largest message between a supervisor and a client.
pub const MAX_FRAME: usize = 4 << 20;

/// A client's second frame.
#[derive(Clone, Serialize, Deserialize)]
pub enum SupervisorRequest {
    /// Starts a task. With `may_be_stale`, an idle sandbox that a restart would bring up to date replies
    /// [`SupervisorReply::Stale`] instead.
    Run {
        task: Task,
        may_be_stale: bool,
    },
    /// Attaches the client to the command with this number.
    Attach(u32),
    Status,
    Pause,
    Resume,
    /// Pauses the sandbox for as long as the client stays.
    Hold,
    Stop {
        grace: Duration,
    },
    /// Stops the sandbox if nothing would notice. The supervisor replies only if it stays up.
    StopIfIdle,
    /// Changes the network rules. The reply is [`SupervisorReply::NeedsAuthority`] if that takes a restart.
    ChangeRules(RuleChange),
    /// Replaces a served sandbox's deadline and rules. The reply is [`SupervisorReply::NeedsAuthority`] if that takes a restart.
    Amend(Box<Service>),
    /// Lists the sandbox's commands.
    Commands,
    /// Sends input or a signal to a command that the client is not attached to.
    Steer(u32, Control),
    /// Asks for unconnected sockets of the sandbox's network, with which the client will reach this port.
    Sockets(Inbound),
    /// Resumes a served sandbox with a new deadline, so that it never runs without one.
    Revive(Box<Service>),
    /// Saves the memory of a sandbox that another client holds.
    SaveMemory,
    /// Registers a child. It comes from the child's supervisor, which stays connected.
    Adopt(Adoption),
    /// Brings in the host's edits.
    Sync,
    /// Asks for the [`CarriedSecrets`], for a restart or a fork. No other reply has a secret in it.
    Carried,
}

/// A child's request for a share of its parent's limits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Adoption {
    pub child: Ancestor,
    /// The amounts of memory, CPU, processes and disk, where the child has asked for one.
    pub wanted: [Option<u64>; 4],
}

/// What a child has of its parent's limits.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LimitShare {
    pub memory: u64,
    pub cpus: u64,
    pub pids: u64,
}

impl LimitShare {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            memory: self.memory + other.memory,
            cpus: self.cpus + other.cpus,
            pids: self.pids + other.pids,
        }
    }
}

/// What `gabion allow` or `gabion deny` changes in a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct RuleChange {
    /// Whether the rules are allowed, as opposed to denied.
    pub allows: bool,
    /// Each rule as it was written, with the rules that it expands to.
    pub rules: Vec<(String, Vec<String>)>,
    /// The deny rules that allowing does not take back.
    pub kept_denials: Vec<String>,
    /// Those of the rules that only take back a denial.
    pub only_lifted: Vec<String>,
    /// All of the sandbox's flags from now on.
    pub flags: Vec<(String, String)>,
}

/// The secrets and variables that a supervisor hands to the next one. They are never stored.
#[derive(Default, Serialize, Deserialize)]
pub struct CarriedSecrets {
    /// Each variable as `NAME=VALUE`.
    #[serde(with = "raw::list")]
    pub environment: Vec<OsString>,
    /// The name and the value of each secret.
    pub secrets: Vec<(String, String)>,
}

impl CarriedSecrets {
    /// Makes secrets with empty values. They are enough to tell which credential each agent has, but not to start
    /// anything.
    pub(crate) fn from_names(names: &[String]) -> Self {
        Self {
            environment: Vec::new(),
            secrets: names.iter().map(|name| (name.clone(), String::new())).collect(),
        }
    }

    pub fn secret(&self, name: &str) -> Option<&str> {
        self.secrets.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

/// Something to run in a sandbox that is up.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub work: Work,
    /// Variables as `NAME=VALUE`, on top of the sandbox's own.
    #[serde(with = "raw::list")]
    pub environment: Vec<OsString>,
    pub directory: Option<StoredPath>,
    pub stdio: Stdio,
    /// Whether the standard input is `/dev/null`, and not a pipe.
    pub is_input_null: bool,
    /// A timeout of zero means that there is none.
    pub timeout: Option<Duration>,
    /// The user as `USER[:GROUP]`. With the host's tools it must be the sandbox's one user.
    pub user: Option<String>,
    pub is_detached: bool,
    /// The client's own description of the task. A file call that has one outlasts its client, as a program does.
    pub label: Option<String>,
}

/// A message from a supervisor to a client.
#[derive(Serialize, Deserialize)]
pub enum SupervisorReply {
    /// The sandbox's walls are in place. This always comes before any output.
    Started(Started),
    /// The guest has reported something about the client's command.
    Report(Report),
    Finished(Summary),
    Carried(CarriedSecrets),
    /// Nothing was started, or done.
    Failed(Error),
    /// Another client has attached to the command.
    Detached,
    /// The idle sandbox is behind the host, and a restart would bring it up to date.
    Stale,
    Status(Box<Status>),
    Done,
    /// A note to show the user, if it will not land in a program's screen.
    Note(String),
    /// The id of the command's process, for a task that has a label.
    Spawned(u32),
    Commands(Vec<CommandStatus>),
    /// This many sockets come with the message: one for IPv4, and then one for IPv6.
    Sockets(usize),
    /// The parent has taken the child on. It gives the child's share, its limit on disk, and the parent's policy.
    Adopted(LimitShare, u64, SerializedPolicy),
    /// The parent has a new policy. The child answers with an empty message once that is in force.
    Policy(SerializedPolicy),
    /// The progress of copying a large project, before the start.
    Copying {
        stage: BaselineStage,
        done: u64,
        total: u64,
    },
    /// A sync has ended. The report has the first few thousand paths, and the numbers say how many were brought and
    /// kept in all.
    Synced(SyncReport, (usize, usize)),
    /// The address that the agent of `gabion login` wants the user's browser to open.
    SignInPage(String),
    /// The new rules need a CA, and the sandbox was started without one.
    NeedsAuthority,
}

/// What the user is told when a command starts.
///
/// Paths are relative to the project, and escaped. A pair of a list and a number has the first few items, and how many
/// there are in all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Started {
    pub name: String,
    pub id: String,
    /// The command's number in its sandbox.
    pub command: u32,
    /// The level of Landlock that is in force, which is zero if there is none.
    pub landlock: u8,
    pub limits: Vec<Limit>,
    /// Why a cgroup cannot enforce every limit.
    pub cgroup_obstacle: Option<(Backend, String)>,
    pub hidden: (Vec<String>, usize),
    pub redacted: (Vec<String>, usize),
    pub tracked_secrets: (Vec<String>, usize),
    /// The secrets that were taken out of the project's stashes, reflogs and indexes.
    pub secrets_in_git: (Vec<String>, usize),
    /// Each directory of git's objects that is hidden, with the reason why it could not be searched for secrets.
    pub unsearched_git: Vec<(String, String)>,
    /// The values of `--hide` and `--show` that match nothing, each with its flag.
    pub unmatched_patterns: Vec<String>,
    /// Whether the command's output may set the clipboard.
    pub may_copy: bool,
    /// Secrets that appeared after the start, and that the sandbox can read.
    pub exposed: (Vec<String>, usize),
    /// Whether a restart would show the sandbox commits or applied files that it does not see. This is said only once.
    pub is_behind: bool,
    /// Why the sync before this command did not bring all of the host's edits.
    pub sync_waits_because: Option<String>,
    /// Why the project is too large for a baseline.
    pub not_copied: Option<String>,
    /// The files that the baseline lacks because they kept changing.
    pub left_out: (Vec<String>, usize),
    /// Rules on requests that limit nothing, each with the rule that allows its whole host.
    pub needless_rules: Vec<(String, String)>,
    pub agents: Vec<String>,
    /// The git directory that is shared from outside the project.
    pub outer_git: Option<String>,
    /// Why the sandbox has only the files of what it was started from, and not the processes.
    pub lost_memory: Option<Error>,
}

/// A destination that the gateway has refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocked {
    pub destination: String,
    /// The flag that would allow it, or a command of Gabion's.
    pub remedy: Option<String>,
}

/// What the user is told when a command ends.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    /// The exit status of the command.
    pub code: u8,
    pub signal: Option<u8>,
    pub duration: Duration,
    pub error: Option<Error>,
    pub commands: usize,
    pub hosts_reached: usize,
    /// The first few blocked destinations, and how many there are.
    pub blocked: (Vec<Blocked>, usize),
    /// What the gateway could not do.
    pub troubles: Vec<Error>,
    pub limits_hit: Vec<(Resource, String)>,
    pub changes: ChangeCounts,
    /// How many files of the host were changed through `rw` mounts.
    pub changed_in_mounts: usize,
    /// The first few of the changes that are held back.
    pub held_back: Vec<String>,
    /// Whether the sandbox is kept, as opposed to removed.
    pub kept: bool,
    /// What the sandbox has left outside the project.
    pub left_behind: crate::remains::LeftBehind,
    /// Why the last sync did not bring all of the host's edits.
    pub sync_waits_because: Option<String>,
    /// How much of its standard input the command read, unless the sandbox was killed.
    pub input_read: Option<usize>,
    /// Only a command that has failed or was traced has clues, and only in a sandbox of the user's own.
    pub clues: Option<Box<Clues>>,
}

/// The signs from which the user can be told which wall a command has met.
///
/// The outline describes the host, so no program in a sandbox and no model may be shown it, or anything that follows
/// from it. What the command has done or written is untrusted.
#[derive(Debug, Serialize, Deserialize)]
pub struct Clues {
    pub outline: Outline,
    pub isolation: Isolation,
    /// The command's working directory inside.
    #[serde(with = "raw")]
    pub directory: PathBuf,
    /// The end of the command's standard error, and then the end of its other output.
    pub output: Vec<u8>,
    /// The names of the programs that ran.
    pub programs: BTreeSet<String>,
    /// The ports of the sandbox's own loopback that were tried.
    pub tried_ports: BTreeSet<u16>,
    /// The ports of the host's loopback that the sandbox can reach already, or has published.
    pub ports_in_use: Vec<u16>,
    pub trace: Option<Trace>,
}

/// What a command has looked for, with `--trace`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trace {
    /// The paths inside at which it found nothing, and which are unshared or hidden.
    #[serde(with = "raw::list")]
    pub missing_paths: Vec<PathBuf>,
    /// Whether there were too many paths to keep them all.
    pub is_cut_short: bool,
    pub blocked: Vec<Blocked>,
}

impl Summary {
    /// Records an error of Gabion's own. A command whose record was lost must not look as if all went well.
    pub(crate) fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            self.error = Some(error);
        }
        if self.code == 0 {
            self.code = 125;
        }
    }
}

/// The state of a sandbox that is up.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub started: Time,
    pub paused: bool,
    pub commands: Vec<CommandStatus>,
    pub limits: Vec<Limit>,
    pub usage: Usage,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub publish: Vec<String>,
    pub host_ports: Vec<u16>,
    pub mounts: Vec<String>,
    pub secrets: Vec<String>,
    pub agents: Vec<String>,
    /// Whether a connection with no rule waits for one, as with `--ask`.
    pub asks: bool,
    /// The hosts and ports of the connections that wait for a rule.
    pub waiting: Vec<(String, u16)>,
    /// The first destination that a rule of the operator's could have allowed.
    pub first_blocked: Option<Blocked>,
    /// The names of the secrets that the supervisor has a value for.
    pub(crate) secret_names: Vec<String>,
}

/// A command that is running, or that ended with nobody attached.
#[derive(Serialize, Deserialize)]
pub struct CommandStatus {
    pub id: u32,
    pub pid: u32,
    pub argv: Vec<String>,
    pub started: Time,
    pub has_terminal: bool,
    pub is_attached: bool,
    pub code: Option<u8>,
    pub label: Option<String>,
}

/// What a sandbox uses of its limits.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub memory: u64,
    pub processes: u64,
    /// The number of processes and threads together.
    pub tasks: u64,
    pub cpu: Duration,
}
