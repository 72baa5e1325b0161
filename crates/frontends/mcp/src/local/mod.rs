//! `gabion mcp`: serves the tools over standard I/O, on sandboxes that the engine's workers make for this process. Each sandbox
//! gets the flags that the user gave `gabion mcp`. The model can add only denials to those.

mod janitor;

use std::mem::discriminant;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gabion_audit::Reader;
use gabion_base::{Context, Error, Result, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::operation::{
    ApplyRequest, CreateRequest, DiffRequest, Operation, Outcome, SnapshotRequest,
};
use gabion_engine::sandboxes::StoredSandbox;
use gabion_engine::worker::{Event, Role, Workers};
use gabion_engine::{Config, ProcessRetention, SandboxOptions, report};
use gabion_mcp_protocol::excerpt::{Excerpt, MAX_REPLY_SIZE};
use gabion_mcp_protocol::{Handler, Reply};
use gabion_policy::{Key, NetworkRule, WorkspaceMode};
use gabion_store::Store;

use crate::backend::{Backend, ReachedSandbox, SandboxAction};
use crate::catalogue::ToolOptions;
use crate::tools::Tools;
use janitor::{Creation, Janitor};

const MAX_SNAPSHOTS: usize = 32;
const MAX_DENIALS: usize = 100;

/// What the user has chosen on the command line.
pub struct Options {
    /// The settings that each new sandbox gets.
    pub selection: SandboxOptions,
    pub may_apply: bool,
    /// The user's own sandboxes, which the model may use too.
    pub user_sandboxes: Vec<String>,
    /// The most sandboxes of its own making that the model may have at once.
    pub max_sandboxes: usize,
}

struct LocalBackend {
    store: Store,
    options: Options,
    janitor: Janitor,
    workers: Workers,
    /// The sandboxes and snapshots that the model has made, or is making.
    creations: Mutex<Vec<Creation>>,
}

/// Serves the tools over standard I/O. Returns when the client has gone and the sandboxes have ended.
pub fn serve_stdio(store: Store, options: Options, warn: impl FnOnce(&Config)) -> Result<()> {
    // The workers are forked before settings files and records are read. Those may hold keys, and no sandbox may be a copy of a
    // process that has had them in its memory.
    let janitor = Janitor::start(&store)?;
    let workers = Workers::start(&store, Role::Mcp { input: janitor.clone_socket()? })?;
    let config = Config::load(&store, EXTENSIONS, &options.selection)?;
    config.check_before_start()?;
    warn(&config);
    let mut images = Vec::new();
    for name in &options.user_sandboxes {
        if let Some(image) = StoredSandbox::open(&store, name)?.record.image {
            images.push(image.name);
        }
    }
    if let Some(image) = &config.settings.image {
        images.push(image.to_string());
    }
    let tool_options = ToolOptions {
        may_apply: options.may_apply
            && (config.mode() == WorkspaceMode::Review || !options.user_sandboxes.is_empty()),
        has_browser: images.iter().any(|name| ToolOptions::is_workstation(name)),
        user_sandboxes: options.user_sandboxes.clone(),
        settings: config.settings,
    };
    let local = Arc::new(LocalBackend { store, options, janitor, workers, creations: Mutex::default() });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().cannot("start the server")?;
    let served = runtime.block_on(Handler::new(Tools { backend: local.clone(), tool_options }).serve_stdio());
    runtime.shutdown_background();
    local.workers.close();
    local.janitor.finish();
    served
}

impl LocalBackend {
    fn creations(&self) -> MutexGuard<'_, Vec<Creation>> {
        self.creations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the names of the sandboxes that the user has given the model, and then of those that it has made.
    fn usable_sandboxes(&self) -> Vec<String> {
        let mut names = self.options.user_sandboxes.clone();
        for creation in self.creations().iter() {
            if let Creation::Sandbox(name) = creation {
                names.push(name.clone());
            }
        }
        names
    }

    /// Returns the name if the model may use that sandbox. The user's other sandboxes get the same error as one that does not exist.
    fn check_sandbox(&self, name: String) -> Result<String> {
        if !self.usable_sandboxes().contains(&name) {
            return Err(Error::new(format!("there is no sandbox called {}", text::escape(&name)))
                .fix("use list_sandboxes, or create_sandbox"));
        }
        Ok(name)
    }

    /// Returns the name if the model has made that snapshot.
    fn check_snapshot(&self, name: String) -> Result<String> {
        if !self.creations().contains(&Creation::Snapshot(name.clone())) {
            return Err(Error::new(format!("there is no snapshot called {}", text::escape(&name))));
        }
        Ok(name)
    }

    /// Does the operation, and returns the text for the model: its output, the name of a sandbox that it has made, and its
    /// notices. An error has that text too.
    async fn run(&self, operation: Operation) -> Result<String> {
        let mut output = Excerpt::new(MAX_REPLY_SIZE - 2000);
        let mut notices = Excerpt::new(MAX_REPLY_SIZE - 2000);
        let on_event = |event| match event {
            Event::Output(bytes) => output.push(&bytes),
            Event::Notice(lines) => notices.push(report::format_notice(lines).as_bytes()),
            Event::ImageLog(line) => notices.push(report::format_notice([line]).as_bytes()),
            // No tool builds an image.
            Event::StepStarted(_) | Event::StepFailed(_) => {}
        };
        let mut is_success = true;
        match self.workers.follow(operation, on_event).await {
            Err(error) | Ok(Outcome::Forked { failure: Some(error), .. }) => {
                notices.push(report::format_notice(report::error_lines(&error)).as_bytes());
                is_success = false;
            }
            Ok(Outcome::Created(sandbox)) => output.push(format!("{}\n", sandbox.name).as_bytes()),
            Ok(Outcome::Applied { is_complete }) => is_success = is_complete,
            Ok(_) => {}
        }
        let text = output.into_text("ask for one path") + &notices.into_text("ask for one path");
        if is_success { Ok(text) } else { Err(Error::new(text.trim_end())) }
    }

    /// Chooses a name for something new of this `kind`, within the limits. The janitor hears of it before it exists, so that no
    /// kill can leave it behind.
    fn reserve(&self, kind: fn(String) -> Creation) -> Result<String> {
        let unique = gabion_base::digest(gabion_store::unique_id().as_bytes());
        let name = format!("mcp-{}", &unique[..8]);
        let creation = kind(name.clone());
        let mut creations = self.creations();
        let count = creations.iter().filter(|other| discriminant(*other) == discriminant(&creation)).count();
        match creation {
            Creation::Sandbox(_) if count >= self.options.max_sandboxes => {
                return Err(
                    Error::new(format!("the limit on sandboxes is {count}")).fix("use remove_sandbox")
                );
            }
            Creation::Snapshot(_) if count >= MAX_SNAPSHOTS => {
                return Err(Error::new(format!("there are {count} snapshots, which is the limit")));
            }
            _ => creations.push(creation.clone()),
        }
        drop(creations);
        self.janitor.register(&creation)?;
        Ok(name)
    }

    /// Runs the operation that makes what was reserved, and gives the reservation up if that fails.
    async fn run_reserved(&self, reserved: Creation, operation: Operation) -> Result<String> {
        let result = self.run(operation).await;
        if result.is_err() {
            self.creations().retain(|other| *other != reserved);
        }
        result
    }

    async fn create(&self, snapshot: Option<String>, deny: Vec<String>) -> Result<String> {
        if deny.len() > MAX_DENIALS {
            return Err(Error::new("deny has over 100 rules"));
        }
        let mut request = CreateRequest::with(&self.options.selection);
        for rule in deny {
            NetworkRule::parse(&rule)?;
            request.flags.push((Key::Deny.name().to_owned(), rule));
        }
        if let Some(snapshot) = snapshot {
            request.snapshot = Some(self.check_snapshot(snapshot)?);
        }
        let name = self.reserve(Creation::Sandbox)?;
        request.name = Some(name.clone());
        self.run_reserved(Creation::Sandbox(name), Operation::Create(request)).await
    }

    async fn diff(&self, name: String, path: Option<String>) -> Result<String> {
        let record = StoredSandbox::open(&self.store, &name)?.record;
        let project_inside = if record.image.is_some() { Path::new("/workspace") } else { &record.workspace };
        let mut paths = Vec::new();
        if let Some(path) = path.as_deref().map(Path::new) {
            paths.push(record.workspace.join(path.strip_prefix(project_inside).unwrap_or(path)));
        }
        self.run(Operation::Diff(DiffRequest { name, paths, ..DiffRequest::default() })).await
    }

    /// Returns only the snapshot's name, since the operation's notice is about the command line.
    async fn snapshot(&self, name: String) -> Result<String> {
        let snapshot = self.reserve(Creation::Snapshot)?;
        let request = SnapshotRequest {
            name,
            snapshot: snapshot.clone(),
            with_project: false,
            may_replace: false,
            processes: ProcessRetention::KeptIfPossible,
        };
        self.run_reserved(Creation::Snapshot(snapshot.clone()), Operation::Snapshot(request)).await?;
        Ok(snapshot)
    }

    async fn fork(&self, name: String) -> Result<String> {
        // A fork would have that sandbox's flags, and not those that the user gave `gabion mcp`.
        if self.options.user_sandboxes.contains(&name) {
            return Err(Error::new(format!("{name} is the user's, who alone can fork it"))
                .fix("use snapshot, and give that to create_sandbox"));
        }
        let fork = self.reserve(Creation::Sandbox)?;
        self.run_reserved(
            Creation::Sandbox(fork.clone()),
            Operation::Fork { name, new_names: vec![Some(fork)], lists: true },
        )
        .await
    }

    async fn remove(&self, name: String) -> Result<String> {
        if self.options.user_sandboxes.contains(&name) {
            return Err(Error::new(format!("{name} is the user's, who alone can remove it")));
        }
        if self.store.has_sandbox(&name) {
            self.run(Operation::Remove { name: name.clone(), force: true }).await?;
            self.run(Operation::CollectLayers).await?;
        }
        self.creations().retain(|creation| *creation != Creation::Sandbox(name.clone()));
        Ok(format!("removed {name}"))
    }

    async fn perform(&self, action: SandboxAction) -> Result<String> {
        match action {
            SandboxAction::Create { snapshot, deny } => self.create(snapshot, deny).await,
            SandboxAction::List => {
                let found = self
                    .usable_sandboxes()
                    .into_iter()
                    .filter_map(|name| StoredSandbox::find(&self.store, &name));
                Ok(found
                    .map(|stored| format!("{} {}\n", stored.sandbox.name, stored.state().name()))
                    .collect())
            }
            SandboxAction::Diff { sandbox, path } => self.diff(self.check_sandbox(sandbox)?, path).await,
            SandboxAction::Apply(sandbox) => {
                let request = ApplyRequest { name: self.check_sandbox(sandbox)?, ..ApplyRequest::default() };
                self.run(Operation::Apply(request)).await
            }
            SandboxAction::Snapshot(sandbox) => self.snapshot(self.check_sandbox(sandbox)?).await,
            SandboxAction::Rollback { sandbox, snapshot } => {
                let name = self.check_sandbox(sandbox)?;
                let snapshot = Some(self.check_snapshot(snapshot)?);
                self.run(Operation::Rollback { name, snapshot, force: true }).await
            }
            SandboxAction::Fork(sandbox) => self.fork(self.check_sandbox(sandbox)?).await,
            SandboxAction::Remove(sandbox) => self.remove(self.check_sandbox(sandbox)?).await,
            // If the restart fails, the command that follows says so.
            SandboxAction::CatchUp(name) => {
                Ok(self.run(Operation::CatchUp { name }).await.unwrap_or_default())
            }
        }
    }
}

impl Backend for LocalBackend {
    fn obey(&self, action: SandboxAction) -> Reply<'_, String> {
        Box::pin(self.perform(action))
    }

    fn reach(&self, sandbox: String, _: Duration) -> Reply<'_, ReachedSandbox> {
        Box::pin(async {
            let stored = StoredSandbox::open(&self.store, &self.check_sandbox(sandbox)?)?;
            Ok(ReachedSandbox { stored, may_be_stale: true })
        })
    }

    fn log(&self, sandbox: &str) -> Result<Reader> {
        let stored = StoredSandbox::open(&self.store, &self.check_sandbox(sandbox.to_owned())?)?;
        Reader::open(&self.store.log_path(&stored.record.id, sandbox)).cannot("read the audit log")
    }
}
