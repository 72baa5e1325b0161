//! Ends a script that asks for something which this shell would do differently from bash.
//!
//! It is not enough for the one tool to fail, because `grep --odd x || echo none` and `$(stat -c %h a)` would
//! then go on with a wrong result.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use gabion_base::{Error, text};
use gabion_light::files::Files;
use regex::bytes::{Regex, RegexBuilder};

use crate::corrections;
use crate::limits::{DEVICE_READ_SIZE, MAX_SCRIPT_SIZE};
use crate::options::{self, matches};

// These three are bashkit's own limits, past which it leaves a range as it is or cuts the output short.
const MAX_BRACE_ITEMS: f64 = 10_000.0;
const MAX_SEQ_LINES: f64 = 100_000.0;
const MAX_YES_LINES: u64 = 10_000;
/// The limit on the number of named scripts that are checked ahead.
const MAX_SCRIPTS: usize = 32;

/// Matches a numeric brace range, such as `{1..9..2}`.
static RANGE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    RegexBuilder::new(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.(-?\d+))?\}").unicode(false).build().ok()
});

/// The first refusal of one command, and what its scripts have shown so far.
#[derive(Default)]
pub struct Refusals {
    first: OnceLock<String>,
    /// The flag that stops the interpreter.
    pub cancellation: OnceLock<Arc<AtomicBool>>,
    /// Whether a script mentions `yes`.
    has_endless_lines: AtomicBool,
    /// Whether a script mentions an endless device.
    has_endless_bytes: AtomicBool,
}

impl Refusals {
    /// Refuses the command and stops its interpreter. `what` completes "the simulated shell does not have".
    pub fn refuse(&self, what: String) {
        self.first.get_or_init(|| what);
        if let Some(cancellation) = self.cancellation.get() {
            cancellation.store(true, Ordering::Relaxed);
        }
    }

    /// Returns the error for the first refusal, if there has been one.
    pub fn error(&self) -> Option<Error> {
        let what = text::escape(self.first.get()?);
        Some(
            Error::new(format!("the simulated shell does not have {what}"))
                .fix("do without that, or use --isolation process"),
        )
    }

    /// Looks through a script before it runs, and through the files of shell code that it names.
    pub fn check_script(&self, script: &str, files: &Files, directory: &Path) {
        let mut pending = vec![script.to_owned()];
        let mut budget = MAX_SCRIPTS;
        while let Some(script) = pending.pop() {
            for test in script.split("[[ ").skip(1).filter_map(|rest| Some(rest.split_once(" ]]")?.0)) {
                if let Some(operator) = test.split(' ').find(|word| ["-nt", "-ot", "-ef"].contains(word)) {
                    self.refuse(format!("{operator} within [[ ]]; [ ] has -nt and -ot"));
                }
            }
            for word in script.split(|found: char| found.is_whitespace() || ";|&()<>'\"".contains(found)) {
                self.check_word(word);
                if budget > 0 && (word.ends_with(".sh") || word.starts_with("./")) {
                    budget -= 1;
                    let content = files.read(&directory.join(word), MAX_SCRIPT_SIZE).unwrap_or_default();
                    if word.ends_with(".sh") || content.starts_with(b"#!") {
                        pending.push(String::from_utf8_lossy(&content).into_owned());
                    }
                }
            }
        }
    }

    fn check_word(&self, word: &str) {
        self.has_endless_lines.fetch_or(word == "yes", Ordering::Relaxed);
        let is_endless = ["/dev/zero", "/dev/urandom", "/dev/random"].contains(&word);
        self.has_endless_bytes.fetch_or(is_endless, Ordering::Relaxed);
        if word.contains("..") && count_brace_items(word) > MAX_BRACE_ITEMS {
            self.refuse(format!("ranges of over {MAX_BRACE_ITEMS} items, such as {word}"));
        }
    }

    /// Returns the arguments to give the tool, or `None` if it or anything before it has been refused.
    pub fn check_tool(&self, name: &str, arguments: &[String]) -> Option<Vec<String>> {
        match self.prepare_arguments(name, arguments) {
            Ok(arguments) if self.first.get().is_none() => Some(arguments),
            Ok(_) => None,
            Err(what) => {
                self.refuse(format!("{what}, for {name}"));
                None
            }
        }
    }

    /// Normalizes and corrects a tool's arguments. The error says what the tool lacks.
    fn prepare_arguments(&self, name: &str, arguments: &[String]) -> Result<Vec<String>, String> {
        let mut arguments = options::normalize(name, arguments)?;
        if let Some(what) = self.unsupported(name, &arguments) {
            return Err(what);
        }
        corrections::correct(name, &mut arguments);
        Ok(arguments)
    }

