//! `gabion.toml` and `config.toml`.

use std::borrow::Cow;
use std::ops::Range;

use gabion_base::{Error, Result, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::mcp;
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
    let reader = Reader { source, name, anchors };
    let mut settings = reader.settings(table.get_ref(), mcp::SECTION)?;
    if let Some(section) = table.get_ref().get(mcp::SECTION) {
        settings.mcp_servers = reader.servers(section)?;
    }
    Ok(settings)
}

struct Reader<'a> {
    source: &'a str,
    name: &'a str,
    anchors: Anchors<'a>,
}

impl Reader<'_> {
    fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, line_at(self.source, span.start))
    }

    /// The key `other` is left to the caller.
    fn settings(&self, table: &DeTable<'_>, other: &str) -> Result<Settings> {
        let mut entries: Vec<_> = table.iter().filter(|(key, _)| key.get_ref() != other).collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut settings = Settings::default();
        for (written, value) in entries {
            let key = find_key(written.get_ref(), value.get_ref())
                .map_err(|error| error.at(self.place(written.span())))?;
            let items: Vec<&Spanned<DeValue<'_>>> = match value.get_ref() {
                DeValue::Array(items) if key.is_list() => items.iter().collect(),
                _ => vec![value],
            };
            for item in items {
                scalar(item, self.source, key)
                    .and_then(|value| settings.set(key, &value, self.anchors))
                    .map_err(|error| error.at(key.name()).at(self.place(item.span())))?;
            }
        }
        Ok(settings)
    }

    fn servers(&self, section: &Spanned<DeValue<'_>>) -> Result<Vec<mcp::Server>> {
        let misshapen = |span: Range<usize>| {
            Error::new("an MCP server needs a table with a `command`")
                .fix(format!(
                    r#"write [{}.NAME], and below it: command = ["PROGRAM", "ARGUMENT"]"#,
                    mcp::SECTION
                ))
                .at(self.place(span))
        };
        let server = |(name, value): (&Spanned<Cow<'_, str>>, &Spanned<DeValue<'_>>)| {
            let at_name = |error: Error| error.at(self.place(name.span()));
            mcp::check_name(name.get_ref()).map_err(at_name)?;
            let table = value.get_ref().as_table().ok_or_else(|| misshapen(name.span()))?;
            let words = table.get("command").and_then(|command| command.get_ref().as_array());
            let command: Option<Vec<String>> = words.and_then(|words| {
                words.iter().map(|word| word.get_ref().as_str().map(str::to_owned)).collect()
            });
            let command = command.filter(|words| !words.is_empty()).ok_or_else(|| misshapen(name.span()))?;
            let settings = self.settings(table, "command")?;
            if !settings.mcp.is_empty() {
                return Err(at_name(
                    Error::new("an MCP server cannot be granted tools")
                        .fix("put `mcp` above the first table"),
                ));
            }
            Ok(mcp::Server { name: name.get_ref().to_string(), command, settings })
        };
        section.get_ref().as_table().ok_or_else(|| misshapen(section.span()))?.iter().map(server).collect()
    }
}

fn find_key(written: &str, value: &DeValue<'_>) -> Result<Key> {
    if let Some((_, key)) = Key::ALL.into_iter().find(|(name, _)| *name == written) {
        return Ok(key);
    }
    let names = Key::ALL.map(|(name, _)| name);
    let fix = match crate::nearest(&written.to_lowercase(), names) {
        _ if value.is_table() => {
            format!(
                "the only section is [{}.NAME]; put these keys at the top: {}",
                mcp::SECTION,
                names.join(", ")
            )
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
        DeValue::Boolean(value) if key.is_switch() => Ok(value.to_string()),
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
