//! Decodes git's own variable-length integers, which its index and its reftables both have.

/// Returns the integer at the start of `bytes`, and its length in bytes.
pub(crate) fn decode(bytes: &[u8]) -> Option<(usize, usize)> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(8).enumerate() {
        value = value << 7 | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some((value, index + 1));
        }
        value += 1;
    }
    None
}
