//! A client for one repository of a registry, by the OCI distribution protocol.
//!
//! This file sends requests, with their logins and redirects, and explains their failures.

mod artifacts;
mod challenge;
mod credentials;
mod download;
mod pull;
mod push;
mod retry;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use gabion_base::{Error, ErrorKind, Result, text};
use gabion_net::Roots;
use gabion_net::client::{AddressScope, MAX_REDIRECTS, Payload, Reply, Url, request};
use gabion_policy::image::{Mirror, Reference, Registry};
use serde_json::Value;

use crate::Progress;
use crate::format::Descriptor;
pub use artifacts::{Artifact, ArtifactRepository, Deletion};
pub use challenge::challenge_parameters;
use credentials::Login;

const MAX_ERROR_BODY_SIZE: u64 = 64 * 1024;
/// How many layers are pulled or pushed at once.
const PARALLEL_TRANSFERS: usize = 4;

/// How registries are reached.
pub struct RegistrySettings<'a> {
    pub mirrors: &'a [Mirror],
    /// The registries that may speak plain HTTP.
    pub insecure: &'a [Registry],
    /// The trusted CAs: certificates in PEM, and directories with more.
    pub trusted: (Vec<u8>, Vec<PathBuf>),
}

/// One repository at a registry, or at a mirror of that.
struct Repository<'a> {
    registry: Registry,
    name: String,
    /// What a token has to allow, such as `pull,push`.
    actions: &'static str,
    roots: Roots,
    /// The registry's `/v2/`.
    base_url: Url,
    /// The user's login, which is looked for when the registry first asks for one.
    login: OnceLock<Result<Option<Login>>>,
    /// The value of the `Authorization` header for each origin that has asked for one.
    authorizations: Mutex<BTreeMap<String, String>>,
    /// Who is told of a wait for another attempt.
    progress: Option<&'a dyn Progress>,
}

fn no_body() -> Result<Payload> {
    Ok(Payload::Bytes(Vec::new()))
}

/// Returns the image's own registry in the form of a mirror, so that both can be connected to alike.
fn home_registry(name: &Reference) -> Mirror {
    Mirror {
        of: name.registry.clone(),
        registry: name.registry.clone(),
        prefix: String::new(),
        is_plain: false,
    }
}

/// Returns the host's CAs, and those that Docker keeps for this registry.
fn roots_for(settings: &RegistrySettings<'_>, registry: &Registry) -> Roots {
    let (pem, mut directories) = settings.trusted.clone();
    let docker_directories =
        [PathBuf::from("/etc/docker")].into_iter().chain(credentials::docker_directory());
    directories.extend(docker_directories.map(|docker| docker.join("certs.d").join(registry.to_string())));
    Roots::new((pem, directories))
}

/// Tries a plain request. A server that wants TLS answers 400, redirects, or does not answer.
fn speaks_plain_http(roots: &Roots, url: &Url) -> bool {
    let reply = request(roots, AddressScope::Anywhere, "GET", url, &[], Payload::Bytes(Vec::new()));
    reply.is_ok_and(|reply| reply.status != 400 && reply.redirect().is_none())
}

impl<'a> Repository<'a> {
    /// Chooses between HTTPS and plain HTTP. It sends a request only if the registry may speak either.
    fn connect(
        settings: &RegistrySettings<'_>,
        mirror: &Mirror,
        name: &str,
        actions: &'static str,
        progress: Option<&'a dyn Progress>,
    ) -> Result<Self> {
        let registry = mirror.registry.clone();
        let roots = roots_for(settings, &registry);
        let plain_url = Url::parse(&format!("http://{}/v2/", registry.server()))?;
        let may_be_plain = registry.is_loopback() || settings.insecure.contains(&registry);
        let base_url = if mirror.is_plain || (may_be_plain && speaks_plain_http(&roots, &plain_url)) {
            plain_url
        } else {
            Url::parse(&format!("https://{}/v2/", registry.server()))?
        };
        Ok(Self {
            registry,
            name: format!("{}{name}", mirror.prefix),
            actions,
            roots,
            base_url,
            login: OnceLock::new(),
            authorizations: Mutex::default(),
            progress,
        })
    }

    /// Returns the URL of a path within the repository.
    fn url(&self, path: &str) -> Result<Url> {
        self.base_url.join(&format!("{}/{path}", self.name))
    }

    fn manifest_url(&self, tag_or_digest: &str) -> Result<Url> {
        self.url(&format!("manifests/{tag_or_digest}"))
    }

    fn blob_url(&self, blob: &Descriptor) -> Result<Url> {
        self.url(&format!("blobs/{}", blob.digest))
    }

