//! Checks a tool's options against `data/options.txt`, and puts them in the one form that the tool is known to understand.
//!
//! bashkit's tools pass over many options that they lack, or take them for files.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::bytes::RegexBuilder;

const TABLE: &str = include_str!("../data/options.txt");
/// The table's mark for an option that is not passed on, because it would change nothing.
const LEFT_OUT: &str = "-";

/// The table's section for each tool, by the tool's name.
static SECTIONS: LazyLock<HashMap<&str, ToolSection>> = LazyLock::new(|| {
    let mut sections = HashMap::new();
    for section in TABLE.split("\n[[").skip(1) {
        let (heading, lines) = section.split_once('\n').unwrap_or((section, ""));
        let (names, traits) = heading.split_once("]]").unwrap_or_default();
        sections.extend(names.split(' ').map(|name| (name, ToolSection { traits, lines })));
    }
    sections
});

/// Returns whether the table lists the tool `name`.
pub fn is_known_tool(name: &str) -> bool {
    SECTIONS.contains_key(name)
}

/// What follows an option. A pattern says what its value must match, and an empty one allows any value.
#[derive(Clone, Copy)]
enum ValueKind {
    Nothing,
    Value(&'static str),
    AttachedValueOrNothing(&'static str),
    TwoValues,
    /// The words up to `;` or `+`.
    Command,
}

/// An option that the table lists.
#[derive(Clone, Copy)]
struct OptionSpec {
    /// The spelling that the tool is given.
    passed_as: &'static str,
    value_kind: ValueKind,
}

/// A tool's section of the table.
#[derive(Clone, Copy)]
struct ToolSection {
    /// The words after the heading, which say how the tool's arguments are parsed.
    traits: &'static str,
    /// One line for each option.
    lines: &'static str,
}

impl ToolSection {
    fn has_trait(&self, wanted: &str) -> bool {
        self.traits.split(' ').any(|word| word == wanted)
    }

    fn trait_value(&self, wanted: &str) -> Option<&'static str> {
        self.traits.split(' ').find_map(|word| word.strip_prefix(wanted)?.strip_prefix('='))
    }

    fn find_option(&self, spelling: &str) -> Result<OptionSpec, String> {
        let line = self.lines.lines().find(|line| line.split(' ').any(|word| word == spelling));
        let line = line.ok_or_else(|| format!("the option {spelling}"))?;
        let value_kind = match line.rsplit(' ').next().unwrap_or_default() {
            "==" => ValueKind::TwoValues,
            "command" => ValueKind::Command,
            last if last.starts_with('=') => ValueKind::Value(&last[1..]),
            last if last.starts_with('?') => ValueKind::AttachedValueOrNothing(&last[1..]),
            _ => ValueKind::Nothing,
        };
        Ok(OptionSpec { passed_as: line.split(' ').next().unwrap_or_default(), value_kind })
    }
}

/// Returns whether `pattern` matches the whole of `value`.
pub fn matches(pattern: &str, value: &str) -> bool {
    let whole = RegexBuilder::new(&format!("(?s)^(?:{pattern})$")).unicode(false).build();
    whole.is_ok_and(|whole| whole.is_match(value.as_bytes()))
}

/// The state for normalizing one tool's arguments.
struct Parser<'a> {
    tool: ToolSection,
    words: std::slice::Iter<'a, String>,
    /// The options so far, as the tool will be given them.
    options: Vec<String>,
    /// The table's first spelling of each option so far.
    seen: Vec<&'static str>,
}

