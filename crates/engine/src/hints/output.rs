//! Reads the end of a command's output for the usual signs of a wall. The output is untrusted.
//!
//! The phrases are the C library's and common tools', in English. A sign that is missed costs only a hint.

use std::collections::BTreeSet;
use std::path::Path;

use gabion_base::Error;

/// How many words of the output are tried as paths. Those of standard error come first.
const MAX_WORDS: usize = 2000;

#[rustfmt::skip]
const MISSING: &[&str] = &[
    "no such file", "not found", "enoent", "not exist", "doesn't exist", "filenotfound", "nosuchfile", "cannot ", "can't ",
    "could not ", "couldn't ", "unable to ", "failed to ", "is missing", "not a directory", "no rule to make",
];
const READ_ONLY: &[&str] = &["read-only file system", "erofs"];
#[rustfmt::skip]
const REFUSED: &[&str] = &[
    "connection refused", "econnrefused", "connection_refused", "connectexception", "failed to connect",
    "could not connect", "couldn't connect", "can't connect", "cannot connect", "unable to connect", "fetch failed",
];
const LOOPBACK: &[&str] = &["localhost", "127.0.0.1", "::1", "0.0.0.0"];
/// What Chromium, and so Electron, says when it can neither make namespaces nor use its set-id helper.
const BROWSER_SANDBOX: &[&str] =
    &["no usable sandbox", "suid sandbox", "setuid sandbox", "without --no-sandbox is not supported"];
const WANTS_ROOT: &[&str] = &["sudo: ", "are you root?", "must be run as root", "superuser privilege"];
#[rustfmt::skip]
const NOT_PERMITTED: &[&str] = &[
    "not permitted", "eperm", "no permission", "permission denied", "must be superuser", "not implemented", "enosys",
];
/// The words by which a program names a call that sandboxes refuse, each with the name to show.
const FORBIDDEN_CALLS: &[(&str, &str)] = &[
    ("namespace", "making a namespace"),
    ("unshare", "making a namespace"),
    ("setns", "setns"),
    ("nsenter", "setns"),
    ("mount", "mount"),
    ("umount", "umount"),
    ("chroot", "chroot"),
    ("pivot_root", "pivot_root"),
    ("sethostname", "sethostname"),
    ("dmesg", "syslog"),
    ("bpf", "bpf"),
    ("perf_event_open", "perf_event_open"),
    ("userfaultfd", "userfaultfd"),
    ("keyctl", "keyctl"),
    ("add_key", "add_key"),
    ("io_uring", "io_uring"),
    ("io_uring_setup", "io_uring"),
    ("io_uring_queue_init", "io_uring"),
];

/// The lines of a command's output, without their colours.
pub struct Output {
    lines: Vec<Line>,
}

struct Line {
    text: String,
    lower_case: String,
}

impl Line {
    fn has_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.lower_case.contains(phrase))
    }
}

impl Output {
    /// `error` is Gabion's own, which is all that there is when the command could not be run.
    pub fn new(output: &[u8], error: Option<&Error>) -> Self {
        let text = without_control_sequences(&String::from_utf8_lossy(output));
        let lines = error.map(|error| error.message.as_str()).into_iter().chain(text.split(['\n', '\r']));
        Self {
            lines: lines
                .map(|line| Line { text: line.to_owned(), lower_case: line.to_lowercase() })
                .collect(),
        }
    }

    /// Whether any line has one of `phrases`, which are in lower case.
    pub fn has_any(&self, phrases: &[&str]) -> bool {
        self.lines.iter().any(|line| line.has_any(phrases))
    }

    fn lines_with<'a>(&'a self, phrases: &'a [&str]) -> impl Iterator<Item = &'a Line> {
        self.lines.iter().filter(|line| line.has_any(phrases))
    }

    /// Returns whatever could be a path in the lines which say that something is missing.
    pub fn missing_paths(&self) -> Vec<&Path> {
        self.paths_in_lines_with(MISSING)
    }

    /// Returns whatever could be a path in the lines which say that something is read-only.
    pub fn read_only_paths(&self) -> Vec<&Path> {
        self.paths_in_lines_with(READ_ONLY)
    }

    fn paths_in_lines_with<'a>(&'a self, phrases: &'a [&str]) -> Vec<&'a Path> {
        let mut words = BTreeSet::new();
        for word in self.lines_with(phrases).flat_map(|line| possible_paths(&line.text)) {
            if words.len() == MAX_WORDS {
                break;
            }
            words.insert(word);
        }
        words.into_iter().map(Path::new).collect()
    }

    pub fn has_refused_connection(&self) -> bool {
        self.has_any(REFUSED)
    }

    /// Returns the ports in the lines which say that a connection to loopback was refused.
    pub fn refused_ports(&self) -> BTreeSet<u16> {
        let mut ports = BTreeSet::new();
        for line in self.lines_with(REFUSED).filter(|line| line.has_any(LOOPBACK)) {
            for lead in ["localhost:", "127.0.0.1:", "0.0.0.0:", "::1:", "::1]:", "port ", "port="] {
                for after in line.lower_case.split(lead).skip(1) {
                    let digits = after.split(|character: char| !character.is_ascii_digit()).next();
                    ports.extend(digits.and_then(|digits| digits.parse::<u16>().ok()));
                }
            }
        }
        ports
    }

    pub fn has_failed_browser_sandbox(&self) -> bool {
        self.has_any(BROWSER_SANDBOX)
    }

    pub fn wants_root(&self) -> bool {
        self.has_any(WANTS_ROOT)
    }

    /// Returns the call that a line names as refused, if sandboxes do refuse it.
    pub fn forbidden_call(&self) -> Option<&'static str> {
        // A part of a path is no word, so that `/mount/notes: Permission denied` is not taken for a call.
        let is_in_word = |character: char| character.is_alphanumeric() || "_-/".contains(character);
        for line in self.lines_with(NOT_PERMITTED) {
            for word in line.lower_case.split(|character| !is_in_word(character)) {
                if let Some((_, call)) = FORBIDDEN_CALLS.iter().find(|(known, _)| *known == word) {
                    return Some(call);
                }
            }
        }
        None
    }
}

/// Splits a line at its punctuation. Each part may be a path with spaces in it, and each word of the part one without.
fn possible_paths(line: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    for part in line.split(|character| ":'\"`‘’“”()[]<>,;=".contains(character)) {
        let from_first_slash = part.find(" /").map(|start| &part[start..]);
        for word in [part].into_iter().chain(from_first_slash).chain(part.split_whitespace()) {
            // A sentence may end just after a path.
            let word = word.trim();
            let word = if word.ends_with("..") { word } else { word.trim_end_matches('.') };
            // A shell repeats a pattern that has matched nothing, and it is the directory that it lacks.
            let word = word.split_once("/*").map_or(word, |(directory, _)| directory);
            let stands_alone = word == part.trim() && !word.is_empty() && !word.contains(' ');
            if stands_alone || word.contains(['/', '.']) {
                paths.push(word);
            }
        }
    }
    paths
}

/// Drops each sequence that begins with `ESC [`, such as a colour. Its last byte is one from `@` to `~`.
fn without_control_sequences(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        if let Some((_, rest)) = piece.split_once(|character| ('@'..='~').contains(&character)) {
            plain.push_str(rest);
        }
    }
    plain
}
