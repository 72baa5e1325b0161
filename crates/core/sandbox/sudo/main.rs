//! The `sudo` of a served sandbox, whose user may be root with no password. The host's own cannot work inside, and
//! an image may have none. `build.rs` compiles it apart, so that it is small and static.

#[allow(unsafe_code)]
mod elevate;

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const ROOT: &str = "#0";

/// The command line, as parsed.
#[derive(Default)]
struct Options {
    user: Option<String>,
    group: Option<String>,
    is_login: bool,
    is_shell: bool,
    /// `-v`, `-k` and `-l` need no command.
    may_be_empty: bool,
    variables: Vec<(String, String)>,
    command: Vec<OsString>,
}

fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Options, String> {
    let mut options = Options::default();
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
                options.variables.push((name.to_owned(), value.to_owned()));
                continue;
            }
            _ => {
                options.command.push(word);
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
                'u' => options.user = Some(value()?),
                'g' => options.group = Some(value()?),
                // The prompt is never shown.
                'p' => {
                    value()?;
                }
                'i' => options.is_login = true,
                's' => options.is_shell = true,
                'v' | 'k' | 'K' | 'l' => options.may_be_empty = true,
                'E' | 'H' | 'n' | 'S' => {}
                _ => return Err(format!("-{letter} is not supported")),
            }
            if "ugp".contains(letter) {
                break;
            }
        }
    }
    options.command.extend(words);
    Ok(options)
}

/// A line of `/etc/passwd`.
struct Account {
    name: String,
    uid: String,
    gid: String,
    home: String,
    shell: String,
}

/// Returns the fields of the line in `file` that has this name, or this id as `#ID`. Missing fields are empty.
fn look_up(file: &str, wanted: &str) -> Option<[String; 7]> {
    let (position, wanted) = match wanted.strip_prefix('#') {
        Some(id) => (2, id),
        None => (0, wanted),
    };
    let text = std::fs::read_to_string(file).ok()?;
    let line = text.lines().find(|line| line.split(':').nth(position) == Some(wanted))?;
    Some(std::array::from_fn(|index| line.split(':').nth(index).unwrap_or_default().to_owned()))
}

/// Finds a user. Root exists even in an image that has no `/etc/passwd`.
fn find_account(user: &str) -> Result<Account, String> {
    let [name, _, uid, gid, _, home, shell] = match look_up("/etc/passwd", user) {
        Some(fields) => fields,
        None if user == ROOT => ["root", "", "0", "0", "", "/root", ""].map(str::to_owned),
        None => return Err(format!("unknown user {user}")),
    };
    let shell = if shell.is_empty() { "/bin/sh".to_owned() } else { shell };
    Ok(Account { name, uid, gid, home, shell })
}

fn find_gid(account: &Account, group: Option<&str>) -> Option<u32> {
    match group {
        Some(name) => look_up("/etc/group", name)?[2].parse().ok(),
        None => account.gid.parse().ok(),
    }
}

/// Returns the command itself, or with `-i` or `-s` the user's shell around it.
fn build_command(options: &Options, account: &Account) -> Command {
    if let [program, arguments @ ..] = &options.command[..]
        && !options.is_login
        && !options.is_shell
    {
        let mut command = Command::new(program);
        command.args(arguments);
        return command;
    }
    let mut shell = Command::new(&account.shell);
    if options.is_login {
        shell.arg("-l").current_dir(&account.home);
    }
    if !options.command.is_empty() {
        shell.args(["-c", "\"$@\"", "sudo"]).args(&options.command);
    }
    shell
}

/// Replaces this process with the command. It returns `Ok` only if there is nothing to run.
fn run() -> Result<(), String> {
    let options = parse(std::env::args_os().skip(1))?;
    if options.command.is_empty() && !options.is_login && !options.is_shell {
        if options.may_be_empty {
            return Ok(());
        }
        return Err("usage: sudo [-u USER] [-g GROUP] [-i | -s] [NAME=VALUE] COMMAND".to_owned());
    }
    let user = options.user.as_deref().unwrap_or(ROOT);
    let account = find_account(user)?;
    let Ok(uid) = account.uid.parse::<u32>() else { return Err(format!("unknown user {user}")) };
    let Some(gid) = find_gid(&account, options.group.as_deref()) else {
        return Err(format!("unknown group {}", options.group.unwrap_or_default()));
    };

    let mut command = build_command(&options, &account);
    command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
    if let Some(caller) = std::env::var_os("USER") {
        command.env("SUDO_USER", caller);
    }
    command.envs(options.variables);
    // A sandbox with one id has nobody else to become.
    if std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0) {
        command.uid(uid).gid(gid);
    }
    let cause = command.exec();
    let name = command.get_program().display();
    if cause.kind() == std::io::ErrorKind::NotFound {
        return Err(format!("{name}: command not found"));
    }
    Err(format!("{name}: {cause}"))
}

fn main() -> ExitCode {
    if let Some(status) = elevate::through_guest() {
        return status;
    }
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            eprintln!("sudo: {reason}");
            ExitCode::FAILURE
        }
    }
}
