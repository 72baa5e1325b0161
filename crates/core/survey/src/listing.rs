//! Defines a survey, and reads and writes its file. The file has a length, a checksum, the directories in postcard form,
//! and then the names in those directories. A start that finds nothing changed never reads the names.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gabion_base::{Time, raw};
use rustix::fs::{AtFlags, CWD, FileType};
use serde::{Deserialize, Serialize};

/// The type of a directory's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Special,
}

impl EntryKind {
    const ALL: [Self; 4] = [Self::File, Self::Directory, Self::Symlink, Self::Special];
}

impl From<FileType> for EntryKind {
    fn from(file_type: FileType) -> Self {
        match file_type {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink,
            _ => Self::Special,
        }
    }
}

/// Why a survey took note of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FindingKind {
    /// A file or directory that is hidden as a secret.
    Secret,
    /// Matched by `--hide`.
    Hidden,
    /// A directory that could not be searched, so it may hold anything.
    Unsearched,
    /// A `.pem` file with no key in it, as of its change time.
    Certificates(Time),
    /// A tool's settings file, which may have credentials to scrub.
    Settings,
    /// A `.git` directory or file.
    Repository,
    /// An entry that programs on the host run or obey later, such as a git hook.
    TrustedLater,
}

/// An entry of a directory that needs special treatment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    #[serde(with = "raw")]
    pub name: PathBuf,
    pub kind: EntryKind,
    pub found: FindingKind,
}

/// One directory of a survey, without its entries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Directory {
    /// Relative to the surveyed root.
    #[serde(with = "raw")]
    pub path: PathBuf,
    pub inode: u64,
    pub changed: Time,
    pub mode: u32,
    /// False if it changed so shortly before it was read that a later change could have the same time.
    pub settled: bool,
    pub findings: Vec<Finding>,
    /// The start and end of its entries among the names. Each entry is an [`EntryKind`] plus one, the name, and a zero.
    pub(crate) names: (u64, u64),
}

/// The directories of a tree with their findings, and the open file from which their entries can be read.
pub struct Survey {
    /// Each directory comes after its parent.
    pub directories: Vec<Directory>,
    pub(crate) file: File,
    names_offset: u64,
}

impl Survey {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::read(File::open(path)?)
    }

    pub(crate) fn read(file: File) -> io::Result<Self> {
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length);
        if length > file.metadata()?.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut head = vec![0; length as usize];
        file.read_exact_at(&mut head, 8)?;
        // The checksum finds a file that a crash left half written.
        let (checksum, head) = head.split_at_checked(64).ok_or(io::ErrorKind::InvalidData)?;
        if checksum != gabion_base::digest(head).as_bytes() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self {
            directories: postcard::from_bytes(head).map_err(io::Error::other)?,
            file,
            names_offset: 8 + length,
        })
    }

    pub(crate) fn encode(directories: &[Directory], names: &[u8]) -> io::Result<Vec<u8>> {
        let head = postcard::to_stdvec(directories).map_err(io::Error::other)?;
        let checksum = gabion_base::digest(&head);
        let length = (checksum.len() + head.len()) as u64;
        Ok([&length.to_le_bytes(), checksum.as_bytes(), &head, names].concat())
    }

    /// Keeps this very survey at `path`, whatever later ones replace it in the cache.
    pub fn keep_as(&self, path: &Path) -> io::Result<()> {
        // A start that failed may have left a link there, through which a copy would empty the original.
        let _ = std::fs::remove_file(path);
        let source = gabion_base::tree::proc_path(&self.file);
        if rustix::fs::linkat(CWD, &source, CWD, path, AtFlags::SYMLINK_FOLLOW).is_err() {
            std::fs::copy(source, path)?;
        }
        Ok(())
    }

    /// Returns each finding with the path of its directory.
    pub fn findings(&self) -> impl Iterator<Item = (&Path, &Finding)> {
        self.directories.iter().flat_map(|directory| {
            directory.findings.iter().map(|finding| (directory.path.as_path(), finding))
        })
    }

    /// Reads the entries of one directory, which is much quicker than reading the whole listing.
    pub(crate) fn entries_of(&self, directory: &Directory) -> io::Result<Vec<(OsString, EntryKind)>> {
        let (start, end) = directory.names;
        let mut encoded = vec![0; end.saturating_sub(start) as usize];
        self.file.read_exact_at(&mut encoded, self.names_offset + start)?;
        Ok(decode_entries(&encoded).map(|(name, kind)| (name.to_owned(), kind)).collect())
    }

    /// Reads the entries of all directories.
    pub fn listing(&self) -> io::Result<Listing<'_>> {
        let mut file = &self.file;
        io::Seek::seek(&mut file, io::SeekFrom::Start(self.names_offset))?;
        let mut names = Vec::new();
        file.read_to_end(&mut names)?;
        // An empty name is what a crash leaves where the data had not reached the disk.
        let expected = self.directories.iter().map(|directory| directory.names.1).max().unwrap_or(0);
        if names.len() as u64 != expected || memchr::memmem::find(&names, &[0, 0]).is_some() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Listing {
            by_path: self
                .directories
                .iter()
                .map(|directory| (directory.path.as_os_str(), directory))
                .collect(),
            names,
        })
    }
}

/// A survey with its names.
#[derive(Default)]
pub struct Listing<'a> {
    by_path: HashMap<&'a OsStr, &'a Directory>,
    names: Vec<u8>,
}

impl<'a> Listing<'a> {
    pub fn directory(&self, path: &Path) -> Option<&'a Directory> {
        self.by_path.get(path.as_os_str()).copied()
    }

    /// Returns the entries of a directory, or none if it was not surveyed.
    pub fn entries(&self, path: &Path) -> impl Iterator<Item = (&OsStr, EntryKind)> {
        let (start, end) = self.directory(path).map_or((0, 0), |directory| directory.names);
        decode_entries(self.names.get(start as usize..end as usize).unwrap_or_default())
    }
}

fn decode_entries(encoded: &[u8]) -> impl Iterator<Item = (&OsStr, EntryKind)> {
    encoded.split(|byte| *byte == 0).filter_map(|entry| {
        let (kind, name) = entry.split_first()?;
        Some((OsStr::from_bytes(name), *EntryKind::ALL.get(usize::from(*kind) - 1)?))
    })
}

/// Appends one encoded entry to `names`.
pub(crate) fn push_name(names: &mut Vec<u8>, name: &OsStr, kind: EntryKind) {
    names.push(kind as u8 + 1);
    names.extend(name.as_bytes());
    names.push(0);
}