    /// The user named the registry, so it may be anywhere. Any other host was named by a server.
    fn address_scope(&self, url: &Url) -> AddressScope<'static> {
        let is_registry = url.host == self.base_url.host
            || (self.registry.is_loopback() && url.host.with_canonical_loopback().is_loopback());
        if is_registry { AddressScope::Anywhere } else { AddressScope::Elsewhere }
    }

    /// Sends one request as it is, with no login and no redirect.
    fn send_once(
        &self,
        method: &str,
        url: &Url,
        headers: &[(&str, String)],
        payload: Payload,
    ) -> Result<Reply> {
        if self.base_url.is_encrypted && !url.is_encrypted {
            return Err(Error::new(format!("{} leads from HTTPS to {}", self.registry, url.origin()))
                .fix("have its operator correct that"));
        }
        request(&self.roots, self.address_scope(url), method, url, headers, payload)
            .map_err(|error| self.with_connection_advice(error))
    }

    fn with_connection_advice(&self, error: Error) -> Error {
        let registry = &self.registry;
        let fix = match error.kind {
            ErrorKind::UntrustedCertificate => format!(
                "if it has a CA of its own, name that in SSL_CERT_FILE, or put it in /etc/docker/certs.d/{registry}"
            ),
            ErrorKind::NotTls => format!("if it speaks only plain HTTP, add: --insecure-registry {registry}"),
            _ => "check the image's name, the network and any proxy; a mirror can be given with --registry-mirror"
                .to_owned(),
        };
        error.fix(fix)
    }

    /// Sends a request, and tries it again after a transient failure. `make_payload` is called for each attempt.
    fn send(
        &self,
        method: &str,
        url: Url,
        headers: &[(&str, String)],
        make_payload: impl Fn() -> Result<Payload>,
    ) -> Result<Reply> {
        self.with_retries(|| self.send_with_login(method, url.clone(), headers, &make_payload))
    }

    /// Sends a request, follows redirects, and answers one demand for a login from each server on the way.
    fn send_with_login(
        &self,
        method: &str,
        mut url: Url,
        headers: &[(&str, String)],
        make_payload: impl Fn() -> Result<Payload>,
    ) -> Result<Reply> {
        for _ in 0..=MAX_REDIRECTS {
            let send = |authorization: Option<String>| {
                let mut all_headers = headers.to_vec();
                all_headers.extend(authorization.map(|value| ("authorization", value)));
                self.send_once(method, &url, &all_headers, make_payload()?)
            };
            let known = self.lock_authorizations().get(&url.origin()).cloned();
            let mut reply = send(known)?;
            if reply.status == 401
                && let Some(authorization) = self.authorize(&url, &reply)?
            {
                reply = send(Some(authorization))?;
            }
            match reply.redirect() {
                Some(location) => url = url.join(location)?,
                None if reply.status == 401 && !self.is_registry(&url) => {
                    return Err(self.other_server_wants_login(&url));
                }
                None => return Ok(reply),
            }
        }
        Err(Error::new(format!("{} redirects over {MAX_REDIRECTS} times", self.registry)))
    }

    fn is_registry(&self, url: &Url) -> bool {
        url.host == self.base_url.host && url.port == self.base_url.port
    }

    fn other_server_wants_login(&self, url: &Url) -> Error {
        Error::new(format!("{} redirects to {}, which wants a login", self.registry, url.origin()))
            .fix("a login goes only to the registry that you name, so name the image as that server has it")
    }

    /// Answers a reply of 401, and remembers the answer for that server's later requests.
    fn authorize(&self, url: &Url, unauthorized: &Reply) -> Result<Option<String>> {
        let authorization = self.answer_challenge(url, unauthorized)?;
        if let Some(value) = &authorization {
            self.lock_authorizations().insert(url.origin(), value.clone());
        }
        Ok(authorization)
    }

    fn lock_authorizations(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.authorizations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn login(&self) -> Result<Option<&Login>> {
        match self.login.get_or_init(|| credentials::find_login(&self.registry)) {
            Ok(login) => Ok(login.as_ref()),
            Err(error) => Err(error.clone()),
        }
    }

    /// Returns the reply if it is a success, and otherwise an error that says what it means.
    fn check_status(&self, mut reply: Reply) -> Result<Reply> {
        if (200..300).contains(&reply.status) {
            return Ok(reply);
        }
        let Self { registry, name, .. } = self;
        let detail = read_error_detail(&mut reply).unwrap_or_default();
        Err(match (reply.status, self.login.get()) {
            (429, _) => {
                let when = match retry::retry_after(&reply) {
                    Some(wait) => format!("in {} seconds", wait.as_secs()),
                    None => "later".to_owned(),
                };
                Error::new(format!("{registry} has put a rate limit on you{detail}"))
                    .fix(format!("try again {when}, log in, or use --registry-mirror"))
            }
            (401 | 403, Some(Ok(Some(login)))) => {
                let user = text::escape(&login.user);
                Error::new(format!("{registry} refused the login of {user} for {name}{detail}"))
                    .fix(format!("check the name, and the login that {} has", login.source))
            }
            (401 | 403, _) => {
                let log_in =
                    format!("log in with `docker login {registry}`, or add it to ~/.docker/config.json");
                Error::new(format!("{registry} wants a login for {name}, or has no such repository"))
                    .fix(format!("check the name, or {log_in}"))
            }
            (status, _) => Error::new(format!("{registry} answered {status}{detail}"))
                .fix("try again, or check that it is a registry"),
        })
    }
}

/// Returns the registry's own message for a failure, in brackets, ready to follow a sentence.
fn read_error_detail(reply: &mut Reply) -> Option<String> {
    let body: Value = serde_json::from_slice(&reply.read_body(MAX_ERROR_BODY_SIZE).ok()?).ok()?;
    let message: String = body["errors"][0]["message"].as_str()?.chars().take(300).collect();
    Some(format!(" ({})", text::escape(message)))
}
