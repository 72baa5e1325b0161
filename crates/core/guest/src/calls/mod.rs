//! Answers the API's file calls. Each runs as root inside, in a process of its own. The job's user decides
//! where relative paths start, and who owns what is made.

mod entries;
mod watch;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::accounts::Account;
use gabion_base::confined::{Confined, normalize_from_root};
use gabion_base::ids::Ids;
use gabion_base::{Time, tree};
use rustix::fs::{self, FileType, OFlags, RenameFlags, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::rename::rename_or_rebuild;
use entries::{Describer, METADATA_PREFIX};

/// The limit on the number of entries in one listing.
pub const MAX_LISTED_ENTRIES: usize = 100_000;

/// An action on one path. The path may be relative to the user's home, or start with `~`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub path: String,
    pub action: Action,
}

/// What a [`Call`] does with its path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Stat,
    MakeDirectory,
    MoveTo(String),
    Remove,
    List {
        depth: u32,
    },
    /// Sends the file's entry, followed by its bytes.
    Read,
    /// Writes the job's input to the file, and replaces the file's metadata with these names and values.
    Write(Vec<(String, String)>),
    /// Sends the changes in a directory until the job's input ends. With `has_entries`, an event describes
    /// its file. With `is_polled`, the events are kept until a byte of input asks for them.
    Watch {
        is_recursive: bool,
        has_entries: bool,
        is_polled: bool,
    },
}

/// A part of the answer to a call. It is written to the job's output, in the frames of
/// [`gabion_base::channel`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Entry(Entry),
    Event {
        name: String,
        kind: EventKind,
        entry: Option<Entry>,
    },
    /// The call has succeeded. This also ends each batch of a watch, the first of which is empty.
    Done,
    Failed {
        errno: i32,
        path: String,
    },
}

/// What has happened to a watched file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum EventKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// The description of a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// The permissions and the type of file, as in `st_mode`.
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    pub modified: Time,
    /// For a link, where it points, and whether that is a directory. The second is `None` if the link leads
    /// nowhere.
    pub link: Option<(String, Option<bool>)>,
    pub metadata: Vec<(String, String)>,
}

/// The state for answering one call.
struct CallHandler {
    root: Confined,
    describer: Describer,
    /// The owner of the files that the call makes.
    owner: Ids,
    home: PathBuf,
    out: BufWriter<File>,
}

/// Carries out `call` for the job's user, and writes the answer to standard output.
pub(crate) fn answer(call: &Call, account: Option<&Account>) -> io::Result<()> {
    let mut handler = CallHandler {
        root: Confined(tree::open_root(Path::new("/"))?),
        describer: Describer::default(),
        owner: account.map_or_else(Ids::of_caller, |account| account.ids),
        home: account.and_then(|account| account.home.clone()).unwrap_or_else(|| "/".into()),
        out: BufWriter::new(rustix::io::dup(io::stdout())?.into()),
    };
    let path = handler.resolve(&call.path);
    if let Err(error) = handler.perform(&path, &call.action) {
        // `send_file` wraps an error that comes after the file's entry. That cannot be sent as an answer,
        // because what follows the entry would be taken for the file's bytes.
        if error.get_ref().is_some() {
            return Err(error);
        }
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        handler.send(&Answer::Failed { errno, path: path.to_string_lossy().into_owned() })?;
    }
    handler.out.flush()
}

impl CallHandler {
    /// Returns the absolute form of a path of the call's.
    fn resolve(&self, path: &str) -> PathBuf {
        normalize_from_root(&self.home.join(Path::new(path).strip_prefix("~").unwrap_or(path.as_ref())))
    }

    fn send(&mut self, answer: &Answer) -> io::Result<()> {
        self.out.write_all(&gabion_base::channel::frame(answer)?)
    }

    fn send_entry(&mut self, path: &Path) -> io::Result<()> {
        let entry = self.describer.describe(&self.root, path)?;
        self.send(&Answer::Entry(entry))
    }

    fn perform(&mut self, path: &Path, action: &Action) -> io::Result<()> {
        match action {
            Action::Stat => self.send_entry(path)?,
            Action::MakeDirectory => {
                if self.root.resolved_kind(path).is_ok_and(|kind| kind != FileType::Directory) {
                    return Err(Errno::NOTDIR.into());
                }
                self.root.make_parents(path, self.owner)?;
                self.root.make_directory(path, 0o755, self.owner)?;
                self.send_entry(path)?;
            }
            Action::MoveTo(destination) => {
                let destination = self.resolve(destination);
                self.root.stat(path)?;
                self.root.make_parents(&destination, self.owner)?;
                let (from_parent, from_name) = self.root.parent(path)?;
                let (to_parent, to_name) = self.root.parent(&destination)?;
                rename_or_rebuild(
                    (from_parent.as_fd(), from_name),
                    (to_parent.as_fd(), to_name),
                    RenameFlags::empty(),
                )?;
                self.send_entry(&destination)?;
            }
            Action::Remove => match self.root.remove(path) {
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                removed => removed?,
            },
            Action::List { depth } => {
                for path in self.root.list(path, *depth as usize, MAX_LISTED_ENTRIES)? {
                    // The file may have gone meanwhile.
                    if let Ok(entry) = self.describer.describe(&self.root, &path) {
                        self.send(&Answer::Entry(entry))?;
                    }
                }
            }
            Action::Read => return self.send_file(path),
            Action::Write(metadata) => self.receive_file(path, metadata)?,
            Action::Watch { is_recursive, has_entries, is_polled } => {
                return watch::watch(self, path, *is_recursive, *has_entries, *is_polled);
            }
        }
        self.send(&Answer::Done)
    }

    fn send_file(&mut self, path: &Path) -> io::Result<()> {
        let mut file = self.root.open_file(path, OFlags::RDONLY, 0)?;
        let stat = fs::fstat(&file)?;
        // The kernel's own files claim a size that they do not have, and have no blocks.
        let size = if stat.st_blocks > 0 { stat.st_size as u64 } else { 0 };
        let entry = Entry { size, ..self.describer.describe(&self.root, path)? };
        self.send(&Answer::Entry(entry))?;
        self.out.flush()?;
        copy(&mut file, self.out.get_mut()).map_err(io::Error::other)
    }

    fn receive_file(&mut self, path: &Path, metadata: &[(String, String)]) -> io::Result<()> {
        self.root.make_parents(path, self.owner)?;
        let mut file = self.root.create(path, self.owner)?;
        for (name, _) in entries::metadata_of(&file) {
            fs::fremovexattr(&file, format!("{METADATA_PREFIX}{name}"))?;
        }
        for (name, value) in metadata {
            fs::fsetxattr(&file, format!("{METADATA_PREFIX}{name}"), value.as_bytes(), XattrFlags::empty())?;
        }
        copy(&mut rustix::io::dup(io::stdin())?.into(), &mut file)?;
        self.send_entry(path)
    }
}

/// Copies through a buffer. `io::copy` would splice, which hands out pages that a later write to the file
/// still changes.
fn copy(from: &mut File, to: &mut File) -> io::Result<()> {
    let mut buffer = vec![0; 128 * 1024];
    loop {
        match io::Read::read(from, &mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
