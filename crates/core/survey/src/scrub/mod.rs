//! Takes the credentials out of a tool's settings, and leaves its mirrors, CAs and preferences.

/// A key with one of these in it names a credential, or something that cannot work inside: a helper that
/// fetches one, a signing key, or a proxy, which the gateway uses on the sandbox's behalf.
const SECRET_WORDS: &[&str] = &[
    "_auth",
    "api-key",
    "api_key",
    "apikey",
    "askpass",
    "authident",
    "cookie",
    "credential",
    "extraheader",
    "gpgsign",
    "keyfile",
    "passphrase",
    "passwd",
    "password",
    "proxy",
    "secret",
    "signingkey",
    "smtppass",
    "sslkey",
    "token",
];

/// Removes the credentials from a settings file, whose `name` tells its format. Returns `content` unchanged if it has none.
pub fn scrub(name: &str, content: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(content);
    let scrubbed = if name.ends_with(".xml") {
        scrub_xml(&text)
    } else if name.ends_with(".json") {
        scrub_urls(&text)
    } else if name.ends_with(".toml") {
        scrub_toml(&text).unwrap_or_else(|| scrub_lines(&text))
    } else {
        scrub_lines(&text)
    };
    if scrubbed == text { content.to_vec() } else { scrubbed.into_bytes() }
}

fn is_secret_key(key: &str) -> bool {
    let key = key.trim_matches(|c: char| c.is_whitespace() || "#;\"'".contains(c)).to_ascii_lowercase();
    let is_bundler_login = key.strip_prefix("bundle_").is_some_and(|rest| {
        rest.contains("__")
            && !["build__", "local__", "mirror__"].iter().any(|setting| rest.starts_with(setting))
    });
    is_bundler_login
        || ["auth", "helper", "key", "pass"].contains(&key.as_str())
        || SECRET_WORDS.iter().any(|word| key.contains(word))
}

/// Scrubs the formats that have one setting on each line: INI, git's format, properties and flat YAML.
fn scrub_lines(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut dropping = false;
    for line in text.split_inclusive('\n') {
        // A section's name is not a key, but git allows a setting after it.
        let header_end =
            if line.trim_start().starts_with('[') { line.find(']').map_or(0, |at| at + 1) } else { 0 };
        let (header, setting) = line.split_at(header_end);
        let separator = [setting.find('='), setting.find(": ")].into_iter().flatten().min();
        let (key, value) = setting.split_at(separator.unwrap_or(setting.len()));
        let value = value.trim_matches(|c: char| c.is_whitespace() || "=:\"'".contains(c));
        // A value such as `${NPM_TOKEN}` only names a variable. With a `-` it may have a default, which could be a secret.
        let is_reference =
            value.starts_with("${") && value.find('}') == Some(value.len() - 1) && !value.contains('-');
        if is_secret_key(key) && !is_reference {
            dropping = true;
        }
        if !dropping {
            kept += &scrub_urls(line);
        } else if !header.is_empty() {
            kept += &(scrub_urls(header) + "\n");
        }
        // After a backslash, the setting goes on in the next line.
        if !line.trim_end().ends_with('\\') {
            dropping = false;
        }
    }
    kept
}

/// Returns `None` if the text may hold a credential and cannot be rewritten as TOML.
fn scrub_toml(text: &str) -> Option<String> {
    let lower = text.to_ascii_lowercase();
    if !SECRET_WORDS
        .iter()
        .chain(&["@", "?", "key", "auth", "pass", "helper"])
        .any(|word| lower.contains(word))
    {
        return Some(text.to_owned());
    }
    let original = toml::Value::Table(text.parse().ok()?);
    let mut cleaned = original.clone();
    scrub_toml_value(&mut cleaned);
    // Writing it out again also drops the comments, which may hold an old token.
    if cleaned == original && scrub_lines(text) == text {
        Some(text.to_owned())
    } else {
        toml::to_string(&cleaned).ok()
    }
}

fn scrub_toml_value(value: &mut toml::Value) {
    match value {
        toml::Value::Table(table) => {
            table.retain(|key, value| value.is_table() || !is_secret_key(key));
            for (_, value) in table.iter_mut() {
                scrub_toml_value(value);
            }
        }
        toml::Value::Array(items) => {
            for item in items {
                scrub_toml_value(item);
            }
        }
        toml::Value::String(string) => *string = scrub_urls(string),
        _ => {}
    }
}

fn scrub_xml(text: &str) -> String {
    let mut text = text.to_owned();
    for element in ["server", "proxy", "password", "passphrase"] {
        text = without_element(text, element);
    }
    scrub_urls(&text)
}

fn without_element(mut text: String, element: &str) -> String {
    let close = format!("</{element}>");
    // The second form has attributes.
    for open in [format!("<{element}>"), format!("<{element} ")] {
        while let Some(start) = text.find(&open) {
            let end = text[start..].find(&close).map_or(start + open.len(), |at| start + at + close.len());
            text.replace_range(start..end, "");
        }
    }
    text
}

