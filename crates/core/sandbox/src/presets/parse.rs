//! Finds URLs in settings files and in tools' own files. These are no full parsers: they know only as much of each format
//! as it takes to tell a registry's URL from any other.

use gabion_policy::{Host, Rule, split_port};

/// Returns the rule for a URL's host and port, if it is an `http` or `https` URL. A prefix as in `sparse+https` is fine.
pub(super) fn rule_for(url: &str) -> Option<Rule> {
    let (scheme, rest) = url.trim().trim_matches(['"', '\'']).split_once("://")?;
    if !scheme.ends_with("http") && !scheme.ends_with("https") {
        return None;
    }
    let authority = rest.split(['/', '?', '#']).next()?;
    let without_login = authority.rsplit('@').next()?;
    let (host, port) = split_port(without_login);
    let port = match port {
        Some(port) => port.parse().ok()?,
        None => 443,
    };
    Some(Rule::allowing(Host::parse(host).ok()?, port))
}

/// Returns each `http` and `https` URL in a text.
pub(super) fn urls_in(text: &str) -> Vec<String> {
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || "\"'`<>,|".contains(c);
    let mut urls = Vec::new();
    for word in text.split(is_separator) {
        let start = [word.find("http://"), word.find("https://")].into_iter().flatten().min();
        if let Some(start) = start {
            urls.push(word[start..].to_owned());
        }
    }
    // A list such as `[A, B]` leaves its bracket on its last URL. One of an IPv6 address has its partner.
    for url in &mut urls {
        if url.ends_with(']') && !url.contains('[') {
            url.pop();
        }
    }
    urls
}

/// Returns the first URL that follows `marker` in a text.
pub(super) fn url_after(text: &str, marker: &str) -> Option<String> {
    let (_, rest) = text.split_once(marker)?;
    rest.lines().take(3).find_map(|line| urls_in(line).into_iter().next())
}

/// Returns the text without the lines that start with `comment`, which may be indented.
pub(super) fn without_comments(text: &str, comment: &str) -> String {
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with(comment)).collect();
    lines.join("\n")
}

/// Returns the keys and values of an INI text. Keys are put in lower case, with `-` for `_`. A list of URLs may go on
/// over indented lines.
pub(super) fn ini_settings(text: &str) -> Vec<(String, String)> {
    let mut settings: Vec<(String, String)> = Vec::new();
    for line in text.lines() {
        let content = line.trim_start();
        if content.starts_with(['#', ';']) {
            continue;
        }
        let is_continuation = content.len() < line.len() && content.starts_with("http");
        if is_continuation && let Some((_, value)) = settings.last_mut() {
            value.push_str(line);
        } else if let Some((key, value)) = line.split_once('=') {
            settings.push((key.trim().to_ascii_lowercase().replace('_', "-"), value.trim().to_owned()));
        }
    }
    settings
}

/// Returns the values that an INI text gives to `key`, in their order.
pub(super) fn ini_values(text: &str, key: &str) -> Vec<String> {
    ini_settings(text).into_iter().filter(|(name, _)| name == key).map(|(_, value)| value).collect()
}

/// Returns the lines of the value of a YAML text's top-level `key`, whether that is a scalar, a list or a map.
pub(super) fn yaml_value(text: &str, key: &str) -> String {
    let mut value = String::new();
    let mut is_in_value = false;
    for line in without_comments(text, "#").lines() {
        let line = line.split(" #").next().unwrap_or_default();
        let is_top_level = !line.is_empty() && !line.starts_with([' ', '\t', '-']);
        let mut content = Some(line);
        if is_top_level {
            content = line.strip_prefix(key).and_then(|rest| rest.strip_prefix(':'));
            is_in_value = content.is_some();
        }
        if is_in_value && let Some(content) = content {
            value.push_str(content);
            value.push('\n');
        }
    }
    value
}

/// Returns what lies between each `open` and the next `close`.
pub(super) fn enclosed<'a>(text: &'a str, open: &str, close: &str) -> Vec<&'a str> {
    text.split(open).skip(1).filter_map(|rest| Some(rest.split_once(close)?.0)).collect()
}

/// Returns the text without each stretch from `open` to `close`, such as a comment.
pub(super) fn without_enclosed(mut text: &str, open: &str, close: &str) -> String {
    let mut kept = String::new();
    while let Some((before, rest)) = text.split_once(open) {
        kept.push_str(before);
        text = rest.split_once(close).map_or("", |(_, after)| after);
    }
    kept + text
}

/// Returns the content of each XML element `name` that has no attributes.
pub(super) fn xml_elements<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    enclosed(text, &format!("<{name}>"), &format!("</{name}>")).into_iter().map(str::trim).collect()
}

/// Returns the first URL among a compiled program's strings that starts with `start`, as far as the end of its host.
pub(super) fn url_in_program(program: &[u8], start: &str) -> Option<String> {
    let position = memchr::memmem::find(program, start.as_bytes())?;
    let rest = &program[position + start.len()..];
    let is_of_host = |byte: &&u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(byte);
    let host: Vec<u8> = rest.iter().take_while(is_of_host).copied().collect();
    urls_in(&format!("{start}{}", String::from_utf8_lossy(&host))).pop()
}
