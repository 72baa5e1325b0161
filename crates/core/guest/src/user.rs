//! Finds the user of a job in an image, and prepares the job's streams and variables for that user.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;

use gabion_base::accounts::{Account, MAX_ACCOUNT_FILE_SIZE};
use gabion_base::ids::Ids;
use gabion_base::{Error, ErrorKind, Result, text, tree};
use gabion_jail::Users;
use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};

/// Reads `/etc/passwd` or `/etc/group`, or as much of it as can be read.
///
/// The workload decides what is at that path, so it may be a pipe, or a link into the guest's own `/proc`.
pub fn read_account_file(path: &str) -> Vec<u8> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    let mut content = Vec::new();
    if let Ok(file) = tree::open_with_resolve(fs::CWD, path.as_ref(), flags, Mode::empty(), resolve) {
        let _ = std::fs::File::from(file).take(MAX_ACCOUNT_FILE_SIZE).read_to_end(&mut content);
    }
    content
}

/// Looks `user` up in the sandbox's account files as they are now. Fails if the sandbox has no such id to
/// give.
pub fn find_account(user: &str, users: Users) -> Result<Account> {
    let account = Account::find(user, &read_account_file("/etc/passwd"), &read_account_file("/etc/group"))?;
    let refuse = |reason: &str, fix: &str| {
        Err(Error::new(format!("cannot run as {}: {reason}", text::escape(user)))
            .with_kind(ErrorKind::UnknownUser)
            .fix(fix))
    };
    match users {
        Users::Many if account.ids.uid.max(account.ids.gid) > u16::MAX.into() => {
            refuse("a sandbox's ids go up to 65535", "choose another with --user")
        }
        Users::Pretended if account.ids.uid != Ids::of_caller().uid => {
            refuse("this sandbox has only one id", "create it with that --user, or see `gabion doctor`")
        }
        _ => Ok(account),
    }
}

/// Gives `account` access to the job's terminal and pipes, so that it can open `/dev/stdout` and its like
/// again.
pub fn grant_streams(streams: &[OwnedFd], account: &Account) {
    for stream in streams {
        if rustix::termios::isatty(stream) {
            let (uid, _) = account.ids.for_chown();
            let _ = fs::fchown(stream, uid, None);
        } else if fs::fstat(stream).is_ok_and(|stat| tree::kind(&stat) == FileType::Fifo) {
            let _ = fs::fchmod(stream, Mode::from_raw_mode(0o666));
        }
    }
}

/// Returns the account's `HOME`, `USER` and `LOGNAME`, each as `NAME=VALUE`.
pub fn environment_of(account: &Account) -> Vec<OsString> {
    let assignment = |prefix: &str, value: &OsStr| OsString::from_iter([OsStr::new(prefix), value]);
    let home = account.home.as_deref().unwrap_or(Path::new("/tmp"));
    let mut variables = vec![assignment("HOME=", home.as_os_str())];
    if let Some(name) = &account.name {
        variables.push(assignment("USER=", name.as_ref()));
        variables.push(assignment("LOGNAME=", name.as_ref()));
    }
    variables
}
