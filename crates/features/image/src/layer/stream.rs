//! Decompresses layers, on a thread of their own and in bounded memory.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use gabion_base::{Context, Error, Result};

use crate::blobs::{BUFFER_SIZE, Hashing};
use crate::format::layer_too_large;

/// How many chunks the decompressing thread may be ahead of their reader.
const MAX_QUEUED_CHUNKS: usize = 16;
/// How much memory xz may use, which is what zstd allows for its window by default.
const MAX_XZ_MEMORY_KIB: u32 = 128 << 10;

/// Returns a reader of the plain bytes of a stream in gzip, zstd, xz, bzip2 or no compression. It goes by the first
/// bytes, since file names and media types are often wrong.
pub fn decompressed<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    packed.by_ref().take(10).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(magic.clone()).chain(packed));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        // A zstd stream starts with an ordinary frame, or with a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, MAX_XZ_MEMORY_KIB))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(input))
        }
        _ => Box::new(input),
    })
}

/// Reads the chunks that the decompressing thread sends. It ends when that thread does.
pub(super) struct ChunkReader {
    receiver: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}

impl BufRead for ChunkReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.fill_buf()?.is_empty() {
            self.current = Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.current.consume(amount);
    }
}

/// Decompresses on another thread while `consume` reads the plain bytes, and returns the digest of all of those. It
/// fails if there are more than `limit`.
pub(super) fn decompress_in_thread(
    packed: impl Read + Send,
    limit: u64,
    consume: impl FnOnce(&mut ChunkReader) -> Result<()>,
) -> Result<String> {
    let (sender, receiver) = sync_channel(MAX_QUEUED_CHUNKS);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .spawn_scoped(scope, move || send_chunks(packed, limit, sender))
            .cannot("start a thread")?;
        let mut reader = ChunkReader { receiver, current: Cursor::default() };
        let consumed = consume(&mut reader);
        if consumed.is_ok() {
            // The digest also covers whatever follows the end of the archive.
            while reader.receiver.recv().is_ok() {}
        }
        // After a failure, this makes the thread stop.
        drop(reader);
        // If the thread failed, that is also the reason why `consume` did, so its error comes first.
        let digest = thread.join().unwrap_or_else(|_| Err(Error::new("decompressing failed")))?;
        consumed?;
        Ok(digest)
    })
}

/// Sends the plain bytes until they end or the receiver has gone, and returns their digest.
fn send_chunks(packed: impl Read, limit: u64, sender: SyncSender<Vec<u8>>) -> Result<String> {
    let mut plain = Hashing::new(decompressed(packed).cannot("decompress it")?);
    loop {
        let mut chunk = Vec::with_capacity(BUFFER_SIZE);
        plain.by_ref().take(BUFFER_SIZE as u64).read_to_end(&mut chunk).cannot("decompress it")?;
        if plain.length > limit {
            return Err(layer_too_large(limit));
        }
        if chunk.is_empty() || sender.send(chunk).is_err() {
            return Ok(plain.digest());
        }
    }
}
