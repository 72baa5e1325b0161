//! What a copy of the machine needs of the file server: its nodes, its handles, and the files that have no name.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::nodes::Nodes;
use super::{Files, Handle};
use crate::state::{read_state, write_state};

const CHUNK: usize = 1 << 20;

impl Files {
    pub fn save(&self, out: &mut dyn Write) -> io::Result<()> {
        write_state(out, &(&self.nodes, &self.handles, self.opened))?;
        let is_readable = |handle: &&Handle| OFlags::from_bits_retain(handle.flags) != OFlags::WRONLY;
        let is_unnamed = |handle: &&Handle| self.nodes.place(handle.node).is_err();
        let unnamed = self.handles.values().filter(is_readable).filter(is_unnamed);
        let unnamed: BTreeMap<u64, &File> =
            unnamed.filter_map(|handle| Some((handle.node, handle.file.as_ref()?))).collect();
        let mut chunk = vec![0; CHUNK];
        for (node, file) in unnamed {
            // Each piece is its node, its offset and its bytes. Holes are left out, and the last piece is empty.
            let (mut offset, size) = (0, file.metadata()?.len());
            while offset < size {
                offset = fs::seek(file, fs::SeekFrom::Data(offset)).unwrap_or(size);
                let count = file.read_at(&mut chunk, offset)?;
                write_state(out, &Some((node, offset, serde_bytes::Bytes::new(&chunk[..count]))))?;
                offset = if count == 0 { size } else { offset + count as u64 };
            }
        }
        write_state(out, &None::<()>)
    }

    pub fn restore(&mut self, from: &mut dyn Read) -> io::Result<()> {
        let (nodes, mut handles, opened): (Nodes, HashMap<u64, Handle>, u64) = read_state(from)?;
        if nodes.shared() != self.nodes.shared() {
            return Err(io::Error::other("it had other mounts"));
        }
        (self.nodes, self.opened) = (nodes, opened);
        let mut unnamed = HashMap::new();
        for handle in handles.values_mut().filter(|handle| self.nodes.kind(handle.node) == Ok(libc::S_IFREG))
        {
            handle.file = match self.nodes.place(handle.node) {
                Ok(_) => self.open_again(handle).ok(),
                Err(_) => {
                    // Before Linux 6.10 an overlay has no `O_TMPFILE`.
                    let path = format!("/tmp/.gabion-deleted-{}", gabion_base::Time::now().0);
                    let make = || {
                        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
                        std::fs::remove_file(&path).map(|()| file)
                    };
                    let file = unnamed.remove(&handle.node).map_or_else(make, Ok)?;
                    Some(unnamed.entry(handle.node).or_insert(file).try_clone()?)
                }
            };
        }
        self.listed = handles.values().map(|handle| handle.listing.len()).sum();
        self.handles = handles;
        while let Some((node, offset, bytes)) = read_state::<Option<(u64, u64, serde_bytes::ByteBuf)>>(from)?
        {
            let file = unnamed.get(&node).ok_or(io::ErrorKind::InvalidData)?;
            file.set_len(offset).and_then(|()| file.write_all_at(&bytes, offset))?;
        }
        Ok(())
    }

    /// A file can be open for writing from before its mode forbade that.
    fn open_again(&self, handle: &Handle) -> rustix::io::Result<File> {
        let open = || self.open_regular(handle.node, OFlags::from_bits_retain(handle.flags));
        let Err(Errno::ACCESS) = open() else { return open() };
        let (place, mode) =
            (self.nodes.place(handle.node)?, Mode::from_raw_mode(self.stat(handle.node)?.st_mode));
        let set = |mode| fs::chmodat(place.base(), &place.path, mode, AtFlags::empty());
        let file = set(mode | Mode::RUSR | Mode::WUSR).and_then(|()| open());
        set(mode).and(file)
    }
}
