//! Rules finer than a host: on the method and path of an HTTP request, and on what git does with one.

mod path;
mod syntax;

use std::fmt;
use std::net::IpAddr;

pub use path::RequestPath;
use path::{Pattern, Stance, wildcard};

use crate::host::Host;
use crate::network::NetworkPolicy;
use crate::rule::Rule;

/// Stands for the method of a request that opens a WebSocket, which is no mere `GET`.
pub const WEBSOCKET: &str = "WEBSOCKET";
const FETCH: &str = "git-upload-pack";
const PUSH: &str = "git-receive-pack";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestRule {
    pub(crate) destination: Rule,
    action: Action,
    /// For git, the repository.
    path: Option<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Action {
    /// Any, if there are none.
    Methods(Vec<String>),
    Fetch,
    /// To the refs that the pattern matches.
    Push(Option<String>),
}

/// Where a connection has led.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    /// Unknown behind a proxy.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: RequestPath,
    pub query: Option<String>,
    /// What a push asks for, once its body has been read.
    pub updates: Vec<RefUpdate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefUpdate {
    pub name: String,
    pub is_deletion: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RequestRefusal {
    NoRule,
    Denied(Box<RequestRule>),
    Deletion(String),
    Ref(String),
    /// By a parent.
    Above(Box<RequestRefusal>),
}

impl Request {
    /// Whether a server could take its body for a push.
    pub fn may_be_push(&self) -> bool {
        !self.path.repositories_before(&[PUSH], Stance::Denying).is_empty()
    }

    /// The repository, if this is just how git asks for `service`.
    fn repository_for(&self, service: &str) -> Option<RequestPath> {
        let ending: &[&str] = match (self.method.as_str(), self.query.as_deref()) {
            ("GET", Some(query)) if query.strip_prefix("service=") == Some(service) => &["info", "refs"],
            ("POST", None) => &[service],
            _ => return None,
        };
        self.path.repositories_before(ending, Stance::Allowing).pop()
    }

    /// The repositories for which a server could take it to ask for `service`.
    fn possible_repositories(&self, service: &str) -> Vec<RequestPath> {
        let query = self.query.as_deref().unwrap_or_default();
        let mut endings: Vec<&[&str]> = vec![std::slice::from_ref(&service)];
        // With any other query, a server may start a fetch by the old protocol, which asks for files.
        let is_listing = if service == PUSH {
            percent_encoding::percent_decode_str(query).decode_utf8_lossy().contains(PUSH)
        } else {
            endings.extend([&["git-upload-archive"][..], &["head"], &["packed-refs"]]);
            endings.extend((self.method != "PUT").then_some(&["objects", "*", "*"][..]));
            query.strip_prefix("service=") != Some(PUSH)
        };
        endings.extend(is_listing.then_some(&["info", "refs"][..]));
        endings.iter().flat_map(|ending| self.path.repositories_before(ending, Stance::Denying)).collect()
    }
}

impl RequestRule {
    pub fn destination(&self) -> &Rule {
        &self.destination
    }

    /// Whether it allows all that `other` does. In doubt it does not.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let has_action = match (&self.action, &other.action) {
            (Action::Methods(own), _) if own.is_empty() => {
                self.path.is_none() || matches!(other.action, Action::Methods(_))
            }
            (Action::Methods(own), Action::Methods(theirs)) => {
                !theirs.is_empty() && theirs.iter().all(|method| own.contains(method))
            }
            (Action::Fetch | Action::Push(_), Action::Fetch) => true,
            (Action::Push(own), Action::Push(theirs)) => {
                let [own, theirs] = [own, theirs].map(|refs| refs.as_deref().unwrap_or("*"));
                let is_start = |start: &str| {
                    theirs.starts_with(start) && own.starts_with("refs/") == theirs.starts_with("refs/")
                };
                own == theirs || own.strip_suffix('*').is_some_and(is_start)
            }
            _ => false,
        };
        let has_path = self.path.as_ref().is_none_or(|own| {
            other.path.as_ref().is_some_and(|theirs| {
                let (wide, narrow) = (own.0.to_string(), theirs.0.to_string());
                wide == narrow
                    || wide.strip_suffix("/**").is_some_and(|start| narrow.starts_with(&format!("{start}/")))
                    || (!narrow.contains('*') && own.matches(&theirs.0, Stance::Allowing))
            })
        });
        has_action && has_path && self.destination.contains(&other.destination)
    }

    fn has_path(&self, path: &RequestPath, stance: Stance) -> bool {
        self.path.as_ref().is_none_or(|pattern| pattern.matches(path, stance))
    }

    /// Leaves out a push's refs.
    fn allows(&self, request: &Request) -> bool {
        let serves = |service| {
            request.repository_for(service).is_some_and(|path| self.has_path(&path, Stance::Allowing))
        };
        match &self.action {
            Action::Methods(methods) => {
                let is_it =
                    |known: &String| *known == request.method || (known == "GET" && request.method == "HEAD");
                (methods.is_empty() || methods.iter().any(is_it))
                    && self.has_path(&request.path, Stance::Allowing)
            }
            Action::Fetch => serves(FETCH),
            Action::Push(_) => serves(FETCH) || serves(PUSH),
        }
    }

    fn denies(&self, request: &Request) -> bool {
        let serves = |service| {
            request.possible_repositories(service).iter().any(|path| self.has_path(path, Stance::Denying))
        };
        match &self.action {
            Action::Methods(methods) => {
                let method = request.method.to_ascii_uppercase();
                let is_it = |known: &String| {
                    *known == method || (known == "GET" && ["HEAD", WEBSOCKET].contains(&&*method))
                };
                (methods.is_empty() || methods.iter().any(is_it))
                    && self.has_path(&request.path, Stance::Denying)
            }
            Action::Fetch => serves(FETCH),
            Action::Push(None) => serves(PUSH),
            Action::Push(Some(refs)) => {
                let is_it = |update: &RefUpdate| has_ref(&refs.to_lowercase(), &update.name.to_lowercase());
                serves(PUSH) && request.updates.iter().any(is_it)
            }
        }
    }

    fn allows_update(&self, update: &RefUpdate) -> bool {
        match &self.action {
            Action::Methods(_) => true,
            Action::Fetch => false,
            Action::Push(refs) => {
                !update.is_deletion && has_ref(refs.as_deref().unwrap_or("*"), &update.name)
            }
        }
    }
}

