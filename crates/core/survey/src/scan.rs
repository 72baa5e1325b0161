//! Surveys a tree, and caches the result. A directory is read again only when its change time has moved, which adding,
//! removing or renaming an entry always does.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gabion_base::{Context, Result, Time, tree};
use gabion_policy::hide::HidePattern;
use gabion_policy::secrets::{self, Secrecy};
use gabion_policy::{paths, trusted_later};
use gabion_store::Store;
use rustix::fs::{AtFlags, Stat};
use rustix::io::Errno;

use crate::listing::{Directory, EntryKind, Finding, FindingKind, Listing, Survey, push_name};
use crate::pem::holds_only_certificates;

/// Directories of a tool that hold what it downloaded. Their test keys are public, and some are needed.
const PACKAGE_DIRECTORIES: &[&str] = &[
    ".git",
    "cache",
    "doc",
    "docs",
    "downloads",
    "git",
    "include",
    "lib",
    "lib64",
    "libexec",
    "man",
    "node_modules",
    "pkg",
    "pkgs",
    "plugins",
    "registry",
    "share",
    "site-packages",
    "src",
    "test",
    "tests",
    "toolchains",
];
/// This leaves room for a name and for the path of the root within the kernel's limit.
const MAX_PATH_LENGTH: usize = 3800;

/// How much of a tree a survey enters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    Everything,
    /// Everything but what is nested in [`PACKAGE_DIRECTORIES`].
    OutsidePackages,
    TopLevel,
    /// Everything, in a root that is a git directory.
    Repository,
}

/// Says which tree to survey, and by which rules.
pub struct SurveyScope<'a> {
    pub root: &'a Path,
    pub depth: Depth,
    pub hide: &'a [HidePattern],
    /// Directories that are dealt with in another way.
    pub skip: &'a [PathBuf],
}

