//! Takes the logins and queries out of the URLs in a text.
//!
//! People paste passwords into URLs without encoding them, so a URL parser would miss some. The rule here fails closed: a colon
//! before the first slash starts a password, unless a usual port follows it, and a password runs up to the last `@`.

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
        scrubbed.extend([before, "://", &without_conda_token(without_query)]);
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
    let Some(password_start) = find_password(&text[..end]) else { return end };
    if text[password_start..end].contains('@') || text[end..].starts_with("</") {
        return end;
    }
    let line = text[end..].lines().next().unwrap_or_default();
    match line.split("://").next().unwrap_or_default().find('@') {
        Some(at) => end_from(end + at),
        None => end,
    }
}

/// conda puts the token of a private channel in its path, as `/t/TOKEN/CHANNEL`.
fn without_conda_token(url: &str) -> String {
    const MIN_TOKEN_LENGTH: usize = 20;
    if let Some((before, after)) = url.split_once("/t/") {
        let (token, rest) = after.split_at(after.find('/').unwrap_or(after.len()));
        if token.len() >= MIN_TOKEN_LENGTH && token.contains(|character: char| character.is_ascii_digit()) {
            return format!("{before}{rest}");
        }
    }
    url.to_owned()
}

fn authority_of(url: &str) -> &str {
    url.split('/').next().unwrap_or_default()
}

/// Returns where the password starts, if the URL has a colon before its first slash that starts no port.
fn find_password(url: &str) -> Option<usize> {
    let authority = authority_of(url);
    let colon = authority.find(':')?;
    let is_in_address = authority.starts_with('[') || authority[..colon].contains("@[");
    if is_in_address || is_usual_port(&authority[colon + 1..]) { None } else { Some(colon + 1) }
}

/// Base64 with a slash can look like a port and a path, but it very seldom starts with four digits.
fn is_usual_port(text: &str) -> bool {
    let is_variable =
        (text.starts_with("${") || text.starts_with("{{") || text.eq_ignore_ascii_case("$port"))
            && !text.contains('@');
    is_variable || text.parse::<u16>().is_ok_and(|port| port >= 1000 || [22, 80, 81, 443].contains(&port))
}

/// Whether `text` is a dotted name, an address or `localhost`, with no port or a usual one.
fn is_surely_host(text: &str) -> bool {
    let name = match text.rsplit_once(':') {
        Some((name, port)) if is_usual_port(port) => name,
        _ => text,
    };
    name.starts_with('[') || name == "localhost" || (name.contains('.') && !name.contains(':'))
}

/// `url` is the part of a URL that follows `://`.
fn without_login(url: &str, is_ssh: bool) -> &str {
    let authority = authority_of(url);
    let has_password = find_password(url).is_some();
    let last_at = authority.rfind('@');
    let mut login_end = if is_ssh && !has_password { None } else { last_at };

    // A password with a slash in it ends only after what looks like the authority.
    let host = &authority[last_at.map_or(0, |at| at + 1)..];
    if authority.contains(':') && !is_surely_host(host) {
        for (at, _) in url.match_indices('@').filter(|(at, _)| *at > authority.len()) {
            let is_first_after_password =
                has_password && login_end.is_none_or(|end| !url[..end].contains(':'));
            if is_first_after_password || !is_part_of_path(&url[..at], &url[at + 1..]) {
                login_end = Some(at);
            }
        }
    }
    match login_end {
        Some(at) => &url[at + 1..],
        None => url,
    }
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
            for login in ["me:123/abc", "me:123/a@b/c", "me@corp.test:1/abc", "me:123/abc/", "me:1234/abc"] {
                assert_eq!(scrub_urls(&format!("https://{login}@{host}")), format!("https://{host}"));
            }
        }
    }

    #[test]
    fn a_password_goes_whatever_characters_it_has() {
        for password in ["pa'ss", "12'ss", "pa<ss", "pa ss", "pass/", "pa/ss/", "pa\"ss", "a/b'c"] {
            for user in ["me", "me@corp.test"] {
                let text = format!("url = 'https://{user}:{password}@host.test/a.git' # b");
                assert_eq!(scrub_urls(&text), "url = 'https://host.test/a.git' # b");
            }
        }
    }

    #[test]
    fn a_conda_channel_loses_its_token() {
        assert_eq!(scrub_urls("https://a.test/t/ab-0123456789-0123456789/own"), "https://a.test/own");
        assert_eq!(scrub_urls("https://a.test/t/team/own"), "https://a.test/t/team/own");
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
            "https://host.test:8443/team/repo@main",
            "ssh://git@host.test:2222/team/repo@v2",
            "https://host.test:7990/scm/~me@corp.test/repo.git",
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
