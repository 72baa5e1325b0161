//! Copies files in and out. This runs inside with the workload's rights, so no path leads anywhere else.

use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use gabion_base::transfer::{self, Sender};
use gabion_base::{Context, Result, blocks, tree};

fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    Ok(tree::open_root(path)?)
}

/// Writes the file or tree at `path` to standard output.
pub fn send(path: &Path) -> Result<()> {
    let (parent, name) = transfer::locate(path, &open_directory).cannot_on("read", path)?;
    let mut out = BufWriter::new(std::fs::File::from(rustix::io::dup(io::stdout()).cannot("write")?));
    Sender { out: &mut out, except: None }.send((parent.as_fd(), &name), path, 0)?;
    out.flush().cannot_on("copy", path)
}

/// Reads a file or a tree from standard input to `path`. In a directory it gets `name`, unless that is empty.
pub fn receive(path: &Path, name: &std::ffi::OsStr) -> Result<()> {
    let name = if name.is_empty() { None } else { Some(name) };
    let mut input = BufReader::with_capacity(blocks::BLOCK_SIZE as usize, io::stdin());
    transfer::receive(&mut input, path, name, &open_directory)
}