impl SurveyScope<'_> {
    /// Encodes everything that a survey depends on, apart from the tree itself.
    fn cache_key(&self) -> Vec<u8> {
        let hide: Vec<String> = self.hide.iter().map(ToString::to_string).collect();
        let skip: Vec<&PathBuf> = self.skip.iter().filter(|path| paths::is_within(path, self.root)).collect();
        format!("{:?}", (secrets::RULES_VERSION, self.root, self.depth, hide, skip)).into_bytes()
    }

    /// Brings the cached survey up to date.
    pub fn survey(&self, store: &Store) -> Result<Survey> {
        let cache = &store.cache_file("survey", &self.cache_key());
        let root = tree::open_root(self.root).cannot_on("read", self.root)?;
        let cached = match Survey::open(cache) {
            Ok(survey) if all_current(root.as_fd(), &survey.directories) => return Ok(survey),
            outdated => outdated.ok(),
        };
        let previous = cached.as_ref().and_then(|survey| survey.listing().ok()).unwrap_or_default();
        let encoded = self.scan(root.as_fd(), &previous).cannot_on("search for secrets in", self.root)?;
        let file = gabion_store::write_atomically(cache, &encoded).cannot_on("write", cache)?;
        Survey::read(file).cannot_on("write", cache)
    }

    /// Walks the tree and returns the encoded survey. A directory that has not changed is taken from `previous`.
    fn scan(&self, root: BorrowedFd<'_>, previous: &Listing<'_>) -> io::Result<Vec<u8>> {
        let mut directories: Vec<Directory> = Vec::new();
        let mut names = Vec::new();
        // Each path comes with the index of its parent in `directories`.
        let mut waiting: Vec<(PathBuf, Option<usize>)> = vec![(PathBuf::new(), None)];
        while let Some((path, parent)) = waiting.pop() {
            let (mut directory, entries) = match self.reuse_or_read(root, &path, previous) {
                Ok(read) => read,
                Err(errno) => {
                    let Some(parent) = parent else { return Err(errno.into()) };
                    note_unreadable_child(&mut directories[parent], &path, errno);
                    continue;
                }
            };
            let start = names.len() as u64;
            for (name, kind) in &entries {
                push_name(&mut names, name, *kind);
                if *kind == EntryKind::Directory && self.should_enter(&directory, name) {
                    waiting.push((path.join(name), Some(directories.len())));
                }
            }
            directory.names = (start, names.len() as u64);
            directories.push(directory);
        }
        Survey::encode(&directories, &names)
    }

    fn should_enter(&self, parent: &Directory, name: &OsStr) -> bool {
        let in_packages = || PACKAGE_DIRECTORIES.iter().any(|known| parent.path.ends_with(known));
        let is_hidden = |finding: &Finding| {
            finding.name == name && matches!(finding.found, FindingKind::Secret | FindingKind::Hidden)
        };
        let is_skipped = |path: &PathBuf| {
            path.file_name() == Some(name) && paths::below(path, self.root) == Some(&parent.path.join(name))
        };
        let is_within_depth = match self.depth {
            Depth::Everything | Depth::Repository => true,
            Depth::OutsidePackages => !in_packages(),
            Depth::TopLevel => false,
        };
        is_within_depth && !parent.findings.iter().any(is_hidden) && !self.skip.iter().any(is_skipped)
    }

    fn reuse_or_read(
        &self,
        root: BorrowedFd<'_>,
        path: &Path,
        previous: &Listing<'_>,
    ) -> rustix::io::Result<(Directory, Entries)> {
        if let Some(directory) = previous.directory(path)
            && is_current(root, directory)
        {
            let entries = previous.entries(path).map(|(name, kind)| (name.to_owned(), kind)).collect();
            return Ok((directory.clone(), entries));
        }
        self.read_directory(root, path)
    }

    /// Lists one directory, and judges each of its entries.
    fn read_directory(&self, root: BorrowedFd<'_>, path: &Path) -> rustix::io::Result<(Directory, Entries)> {
        let absolute = paths::join(self.root, path);
        if absolute.as_os_str().len() > MAX_PATH_LENGTH {
            return Err(Errno::NAMETOOLONG);
        }
        let now = Time::now();
        let handle = tree::open_dir(root, path)?;
        let stat = rustix::fs::fstat(&handle)?;
        let entries: Entries =
            tree::entries(&handle)?.into_iter().map(|(name, file_type)| (name, file_type.into())).collect();
        // A root that is a git directory is judged as if it were called `.git`.
        let judged_as = Path::new(if self.depth == Depth::Repository { ".git" } else { "" }).join(path);
        let context = DirectoryContext::of(handle.as_fd(), &absolute, &judged_as);
        let mut findings = Vec::new();
        let mut settled = is_settled(Time::changed(&stat), now);
        for (name, kind) in &entries {
            let mut note = |found| findings.push(Finding { name: name.into(), kind: *kind, found });
            if self.hide.iter().any(|pattern| pattern.matches(&absolute.join(name), *kind == EntryKind::File))
            {
                note(FindingKind::Hidden);
                continue;
            }
            match context.secrecy(name, *kind) {
                Some(Secrecy::Secret) => note(FindingKind::Secret),
                Some(Secrecy::Settings) => note(FindingKind::Settings),
                Some(Secrecy::Pem) => match certificates_change_time(root, &path.join(name)) {
                    Some(changed) => {
                        settled &= is_settled(changed, now);
                        note(FindingKind::Certificates(changed));
                    }
                    None => note(FindingKind::Secret),
                },
                None => {}
            }
            if name == ".git" {
                note(FindingKind::Repository);
            } else if context.is_trusted_later(name, *kind) {
                note(FindingKind::TrustedLater);
            }
        }
        let directory = Directory {
            path: path.to_owned(),
            inode: stat.st_ino,
            changed: Time::changed(&stat),
            mode: stat.st_mode & 0o7777,
            settled,
            findings,
            names: (0, 0),
        };
        Ok((directory, entries))
    }
}

/// The names in a directory, each with its type.
type Entries = Vec<(OsString, EntryKind)>;

fn note_unreadable_child(parent: &mut Directory, child: &Path, errno: Errno) {
    // The parent is read again next time, in case the child can be read by then.
    parent.settled = false;
    if errno != Errno::NOENT {
        let name = child.file_name().unwrap_or_default().into();
        parent.findings.push(Finding { name, kind: EntryKind::Directory, found: FindingKind::Unsearched });
    }
}

/// The facts about a directory that bear on how its entries are judged.
struct DirectoryContext<'a> {
    handle: BorrowedFd<'a>,
    absolute: &'a Path,
    name: &'a OsStr,
    in_git: bool,
    /// It holds branches or their logs, which may be called anything.
    in_refs: bool,
    is_trusted_later: bool,
}

impl<'a> DirectoryContext<'a> {
    fn of(handle: BorrowedFd<'a>, absolute: &'a Path, relative: &Path) -> Self {
        let mut from_git = relative.iter().skip_while(|part| *part != ".git");
        let in_git = from_git.next().is_some();
        let in_refs = from_git.any(|part| part == "refs");
        Self {
            handle,
            absolute,
            name: absolute.file_name().unwrap_or_default(),
            in_git,
            in_refs,
            is_trusted_later: trusted_later::reason(relative).is_some() && !relative.ends_with(".git"),
        }
    }

