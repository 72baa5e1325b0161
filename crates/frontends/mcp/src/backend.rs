//! The interface between the tools and the sandboxes that they work on. `gabion mcp` implements it for the sandboxes that it
//! has made, and `gabion serve` for those of one API key.

use std::time::Duration;

use gabion_audit::Reader;
use gabion_base::Result;
use gabion_engine::sandboxes::StoredSandbox;
use gabion_mcp_protocol::Reply;

/// Something that is done to a sandbox as a whole, as opposed to work inside it. Every name and path in it comes from the
/// model, so the backend must not trust it.
pub enum SandboxAction {
    /// Makes a sandbox, with the files of `snapshot` if one is given. `deny` has network rules that narrow the user's policy.
    Create { snapshot: Option<String>, deny: Vec<String> },
    /// Lists the sandboxes that the model may use.
    List,
    /// Shows what the sandbox has changed, at or under `path` if one is given.
    Diff { sandbox: String, path: Option<String> },
    /// Brings the named sandbox's changes into the user's project.
    Apply(String),
    /// Saves the named sandbox as a new snapshot.
    Snapshot(String),
    /// Puts the sandbox back in the state that the snapshot saved.
    Rollback { sandbox: String, snapshot: String },
    /// Makes a new sandbox with a copy of the named one's files.
    Fork(String),
    /// Ends the named sandbox and deletes its files.
    Remove(String),
    /// Restarts the named sandbox, which is idle and has fallen behind its project. No tool asks for this: it follows when a
    /// supervisor answers that its sandbox is stale.
    CatchUp(String),
}

/// A sandbox that [`Backend::reach`] has found, and that the model may work in.
pub struct ReachedSandbox {
    pub stored: StoredSandbox,
    /// Whether the supervisor may refuse a command because the sandbox has fallen behind its project. A backend that sets this
    /// has to support [`SandboxAction::CatchUp`].
    pub may_be_stale: bool,
}

/// The owner of the sandboxes that the tools work on. Each method checks that the model may use the sandbox that it names.
pub trait Backend: Send + Sync {
    /// Performs the action, and returns the text for the model. If the action makes a sandbox or a snapshot, the first line of
    /// that text is its name.
    fn obey(&self, action: SandboxAction) -> Reply<'_, String>;

    /// Looks a sandbox up, before a command or a file call in it. That work may take as long as `timeout`, so a backend whose
    /// sandboxes expire has to keep this one for at least that long.
    fn reach(&self, sandbox: String, timeout: Duration) -> Reply<'_, ReachedSandbox>;

    /// Opens the sandbox's audit log.
    fn log(&self, sandbox: &str) -> Result<Reader>;
}
