//! Copies a file of the host that somebody may be writing at that very moment.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use gabion_base::{Time, blocks, digest, tree};
use gabion_jail::sys;
use gabion_policy::secret_contents;
use gabion_policy::secrets::{self, Secrecy};
use gabion_survey::{contents, is_only_certificates, is_settled, reftable, scrub};
use rustix::fs::{self, Stat};

use crate::manifest::Stamp;

/// A file that is open for writing, and has been written this recently, may be in the middle of being saved.
const SAVE_TIME: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// No settings file or certificate that a sandbox may see is larger.
const MAX_CHECKED_SIZE: u64 = 4 << 20;

/// What to do about a file that some process has open for writing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPolicy {
    /// Give up at once, because the caller will hear when the file is closed.
    UntilClosed,
    /// Wait until this time for it to be closed or left alone, and then take any state that it really had.
    Until(Instant),
}

/// The result of copying one file.
pub enum CopyOutcome {
    /// The copy has the content that the original had with this `stat`.
    Whole { stat: Stat, is_settled: bool },
    /// The file never held still. The target holds nothing of use.
    Busy,
    /// The file has gone, cannot be read, or has come to hold a secret since it was judged.
    Unavailable,
    /// The file has a key or a token in it, and has to be judged before it can be copied.
    Suspect,
}

/// How a copy is checked for secrets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SecretCheck<'a> {
    /// The copy may have nothing that looks like a secret.
    Full,
    /// The copy must have the content with this digest, which has been judged.
    Exactly(&'a str),
    /// The file is git's own, a package's or a part of a build, so only settings and certificates are checked.
    ByName,
    /// Nothing is checked, as for a file that the user has asked to be shown.
    None,
}

