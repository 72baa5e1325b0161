//! `gabion mcp`. The engine has to fork and this process has threads, so it runs the command line for whatever starts,
//! saves or reviews a sandbox. Each gets the flags of whoever started this, and of the model's only more denials.

mod janitor;

use std::ffi::OsString;
use std::mem::discriminant;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gabion_audit::Reader;
use gabion_base::{Context, Error, Result, text};
use gabion_engine::sandboxes::Stored;
use gabion_engine::{Config, Selection};
use gabion_policy::{NetworkRule, WorkspaceMode};
use gabion_store::Store;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::backend::{Backend, Order, Reached, Reply};
use crate::cut::{Ends, ROOM};
use crate::protocol::Handler;
use crate::tools::{Offering, Tools};
use janitor::{Janitor, Made};

const MOST_SNAPSHOTS: usize = 32;
const MOST_DENIALS: usize = 100;

pub struct Options {
    /// What each sandbox gets.
    pub selection: Selection,
    pub may_apply: bool,
    /// The user's own, which the model may use too.
    pub lent: Vec<String>,
    pub most_sandboxes: usize,
}

struct Local {
    store: Store,
    options: Options,
    janitor: Janitor,
    made: Mutex<Vec<Made>>,
}

/// Returns when the client has gone, and the sandboxes have ended.
pub fn serve_stdio(store: Store, options: Options, warn: impl FnOnce(&Config)) -> Result<()> {
    let config = Config::load(&store, &options.selection)?;
    config.check_before_start()?;
    warn(&config);
    let lent = options.lent.iter().map(|name| Stored::open(&store, name)).collect::<Result<Vec<_>>>()?;
    let images = lent.into_iter().filter_map(|stored| Some(stored.record.image?.name));
    let mut images = images.chain(config.settings.image.iter().map(ToString::to_string));
    let offering = Offering {
        may_apply: options.may_apply && (config.mode() == WorkspaceMode::Review || !options.lent.is_empty()),
        has_browser: images.any(|name| Offering::is_workstation(&name)),
        lent: options.lent.clone(),
        settings: config.settings,
    };
    let local = Arc::new(Local { janitor: Janitor::start(&store)?, store, options, made: Mutex::default() });
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().cannot("start the server")?;
    let served = runtime.block_on(Handler::new(Tools { backend: local.clone(), offering }).serve_stdio());
    runtime.shutdown_background();
    local.janitor.finish();
    served
}

async fn ends_of(pipe: Option<impl AsyncRead + Unpin>) -> String {
    let (mut ends, mut piece) = (Ends::new(ROOM - 2000), vec![0; 64 * 1024]);
    if let Some(mut pipe) = pipe {
        while let Ok(length @ 1..) = pipe.read(&mut piece).await {
            ends.push(&piece[..length]);
        }
    }
    ends.into_text("ask for one path")
}

impl Local {
    fn made(&self) -> MutexGuard<'_, Vec<Made>> {
        self.made.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sandboxes(&self) -> Vec<String> {
        let made = self.made();
        let own =
            made.iter().filter_map(|made| if let Made::Sandbox(name) = made { Some(name) } else { None });
        self.options.lent.iter().chain(own).cloned().collect()
    }

    /// The user's other sandboxes are as missing as one that never was.
    fn own(&self, sandbox: String) -> Result<String> {
        let missing = Error::new(format!("there is no sandbox called {}", text::escape(&sandbox)))
            .fix("use list_sandboxes, or create_sandbox");
        Some(sandbox).filter(|name| self.sandboxes().contains(name)).ok_or(missing)
    }

    fn own_snapshot(&self, snapshot: String) -> Result<String> {
        let missing = Error::new(format!("there is no snapshot called {}", text::escape(&snapshot)));
        Some(snapshot).filter(|name| self.made().contains(&Made::Snapshot(name.clone()))).ok_or(missing)
    }