/// As in git's own patterns, a star also stands for slashes.
fn has_ref(pattern: &str, name: &str) -> bool {
    let name = if pattern.starts_with("refs/") { Some(name) } else { name.strip_prefix("refs/heads/") };
    name.is_some_and(|name| wildcard(pattern.as_bytes(), name.as_bytes()))
}

impl NetworkPolicy {
    fn requests_allowed(&self, to: &Destination) -> impl Iterator<Item = &RequestRule> {
        let host = to.host.on_this_machine();
        self.allow_requests.iter().filter(move |rule| rule.destination.allows(&host, to.port))
    }

    /// A denied address is denied under any name.
    fn requests_denied(&self, to: &Destination) -> impl Iterator<Item = &RequestRule> {
        let hosts = [Some(to.host.clone()), to.address.map(Host::from)];
        self.deny_requests.iter().filter(move |rule| {
            hosts.iter().flatten().any(|host| rule.destination.denies(&host.on_this_machine(), to.port))
        })
    }

    pub fn has_request_rules(&self, to: &Destination) -> bool {
        self.chain().any(|own| own.requests_allowed(to).chain(own.requests_denied(to)).next().is_some())
    }

    /// Whether a push has to be read before it can be decided.
    pub fn has_push_rules(&self, to: &Destination) -> bool {
        self.chain()
            .flat_map(|own| own.requests_allowed(to).chain(own.requests_denied(to)))
            .any(|rule| matches!(rule.action, Action::Push(_)))
    }

    /// Whether the gateway has to read the requests on a connection, and so to open its TLS.
    pub fn reads_requests(&self, to: &Destination) -> bool {
        self.has_request_rules(to) || self.guards_credentials(to) || self.headers_for(to).next().is_some()
    }

    /// For a connection that has been allowed.
    pub fn decide_request(&self, to: &Destination, request: &Request) -> Result<(), RequestRefusal> {
        if let Some(rule) = self.requests_denied(to).find(|rule| rule.denies(request)) {
            return Err(RequestRefusal::Denied(Box::new(rule.clone())));
        }
        if let Some(above) = &self.above {
            above.decide_request(to, request).map_err(|refusal| RequestRefusal::Above(Box::new(refusal)))?;
        }
        let is_limited = self.requests_allowed(to).next().is_some();
        if self.allows_outright(&to.host, to.port) || (!is_limited && self.secrets_for(to).next().is_some()) {
            return Ok(());
        }
        let allowing: Vec<_> = self.requests_allowed(to).filter(|rule| rule.allows(request)).collect();
        match request.updates.iter().find(|update| !allowing.iter().any(|rule| rule.allows_update(update))) {
            _ if allowing.is_empty() => Err(RequestRefusal::NoRule),
            Some(update) if update.is_deletion => Err(RequestRefusal::Deletion(update.name.clone())),
            Some(update) => Err(RequestRefusal::Ref(update.name.clone())),
            None => Ok(()),
        }
    }

    /// Each allow rule on requests that limits nothing, with the rule that allows its whole destination.
    pub fn needless_request_rules(&self) -> Vec<(String, String)> {
        let whole = |rule: &RequestRule| self.allow.iter().find(|whole| whole.overlaps(&rule.destination));
        self.allow_requests
            .iter()
            .filter_map(|rule| Some((rule.to_string(), whole(rule)?.to_string())))
            .collect()
    }
}

impl RequestRefusal {
    /// The rule that would lift this refusal, if there is one.
    pub fn remedy(&self, to: &Destination, request: &Request) -> Option<String> {
        let host = Rule::allowing(to.host.clone(), to.port);
        let rule = match (self, request.repository_for(FETCH), request.repository_for(PUSH)) {
            (Self::NoRule, Some(repository), _) => format!("git-fetch {host}{repository}"),
            (Self::NoRule, _, Some(repository)) => format!("git-push {host}{repository}"),
            (Self::NoRule, ..) => format!("{} {host}{}", request.method, request.path),
            (Self::Ref(name), _, Some(repository)) => {
                format!("git-push {host}{repository} {}", name.strip_prefix("refs/heads/").unwrap_or(name))
            }
            _ => return None,
        };
        // The sandbox chose the path, and must not get a wildcard out of that.
        (rule.is_ascii() && !rule.contains('*') && rule.len() <= 200 && RequestRule::parse(&rule).is_ok())
            .then_some(rule)
    }
}

impl fmt::Display for RequestRefusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(out, "no rule allows this request"),
            Self::Denied(rule) => write!(out, "the deny rule `{rule}` covers it"),
            Self::Deletion(name) => write!(out, "a push may not delete {name}"),
            Self::Above(refusal) if matches!(**refusal, Self::Above(_)) => refusal.fmt(out),
            Self::Above(refusal) => write!(out, "for a parent of the sandbox, {refusal}"),
            Self::Ref(name) => write!(out, "no rule allows a push to {name}"),
        }
    }
}
