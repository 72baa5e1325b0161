//! The API of `envd`, E2B's agent inside a sandbox: commands and files. Here the server answers it, through the
//! supervisor, so a sandbox runs no daemon and holds no token.

mod calls;
mod feed;
mod files;
mod filesystem;
mod multipart;
mod process;
mod rpc;

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use gabion_base::ErrorKind;
use gabion_base::ids::IdMap;
use gabion_engine::sandboxes::State;
use gabion_http::{Failure, Outcome, Reply, Request, Response};
use gabion_protocol::key::tokens_match;
use hyper::{Method, StatusCode};

use crate::served::ServedSandbox;
use crate::server::Server;

pub use files::{FILE_PARAMETERS, signer};

/// Answers a request to `envd`. One without a sandbox's `id` can only be a signed URL.
pub async fn answer(server: &Arc<Server>, id: Option<&str>, request: &mut Request) -> Outcome<Response> {
    let path = request.head.uri.path().to_owned();
    match (&request.head.method, path.as_str(), id) {
        (&Method::GET | &Method::POST, "/files", _) => files::answer(server, id, request).await,
        (&Method::GET, "/health", Some(id)) => {
            if admit(server, id, request).await?.state != State::Running {
                return Err(Failure::gone());
            }
            Ok(Reply::no_content().into())
        }
        (&Method::POST, _, Some(id))
            if path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/") =>
        {
            let is_stream =
                request.header("content-type").is_some_and(|kind| kind.starts_with("application/connect+"));
            match answer_rpc(server, id, &path, request).await {
                Err(failure) if failure.status != StatusCode::BAD_GATEWAY => {
                    request.drain().await;
                    Ok(rpc::refusal(&failure, is_stream))
                }
                answered => answered,
            }
        }
        (method, ..) => Err(Failure::no_route(method, &path)),
    }
}

/// Checks the sandbox's access token, and returns the sandbox.
async fn admit(server: &Server, id: &str, request: &mut Request) -> Outcome<ServedSandbox> {
    let (served, key) = ServedSandbox::find_with_key(server, id).await?;
    if !tokens_match(request.header("x-access-token").unwrap_or_default(), &key.derive_token("envd", id)) {
        return Err(Failure::unauthenticated("the access token is missing, or is not this sandbox's"));
    }
    request.admit(&server.bodies, &key.name)?;
    Ok(served)
}

/// Returns the user that a request names by HTTP's Basic authentication.
fn requested_user(request: &Request) -> Outcome<Option<String>> {
    let Some(encoded) = request.header("authorization").and_then(|value| value.strip_prefix("Basic ")) else {
        return Ok(None);
    };
    let login = STANDARD_PAD_INDIFFERENT.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let login = login.ok_or_else(|| Failure::unauthenticated("the user is malformed"))?;
    Ok(login.split(':').next().map(str::to_owned))
}

async fn answer_rpc(server: &Arc<Server>, id: &str, path: &str, request: &mut Request) -> Outcome<Response> {
    let served = admit(server, id, request).await?.ensure_running(server).await?;
    rpc::check_codec(request)?;
    let user = served.user(requested_user(request)?.as_deref());
    match path[1..].split_once('/') {
        Some(("process.Process", method)) => process::answer(served, user, method, request).await,
        other => filesystem::answer(served, user, other.unwrap_or_default().1, request).await,
    }
}

impl ServedSandbox {
    /// Returns the user to run as, or `None` for the sandbox's own. A sandbox with a single id, as in a light tier,
    /// has no other user, and that id stands for root too.
    fn user(&self, asked: Option<&str>) -> Option<String> {
        let image = self.stored.record.image.as_ref();
        let (own, has_single_id) =
            image.map_or(("user", true), |base| (&base.user, base.map == IdMap::Single));
        let is_own = |name: &str| name.is_empty() || name == own || (name == "root" && has_single_id);
        asked.filter(|name| !is_own(name)).map(str::to_owned)
    }
}

/// Converts the error of a job that could not be started.
fn refusal(error: gabion_base::Error) -> Failure {
    match error.kind {
        ErrorKind::UnknownUser => Failure::unauthenticated(error.message),
        ErrorKind::BadDirectory | ErrorKind::Unsupported => Failure::invalid(error.message),
        ErrorKind::TooMany => Failure::too_many(error.message),
        ErrorKind::NotRunning => Failure::gone(),
        _ => error.into(),
    }
}
