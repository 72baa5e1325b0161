use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// What failed, on what, and how to fix it. Plain text, so that it can cross a process boundary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub message: String,
    pub fix: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), fix: None }
    }

    pub fn cannot(action: &str, cause: &dyn fmt::Display) -> Self {
        let cause = cause.to_string();
        let without_number = cause.rsplit_once(" (os error ").map_or(cause.as_str(), |(text, _)| text);
        Self::new(format!("cannot {action}: {without_number}"))
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Also true of what git says, which is asked to speak English.
    pub fn is_out_of_space(&self) -> bool {
        ["No space left on device", "Disk quota exceeded"].iter().any(|words| self.message.contains(words))
    }

    /// Says where the bad value came from: a flag, or a file and line.
    #[must_use]
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a low-level failure into "cannot ACTION: CAUSE".
pub trait Context<T> {
    fn cannot(self, action: &str) -> Result<T>;
    fn cannot_on(self, action: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::cannot(action, &cause))
    }

    fn cannot_on(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::cannot(&format!("{action} {}", crate::text::path(path.as_ref())), &cause))
    }
}
