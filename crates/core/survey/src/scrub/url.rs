//! Takes the logins and queries out of the URLs in a text.
//!
//! People paste passwords into URLs without encoding them, so a URL parser would miss some. The rule here fails closed: once a
//! colon has come before the first slash, all that precedes an `@` is a login, unless the `@` has a known use in paths.

use std::net::IpAddr;

/// A name with one of these endings is a file's, and not a host's.
const FILE_EXTENSIONS: [&str; 6] = [".git", ".gz", ".jar", ".json", ".tgz", ".whl"];

/// Removes the login and the query from each URL. The user of an SSH URL is not a secret, and stays.
pub fn scrub_urls(text: &str) -> String {
    let mut scrubbed = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let end = end_of_url(after);
        // In a list, the next URL may follow with only a comma between.
        let end = after[..end].find("://").and_then(|next| after[..next].rfind([',', '|'])).unwrap_or(end);
        let url = without_login(&after[..end], before.ends_with("ssh"));
        let without_query = url.split('?').next().unwrap_or(url);
        scrubbed.extend([before, "://", without_query]);
        rest = &after[end..];
    }
    scrubbed + rest
}

/// Returns the length of the URL that `text` starts with. The scheme has been taken off.
fn end_of_url(text: &str) -> usize {
    let end_from = |start: usize| {
        let length = text[start..].find(|c: char| c.is_whitespace() || "\"'<".contains(c));
        length.map_or(text.len(), |length| start + length)
    };
    let end = end_from(0);
    // What would end a URL can also stand in its password.
    let Some((_, password)) = text[..end].split_once(':') else { return end };
    if text[..end].contains(['@', '/']) || text[end..].starts_with("</") || is_variable(password) {
        return end;
    }
    let may_have_spaces = password.parse::<u16>().is_err();
    let ends_search = |c: char| "\"\r\n".contains(c) || (c.is_whitespace() && !may_have_spaces);
    let rest = text[end..].split(ends_search).next().unwrap_or_default();
    match rest.split("://").next().unwrap_or_default().find('@') {
        Some(at) => end_from(end + at),
        None => end,
    }
}

/// Whether `text` starts with a variable of a shell or a template, as the port in `host:${PORT}` does.
fn is_variable(text: &str) -> bool {
    text.starts_with("${") || text.starts_with("{{")
}

/// `url` is the part of a URL that follows `://`.
fn without_login(url: &str, is_ssh: bool) -> &str {
    let authority = url.split('/').next().unwrap_or_default();
    // The colons of an IPv6 address start neither a password nor a port.
    let before_address =
        if authority.starts_with('[') { "" } else { authority.split("@[").next().unwrap_or_default() };
    let after_colon = before_address.split_once(':').map(|(_, rest)| rest);
    let has_password =
        after_colon.is_some_and(|rest| rest.parse::<u16>().is_err() && !is_port_variable(rest));

    let mut login_end = if is_ssh && !has_password { None } else { authority.rfind('@') };
    if after_colon.is_some() {
        for (at, _) in url.match_indices('@').filter(|(at, _)| *at > authority.len()) {
            let has_to_end_password = has_password && login_end.is_none();
            if has_to_end_password || !is_part_of_path(&url[..at], &url[at + 1..]) {
                login_end = Some(at);
            }
        }
    }
    match login_end {
        Some(at) => &url[at + 1..],
        None => url,
    }
}

fn is_port_variable(text: &str) -> bool {
    is_variable(text) && !text.contains('@')
}

/// Whether the `@` between `before` and `after` is one that registries and forges put in their paths.
fn is_part_of_path(before: &str, after: &str) -> bool {
    let next = after.split(['/', '?', '#']).next().unwrap_or_default();
    let is_scope = before.ends_with('/');
    let is_view_of_azure_feed = before.contains("/_packaging/");
    let is_revision = before.ends_with(".git");
    let is_version = next.starts_with(|first: char| first.is_ascii_digit())
        && next.chars().all(|character| character.is_ascii_digit() || character == '.')
        && next.parse::<IpAddr>().is_err();
    let is_in_file_name = FILE_EXTENSIONS.iter().any(|extension| next.ends_with(extension));
    is_scope || is_view_of_azure_feed || is_revision || is_version || is_in_file_name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_that_looks_like_a_port_and_a_path_goes() {
        for host in [
            "host.test",
            "host.test/a@1.2",
            "10.0.0.1/a",
            "[::1]/",
            "localhost/",
            "nexus:8081/a",
            "nexus",
            "nexus/a.git",
        ] {
            for login in ["me:123/abc", "me:123/a@b/c", "me@corp.test:1/abc"] {
                assert_eq!(scrub_urls(&format!("https://{login}@{host}")), format!("https://{host}"));
            }
        }
    }

    #[test]
    fn a_password_goes_whatever_characters_it_has() {
        for password in ["pa'ss", "12'ss", "pa<ss", "pa ss", "pass/", "pa/ss/"] {
            let text = format!("url = 'https://me:{password}@host.test/a.git' # b");
            assert_eq!(scrub_urls(&text), "url = 'https://host.test/a.git' # b");
        }
    }

    #[test]
    fn an_at_sign_in_a_path_stays() {
        for url in [
            "https://host:8080/_packaging/feed@Release/npm/",
            "https://host:8080/@scope/",
            "https://host:8080/@my.scope/",
            "https://host:8080/pkg@1.2.3",
            "https://host.test/people/me@corp.test/",
            "ssh://git@host:22/team/a@b.git",
            "ssh://git@[::1]:22/a",
            "https://host.test:8080/a@b.git",
            "git+https://host.test:8443/a.git@main",
            "https://host:${PORT}/@scope/",
            "https://host:8080 # ask me@corp.test",
            "<url>https://host:8080</url><mail>me@corp.test</mail>",
        ] {
            assert_eq!(scrub_urls(url), url);
        }
    }
}
