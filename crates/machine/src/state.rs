//! The relay's part of saved memory: a file of frames.

use std::io::{self, Read, Write};

use gabion_base::channel::{frame, unframe};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn write_state<T: Serialize>(out: &mut dyn Write, state: &T) -> io::Result<()> {
    out.write_all(&frame(state)?)
}

pub(crate) fn read_state<T: DeserializeOwned>(from: &mut dyn Read) -> io::Result<T> {
    let mut bytes = vec![0; 4];
    from.read_exact(&mut bytes)?;
    let length = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    from.take(length.into()).read_to_end(&mut bytes)?;
    unframe(&bytes, usize::MAX)?.map(|(state, _)| state).ok_or(io::ErrorKind::UnexpectedEof.into())
}
