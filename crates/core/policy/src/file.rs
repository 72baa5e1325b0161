//! Parses the settings files, which are a project's `gabion.toml` and the user's `config.toml`.

use std::borrow::Cow;
use std::ops::Range;

use gabion_base::{Error, Result, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::mcp;
use crate::paths::Anchors;
use crate::settings::{Key, McpServer, Settings};

/// The most bytes that a settings file may have.
pub const MAX_SIZE: u64 = 256 * 1024;

/// Decodes a settings file from UTF-8 or UTF-16, drops its byte-order mark, and makes its line ends plain.
/// `name` stands for the file in errors.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let Some(text) = text else {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        return Err(Error::new("the file is not UTF-8")
            .fix("save it as UTF-8")
            .at(format!("{name}:{}", text::line_at(valid, valid.len()))));
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn from_utf16(bytes: &[u8], decode_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, remainder) = bytes.as_chunks();
    if !remainder.is_empty() {
        return None;
    }
    let units: Vec<u16> = pairs.iter().copied().map(decode_unit).collect();
    String::from_utf16(&units).ok()
}

/// Parses the text of a settings file. `name` stands for the file in errors.
pub fn parse(source: &str, name: &str, anchors: Anchors<'_>) -> Result<Settings> {
    let reader = SettingsReader { source, name, anchors };
    let table = DeTable::parse(source).map_err(|error| {
        let span = error.span().unwrap_or(0..0);
        let line = source.lines().nth(text::line_at(source, span.start) - 1).unwrap_or_default();
        Error::new(format!("{} in `{}`", text::escape(error.message()), text::escape(line.trim())))
            .fix(r#"write key = "value" or key = ["one", "two"], once for each key"#)
            .at(reader.location(span))
    })?;
    let mut settings = reader.settings(table.get_ref(), mcp::SECTION)?;
    if let Some(section) = table.get_ref().get(mcp::SECTION) {
        settings.mcp_servers = reader.servers(section)?;
    }
    Ok(settings)
}

/// Turns the tables of one file into settings, with errors that name the line.
struct SettingsReader<'a> {
    source: &'a str,
    name: &'a str,
    anchors: Anchors<'a>,
}

impl SettingsReader<'_> {
    /// Returns the `FILE:LINE` of a span, for an error message.
    fn location(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, text::line_at(self.source, span.start))
    }

    /// Reads a table's settings in the order in which they were written. The key `except` is left to the
    /// caller.
    fn settings(&self, table: &DeTable<'_>, except: &str) -> Result<Settings> {
        let mut entries: Vec<_> = table.iter().filter(|(key, _)| key.get_ref() != except).collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut settings = Settings::default();
        for (written, value) in entries {
            let key = find_key(written.get_ref(), value.get_ref())
                .map_err(|error| error.at(self.location(written.span())))?;
            let items: Vec<&Spanned<DeValue<'_>>> = match value.get_ref() {
                DeValue::Array(items) if key.is_list() => items.iter().collect(),
                _ => vec![value],
            };
            for item in items {
                let at_item = |error: Error| error.at(key.name()).at(self.location(item.span()));
                let value = scalar_text(item, self.source, key).map_err(at_item)?;
                settings.set(key, &value, self.anchors).map_err(at_item)?;
            }
        }
        Ok(settings)
    }

    fn servers(&self, section: &Spanned<DeValue<'_>>) -> Result<Vec<McpServer>> {
        let table = section.get_ref().as_table().ok_or_else(|| self.malformed_server(section.span()))?;
        table.iter().map(|(name, value)| self.server(name, value.get_ref())).collect()
    }

    fn server(&self, name: &Spanned<Cow<'_, str>>, value: &DeValue<'_>) -> Result<McpServer> {
        let at_name = |error: Error| error.at(self.location(name.span()));
        mcp::check_name(name.get_ref()).map_err(at_name)?;
        let table = value.as_table().ok_or_else(|| self.malformed_server(name.span()))?;
        let command = server_command(table).ok_or_else(|| self.malformed_server(name.span()))?;
        let settings = self.settings(table, "command")?;
        if !settings.mcp.is_empty() {
            let error =
                Error::new("an MCP server cannot be granted tools").fix("put `mcp` above the first table");
            return Err(at_name(error));
        }
        Ok(McpServer { name: name.get_ref().to_string(), command, settings })
    }

    fn malformed_server(&self, span: Range<usize>) -> Error {
        Error::new("an MCP server needs a table with a `command`")
            .fix(format!(r#"write [{}.NAME], and below it: command = ["PROGRAM", "ARGUMENT"]"#, mcp::SECTION))
            .at(self.location(span))
    }
}

/// Returns an MCP server's `command`, if that is a list of one or more strings.
fn server_command(table: &DeTable<'_>) -> Option<Vec<String>> {
    let words = table.get("command")?.get_ref().as_array()?;
    if words.is_empty() {
        return None;
    }
    words.iter().map(|word| word.get_ref().as_str().map(str::to_owned)).collect()
}

/// Looks up a key by its name. The error suggests the key that was probably meant.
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

/// Returns a TOML value as the text that the key's flag would take.
fn scalar_text(item: &Spanned<DeValue<'_>>, source: &str, key: Key) -> Result<String> {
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
