//! Sparse files in an exact archive, where their holes cost no time and do not count against a layer's limit.
//!
//! Such a member has the attribute [`SPARSE_ATTRIBUTE`]. Its content is only the file's extents, which are its ranges
//! of data. Each follows its offset and its length, as little-endian numbers of 64 bits.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use gabion_base::blocks;

/// The value of this attribute is the file's real length.
pub(super) const SPARSE_ATTRIBUTE: &str = "gabion.sparse";
const EXTENT_HEADER_SIZE: u64 = 16;
const BLOCK_SIZE: usize = 4096;

/// Reads a sparse file as the content of its member.
pub(super) struct ExtentReader<'a> {
    file: &'a File,
    /// The extents that have not been read yet.
    extents: VecDeque<Range<u64>>,
    /// The header and the data of the extent that is being read.
    current: Cursor<Vec<u8>>,
}

impl<'a> ExtentReader<'a> {
    pub fn new(file: &'a File) -> io::Result<Self> {
        let mut extents = VecDeque::new();
        let mut offset = 0;
        while let Some(extent) = blocks::next(file, offset)? {
            offset = extent.end;
            extents.push_back(extent);
        }
        Ok(Self { file, extents, current: Cursor::default() })
    }

    /// Returns how many bytes a new reader will give.
    pub fn encoded_size(&self) -> u64 {
        self.extents.iter().map(|extent| EXTENT_HEADER_SIZE + extent.end - extent.start).sum()
    }
}

impl Read for ExtentReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Some(extent) = self.extents.pop_front()
        {
            let header = [extent.start, extent.end - extent.start].map(u64::to_le_bytes);
            self.current = Cursor::new([header.as_flattened(), &blocks::read(self.file, &extent)?].concat());
        }
        self.current.read(buffer)
    }
}

/// Writes a new file, and leaves a hole for each block of zeros. A sparse file must not take more of the disk here than
/// it did at its source. The caller has to set the file's length at the end.
pub(super) struct SparseWriter {
    pub file: File,
}

impl SparseWriter {
    /// Puts each of the extents that an [`ExtentReader`] gave at its offset.
    pub fn write_extents(&mut self, content: &mut impl Read) -> io::Result<()> {
        loop {
            let mut header = Vec::new();
            content.take(EXTENT_HEADER_SIZE).read_to_end(&mut header)?;
            let ([offset, length], _) = header.as_chunks() else { return Ok(()) };
            self.file.seek(SeekFrom::Start(u64::from_le_bytes(*offset)))?;
            io::copy(&mut content.take(u64::from_le_bytes(*length)), self)?;
        }
    }
}

impl Write for SparseWriter {
    /// Writes or skips the first run of blocks that all have data, or that are all zeros.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_zeros = |block: &[u8]| *block == [0; BLOCK_SIZE][..block.len()];
        let is_hole = bytes.chunks(BLOCK_SIZE).next().is_some_and(is_zeros);
        let length =
            bytes.chunks(BLOCK_SIZE).take_while(|block| is_zeros(block) == is_hole).map(<[u8]>::len).sum();
        if is_hole {
            self.file.seek(SeekFrom::Current(length as i64))?;
            Ok(length)
        } else {
            self.file.write(&bytes[..length])
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
