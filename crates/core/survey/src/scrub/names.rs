//! Tells the settings that hold credentials in text of any format, where a wrong guess would change what a program does.

/// A name with one of these endings is a credential's.
const ENDINGS: [&str; 9] =
    ["apikey", "bindpw", "credentials", "passphrase", "passwd", "password", "secret", "secretkey", "token"];
/// These count only as the last of several words, as in `DB_PASS`. By themselves, or within a word, they mean other things.
const LAST_WORDS: [&str; 5] = ["auth", "key", "login", "pass", "pwd"];
const SWITCH_VALUES: [&str; 10] = ["", "0", "1", "false", "no", "none", "off", "on", "true", "yes"];

pub(super) fn is_credentials_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let last_word = name.rsplit_once(['.', '_', '-']).map(|(_, word)| word);
    ENDINGS.iter().any(|ending| name.ends_with(ending))
        || last_word.is_some_and(|word| LAST_WORDS.contains(&word))
}

/// Whether a value could be a credential itself, and is not a switch, a variable or the path of a file.
pub(super) fn may_be_credential(value: &str) -> bool {
    let is_path =
        value.starts_with("file:") || (value.starts_with('/') && std::path::Path::new(value).exists());
    !is_path
        && !value.starts_with(['$', '`', '{'])
        && !SWITCH_VALUES.contains(&value.to_ascii_lowercase().as_str())
}
