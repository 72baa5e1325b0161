//! Performs one step in the project, or reverses it. Every path is relative to an open directory and follows no link.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use gabion_base::entry::{self, EntryRef};
use gabion_base::{Context, Error, Result, text, tree};
use gabion_store::StoredPath;
use rustix::fs::{self, AtFlags, Mode, RenameFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::content::{self, Fingerprint, Stamp};
use crate::git;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DirectoryAttributes {
    pub mode: u32,
    pub owner: (u32, u32),
}

impl DirectoryAttributes {
    pub fn of(stat: &Stat) -> Self {
        Self { mode: content::permissions(stat), owner: entry::owner(stat) }
    }
}

/// A step's new file, as it was written to the stage.
#[derive(Serialize, Deserialize)]
pub(crate) struct Draft {
    pub inode: u64,
    pub digest: String,
    /// Only the process that wrote the draft knows this.
    #[serde(skip)]
    pub fingerprint: Option<Fingerprint>,
}

/// One change to the project, with enough of the old state to reverse it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Step {
    /// Adds, replaces or deletes a file or link.
    File {
        path: StoredPath,
        stage: usize,
        owner: (u32, u32),
        old: Option<(Fingerprint, Stamp)>,
        new: Option<Draft>,
    },
    /// Makes a directory, removes one or changes its mode.
    Directory {
        path: StoredPath,
        old: Option<DirectoryAttributes>,
        new: Option<DirectoryAttributes>,
    },
    Git(git::Step),
}

impl Step {
    pub fn draft(&self) -> Option<&Draft> {
        if let Self::File { new, .. } = self { new.as_ref() } else { None }
    }

    /// Returns the file that this step replaces or deletes.
    pub fn displaced(&self) -> Option<(&StoredPath, Fingerprint, Stamp)> {
        let Self::File { path, old: Some((was, stamp)), .. } = self else { return None };
        Some((path, *was, *stamp))
    }
}

/// Returns names for a copy beside `path`: `path` with `.gabion-LABEL` after it, and with a number from the second on.
pub(crate) fn beside<'a>(path: &'a Path, label: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    const MAX_NAME_LENGTH: usize = 255;
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    (1..1000).map(move |number| {
        let ending =
            if number == 1 { format!(".gabion-{label}") } else { format!(".gabion-{label}-{number}") };
        let start = &name[..name.len().min(MAX_NAME_LENGTH - ending.len())];
        path.with_file_name(<OsString as std::os::unix::ffi::OsStringExt>::from_vec(
            [start, ending.as_bytes()].concat(),
        ))
    })
}

/// The temporary directories in the project where new files wait, and where old files go. There is one for each mount.
pub(super) struct Stages<'a> {
    project: BorrowedFd<'a>,
    directories: Vec<OwnedFd>,
}

impl<'a> Stages<'a> {
    pub fn make_or_open(project: BorrowedFd<'a>, places: &[StoredPath]) -> Result<Self> {
        let make = |place: &StoredPath| -> io::Result<()> {
            let (parent, name) = tree::open_parent(project, &place.0)?;
            if tree::open_dir(&parent, name).is_ok() {
                return Ok(());
            }
            fs::mkdirat(&parent, name, Mode::RWXU)?;
            entry::create((tree::open_dir(&parent, name)?.as_fd(), ".gitignore".as_ref()))?.write_all(b"*\n")
        };
        for place in places {
            make(place).cannot("write to the project")?;
        }
        let open = |place: &StoredPath| tree::open_dir(project, &place.0).cannot_on("open", &place.0);
        Ok(Self { project, directories: places.iter().map(open).collect::<Result<_>>()? })
    }

    pub fn remove(project: &Path, places: &[StoredPath]) -> Result<()> {
        for place in places {
            let holder = tree::open_root(project).and_then(|project| tree::open_parent(project, &place.0));
            // On a read-only filesystem even what is not there cannot be removed.
            if let Ok((parent, name)) = holder
                && tree::stat_entry(&parent, name).is_ok()
            {
                tree::remove(parent, name).cannot_on("remove", project.join(&place.0))?;
            }
        }
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        for directory in &self.directories {
            fs::syncfs(directory).cannot("sync the project")?;
        }
        fs::syncfs(self.project).cannot("sync the project")
    }

