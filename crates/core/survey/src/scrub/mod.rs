//! Takes the credentials out of a tool's settings, and leaves its mirrors, CAs and preferences.

mod flags;
mod names;
mod system;
mod url;

pub use flags::scrub_flags;
pub use system::scrub_system_file;
pub use url::scrub_urls;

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

/// In these tables the keys are the names of repositories.
const POETRY_SECRET_TABLES: [&str; 2] = ["http-basic", "pypi-token"];
const MAVEN_SECRET_ELEMENTS: [&str; 4] = ["server", "proxy", "password", "passphrase"];
/// `config` has the proxy's login.
const NUGET_SECRET_ELEMENTS: [&str; 4] =
    ["apikeys", "clientCertificates", "config", "packageSourceCredentials"];

/// Removes the credentials from a settings file, whose `name` tells its format. Returns `content` unchanged if it has none.
pub fn scrub(name: &str, content: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(content);
    let scrubbed = if name.ends_with(".xml") || name.eq_ignore_ascii_case("nuget.config") {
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

/// Whether a setting of this name has a credential, or something else that cannot work inside.
pub fn is_secret_key(key: &str) -> bool {
    let key = key.trim_matches(|c: char| c.is_whitespace() || "#;\"'".contains(c)).to_ascii_lowercase();
    // Go's "proxy" is a mirror.
    if key == "goproxy" || key == "gonoproxy" {
        return false;
    }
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

/// Removes top-level tables from a TOML file. Nothing is left of a file that cannot be parsed.
pub fn without_toml_tables(content: &[u8], names: &[&str]) -> Vec<u8> {
    let mut table: toml::Table = String::from_utf8_lossy(content).parse().unwrap_or_default();
    table.retain(|name, _| !names.contains(&name));
    toml::to_string(&table).unwrap_or_default().into_bytes()
}

fn scrub_toml_value(value: &mut toml::Value) {
    match value {
        toml::Value::Table(table) => {
            table.retain(|key, value| {
                if value.is_table() { !POETRY_SECRET_TABLES.contains(&key) } else { !is_secret_key(key) }
            });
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
    for element in MAVEN_SECRET_ELEMENTS.iter().chain(&NUGET_SECRET_ELEMENTS) {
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
            ("config.toml", "[a]\nurl = \"https://m.test/\"\n[pypi-token]\npypi = \"HUSH\"\n"),
            (".yarnrc.yml", "npmRegistryServer: \"https://m.test/\"\nnpmAuthIdent: me:HUSH==\n"),
            (".yarnrc", "registry \"https://m.test/\"\n\"//m.test/:_authToken\" \"HUSH\"\n"),
            ("settings.xml", "<url>https://m.test/</url><server>\n<password>HUSH</password></server>"),
            (
                "NuGet.Config",
                "<add value=\"https://m.test/\"/><packageSourceCredentials><a><add value=\"HUSH\"/></a></packageSourceCredentials>",
            ),
            ("env", "GOPROXY=https://m.test/,https://a:HUSH@b.test,direct\n"),
            ("env", "GOPROXIES=https://m.test/,https://a:HUSH@b.test,direct\n"),
        ];
        for (name, text) in files {
            let result = scrubbed(name, text);
            assert!(!result.contains("HU") && result.contains("https://m.test/"), "{name}: {result}");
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
