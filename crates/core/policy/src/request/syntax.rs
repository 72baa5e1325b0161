//! Parses and prints rules on requests. Their forms are `[METHODS] HOST[/PATH]`, `git-fetch
//! HOST[/REPOSITORY]` and `git-push HOST[/REPOSITORY] [BRANCH]`.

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

/// Splits `HOST/PATH` before the path's first slash. The slash of an address range, as in `10.0.0.0/8`,
/// starts no path.
fn split_path(text: &str) -> (&str, &str) {
    let next_slash = |from: usize| text[from..].find('/').map_or(text.len(), |offset| from + offset);
    let first = next_slash(0);
    let second = if first < text.len() { next_slash(first + 1) } else { first };
    let is_length = |length: &str| !length.is_empty() && length.bytes().all(|byte| byte.is_ascii_digit());
    let is_range = text[..first].parse::<IpAddr>().is_ok()
        && text.get(first + 1..second).is_some_and(|rest| is_length(split_port(rest).0));
    text.split_at(if is_range { second } else { first })
}

impl RequestRule {
    /// Whether `text` has several words or a path, and so is meant as a rule on requests.
    pub(crate) fn looks_like_one(text: &str) -> bool {
        text.trim().contains(char::is_whitespace) || !split_path(text.trim()).1.is_empty()
    }

    /// Parses a rule. The error says what is wrong with it.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.split_whitespace().any(|word| word.contains(gabion_base::text::is_unsafe)) {
            return Err("it has a control character, or an invisible one".to_owned());
        }
        let text = text.replace(", ", ",");
        let (action, target) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [target] => (Action::Methods(Vec::new()), target),
            ["git-fetch", target] => (Action::Fetch, target),
            ["git-push", target] => (Action::Push(None), target),
            ["git-push", target, refs] => (Action::Push(Some(parse_refs(refs)?)), target),
            [methods, target] => {
                (Action::Methods(methods.split(',').map(parse_method).collect::<Result<_, _>>()?), target)
            }
            _ => return Err("it has too many words".to_owned()),
        };
        let (destination, path) = split_path(target);
        let destination = Rule::parse(destination)?.with_canonical_loopback()?;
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
    if !METHODS.contains(&method.as_str()) {
        let examples = METHODS[..6].join(", ");
        return Err(format!(
            "it starts with neither a method, such as {examples}, nor git-fetch or git-push"
        ));
    }
    Ok(method)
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
        // Parsing takes one `.git` off a repository's path, so a path that still ends in one needs another.
        let needs_another = !matches!(self.action, Action::Methods(_)) && path.ends_with(".git");
        write!(out, "{path}{}", if needs_another { ".git" } else { "" })?;
        if let Action::Push(Some(refs)) = &self.action { write!(out, " {refs}") } else { Ok(()) }
    }
}
