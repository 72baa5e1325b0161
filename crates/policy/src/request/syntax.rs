//! `[METHODS] HOST[/PATH]`, `git-fetch HOST[/REPOSITORY]` and `git-push HOST[/REPOSITORY] [BRANCH]`.

use std::fmt;
use std::net::IpAddr;

use super::path::{Pattern, RequestPath};
use super::{Action, RequestRule, WEBSOCKET};
use crate::rule::{Rule, split_port};

#[rustfmt::skip]
const METHODS: [&str; 17] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", WEBSOCKET,
    "COPY", "LOCK", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "REPORT", "UNLOCK",
];

/// The slash of an address range starts no path.
fn split_path(text: &str) -> (&str, &str) {
    let end = |from: usize| text[from..].find('/').map_or(text.len(), |offset| from + offset);
    let first = end(0);
    let second = if first < text.len() { end(first + 1) } else { first };
    let is_length = |length: &str| !length.is_empty() && length.bytes().all(|byte| byte.is_ascii_digit());
    let is_range = text[..first].parse::<IpAddr>().is_ok()
        && text.get(first + 1..second).is_some_and(|rest| is_length(split_port(rest).0));
    text.split_at(if is_range { second } else { first })
}

impl RequestRule {
    pub(crate) fn is_meant(text: &str) -> bool {
        text.trim().contains(char::is_whitespace) || !split_path(text.trim()).1.is_empty()
    }

    /// The error says what is wrong with the rule.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.split_whitespace().any(|word| word.contains(gabion_base::text::is_unsafe)) {
            return Err("it has a control character, or an invisible one".to_owned());
        }
        let text = text.replace(", ", ",");
        let (action, place) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [place] => (Action::Methods(Vec::new()), place),
            ["git-fetch", place] => (Action::Fetch, place),
            ["git-push", place] => (Action::Push(None), place),
            ["git-push", place, refs] => (Action::Push(Some(parse_refs(refs)?)), place),
            [methods, place] => {
                (Action::Methods(methods.split(',').map(parse_method).collect::<Result<_, _>>()?), place)
            }
            _ => return Err("it has too many words".to_owned()),
        };
        let (destination, path) = split_path(place);
        let destination = Rule::parse(destination)?.on_this_machine()?;
        let is_git = !matches!(action, Action::Methods(_));
        let path = match path {
            "" => None,
            "/" if is_git => None,
            path if path.split('/').any(|segment| segment.contains("**") && segment != "**") => {
                return Err("`**` stands only for whole segments of a path".to_owned());
            }
            path if is_git && RequestPath::repository(path).to_string() == "/" => {
                return Err("its path names no repository".to_owned());
            }
            path if is_git => RequestPath::parse(path).map(|_| Some(RequestPath::repository(path)))?,
            path => Some(RequestPath::parse(path)?),
        };
        Ok(Self { destination, action, path: path.map(Pattern) })
    }
}

fn parse_method(word: &str) -> Result<String, String> {
    let method = word.to_ascii_uppercase();
    let unknown = || {
        format!(
            "it starts with neither a method, such as {}, nor git-fetch or git-push",
            METHODS[..6].join(", ")
        )
    };
    METHODS.contains(&method.as_str()).then_some(method).ok_or_else(unknown)
}

fn parse_refs(pattern: &str) -> Result<String, String> {
    if pattern.contains(['~', '^', ':', '?', '[', '\\']) {
        return Err("its branch has a character that git does not allow".to_owned());
    }
    Ok(pattern.to_owned())
}

impl fmt::Display for RequestRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Action::Methods(methods) if methods.is_empty() => Ok(()),
            Action::Methods(methods) => write!(out, "{} ", methods.join(",")),
            Action::Fetch => write!(out, "git-fetch "),
            Action::Push(_) => write!(out, "git-push "),
        }?;
        let path = self.path.as_ref().map(|path| path.0.to_string()).unwrap_or_default();
        let destination = self.destination.to_string();
        // After a bare address, a path such as `/8` would read as a range.
        match destination.parse::<IpAddr>() {
            Ok(address) if split_path(&format!("{destination}{path}")).1 != path => {
                write!(out, "{}", ipnet::IpNet::from(address))
            }
            _ => write!(out, "{destination}"),
        }?;
        // Reading a repository's path takes one `.git` off.
        let needs_another = !matches!(self.action, Action::Methods(_)) && path.ends_with(".git");
        write!(out, "{path}{}", if needs_another { ".git" } else { "" })?;
        if let Action::Push(Some(refs)) = &self.action { write!(out, " {refs}") } else { Ok(()) }
    }
}
