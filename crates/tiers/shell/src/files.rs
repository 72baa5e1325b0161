//! Gives bashkit the sandbox's files, through its [`FileSystem`] trait.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bashkit::{DirEntry, FileSystem, FileSystemExt, FileType, Metadata, Result, async_trait};
use gabion_base::Time;
use gabion_light::Process;
use gabion_light::files::{FileInfo, FinalLink, Handle, OFlags};
use rustix::io::Errno;

use crate::limits::DEVICE_READ_SIZE;
use crate::refusals::Refusals;

const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;

/// One command's view of the sandbox's files.
pub struct ShellFiles {
    process: Arc<Process>,
    refusals: Arc<Refusals>,
    has_read_non_text: AtomicBool,
}

impl ShellFiles {
    pub fn new(process: Arc<Process>, refusals: Arc<Refusals>) -> Self {
        Self { process, refusals, has_read_non_text: AtomicBool::new(false) }
    }

    /// Remembers whether the shell has read bytes that are not UTF-8.
    pub fn note_read(&self, content: &[u8]) {
        self.has_read_non_text.fetch_or(str::from_utf8(content).is_err(), Ordering::Relaxed);
    }

    /// Returns whether `content` appears to have lost bytes. Most of bashkit's tools, and its variables,
    /// silently put U+FFFD in the place of bytes that are not UTF-8.
    pub fn is_corrupted(&self, content: &[u8]) -> bool {
        self.has_read_non_text.load(Ordering::Relaxed)
            && str::from_utf8(content).is_ok_and(|text| text.contains(REPLACEMENT))
    }

    fn refuse_if_corrupted(&self, content: &[u8]) -> Result<()> {
        if !self.is_corrupted(content) {
            return Ok(());
        }
        let reason = "bytes that are not UTF-8 would be lost; use iconv first, or --isolation process";
        Err(io::Error::new(io::ErrorKind::InvalidData, reason).into())
    }

    /// Runs a file operation, unless the command has been ended or refused.
    fn with_files<T>(
        &self,
        act: impl FnOnce(&gabion_light::files::Files) -> rustix::io::Result<T>,
    ) -> Result<T> {
        if self.process.check_running().is_err() || self.refusals.error().is_some() {
            return Err(bashkit::Error::Cancelled);
        }
        self.process
            .end_if_too_large(act(self.process.files()))
            .map_err(|errno| io::Error::new(errno.kind(), describe_errno(errno)).into())
    }
}

/// Returns an error's description without its number, as the real tools print it.
pub fn describe_errno(errno: Errno) -> String {
    io::Error::from(errno).to_string().split(" (os error").next().unwrap_or_default().to_owned()
}

fn metadata(info: FileInfo) -> Metadata {
    let time = |time: Time| SystemTime::UNIX_EPOCH + Duration::from_nanos(time.0.max(0) as u64);
    let file_type = match info.kind {
        rustix::fs::FileType::Directory => FileType::Directory,
        rustix::fs::FileType::Symlink => FileType::Symlink,
        _ => FileType::File,
    };
    Metadata {
        file_type,
        size: info.size,
        mode: info.mode,
        modified: time(info.modified),
        created: time(info.changed),
    }
}

impl FileSystemExt for ShellFiles {}

#[async_trait]
impl FileSystem for ShellFiles {
    async fn read_file(&self, path: &Path) -> Result<Vec<u8>> {
        let content = self.with_files(|files| {
            let file = files.open(path, OFlags::RDONLY)?;
            file.read_all(if matches!(file, Handle::Device(..)) {
                DEVICE_READ_SIZE
            } else {
                self.process.sandbox.config.memory
            })
        })?;
        self.note_read(&content);
        Ok(content)
    }

    async fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.refuse_if_corrupted(content)?;
        self.with_files(|files| files.write(path, content))
    }

    async fn append_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.refuse_if_corrupted(content)?;
        self.with_files(|files| files.append(path, content))
    }

    async fn mkdir(&self, path: &Path, recursive: bool) -> Result<()> {
        self.with_files(
            |files| if recursive { files.make_directories(path) } else { files.make_directory(path) },
        )
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        self.with_files(|files| {
            let removed = if recursive { files.remove_all(path) } else { files.remove_file(path) };
            if removed == Err(Errno::ISDIR) { files.remove_directory(path) } else { removed }
        })
    }

    /// Describes a link itself, because the shell follows links on its own.
    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.with_files(|files| files.stat(path, FinalLink::NoFollow).map(metadata))
    }

    async fn read_dir(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let entry = |(name, info): (std::ffi::OsString, FileInfo)| DirEntry {
            name: name.to_string_lossy().into_owned(),
            metadata: metadata(info),
        };
        self.with_files(|files| Ok(files.list(path)?.into_iter().map(entry).collect()))
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        self.with_files(|files| Ok(files.stat(path, FinalLink::NoFollow).is_ok()))
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.with_files(|files| files.move_anywhere(from, to))
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.with_files(|files| files.copy(from, to))
    }

    async fn symlink(&self, target: &Path, link: &Path) -> Result<()> {
        self.with_files(|files| files.make_symlink(target, link))
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.with_files(|files| files.link_target(path))
    }

    async fn chmod(&self, path: &Path, mode: u32) -> Result<()> {
        self.with_files(|files| files.set_mode(path, mode))
    }

    async fn set_modified_time(&self, path: &Path, time: SystemTime) -> Result<()> {
        let nanos = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        self.with_files(|files| {
            files.set_modified(path, FinalLink::Follow, Time(nanos.try_into().unwrap_or(i64::MAX)))
        })
    }
}
