//! Decides whether a script reads its standard input. bashkit must be given the whole input before it starts,
//! and waiting for the end of an input that nobody wants would hang on a terminal or an open pipe.

use std::collections::HashSet;
use std::path::Path;

use bashkit::parser::{
    AssignmentValue, Command, CompoundCommand, Parser, Redirect, RedirectKind, SimpleCommand, Word, WordPart,
};
use gabion_light::files::Files;

use crate::limits::MAX_SCRIPT_SIZE;

/// The tools that always read their input.
const ALWAYS_READERS: &str = "mapfile read readarray tee tr xargs envsubst bc";
/// The tools that read their input unless they are given a file. Each row has their names, the letters of
/// their options that take a value, and the number of operands that come before the files.
#[rustfmt::skip]
const FILTERS: &[(&str, &str, usize)] = &[
    ("cat tac rev wc md5sum sha1sum sha256sum sha512sum cksum strings hexdump gzip gunzip zcat bash sh tsort", "", 0),
    ("head tail shuf", "nc", 0), ("sort", "ktoS", 0), ("uniq", "fsw", 0), ("cut", "bcdf", 0), ("paste", "d", 0),
    ("base64 fold fmt", "w", 0), ("nl", "bnsvw", 0), ("od", "AjNtw", 0), ("xxd", "clsg", 0), ("column", "cos", 0),
    ("expand unexpand", "t", 0), ("iconv", "ft", 0), ("split", "abln", 0),
    ("grep egrep fgrep", "ABCmef", 1), ("sed", "ef", 1), ("jq yq", "", 1), ("awk", "Fvf", 1),
];
/// The tools that run the command which follows their own options, assignments and time limit.
const WRAPPERS: &str = "env timeout command exec nice nohup";
/// The limit on how deeply scripts that run scripts are followed.
const MAX_DEPTH: usize = 4;
/// A wrapper with this many arguments is not looked into.
const MAX_WRAPPER_ARGUMENTS: usize = 256;

/// Returns whether `script`, run in `directory`, appears to read its standard input.
pub fn is_read_by(script: &str, files: &Files, directory: &Path) -> bool {
    let mut search = InputSearch { files, directory, readers: HashSet::new(), depth: 0 };
    script.contains("</dev/stdin") || script.contains("< /dev/stdin") || search.script(script)
}

/// A search through a script. Each method returns whether its part of the script reads the input.
struct InputSearch<'a> {
    files: &'a Files,
    directory: &'a Path,
    /// The names of the script's functions that read the input.
    readers: HashSet<String>,
    depth: usize,
}

/// Returns the text of a word that needs no expansion.
fn literal(word: &Word) -> Option<String> {
    word.parts
        .iter()
        .map(|part| if let WordPart::Literal(text) = part { Some(text.as_str()) } else { None })
        .collect()
}

/// Returns whether a command with these redirections reads the input, or `None` if they do not redirect it.
fn redirected(redirects: &[Redirect]) -> Option<bool> {
    use RedirectKind::{HereDoc, HereDocStrip, HereString, Input};
    let is_input = |redirect: &&Redirect| {
        matches!(redirect.kind, Input | HereDoc | HereDocStrip | HereString) && redirect.fd.unwrap_or(0) == 0
    };
    redirects
        .iter()
        .rfind(is_input)
        .map(|redirect| literal(&redirect.target).as_deref() == Some("/dev/stdin"))
}