/// Scrubs the URLs in a reflog. Git writes the arguments of `git pull` there, and a URL among them may have a token.
pub fn scrub_reflog(content: &[u8]) -> Vec<u8> {
    let mut scrubbed = Vec::with_capacity(content.len());
    for line in content.split_inclusive(|byte| *byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        let clean = scrub_urls(&text);
        scrubbed.extend(if clean == text { line } else { clean.as_bytes() });
    }
    scrubbed
}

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
    let authority_end = url.find('/').unwrap_or(url.len());
    let authority = &url[..authority_end];
    let before_address = authority.split("@[").next().unwrap_or(authority);
    let has_password = before_address.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    // A password such as `123/abc` looks like a port and a path. Only the host that follows it tells them apart.
    let may_have_password =
        authority.contains(':') && !url.starts_with('[') && !(is_ssh && authority.contains('@'));
    if may_have_password
        && !has_password
        && let Some(host_start) = find_host_after_at_sign(url, authority_end)
    {
        return &url[host_start..];
    }
    // A password may hold a slash, and an npm scope puts `/@` in the path.
    let search_end = if has_password && !url.starts_with('[') {
        match url.find("/@") {
            // With no other `@` before it, this one ends a password whose last character is the slash.
            Some(slash) if !url[..slash].contains('@') && !authority.split(':').any(is_variable) => slash + 2,
            Some(slash) => slash,
            None => url.len(),
        }
    } else {
        authority_end
    };
    match url[..search_end].rfind('@') {
        Some(at) if has_password || !is_ssh => &url[at + 1..],
        _ => url,
    }
}

/// Returns the position of the last host that follows an `@` in `url`, from `start` on. An npm scope does not count.
fn find_host_after_at_sign(url: &str, start: usize) -> Option<usize> {
    for (at, _) in url.rmatch_indices('@') {
        let name = url[at + 1..].split(['/', '?', '#']).next().unwrap_or_default();
        if at > start && !url[..at].ends_with('/') && looks_like_host(name) {
            return Some(at + 1);
        }
    }
    None
}

/// Whether `text` is an address, `localhost`, a dotted name that ends in letters, or any name with a port.
fn looks_like_host(text: &str) -> bool {
    const FILE_EXTENSIONS: [&str; 6] = ["git", "gz", "jar", "json", "tgz", "whl"];
    let has_port =
        text.rsplit_once(':').is_some_and(|(name, port)| !name.is_empty() && port.parse::<u16>().is_ok());
    let is_domain = text.trim_end_matches('.').rsplit_once('.').is_some_and(|(name, last)| {
        !name.is_empty()
            && !last.is_empty()
            && last.chars().all(char::is_alphabetic)
            && !FILE_EXTENSIONS.contains(&last)
    });
    let is_address = text.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
    has_port || is_domain || is_address || text.eq_ignore_ascii_case("localhost")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed(name: &str, text: &str) -> String {
        String::from_utf8(scrub(name, text.as_bytes())).unwrap()
    }

    #[test]
    fn an_element_goes_with_its_attributes() {
        assert_eq!(scrub_xml(r#"<a><password kind="plain">HUSH</password></a>"#), "<a></a>");
    }

    #[test]
    fn credentials_go_and_mirrors_stay() {
        let files = [
            (".npmrc", "registry=https://m.test/\n//m.test:81/:_authToken=HUSH\n; _auth = HUSH\n"),
            (
                "pip.conf",
                "[global]\nextra-index-url =\n  https://me:HUSH@m.test/\n  https://me:HU/SH@m.test/\n",
            ),
            (
                "config",
                "[remote \"a\"]\n\turl = https://HUSH@m.test/\n[http] extraHeader = Basic \\\n HUSH\n",
            ),
            ("config", "[url \"https://x:HUSH@m.test/\"]\n\tinsteadOf = https://m.test/?k=HUSH\n"),
            (
                "config.toml",
                "registries.a = { index = \"sparse+https://m.test/\", token = \"HUSH\" } # token HUSH\n",
            ),
            (".yarnrc.yml", "npmRegistryServer: \"https://m.test/\"\nnpmAuthIdent: me:HUSH==\n"),
            (".yarnrc", "registry \"https://m.test/\"\n\"//m.test/:_authToken\" \"HUSH\"\n"),
            ("settings.xml", "<url>https://m.test/</url><server>\n<password>HUSH</password></server>"),
            ("env", "GOPROXIES=https://m.test/,https://a:HUSH@b.test,direct\n"),
        ];
        for (name, text) in files {
            let result = scrubbed(name, text);
            assert!(!result.contains("HU") && result.contains("https://m.test/"), "{name}: {result}");
        }
    }

    #[test]
    fn a_password_that_looks_like_a_port_and_a_path_goes() {
        for host in ["host.test", "host.test/a@1.2", "10.0.0.1/a", "[::1]/", "localhost/", "nexus:8081/a"] {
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
            "https://host:${PORT}/@scope/",
            "https://host:8080 # ask me@corp.test",
            "<url>https://host:8080</url><mail>me@corp.test</mail>",
        ] {
            assert_eq!(scrub_urls(url), url);
        }
    }

    #[test]
    fn a_file_with_no_secret_is_unchanged() {
        let git = "[branch \"fix-token\"]\r\n\tremote = a\r\n[remote \"a\"]\r\n\turl = ssh://git@m.test:22/a.git\r\n";
        assert_eq!(scrubbed("config", git), git);
        let npm = "@s:registry=https://m.test/@s/\n//m.test/:_authToken=${NPM_TOKEN}\n";
        assert_eq!(scrubbed(".npmrc", npm), npm);
    }
}
