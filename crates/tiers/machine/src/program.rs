//! Finds the programs that another kernel needs: the host's runsc or VMM, and a copy of this program to be the kernel's
//! first process. Also removes old entries from the cache directory that holds such copies and the saved boots.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Error, Result, Time, digest, tree};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

const OWN_EXECUTABLE: &str = "/proc/self/exe";
/// The cache keeps this many entries of each kind, however old they are.
const MAX_KEPT: usize = 6;
/// An entry that was used more recently than this may belong to a sandbox that is starting. A sandbox that is already
/// running has its files open.
const MIN_IDLE_TIME: Duration = Duration::from_secs(600);
const MAX_DRAFT_AGE: Duration = Duration::from_secs(3600);

/// Finds a program on `PATH`, but never in the project, which a sandbox may have written.
pub fn find(name: &str, project: &Path) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&search_path)
        .filter(|directory| directory.is_absolute())
        .chain(["/usr/local/bin".into(), "/usr/bin".into()]);
    let is_trusted = |path: &Path| path.starts_with("/usr") || !path.starts_with(project);
    for directory in directories {
        let Ok(program) = directory.join(name).canonicalize() else { continue };
        if program.is_file() && is_trusted(&program) && is_trusted(&directory) {
            return Some(program);
        }
    }
    None
}

/// Returns a short digest of a file's size and modification time, which changes when the file does.
pub fn stamp(path: &Path) -> Result<String> {
    let metadata = path.metadata().cannot_on("read", path)?;
    let facts = format!("{} {} {}", metadata.len(), metadata.mtime(), metadata.mtime_nsec());
    Ok(digest(facts.as_bytes())[..16].to_owned())
}

/// Returns the copy of this program in `cache`, and makes it if it is missing. An upgrade leaves the copy as it is, so
/// saved memory that maps it stays valid.
pub fn guest(cache: &Path) -> Result<PathBuf> {
    let path = cache.join(format!("guest-{}", stamp(Path::new(OWN_EXECUTABLE))?));
    if touch_if_present(&path) {
        return Ok(path);
    }
    let draft = cache.join(format!("draft-{}-{}", std::process::id(), Time::now().0));
    let installed = install_if_static(&draft, &path);
    let _ = std::fs::remove_file(&draft);
    if !installed.cannot_on("write", &path)? {
        return Err(Error::new(
            "this build of Gabion is not linked statically, so it cannot run in a sandbox",
        )
        .fix("install glibc's static archives (libc6-dev, glibc-static), and build it again"));
    }
    trim_cache(cache, "guest-");
    Ok(path)
}

/// Copies this program to `draft`, and links that to `path`. Returns false, and makes no link, if it needs a loader.
fn install_if_static(draft: &Path, path: &Path) -> io::Result<bool> {
    let is_static = copy_loaded_segments(draft)?;
    if !is_static {
        return Ok(false);
    }
    // Another start may have mounted a copy that it has just made, so an existing copy is never replaced.
    match std::fs::hard_link(draft, path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(true),
    }
}

/// Marks an entry of the cache as used. Returns whether it exists.
pub(crate) fn touch_if_present(path: &Path) -> bool {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        last_modification: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
    };
    let touched = rustix::fs::utimensat(CWD, path, &times, AtFlags::empty());
    touched.is_ok() || path.exists()
}

/// Removes all but the most recently used entries whose names start with `prefix`, and any abandoned drafts.
pub(crate) fn trim_cache(cache: &Path, prefix: &str) {
    remove_entries(cache, prefix, MAX_KEPT, MIN_IDLE_TIME);
    remove_entries(cache, "draft-", 0, MAX_DRAFT_AGE);
}

/// Removes the boots, guests and drafts that have been unused for `idle`, for `gabion prune`. The kernel stays.
pub fn forget_unused(cache: &Path, idle: Duration) {
    for prefix in ["boot-", "guest-", "draft-"] {
        remove_entries(cache, prefix, 0, idle.max(MIN_IDLE_TIME));
    }
}

/// Removes every entry of `cache` that has been unused for `idle`.
pub fn remove_idle_entries(cache: &Path, idle: Duration) {
    remove_entries(cache, "", 0, idle);
}

/// Of the entries whose names start with `prefix`, spares the `keep` newest, and removes the others that are idle.
fn remove_entries(cache: &Path, prefix: &str, keep: usize, idle: Duration) {
    let Ok(cache) = tree::open_root(cache) else { return };
    let mut by_age = Vec::new();
    for (name, _) in tree::entries(&cache).unwrap_or_default() {
        if name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
            let now = Time::now();
            let Ok(stat) = tree::stat_entry(&cache, &name) else { continue };
            by_age.push((now.since(Time::changed(&stat)), name));
        }
    }
    by_age.sort_unstable();
    for (age, name) in by_age.iter().skip(keep) {
        if *age > idle {
            let _ = tree::remove(&cache, name);
        }
    }
}

/// Copies this program up to the end of its last segment. That leaves out the symbols, which can be most of the file.
/// Returns whether it is linked statically. The offsets are those of `Elf64_Ehdr` and `Elf64_Phdr` in elf(5).
fn copy_loaded_segments(destination: &Path) -> io::Result<bool> {
    const PT_INTERP: u64 = 3;
    let mut executable = File::open(OWN_EXECUTABLE)?;
    let read_number = |offset: u64, size: usize| -> io::Result<u64> {
        let mut bytes = [0; 8];
        executable.read_exact_at(&mut bytes[..size], offset)?;
        Ok(u64::from_le_bytes(bytes))
    };
    let table_offset = read_number(32, 8)?;
    let header_size = read_number(54, 2)?;
    let header_count = read_number(56, 2)?;
    let mut end = 0;
    let mut is_static = true;
    for index in 0..header_count {
        let header = table_offset + index * header_size;
        let segment_offset = read_number(header + 8, 8)?;
        let segment_size = read_number(header + 32, 8)?;
        end = end.max(segment_offset + segment_size);
        if read_number(header, 4)? == PT_INTERP {
            is_static = false;
        }
    }
    let mut copy = File::create_new(destination)?;
    executable.rewind()?;
    io::copy(&mut executable.take(end), &mut copy)?;
    copy.flush()?;
    copy.set_permissions(PermissionsExt::from_mode(0o555))?;
    copy.sync_all()?;
    Ok(is_static)
}
