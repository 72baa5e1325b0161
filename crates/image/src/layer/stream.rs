//! Decompression, on a thread of its own and in bounded memory.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use gabion_base::{Context, Error, Result};

use crate::Hashing;
use crate::blobs::PIECE;

const PIECES_AHEAD: usize = 16;
/// As for zstd, in KiB.
const LARGEST_WINDOW: u32 = 128 << 10;

/// It goes by the first bytes, since names and media types are often wrong.
pub fn decompressed<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    packed.by_ref().take(10).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(PIECE, Cursor::new(start.clone()).chain(packed));
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, LARGEST_WINDOW))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(whole))
        }
        _ => Box::new(whole),
    })
}

pub(super) struct Pieces {
    coming: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Pieces {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(into)
    }
}

impl BufRead for Pieces {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.fill_buf()?.is_empty() {
            self.current = Cursor::new(self.coming.recv().unwrap_or_default());
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.current.consume(amount);
    }
}

/// Gives `work` the plain bytes, and returns the digest of all of them.
pub(super) fn alongside(
    packed: impl Read + Send,
    limit: u64,
    work: impl FnOnce(&mut Pieces) -> Result<()>,
) -> Result<String> {
    let (sender, coming) = sync_channel(PIECES_AHEAD);
    let decompress = move || {
        let mut plain = Hashing::new(decompressed(packed).cannot("decompress it")?);
        loop {
            let mut piece = Vec::with_capacity(PIECE);
            plain.by_ref().take(PIECE as u64).read_to_end(&mut piece).cannot("decompress it")?;
            if plain.length > limit {
                return Err(super::too_large(limit));
            }
            if piece.is_empty() || sender.send(piece).is_err() {
                return Ok(plain.digest());
            }
        }
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, decompress).cannot("start a thread")?;
        let mut pieces = Pieces { coming, current: Cursor::default() };
        let worked = work(&mut pieces).map(|()| pieces.coming.iter().for_each(drop));
        drop(pieces);
        // Its failure is the reason for the other.
        let digest = thread.join().unwrap_or_else(|_| Err(Error::new("decompressing failed")))?;
        worked.map(|()| digest)
    })
}
