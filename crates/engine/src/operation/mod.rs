//! The way into the engine for creating, starting, stopping, saving and reviewing sandboxes. Work that stays attached to a
//! command, as in `gabion run` and `gabion exec`, talks to the supervisor directly.
//!
//! A front end builds an [`Operation`] and gets an [`Outcome`]. What the operation has to tell the user meanwhile goes
//! through a [`Frontend`]. The command line calls [`execute`] in its own process. An operation forks, so a front end that has
//! threads sends it to [`crate::worker`] instead.
//!
//! To add an operation, give it a variant here and an arm in `dispatch`. If it starts a sandbox and reads nothing that one
//! wrote, also add it to `keeps_callers_limits` below.

mod apply;
mod audit_log;
mod diff;
mod interruption;
mod lifecycle;
mod listing;
mod preparation;
mod review;
mod shown;
mod snapshots;
mod undo;

use std::io::{self, Write};
use std::time::Duration;

use gabion_base::{Error, Result};
use gabion_policy::image::Reference;
use gabion_store::{Service, Store};
use gabion_view::BaselineStage;
use serde::{Deserialize, Serialize};

pub use apply::{Answer, Answers, ApplyOutput, ApplyRequest, MergedFile, Resolution};
pub use audit_log::{LogForm, LogRequest, find_log, is_log_of_project};
pub use diff::{DiffForm, DiffRequest};
pub use interruption::BlockedInterrupts;
pub use lifecycle::{CreateRequest, NewSandbox, check_rules_are_whole};
pub use listing::{SandboxEntry, SandboxInfo, SandboxStats, limits_by_name, measure_usage, show_sandboxes};
pub use preparation::{
    current_directory, follow_moved_projects, paths_in_project, prepare_to_read_sandboxes, recover, take_turn,
};
pub use review::Review;
pub use snapshots::SnapshotRequest;
pub use undo::{UndoJson, UndoRequest};

use crate::report;
use gabion_image_library::build::Watcher;
use gabion_image_library::parcels::ParcelItem;
use gabion_image_library::served as served_images;
use gabion_image_library::template::{self, Recipe, TemplateSource};
use gabion_image_library::{Library, NoProgress};
use gabion_sandbox::config::{Config, Extensions};
use gabion_sandbox::garbage;
use gabion_sandbox::sandboxes::{self, StoredSandbox};
use gabion_sandbox::served::{self, ServedSandboxSpec};

/// Something to be done. Each `name` is that of a sandbox.
#[derive(Serialize, Deserialize, strum::IntoStaticStr)]
pub enum Operation {
    /// Gives [`Outcome::Sandboxes`], with all of them.
    List,
    /// Gives [`Outcome::Stats`], for all that are running.
    Stats,
    /// Starts a new lasting sandbox, and gives [`Outcome::Created`].
    Create(CreateRequest),
    Start {
        name: String,
    },
    /// Gives its processes `grace` to end.
    Stop {
        name: String,
        grace: Duration,
    },
    Pause {
        name: String,
    },
    Resume {
        name: String,
    },
    /// Restarts an idle sandbox that has fallen behind its project.
    CatchUp {
        name: String,
    },
    /// Without `force`, the user has to agree to lose what was not applied.
    Remove {
        name: String,
        force: bool,
    },
    /// Frees the layers that no sandbox, snapshot or image has any more.
    CollectLayers,
    Allow {
        name: String,
        rules: Vec<String>,
    },
    Deny {
        name: String,
        rules: Vec<String>,
    },

    Snapshot(SnapshotRequest),
    /// Throws the sandbox's files away for those of a snapshot, or with none for those that it was created with.
    Rollback {
        name: String,
        snapshot: Option<String>,
        force: bool,
    },
    /// Starts one fork for each of `new_names`, where `None` has a name made up. Gives [`Outcome::Forked`].
    /// With `lists`, each fork's name goes to the front end's output as soon as it has started.
    Fork {
        name: String,
        new_names: Vec<Option<String>>,
        lists: bool,
    },

    /// Writes the sandbox's changes to the front end's output.
    Diff(DiffRequest),
    /// Writes the sandbox's audit log to the front end's output.
    Log(LogRequest),
    /// Gives [`Outcome::Review`].
    Review {
        name: String,
    },
    /// Gives [`Outcome::Applied`].
    Apply(ApplyRequest),
    /// Gives [`Outcome::Undone`].
    Undo(UndoRequest),

