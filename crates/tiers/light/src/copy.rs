//! The guest's side of `gabion cp`, which sends or receives files in the format of [`gabion_base::transfer`].

use std::ffi::OsStr;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use gabion_base::transfer::{Item, Kind};
use gabion_base::{Context, Error, Result, Time, blocks, text};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::Process;
use crate::files::{FileInfo, Files, FinalLink, Handle, OFlags};

/// Writes the file or tree at `typed` to standard output. `typed` is the path as the user gave it, relative
/// to `directory`.
pub fn send(process: &Process, directory: &Path, typed: &Path) -> Result<()> {
    let files = process.files();
    let path = directory.join(typed);
    let mut out = BufWriter::new(process);
    let info = files.stat(&path, FinalLink::NoFollow).cannot_on("read", typed)?;
    if !is_copyable(&info) {
        return Err(Error::new(format!(
            "{} is not a file or directory that can be copied",
            text::path(typed)
        )));
    }
    let name = path.file_name().unwrap_or(".".as_ref());
    send_entry(files, &path, name, info, &mut out).cannot_on("copy", typed)?;
    out.flush().cannot_on("copy", typed)
}

fn is_copyable(info: &FileInfo) -> bool {
    [FileType::RegularFile, FileType::Directory, FileType::Symlink].contains(&info.kind)
}

fn send_entry(
    files: &Files,
    path: &Path,
    name: &OsStr,
    info: FileInfo,
    out: &mut dyn Write,
) -> io::Result<()> {
    let entry = |kind| Item::Entry { name: name.into(), mode: info.mode, modified: info.modified, kind };
    match info.kind {
        FileType::Symlink => return entry(Kind::Link(files.link_target(path)?.into())).write(out),
        FileType::Directory => {
            entry(Kind::Directory).write(out)?;
            for (name, info) in files.list(path)?.into_iter().filter(|(_, info)| is_copyable(info)) {
                send_entry(files, &path.join(&name), &name, info, out)?;
            }
        }
        _ => {
            let handle = files.open(path, OFlags::RDONLY)?;
            entry(Kind::File(info.size)).write(out)?;
            if let Handle::OnDisk(file, _) = &handle {
                blocks::each(file, |offset, bytes| Item::Data(offset, bytes).write(out))?;
            } else {
                let bytes = handle.read_all(info.size)?;
                let mut offset = 0;
                for block in bytes.chunks(blocks::BLOCK_SIZE as usize) {
                    Item::Data(offset, block.to_vec()).write(out)?;
                    offset += block.len() as u64;
                }
            }
        }
    }
    Item::End.write(out)
}

/// Reads a file or tree from standard input, and stores it at `typed`. If that is a directory, the copy goes
/// inside it under `name`, unless `name` is empty.
pub fn receive(process: &Process, directory: &Path, typed: &Path, name: &OsStr) -> Result<()> {
    let files = process.files();
    let mut from = BufReader::new(process);
    let first = Item::read(&mut from).cannot("read the source")?;
    let mut path = directory.join(typed);
    if files.stat(&path, FinalLink::Follow).is_ok_and(|info| info.is_directory()) {
        path.push(name);
    }
    receive_entry(process, first, &path, &mut from).cannot_on("write to", typed)
}

/// Stores one entry at `path`. A file or a link is made under a temporary name, and renamed when it is whole.
fn receive_entry(process: &Process, item: Item, path: &Path, from: &mut dyn Read) -> io::Result<()> {
    let files = process.files();
    let Item::Entry { mode, modified, kind, .. } = item else {
        return Err(Errno::PROTO.into());
    };
    let draft = path.with_file_name(format!(".gabion-copy-{}", Time::now().0));
    let mut result = match kind {
        Kind::Directory => return receive_directory(process, mode, path, from),
        Kind::Link(target) => files.make_symlink(target.as_ref(), &draft).map_err(io::Error::from),
        Kind::File(size) => receive_file(process, size, mode, &draft, from),
    };
    if result.is_ok() {
        result = finish_draft(files, &draft, modified, path);
    }
    if result.is_err() {
        let _ = files.remove_file(&draft);
    }
    result
}

fn finish_draft(files: &Files, draft: &Path, modified: Time, path: &Path) -> io::Result<()> {
    files.set_modified(draft, FinalLink::NoFollow, modified)?;
    Ok(files.rename(draft, path)?)
}

fn receive_file(process: &Process, size: u64, mode: u32, path: &Path, from: &mut dyn Read) -> io::Result<()> {
    let file = process.files().open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    file.set_size(size)?;
    while let Item::Data(offset, bytes) = Item::read(from)? {
        file.write_all(&bytes, Some(offset))?;
    }
    drop(file);
    Ok(process.files().set_mode(path, mode & 0o777)?)
}

fn receive_directory(process: &Process, mode: u32, path: &Path, from: &mut dyn Read) -> io::Result<()> {
    let files = process.files();
    match files.make_directory(path) {
        Err(Errno::EXIST) => {
            if !files.stat(path, FinalLink::NoFollow)?.is_directory() {
                return Err(Errno::NOTDIR.into());
            }
        }
        Err(errno) => return Err(errno.into()),
        Ok(()) => files.set_mode(path, mode & 0o777)?,
    }
    loop {
        let item = Item::read(from)?;
        let Some(name) = item.name_in_directory()?.map(OsStr::to_owned) else { return Ok(()) };
        receive_entry(process, item, &path.join(name), from)?;
    }
}
