//! Saves and restores what a copy of the machine needs of the file server: its nodes, its handles, and the contents of
//! the deleted files that the guest still has open.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::nodes::Nodes;
use super::{FileServer, Handle};
use crate::state::{read_state, write_state};

const CHUNK_SIZE: usize = 1 << 20;

impl FileServer {
    /// Writes a frame with the nodes and handles, then the deleted files' chunks, and last a frame with `None`.
    pub fn save(&self, writer: &mut dyn Write) -> io::Result<()> {
        write_state(writer, &(&self.nodes, &self.handles, self.last_handle))?;
        let mut deleted_files = BTreeMap::new();
        for handle in self.handles.values() {
            let is_readable = OFlags::from_bits_retain(handle.flags) != OFlags::WRONLY;
            if is_readable
                && self.nodes.locate(handle.node).is_err()
                && let Some(file) = &handle.file
            {
                deleted_files.insert(handle.node, file);
            }
        }
        let mut chunk = vec![0; CHUNK_SIZE];
        for (node, file) in deleted_files {
            // Each frame has the node, an offset and the bytes there. Holes are left out, so a file that ends in a hole
            // gets an empty last chunk, which gives its size.
            let size = file.metadata()?.len();
            let mut offset = 0;
            while offset < size {
                offset = fs::seek(file, fs::SeekFrom::Data(offset)).unwrap_or(size);
                let count = file.read_at(&mut chunk, offset)?;
                write_state(writer, &Some((node, offset, serde_bytes::Bytes::new(&chunk[..count]))))?;
                offset = if count == 0 { size } else { offset + count as u64 };
            }
        }
        write_state(writer, &None::<()>)
    }

    /// Reads what [`Self::save`] wrote, and opens the guest's files again.
    pub fn restore(&mut self, reader: &mut dyn Read) -> io::Result<()> {
        let (nodes, mut handles, last_handle): (Nodes, HashMap<u64, Handle>, u64) = read_state(reader)?;
        if nodes.shared() != self.nodes.shared() {
            return Err(io::Error::other("it had other mounts"));
        }
        self.nodes = nodes;
        self.last_handle = last_handle;
        let mut deleted_files: HashMap<u64, File> = HashMap::new();
        for handle in handles.values_mut() {
            if self.nodes.kind(handle.node) != Ok(libc::S_IFREG) {
                continue;
            }
            handle.file = match self.nodes.locate(handle.node) {
                Ok(_) => self.reopen(handle).ok(),
                Err(_) => {
                    let file = match deleted_files.entry(handle.node) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => entry.insert(create_deleted_file()?),
                    };
                    Some(file.try_clone()?)
                }
            };
        }
        self.listed_entries = handles.values().map(|handle| handle.listing.len()).sum();
        self.handles = handles;
        while let Some((node, offset, bytes)) =
            read_state::<Option<(u64, u64, serde_bytes::ByteBuf)>>(reader)?
        {
            let file = deleted_files.get(&node).ok_or(io::ErrorKind::InvalidData)?;
            file.set_len(offset)?;
            file.write_all_at(&bytes, offset)?;
        }
        Ok(())
    }

    /// Opens a handle's file again. It may have been opened before its mode forbade that, so the mode is widened for a
    /// moment if need be.
    fn reopen(&self, handle: &Handle) -> rustix::io::Result<File> {
        let open = || self.open_regular(handle.node, OFlags::from_bits_retain(handle.flags));
        let Err(Errno::ACCESS) = open() else { return open() };
        let location = self.nodes.locate(handle.node)?;
        let mode = Mode::from_raw_mode(self.stat(handle.node)?.st_mode);
        let set_mode = |mode| fs::chmodat(location.base(), &location.path, mode, AtFlags::empty());
        let opened = set_mode(mode | Mode::RUSR | Mode::WUSR).and_then(|()| open());
        set_mode(mode)?;
        opened
    }
}

/// Makes a file and unlinks it, because an overlay has no `O_TMPFILE` before Linux 6.10.
fn create_deleted_file() -> io::Result<File> {
    let path = format!("/tmp/.gabion-deleted-{}", gabion_base::Time::now().0);
    let file = File::options().read(true).write(true).create_new(true).open(&path)?;
    std::fs::remove_file(&path)?;
    Ok(file)
}