    /// Starts a sandbox of `gabion serve`, from a snapshot or else from the image that its flags name.
    CreateServed {
        order: ServedSandboxSpec,
        snapshot: Option<String>,
    },
    /// Ends a served sandbox's processes, and starts it with the order's settings.
    RebootServed(ServedSandboxSpec),
    /// Changes what a client has asked of a served sandbox. Gives [`Outcome::Busy`] if that needs a restart that cannot be had.
    AmendServed {
        name: String,
        service: Service,
    },
    /// Gives [`Outcome::ForkedServed`].
    ForkServed {
        name: String,
        orders: Vec<ServedSandboxSpec>,
    },
    BuildTemplate(Recipe),
    /// Removes the images and snapshots that templates were made of.
    ReleaseTemplates(Vec<TemplateSource>),
    /// Pushes to a cluster's registry.
    Send(Transfer),
    /// Pulls from a cluster's registry.
    Receive(Transfer),
}

/// Something that goes between the nodes of a cluster, through their registry.
#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub cargo: ParcelItem,
    /// Its name in the registry.
    pub reference: String,
    /// The server's flags, which say how registries are reached.
    pub flags: Vec<(String, String)>,
}

/// What an operation that did not fail has come to.
#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Sandboxes(Vec<SandboxEntry>),
    Stats(Vec<SandboxStats>),
    Created(NewSandbox),
    /// The forks that started, and the failure that stopped the rest.
    Forked {
        started: Vec<NewSandbox>,
        failure: Option<Error>,
    },
    Review(Review),
    /// An apply is not complete if it met a conflict, or had to refuse something that was asked for.
    Applied {
        is_complete: bool,
    },
    Undone(UndoJson),
    /// The sandbox would have to be restarted, and is at work.
    Busy,
    /// For each order, why it failed, if it did.
    ForkedServed(Vec<Option<Error>>),
}

impl Outcome {
    /// The error for a front end that has got the outcome of another operation than its own.
    pub fn unexpected() -> Error {
        Error::new("the engine answered another operation than the one that was asked for")
    }
}

/// Long work, whose progress may be shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Starting(BaselineStage),
    Applying,
    Undoing,
}

/// Writes a report, which may be too long to hold in memory.
pub type WriteReport<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// How an operation reaches the user while it runs.
pub trait Frontend {
    /// Tells the user something in Gabion's own words. The lines belong together, and may hold a sandbox's unescaped text.
    fn notice(&self, lines: Vec<String>);

