//! `gabion.toml` and `config.toml`.

use std::ops::Range;

use gabion_base::{Error, Result, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::paths::Anchors;
use crate::settings::{Key, Settings};

pub const MAX_SIZE: u64 = 256 * 1024;

/// The text of a policy file, with no byte-order mark and with plain line ends.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    let from_utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
            .ok()
            .filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.map(|text| text.replace("\r\n", "\n").replace('\r', "\n")).ok_or_else(|| {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Error::new("the file is not UTF-8")
            .fix("save it as UTF-8")
            .at(format!("{name}:{}", line_at(valid, valid.len())))
    })
}

/// `name` stands for the file in errors.
pub fn parse(source: &str, name: &str, anchors: Anchors<'_>) -> Result<Settings> {
    let place = |span: Range<usize>| format!("{name}:{}", line_at(source, span.start));
    let table = DeTable::parse(source).map_err(|error| {
        let span = error.span().unwrap_or(0..0);
        let line = source.lines().nth(line_at(source, span.start) - 1).unwrap_or_default();
        Error::new(format!("{} in `{}`", text::escape(error.message()), text::escape(line.trim())))
            .fix(r#"write key = "value" or key = ["one", "two"], once for each key"#)
            .at(place(span))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut settings = Settings::default();
    for (written, value) in entries {
        let key =
            find_key(written.get_ref(), value.get_ref()).map_err(|error| error.at(place(written.span())))?;
        let items: Vec<&Spanned<DeValue<'_>>> = match value.get_ref() {
            DeValue::Array(items) if key.is_list() => items.iter().collect(),
            _ => vec![value],
        };
        for item in items {
            scalar(item, source, key)
                .and_then(|value| settings.set(key, &value, anchors))
                .map_err(|error| error.at(key.name()).at(place(item.span())))?;
        }
    }
    Ok(settings)
}

fn find_key(written: &str, value: &DeValue<'_>) -> Result<Key> {
    if let Some((_, key)) = Key::ALL.into_iter().find(|(name, _)| *name == written) {
        return Ok(key);
    }
    let names = Key::ALL.map(|(name, _)| name);
    let fix = match crate::nearest(&written.to_lowercase(), names) {
        _ if value.is_table() => {
            format!("there are no sections; put these keys at the top: {}", names.join(", "))
        }
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("the keys are {}", names.join(", ")),
    };
    Err(Error::new(format!("unknown key `{}`", text::escape(written))).fix(fix))
}

fn scalar(item: &Spanned<DeValue<'_>>, source: &str, key: Key) -> Result<String> {
    let written = source.get(item.span()).unwrap_or_default();
    match item.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(value) if key == Key::Ask => Ok(value.to_string()),
        DeValue::Integer(_) | DeValue::Float(_) => Ok(written.replace('_', "")),
        _ => {
            let form = if key.is_list() { r#"["one", "two"]"# } else { r#""value""# };
            Err(Error::new(format!("`{}` is not a string or a number", text::escape(written)))
                .fix(format!("write {} = {form}", key.name())))
        }
    }
}

pub(crate) fn line_at(source: &str, offset: usize) -> usize {
    source.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}
