//! The archive that a microVM's kernel unpacks as its first root, in cpio's `newc` format.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::{INIT, MODPROBE, modules};

pub fn write(to: &Path, guest: &Path, modules: &Path) -> io::Result<()> {
    let (mut out, mut count) = (BufWriter::new(File::create(to)?), 0);
    let mut add = |path: &str, mode: u32, content: &[u8], device: [u32; 2]| {
        let name = path.trim_start_matches('/');
        count += 1;
        let fields = [
            count,
            mode,
            0,
            0,
            1,
            0,
            content.len() as u32,
            0,
            0,
            device[0],
            device[1],
            name.len() as u32 + 1,
            0,
        ];
        let head = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        [head.as_bytes(), content].into_iter().try_for_each(|part| {
            out.write_all(part).and_then(|()| out.write_all(&[0; 3][..part.len().wrapping_neg() % 4]))
        })
    };
    for directory in ["dev", "proc", "sys", "sandbox", modules::DIRECTORY] {
        add(directory, libc::S_IFDIR | 0o755, b"", [0; 2])?;
    }
    add("dev/console", libc::S_IFCHR | 0o600, b"", [5, 1])?;
    add(INIT, libc::S_IFREG | 0o700, &std::fs::read(guest)?, [0; 2])?;
    add(MODPROBE, libc::S_IFLNK | 0o777, INIT.as_bytes(), [0; 2])?;
    for module in std::fs::read_dir(modules)? {
        let module = module?;
        let path = format!("{}/{}", modules::DIRECTORY, module.file_name().display());
        add(&path, libc::S_IFREG | 0o600, &std::fs::read(module.path())?, [0; 2])?;
    }
    add("TRAILER!!!", 0, b"", [0; 2])?;
    out.flush()
}
