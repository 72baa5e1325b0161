//! Parses the sentry's own `strace` of `exec`. gVisor drops a trace point that is long or has bytes that are not UTF-8,
//! and this log is then the only record of the arguments. A line is written before its call returns:
//!
//! `[  7:  7] sh X execve(0x5f /bin/ls, 0x60 ["ls", "\xff"], 0x61 ["A=b"]) = 0 (0x0) (1ms)`
//!
//! The name of the caller and the path are not quoted, and the workload chooses them. So a line is read from its end.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use gabion_base::channel::PollSource;
use gabion_guest::protocol::{Exec, MAX_ARGUMENT_BYTES};
use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags};
use serde::Deserialize;

/// The flags that make runsc write this log.
pub const FLAGS: [&str; 5] = [
    "--strace",
    "--strace-syscalls=execve,execveat",
    "--debug-command=boot",
    "--debug-log=/tmp/strace",
    "--debug-log-format=json",
];
const PIPE: &str = "/tmp/strace";
/// gVisor takes 2 MiB each of arguments and variables, and a byte can be quoted as six.
const MAX_LINE_LENGTH: usize = 32 << 20;
/// This bounds the total size of the calls that wait for their trace points.
const MAX_BYTES_KEPT: usize = 64 << 20;

/// Reads the log, and keeps each call until its trace point arrives.
pub struct Strace {
    pipe: Option<OwnedFd>,
    line: Vec<u8>,
    /// Each process's latest successful call.
    calls: HashMap<u32, String>,
    bytes_kept: usize,
}

#[derive(Deserialize)]
struct LogRecord {
    msg: String,
}

impl Strace {
    /// Makes the named pipe that the sentry logs to.
    pub fn listen() -> io::Result<Self> {
        fs::mkfifoat(fs::CWD, PIPE, Mode::from_raw_mode(0o600))?;
        Ok(Self::of(Some(fs::open(PIPE, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)))
    }

    /// Without a pipe, the only input is what [`Self::note`] is given.
    pub fn of(pipe: Option<OwnedFd>) -> Self {
        Self { pipe, line: Vec::new(), calls: HashMap::new(), bytes_kept: 0 }
    }

    pub fn source(&self) -> PollSource<'_> {
        self.pipe.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::IN))
    }

    /// Reads the log without waiting. One read empties a pipe, so all that was written before it has then been seen.
    pub fn read(&mut self) {
        let Some(pipe) = &self.pipe else { return };
        let mut bytes = vec![0; 64 * 1024];
        if let Ok(count) = rustix::io::read(pipe, &mut bytes) {
            self.note(&bytes[..count]);
        }
    }

    /// Takes the next bytes of the log, which need not be whole lines.
    pub fn note(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(piece.iter().take(MAX_LINE_LENGTH - self.line.len()));
            if !piece.ends_with(b"\n") {
                continue;
            }
            // The newline is a write of its own, so two threads' messages can share one.
            let line = std::mem::take(&mut self.line);
            for LogRecord { msg } in
                serde_json::Deserializer::from_slice(&line).into_iter().map_while(Result::ok)
            {
                let Some((pid, call)) = parse_successful_call(&msg) else { continue };
                if self.bytes_kept > MAX_BYTES_KEPT {
                    self.calls = HashMap::new();
                    self.bytes_kept = 0;
                }
                self.take(pid);
                self.bytes_kept += call.len();
                self.calls.insert(pid, call.to_owned());
            }
        }
    }

    /// Removes and returns a process's latest successful call.
    pub fn take(&mut self, pid: u32) -> Option<String> {
        let call = self.calls.remove(&pid)?;
        self.bytes_kept -= call.len();
        Some(call)
    }
}

/// For a call that succeeded, returns the process and the line from its caller's name to its last argument.
fn parse_successful_call(message: &str) -> Option<(u32, &str)> {
    let (numbers, rest) = message.strip_prefix("strace.go:")?.split_once("] [")?.1.split_once("] ")?;
    let pid = numbers.trim_start().split([':', '(']).next()?.parse().ok()?;
    let (returned, time) = rest.strip_suffix(')')?.rsplit_once(" (")?;
    let call = returned.strip_suffix(") = 0 (0x0)")?;
    // The line for the entry to a call ends with its arguments, and never with a time.
    if time.ends_with('s') { Some((pid, call)) } else { None }
}

