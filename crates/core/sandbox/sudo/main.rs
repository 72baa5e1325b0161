//! The `sudo` of a served sandbox, whose user may be root with no password. The host's own cannot work inside, and
//! an image may have none. `build.rs` compiles it apart, so that it is small and static.

#[allow(unsafe_code)]
mod elevate;

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

#[derive(Default)]
struct Asked {
    user: Option<String>,
    group: Option<String>,
    is_login: bool,
    is_shell: bool,
    /// `-v`, `-k` and `-l` need no command.
    may_be_empty: bool,
    variables: Vec<(String, String)>,
    command: Vec<OsString>,
}

fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Asked, String> {
    let mut asked = Asked::default();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy().into_owned();
        let letters = match text.split_once('=').unwrap_or((&text, "")) {
            ("--", _) => break,
            ("--user", value) => format!("u{value}"),
            ("--group", value) => format!("g{value}"),
            ("--login", _) => "i".to_owned(),
            ("--shell", _) => "s".to_owned(),
            ("--validate", _) => "v".to_owned(),
            ("--preserve-env" | "--set-home" | "--non-interactive" | "--stdin", _) => continue,
            (option, _) if option.starts_with("--") => return Err(format!("{option} is not supported")),
            (option, _) if option.starts_with('-') => text[1..].to_owned(),
            (name, value) if name.len() < text.len() && !name.contains('/') => {
                asked.variables.push((name.to_owned(), value.to_owned()));
                continue;
            }
            _ => {
                asked.command.push(word);
                break;
            }
        };
        for (at, letter) in letters.char_indices() {
            let mut value = || match &letters[at + 1..] {
                "" => words
                    .next()
                    .map(|next| next.to_string_lossy().into_owned())
                    .ok_or(format!("-{letter} needs a value")),
                rest => Ok(rest.to_owned()),
            };
            match letter {
                'u' => asked.user = Some(value()?),
                'g' => asked.group = Some(value()?),
                'p' => drop(value()?),
                'i' => asked.is_login = true,
                's' => asked.is_shell = true,
                'v' | 'k' | 'K' | 'l' => asked.may_be_empty = true,
                'E' | 'H' | 'n' | 'S' => {}
                _ => return Err(format!("-{letter} is not supported")),
            }
            if "ugp".contains(letter) {
                break;
            }
        }
    }
    asked.command.extend(words);
    Ok(asked)
}

/// The fields of the line that has this name, or this id as `#ID`.
fn look_up(list: &str, wanted: &str) -> Option<Vec<String>> {
    let (field, wanted) = wanted.strip_prefix('#').map_or((0, wanted), |id| (2, id));
    let list = std::fs::read_to_string(list).ok()?;
    let line = list.lines().find(|line| line.split(':').nth(field) == Some(wanted))?;
    Some(line.split(':').map(str::to_owned).chain(std::iter::repeat_n(String::new(), 7)).collect())
}

fn run() -> Result<(), String> {
    let Asked { user, group, is_login, is_shell, may_be_empty, variables, command } =
        parse(std::env::args_os().skip(1))?;
    if command.is_empty() && !is_login && !is_shell {
        return may_be_empty
            .then_some(())
            .ok_or("usage: sudo [-u USER] [-g GROUP] [-i | -s] [NAME=VALUE] COMMAND".to_owned());
    }
    let (user, number) = (user.unwrap_or_else(|| "#0".to_owned()), |text: &str| text.parse::<u32>().ok());
    let root = || (user == "#0").then(|| ["root", "", "0", "0", "", "/root", ""].map(str::to_owned).to_vec());
    let account = look_up("/etc/passwd", &user).or_else(root).ok_or(format!("unknown user {user}"))?;
    let gid = match &group {
        Some(name) => look_up("/etc/group", name).and_then(|fields| number(&fields[2])),
        None => number(&account[3]),
    };
    let (uid, gid) =
        number(&account[2]).zip(gid).ok_or(format!("unknown group {}", group.unwrap_or_default()))?;
    let shell = if account[6].is_empty() { "/bin/sh" } else { &account[6] };
    let mut child = match command.split_first().filter(|_| !is_login && !is_shell) {
        Some((program, _)) => Command::new(program),
        None => Command::new(shell),
    };
    if is_login {
        child.arg("-l").current_dir(&account[5]);
    }
    let is_wrapped = (is_login || is_shell) && !command.is_empty();
    child.args(is_wrapped.then_some(["-c", "\"$@\"", "sudo"]).iter().flatten());
    child.args(&command[usize::from(!is_wrapped).min(command.len())..]);
    child.env("HOME", &account[5]).env("USER", &account[0]).env("LOGNAME", &account[0]);
    child.envs(std::env::var_os("USER").map(|caller| ("SUDO_USER", caller))).envs(variables);
    // A sandbox with one id has nobody else to become.
    if std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0) {
        child.uid(uid).gid(gid);
    }
    let cause = child.exec();
    let name = child.get_program().display();
    Err(if cause.kind() == std::io::ErrorKind::NotFound {
        format!("{name}: command not found")
    } else {
        format!("{name}: {cause}")
    })
}

fn main() -> ExitCode {
    if let Some(status) = elevate::through_guest() {
        return status;
    }
    run().map_err(|reason| eprintln!("sudo: {reason}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
