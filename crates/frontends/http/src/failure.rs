//! The API's errors, with the statuses and bodies that the SDKs expect.

use gabion_base::Error;
use hyper::StatusCode;
use rustix::io::Errno;
use serde::Serialize;
use serde_json::Value;

pub type Outcome<T> = Result<T, Failure>;

/// Why a request was refused or has failed, as the client is told.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// The tag of the node to ask instead, in a failure from [`Self::elsewhere`].
    pub node_to_ask: Option<String>,
}

/// The JSON form of a [`Failure`].
#[derive(Serialize)]
pub struct ErrorBody {
    pub code: u16,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), node_to_ask: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn missing(kind: &str, id: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            format!("{kind} '{}' was not found", &id[..id.floor_char_boundary(200)]),
        )
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn too_many(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// Says that a key has used up a quota. `things` is the quota's name, as in the flag `--max-THINGS`.
    pub fn over_quota(things: &str, quota: usize, key: &str) -> Self {
        Self::too_many(format!(
            "this key has its quota of {quota} {things}; remove some, or the operator can raise it: gabion keys set {key} --max-{things} COUNT"
        ))
    }

    pub fn unsupported(what: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("Gabion does not support {what}"))
    }

    pub fn no_route(method: &hyper::Method, path: &str) -> Self {
        Self::unsupported(&format!("{method} {}", &path[..path.floor_char_boundary(200)]))
    }

    /// Says that the sandbox is not running. The SDKs look for these words, with this status.
    pub fn gone() -> Self {
        Self::new(
            StatusCode::BAD_GATEWAY,
            "The sandbox was not found: it is paused, was killed or has timed out",
        )
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// Tells a node's router that nothing was done, and that another node may take the request.
    pub fn not_here(message: impl Into<String>) -> Self {
        Self::new(StatusCode::MISDIRECTED_REQUEST, message)
    }

    /// Like [`Self::not_here`], but names the node to ask instead.
    pub fn elsewhere(node: &str) -> Self {
        Self {
            node_to_ask: Some(node.to_owned()),
            ..Self::not_here(format!("that is now at the node {node}"))
        }
    }

    /// If this is a [`Self::not_here`] failure, returns the tag of the node to ask instead, which may be empty.
    pub fn other_node(&self) -> Option<&str> {
        if self.status != StatusCode::MISDIRECTED_REQUEST {
            return None;
        }
        Some(self.node_to_ask.as_deref().unwrap_or_default())
    }

    /// Rebuilds a failure from the body that [`Self::json`] made on another node or router.
    pub fn from_reply(status: u16, body: &Value) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        Self::new(status, body["message"].as_str().unwrap_or_default())
    }

    pub fn no_space(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INSUFFICIENT_STORAGE, message)
    }

    /// Converts an error that the request is to blame for.
    pub fn from_client_error(error: Error) -> Self {
        Self { status: StatusCode::BAD_REQUEST, ..error.into() }
    }

    /// Converts the error of a file operation on `path`.
    pub fn of_file(errno: Errno, path: &str) -> Self {
        let (status, reason) = match errno {
            Errno::NOENT => (StatusCode::NOT_FOUND, "does not exist"),
            Errno::EXIST => (StatusCode::CONFLICT, "already exists"),
            Errno::ISDIR => (StatusCode::BAD_REQUEST, "is a directory"),
            Errno::NOTDIR => (StatusCode::BAD_REQUEST, "is not a directory, or is below a file"),
            Errno::NXIO => (StatusCode::BAD_REQUEST, "is not a regular file"),
            Errno::TOOBIG => (StatusCode::PAYLOAD_TOO_LARGE, "has too many entries for one call"),
            Errno::MFILE => (
                StatusCode::TOO_MANY_REQUESTS,
                "cannot be watched, as the host has no inotify watch to spare",
            ),
            Errno::OVERFLOW => {
                (StatusCode::TOO_MANY_REQUESTS, "changed too much for the watch, which has ended")
            }
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => {
                (StatusCode::INSUFFICIENT_STORAGE, "does not fit on the disk")
            }
            Errno::ACCESS | Errno::PERM | Errno::ROFS => {
                (StatusCode::FORBIDDEN, "cannot be used so: permission denied")
            }
            _ => return Self::invalid(Error::cannot(&format!("use the path '{path}'"), &errno).message),
        };
        Self::new(status, format!("path '{path}' {reason}"))
    }

    pub fn body(&self) -> ErrorBody {
        ErrorBody { code: self.status.as_u16(), message: self.message.clone() }
    }

    pub fn json(&self) -> Value {
        serde_json::json!(self.body())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = if error.is_out_of_space() {
            StatusCode::INSUFFICIENT_STORAGE
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        match error.fix {
            Some(fix) => Self::new(status, format!("{}; {fix}", error.message)),
            None => Self::new(status, error.message),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.message)
    }
}
