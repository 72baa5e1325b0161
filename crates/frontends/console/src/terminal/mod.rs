//! The page's terminals: at most one shell for each sandbox. The terminal is emulated here,
//! so the page gets text and colours, and never an escape sequence.

mod frame;
mod session;
mod shell;

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex};

use gabion_base::{Context, Error, Result, lock};
use serde::Deserialize;
use serde_json::Value;

use session::Session;

pub use shell::Target;

const MAX_TERMINALS: usize = 16;

#[derive(Clone, Copy, Deserialize)]
pub struct Size {
    rows: u16,
    columns: u16,
}

impl Size {
    /// Returns the rows and the columns, each brought within its limits.
    fn bounded(self) -> (NonZeroU16, NonZeroU16) {
        let within = |value: u16, max: u16| NonZeroU16::MIN.saturating_add(value.clamp(4, max) - 1);
        (within(self.rows, 200), within(self.columns, 500))
    }
}

/// The page's request for what a terminal shows.
#[derive(Deserialize)]
pub struct ScreenRequest {
    /// The version of the screen that the page has. If it is set, the reply waits until the screen has changed.
    after: Option<u64>,
    /// How many lines to scroll back.
    #[serde(default)]
    back: usize,
}

#[derive(Deserialize)]
pub struct Keys {
    text: String,
}

/// The open terminals, by their sandboxes' ids. They outlast a reload of the page.
#[derive(Default)]
pub struct Terminals(Mutex<HashMap<String, Arc<Session>>>);

impl Terminals {
    /// Starts a shell in the sandbox, unless the one that was started before is still running.
    pub fn open(&self, id: &str, target: Target, size: Size) -> Result<Value> {
        let mut sessions = lock(&self.0);
        sessions.retain(|_, session| !session.has_ended());
        if !sessions.contains_key(id) {
            if sessions.len() >= MAX_TERMINALS {
                return Err(Error::new(format!("the console has {MAX_TERMINALS} terminals open"))
                    .fix("leave one with `exit`"));
            }
            sessions.insert(id.to_owned(), Session::start(target, size).cannot("open a terminal")?);
        }
        Ok(Value::Null)
    }

    pub fn close(&self, id: &str) -> Value {
        if let Some(session) = lock(&self.0).get(id) {
            session.hang_up();
        }
        Value::Null
    }

    /// Returns what the sandbox's terminal shows, or null if it has none.
    pub fn screen(&self, id: &str, request: &ScreenRequest) -> Value {
        match self.find(id) {
            Ok(session) => session.screen(request),
            Err(_) => Value::Null,
        }
    }

    pub fn type_keys(&self, id: &str, keys: &Keys) -> Result<Value> {
        self.find(id)?.type_keys(keys.text.as_bytes()).cannot("type in the terminal")?;
        Ok(Value::Null)
    }

    pub fn resize(&self, id: &str, size: Size) -> Result<Value> {
        self.find(id)?.resize(size).cannot("resize the terminal")?;
        Ok(Value::Null)
    }

    fn find(&self, id: &str) -> Result<Arc<Session>> {
        lock(&self.0)
            .get(id)
            .cloned()
            .ok_or_else(|| Error::new("the terminal is closed").fix("open it again"))
    }
}