    /// Returns what it has printed, and then what it has said.
    async fn gabion(&self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<String> {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("gabion").args(arguments.into_iter().map(Into::into)).stdin(self.janitor.leash()?);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().cannot("run Gabion")?;
        // A call that is cancelled must not leave an apply or a start half done.
        let finished = tokio::spawn(async move {
            let (printed, said) = tokio::join!(ends_of(child.stdout.take()), ends_of(child.stderr.take()));
            (child.wait().await, printed + &said)
        });
        match finished.await.cannot("run Gabion")? {
            (Ok(status), text) if status.success() => Ok(text),
            (_, text) => Err(Error::new(text.trim_end())),
        }
    }

    /// The janitor hears of it first, so that no kill can leave it behind. `make` gets its name.
    async fn make(
        &self,
        kind: fn(String) -> Made,
        make: impl FnOnce(&str) -> Vec<OsString>,
    ) -> Result<String> {
        let unique = gabion_base::digest(gabion_store::unique().as_bytes());
        let (name, made) = (format!("mcp-{}", &unique[..8]), kind(format!("mcp-{}", &unique[..8])));
        {
            let mut all = self.made();
            let alike = all.iter().filter(|other| discriminant(*other) == discriminant(&made)).count();
            match made {
                Made::Sandbox(_) if alike >= self.options.most_sandboxes => {
                    return Err(
                        Error::new(format!("the limit on sandboxes is {alike}")).fix("use remove_sandbox")
                    );
                }
                Made::Snapshot(_) if alike >= MOST_SNAPSHOTS => {
                    return Err(Error::new(format!("there are {alike} snapshots, which is the limit")));
                }
                _ => all.push(made.clone()),
            }
        }
        self.janitor.note(&made)?;
        let said =
            self.gabion(make(&name)).await.inspect_err(|_| self.made().retain(|other| *other != made))?;
        // What it says of a snapshot is about the command line.
        Ok(if matches!(made, Made::Snapshot(_)) { name } else { said })
    }

    fn creation(&self, name: &str, snapshot: Option<String>, deny: &[String]) -> Vec<OsString> {
        let Selection { workspace, flags, .. } = &self.options.selection;
        let flag = |(key, value): &(gabion_policy::Key, String)| match key.is_switch() {
            true => format!("--{}", key.name()),
            false => format!("--{}={value}", key.name()),
        };
        let words = ["create".to_owned(), format!("--name={name}")].into_iter().chain(flags.iter().map(flag));
        let words = words.chain(snapshot.map(|snapshot| format!("--snapshot={snapshot}")));
        let words = words.chain(deny.iter().map(|rule| format!("--deny={rule}"))).map(OsString::from);
        words.chain(workspace.iter().flat_map(|path| ["--workspace".into(), path.into()])).collect()
    }

    async fn perform(&self, order: Order) -> Result<String> {
        let words = |words: &[&str]| words.iter().map(OsString::from).collect::<Vec<_>>();
        match order {
            Order::Create { snapshot, deny } => {
                (deny.len() <= MOST_DENIALS)
                    .then_some(())
                    .ok_or_else(|| Error::new("deny has over 100 rules"))?;
                deny.iter().try_for_each(|rule| NetworkRule::parse(rule).map(drop))?;
                let snapshot = snapshot.map(|snapshot| self.own_snapshot(snapshot)).transpose()?;
                self.make(Made::Sandbox, |name| self.creation(name, snapshot, &deny)).await
            }
            Order::List => {
                let found = self.sandboxes().into_iter().filter_map(|name| Stored::find(&self.store, &name));
                Ok(found
                    .map(|stored| format!("{} {}\n", stored.sandbox.name, stored.state().name()))
                    .collect())
            }
            Order::Diff { sandbox, path } => {
                let stored = Stored::open(&self.store, &self.own(sandbox)?)?;
                let inside = if stored.record.image.is_some() {
                    Path::new("/workspace")
                } else {
                    &stored.record.workspace
                };
                let path = path
                    .as_deref()
                    .map(Path::new)
                    .map(|path| stored.record.workspace.join(path.strip_prefix(inside).unwrap_or(path)));
                self.gabion(
                    words(&["diff", &stored.sandbox.name, "--"]).into_iter().chain(path.map(Into::into)),
                )
                .await
            }
            Order::Apply(sandbox) => self.gabion(["apply", &self.own(sandbox)?]).await,
            Order::Snapshot(sandbox) => {
                let sandbox = self.own(sandbox)?;
                self.make(Made::Snapshot, |name| words(&["snapshot", &sandbox, name])).await
            }
            Order::Rollback { sandbox, snapshot } => {
                self.gabion(["rollback", "--force", &self.own(sandbox)?, &self.own_snapshot(snapshot)?]).await
            }
            // A fork would have that sandbox's flags, and not the ceiling.
            Order::Fork(sandbox) if self.options.lent.contains(&sandbox) => {
                Err(Error::new(format!("{sandbox} is the user's, who alone can fork it"))
                    .fix("use snapshot, and give that to create_sandbox"))
            }
            Order::Fork(sandbox) => {
                let sandbox = self.own(sandbox)?;
                self.make(Made::Sandbox, |name| words(&["fork", &sandbox, "--name", name])).await
            }
            Order::Remove(sandbox) if self.options.lent.contains(&sandbox) => {
                Err(Error::new(format!("{sandbox} is the user's, who alone can remove it")))
            }
            Order::Remove(sandbox) => {
                let sandbox = self.own(sandbox)?;
                if self.store.has_sandbox(&sandbox) {
                    self.gabion(["rm", "--force", &sandbox]).await?;
                }
                self.made().retain(|made| *made != Made::Sandbox(sandbox.clone()));
                Ok(format!("removed {sandbox}"))
            }
            // The restart comes before the command, whether or not the sandbox has one of that name.
            Order::CatchUp(sandbox) => {
                Ok(self.gabion(["exec", "--quiet", &sandbox, "--", "true"]).await.unwrap_or_default())
            }
        }
    }
}

impl Backend for Local {
    fn obey(&self, order: Order) -> Reply<'_, String> {
        Box::pin(self.perform(order))
    }

    fn reach(&self, sandbox: String, _: Duration) -> Reply<'_, Reached> {
        Box::pin(async {
            Ok(Reached { stored: Stored::open(&self.store, &self.own(sandbox)?)?, may_be_stale: true })
        })
    }

    fn log(&self, sandbox: &str) -> Result<Reader> {
        let stored = Stored::open(&self.store, &self.own(sandbox.to_owned())?)?;
        Reader::open(&self.store.log_path(&stored.record.id, sandbox)).cannot("read the audit log")
    }
}
