//! Takes the credentials out of a file that a package installed, and that an administrator may have edited since.
//!
//! Such a file can have any format, and may be a script or a table, so no line is dropped. Only values are replaced.

use std::path::Path;

use gabion_policy::secret_contents::{self, PLACEHOLDER};

use super::scrub_urls;

/// A setting whose name has one of these endings holds a credential.
const SECRET_ENDINGS: [&str; 9] =
    ["_auth", "api_key", "apikey", "bindpw", "passphrase", "passwd", "password", "secret", "token"];
/// Only these are taken for names in a line that has just a space before the value. In `/etc/services`, `kpasswd` is not one.
const NAMES_BEFORE_SPACE: [&str; 2] = ["bindpw", "password"];
const SWITCH_VALUES: [&str; 9] = ["", "0", "1", "false", "no", "off", "on", "true", "yes"];

/// Returns the content of the file at `path` without its credentials.
pub fn scrub_system_file(path: &Path, content: &[u8]) -> Vec<u8> {
    let content = secret_contents::redact(content, &secret_contents::find(path, content));
    if content.contains(&0) {
        return content;
    }
    let mut scrubbed = Vec::with_capacity(content.len());
    for line in content.split_inclusive(|byte| *byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        if let Some(value_start) = find_secret_value(&text) {
            scrubbed.extend([text[..value_start].as_bytes(), PLACEHOLDER, b"\n"].concat());
            continue;
        }
        let without_logins = scrub_urls(&text);
        scrubbed.extend(if without_logins == text { line } else { without_logins.as_bytes() });
    }
    scrubbed
}

/// Returns where the value starts, if the line sets a credential, or would if it were not a comment.
fn find_secret_value(line: &str) -> Option<usize> {
    let setting =
        line.trim_start_matches(|character: char| character.is_whitespace() || "#;".contains(character));
    let setting = setting.strip_prefix("export ").unwrap_or(setting);
    let (name, rest) = setting.split_at(setting.find([' ', '\t', '=', ':'])?);
    let name = name.to_ascii_lowercase();
    let value = match rest.trim_start().strip_prefix(['=', ':']) {
        Some(value) if SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending)) => value.trim_start(),
        None if NAMES_BEFORE_SPACE.contains(&name.as_str()) && rest.split_whitespace().count() == 1 => {
            rest.trim_start()
        }
        _ => return None,
    };
    let unquoted = value.trim_end().trim_matches(['"', '\'', ';']).to_ascii_lowercase();
    if unquoted.starts_with(['$', '`']) || SWITCH_VALUES.contains(&unquoted.as_str()) {
        return None;
    }
    Some(line.len() - value.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed(text: &str) -> String {
        String::from_utf8(scrub_system_file(Path::new("/etc/tool.conf"), text.as_bytes())).unwrap()
    }

    #[test]
    fn a_credential_goes_in_each_usual_syntax() {
        for setting in ["http_password = ", "# proxy_password=", "bindpw ", "export API_TOKEN=", "  secret: "]
        {
            assert_eq!(scrubbed(&format!("a = 1\n{setting}hush\n")), format!("a = 1\n{setting}REDACTED\n"));
        }
        assert_eq!(scrubbed("proxy http://me:hush@proxy.test/\n"), "proxy http://proxy.test/\n");
    }

    #[test]
    fn tables_scripts_and_switches_stay() {
        let text = "kpasswd\t464/tcp\npassword requisite pam_deny.so\nTOKEN=$(cat a)\nask_password = on\n";
        assert_eq!(scrubbed(text), text);
    }
}
