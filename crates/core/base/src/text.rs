//! Makes untrusted bytes safe to show in a terminal or in JSON, and has a few other helpers for text.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Serialize;

/// Whether a terminal could act on the character, or the character could disguise the text around it.
pub fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// Converts bytes to text for a JSON field. UTF-8 is kept exactly, and any other byte becomes `\xNN`.
pub fn lossy(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Converts bytes to one line for a terminal, with every unsafe character spelled out.
pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for character in lossy(bytes.as_ref()).chars() {
        if is_unsafe(character) {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// Escapes a path for a terminal.
pub fn path(path: &Path) -> String {
    escape(path.as_os_str().as_bytes())
}

/// Escapes a word, and quotes it if a shell would not otherwise read it as one argument.
pub fn word(bytes: impl AsRef<[u8]>) -> String {
    let text = escape(bytes);
    let needs_no_quotes = |character: char| character.is_alphanumeric() || "_-./:=,@%+".contains(character);
    if !text.is_empty() && text.chars().all(needs_no_quotes) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Joins words into an escaped command line, quoted as for a shell.
pub fn command_line<T: AsRef<[u8]>>(words: impl IntoIterator<Item = T>) -> String {
    words.into_iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Writes a number with its noun, such as `1 host` or `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Writes one line of JSON that is also safe to print: serde_json alone lets C1 and bidi controls through.
pub fn write_json<T: Serialize>(out: &mut impl io::Write, value: &T) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, PrintableFormatter))?;
    out.write_all(b"\n")
}

/// A JSON formatter that writes each unsafe character as a `\u` escape.
struct PrintableFormatter;

impl serde_json::ser::Formatter for PrintableFormatter {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        let mut written = 0;
        for (at, found) in text.match_indices(is_unsafe) {
            out.write_all(&text.as_bytes()[written..at])?;
            for unit in found.encode_utf16() {
                write!(out, "\\u{unit:04x}")?;
            }
            written = at + found.len();
        }
        out.write_all(&text.as_bytes()[written..])
    }
}

/// Splits `NAME=VALUE` at the first equals sign.
pub fn assignment(entry: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_bytes();
    let equals = bytes.iter().position(|byte| *byte == b'=')?;
    Some((OsStr::from_bytes(&bytes[..equals]), OsStr::from_bytes(&bytes[equals + 1..])))
}

/// Returns the number of the line that holds the byte at `offset`, counted from 1.
pub fn line_at(source: &str, offset: usize) -> usize {
    source.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn controls_and_stray_bytes_are_spelled_out() {
        assert_eq!(escape(b"a\x1b[2J\n\xff"), r"a\u{1b}[2J\n\xff");
        assert_eq!(escape("gnp.\u{202e}exe é"), r"gnp.\u{202e}exe é");
        assert_eq!(command_line(["sh", "-c", "echo 'hi'", ""]), r"sh -c 'echo '\''hi'\''' ''");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn json_is_printable_and_exact(text in "[a\\\\\"\u{0}-\u{a0}\u{2020}-\u{2070}\u{e0041}]*") {
            let mut line = Vec::new();
            write_json(&mut line, &text).unwrap();
            let line = String::from_utf8(line).unwrap();
            prop_assert!(!line.trim_end_matches('\n').contains(is_unsafe));
            prop_assert_eq!(serde_json::from_str::<String>(&line).unwrap(), text);
        }
    }
}
