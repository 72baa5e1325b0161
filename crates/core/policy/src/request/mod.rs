//! Rules that are finer than a host. They match the method and path of an HTTP request, or the git fetch or
//! push that it makes.

mod path;
mod syntax;

use std::fmt;
use std::net::IpAddr;

pub use path::RequestPath;
use path::{MatchMode, Pattern, wildcard};

use crate::host::Host;
use crate::rule::Rule;

/// The method that rules use for a request that opens a WebSocket, so that allowing `GET` does not allow
/// that.
pub const WEBSOCKET: &str = "WEBSOCKET";
// The services of git's smart HTTP protocol. See gitprotocol-http(5).
const FETCH: &str = "git-upload-pack";
const PUSH: &str = "git-receive-pack";

/// A rule that allows or denies some of the HTTP requests to a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestRule {
    pub(crate) destination: Rule,
    action: Action,
    /// The pattern for the request's path or, for git, for the repository. `None` matches any.
    path: Option<Pattern>,
}

/// What a request has to do to match a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Action {
    /// It uses one of these methods, or any method if the list is empty.
    Methods(Vec<String>),
    /// It is a git fetch.
    Fetch,
    /// It is a git push, to the refs that the pattern matches if there is one.
    Push(Option<String>),
}

/// The server that a connection has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    /// The address that was dialled, which is unknown behind a proxy.
    pub address: Option<IpAddr>,
}

/// The parts of an HTTP request that rules look at.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: RequestPath,
    pub query: Option<String>,
    /// The refs that a git push would change, once its body has been read.
    pub updates: Vec<RefUpdate>,
}

/// One ref that a git push would change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefUpdate {
    pub name: String,
    pub is_deletion: bool,
}

/// Why a request is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RequestRefusal {
    NoRule,
    Denied(Box<RequestRule>),
    /// The push would delete this ref.
    Deletion(String),
    /// No rule allows a push to this ref.
    Ref(String),
    /// The parent's policy refuses the request, for this reason.
    ByParent(Box<RequestRefusal>),
}

impl Request {
    /// Whether a server could take the request's body for a git push.
    pub fn may_be_push(&self) -> bool {
        !self.path.repositories_before(&[PUSH], MatchMode::Denying).is_empty()
    }

    /// Returns the repository, if this request is exactly how git asks for `service`.
    fn repository_for(&self, service: &str) -> Option<RequestPath> {
        let ending: &[&str] = match (self.method.as_str(), self.query.as_deref()) {
            ("GET", Some(query)) if query.strip_prefix("service=") == Some(service) => &["info", "refs"],
            ("POST", None) => &[service],
            _ => return None,
        };
        self.path.repositories_before(ending, MatchMode::Allowing).pop()
    }

    /// Returns every repository for which some server could take this request to ask for `service`.
    fn possible_repositories(&self, service: &str) -> Vec<RequestPath> {
        let query = self.query.as_deref().unwrap_or_default();
        let mut endings: Vec<&[&str]> = vec![std::slice::from_ref(&service)];
        if service == PUSH {
            if percent_encoding::percent_decode_str(query).decode_utf8_lossy().contains(PUSH) {
                endings.push(&["info", "refs"]);
            }
        } else {
            // An archive gives a repository's content too, and so does git's dumb protocol, which asks for files.
            endings.extend([&["git-upload-archive"][..], &["head"], &["packed-refs"]]);
            if self.method != "PUT" {
                endings.push(&["objects", "*", "*"]);
            }
            // With any query but a push's, a server may start a fetch by the dumb protocol.
            if query.strip_prefix("service=") != Some(PUSH) {
                endings.push(&["info", "refs"]);
            }
        }
        endings.iter().flat_map(|ending| self.path.repositories_before(ending, MatchMode::Denying)).collect()
    }
}

impl RequestRule {
    pub fn destination(&self) -> &Rule {
        &self.destination
    }

    pub(crate) fn is_for_push(&self) -> bool {
        matches!(self.action, Action::Push(_))
    }

