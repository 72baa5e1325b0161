//! Finds the records that have every word of a search in their values, in any ASCII case.

use memchr::memmem::Finder;
use serde_json::Value;

pub struct Search {
    words: Vec<String>,
    /// The words' runs of letters and digits. JSON writes those as they are, so most lines need no parsing.
    runs: Vec<Finder<'static>>,
}

impl Search {
    /// `None` if there is no word.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let words: Vec<String> = text.split_whitespace().map(str::to_owned).collect();
        let runs = text.split(|found: char| !found.is_ascii_alphanumeric()).filter(|run| !run.is_empty());
        let runs = runs.map(|run| Finder::new(run).into_owned()).collect();
        (!words.is_empty()).then_some(Self { words, runs })
    }

    /// `line` is in lower case.
    pub fn matches(&self, line: &[u8]) -> bool {
        if !self.runs.iter().all(|run| run.find(line).is_some()) {
            return false;
        }
        let Ok(Value::Object(mut fields)) = serde_json::from_slice(line) else { return false };
        // As the page shows them.
        let destination = fields.get("host").and_then(Value::as_str).zip(fields.get("port"));
        let mut text = destination.map(|(host, port)| format!("{host}:{port}\n")).unwrap_or_default();
        // Their digits would match nearly any number.
        fields.retain(|name, _| !["time", "base64"].contains(&name.as_str()));
        fields.values().for_each(|value| gather(value, &mut text));
        self.words.iter().all(|word| text.contains(word))
    }
}

fn gather(value: &Value, text: &mut String) {
    match value {
        Value::String(string) => text.extend([string, "\n"]),
        Value::Number(number) => text.extend([&number.to_string(), "\n"]),
        Value::Array(items) => items.iter().for_each(|item| gather(item, text)),
        Value::Object(fields) => fields.values().for_each(|field| gather(field, text)),
        Value::Bool(_) | Value::Null => {}
    }
}
