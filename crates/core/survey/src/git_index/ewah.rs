//! Decodes git's compressed bitmaps, which Documentation/technical/bitmap-format in git's sources describes.

const WORD_BITS: usize = 64;

/// Decodes the bitmap at the start of `bytes` into `length` bits, and returns them with what follows it. Returns `None`
/// if it is cut short, or sets a later bit. The work is bounded by `length` and the input, whatever the bitmap claims.
pub(super) fn decode(bytes: &[u8], length: usize) -> Option<(Vec<bool>, &[u8])> {
    // The first field is the number of bits, and the last is the position of the last marker. Neither is needed.
    let (word_count, rest) = bytes.get(4..)?.split_first_chunk::<4>()?;
    let (words, rest) = rest.split_at_checked((u32::from_be_bytes(*word_count) as usize).checked_mul(8)?)?;
    let mut words = words.as_chunks::<8>().0.iter().map(|word| u64::from_be_bytes(*word));

    let mut bits = vec![false; length];
    let mut position = 0_usize;
    // From its lowest bit, a marker has the value of a run, the run's length in words, and the number of literal words.
    while let Some(marker) = words.next() {
        let run_length = ((marker >> 1) as u32 as usize).checked_mul(WORD_BITS)?;
        let run_end = position.checked_add(run_length)?;
        if marker & 1 == 1 && run_length > 0 {
            bits.get_mut(position..run_end)?.fill(true);
        }
        position = run_end;
        for _ in 0..marker >> 33 {
            let literal = words.next()?;
            let end = position.checked_add(WORD_BITS)?;
            for offset in (0..WORD_BITS).filter(|offset| literal >> offset & 1 == 1) {
                *bits.get_mut(position + offset)? = true;
            }
            position = end;
        }
    }
    Some((bits, rest.get(4..)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set_bits(words: &[u64], length: usize) -> Option<Vec<usize>> {
        let mut bytes = [[0; 4], (words.len() as u32).to_be_bytes()].concat();
        bytes.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        bytes.extend([0; 4]);
        let (bits, _) = decode(&bytes, length)?;
        Some((0..length).filter(|position| bits[*position]).collect())
    }

    #[test]
    fn runs_and_literals_are_decoded() {
        let expected = [64, 66].into_iter().chain(128..192).collect();
        assert_eq!(set_bits(&[1 << 33 | 1 << 1, 0b101, 1 << 1 | 1], 200), Some(expected));
    }

    #[test]
    fn a_bitmap_that_is_cut_short_or_too_long_is_refused() {
        assert_eq!(set_bits(&[2 << 33, 1], 200), None);
        assert_eq!(set_bits(&[1 << 33, 0b100], 2), None);
        assert_eq!(set_bits(&[u64::from(u32::MAX) << 1 | 1], 200), None);
    }
}
