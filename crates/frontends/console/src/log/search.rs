//! Finds the records that have every word of a search in their values, in any ASCII case.

use memchr::memmem::Finder;
use serde_json::Value;

pub struct Search {
    words: Vec<String>,
    /// The runs of letters and digits in the words. JSON never escapes those, so most lines can be ruled out without parsing.
    runs: Vec<Finder<'static>>,
}

impl Search {
    /// Returns `None` if the text has no word in it.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let words: Vec<String> = text.split_whitespace().map(str::to_owned).collect();
        if words.is_empty() {
            return None;
        }
        let runs = text.split(|found: char| !found.is_ascii_alphanumeric()).filter(|run| !run.is_empty());
        let runs = runs.map(|run| Finder::new(run).into_owned()).collect();
        Some(Self { words, runs })
    }

    /// The caller must have put `line` in lower case.
    pub fn matches(&self, line: &[u8]) -> bool {
        if !self.runs.iter().all(|run| run.find(line).is_some()) {
            return false;
        }
        let Ok(Value::Object(mut fields)) = serde_json::from_slice(line) else { return false };
        let mut text = String::new();
        // The page shows a host and its port together, so they can be searched for in that form.
        if let Some(Value::String(host)) = fields.get("host")
            && let Some(port) = fields.get("port")
        {
            text = format!("{host}:{port}\n");
        }
        // The digits in these two fields would match nearly any number.
        fields.retain(|name, _| !["time", "base64"].contains(&name.as_str()));
        for value in fields.values() {
            append_values(value, &mut text);
        }
        self.words.iter().all(|word| text.contains(word))
    }
}

/// Appends each string and number within `value` to `text`, as a line of its own.
fn append_values(value: &Value, text: &mut String) {
    match value {
        Value::String(string) => text.extend([string, "\n"]),
        Value::Number(number) => text.extend([&number.to_string(), "\n"]),
        Value::Array(items) => {
            for item in items {
                append_values(item, text);
            }
        }
        Value::Object(fields) => {
            for field in fields.values() {
                append_values(field, text);
            }
        }
        Value::Bool(_) | Value::Null => {}
    }
}
