//! Expands the quotes, escapes and variables in a Dockerfile's own arguments, which follow a shell's rules in part.

use std::iter::Peekable;
use std::str::Chars;

use gabion_base::{Error, Result, text};
use glob::Pattern;

const MAX_NESTING: usize = 16;
const MAX_VALUE_LENGTH: usize = 1 << 20;
/// A pattern is tried at every place in a value, so it may only be applied to a short one.
const MAX_SEARCHED_LENGTH: usize = 1024;

/// The text that is left to expand.
type Input<'a> = Peekable<Chars<'a>>;

/// Splits at whitespace outside quotes, and leaves each word as it was written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut words = Vec::new();
    let mut word_start = 0;
    let mut open_quote = None;
    let mut is_escaped = false;
    for (index, character) in text.char_indices() {
        if is_escaped {
            is_escaped = false;
            continue;
        }
        if character == escape && open_quote != Some('\'') {
            is_escaped = true;
        } else if open_quote.is_none() && matches!(character, '"' | '\'') {
            open_quote = Some(character);
        } else if open_quote == Some(character) {
            open_quote = None;
        }
        if open_quote.is_none() && character.is_whitespace() {
            words.push(&text[word_start..index]);
            word_start = index + character.len_utf8();
        }
    }
    words.push(&text[word_start..]);
    words.retain(|word| !word.is_empty());
    words
}

