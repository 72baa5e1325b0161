//! The messages between the host and the guest, which travel in the frames of [`gabion_base::channel`].
//!
//! A job is one piece of [`Work`] with all the processes that it starts. The host gives each job a number.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use gabion_base::{Error, raw};
use gabion_jail::{Enforced, OverlayHandle};
use serde::{Deserialize, Serialize};

/// Ctrl-D, which ends a terminal's input.
pub const END_OF_FILE_KEY: u8 = 4;
/// The version of this protocol, which the guest reports in [`FromGuest::Ready`].
pub const VERSION: u32 = 4;
/// The number of the job that a sandbox was started for, if there is one. The sandbox ends with that job.
pub const FIRST_JOB: u32 = 0;
/// How much of one stream the guest sends before the reader must have written some of it out.
pub const OUTPUT_WINDOW: usize = 256 * 1024;
/// Standard input goes a page at a time at first, so that a command takes no more of it than it reads.
pub const FIRST_INPUT_CHUNK: usize = 4096;
/// After this many bytes the command is plainly reading, and input goes in chunks of this size.
pub const BULK_INPUT_CHUNK: usize = 128 * 1024;
/// How much of a command line is recorded.
pub const MAX_ARGUMENT_BYTES: usize = 256 * 1024;
/// An allocation up to this size is no faster than writing, so the guest does not ask the host about the disk
/// limit.
pub const SMALL_ALLOCATION: u64 = 64 * 1024;

/// One of a job's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
    Terminal,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// The terminal that a job is to have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// Which of the three standard streams are the terminal.
    pub streams: [bool; 3],
    pub size: WindowSize,
    /// The host terminal's erase character.
    pub erase: u8,
    /// Whether the host's terminal is in UTF-8 mode.
    pub utf8: bool,
    /// Whether the host's terminal goes on editing lines until the command changes its settings.
    pub shared: bool,
}

/// How a job's standard streams are connected. Those that are not the terminal are pipes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stdio {
    pub terminal: Option<Terminal>,
    /// Whether standard output and error go to one place, in which case one pipe keeps their order.
    pub merged: bool,
}

/// What a job does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// Runs this command line.
    Program(#[serde(with = "raw::list")] Vec<OsString>),
    /// Writes a file or a tree to the job's output, as a [`gabion_base::transfer`].
    Send(#[serde(with = "raw")] PathBuf),
    /// Reads a transfer from the job's input to this path. In a directory it gets the name given, unless that
    /// is empty.
    Receive(#[serde(with = "raw")] PathBuf, #[serde(with = "raw")] OsString),
    /// Answers a file call of the API.
    Call(crate::calls::Call),
}

/// A job that the host asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    /// The variables, each as `NAME=VALUE`. Of two with one name, the later counts.
    #[serde(with = "raw::list")]
    pub environment: Vec<OsString>,
    /// The working directory. It may start with `~`, for the home of `user`.
    #[serde(with = "raw")]
    pub directory: PathBuf,
    pub stdio: Stdio,
    /// The user in an image, as `USER[:GROUP]`. That user's `HOME` counts unless the environment has one.
    pub user: Option<String>,
    /// Whether standard input is the sandbox's `/dev/null`. Some programs take even an empty pipe for
    /// something to read.
    pub is_input_null: bool,
    /// Whether the guest is to report each [`FromGuest::MissingPath`], from this job on.
    ///
    /// A guest that comes back from saved memory ignores fields at the end that it does not know, so new
    /// fields go after this one.
    pub is_traced: bool,
}

/// A loopback port that leads to the host. With an address it does so only at that address, and otherwise at
/// all of them.
pub type HostPort = (Option<IpAddr>, u16);

/// A message to a job from whoever is attached to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    /// The next chunk of standard input. An empty chunk ends the input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Bytes that were typed at the terminal.
    Keys(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The reader has written out this many bytes of the stream, which makes room in the [`OUTPUT_WINDOW`].
    Written(Stream, usize),
    /// The stream's reader has gone, so the command should get SIGPIPE.
    Close(Stream),
    Resize(WindowSize),
    Signal {
        number: i32,
        whole_group: bool,
    },
}

/// A message from a job to whoever is attached to it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The job is ready for the next [`Control::Input`].
    InputTaken,
    /// The job is ready for the next [`Control::Keys`].
    KeysTaken,
    /// The command changed the settings of a shared terminal, and needs every key.
    TerminalWanted,
    /// Job control has stopped the command.
    Stopped,
}

