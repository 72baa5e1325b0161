//! Implements `wasi:filesystem` over the sandbox's files. The bindings name Wasmtime's types for its
//! resources, but the table holds our own types under the same numbers.

use std::path::PathBuf;
use std::sync::Arc;

use gabion_base::Time;
use gabion_light::files::{FileInfo, Files, FinalLink, Handle};
use rustix::fs::FileType;
use rustix::io::Errno;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::clocks::wall_clock::Datetime;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    self, Advice, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry, DirectoryEntryStream,
    ErrorCode, MetadataHashValue, NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynInputStream, DynOutputStream, FsError, FsResult};

use super::Instance;
use super::streams::{FileStream, MAX_CHUNK_SIZE};
use crate::command;
use crate::open::{OpenOptions, Opened};

type Fd = Resource<types::Descriptor>;
type Listing = std::vec::IntoIter<DirectoryEntry>;

/// What a descriptor stands for.
enum Descriptor {
    Directory(PathBuf),
    File(Arc<Handle>, DescriptorFlags),
}

fn error_code(errno: Errno) -> ErrorCode {
    match errno {
        Errno::ROFS => ErrorCode::ReadOnly,
        Errno::XDEV => ErrorCode::CrossDevice,
        _ => std::io::Error::from(errno).into(),
    }
}

fn to_wasi<T>(outcome: Result<T, Errno>) -> FsResult<T> {
    outcome.map_err(|errno| error_code(errno).into())
}

fn final_link(flags: PathFlags) -> FinalLink {
    if flags.contains(PathFlags::SYMLINK_FOLLOW) { FinalLink::Follow } else { FinalLink::NoFollow }
}

fn type_of(info: &FileInfo) -> DescriptorType {
    match info.kind {
        FileType::Directory => DescriptorType::Directory,
        FileType::RegularFile => DescriptorType::RegularFile,
        FileType::Symlink => DescriptorType::SymbolicLink,
        FileType::CharacterDevice => DescriptorType::CharacterDevice,
        _ => DescriptorType::Unknown,
    }
}

fn stat_of(info: FileInfo) -> DescriptorStat {
    let time = |Time(nanos): Time| {
        Some(Datetime {
            seconds: nanos.max(0) as u64 / 1_000_000_000,
            nanoseconds: (nanos.max(0) % 1_000_000_000) as u32,
        })
    };
    DescriptorStat {
        type_: type_of(&info),
        link_count: info.links,
        size: info.size,
        data_access_timestamp: time(info.modified),
        data_modification_timestamp: time(info.modified),
        status_change_timestamp: time(info.changed),
    }
}

fn hash_of(info: FileInfo) -> MetadataHashValue {
    MetadataHashValue { lower: info.identity.1, upper: info.identity.0 }
}

fn new_time(time: NewTimestamp) -> Option<Time> {
    match time {
        NewTimestamp::NoChange => None,
        NewTimestamp::Now => Some(Time::now()),
        NewTimestamp::Timestamp(Datetime { seconds, nanoseconds }) => Some(Time(
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(nanoseconds.into())
                .try_into()
                .unwrap_or(i64::MAX),
        )),
    }
}

impl Instance {
    fn files(&self) -> &Files {
        self.memory_limiter.process.files()
    }

    /// Looks a descriptor up in the table.
    fn descriptor(&self, fd: &Fd) -> FsResult<&Descriptor> {
        Ok(self.table.get(&Resource::<Descriptor>::new_borrow(fd.rep()))?)
    }

    /// Puts a value of ours in the table, and returns its handle as Wasmtime's type `T`.
    fn add<T: 'static>(&mut self, value: impl Send + 'static) -> FsResult<Resource<T>> {
        Ok(Resource::new_own(self.table.push(value)?.rep()))
    }

    /// Returns a path of the component's, joined to the directory `fd`.
    fn path(&self, fd: &Fd, typed: &str) -> FsResult<PathBuf> {
        match self.descriptor(fd)? {
            Descriptor::Directory(_) if typed.is_empty() => to_wasi(Err(Errno::NOENT)),
            Descriptor::Directory(path) => Ok(path.join(typed)),
            Descriptor::File(..) => to_wasi(Err(Errno::NOTDIR)),
        }
    }

    /// Returns a descriptor's file, if it has been opened with the `needed` flags.
    fn file(&self, fd: &Fd, needed: DescriptorFlags) -> FsResult<&Arc<Handle>> {
        match self.descriptor(fd)? {
            Descriptor::File(handle, flags) if flags.contains(needed) => Ok(handle),
            Descriptor::File(..) => to_wasi(Err(Errno::BADF)),
            Descriptor::Directory(_) => to_wasi(Err(Errno::ISDIR)),
        }
    }

    fn describe(&self, fd: &Fd) -> FsResult<FileInfo> {
        to_wasi(match self.descriptor(fd)? {
            Descriptor::Directory(path) => self.files().stat(path, FinalLink::Follow),
            Descriptor::File(handle, _) => handle.stat(),
        })
    }

    fn stream(&self, fd: &Fd, needed: DescriptorFlags, position: Option<u64>) -> FsResult<Box<FileStream>> {
        Ok(Box::new(FileStream {
            process: self.memory_limiter.process.clone(),
            handle: self.file(fd, needed)?.clone(),
            position,
        }))
    }
}