/// Fills the empty file `target` from a regular file, which `original` gives as its open parent directory and its path.
pub fn copy_consistently(
    original: (BorrowedFd<'_>, &Path),
    target: &mut File,
    wait_policy: WaitPolicy,
    check: SecretCheck<'_>,
) -> io::Result<CopyOutcome> {
    let (parent, path) = original;
    let name = path.file_name().unwrap_or_default();
    loop {
        let Ok(source) = tree::open_file(parent, name) else { return Ok(CopyOutcome::Unavailable) };
        let before = fs::fstat(&source)?;
        let now = Time::now();
        let is_out_of_time = match wait_policy {
            WaitPolicy::UntilClosed => true,
            WaitPolicy::Until(deadline) => Instant::now() >= deadline,
        };
        let must_wait = match wait_policy {
            WaitPolicy::UntilClosed => sys::is_open_for_writing(source.as_fd()),
            WaitPolicy::Until(_) => {
                !is_out_of_time
                    && now.since(Time::changed(&before)) < SAVE_TIME
                    && sys::is_open_for_writing(source.as_fd())
            }
        };
        if !must_wait {
            let is_complete = copy_content(&source, &before, target)?;
            if is_complete && is_consistent(&source, &before, target)? {
                if let Some(refusal) = check_copy(path, target, check)? {
                    return Ok(refusal);
                }
                scrub_reflog(path, target)?;
                return Ok(CopyOutcome::Whole {
                    stat: before,
                    is_settled: is_settled(Time::changed(&before), now),
                });
            }
            target.set_len(0)?;
            target.rewind()?;
        }
        if is_out_of_time {
            return Ok(CopyOutcome::Busy);
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

/// Returns false if the source turned out to be shorter than `stat` says.
fn copy_content(mut source: &File, stat: &Stat, target: &mut File) -> io::Result<bool> {
    let size = stat.st_size as u64;
    let is_small_and_dense = size <= blocks::BLOCK_SIZE && stat.st_blocks as u64 * 512 >= size;
    let copied = if is_small_and_dense {
        let mut content = vec![0; size as usize];
        source.read_exact(&mut content).and_then(|()| target.write_all(&content))
    } else {
        blocks::copy(source, target).and_then(|()| target.set_len(size))
    };
    match copied {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        copied => copied.map(|()| true),
    }
}

/// Whether `copy` is a state that the source really had. `before` describes the source when the copy began.
fn is_consistent(source: &File, before: &Stat, copy: &File) -> io::Result<bool> {
    Ok(Stamp::of(&fs::fstat(source)?) == Stamp::of(before) || has_only_grown(source, copy)?)
}

/// Whether the source is now longer than the copy and still starts with it, as a log that is being appended to does.
fn has_only_grown(source: &File, copy: &File) -> io::Result<bool> {
    let size = copy.metadata()?.len();
    if source.metadata()?.len() <= size {
        return Ok(false);
    }
    for start in (0..size).step_by(blocks::BLOCK_SIZE as usize) {
        let block = start..size.min(start + blocks::BLOCK_SIZE);
        if blocks::read(source, &block).ok() != Some(blocks::read(copy, &block)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns why the copy must not be used, if it must not.
fn check_copy(path: &Path, copy: &File, check: SecretCheck<'_>) -> io::Result<Option<CopyOutcome>> {
    let size = copy.metadata()?.len();
    match check {
        SecretCheck::None => {}
        SecretCheck::Exactly(judged) => {
            if size > MAX_CHECKED_SIZE || digest(&blocks::read(copy, &(0..size))?) != judged {
                return Ok(Some(CopyOutcome::Unavailable));
            }
        }
        SecretCheck::Full | SecretCheck::ByName => {
            if holds_credential(path, copy)? {
                return Ok(Some(CopyOutcome::Unavailable));
            }
            if check == SecretCheck::Full && has_key_or_token(path, copy, size)? {
                return Ok(Some(CopyOutcome::Suspect));
            }
        }
    }
    Ok(None)
}

fn has_key_or_token(path: &Path, file: &File, size: u64) -> io::Result<bool> {
    Ok(size <= secret_contents::MAX_SIZE
        && !secret_contents::find(path, &blocks::read(file, &(0..size))?).is_empty())
}

/// Settings files and certificates are shown only while they hold no credential. They were judged before they were
/// copied, and the user may have added one in between, so the copy itself is judged again.
fn holds_credential(path: &Path, copy: &File) -> io::Result<bool> {
    let Some(secrecy) = secrecy_by_content(path) else { return Ok(false) };
    let size = copy.metadata()?.len();
    if size > MAX_CHECKED_SIZE {
        return Ok(true);
    }
    let content = blocks::read(copy, &(0..size))?;
    Ok(match secrecy {
        Secrecy::Pem => !is_only_certificates(&content),
        _ => scrub::scrub(&path.file_name().unwrap_or_default().to_string_lossy(), &content) != content,
    })
}

/// Takes the logins out of the copy of a reflog, or of a reftable's logs.
fn scrub_reflog(path: &Path, copy: &mut File) -> io::Result<()> {
    let mut in_git = path.iter().skip_while(|part| !part.as_encoded_bytes().ends_with(b".git"));
    let is_table = in_git.clone().next().is_some() && reftable::is_table(path);
    let is_log = in_git.any(|part| part == "logs")
        && in_git.next().is_some_and(|part| part == "HEAD" || part == "refs");
    if !is_table && !is_log {
        return Ok(());
    }
    let content = blocks::read(copy, &(0..copy.metadata()?.len()))?;
    let scrubbed = if is_table {
        // Git could not read a table that is damaged either.
        reftable::redact(&content, &BTreeMap::new()).unwrap_or_default()
    } else {
        scrub::scrub_reflog(&content)
    };
    if scrubbed != content {
        copy.set_len(0)?;
        copy.rewind()?;
        copy.write_all(&scrubbed)?;
    }
    Ok(())
}

/// Says how the file at `path` is judged, if its content decides whether it is a secret.
pub(crate) fn secrecy_by_content(path: &Path) -> Option<Secrecy> {
    let name = path.file_name()?;
    let has_part = |wanted: &str| path.iter().any(|part| part == wanted);
    // Branches and their logs may be called anything.
    if has_part("refs") && has_part(".git") {
        return None;
    }
    if (name == "config" || name == "config.worktree") && has_part(".git") {
        return Some(Secrecy::Settings);
    }
    let parent = path.parent().and_then(Path::file_name).unwrap_or(OsStr::new(""));
    let secrecy = secrets::classify(parent.as_encoded_bytes(), name.as_encoded_bytes(), false);
    secrecy.filter(|secrecy| !matches!(secrecy, Secrecy::Secret))
}

/// Whether the host's file now has a secret in it that its `earlier` version, which a sandbox has seen, lacks.
pub fn has_secret_content(path: &Path, earlier: impl FnOnce() -> Option<Vec<u8>>) -> bool {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
    let Ok(file) = tree::open_absolute(parent).and_then(|parent| tree::open_file(parent, name)) else {
        return false;
    };
    if holds_credential(path, &file).unwrap_or(true) {
        return true;
    }
    let Ok(metadata) = file.metadata() else { return false };
    if metadata.len() > secret_contents::MAX_SIZE {
        return false;
    }
    let Ok(content) = blocks::read(&file, &(0..metadata.len())) else { return false };
    !contents::new_secrets(path, &content, earlier).is_empty()
}