impl InputSearch<'_> {
    fn script(&mut self, script: &str) -> bool {
        self.depth += 1;
        let reads = self.depth <= MAX_DEPTH && self.any(&Parser::new(script).parse_recovering().0.commands);
        self.depth -= 1;
        reads
    }

    fn file(&mut self, name: &str) -> bool {
        match self.files.read(&self.directory.join(name), MAX_SCRIPT_SIZE) {
            Ok(script) => self.script(&String::from_utf8_lossy(&script)),
            Err(_) => false,
        }
    }

    fn any<'c>(&mut self, commands: impl IntoIterator<Item = &'c Command>) -> bool {
        for command in commands {
            if self.command(command) {
                return true;
            }
        }
        false
    }

    fn command(&mut self, command: &Command) -> bool {
        match command {
            Command::Simple(simple) => self.simple(simple),
            Command::Pipeline(pipeline) => self.any(pipeline.commands.first()),
            Command::List(list) => {
                self.any([&*list.first].into_iter().chain(list.rest.iter().map(|(_, next)| next)))
            }
            Command::Compound(compound, redirects) => match redirected(redirects) {
                Some(reads) => reads,
                None => self.compound(compound),
            },
            Command::Function(function) => {
                if self.command(&function.body) {
                    self.readers.insert(function.name.clone());
                }
                false
            }
        }
    }

    fn compound(&mut self, compound: &CompoundCommand) -> bool {
        match compound {
            CompoundCommand::If(branches) => {
                let others =
                    branches.elif_branches.iter().flat_map(|(condition, body)| condition.iter().chain(body));
                let last = branches.else_branch.iter().flatten();
                self.any(branches.condition.iter().chain(&branches.then_branch).chain(others).chain(last))
            }
            CompoundCommand::For(each) => self.words(each.words.iter().flatten()) || self.any(&each.body),
            CompoundCommand::ArithmeticFor(each) => self.any(&each.body),
            CompoundCommand::While(repeat) => self.any(repeat.condition.iter().chain(&repeat.body)),
            CompoundCommand::Until(repeat) => self.any(repeat.condition.iter().chain(&repeat.body)),
            CompoundCommand::Case(case) => {
                self.words([&case.word]) || self.any(case.cases.iter().flat_map(|case| &case.commands))
            }
            CompoundCommand::Subshell(body) | CompoundCommand::BraceGroup(body) => self.any(body),
            CompoundCommand::Time(timed) => self.any(timed.command.as_deref()),
            CompoundCommand::Conditional(words) => self.words(words),
            CompoundCommand::Select(_) => true,
            CompoundCommand::Arithmetic(_) | CompoundCommand::Coproc(_) => false,
        }
    }

    fn words<'w>(&mut self, words: impl IntoIterator<Item = &'w Word>) -> bool {
        for part in words.into_iter().flat_map(|word| &word.parts) {
            if let WordPart::CommandSubstitution(commands) = part
                && self.any(commands)
            {
                return true;
            }
        }
        false
    }

    fn simple(&mut self, simple: &SimpleCommand) -> bool {
        let assigned = simple.assignments.iter().flat_map(|assignment| match &assignment.value {
            AssignmentValue::Scalar(word) => std::slice::from_ref(word),
            AssignmentValue::Array(words) => words,
        });
        let text = |word: &Word| literal(word).unwrap_or_else(|| "$".into());
        let arguments: Vec<String> = simple.args.iter().map(text).collect();
        if self.words(assigned.chain(&simple.args)) {
            return true;
        }
        match redirected(&simple.redirects) {
            Some(reads) => reads,
            None => self.tool(&text(&simple.name), &arguments),
        }
    }

    fn tool(&mut self, name: &str, arguments: &[String]) -> bool {
        let name =
            ["/bin/", "/usr/bin/"].iter().find_map(|directory| name.strip_prefix(directory)).unwrap_or(name);
        let is_in = |names: &str| names.split(' ').any(|known| known == name);
        let names_input = |word: &String| {
            word.ends_with("@-")
                || word.ends_with("/dev/stdin")
                || (word == "-" && !is_in("cd echo printf curl wget"))
        };
        if is_in(ALWAYS_READERS) || self.readers.contains(name) || arguments.iter().any(names_input) {
            return true;
        }
        if is_in(WRAPPERS) {
            return self.wrapped_command(arguments);
        }
        let filter = FILTERS.iter().find(|(names, ..)| is_in(names));
        let value_letters = filter.map_or("", |(_, letters, _)| letters);
        let operands = operands(arguments, value_letters);
        // With such an option, the program or the pattern is not an operand.
        let has_program = arguments
            .iter()
            .any(|word| ["-e", "-f"].contains(&word.as_str()) && takes_value(word, value_letters));
        let has_flag = |letters: &str| {
            let mut flags = arguments.iter().filter(|word| word.starts_with('-') && !word.starts_with("--"));
            flags.any(|flag| flag.contains(|letter| letters.contains(letter)))
        };
        match (name, operands.first()) {
            ("tar", _) => arguments.first().is_some_and(|mode| {
                !mode.starts_with("--") && mode.contains(['x', 't']) && !mode.contains('f') && !has_flag("f")
            }),
            ("eval", _) => self.script(&arguments.join(" ")),
            ("bash" | "sh", Some(script)) if has_flag("c") => self.script(script),
            ("bash" | "sh" | "source" | ".", Some(file)) => self.file(file),
            ("grep" | "egrep" | "fgrep", _) if has_flag("rR") => false,
            ("jq", _) if has_flag("n") => false,
            ("patch", _) => {
                !arguments.iter().any(|word| word.starts_with("-i") || word.starts_with("--input"))
            }
            ("dd", _) => !arguments.iter().any(|word| word.starts_with("if=")),
            ("curl", _) => arguments.windows(2).any(|pair| pair[0] == "-T" && pair[1] == "-"),
            _ if name.contains('/') => self.file(name),
            _ => filter.is_some_and(|(.., leading_operands)| {
                operands.len() + usize::from(has_program) <= *leading_operands
                    && !arguments.iter().any(|word| word == "--help" || word == "--version")
            }),
        }
    }

    fn wrapped_command(&mut self, arguments: &[String]) -> bool {
        if arguments.len() >= MAX_WRAPPER_ARGUMENTS {
            return false;
        }
        let is_for_wrapper = |word: &String| {
            word.contains('=') || word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        };
        match arguments.iter().position(|word| !is_for_wrapper(word)) {
            Some(at) => self.tool(&arguments[at], &arguments[at + 1..]),
            None => false,
        }
    }
}

/// Returns whether `word` is a short option whose letter is one of `value_letters`.
fn takes_value(word: &str, value_letters: &str) -> bool {
    word.strip_prefix('-').is_some_and(|letter| letter.len() == 1 && value_letters.contains(letter))
}

/// Returns the arguments that are neither options nor their values.
fn operands<'a>(arguments: &'a [String], value_letters: &str) -> Vec<&'a String> {
    let mut operands = Vec::new();
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        if !word.starts_with('-') {
            operands.push(word);
        }
        let value_count = match word.as_str() {
            "--arg" | "--argjson" | "--slurpfile" | "--rawfile" => 2,
            "--indent" => 1,
            _ => usize::from(takes_value(word, value_letters)),
        };
        for _ in 0..value_count {
            words.next();
        }
    }
    operands
}
