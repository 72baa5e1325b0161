//! Reads and writes the relay's part of saved memory, which is a file of frames.

use std::io::{self, Read, Write};

use gabion_base::channel::{frame, unframe};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Appends one frame.
pub(crate) fn write_state<T: Serialize>(writer: &mut dyn Write, state: &T) -> io::Result<()> {
    writer.write_all(&frame(state)?)
}

/// Reads the next frame, and nothing beyond it.
pub(crate) fn read_state<T: DeserializeOwned>(reader: &mut dyn Read) -> io::Result<T> {
    let mut bytes = vec![0; 4];
    reader.read_exact(&mut bytes)?;
    let length = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    reader.take(length.into()).read_to_end(&mut bytes)?;
    unframe(&bytes, usize::MAX)?.map(|(state, _)| state).ok_or(io::ErrorKind::UnexpectedEof.into())
}