/// The variables that an instruction's arguments can use, from `ARG` and `ENV`.
#[derive(Clone)]
pub struct Variables {
    /// The Dockerfile's escape character.
    pub escape: char,
    /// The names and values. If a name comes twice, the later value counts.
    pub values: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    Unquoted,
    DoubleQuoted,
    /// In a here-document, quotes are plain characters.
    HereDocument,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().rfind(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// Expands the text as one word, even if it has spaces in it.
    pub fn word(&self, text: &str) -> Result<String> {
        self.expand_until(&mut text.chars().peekable(), &[], Quoting::Unquoted, 0)
    }

    /// Splits the text into words, and expands each.
    pub fn words(&self, text: &str) -> Result<Vec<String>> {
        split(text, self.escape).into_iter().map(|word| self.word(word)).collect()
    }

    /// Expands the text of a here-document.
    pub fn document(&self, text: &str) -> Result<String> {
        self.expand_until(&mut text.chars().peekable(), &[], Quoting::HereDocument, 0)
    }

    /// Splits and expands `NAME[=VALUE]...`.
    pub fn pairs(&self, text: &str) -> Result<Vec<(String, Option<String>)>> {
        let mut pairs = Vec::new();
        for word in split(text, self.escape) {
            pairs.push(match word.split_once('=') {
                Some((name, value)) => (self.word(name)?, Some(self.word(value)?)),
                None => (self.word(word)?, None),
            });
        }
        Ok(pairs)
    }

    /// Expands the input up to one of the `terminators`, which it leaves there. With no terminators, it expands all.
    fn expand_until(
        &self,
        input: &mut Input<'_>,
        terminators: &[char],
        quoting: Quoting,
        depth: usize,
    ) -> Result<String> {
        let mut expanded = String::new();
        while let Some(character) = input.next_if(|next| !terminators.contains(next)) {
            if depth > MAX_NESTING || expanded.len() > MAX_VALUE_LENGTH {
                return Err(Error::new("a value is nested over 16 deep, or is over 1 MiB"));
            }
            match character {
                '$' => expanded += &self.expand_variable(input, depth)?,
                '\'' if quoting == Quoting::Unquoted => {
                    expanded += &take_while(input, |next| next != '\'');
                    input.next().ok_or_else(|| unclosed('\''))?;
                }
                '"' if quoting == Quoting::Unquoted => {
                    expanded += &self.expand_until(input, &['"'], Quoting::DoubleQuoted, depth + 1)?;
                    input.next();
                }
                _ if character == self.escape => expanded.extend(self.unescape(input, quoting)),
                _ => expanded.push(character),
            }
        }
        if let Some(terminator) = terminators.last()
            && input.peek().is_none()
        {
            return Err(unclosed(*terminator));
        }
        Ok(expanded)
    }

    /// Returns the character that an escape character stands for. Outside quotes it escapes anything. Elsewhere it
    /// escapes only what would be special there, and otherwise stands for itself.
    fn unescape(&self, input: &mut Input<'_>, quoting: Quoting) -> Option<char> {
        if quoting == Quoting::Unquoted {
            return input.next();
        }
        let is_special = |next: &char| {
            *next == self.escape || *next == '$' || (*next == '"' && quoting == Quoting::DoubleQuoted)
        };
        Some(input.next_if(is_special).unwrap_or(self.escape))
    }

    /// Expands what follows a `$`: `NAME`, `{NAME}`, or `{NAME` with an operator and its arguments.
    fn expand_variable(&self, input: &mut Input<'_>, depth: usize) -> Result<String> {
        let has_braces = input.next_if_eq(&'{').is_some();
        let name = take_while(input, |next| next.is_alphanumeric() || next == '_');
        let value = self.get(&name).unwrap_or_default();
        if !has_braces {
            return Ok(if name.is_empty() { "$" } else { value }.to_owned());
        }

        // After a colon, an empty value counts as unset.
        let has_colon = input.next_if_eq(&':').is_some();
        let is_set = if has_colon { !value.is_empty() } else { self.get(&name).is_some() };
        let operator = input.next().ok_or_else(|| unclosed('}'))?;
        match operator {
            '}' if !name.is_empty() && !has_colon => Ok(value.to_owned()),
            '-' => {
                let default = self.expand_last_argument(input, depth)?;
                Ok(if is_set { value.to_owned() } else { default })
            }
            '+' => {
                let alternative = self.expand_last_argument(input, depth)?;
                Ok(if is_set { alternative } else { String::new() })
            }
            '?' => {
                let message = self.expand_last_argument(input, depth)?;
                if !is_set {
                    return Err(Error::new(text::escape(format!("{name} is not set: {message}")))
                        .fix(format!("give it: --build-arg {name}=VALUE")));
                }
                Ok(value.to_owned())
            }
            '#' | '%' | '/' if !has_colon && value.len() <= MAX_SEARCHED_LENGTH => {
                self.apply_pattern_operator(value, operator, input, depth)
            }
            _ => Err(Error::new(format!("this form of ${{{}...}} is not supported", text::escape(name)))
                .fix("use one of :- :+ :? # % /")),
        }
    }

    /// Expands the input up to a closing brace, and takes that too.
    fn expand_last_argument(&self, input: &mut Input<'_>, depth: usize) -> Result<String> {
        let argument = self.expand_until(input, &['}'], Quoting::Unquoted, depth + 1)?;
        input.next();
        Ok(argument)
    }

    /// Removes the shortest start (`#`) or end (`%`) of the value that matches a pattern, or replaces the first match
    /// (`/`). A doubled operator removes the longest, or replaces every match.
    fn apply_pattern_operator(
        &self,
        value: &str,
        operator: char,
        input: &mut Input<'_>,
        depth: usize,
    ) -> Result<String> {
        let is_doubled = input.next_if_eq(&operator).is_some();
        if operator == '/' {
            let pattern = self.expand_until(input, &['/', '}'], Quoting::Unquoted, depth + 1)?;
            let has_replacement = input.next() == Some('/');
            let replacement =
                if has_replacement { self.expand_last_argument(input, depth)? } else { String::new() };
            return Ok(replace_matches(value, &compile(&pattern), &replacement, is_doubled));
        }
        let pattern = compile(&self.expand_last_argument(input, depth)?);
        let rest = if operator == '#' {
            remove_prefix(value, &pattern, is_doubled)
        } else {
            remove_suffix(value, &pattern, is_doubled)
        };
        Ok(rest.to_owned())
    }
}

/// Takes characters for as long as they pass the test, and leaves the first that does not.
fn take_while(input: &mut Input<'_>, test: impl Fn(char) -> bool) -> String {
    let mut taken = String::new();
    while let Some(character) = input.next_if(|next| test(*next)) {
        taken.push(character);
    }
    taken
}

fn unclosed(terminator: char) -> Error {
    Error::new(format!("a closing {terminator} is missing"))
}

/// A pattern that is malformed is taken literally.
fn compile(pattern: &str) -> Pattern {
    Pattern::new(pattern).or_else(|_| Pattern::new(&Pattern::escape(pattern))).unwrap_or_default()
}

/// Returns each index at which the text can be cut, from 0 to its length.
fn char_boundaries(text: &str) -> Vec<usize> {
    text.char_indices().map(|(index, _)| index).chain([text.len()]).collect()
}

fn remove_prefix<'a>(value: &'a str, pattern: &Pattern, longest: bool) -> &'a str {
    let mut cuts = char_boundaries(value).into_iter().filter(|cut| pattern.matches(&value[..*cut]));
    let cut = if longest { cuts.next_back() } else { cuts.next() };
    &value[cut.unwrap_or(0)..]
}

fn remove_suffix<'a>(value: &'a str, pattern: &Pattern, longest: bool) -> &'a str {
    let mut cuts = char_boundaries(value).into_iter().filter(|cut| pattern.matches(&value[*cut..]));
    let cut = if longest { cuts.next() } else { cuts.next_back() };
    &value[..cut.unwrap_or(value.len())]
}

/// Replaces the first match, or `all` of them. Each match is as long as it can be, and is never empty.
fn replace_matches(value: &str, pattern: &Pattern, replacement: &str, all: bool) -> String {
    let boundaries = char_boundaries(value);
    let mut replaced = String::new();
    let mut consumed = 0;
    for &start in &boundaries {
        if start < consumed {
            continue;
        }
        let match_end = boundaries.iter().rfind(|&&end| end > start && pattern.matches(&value[start..end]));
        if let Some(&end) = match_end {
            replaced.push_str(&value[consumed..start]);
            replaced.push_str(replacement);
            consumed = end;
            if !all {
                break;
            }
        }
    }
    replaced + &value[consumed..]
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