/// Fills in the program, as the caller named it, and its arguments. Returns `None` if the call cannot be parsed,
/// which may leave the record partly filled.
pub fn describe(call: &str, record: &mut Exec) -> Option<()> {
    // `execveat` has flags after its lists.
    let lists = call.get(..=call.rfind([']', '}'])?)?;
    let (before_environment, _) = split_last_list(lists)?;
    let (before_arguments, argv) = split_last_list(before_environment)?;
    let (call_suffix, target) = before_arguments.split_once(" X execve")?.1.split_once(' ')?;
    let is_execveat = call_suffix.starts_with("at(");
    record.program = match target.split_once(", 0x") {
        Some((directory, path)) if is_execveat => {
            Path::new(directory).join(path.split_once(' ')?.1).components().collect()
        }
        _ => target.into(),
    };
    let mut room = MAX_ARGUMENT_BYTES;
    for argument in argv.into_iter().rev() {
        let mut argument = unquote(argument)?;
        argument.truncate(room);
        room = room.saturating_sub(argument.len() + size_of::<u64>());
        record.argv.push(OsString::from_vec(argument));
        if room == 0 {
            break;
        }
    }
    record.truncated = room == 0;
    Some(())
}

/// Takes `, 0x60 ["a", "b"]` off the end. Returns what is before it, and the strings in reverse order, still escaped.
fn split_last_list(text: &str) -> Option<(&str, Vec<&str>)> {
    if let Some(rest) = text.strip_suffix(", 0x0 {error copying vector: bad address}") {
        return Some((rest, Vec::new()));
    }
    let mut rest = text.strip_suffix(']')?;
    let mut strings = Vec::new();
    while let Some(open) = rest.strip_suffix('"') {
        // Inside a string, each quote has a backslash before it. The one that opens it has none.
        let start = open.rmatch_indices('"').map(|(at, _)| at).find(|at| !open[..*at].ends_with('\\'))?;
        strings.push(&open[start + 1..]);
        rest = open[..start].strip_suffix(", ").unwrap_or(&open[..start]);
    }
    Some((rest.strip_suffix(" [")?.rsplit_once(", 0x")?.0, strings))
}

/// Undoes the escapes of Go's `%q`.
fn unquote(quoted: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut rest = quoted;
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let letter = *escape.as_bytes().first()?;
        let digits = match letter {
            b'x' => 2,
            b'u' => 4,
            b'U' => 8,
            _ => 0,
        };
        let number = u32::from_str_radix(escape.get(1..1 + digits)?, 16);
        match letter {
            b'x' => bytes.push(number.ok()? as u8),
            b'u' | b'U' => bytes.extend(char::from_u32(number.ok()?)?.encode_utf8(&mut [0; 4]).bytes()),
            b'a' => bytes.push(0x07),
            b'b' => bytes.push(0x08),
            b't' => bytes.push(b'\t'),
            b'n' => bytes.push(b'\n'),
            b'v' => bytes.push(0x0b),
            b'f' => bytes.push(0x0c),
            b'r' => bytes.push(b'\r'),
            _ => bytes.push(letter),
        }
        rest = &escape[1 + digits..];
    }
    bytes.extend(rest.bytes());
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn quoted(list: &[Vec<u8>]) -> String {
        let quote = |bytes: &Vec<u8>| format!("\"{}\"", bytes.escape_ascii()).replace("\\'", "'");
        list.iter().map(quote).collect::<Vec<_>>().join(", ")
    }

    proptest! {
        #[test]
        fn no_name_or_path_changes_the_arguments(
            path in r#"(/|"|\\|, 0x1 \[|\]|\) = 0 \(0x0\)| \(1ms\)|a|\n){0,12}"#,
            lists in prop::array::uniform2(prop::collection::vec(prop::collection::vec(prop_oneof![prop::sample::select(&br#""\, ["#[..]), any::<u8>()], 0..6), 0..4)),
        ) {
            let call = format!("execve(0x5f {path}, 0x60 [{}], 0x61 [{}])", quoted(&lists[0]), quoted(&lists[1]));
            let mut strace = Strace::of(None);
            for (pid, stage, end) in [(7, 'X', " = 0 (0x0) (1.5ms)"), (8, 'E', ""), (9, 'X', " = 0 (0x0) errno=2 (no such file) (3µs)")] {
                let msg = format!("strace.go:605] [{pid:4}:{pid:4}] a] [\" {stage} {call}{end}");
                strace.note(format!("{}\n", serde_json::json!({ "msg": msg })).as_bytes());
            }
            let mut record = Exec { pid: 7, parent: 1, program: "".into(), argv: Vec::new(), truncated: true, directory: "".into() };
            describe(&strace.take(7).unwrap(), &mut record).unwrap();
            prop_assert_eq!(record.argv, lists[0].iter().cloned().map(OsString::from_vec).collect::<Vec<_>>());
            prop_assert_eq!(record.program.to_str(), Some(path.as_str()));
            prop_assert!(strace.calls.is_empty() && !record.truncated);
        }
    }
}
