//! Gives each target the inputs that are kept for it.
//!
//!     replay INPUTS

use std::io;
use std::path::PathBuf;

fn main() -> io::Result<()> {
    let inputs = PathBuf::from(std::env::args_os().nth(1).ok_or(io::ErrorKind::InvalidInput)?);
    for (name, target) in gabion_fuzz::TARGETS {
        for input in std::fs::read_dir(inputs.join(name))? {
            let path = input?.path();
            println!("{}", path.display());
            target(&std::fs::read(path)?);
        }
    }
    Ok(())
}
