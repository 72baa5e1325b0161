//! Takes the credentials out of a file that a package installed, and that an administrator may have edited since.
//!
//! Such a file can have any format, and may be a script or a table, so no line is dropped. Only values are replaced.

use std::ops::Range;
use std::path::Path;

use gabion_policy::secret_contents::{self, PLACEHOLDER};

use super::scrub_urls;

/// A setting whose name has one of these endings holds a credential.
const SECRET_ENDINGS: [&str; 9] =
    ["_auth", "api_key", "apikey", "bindpw", "passphrase", "passwd", "password", "secret", "token"];
/// Only these are taken for names in a line that has just a space before the value. In `/etc/services`, `kpasswd` is not one.
const NAMES_BEFORE_SPACE: [&str; 2] = ["bindpw", "password"];
const SECRET_QUERY_WORDS: [&str; 6] = ["auth", "key", "pass", "secret", "sig", "token"];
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
        let clean = match find_secret_value(&text) {
            Some(value) => {
                [&text.as_bytes()[..value.start], PLACEHOLDER, &text.as_bytes()[value.end..]].concat()
            }
            None if may_have_secret_url(&text) => scrub_urls(&text).into_bytes(),
            None => line.to_vec(),
        };
        // A line that is not UTF-8 keeps its bytes, unless something was taken out of it.
        scrubbed.extend(if clean == text.as_bytes() { line } else { &clean });
    }
    scrubbed
}

/// Other queries have to stay, since a package manager's mirror list is chosen by one.
fn may_have_secret_url(line: &str) -> bool {
    let query = line.split_once('?').map(|(_, query)| query.to_ascii_lowercase()).unwrap_or_default();
    line.contains('@') || SECRET_QUERY_WORDS.iter().any(|word| query.contains(word))
}

/// Returns where the value is, without its quotes, if the line sets a credential, or would if it were not a comment.
fn find_secret_value(line: &str) -> Option<Range<usize>> {
    let setting =
        line.trim_start_matches(|character: char| character.is_whitespace() || "#;".contains(character));
    let setting = setting.strip_prefix("export ").unwrap_or(setting);
    let (name, rest) = setting.split_at(setting.find([' ', '\t', '=', ':'])?);
    let name = name.trim_matches(['"', '\'']).to_ascii_lowercase();
    let value = match rest.trim_start().strip_prefix(['=', ':']) {
        Some(value) if SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending)) => value.trim_start(),
        None if NAMES_BEFORE_SPACE.contains(&name.as_str()) && rest.split_whitespace().count() == 1 => {
            rest.trim_start()
        }
        _ => return None,
    };
    let after_quote = value.strip_prefix(['"', '\'']).unwrap_or(value);
    let unquoted = after_quote.trim_end().trim_end_matches([',', ';']).trim_end_matches(['"', '\'']);
    if unquoted.starts_with(['$', '`', '{'])
        || SWITCH_VALUES.contains(&unquoted.to_ascii_lowercase().as_str())
    {
        return None;
    }
    let start = line.len() - after_quote.len();
    Some(start..start + unquoted.len())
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
        assert_eq!(scrubbed("  \"password\": \"hush\",\n"), "  \"password\": \"REDACTED\",\n");
        assert_eq!(scrubbed("url = https://a.test/?token=hush\n"), "url = https://a.test/\n");
        assert_eq!(scrubbed("proxy http://me:hush@proxy.test/\n"), "proxy http://proxy.test/\n");
    }

    #[test]
    fn tables_scripts_and_switches_stay() {
        let text = "kpasswd\t464/tcp\npassword requisite pam_deny.so\nTOKEN=$(cat a)\nask_password = on\nlist=https://a.test/?repo=b\n";
        assert_eq!(scrubbed(text), text);
    }
}
