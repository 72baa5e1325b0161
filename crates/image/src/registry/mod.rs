//! One repository of a registry, by the OCI distribution protocol.

mod challenge;
mod credentials;
mod depot;
mod pull;
mod push;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use gabion_base::{Error, Result, text};
use gabion_net::Roots;
use gabion_net::client::{MOST_REDIRECTS, Payload, Reach, Reply, Url, request};
use gabion_policy::image::{Mirror, Registry};

pub use challenge::challenge_parameters;
use credentials::Login;
pub use depot::{Artifact, Depot};

const LARGEST_COMPLAINT: u64 = 64 * 1024;

/// How registries are reached.
pub struct Routes<'a> {
    pub mirrors: &'a [Mirror],
    /// They may speak plain HTTP.
    pub insecure: &'a [Registry],
    /// The CAs in PEM, and in directories.
    pub trusted: (Vec<u8>, Vec<PathBuf>),
}

pub struct Remote {
    registry: Registry,
    repository: String,
    /// What a token has to allow.
    actions: &'static str,
    roots: Roots,
    top: Url,
    login: OnceLock<Result<Option<Login>>>,
    authorization: Mutex<Option<String>>,
}

fn nothing() -> Result<Payload> {
    Ok(Payload::Bytes(Vec::new()))
}

impl Remote {
    fn connect(routes: &Routes<'_>, at: &Mirror, repository: &str, actions: &'static str) -> Result<Self> {
        let (registry, (pem, mut directories)) = (at.registry.clone(), routes.trusted.clone());
        let own = [PathBuf::from("/etc/docker")].into_iter().chain(credentials::docker_directory());
        directories.extend(own.map(|top| top.join("certs.d").join(registry.to_string())));
        let (roots, top) = (Roots::new((pem, directories)), |scheme: &str| {
            Url::parse(&format!("{scheme}://{}/v2/", registry.server()))
        });
        // A server that wants TLS answers 400, or nothing.
        let speaks_plain = |url: &Url| {
            request(&roots, Reach::Anywhere, "GET", url, &[], Payload::Bytes(Vec::new()))
                .is_ok_and(|reply| reply.status != 400 && reply.redirect().is_none())
        };
        let may_be_plain = registry.is_loopback() || routes.insecure.contains(&registry);
        let top = match top("http")? {
            plain if at.is_plain || (may_be_plain && speaks_plain(&plain)) => plain,
            _ => top("https")?,
        };
        let (repository, (login, authorization)) = (format!("{}{repository}", at.prefix), Default::default());
        Ok(Self { registry, repository, actions, roots, top, login, authorization })
    }

    fn url(&self, rest: &str) -> Result<Url> {
        self.top.join(&format!("{}/{rest}", self.repository))
    }

    fn reach(&self, url: &Url) -> Reach<'static> {
        let is_its_own = url.host == self.top.host
            || (self.registry.is_loopback() && url.host.on_this_machine().is_loopback());
        if is_its_own { Reach::Anywhere } else { Reach::Elsewhere }
    }

    fn send(&self, method: &str, url: &Url, headers: &[(&str, String)], payload: Payload) -> Result<Reply> {
        if self.top.is_encrypted && !url.is_encrypted {
            return Err(Error::new(format!("{} leads from HTTPS to {}", self.registry, url.origin()))
                .fix("have its operator correct that"));
        }
        request(&self.roots, self.reach(url), method, url, headers, payload).map_err(|error| {
            let (message, registry) = (&error.message, &self.registry);
            let fix = match message {
                _ if message.contains("certificate") => format!("if it has a CA of its own, name that in SSL_CERT_FILE, or put it in /etc/docker/certs.d/{registry}"),
                _ if message.contains("corrupt message") => format!("if it speaks only plain HTTP, add: --insecure-registry {registry}"),
                _ => "check the image's name, the network and any proxy; a mirror can be given with --registry-mirror".to_owned(),
            };
            error.fix(fix)
        })
    }

    /// Logs in when asked to, and follows redirects. The login goes to the registry itself and nowhere else.
    fn call(
        &self,
        method: &str,
        mut url: Url,
        headers: &[(&str, String)],
        payload: impl Fn() -> Result<Payload>,
    ) -> Result<Reply> {
        let mut has_logged_in = false;
        for _ in 0..=MOST_REDIRECTS {
            let is_own = (&url.host, url.port) == (&self.top.host, self.top.port);
            let held = self.authorization.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let sent: Vec<_> = headers
                .iter()
                .cloned()
                .chain(held.clone().filter(|_| is_own).map(|value| ("authorization", value)))
                .collect();
            let reply = self.send(method, &url, &sent, payload()?)?;
            if let Some(location) = reply.redirect() {
                url = url.join(location)?;
            } else if reply.status == 401 && is_own && !has_logged_in {
                has_logged_in = true;
                let authorization = &mut *self.authorization.lock().unwrap_or_else(PoisonError::into_inner);
                if *authorization == held {
                    *authorization = self.answer(&reply)?;
                }
            } else {
                return Ok(reply);
            }
        }
        Err(Error::new(format!("{} redirects over {MOST_REDIRECTS} times", self.registry)))
    }

    fn login(&self) -> Result<Option<&Login>> {
        self.login
            .get_or_init(|| credentials::find(&self.registry))
            .as_ref()
            .map(Option::as_ref)
            .map_err(Error::clone)
    }

    /// The reply if it is a success, or else what it means.
    fn expect(&self, mut reply: Reply) -> Result<Reply> {
        if (200..300).contains(&reply.status) {
            return Ok(reply);
        }
        let (registry, repository) = (&self.registry, &self.repository);
        let told: serde_json::Value = reply
            .whole(LARGEST_COMPLAINT)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default();
        let words = told["errors"][0]["message"]
            .as_str()
            .map(|words| format!(" ({})", text::escape(words.chars().take(300).collect::<String>())));
        let (words, log_in) = (
            words.unwrap_or_default(),
            format!("log in with `docker login {registry}`, or add it to ~/.docker/config.json"),
        );
        let (message, fix) = match (reply.status, self.login.get().cloned().and_then(Result::ok).flatten()) {
            (429, _) => {
                let seconds =
                    reply.headers("retry-after").next().and_then(|seconds| seconds.parse::<u32>().ok());
                let when = seconds.map_or("later".to_owned(), |seconds| format!("in {seconds} seconds"));
                (
                    format!("{registry} has put a rate limit on you{words}"),
                    format!("try again {when}, log in, or use --registry-mirror"),
                )
            }
            (401 | 403, Some(login)) => (
                format!(
                    "{registry} refused the login of {} for {repository}{words}",
                    text::escape(&login.user)
                ),
                format!("check the name, and the login that {} has", login.source),
            ),
            (401 | 403, None) => (
                format!("{registry} wants a login for {repository}, or has no such repository"),
                format!("check the name, or {log_in}"),
            ),
            (status, _) => (
                format!("{registry} answered {status}{words}"),
                "try again, or check that it is a registry".to_owned(),
            ),
        };
        Err(Error::new(message).fix(fix))
    }
}