impl preopens::Host for Instance {
    fn get_directories(&mut self) -> wasmtime::Result<Vec<(Fd, String)>> {
        let mut directories = Vec::new();
        for (name, path) in command::preopens(self.files(), &self.directory) {
            let fd = self.add(Descriptor::Directory(path))?;
            directories.push((fd, name.to_string_lossy().into_owned()));
        }
        Ok(directories)
    }
}

impl types::Host for Instance {
    fn convert_error_code(&mut self, error: FsError) -> wasmtime::Result<ErrorCode> {
        error.downcast()
    }

    fn filesystem_error_code(
        &mut self,
        error: Resource<wasmtime::Error>,
    ) -> wasmtime::Result<Option<ErrorCode>> {
        Ok(self.table.get(&error)?.downcast_ref().and_then(Errno::from_io_error).map(error_code))
    }
}

impl types::HostDescriptor for Instance {
    async fn open_at(
        &mut self,
        fd: Fd,
        lookup: PathFlags,
        path: String,
        open_flags: OpenFlags,
        flags: DescriptorFlags,
    ) -> FsResult<Fd> {
        let options = OpenOptions {
            final_link: final_link(lookup),
            reads: flags.contains(DescriptorFlags::READ),
            writes: flags.contains(DescriptorFlags::WRITE),
            creates: open_flags.contains(OpenFlags::CREATE),
            needs_directory: open_flags.contains(OpenFlags::DIRECTORY),
            is_exclusive: open_flags.contains(OpenFlags::EXCLUSIVE),
            truncates: open_flags.contains(OpenFlags::TRUNCATE),
        };
        self.add(match to_wasi(options.open(self.files(), &self.path(&fd, &path)?))? {
            Opened::Directory(path) => Descriptor::Directory(path),
            Opened::File(handle) => Descriptor::File(handle.into(), flags),
        })
    }

    fn drop(&mut self, fd: Fd) -> wasmtime::Result<()> {
        self.table.delete(Resource::<Descriptor>::new_own(fd.rep()))?;
        Ok(())
    }

    fn read_via_stream(&mut self, fd: Fd, offset: u64) -> FsResult<Resource<DynInputStream>> {
        Ok(self.table.push(self.stream(&fd, DescriptorFlags::READ, Some(offset))? as DynInputStream)?)
    }

    fn write_via_stream(&mut self, fd: Fd, offset: u64) -> FsResult<Resource<DynOutputStream>> {
        Ok(self.table.push(self.stream(&fd, DescriptorFlags::WRITE, Some(offset))? as DynOutputStream)?)
    }

    fn append_via_stream(&mut self, fd: Fd) -> FsResult<Resource<DynOutputStream>> {
        Ok(self.table.push(self.stream(&fd, DescriptorFlags::WRITE, None)? as DynOutputStream)?)
    }

    async fn read(&mut self, fd: Fd, length: u64, offset: u64) -> FsResult<(Vec<u8>, bool)> {
        let mut bytes = vec![0; length.min(MAX_CHUNK_SIZE as u64) as usize];
        let count = to_wasi(self.file(&fd, DescriptorFlags::READ)?.read_at(&mut bytes, offset))?;
        bytes.truncate(count);
        Ok((bytes, count == 0 && length > 0))
    }

    async fn write(&mut self, fd: Fd, bytes: Vec<u8>, offset: u64) -> FsResult<u64> {
        let written = self.file(&fd, DescriptorFlags::WRITE)?.write_all(&bytes, Some(offset));
        to_wasi(self.memory_limiter.process.end_if_too_large(written)).map(|()| bytes.len() as u64)
    }

    async fn set_size(&mut self, fd: Fd, size: u64) -> FsResult<()> {
        to_wasi(
            self.memory_limiter
                .process
                .end_if_too_large(self.file(&fd, DescriptorFlags::WRITE)?.set_size(size)),
        )
    }

    async fn advise(&mut self, _: Fd, _: u64, _: u64, _: Advice) -> FsResult<()> {
        Ok(())
    }

    async fn sync(&mut self, fd: Fd) -> FsResult<()> {
        if let Descriptor::File(handle, _) = self.descriptor(&fd)? { to_wasi(handle.sync()) } else { Ok(()) }
    }

    async fn sync_data(&mut self, fd: Fd) -> FsResult<()> {
        self.sync(fd).await
    }

