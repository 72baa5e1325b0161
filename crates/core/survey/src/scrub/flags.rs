//! Takes the credentials out of a variable that holds a program's options, such as `MAVEN_OPTS`.

use super::names::{is_credentials_name, may_be_credential};
use super::scrub_urls;

/// Java's settings for a proxy, which cannot be reached from inside.
const PROXY_ENDINGS: [&str; 3] = ["proxyhost", "proxyport", "proxyuser"];

/// Returns the options without those that set a credential or a proxy, or `None` if it is unclear where one of those ends.
pub fn scrub_flags(flags: &str) -> Option<String> {
    let flags = scrub_urls(flags);
    let mut kept = Vec::new();
    let mut words = flags.split(' ');
    while let Some(word) = words.next() {
        let dropped = if sets_credential(word) {
            word
        } else if word.starts_with("--") && !word.contains('=') && is_credentials_name(word) {
            words.next().unwrap_or_default()
        } else {
            kept.push(word);
            continue;
        };
        if dropped.contains(['"', '\'', '\\']) {
            return None;
        }
    }
    Some(kept.join(" "))
}

/// A word can have several names, as `-ldflags=-X=main.token=a` has.
fn sets_credential(word: &str) -> bool {
    word.match_indices('=').any(|(at, _)| {
        let name = word[..at].to_ascii_lowercase();
        (is_credentials_name(&name) && may_be_credential(&word[at + 1..]))
            || PROXY_ENDINGS.iter().any(|ending| name.ends_with(ending))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_other_options_stay() {
        for secret in [
            "-Ddb.pass=a",
            "-Dsonar.login=a",
            "-Dsigning.key=a",
            "--password a",
            "DB_PASS=a",
            "-Dhttps.proxyHost=a",
        ] {
            assert_eq!(scrub_flags(&format!("-a {secret} -b")).unwrap(), "-a -b");
        }
        let harmless = "-O2  -DMAX_TOKENS=5 -DBYPASS=a -DUSE_KEY=1 -Dmy_proxy=debug";
        assert_eq!(scrub_flags(harmless).unwrap(), harmless);
        assert_eq!(scrub_flags("-Dpassword='a b'"), None);
    }
}
