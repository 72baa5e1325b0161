//! An agent's settings files, as the sandbox gets them: with no credentials, and with the profile's values.

use std::collections::BTreeMap;
use std::path::Path;

use gabion_base::{Context, Error, Result, text};
use gabion_policy::agent::SettingsFile;
use gabion_policy::secret_contents;
use gabion_survey::scrub::scrub_urls;
use serde_json::{Map, Value};

/// `~/.claude.json` grows with use.
const MAX_FILE_SIZE: u64 = 16 << 20;
const SECRET_ENDINGS: [&str; 8] =
    ["auth", "authorization", "cookie", "credentials", "key", "password", "secret", "token"];
/// In tables of these names any text could be a credential.
const OPEN_TABLES: [&str; 4] = ["env", "headers", "params", "set"];

pub(crate) type Table = Map<String, Value>;
/// What `{name}` stands for in a profile.
pub(crate) type Facts = BTreeMap<String, String>;

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "toml")
}

/// Empty if there is no such file. An error never quotes it.
pub(crate) fn read(path: &Path) -> Result<Table> {
    let Ok(about) = path.metadata() else { return Ok(Table::new()) };
    if !about.is_file() || about.len() > MAX_FILE_SIZE {
        return Err(Error::new(format!("{} is over 16 MiB, or not a file", text::path(path))));
    }
    parse(path, &std::fs::read(path).cannot_on("read", path)?)
}

/// `path` says whether it is JSON or TOML.
pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<Table> {
    let invalid = |format: &str| Error::new(format!("{} is not valid {format}", text::path(path)));
    let content = gabion_policy::file::decode(bytes, &text::path(path))?;
    if content.trim().is_empty() {
        Ok(Table::new())
    } else if is_toml(path) {
        toml::from_str(&content).map_err(|_| invalid("TOML"))
    } else {
        serde_json::from_slice(&without_comments(content.as_bytes())).map_err(|_| invalid("JSON"))
    }
}

/// Writes the table as JSON or TOML, as the ending of `path` says.
pub(crate) fn serialize(path: &Path, table: &Table) -> Result<Vec<u8>> {
    if is_toml(path) {
        toml::to_string(table).map(Vec::from).cannot_on("write", path)
    } else {
        serde_json::to_vec_pretty(table).cannot_on("write", path)
    }
}

fn without_comments(mut json: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(json.len());
    let mut is_in_text = false;
    let after = |rest: &[u8], end: &[u8]| {
        rest.windows(end.len()).position(|window| window == end).map_or(rest.len(), |at| at + end.len())
    };
    loop {
        let (length, is_kept) = match json {
            [] => return plain,
            [b'\\', _, ..] => (2, true),
            [b'/', b'/', rest @ ..] if !is_in_text => (2 + after(rest, b"\n"), false),
            [b'/', b'*', rest @ ..] if !is_in_text => (2 + after(rest, b"*/"), false),
            _ => (1, true),
        };
        if json[0] == b'"' {
            is_in_text = !is_in_text;
        }
        if is_kept {
            plain.extend(&json[..length]);
        }
        json = &json[length..];
    }
}

/// Returns what the sandbox may have of the host's file.
pub(crate) fn copy_without_secrets(path: &Path, file: &SettingsFile) -> Result<Table> {
    let mut table = read(path)?;
    table.retain(|key, _| {
        file.keep.as_ref().is_none_or(|keep| keep.contains(key)) && !file.drop.contains(key)
    });
    remove_texts(&mut table, &|keys, text| {
        let ends = |key: &str, endings: &[&str]| {
            endings.iter().any(|ending| key.to_ascii_lowercase().ends_with(ending))
        };
        let is_plain = text.len() <= 12 && text.parse::<f64>().is_ok() || ["true", "false"].contains(&text);
        let is_secret = match keys {
            // It names a variable.
            [.., "env_key"] => false,
            [.., key] if ends(key, &SECRET_ENDINGS) => true,
            [.., table, key] => ends(table, &OPEN_TABLES) && !is_plain && !ends(key, &["model"]),
            _ => false,
        };
        is_secret || scrub_urls(text) != text || !secret_contents::find(path, text.as_bytes()).is_empty()
    });
    Ok(table)
}

/// `is_unwanted` gets the keys that lead to each text.
pub(crate) fn remove_texts(table: &mut Table, is_unwanted: &dyn Fn(&[&str], &str) -> bool) {
    fn is_kept(keys: &[&str], value: &mut Value, is_unwanted: &dyn Fn(&[&str], &str) -> bool) -> bool {
        match value {
            Value::String(text) => return !is_unwanted(keys, text),
            Value::Array(items) => items.retain_mut(|item| is_kept(keys, item, is_unwanted)),
            Value::Object(table) => {
                table.retain(|key, value| is_kept(&[keys, &[key]].concat(), value, is_unwanted))
            }
            _ => {}
        }
        true
    }
    table.retain(|key, value| is_kept(&[key], value, is_unwanted));
}

/// `None` if it names a fact that is not known. What a fact says is not searched again.
pub(crate) fn fill_in(template: &str, facts: &Facts) -> Option<String> {
    let is_name =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    let mut pieces = template.split('{');
    let mut filled = pieces.next()?.to_owned();
    for piece in pieces {
        match piece.split_once('}').filter(|(name, _)| is_name(name)) {
            Some((name, rest)) => filled.extend([facts.get(name)?, rest]),
            None => filled.extend(["{", piece]),
        }
    }
    Some(filled)
}

/// Leaves out each value that needs a fact that is not known.
pub(crate) fn set(table: &mut Table, values: &toml::Table, facts: &Facts) {
    fn filled(below: Option<Value>, value: &toml::Value, facts: &Facts) -> Option<Value> {
        match value {
            toml::Value::String(text) => fill_in(text, facts).map(Value::from).or(below),
            toml::Value::Array(items) => {
                Some(items.iter().filter_map(|item| filled(None, item, facts)).collect())
            }
            toml::Value::Table(values) => {
                let mut table = if let Some(Value::Object(table)) = below { table } else { Table::new() };
                set(&mut table, values, facts);
                Some(table.into())
            }
            other => serde_json::to_value(other).ok(),
        }
    }
    for (key, value) in values.iter().filter_map(|(key, value)| Some((fill_in(key, facts)?, value))) {
        let below = table.remove(&key);
        if let Some(value) = filled(below, value, facts) {
            table.insert(key, value);
        }
    }
}
