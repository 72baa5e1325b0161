//! Asks the host's package manager which files it has installed in `/etc`, `/opt` and `/var`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gabion_store::Store;

const DPKG_LISTS: &str = "/var/lib/dpkg/info";
const PACMAN_LISTS: &str = "/var/lib/pacman/local";
const APK_LIST: &str = "/lib/apk/db/installed";
const RPM_DATABASES: [&str; 4] = [
    "/usr/lib/sysimage/rpm/Packages.db",
    "/usr/lib/sysimage/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
    "/var/lib/rpm/rpmdb.sqlite",
];
const DIRECTORIES: [&str; 3] = ["/etc/", "/opt/", "/var/"];

/// Yields the paths of which one changes whenever a package is installed or removed.
pub(super) fn databases() -> impl Iterator<Item = &'static Path> {
    [DPKG_LISTS, PACMAN_LISTS, APK_LIST].into_iter().chain(RPM_DATABASES).map(Path::new)
}

/// Returns the paths that belong to a package. Asking can take a second, so the answer is kept until a package changes.
pub(super) fn installed_paths(store: &Store) -> BTreeSet<PathBuf> {
    let mut version = String::new();
    for metadata in databases().filter_map(|path| path.metadata().ok()) {
        version +=
            &format!("{} {} {} {} ", metadata.dev(), metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
    }
    let cache = store.cache_file("packages", b"");
    let cached =
        std::fs::read(&cache).ok().and_then(|bytes| postcard::from_bytes::<(String, Vec<u8>)>(&bytes).ok());
    let lines = match cached {
        Some((cached_version, lines)) if cached_version == version => lines,
        _ => {
            let lines = ask_package_managers();
            // After a failure, the next start only has to ask again.
            if let Ok(bytes) = postcard::to_stdvec(&(version, &lines)) {
                let _ = gabion_store::write_atomically(&cache, &bytes);
            }
            lines
        }
    };
    split_lines(&lines).map(|line| PathBuf::from(OsStr::from_bytes(line))).collect()
}

fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty())
}

/// Returns the paths, one on each line.
fn ask_package_managers() -> Vec<u8> {
    let mut found = Vec::new();
    let mut note = |path: &[u8]| {
        if DIRECTORIES.iter().any(|directory| path.starts_with(directory.as_bytes())) {
            found.extend_from_slice(path);
            found.push(b'\n');
        }
    };
    list_dpkg(&mut note);
    list_pacman(&mut note);
    list_apk(&mut note);
    list_rpm(&mut note);
    found
}

fn entries_of(directory: &str) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Each package has a `NAME.list`, with one absolute path on each line.
fn list_dpkg(note: &mut impl FnMut(&[u8])) {
    for list in entries_of(DPKG_LISTS).filter(|path| path.extension() == Some(OsStr::new("list"))) {
        let lines = std::fs::read(list).unwrap_or_default();
        // Nearly all lines are in `/usr`, and these searches pass over them quickly.
        for directory in DIRECTORIES {
            for start in memchr::memmem::find_iter(&lines, &format!("\n{directory}")) {
                note(split_lines(&lines[start..]).next().unwrap_or_default());
            }
        }
    }
}

/// Each package has a directory, whose `files` starts with a section of relative paths. See alpm-db-files(5).
fn list_pacman(note: &mut impl FnMut(&[u8])) {
    for package in entries_of(PACMAN_LISTS) {
        let lines = std::fs::read(package.join("files")).unwrap_or_default();
        for line in split_lines(&lines).take_while(|line| *line != b"%BACKUP%") {
            note(&[b"/", line].concat());
        }
    }
}

/// A line `F:` names a directory, and each `R:` after it a file in there. See apk-v2(5).
fn list_apk(note: &mut impl FnMut(&[u8])) {
    let lines = std::fs::read(APK_LIST).unwrap_or_default();
    let mut directory = Vec::new();
    for line in split_lines(&lines) {
        if let Some(path) = line.strip_prefix(b"F:") {
            directory = [b"/", path].concat();
            note(&directory);
        } else if let Some(name) = line.strip_prefix(b"R:") {
            note(&[&directory[..], b"/", name].concat());
        }
    }
}

/// A file with the flag `g` is a ghost: the package only claims its name, and the machine makes its content.
fn list_rpm(note: &mut impl FnMut(&[u8])) {
    if !RPM_DATABASES.iter().any(|path| Path::new(path).exists()) {
        return;
    }
    let mut query = Command::new("/usr/bin/rpm");
    query.args([
        "--query",
        "--all",
        "--nodigest",
        "--nosignature",
        "--queryformat",
        "[%{FILEFLAGS:fflags} %{FILENAMES}\n]",
    ]);
    let Ok(output) = query.env_clear().current_dir("/").stdin(Stdio::null()).output() else { return };
    for line in split_lines(&output.stdout) {
        if let Some(space) = memchr::memchr(b' ', line)
            && !line[..space].contains(&b'g')
        {
            note(&line[space + 1..]);
        }
    }
}
