//! Reads the lines of a log that may still be growing, a block at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const BLOCK_SIZE: usize = 256 << 10;
/// The longest record is an `exec` whose 256 KiB of arguments all need escapes.
pub const MAX_LINE_LENGTH: usize = 4 << 20;

pub enum Block {
    /// Whole lines, each with its newline.
    Lines(Vec<u8>),
    /// This many bytes were read without finding a newline, which is more than any record has.
    Overlong(usize),
    /// The file has ended, or its last line is still being written.
    End,
}

pub fn read_block(file: &File, offset: u64) -> io::Result<Block> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_LINE_LENGTH {
        let start = bytes.len();
        bytes.extend_from_slice(&[0; BLOCK_SIZE]);
        let length = file.read_at(&mut bytes[start..], offset + start as u64)?;
        bytes.truncate(start + length);
        if let Some(end) = memchr::memrchr(b'\n', &bytes[start..]) {
            bytes.truncate(start + end + 1);
            return Ok(Block::Lines(bytes));
        }
        if length == 0 {
            return Ok(Block::End);
        }
    }
    Ok(Block::Overlong(bytes.len()))
}