    fn secrecy(&self, name: &OsStr, kind: EntryKind) -> Option<Secrecy> {
        let is_gits_settings =
            self.in_git && kind != EntryKind::Directory && (name == "config" || name == "config.worktree");
        let secrecy = if is_gits_settings {
            Secrecy::Settings
        } else {
            secrets::classify(self.name.as_bytes(), name.as_bytes(), kind == EntryKind::Directory)?
        };
        // A ref or its log is no secret, whatever it is called.
        if self.in_refs && self.starts_with_object_id(name) {
            return None;
        }
        Some(secrecy)
    }

    fn starts_with_object_id(&self, name: &OsStr) -> bool {
        let mut start = [0; 40];
        let Ok(mut file) = tree::open_file(self.handle, name) else { return false };
        if io::Read::read_exact(&mut file, &mut start).is_err() {
            return false;
        }
        start.iter().all(u8::is_ascii_hexdigit)
    }

    fn is_trusted_later(&self, name: &OsStr, kind: EntryKind) -> bool {
        let is_control = self.in_git
            && !self.in_refs
            && trusted_later::GIT_CONTROLS.iter().any(|control| name == *control);
        is_control
            || trusted_later::reason_for_entry(&self.absolute.join(name)).is_some()
            || (self.is_trusted_later && kind == EntryKind::Symlink)
    }
}

/// Whether any write from `now` on would give a file another change time. File times advance in ticks of up to 10 ms,
/// and on some filesystems of two seconds.
pub fn is_settled(changed: Time, now: Time) -> bool {
    now.since(changed) > Duration::from_millis(if changed.is_whole_second() { 2020 } else { 20 })
}

fn stat_of(root: BorrowedFd<'_>, path: &Path, flags: AtFlags) -> Option<Stat> {
    rustix::fs::statat(root, path, flags | AtFlags::EMPTY_PATH).ok()
}

/// Whether what a survey says of `directory` still holds.
fn is_current(root: BorrowedFd<'_>, directory: &Directory) -> bool {
    let still_certificates = |finding: &Finding| match finding.found {
        FindingKind::Certificates(changed) => {
            let stat = stat_of(root, &directory.path.join(&finding.name), AtFlags::empty());
            stat.is_some_and(|stat| Time::changed(&stat) == changed)
        }
        _ => true,
    };
    directory.settled
        && stat_of(root, &directory.path, AtFlags::SYMLINK_NOFOLLOW)
            .is_some_and(|stat| stat.st_ino == directory.inode && Time::changed(&stat) == directory.changed)
        && directory.findings.iter().all(still_certificates)
}

/// Whether every directory is current. A large survey is checked on several threads.
fn all_current(root: BorrowedFd<'_>, directories: &[Directory]) -> bool {
    const DIRECTORIES_PER_THREAD: usize = 1000;
    const MAX_THREADS: usize = 8;
    let check =
        |root: BorrowedFd<'_>, part: &[Directory]| part.iter().all(|directory| is_current(root, directory));
    if directories.len() < 2 * DIRECTORIES_PER_THREAD {
        return check(root, directories);
    }
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
    let threads = (directories.len() / DIRECTORIES_PER_THREAD).min(cores).clamp(1, MAX_THREADS);
    let mut parts = directories.chunks(directories.len().div_ceil(threads));
    std::thread::scope(|scope| {
        let first = parts.next().unwrap_or_default();
        let mut helpers = Vec::new();
        for part in parts {
            helpers.push(std::thread::Builder::new().spawn_scoped(scope, move || check(root, part)));
        }
        if !check(root, first) {
            return false;
        }
        // A part whose thread could not be started, or has panicked, counts as changed.
        for helper in helpers {
            let Ok(helper) = helper else { return false };
            if !helper.join().unwrap_or(false) {
                return false;
            }
        }
        true
    })
}

/// Returns the change time of a `.pem` file, if it may be shown. Links are followed, as bundles often are links.
fn certificates_change_time(root: BorrowedFd<'_>, path: &Path) -> Option<Time> {
    let changed = Time::changed(&stat_of(root, path, AtFlags::empty())?);
    let file = Path::new(&tree::proc_path(&root)).join(path);
    if holds_only_certificates(&file) { Some(changed) } else { None }
}