    async fn get_flags(&mut self, fd: Fd) -> FsResult<DescriptorFlags> {
        Ok(if let Descriptor::File(_, flags) = self.descriptor(&fd)? {
            *flags
        } else {
            DescriptorFlags::READ | DescriptorFlags::MUTATE_DIRECTORY
        })
    }

    async fn get_type(&mut self, fd: Fd) -> FsResult<DescriptorType> {
        self.describe(&fd).map(|info| type_of(&info))
    }

    async fn stat(&mut self, fd: Fd) -> FsResult<DescriptorStat> {
        self.describe(&fd).map(stat_of)
    }

    async fn stat_at(&mut self, fd: Fd, lookup: PathFlags, path: String) -> FsResult<DescriptorStat> {
        to_wasi(self.files().stat(&self.path(&fd, &path)?, final_link(lookup))).map(stat_of)
    }

    async fn metadata_hash(&mut self, fd: Fd) -> FsResult<MetadataHashValue> {
        self.describe(&fd).map(hash_of)
    }

    async fn metadata_hash_at(
        &mut self,
        fd: Fd,
        lookup: PathFlags,
        path: String,
    ) -> FsResult<MetadataHashValue> {
        to_wasi(self.files().stat(&self.path(&fd, &path)?, final_link(lookup))).map(hash_of)
    }

    async fn is_same_object(&mut self, one: Fd, other: Fd) -> wasmtime::Result<bool> {
        match (self.describe(&one), self.describe(&other)) {
            (Ok(one), Ok(other)) => Ok(one.identity == other.identity),
            _ => Ok(false),
        }
    }

    async fn set_times(&mut self, fd: Fd, _accessed: NewTimestamp, modified: NewTimestamp) -> FsResult<()> {
        to_wasi(match (self.descriptor(&fd)?, new_time(modified)) {
            (Descriptor::File(handle, _), Some(time)) => handle.set_modified(time),
            (Descriptor::Directory(path), Some(time)) => {
                self.files().set_modified(path, FinalLink::Follow, time)
            }
            (_, None) => Ok(()),
        })
    }

    async fn set_times_at(
        &mut self,
        fd: Fd,
        lookup: PathFlags,
        path: String,
        _accessed: NewTimestamp,
        modified: NewTimestamp,
    ) -> FsResult<()> {
        let path = self.path(&fd, &path)?;
        let Some(time) = new_time(modified) else { return Ok(()) };
        to_wasi(self.files().set_modified(&path, final_link(lookup), time))
    }

    async fn read_directory(&mut self, fd: Fd) -> FsResult<Resource<DirectoryEntryStream>> {
        let entry = |(name, info): (std::ffi::OsString, FileInfo)| DirectoryEntry {
            type_: type_of(&info),
            name: name.to_string_lossy().into_owned(),
        };
        let entries: Vec<DirectoryEntry> =
            to_wasi(self.files().list(&self.path(&fd, ".")?))?.into_iter().map(entry).collect();
        self.add(entries.into_iter())
    }

    async fn create_directory_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        to_wasi(self.files().make_directory(&self.path(&fd, &path)?))
    }

    async fn remove_directory_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        to_wasi(self.files().remove_directory(&self.path(&fd, &path)?))
    }

    async fn unlink_file_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        to_wasi(self.files().remove_file(&self.path(&fd, &path)?))
    }

    async fn rename_at(&mut self, fd: Fd, path: String, to_fd: Fd, to_path: String) -> FsResult<()> {
        to_wasi(self.files().rename(&self.path(&fd, &path)?, &self.path(&to_fd, &to_path)?))
    }

    async fn link_at(
        &mut self,
        fd: Fd,
        lookup: PathFlags,
        path: String,
        to_fd: Fd,
        to_path: String,
    ) -> FsResult<()> {
        to_wasi(self.files().make_link(
            &self.path(&fd, &path)?,
            final_link(lookup),
            &self.path(&to_fd, &to_path)?,
        ))
    }

    async fn symlink_at(&mut self, fd: Fd, target: String, path: String) -> FsResult<()> {
        to_wasi(self.files().make_symlink(target.as_ref(), &self.path(&fd, &path)?))
    }

    async fn readlink_at(&mut self, fd: Fd, path: String) -> FsResult<String> {
        to_wasi(self.files().link_target(&self.path(&fd, &path)?))
            .map(|target| target.to_string_lossy().into_owned())
    }
}

impl types::HostDirectoryEntryStream for Instance {
    async fn read_directory_entry(
        &mut self,
        stream: Resource<DirectoryEntryStream>,
    ) -> FsResult<Option<DirectoryEntry>> {
        Ok(self.table.get_mut(&Resource::<Listing>::new_borrow(stream.rep()))?.next())
    }

    fn drop(&mut self, stream: Resource<DirectoryEntryStream>) -> wasmtime::Result<()> {
        self.table.delete(Resource::<Listing>::new_own(stream.rep()))?;
        Ok(())
    }
}
