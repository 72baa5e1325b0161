//! Prepares a command line for WASI: its words, its preopened directories and its variables.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use gabion_base::Error;
use gabion_base::ErrorKind;
use gabion_light::Command;
use gabion_light::files::{Files, FinalLink};

pub fn not_found(name: &str) -> Error {
    let fix = if name.ends_with(".wasm") {
        "name a file in the project, or share it with --mount"
    } else {
        "this tier runs python, js and WebAssembly files; --isolation simulated has a shell and its text tools, and --isolation process the host's programs"
    };
    Error::new(format!("{name}: command not found")).fix(fix)
}

/// Turns `bash -c SCRIPT` into the script's own words, if it is one plain command. The API's clients put
/// every command behind `bash -c`, and this tier has no shell.
pub fn without_shell(mut command: Command) -> Result<Command, (u8, Error)> {
    let [shell, flags @ .., script] = &command.argv[..] else { return Ok(command) };
    let is_shell = ["sh", "bash"].iter().any(|name| Path::new(shell).ends_with(name));
    let has_script_flag = flags
        .last()
        .and_then(|flag| flag.to_str())
        .is_some_and(|flag| flag.starts_with('-') && flag.ends_with('c'));
    if !is_shell || !has_script_flag {
        return Ok(command);
    }
    let words = script
        .to_str()
        .filter(|script| is_plain(script.trim()))
        .and_then(shlex::split)
        .filter(|words| !words.is_empty());
    let refusal =
        Error::new("the wasm tier has no shell, so it runs only one command of plain or quoted words")
            .with_kind(ErrorKind::Unsupported)
            .fix("pipes, redirections, variables and patterns need --isolation simulated or process");
    command.argv = words.ok_or((127, refusal))?.into_iter().map(OsString::from).collect();
    Ok(command)
}

/// Returns whether a shell would do no more to `script` than split it and remove its quotes.
fn is_plain(script: &str) -> bool {
    let mut quote = None;
    let mut characters = script.chars();
    while let Some(character) = characters.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => {
                characters.next();
            }
            (_, '$' | '`') => return false,
            (None, '\'' | '"') => quote = Some(character),
            (None, _) if "|&;<>()*?[{~\n".contains(character) => return false,
            _ => {}
        }
    }
    true
}

/// Returns the directories that a program starts with, each with the name by which the program knows it.
/// WASI's C library takes `tmp/a` and `/tmp/a` for the same path, and gives both to the longest name that
/// fits. A mount is therefore left out if it would cover something in the working directory.
pub fn preopens(files: &Files, directory: &Path) -> Vec<(OsString, PathBuf)> {
    let covers_nothing = |point: &&Path| {
        point
            .strip_prefix("/")
            .is_ok_and(|rest| files.stat(&directory.join(rest), FinalLink::NoFollow).is_err())
    };
    let is_directory =
        |point: &&Path| files.stat(point, FinalLink::Follow).is_ok_and(|info| info.is_directory());
    let mut points: Vec<&Path> = files
        .mount_points()
        .map(|point| if point.starts_with("/dev") { "/dev".as_ref() } else { point })
        .collect();
    points.dedup();
    let others = points
        .into_iter()
        .filter(covers_nothing)
        .filter(is_directory)
        .map(|point| (point.into(), point.to_owned()));
    [(".".into(), directory.to_owned())].into_iter().chain(others).collect()
}

/// Returns the environment, with `PWD`. Of two entries for a name only the later is kept, because a C library
/// would take the first.
pub fn variables(command: &Command) -> Vec<OsString> {
    let directory: OsString = ["PWD=".as_ref(), command.directory.as_os_str()].into_iter().collect();
    let named = command
        .environment
        .iter()
        .chain([&directory])
        .filter_map(|entry| Some((gabion_base::text::assignment(entry)?.0, entry)));
    named.collect::<std::collections::BTreeMap<_, _>>().into_values().cloned().collect()
}
