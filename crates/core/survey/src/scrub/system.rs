//! Takes the credentials out of a file that a package installed, and that an administrator may have edited since.
//!
//! Such a file can have any format, and may be a script or a table, so no line is dropped. Only values are replaced.

use std::ops::Range;
use std::path::Path;

use gabion_policy::secret_contents::{self, PLACEHOLDER};

use super::names::{is_credentials_name, may_be_credential};
use super::scrub_urls;

/// Only these are taken for names in a line that has just a space before the value. In `/etc/services`, `kpasswd` is not one.
const NAMES_BEFORE_SPACE: [&str; 2] = ["bindpw", "password"];
const SECRET_QUERY_WORDS: [&str; 6] = ["auth", "key", "pass", "secret", "sig", "token"];

/// Returns the content of the file at `path` without its credentials.
pub fn scrub_system_file(path: &Path, content: &[u8]) -> Vec<u8> {
    let content = secret_contents::redact(content, &secret_contents::find(path, content));
    if content.contains(&0) {
        return content;
    }
    let mut scrubbed = Vec::with_capacity(content.len());
    for line in content.split_inclusive(|byte| *byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        let mut clean = if may_have_secret_url(&text) { scrub_urls(&text) } else { text.to_string() };
        for value in find_secret_values(&clean).into_iter().rev() {
            clean.replace_range(value, &String::from_utf8_lossy(PLACEHOLDER));
        }
        // A line that is not UTF-8 keeps its bytes, unless something was taken out of it.
        scrubbed.extend(if clean == text { line } else { clean.as_bytes() });
    }
    scrubbed
}

/// Other queries have to stay, since a package manager's mirror list is chosen by one.
fn may_have_secret_url(line: &str) -> bool {
    let query = line.split_once('?').map(|(_, query)| query.to_ascii_lowercase()).unwrap_or_default();
    line.contains('@') || SECRET_QUERY_WORDS.iter().any(|word| query.contains(word))
}

/// Returns where the line has credentials, in order and without their quotes. A comment counts too.
fn find_secret_values(line: &str) -> Vec<Range<usize>> {
    if let [name, value] = line.trim_start_matches(['#', ';']).split_whitespace().collect::<Vec<_>>()[..]
        && NAMES_BEFORE_SPACE.iter().any(|known| name.eq_ignore_ascii_case(known))
        && !value.starts_with('=')
    {
        let end = line.trim_end().len();
        return Vec::from_iter(may_be_credential(value).then_some(end - value.len()..end));
    }
    let mut values: Vec<Range<usize>> = Vec::new();
    for (at, separator) in line.match_indices(['=', ':', '>']) {
        if values.last().is_none_or(|last| last.end <= at)
            && let Some(value) = find_value_after(line, at, separator)
            && may_be_credential(&line[value.clone()])
        {
            values.push(value);
        }
    }
    values
}

/// Returns the value that follows the `separator` at the position `at`, if a credential's name comes before that.
fn find_value_after(line: &str, at: usize, separator: &str) -> Option<Range<usize>> {
    let is_in_name = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    let up_to_name = line[..at].trim_end_matches([' ', '\t', '"', '\'', ']']);
    let before_name = up_to_name.trim_end_matches(is_in_name);
    let starts_line = before_name.trim_matches([' ', '\t', '#', ';', '"', '\'']).is_empty();
    let fits_separator = match separator {
        ":" => starts_line,
        ">" => before_name.ends_with('<'),
        _ => true,
    };
    if !fits_separator || !is_credentials_name(&up_to_name[before_name.len()..]) {
        return None;
    }
    // PHP and Perl write `=>`.
    let rest = line[at + 1..].trim_start_matches([' ', '\t', '>', '=']);
    let (value, length) = match rest.chars().next()? {
        quote @ ('"' | '\'') => (&rest[1..], rest[1..].find(quote)),
        _ if separator == ">" => (rest, rest.find('<')),
        _ if starts_line => (rest, None),
        _ => (rest, rest.find([' ', '\t', '"', '\''])),
    };
    let start = line.len() - value.len();
    Some(start..start + length.unwrap_or(value.trim_end().len()))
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
        for line in [
            "SECRET_KEY=hush",
            "DB_PASS=hush\r",
            "<user name='a' password='hush'/><password>hush</password>",
            "$cfg['password'] = 'hush';",
            "'token' => 'hush',",
            "OPTS=\"-Ddb.password=hush -Xmx1g\"",
        ] {
            assert_eq!(scrubbed(line), line.replace("hush", "REDACTED"));
        }
        assert_eq!(scrubbed("url = https://a.test/?token=hush\n"), "url = https://a.test/\n");
        assert_eq!(scrubbed("proxy http://me:hush@proxy.test/\n"), "proxy http://proxy.test/\n");
    }

    #[test]
    fn tables_scripts_and_switches_stay() {
        let text = "kpasswd\t464/tcp\npassword requisite pam_deny.so\nTOKEN=$(cat a)\nask_password = on\nlist=https://a.test/?repo=b\n";
        assert_eq!(scrubbed(text), text);
        let markup = "<entry key='a'/><key>a</key></password>\ngpgkey=file:///a\n";
        assert_eq!(scrubbed(markup), markup);
    }
}
