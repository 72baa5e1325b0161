//! The terminal, as the engine's operations see it.

use std::cell::RefCell;

use gabion_base::Result;
use gabion_engine::EXTENSIONS;
use gabion_engine::images::build::Watcher;
use gabion_engine::operation::{self, Activity, Frontend, Operation, Outcome, WriteReport};
use gabion_store::Store;

use crate::progress::{ImageProgress, Meter, StartMeter};
use crate::{ask, pager, say};

pub struct TerminalFrontend {
    /// Long reports go through the user's pager.
    pub uses_pager: bool,
    images: ImageProgress,
    start: RefCell<StartMeter>,
    apply: RefCell<Meter>,
    undo: RefCell<Meter>,
}

impl TerminalFrontend {
    /// A quiet one shows no progress. It still gives notices.
    pub fn new(is_quiet: bool) -> Self {
        Self {
            uses_pager: true,
            images: ImageProgress { is_quiet },
            start: RefCell::new(StartMeter::new(is_quiet)),
            apply: RefCell::new(Meter::new("applying", is_quiet)),
            undo: RefCell::new(Meter::new("undoing", is_quiet)),
        }
    }

    pub fn execute(&self, store: &Store, operation: Operation) -> Result<Outcome> {
        operation::execute(store, EXTENSIONS, operation, self)
    }
}

impl Default for TerminalFrontend {
    fn default() -> Self {
        Self::new(false)
    }
}

/// Does an operation whose outcome says nothing more than that it is done.
pub fn perform(store: &Store, operation: Operation) -> Result<()> {
    TerminalFrontend::default().execute(store, operation)?;
    Ok(())
}

impl Frontend for TerminalFrontend {
    fn notice(&self, lines: Vec<String>) {
        say::lines(lines);
    }

    fn output(&self, may_page: bool, write: WriteReport<'_>) -> Result<()> {
        pager::report(may_page && self.uses_pager, write)
    }

    fn progress(&self, activity: Activity, done: u64, total: u64) {
        match activity {
            Activity::Starting(stage) => self.start.borrow_mut().show(stage, done, total),
            Activity::Applying => self.apply.borrow_mut().show(done, total),
            Activity::Undoing => self.undo.borrow_mut().show(done, total),
        }
    }

    fn confirm(&self, question: &str) -> Option<bool> {
        if ask::is_possible() { Some(ask::confirm(question)) } else { None }
    }

    fn image_watcher(&self) -> &dyn Watcher {
        &self.images
    }
}