    /// Runs `work`, which writes `files` files. If those are many, the disk takes the earlier ones meanwhile, so that
    /// the sync afterwards has little left to wait for.
    pub fn with_background_flush<T>(&self, files: usize, work: impl FnOnce() -> T) -> T {
        const MANY_FILES: usize = 10_000;
        const FLUSH_INTERVAL: Duration = Duration::from_millis(200);
        if files < MANY_FILES {
            return work();
        }
        // An error is reported once for each open directory, so the later sync must not share this one.
        let Ok(project) = tree::open_dir(self.project, "") else { return work() };
        std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                while ended.recv_timeout(FLUSH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    let _ = fs::syncfs(&project);
                }
            });
            let result = work();
            drop(working);
            result
        })
    }

    /// Returns where a step's new file waits.
    pub fn slot(&self, stage: usize, number: usize) -> io::Result<(BorrowedFd<'_>, OsString)> {
        Ok((self.directories.get(stage).ok_or(Errno::INVAL)?.as_fd(), number.to_string().into()))
    }

    /// Returns the name in the stage of a step's old file, if that has been taken out of the project.
    fn old_slot(&self, stage: usize, number: usize, new: Option<&Draft>) -> io::Result<Option<OsString>> {
        let (directory, draft) = self.slot(stage, number)?;
        let holds_old = |name: &OsString| {
            tree::stat_entry(directory, name).is_ok_and(|stat| new.is_none_or(|new| new.inode != stat.st_ino))
        };
        Ok([displaced_name(number), draft].into_iter().find(holds_old))
    }

    pub fn perform(&self, number: usize, step: &Step) -> Result<()> {
        match step {
            Step::File { path, stage, old, new, .. } => {
                let swapped = self.swap(&path.0, *stage, number, old.map(|(was, _)| was), new.as_ref());
                if swapped.cannot_on("apply", &path.0)? {
                    return Ok(());
                }
                Err(Error::new(format!("{} changed on the host just now", text::path(&path.0)))
                    .fix("try again"))
            }
            Step::Directory { path, old, new } => {
                self.set_directory(&path.0, *old, *new).cannot_on("apply", &path.0)
            }
            Step::Git(_) => Ok(()),
        }
    }

    /// Takes the `old` file out of the project, and puts the `new` one in. Returns false if the project did not have
    /// what was expected.
    fn swap(
        &self,
        path: &Path,
        stage: usize,
        number: usize,
        old: Option<Fingerprint>,
        new: Option<&Draft>,
    ) -> io::Result<bool> {
        let (parent, name) = tree::open_parent(self.project, path)?;
        let (directory, draft_name) = self.slot(stage, number)?;
        let place = (parent.as_fd(), name);
        let draft = (directory, draft_name.as_os_str());
        if old.is_none() && new.is_some() {
            return match rename_no_replace(draft, place) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
                renamed => renamed.map(|()| true),
            };
        }
        if tree::stat_entry(place.0, place.1).ok().as_ref().map(Fingerprint::of) != old {
            return Ok(false);
        }
        let is_exchanged = if old.is_some() && new.is_some() { exchange(draft, place)? } else { false };
        if !is_exchanged {
            if old.is_some() {
                rename_no_replace(place, (directory, &displaced_name(number)))?;
            }
            if new.is_some() {
                rename_no_replace(draft, place)?;
            }
        }
        // The user may have replaced the file between the check above and the rename.
        let taken = match self.old_slot(stage, number, new)? {
            Some(name) => Some(tree::stat_entry(directory, &name)?),
            None => None,
        };
        Ok(taken.as_ref().map(Fingerprint::of) == old)
    }

    fn set_directory(
        &self,
        path: &Path,
        old: Option<DirectoryAttributes>,
        new: Option<DirectoryAttributes>,
    ) -> io::Result<()> {
        let (parent, name) = tree::open_parent(self.project, path)?;
        let Some(new) = new else { return Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?) };
        if old.is_none() {
            fs::mkdirat(&parent, name, Mode::RWXU)?;
            entry::set_owner((parent.as_fd(), name), new.owner)?;
        }
        let directory = tree::open_dir(parent, name)?;
        let special = fs::fstat(&directory)?.st_mode & 0o7000;
        Ok(fs::fchmod(directory, Mode::from_raw_mode(new.mode | special))?)
    }

    /// Keeps the file that the step will take away in the journal, under its own path.
    pub fn back_up(&self, step: &Step, journal: BorrowedFd<'_>) -> Result<()> {
        let Some((path, ..)) = step.displaced() else { return Ok(()) };
        let keep = || -> io::Result<()> {
            let backup = Path::new(super::BACKUPS).join(&path.0);
            let (from, from_name) = tree::open_parent(self.project, &path.0)?;
            let (to, to_name) = entry::make_parent(journal, &backup, 0o700)?;
            entry::link_or_copy((from.as_fd(), from_name), (to.as_fd(), to_name))
        };
        keep().cannot_on("keep a copy of", &path.0)
    }

    /// Takes the step's old file from the journal if the stage has lost it, as to `git clean -x`.
    pub fn restore_lost_backup(&self, number: usize, step: &Step, journal: BorrowedFd<'_>) -> Result<()> {
        let Step::File { path, stage, old: Some(_), .. } = step else { return Ok(()) };
        let recall = || -> io::Result<()> {
            let backup = Path::new(super::BACKUPS).join(&path.0);
            let (directory, draft) = self.slot(*stage, number)?;
            let is_lost = !self.has_old_file(step)
                && [&draft, &displaced_name(number)]
                    .iter()
                    .all(|name| tree::stat_entry(directory, name).is_err());
            if let Ok((parent, name)) = tree::open_parent(journal, &backup)
                && is_lost
                && tree::stat(journal, &backup).is_ok()
            {
                entry::link_or_copy((parent.as_fd(), name), (directory, &displaced_name(number)))?;
            }
            Ok(())
        };
        recall().cannot_on("put back", &path.0)
    }

    /// Whether the project has the step's old file, with nothing written to it.
    pub fn has_old_file(&self, step: &Step) -> bool {
        step.displaced().is_some_and(|(path, was, _)| {
            tree::stat(self.project, &path.0)
                .is_ok_and(|now| Fingerprint::of(&now).time_and_size() == was.time_and_size())
        })
    }

    /// Takes a step back, however far it had come. Returns a line for the user if they have edited its file.
    pub fn reverse(&self, number: usize, step: &Step) -> Result<Option<String>> {
        match step {
            Step::File { path, stage, new, .. } => {
                self.swap_back(&path.0, *stage, number, new.as_ref()).cannot_on("put back", &path.0)
            }
            Step::Directory { path, old, new } => {
                let now = tree::stat(self.project, &path.0).ok().map(|stat| content::permissions(&stat));
                if old.is_none() {
                    // The removal fails if the user has put something in the directory, which then stays.
                    let _ = self.set_directory(&path.0, *new, None);
                } else if now == new.map(|new| new.mode) {
                    self.set_directory(&path.0, *new, *old).cannot_on("put back", &path.0)?;
                }
                Ok(None)
            }
            Step::Git(_) => Ok(None),
        }
    }

    /// Takes the `new` file out of the project if it is unedited, and puts the old one back, or else beside it.
    fn swap_back(
        &self,
        path: &Path,
        stage: usize,
        number: usize,
        new: Option<&Draft>,
    ) -> io::Result<Option<String>> {
        let (directory, draft) = self.slot(stage, number)?;
        let old = self.old_slot(stage, number, new)?;
        let is_placed =
            |new: &Draft| !tree::stat_entry(directory, &draft).is_ok_and(|stat| stat.st_ino == new.inode);
        if let Some(new) = new
            && is_placed(new)
            && content::digest_at(self.project, path).as_ref() == Some(&new.digest)
        {
            let (parent, name) = tree::open_parent(self.project, path)?;
            let place = (parent.as_fd(), name);
            let is_ours = tree::stat_entry(&parent, name)?.st_ino == new.inode;
            if is_ours && old.as_ref() == Some(&draft) && exchange((directory, &draft), place)? {
                return Ok(None);
            }
            if is_ours && old.as_ref() != Some(&draft) {
                rename_no_replace(place, (directory, &draft))?;
            }
        }
        let Some(old) = old else { return Ok(None) };
        let mut places = std::iter::once(path.to_owned()).chain(beside(path, "before"));
        let free = places.find(|place| tree::stat(self.project, place).is_err()).ok_or(Errno::EXIST)?;
        let (parent, name) = entry::make_parent(self.project, &free, 0o777)?;
        rename_no_replace((directory, &old), (parent.as_fd(), name))?;
        if free == path {
            return Ok(None);
        }
        Ok(Some(format!(
            "{} was edited since, so its old version is {}",
            text::path(path),
            text::path(&free)
        )))
    }
}

/// Returns the name in a stage for an old file that did not trade places with its draft.
fn displaced_name(number: usize) -> OsString {
    format!("{number}.old").into()
}

/// Makes two files trade places in one step. Returns false if the filesystem cannot, as with NFS.
fn exchange(left: EntryRef<'_>, right: EntryRef<'_>) -> io::Result<bool> {
    match fs::renameat_with(left.0, left.1, right.0, right.1, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL) => Ok(false),
        exchanged => Ok(exchanged.map(|()| true)?),
    }
}

/// Renames a file, and fails if the target exists. A filesystem without `RENAME_NOREPLACE` answers `EINVAL`; see
/// rename(2).
fn rename_no_replace(from: EntryRef<'_>, to: EntryRef<'_>) -> io::Result<()> {
    match fs::renameat_with(from.0, from.1, to.0, to.1, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL) if tree::stat_entry(to.0, to.1).is_ok() => Err(Errno::EXIST.into()),
        Err(Errno::INVAL) => Ok(fs::renameat(from.0, from.1, to.0, to.1)?),
        renamed => Ok(renamed?),
    }
}
