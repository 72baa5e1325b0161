//! The tool `tr`, which works on bytes.

use bashkit::async_trait;
use clap::Parser;

use super::{Tool, ToolCall, ToolResult};

/// Translate, squeeze or delete bytes
#[derive(Parser)]
#[command(name = "tr", args_override_self = true)]
pub struct Tr {
    #[arg(short, long)]
    complement: bool,
    #[arg(short, long)]
    delete: bool,
    #[arg(short, long)]
    squeeze_repeats: bool,
    #[arg(short, long)]
    truncate_set1: bool,
    #[arg(required = true, num_args = 1..=2, allow_hyphen_values = true)]
    sets: Vec<String>,
}

/// Returns the test for the character class `[:name:]`.
fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\x0b\x0c\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

/// Takes one byte, which may be written as an escape, off the start of `rest`.
fn take_byte(rest: &mut &[u8]) -> Option<u8> {
    let first = *rest.split_off_first()?;
    if first != b'\\' || rest.is_empty() {
        return Some(first);
    }
    let digits = rest.iter().take(3).take_while(|byte| (b'0'..=b'7').contains(byte)).count();
    if digits > 0 {
        return u8::from_str_radix(str::from_utf8(rest.split_off(..digits)?).ok()?, 8).ok();
    }
    let letter = *rest.split_off_first()?;
    // These letters stand for the control characters from 7 to 13, in order.
    let control = b"abtnvfr".iter().position(|known| *known == letter);
    Some(control.map_or(letter, |index| 7 + index as u8))
}

/// Returns the bytes of a set, or `None` if it is invalid, or has a repeat or an equivalence class.
fn expand(typed: &str) -> Option<Vec<u8>> {
    let mut rest = typed.as_bytes();
    let mut set = Vec::new();
    while !rest.is_empty() {
        if let Some(inner) = rest.strip_prefix(b"[:")
            && let Some(length) = inner.windows(2).position(|pair| pair == b":]")
        {
            set.extend((0..=u8::MAX).filter(class(&inner[..length])?));
            rest = &inner[length + 2..];
            continue;
        }
        if let [b'[', b'=', _, b'=', ..] | [b'[', _, b'*', ..] | [b'[', b'\\', _, b'*', ..] = rest {
            return None;
        }
        let first = take_byte(&mut rest)?;
        if let [b'-', _, ..] = rest {
            rest = &rest[1..];
            set.extend(first..=take_byte(&mut rest).filter(|last| *last >= first)?);
        } else {
            set.push(first);
        }
    }
    Some(set)
}

#[async_trait]
impl Tool for Tr {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mut sets = Vec::new();
        for typed in &self.sets {
            sets.push(
                expand(typed)
                    .ok_or_else(|| (1, format!("the set '{typed}' is invalid, or has [c*] or [=c=]")))?,
            );
        }
        if self.complement {
            sets[0] = (0..=u8::MAX).filter(|byte| !sets[0].contains(byte)).collect();
        }
        // The table has what each byte becomes, or `None` if it is deleted.
        let mut table: Vec<Option<u8>> = (0..=u8::MAX).map(Some).collect();
        match &sets[..] {
            [deleted, more @ ..] if self.delete && more.is_empty() != self.squeeze_repeats => {
                for byte in deleted {
                    table[usize::from(*byte)] = None;
                }
            }
            [_] if self.squeeze_repeats && !self.delete => {}
            [from, to] if !self.delete && !to.is_empty() => {
                for (index, byte) in from.iter().enumerate() {
                    if index < to.len() || !self.truncate_set1 {
                        table[usize::from(*byte)] = to.get(index).or(to.last()).copied();
                    }
                }
            }
            _ => return Err((1, "it has too many sets, or too few".to_owned())),
        }
        let squeezed = if self.squeeze_repeats { sets.last() } else { None };
        for byte in call.input.iter().filter_map(|byte| table[usize::from(*byte)]) {
            if call.output.last() != Some(&byte) || !squeezed.is_some_and(|set| set.contains(&byte)) {
                call.output.push(byte);
            }
        }
        Ok(0)
    }
}