impl Parser<'_> {
    /// Adds one option with its value. `attached` is what follows the option in its own word.
    fn take(&mut self, spelling: &str, spec: OptionSpec, attached: Option<&str>) -> Result<(), String> {
        let check_value = |pattern: &str, value: &str| {
            if pattern.is_empty() || matches(pattern, value) {
                Ok(())
            } else {
                Err(format!("{spelling} {value}"))
            }
        };
        self.seen.push(spec.passed_as);
        let is_long = spec.passed_as.starts_with("--");
        match (spec.value_kind, attached) {
            (ValueKind::Value(pattern), _) => {
                let value = match attached {
                    Some(value) => value,
                    None => self.words.next().ok_or_else(|| format!("{spelling} with no value"))?,
                };
                check_value(pattern, value)?;
                if is_long {
                    self.options.push(format!("{}={value}", spec.passed_as));
                } else {
                    self.options.extend([spec.passed_as, value].map(str::to_owned));
                }
            }
            (ValueKind::AttachedValueOrNothing(pattern), Some(value)) => {
                check_value(pattern, value)?;
                self.options.push(format!("{}{}{value}", spec.passed_as, if is_long { "=" } else { "" }));
            }
            (_, Some(value)) => return Err(format!("{spelling}={value}")),
            (ValueKind::TwoValues, None) => {
                self.words.next();
                self.words.next();
            }
            (ValueKind::Command, None) => {
                for word in &mut self.words {
                    if word == ";" || word == "+" {
                        break;
                    }
                }
            }
            (_, None) if spec.passed_as == LEFT_OUT => {}
            (_, None) => self.options.push(spec.passed_as.to_owned()),
        }
        Ok(())
    }

    /// Refuses options that the table says do not go together.
    fn check_combination(&self) -> Result<(), String> {
        for group in self.tool.traits.split(' ').filter_map(|word| word.strip_prefix("one-of=")) {
            let used = |member: &'static str| member.split('|').find(|option| self.seen.contains(option));
            if let [one, other, ..] = group.split(',').filter_map(used).collect::<Vec<_>>()[..] {
                return Err(format!("{one} together with {other}"));
            }
        }
        Ok(())
    }

    /// Adds the options in one word, which may be a long option, a number or a cluster of letters.
    fn take_word(&mut self, word: &str) -> Result<(), String> {
        if let Ok(spec) = self.tool.find_option(word) {
            return self.take(word, spec, None);
        }
        if word.starts_with("--") || self.tool.has_trait("expression") {
            let (spelling, value) = word.split_once('=').unwrap_or((word, ""));
            return self.take(spelling, self.tool.find_option(spelling)?, Some(value));
        }
        if let Some(spelling) = self.tool.trait_value("number")
            && matches(r"-\d+", word)
        {
            return self.take(spelling, self.tool.find_option(spelling)?, Some(&word[1..]));
        }
        for (at, letter) in word.char_indices().skip(1) {
            let spelling = format!("-{letter}");
            let spec = self.tool.find_option(&spelling)?;
            let rest = &word[at + letter.len_utf8()..];
            if !matches!(spec.value_kind, ValueKind::Nothing) {
                return self.take(&spelling, spec, Some(rest).filter(|rest| !rest.is_empty()));
            }
            self.take(&spelling, spec, None)?;
        }
        Ok(())
    }
}

/// Returns the arguments to give the tool. The error says which of the options it lacks.
pub fn normalize(name: &str, arguments: &[String]) -> Result<Vec<String>, String> {
    let Some(&tool) = SECTIONS.get(name) else { return Ok(arguments.to_vec()) };
    if tool.has_trait("no-options") || arguments == ["--help"] || arguments == ["--version"] {
        return Ok(arguments.to_vec());
    }
    let spelled_out = if name == "tar" { spell_out_old_style(&tool, arguments) } else { arguments.to_vec() };
    let mut parser = Parser { tool, words: spelled_out.iter(), options: Vec::new(), seen: Vec::new() };
    let mut operands: Vec<String> = Vec::new();
    while let Some(word) = parser.words.next() {
        let is_operand = !word.starts_with('-')
            || word == "-"
            || parser.tool.trait_value("operands").is_some_and(|pattern| matches(pattern, word));
        if word == "--" {
            parser.options.push(word.clone());
            break;
        } else if is_operand {
            operands.push(word.clone());
            if parser.tool.has_trait("options-first") {
                break;
            }
        } else if parser.tool.has_trait("no-late-options") && !operands.is_empty() {
            return Err(format!("{word} after a file's name"));
        } else {
            parser.take_word(word)?;
        }
    }
    parser.check_combination()?;
    if parser.tool.has_trait("as-typed") || parser.tool.has_trait("expression") {
        return Ok(arguments.to_vec());
    }
    Ok(parser.options.into_iter().chain(operands).chain(parser.words.cloned()).collect())
}

/// Rewrites tar's old style as separate options. In `tar cfz a.tgz`, the first word has letters with no dash,
/// and their values follow it.
fn spell_out_old_style(tool: &ToolSection, arguments: &[String]) -> Vec<String> {
    let mut rest = arguments.iter();
    let mut spelled_out = Vec::new();
    if let Some(first) = arguments.first()
        && !first.starts_with('-')
    {
        rest.next();
        for letter in first.chars() {
            let spelling = format!("-{letter}");
            let takes_value =
                tool.find_option(&spelling).is_ok_and(|spec| matches!(spec.value_kind, ValueKind::Value(_)));
            spelled_out.push(spelling);
            if takes_value {
                spelled_out.extend(rest.next().cloned());
            }
        }
    }
    spelled_out.extend(rest.cloned());
    spelled_out
}
