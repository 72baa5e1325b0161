//! Quotes, escapes and variables in a Dockerfile's own arguments, which follow a shell's rules in part.

use std::iter::Peekable;
use std::str::Chars;

use gabion_base::{Error, Result, text};

const DEEPEST: usize = 16;
const LONGEST: usize = 1 << 20;
/// A pattern is tried at every place in a value.
const LONGEST_SEARCHED: usize = 1024;

/// Splits at spaces outside quotes, and leaves each word as it was written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_between = |character: char| {
        let is_plain = !std::mem::take(&mut is_escaped);
        match (character, quote) {
            _ if !is_plain => {}
            _ if character == escape && quote != Some('\'') => is_escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
        is_plain && quote.is_none() && character.is_whitespace()
    };
    text.split(is_between).filter(|word| !word.is_empty()).collect()
}

#[derive(Clone)]
pub struct Variables {
    pub escape: char,
    /// Of two for a name, the later counts.
    pub values: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Bare,
    Quoted,
    /// Quotes are plain characters in there.
    Document,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// One word, with any spaces in it.
    pub fn word(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), &[], Place::Bare, 0)
    }

    pub fn words(&self, text: &str) -> Result<Vec<String>> {
        split(text, self.escape).into_iter().map(|word| self.word(word)).collect()
    }

    pub fn document(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), &[], Place::Document, 0)
    }

    /// `NAME[=VALUE]...`
    pub fn pairs(&self, text: &str) -> Result<Vec<(String, Option<String>)>> {
        let pair = |word: &str| {
            let (name, value) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            Ok((self.word(name)?, value.map(|value| self.word(value)).transpose()?))
        };
        split(text, self.escape).into_iter().map(pair).collect()
    }

    /// Leaves the one of `ends` that it stops at.
    fn until(
        &self,
        rest: &mut Peekable<Chars<'_>>,
        ends: &[char],
        place: Place,
        depth: usize,
    ) -> Result<String> {
        let mut word = String::new();
        while let Some(character) = rest.next_if(|next| !ends.contains(next)) {
            match (character, place) {
                _ if depth > DEEPEST || word.len() > LONGEST => {
                    return Err(Error::new("a value is nested over 16 deep, or is over 1 MiB"));
                }
                ('$', _) => word += &self.variable(rest, depth)?,
                ('\'', Place::Bare) => {
                    word.extend(std::iter::from_fn(|| rest.next_if(|next| *next != '\'')));
                    rest.next().ok_or_else(|| unclosed('\''))?;
                }
                ('"', Place::Bare) => {
                    word += &self.until(rest, &['"'], Place::Quoted, depth + 1)?;
                    rest.next();
                }
                (_, Place::Bare) if character == self.escape => word.extend(rest.next()),
                _ if character == self.escape => {
                    let is_special = |next: &char| {
                        [self.escape, '$'].contains(next) || (*next == '"' && place == Place::Quoted)
                    };
                    word.push(rest.next_if(is_special).unwrap_or(character));
                }
                _ => word.push(character),
            }
        }
        ends.last().filter(|_| rest.peek().is_none()).map_or(Ok(word), |end| Err(unclosed(*end)))
    }

    fn variable(&self, rest: &mut Peekable<Chars<'_>>, depth: usize) -> Result<String> {
        let has_braces = rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| rest.next_if(|next| next.is_alphanumeric() || *next == '_')).collect();
        let value = self.get(&name);
        if !has_braces {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.to_owned());
        }
        let counts_empty = rest.next_if_eq(&':').is_some();
        let (operator, set) = (
            rest.next().ok_or_else(|| unclosed('}'))?,
            value.filter(|value| !(counts_empty && value.is_empty())),
        );
        let is_doubled = "#%/".contains(operator) && rest.next_if_eq(&operator).is_some();
        let mut argument =
            |ends: &[char]| self.until(rest, ends, Place::Bare, depth + 1).map(|word| (word, rest.next()));
        let value = value.unwrap_or_default();
        Ok(match operator {
            '}' if !name.is_empty() && !counts_empty => value.to_owned(),
            '-' => argument(&['}']).map(|(word, _)| set.map_or(word, str::to_owned))?,
            '+' => argument(&['}']).map(|(word, _)| set.map(|_| word).unwrap_or_default())?,
            '?' => {
                let (why, _) = argument(&['}'])?;
                let missing = || {
                    Error::new(text::escape(format!("{name} is not set: {why}")))
                        .fix(format!("give it: --build-arg {name}=VALUE"))
                };
                set.ok_or_else(missing)?.to_owned()
            }
            '#' | '%' | '/' if !counts_empty && value.len() <= LONGEST_SEARCHED => {
                let (pattern, end) = argument(if operator == '/' { &['/', '}'] } else { &['}'] })?;
                let replacement = if end == Some('/') { argument(&['}'])?.0 } else { String::new() };
                edit(value, operator, is_doubled, &pattern, &replacement)
            }
            _ => {
                return Err(Error::new(format!(
                    "this form of ${{{}...}} is not supported",
                    text::escape(name)
                ))
                .fix("use one of :- :+ :? # % /"));
            }
        })
    }
}

fn unclosed(end: char) -> Error {
    Error::new(format!("a closing {end} is missing"))
}

/// Takes off a start (`#`) or an end (`%`), or replaces (`/`). Doubled, that is the longest, or every one.
fn edit(value: &str, operator: char, is_doubled: bool, pattern: &str, replacement: &str) -> String {
    let pattern = glob::Pattern::new(pattern)
        .or_else(|_| glob::Pattern::new(&glob::Pattern::escape(pattern)))
        .unwrap_or_default();
    let mut cuts: Vec<usize> = value.char_indices().map(|(at, _)| at).chain([value.len()]).collect();
    if operator == '/' {
        let (mut edited, mut done) = (String::new(), 0);
        for start in &cuts {
            let is_due = *start >= done && (is_doubled || done == 0);
            if let Some(end) =
                cuts.iter().rfind(|end| is_due && *end > start && pattern.matches(&value[*start..**end]))
            {
                edited.extend([&value[done..*start], replacement]);
                done = *end;
            }
        }
        return edited + &value[done..];
    }
    if is_doubled == (operator == '#') {
        cuts.reverse();
    }
    let mut halves = cuts
        .into_iter()
        .map(|cut| value.split_at(cut))
        .map(|(start, end)| if operator == '#' { (start, end) } else { (end, start) });
    halves.find(|(taken, _)| pattern.matches(taken)).map_or(value, |(_, left)| left).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_read_as_in_a_shell() {
        let variables = Variables {
            escape: '\\',
            values: vec![("V".into(), "v1.2.3".into()), ("E".into(), String::new())],
        };
        for (written, read) in [
            (r#"$V ${V}x '$V' "$V \"a\" \b" \$V $ a\ b"#, r#"v1.2.3|v1.2.3x|$V|v1.2.3 "a" \b|$V|$|a b"#),
            ("${E:-a} ${E-a} ${U-${V}} ${V:+b} ${E:+b} ${E+b}", "a||v1.2.3|b||b"),
            (
                "${V#v} ${V##*.} ${V%.*} ${V%%.*} ${V/./-} ${V//./} ${V#x}",
                "1.2.3|3|v1.2|v1|v1-2.3|v123|v1.2.3",
            ),
        ] {
            assert_eq!(variables.words(written).unwrap().join("|"), read);
        }
        for written in ["'a", "\"a", "${V", "${V:1}", "${}", "${U:?needed}", &"${U:-".repeat(100)] {
            assert!(variables.word(written).is_err(), "{written}");
        }
    }
}
