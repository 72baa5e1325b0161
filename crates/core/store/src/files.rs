//! Helpers for files in the state directory: atomic writes, locks, unique names and listings.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use gabion_base::{Time, tree};
use rustix::fs::{self, FlockOperation};

/// Starts the name of a file that is still being written.
pub(crate) const DRAFT_PREFIX: &str = ".draft-";

/// Returns an id that is unique among all processes. Ids sort by time.
pub fn unique_id() -> String {
    let mut random = [0; 2];
    let _ = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE);
    format!("{:016x}{:04x}", Time::now().0, u16::from_ne_bytes(random))
}

/// Replaces a file so that a reader sees either the old content or the new. Returns the new file, because another
/// process may replace it again at once.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<File> {
    replace(path, |file| file.write_all(content))
}

/// Like [`write_atomically`], but the guarantee also holds after a crash of the machine.
pub fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    replace(path, |file| {
        file.write_all(content)?;
        file.sync_all()
    })?;
    if let Some(parent) = path.parent() {
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}

/// Writes a file that sandboxes mount, readable by every user. The first writer's file stays, because a file that has
/// been replaced cannot be mounted.
pub fn write_once_world_readable(path: &Path, content: &[u8]) -> io::Result<()> {
    let fill = |file: &mut File| {
        file.write_all(content)?;
        Ok(fs::fchmod(file, fs::Mode::from_raw_mode(0o644))?)
    };
    let link = |draft: &Path| {
        std::fs::hard_link(draft, path)?;
        let _ = std::fs::remove_file(draft);
        Ok(())
    };
    match write_through_draft(path, fill, link) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Gives a file that never changes a second name. It is copied where it cannot be linked.
pub fn share_file(from: &Path, to: &Path) -> io::Result<()> {
    // A start that failed may have left a link there, through which a copy would empty the original.
    let _ = std::fs::remove_file(to);
    if std::fs::hard_link(from, to).is_err() {
        std::fs::copy(from, to)?;
    }
    Ok(())
}

fn replace(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
    write_through_draft(path, fill, |draft| std::fs::rename(draft, path))
}

/// Has `fill` write a private draft beside `path`, and `publish` put it in place. A failure removes the draft.
fn write_through_draft(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
    publish: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<File> {
    let draft = path.with_file_name(format!("{DRAFT_PREFIX}{}", unique_id()));
    let mut file = File::options().read(true).append(true).create_new(true).mode(0o600).open(&draft)?;
    if let Err(error) = fill(&mut file).and_then(|()| publish(&draft)) {
        drop(file);
        let _ = std::fs::remove_file(&draft);
        return Err(error);
    }
    Ok(file)
}

/// Locks the directory at `path`. Fails with `ENOENT` if the directory is no longer there once the lock is held.
pub fn lock(path: &Path, operation: FlockOperation) -> rustix::io::Result<OwnedFd> {
    let directory = tree::open_root(path)?;
    rustix::io::retry_on_intr(|| fs::flock(&directory, operation))?;
    if fs::stat(path)?.st_ino != fs::fstat(&directory)?.st_ino {
        return Err(rustix::io::Errno::NOENT);
    }
    Ok(directory)
}

/// Returns the time since `path` was last written.
pub(crate) fn age(path: &Path) -> Option<Duration> {
    Some(Time::now().since(Time::modified(&fs::lstat(path).ok()?)))
}

/// Returns the names in a directory, without those that are not UTF-8.
pub fn list(directory: &Path) -> io::Result<Vec<String>> {
    let entries = tree::open_root(directory).and_then(tree::entries)?;
    Ok(entries.into_iter().filter_map(|(name, _)| name.into_string().ok()).collect())
}

/// Like [`list`], but a directory that cannot be read counts as empty.
pub fn names_in(directory: &Path) -> Vec<String> {
    list(directory).unwrap_or_default()
}