    /// Whether this rule allows everything that `other` does. Where that is in doubt, the answer is no.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.contains_action_of(other)
            && self.contains_path_of(other)
            && self.destination.contains(&other.destination)
    }

    fn contains_action_of(&self, other: &Self) -> bool {
        match (&self.action, &other.action) {
            // A git rule's path is a repository and not a request's path, so the two cannot be compared.
            (Action::Methods(ours), _) if ours.is_empty() => {
                self.path.is_none() || matches!(other.action, Action::Methods(_))
            }
            (Action::Methods(ours), Action::Methods(theirs)) => {
                !theirs.is_empty() && theirs.iter().all(|method| ours.contains(method))
            }
            (Action::Fetch | Action::Push(_), Action::Fetch) => true,
            (Action::Push(ours), Action::Push(theirs)) => {
                let ours = ours.as_deref().unwrap_or("*");
                let theirs = theirs.as_deref().unwrap_or("*");
                let is_prefix = |prefix: &str| {
                    theirs.starts_with(prefix) && ours.starts_with("refs/") == theirs.starts_with("refs/")
                };
                ours == theirs || ours.strip_suffix('*').is_some_and(is_prefix)
            }
            _ => false,
        }
    }

    fn contains_path_of(&self, other: &Self) -> bool {
        let Some(ours) = &self.path else { return true };
        let Some(theirs) = &other.path else { return false };
        let wide = ours.0.to_string();
        let narrow = theirs.0.to_string();
        wide == narrow
            || wide.strip_suffix("/**").is_some_and(|prefix| narrow.starts_with(&format!("{prefix}/")))
            || (!narrow.contains('*') && ours.matches(&theirs.0, MatchMode::Allowing))
    }

    fn matches_path(&self, path: &RequestPath, mode: MatchMode) -> bool {
        self.path.as_ref().is_none_or(|pattern| pattern.matches(path, mode))
    }

    /// Whether the rule matches a request as an allow rule. A push's refs are left to
    /// [`Self::allows_update`].
    pub(crate) fn allows(&self, request: &Request) -> bool {
        let asks_for = |service| {
            request.repository_for(service).is_some_and(|path| self.matches_path(&path, MatchMode::Allowing))
        };
        match &self.action {
            Action::Methods(methods) => {
                let is_match = |listed: &String| {
                    *listed == request.method || (listed == "GET" && request.method == "HEAD")
                };
                (methods.is_empty() || methods.iter().any(is_match))
                    && self.matches_path(&request.path, MatchMode::Allowing)
            }
            Action::Fetch => asks_for(FETCH),
            Action::Push(_) => asks_for(FETCH) || asks_for(PUSH),
        }
    }

    /// Whether the rule matches a request as a deny rule, which covers whatever a server could take for a
    /// match.
    pub(crate) fn denies(&self, request: &Request) -> bool {
        let asks_for = |service| {
            request
                .possible_repositories(service)
                .iter()
                .any(|path| self.matches_path(path, MatchMode::Denying))
        };
        match &self.action {
            Action::Methods(methods) => {
                let method = request.method.to_ascii_uppercase();
                let is_match = |listed: &String| {
                    *listed == method || (listed == "GET" && ["HEAD", WEBSOCKET].contains(&&*method))
                };
                (methods.is_empty() || methods.iter().any(is_match))
                    && self.matches_path(&request.path, MatchMode::Denying)
            }
            Action::Fetch => asks_for(FETCH),
            Action::Push(None) => asks_for(PUSH),
            Action::Push(Some(refs)) => {
                let is_match =
                    |update: &RefUpdate| matches_ref(&refs.to_lowercase(), &update.name.to_lowercase());
                asks_for(PUSH) && request.updates.iter().any(is_match)
            }
        }
    }

    /// Whether a rule that allows a push's request also allows this change of a ref.
    pub(crate) fn allows_update(&self, update: &RefUpdate) -> bool {
        match &self.action {
            Action::Methods(_) => true,
            Action::Fetch => false,
            Action::Push(refs) => {
                !update.is_deletion && matches_ref(refs.as_deref().unwrap_or("*"), &update.name)
            }
        }
    }
}

/// Whether a pattern matches a ref. A pattern that does not start with `refs/` is for branches. As in git's
/// own patterns, a star also matches slashes.
fn matches_ref(pattern: &str, name: &str) -> bool {
    let name = if pattern.starts_with("refs/") { Some(name) } else { name.strip_prefix("refs/heads/") };
    name.is_some_and(|name| wildcard(pattern.as_bytes(), name.as_bytes()))
}

impl RequestRefusal {
    /// Returns the rule that would lift this refusal, if there is one.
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
        let is_safe = rule.is_ascii() && !rule.contains('*') && rule.len() <= 200;
        if is_safe && RequestRule::parse(&rule).is_ok() { Some(rule) } else { None }
    }
}

impl fmt::Display for RequestRefusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(out, "no rule allows this request"),
            Self::Denied(rule) => write!(out, "the deny rule `{rule}` covers it"),
            Self::Deletion(name) => write!(out, "a push may not delete {name}"),
            Self::ByParent(refusal) if matches!(**refusal, Self::ByParent(_)) => refusal.fmt(out),
            Self::ByParent(refusal) => write!(out, "for a parent of the sandbox, {refusal}"),
            Self::Ref(name) => write!(out, "no rule allows a push to {name}"),
        }
    }
}
