//! Runs the command line, so that the console does just what a command would.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

const LARGEST_OUTPUT: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(600);
const MOST_NOTES: usize = 50;

pub struct Outcome {
    pub is_success: bool,
    /// `None` if it printed no JSON.
    pub report: Option<Value>,
    /// The lines of standard error.
    pub notes: Vec<String>,
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    // From the root, a path is the project's. In a group of its own, it neither gets the console's Ctrl-C nor can
    // signal the console as part of its job.
    command.arg0("gabion").args(arguments).current_dir("/").process_group(0);
    command
}

pub fn run(arguments: &[&str]) -> Result<Outcome> {
    let action = format!("run gabion {}", arguments.first().unwrap_or(&""));
    let mut command = command(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().cannot(&action)?;
    let pipes = [child.stdout.take().map(Into::into), child.stderr.take().map(Into::into)];
    let read = read_both(pipes.map(|pipe: Option<std::os::fd::OwnedFd>| pipe.map(Into::into)));
    if read.is_err() {
        let _ = child.kill();
    }
    let status = child.wait().cannot(&action)?;
    let [output, errors] = read.cannot(&action).map_err(|error| error.fix("run it in a terminal"))?;
    let errors = String::from_utf8_lossy(&errors);
    let lines = errors.lines().map(|line| line.strip_prefix("gabion:").unwrap_or(line).trim().to_owned());
    let mut notes: Vec<String> = lines.take(MOST_NOTES).collect();
    if notes.is_empty() && !status.success() {
        notes.push(format!("cannot {action}: it ended with {status}"));
    }
    Ok(Outcome { is_success: status.success(), report: serde_json::from_slice(&output).ok(), notes })
}

/// The JSON of a command that succeeds.
pub fn report(arguments: &[&str]) -> Result<Value> {
    match run(arguments)? {
        Outcome { is_success: true, report: Some(report), .. } => Ok(report),
        outcome => Err(outcome.error()),
    }
}

/// What a command that succeeds has to say.
pub fn act(arguments: &[&str]) -> Result<Value> {
    let outcome = run(arguments)?;
    if outcome.is_success { Ok(json!({ "notes": outcome.notes })) } else { Err(outcome.error()) }
}

impl Outcome {
    pub fn error(&self) -> Error {
        let (fixes, causes): (Vec<&str>, Vec<&str>) =
            self.notes.iter().map(String::as_str).partition(|note| note.starts_with("fix: "));
        let fix = fixes.last().and_then(|fix| fix.strip_prefix("fix: ")).map(str::to_owned);
        Error { message: causes.join("; "), fix }
    }
}

fn read_both(mut pipes: [Option<std::fs::File>; 2]) -> io::Result<[Vec<u8>; 2]> {
    let (mut contents, began, mut chunk) = ([Vec::new(), Vec::new()], Instant::now(), vec![0; 64 << 10]);
    while pipes.iter().any(Option::is_some) {
        if began.elapsed() > PATIENCE {
            return Err(io::Error::other("it took over 10 minutes"));
        }
        let mut waiting: Vec<_> =
            pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut waiting, Some(&Timespec { tv_sec: 1, tv_nsec: 0 })))?;
        let ready: Vec<bool> = waiting.iter().map(|pipe| !pipe.revents().is_empty()).collect();
        let open = pipes.iter_mut().zip(&mut contents).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, content), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            let length = pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))?;
            content.extend(&chunk[..length]);
            if length == 0 {
                *pipe = None;
            } else if content.len() > LARGEST_OUTPUT {
                return Err(io::Error::other("it printed over 64 MiB"));
            }
        }
    }
    Ok(contents)
}
