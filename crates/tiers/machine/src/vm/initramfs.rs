//! Writes the archive that a microVM's kernel unpacks as its first root, in cpio's `newc` format. The kernel's
//! `Documentation/driver-api/early-userspace/buffer-format.rst` describes it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::{INIT, MODPROBE, modules};

/// The major and minor numbers of an entry that is not a device.
const NO_DEVICE: [u32; 2] = [0, 0];
const CONSOLE_DEVICE: [u32; 2] = [5, 1];

/// Writes an archive that has the program `guest` as its init, and every file of `module_directory`.
pub fn write(destination: &Path, guest: &Path, module_directory: &Path) -> io::Result<()> {
    let mut archive = Archive { writer: BufWriter::new(File::create(destination)?), last_inode: 0 };
    for directory in ["dev", "proc", "sys", "sandbox", modules::DIRECTORY] {
        archive.add(directory, libc::S_IFDIR | 0o755, b"", NO_DEVICE)?;
    }
    archive.add("dev/console", libc::S_IFCHR | 0o600, b"", CONSOLE_DEVICE)?;
    archive.add(INIT, libc::S_IFREG | 0o700, &std::fs::read(guest)?, NO_DEVICE)?;
    archive.add(MODPROBE, libc::S_IFLNK | 0o777, INIT.as_bytes(), NO_DEVICE)?;
    for module in std::fs::read_dir(module_directory)? {
        let module = module?;
        let path = format!("{}/{}", modules::DIRECTORY, module.file_name().display());
        archive.add(&path, libc::S_IFREG | 0o600, &std::fs::read(module.path())?, NO_DEVICE)?;
    }
    archive.add("TRAILER!!!", 0, b"", NO_DEVICE)?;
    archive.writer.flush()
}

struct Archive {
    writer: BufWriter<File>,
    last_inode: u32,
}

impl Archive {
    fn add(&mut self, path: &str, mode: u32, content: &[u8], device: [u32; 2]) -> io::Result<()> {
        let name = path.trim_start_matches('/');
        self.last_inode += 1;
        let fields = [
            self.last_inode,
            mode,
            0, // uid
            0, // gid
            1, // number of links
            0, // modification time
            content.len() as u32,
            0, // major number of the filesystem's device
            0, // minor number of the filesystem's device
            device[0],
            device[1],
            name.len() as u32 + 1,
            0, // checksum
        ];
        let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        self.write_padded(header.as_bytes())?;
        self.write_padded(content)
    }

    /// Writes the bytes, and zeros up to a multiple of four.
    fn write_padded(&mut self, bytes: &[u8]) -> io::Result<()> {
        let padding = bytes.len().next_multiple_of(4) - bytes.len();
        self.writer.write_all(bytes)?;
        self.writer.write_all(&[0; 3][..padding])
    }
}
