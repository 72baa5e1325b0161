//! Cuts a record down to a size that does not depend on what a sandbox put in it.

use serde_json::{Map, Value};

const MAX_FIELDS: usize = 32;
const ELLIPSIS: &str = "…";

/// Keeps about `field_length` characters of each field. Whatever was cut ends in an ellipsis.
pub fn record(record: Value, field_length: usize) -> Value {
    let Value::Object(fields) = record else { return Value::Null };
    let mut kept = Map::new();
    for (name, value) in fields.into_iter().take(MAX_FIELDS) {
        let mut name_budget = field_length;
        let mut value_budget = field_length;
        kept.insert(clip_text(name, &mut name_budget), clip_value(value, &mut value_budget));
    }
    Value::Object(kept)
}

/// Cuts the value down to about `budget` characters, and subtracts what it has kept from `budget`.
fn clip_value(value: Value, budget: &mut usize) -> Value {
    // Even an empty value costs something.
    *budget = budget.saturating_sub(2);
    match value {
        Value::String(string) => Value::String(clip_text(string, budget)),
        Value::Array(items) => {
            let mut kept = Vec::new();
            for item in items {
                if *budget == 0 {
                    kept.push(ELLIPSIS.into());
                    break;
                }
                kept.push(clip_value(item, budget));
            }
            Value::Array(kept)
        }
        Value::Object(fields) => {
            let total = fields.len();
            let mut kept = Map::new();
            for (name, field) in fields {
                if *budget == 0 {
                    break;
                }
                let name = clip_text(name, budget);
                kept.insert(name, clip_value(field, budget));
            }
            if kept.len() < total {
                kept.insert(ELLIPSIS.to_owned(), ELLIPSIS.into());
            }
            Value::Object(kept)
        }
        other => other,
    }
}

fn clip_text(mut text: String, budget: &mut usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(*budget) {
        text.replace_range(end.., ELLIPSIS);
    }
    *budget = budget.saturating_sub(text.chars().count());
    text
}
