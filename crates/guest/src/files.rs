//! Copies files in and out. It runs inside with the workload's rights, so no path leads anywhere else.

use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use gabion_base::transfer::{self, Sender};
use gabion_base::{Context, Result, blocks, tree};

fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(tree::open_root(Some(path).filter(|path| !path.as_os_str().is_empty()).unwrap_or(Path::new(".")))?)
}

pub fn send(path: &Path) -> Result<()> {
    let (parent, name) = transfer::locate(path, &open).cannot_on("read", path)?;
    let mut out = BufWriter::new(std::fs::File::from(rustix::io::dup(io::stdout()).cannot("write")?));
    Sender { out: &mut out, except: None }.send((parent.as_fd(), &name), path, 0)?;
    out.flush().cannot_on("copy", path)
}

pub fn receive(path: &Path, name: Option<&std::ffi::OsStr>) -> Result<()> {
    transfer::receive(&mut BufReader::with_capacity(blocks::BLOCK as usize, io::stdin()), path, name, &open)
}
