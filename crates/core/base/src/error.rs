//! The one error type, which says what failed, on what, and how to fix it.

use std::any::Any;
use std::fmt;
use std::io;
use std::path::Path;

use rustix::io::Errno;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub type Result<T> = std::result::Result<T, Error>;

/// It is plain data, so that it can cross a process boundary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// What the user can do about it.
    pub fix: Option<String>,
}

/// What a caller matches on, so that none has to read a message. Guests send these by number, so new ones go at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    #[default]
    Other,
    /// The sandbox cannot run anything as the user that was asked for.
    UnknownUser,
    /// The command's working directory cannot be entered.
    BadDirectory,
    /// The sandbox's tier lacks what was asked for.
    Unsupported,
    /// The sandbox has as many commands or clients as it may have.
    TooMany,
    /// The sandbox is paused, or was stopped while it was at work.
    NotRunning,
    CommandEnded,
    /// The command's standard input is closed.
    InputClosed,
    /// The change needs a restart, and the sandbox is at work.
    NeedsRestart,
    /// gVisor or the microVM has ended.
    KernelEnded,
    /// gVisor or the microVM has ended, and said that a file is missing.
    KernelLacksFile,
    /// A server's certificate could not be verified.
    UntrustedCertificate,
    /// A server answered a TLS hello with something that is not TLS.
    NotTls,
    /// A disk is full, or the quota on it is used up.
    OutOfSpace,
    /// A server took the connection, and it ended before the reply came.
    ConnectionBroken,
}

/// An error as JSON has it. The kind is internal, and is left out.
#[derive(Serialize, Deserialize)]
struct Readable {
    message: String,
    fix: Option<String>,
}

/// What follows an error's message on a channel. The first two variants are encoded as an `Option<String>` is, which is
/// what a guest in the saved memory of release 0.1.0 sends.
#[derive(Serialize, Deserialize)]
enum Details {
    None,
    Fix(String),
    WithKind(ErrorKind, Option<String>),
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let Self { kind, message, fix } = self.clone();
        if serializer.is_human_readable() {
            return Readable { message, fix }.serialize(serializer);
        }
        let details = match (kind, fix) {
            (ErrorKind::Other, None) => Details::None,
            (ErrorKind::Other, Some(fix)) => Details::Fix(fix),
            (kind, fix) => Details::WithKind(kind, fix),
        };
        (message, details).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let Readable { message, fix } = Readable::deserialize(deserializer)?;
            return Ok(Self { kind: ErrorKind::Other, message, fix });
        }
        let (message, details) = <(String, Details)>::deserialize(deserializer)?;
        Ok(match details {
            Details::None => Self::new(message),
            Details::Fix(fix) => Self::new(message).fix(fix),
            Details::WithKind(kind, fix) => Self { kind, message, fix },
        })
    }
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Other, message: message.into(), fix: None }
    }

    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Returns "cannot ACTION: CAUSE". The number of a system error is left out of the message, and decides the kind.
    ///
    /// That number is taken from the end of the cause's text, where `std` puts it, because libraries wrap an `io::Error` in
    /// types of their own.
    pub fn cannot(action: &str, cause: &dyn fmt::Display) -> Self {
        let cause = cause.to_string();
        let (text, rest) = cause.rsplit_once(" (os error ").unwrap_or((&cause, ""));
        let number = rest.split_once(')').and_then(|(number, _)| number.parse::<i32>().ok());
        let is_full = [Errno::NOSPC, Errno::DQUOT].iter().any(|errno| number == Some(errno.raw_os_error()));
        let kind = if is_full { ErrorKind::OutOfSpace } else { ErrorKind::Other };
        Self::new(format!("cannot {action}: {text}")).with_kind(kind)
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn is_out_of_space(&self) -> bool {
        self.kind == ErrorKind::OutOfSpace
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

/// Like [`Error::cannot`], but also keeps a full disk as the kind if the cause is an [`Error`], or an `io::Error` around one.
fn with_cause(action: &str, cause: &(impl fmt::Display + Any)) -> Error {
    let error = Error::cannot(action, cause);
    let cause: &dyn Any = cause;
    let inner = match cause.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().and_then(|inner| inner.downcast_ref::<Error>()),
        None => cause.downcast_ref::<Error>(),
    };
    if inner.is_some_and(Error::is_out_of_space) {
        return error.with_kind(ErrorKind::OutOfSpace);
    }
    error
}

impl<T, E: fmt::Display + Any> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: &str) -> Result<T> {
        self.map_err(|cause| with_cause(action, &cause))
    }

    fn cannot_on(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| with_cause(&format!("{action} {}", crate::text::path(path.as_ref())), &cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_known_by_its_number_through_any_context() {
        let full = Err::<(), _>(Errno::NOSPC).cannot("write").unwrap_err();
        assert_eq!(full.message, "cannot write: No space left on device");
        assert!(full.is_out_of_space());
        assert!(Err::<(), _>(io::Error::from(Errno::DQUOT)).cannot("write").unwrap_err().is_out_of_space());
        assert!(Err::<(), _>(full.clone()).cannot("save").unwrap_err().is_out_of_space());
        assert!(Err::<(), _>(io::Error::other(full)).cannot("save").unwrap_err().is_out_of_space());
        let missing = Err::<(), _>(Errno::NOENT).cannot_on("read", "No space left on device");
        assert!(!missing.unwrap_err().is_out_of_space());
    }

    #[test]
    fn the_kind_crosses_a_channel_and_an_error_without_one_is_a_message_and_an_option() {
        let error = Error::new("box is paused").with_kind(ErrorKind::NotRunning).fix("resume it");
        assert_eq!(postcard::from_bytes::<Error>(&postcard::to_stdvec(&error).unwrap()).unwrap(), error);
        for fix in [None, Some("try again".to_owned())] {
            let sent = postcard::to_stdvec(&("it failed", &fix)).unwrap();
            assert_eq!(
                postcard::from_bytes::<Error>(&sent).unwrap(),
                Error { fix, ..Error::new("it failed") }
            );
        }
    }
}
