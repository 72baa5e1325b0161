//! The messages between `gabion` inside a parent and the broker on the host.

use std::ffi::OsString;
use std::path::PathBuf;

use gabion_base::{Error, raw};
use gabion_guest::protocol::Stdio;
use gabion_policy::WorkspaceMode;
use gabion_review::ChildChange;
use gabion_sandbox::messages::Task;
use gabion_store::StoredPath;
use serde::{Deserialize, Serialize};

use crate::operation::{DiffForm, LogRequest};

/// The revision of the messages in this file.
const REVISION: u32 = 1;
/// Each side's first frame. A connection also carries a supervisor's messages, so their version is a part of this one.
pub const VERSION: u32 = (REVISION << 16) | gabion_sandbox::messages::VERSION;

/// The parent's second frame on a connection.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes a child. After [`Reply::Made`], the connection carries the messages of the child's supervisor.
    New(Box<ChildRequest>),
    /// Runs a task in the named child. After [`Reply::Attached`], the connection carries the messages of its supervisor.
    Exec(String, Box<Task>),
    /// Asks for a child's changes. After [`Reply::Offered`], the parent sends `true` if it has applied them.
    Offers(ChangesRequest),
    /// Runs a command that only prints and ends. The last reply is [`Reply::Ended`].
    Command(Command),
    /// Asks where the parent has the project.
    Project,
}

/// A command about the parent's descendants. Each name is as the parent typed it, and the host resolves it.
#[derive(Serialize, Deserialize)]
pub enum Command {
    List {
        is_json: bool,
    },
    Diff(ChildDiffRequest),
    /// Without a name, it shows the log of the latest descendant.
    Log(LogRequest),
    Allow {
        name: String,
        rules: Vec<String>,
    },
    Deny {
        name: String,
        rules: Vec<String>,
    },
    /// `timeout` is as it was typed, so that the host takes no longer one than can be written.
    Stop {
        names: Vec<String>,
        timeout: String,
    },
    Start {
        names: Vec<String>,
    },
    Remove {
        names: Vec<String>,
        force: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct ChildDiffRequest {
    /// The descendant's name. The default is the latest child.
    pub name: Option<String>,
    /// The selected paths, relative to the project.
    #[serde(with = "raw::list")]
    pub paths: Vec<PathBuf>,
    pub shows_ignored: bool,
    pub form: DiffForm,
    pub has_colours: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ChildRequest {
    pub name: Option<String>,
    pub flags: Vec<(String, String)>,
    /// The program and its arguments. It is empty for a lasting child.
    #[serde(with = "raw::list")]
    pub command: Vec<OsString>,
    pub directory: Option<StoredPath>,
    pub stdio: Stdio,
    pub is_input_null: bool,
    pub is_removed_afterwards: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ChangesRequest {
    /// The child's name, which may be left out if there is only one.
    pub name: Option<String>,
    /// The selected paths, relative to the project.
    #[serde(with = "raw::list")]
    pub paths: Vec<PathBuf>,
    /// Whether files that git ignores are wanted too.
    pub has_ignored: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Failed(Error),
    /// The child has started, in this mode.
    Made(WorkspaceMode),
    /// The task has started.
    Attached,
    /// The path at which the parent has the project.
    Project(StoredPath),
    /// One of the child's changes.
    Offer(ChildChange),
    /// All changes have been sent. This has the child's name.
    Offered(String),
    /// The host has recorded the apply. This says whether the child had nothing left, and was removed.
    Settled(bool),
    /// A piece of what a command has for standard output.
    Output(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The lines of a notice or of an error of a command, which are not escaped yet.
    Notice(Vec<String>),
    Ended {
        has_succeeded: bool,
    },
}