    /// Returns what the tool lacks, in the cases that the table of options cannot express. `arguments` have
    /// been normalized.
    fn unsupported(&self, name: &str, arguments: &[String]) -> Option<String> {
        let has = |wanted: &str| arguments.iter().any(|word| word == wanted);
        let has_part = |wanted: &str| arguments.iter().any(|word| word.contains(wanted));
        let has_match = |pattern: &str| arguments.iter().any(|word| matches(pattern, word));
        let count_after = |option: &str| {
            let mut pairs = arguments.windows(2);
            pairs.rfind(|pair| pair[0] == option).and_then(|pair| pair[1].parse().ok()).unwrap_or(0_u64)
        };
        let what = match name {
            "awk" | "gawk" | "mawk" | "nawk"
                if has_part("|") && has_match(r#".*print[^;}\n]*[^|]\|\s*"[^"]*"\s*[;}\n].*"#) =>
            {
                "pipes to commands"
            }
            "grep" | "egrep"
                if (name == "egrep" || has("-E"))
                    && has_part("{")
                    && has_match(r"(.*[^\\\[])?[|(^]\{.*|\{.*") =>
            {
                r"a brace that repeats nothing; write \{"
            }
            "touch" if arguments.iter().any(|word| word.ends_with('/')) => "a name that ends in a slash",
            "dd" => return arguments.iter().find(|word| !is_known_to_dd(word)).cloned(),
            "du" if !has("-b") => "sizes in blocks; -b counts bytes",
            "expr" if arguments.len() > 3 && !has("substr") => "more than one operator; $((...)) has that",
            "find" if prints_after_command(arguments) => "-print after an -exec that may print too",
            "grep" | "egrep" | "fgrep" if !has("-r") && !has("-R") && has_part("--include=") => {
                "--include without -r"
            }
            "head" if self.has_endless_lines.load(Ordering::Relaxed) && count_after("-n") > MAX_YES_LINES => {
                "over 10,000 lines of yes"
            }
            "head"
                if self.has_endless_bytes.load(Ordering::Relaxed) && count_after("-c") > DEVICE_READ_SIZE =>
            {
                "over 1 MiB of a device; dd has that"
            }
            "printf" if arguments.first().is_some_and(|format| format.contains(r"\x00")) => r"\x00; write \0",
            "seq" if count_seq_lines(arguments) > MAX_SEQ_LINES => "over 100,000 lines",
            "test" | "[" if arguments.len() > 2 && has("-ef") => "the operator -ef",
            "umask" if !arguments.iter().all(|word| ["-S", "022", "0022"].contains(&word.as_str())) => {
                "any mask but 022"
            }
            "xxd" if count_xxd_files(arguments) > 1 => "a file to write to",
            _ => return None,
        };
        Some(what.to_owned())
    }
}

/// Returns the number of words to which the numeric ranges in `word` expand.
fn count_brace_items(word: &str) -> f64 {
    let mut items = 1.0;
    for range in RANGE.iter().flat_map(|range| range.captures_iter(word.as_bytes())) {
        let number = |group: usize| str::from_utf8(range.get(group)?.as_bytes()).ok()?.parse::<f64>().ok();
        let step = number(3).unwrap_or(1.0).abs().max(1.0);
        items *= ((number(2).unwrap_or(0.0) - number(1).unwrap_or(0.0)).abs() / step).floor() + 1.0;
    }
    items
}

fn count_seq_lines(arguments: &[String]) -> f64 {
    let mut words = arguments.iter();
    let mut numbers = Vec::new();
    while let Some(word) = words.next() {
        if word == "-s" || word == "-f" {
            words.next();
        } else if let Ok(number) = word.parse::<f64>() {
            numbers.push(number);
        }
    }
    match numbers[..] {
        [last] => last,
        [first, last] => last - first + 1.0,
        [first, step, last] => (last - first) / step + 1.0,
        _ => 0.0,
    }
}

fn count_xxd_files(arguments: &[String]) -> usize {
    arguments.iter().filter(|word| !word.starts_with('-') && word.parse::<u64>().is_err()).count()
}

fn is_known_to_dd(operand: &str) -> bool {
    let key = operand.split('=').next().unwrap_or_default();
    ["if", "of", "bs", "count", "skip", "seek"].contains(&key)
        || ["status=none", "conv=notrunc"].contains(&operand)
}

/// Returns whether `find` would print after a command that may print too. bashkit's `find` loses that output.
fn prints_after_command(arguments: &[String]) -> bool {
    let Some(start) = arguments.iter().position(|word| word.starts_with("-exec")) else { return false };
    let rest = &arguments[start + 1..];
    let is_silent = rest.iter().any(|word| ["-q", "test", "["].contains(&word.as_str()));
    !is_silent && rest.iter().any(|word| word.starts_with("-print"))
}