/// A message from the host to the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// This is always the first message. `first` is the [`FIRST_JOB`].
    Begin {
        first: Option<Job>,
        host_ports: Vec<HostPort>,
    },
    /// Starts a job with this number.
    Run(u32, Job),
    Control(u32, Control),
    /// Ends every process that a job started.
    Kill(u32),
    /// Replaces the list of ports that lead to the host.
    HostPorts(Vec<HostPort>),
    /// Stops every process. The answer is [`FromGuest::Paused`].
    Pause,
    Resume,
    /// Asks every process to end.
    Terminate,
    /// Answers `Connect` or `Allocate`, with an errno if it is refused.
    Verdict {
        id: u64,
        refusal: Option<i32>,
    },
    /// Asks for sockets of the sandbox's network, to reach this port with.
    OpenSockets {
        id: u64,
        port: Inbound,
    },
    /// The reply to a [`FromGuest::Question`].
    Answer(SocketAddr, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Saves a paused sandbox that has a kernel of its own. It comes with files for the machine's state and
    /// the relay's.
    Save,
    /// Tells a sandbox with a kernel of its own that a sync has changed these paths.
    Touch(#[serde(with = "raw::list")] Vec<PathBuf>),
}

/// A port inside the sandbox that the host wants to connect to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Inbound {
    pub port: u16,
    /// Whether to connect on loopback. Otherwise the connection goes to the sandbox's own address, which a
    /// server that listens on loopback does not have.
    pub on_loopback: bool,
}

/// The resources that the workload uses, as a kernel of the sandbox's own reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub processes: u64,
    pub tasks: u64,
    pub memory: u64,
    pub has_shared_memory: bool,
    /// Whether memory has run out since the last census.
    pub ran_out_of_memory: bool,
    /// Whether the limit on processes has been reached since the last census.
    pub ran_out_of_processes: bool,
}

/// How a command ended: with an exit code, or by a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Exited(u8),
    Signalled(u8),
}

/// The record of a program that is about to run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Exec {
    pub pid: u32,
    pub parent: u32,
    #[serde(with = "raw")]
    pub program: PathBuf,
    #[serde(with = "raw::list")]
    pub argv: Vec<OsString>,
    /// Whether some arguments were left out.
    pub truncated: bool,
    #[serde(with = "raw")]
    pub directory: PathBuf,
}

/// A message from the guest to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromGuest {
    /// This is always the first message. It comes with the DNS socket, `/proc`, `/dev/shm` and a handle on
    /// each overlay that the host changes. `overlays` says what each of those is.
    Ready {
        version: u32,
        enforced: Enforced,
        overlays: Vec<OverlayHandle>,
    },
    /// The walls could not be built, or the guest cannot go on.
    Broken(Error),
    /// Nothing was started, so nothing more is said of the job.
    Refused {
        job: u32,
        error: Error,
    },
    /// The job's program could not be run. `code` is the exit status for that.
    Failed {
        job: u32,
        code: u8,
        error: Error,
    },
    /// The job's command has its filter, and is about to run as this process.
    Started {
        job: u32,
        pid: u32,
    },
    Exec(Exec),
    Report(u32, Report),
    /// Says whether every process has been stopped.
    Paused(bool),
    /// Asks whether a process may connect to this address. The answer is a [`ToGuest::Verdict`].
    Connect {
        id: u64,
        pid: u32,
        address: SocketAddr,
        blocking: bool,
    },
    /// Comes with the far end of the workload's socket, unless that could not be connected.
    Connected {
        id: u64,
        succeeded: bool,
    },
    /// Asks whether a process may allocate this much disk space. The answer is a [`ToGuest::Verdict`].
    Allocate {
        id: u64,
        bytes: u64,
    },
    /// Answers [`ToGuest::OpenSockets`]. It comes with an IPv4 socket, and then an IPv6 one if `count` is 2.
    /// From another kernel, it comes with one that is connected already, or with none.
    Sockets {
        id: u64,
        count: u8,
    },
    /// The command read `input_read` bytes of its input. What it left running may still write, except after
    /// the first job, whose `orphans` have been killed.
    Exited {
        job: u32,
        status: Status,
        input_read: usize,
        orphans: u64,
    },
    /// Nothing that the job started is left.
    Spent {
        job: u32,
    },
    /// A DNS query from another kernel, whose sockets cannot be handed out.
    Question(SocketAddr, #[serde(with = "serde_bytes")] Vec<u8>),
    Census(Census),
    /// Answers [`ToGuest::Save`].
    Saved(Result<(), Error>),
    /// Asks the same as `Connect`, from a guest that needs no address for a name.
    Dial {
        id: u64,
        pid: u32,
        host: String,
        port: u16,
    },
    /// A process has tried this port of the sandbox's own loopback.
    TriedPort(u16),
    /// A traced process has looked for this path, and found nothing.
    MissingPath(#[serde(with = "raw")] PathBuf),
    /// Says the same as `Exec`, of a 32-bit program. The filter kills such a program at its first system call.
    Exec32Bit(Exec),
}