    /// Delivers what the user asked to see, such as a diff. `may_page` is set if it suits a pager.
    fn output(&self, may_page: bool, write: WriteReport<'_>) -> Result<()>;

    /// Is told how many of how many steps are done. The activity is over when `done` reaches `total`.
    fn progress(&self, activity: Activity, done: u64, total: u64);

    /// Asks the user a question that has yes or no for an answer. Returns `None` if nobody can be asked.
    fn confirm(&self, question: &str) -> Option<bool>;

    /// Hears of the pulls and the builds of images.
    fn image_watcher(&self) -> &dyn Watcher;

    /// Tells the user of an error that does not end the operation.
    fn warn(&self, error: &Error) {
        self.notice(report::error_lines(error));
    }
}

/// Does the operation in this process, which must have only one thread.
pub fn execute(
    store: &Store,
    extensions: &'static dyn Extensions,
    operation: Operation,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    let kind: &str = (&operation).into();
    log::debug!("{kind} begins");
    let outcome = dispatch(store, extensions, operation, frontend);
    match &outcome {
        Ok(_) => log::debug!("{kind} is done"),
        Err(error) => log::debug!("{kind} failed: {error}"),
    }
    outcome
}

fn dispatch(
    store: &Store,
    extensions: &'static dyn Extensions,
    operation: Operation,
    frontend: &dyn Frontend,
) -> Result<Outcome> {
    match operation {
        Operation::List => return Ok(Outcome::Sandboxes(listing::list_all(store))),
        Operation::Stats => return Ok(Outcome::Stats(listing::stats_of_running(store))),
        Operation::Create(request) => {
            return lifecycle::create(store, extensions, request, frontend).map(Outcome::Created);
        }
        Operation::Start { name } => lifecycle::start(store, extensions, &name, frontend)?,
        Operation::Stop { name, grace } => sandboxes::stop(store, &name, grace)?,
        Operation::Pause { name } => StoredSandbox::open(store, &name)?.set_paused(true)?,
        Operation::Resume { name } => StoredSandbox::open(store, &name)?.set_paused(false)?,
        Operation::CatchUp { name } => {
            if let Some(config) = StoredSandbox::open(store, &name)?.catch_up(extensions)? {
                lifecycle::warn_of_settings(&config, frontend);
            }
        }
        Operation::Remove { name, force } => lifecycle::remove(store, &name, force, frontend)?,
        Operation::CollectLayers => {
            garbage::collect_layers(store, extensions);
        }
        Operation::Allow { name, rules } => {
            lifecycle::change_rules(store, extensions, &name, &rules, true, frontend)?
        }
        Operation::Deny { name, rules } => {
            lifecycle::change_rules(store, extensions, &name, &rules, false, frontend)?
        }

        Operation::Snapshot(request) => snapshots::snapshot(store, extensions, &request, frontend)?,
        Operation::Rollback { name, snapshot, force } => {
            snapshots::roll_back(store, extensions, &name, snapshot.as_deref(), force, frontend)?;
        }
        Operation::Fork { name, new_names, lists } => {
            return snapshots::fork(store, extensions, &name, new_names, lists, frontend);
        }

        Operation::Diff(request) => diff::diff(store, &request, frontend)?,
        Operation::Log(request) => audit_log::show(store, &request, frontend)?,
        Operation::Review { name } => {
            return review::review(&StoredSandbox::open(store, &name)?).map(Outcome::Review);
        }
        Operation::Apply(request) => return apply::apply(store, &request, frontend),
        Operation::Undo(request) => return undo::undo(store, &request, frontend).map(Outcome::Undone),

        Operation::CreateServed { order, snapshot } => {
            served_images::create(store, extensions, order, snapshot.as_deref())?
        }
        Operation::RebootServed(order) => {
            StoredSandbox::open(store, &order.name)?.reboot(extensions, order)?
        }
        Operation::AmendServed { name, service } => {
            if !StoredSandbox::open(store, &name)?.amend(extensions, service)? {
                return Ok(Outcome::Busy);
            }
        }
        Operation::ForkServed { name, orders } => {
            let mut source = StoredSandbox::open(store, &name)?;
            return served_images::fork(&mut source, extensions, orders).map(Outcome::ForkedServed);
        }
        Operation::BuildTemplate(recipe) => {
            template::build(store, extensions, &recipe, frontend.image_watcher())?
        }
        Operation::ReleaseTemplates(sources) => template::release(store, extensions, &sources),
        Operation::Send(transfer) => {
            transfer.library(store, extensions)?.send(
                extensions,
                &transfer.cargo,
                &Reference::parse(&transfer.reference)?,
            )?;
        }
        Operation::Receive(transfer) => {
            transfer.library(store, extensions)?.receive(
                extensions,
                transfer.cargo,
                &Reference::parse(&transfer.reference)?,
            )?;
        }
    }
    Ok(Outcome::Done)
}

impl Transfer {
    fn library<'a>(&self, store: &'a Store, extensions: &'static dyn Extensions) -> Result<Library<'a>> {
        let config = Config::load(
            store,
            extensions,
            &served::sandbox_options(store, &self.flags, Service::default())?,
        )?;
        Library::open(store, &config.settings, &NoProgress)
    }
}

impl Operation {
    /// Whether it may start a sandbox, and reads nothing that one wrote. For any other operation, a worker raises its limit on
    /// open files, which a new sandbox would inherit, and enters a user namespace if there are projects.
    pub(crate) fn keeps_callers_limits(&self) -> bool {
        matches!(
            self,
            Self::Create(_)
                | Self::CreateServed { .. }
                | Self::Start { .. }
                | Self::CatchUp { .. }
                | Self::Allow { .. }
                | Self::Deny { .. }
        )
    }
}
