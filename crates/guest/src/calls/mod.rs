//! File calls for the API. Each runs as root inside, in a process of its own. The job's user decides where relative
//! paths start, and who owns what is made.

mod entries;
mod watch;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::accounts::Account;
use gabion_base::confined::{Confined, cleaned};
use gabion_base::ids::Ids;
use gabion_base::{Time, tree};
use rustix::fs::{self, FileType, OFlags, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use entries::{Describer, METADATA};

pub const MOST_LISTED: usize = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub path: String,
    pub action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Stat,
    MakeDirectory,
    MoveTo(String),
    Remove,
    List {
        depth: u32,
    },
    /// The file's bytes follow its entry.
    Read,
    /// Takes the job's input, and this metadata.
    Write(Vec<(String, String)>),
    /// Goes on until its input ends. One that `is_polled` keeps its events until a byte of input asks for them.
    Watch {
        is_recursive: bool,
        has_entries: bool,
        is_polled: bool,
    },
}

/// On the job's output, in the frames of [`gabion_base::channel`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Entry(Entry),
    Event {
        name: String,
        kind: EventKind,
        entry: Option<Entry>,
    },
    /// Also ends each batch of a watch, the first of which is empty.
    Done,
    Failed {
        errno: i32,
        path: String,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum EventKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// With the type of file.
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    pub modified: Time,
    /// Where a link points, and whether that is a directory, if it is anything.
    pub link: Option<(String, Option<bool>)>,
    pub metadata: Vec<(String, String)>,
}

struct Caller {
    root: Confined,
    describer: Describer,
    owner: Ids,
    home: PathBuf,
    out: BufWriter<File>,
}

pub(crate) fn answer(call: &Call, account: Option<&Account>) -> io::Result<()> {
    let mut caller = Caller {
        root: Confined(tree::open_root(Path::new("/"))?),
        describer: Describer::default(),
        owner: account.map_or_else(Ids::of_caller, |account| account.ids),
        home: account.and_then(|account| account.home.clone()).unwrap_or_else(|| "/".into()),
        out: BufWriter::new(rustix::io::dup(io::stdout())?.into()),
    };
    let path = caller.resolve(&call.path);
    if let Err(error) = caller.obey(&path, &call.action) {
        // What follows the entry of a file would be taken for its bytes.
        if error.get_ref().is_some() {
            return Err(error);
        }
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        caller.say(&Answer::Failed { errno, path: path.to_string_lossy().into_owned() })?;
    }
    caller.out.flush()
}

impl Caller {
    fn resolve(&self, path: &str) -> PathBuf {
        cleaned(&self.home.join(Path::new(path).strip_prefix("~").unwrap_or(path.as_ref())))
    }

    fn say(&mut self, answer: &Answer) -> io::Result<()> {
        self.out.write_all(&gabion_base::channel::frame(answer)?)
    }

    fn describe(&mut self, path: &Path) -> io::Result<()> {
        let entry = self.describer.describe(&self.root, path)?;
        self.say(&Answer::Entry(entry))
    }

    fn obey(&mut self, path: &Path, action: &Action) -> io::Result<()> {
        match action {
            Action::Stat => self.describe(path)?,
            Action::MakeDirectory => {
                if self.root.kind_behind(path).is_ok_and(|kind| kind != FileType::Directory) {
                    return Err(Errno::NOTDIR.into());
                }
                self.root.make_parents(path, self.owner)?;
                self.root.make_directory(path, 0o755, self.owner)?;
                self.describe(path)?;
            }
            Action::MoveTo(destination) => {
                let destination = self.resolve(destination);
                self.root.stat(path)?;
                self.root.make_parents(&destination, self.owner)?;
                let (from, to) = (self.root.parent(path)?, self.root.parent(&destination)?);
                crate::rename::here((from.0.as_fd(), from.1), (to.0.as_fd(), to.1))?;
                self.describe(&destination)?;
            }
            Action::Remove => match self.root.remove(path) {
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                removed => removed?,
            },
            Action::List { depth } => {
                for path in self.root.list(path, *depth as usize, MOST_LISTED)? {
                    // It may have gone meanwhile.
                    if let Ok(entry) = self.describer.describe(&self.root, &path) {
                        self.say(&Answer::Entry(entry))?;
                    }
                }
            }
            Action::Read => return self.read(path),
            Action::Write(metadata) => self.write(path, metadata)?,
            Action::Watch { is_recursive, has_entries, is_polled } => {
                return watch::watch(self, path, *is_recursive, *has_entries, *is_polled);
            }
        }
        self.say(&Answer::Done)
    }

    fn read(&mut self, path: &Path) -> io::Result<()> {
        let mut file = self.root.open_file(path, OFlags::RDONLY, 0)?;
        // The kernel's own files claim a size that they do not have.
        let is_sized = fs::fstat(&file).map(|stat| (stat.st_blocks > 0).then_some(stat.st_size as u64))?;
        let entry = Entry { size: is_sized.unwrap_or(0), ..self.describer.describe(&self.root, path)? };
        self.say(&Answer::Entry(entry)).and_then(|()| self.out.flush())?;
        copy(&mut file, self.out.get_mut()).map_err(io::Error::other)
    }

    fn write(&mut self, path: &Path, metadata: &[(String, String)]) -> io::Result<()> {
        self.root.make_parents(path, self.owner)?;
        let mut file = self.root.create(path, self.owner)?;
        for (name, _) in entries::metadata_of(&file) {
            fs::fremovexattr(&file, format!("{METADATA}{name}"))?;
        }
        for (name, value) in metadata {
            fs::fsetxattr(&file, format!("{METADATA}{name}"), value.as_bytes(), XattrFlags::empty())?;
        }
        copy(&mut rustix::io::dup(io::stdin())?.into(), &mut file)?;
        self.describe(path)
    }
}

/// `io::copy` would splice, which hands out pages that a later write to the file still changes.
fn copy(from: &mut File, to: &mut File) -> io::Result<()> {
    let mut piece = vec![0; 128 * 1024];
    loop {
        match io::Read::read(from, &mut piece)? {
            0 => return Ok(()),
            length => to.write_all(&piece[..length])?,
        }
    }
}
