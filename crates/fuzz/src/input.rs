//! Splits a target's input into its parts.

/// Returns the input without its first byte, and the size of the pieces in which that is to arrive, which the first byte chooses.
pub fn split_piece_size(input: &[u8]) -> (&[u8], usize) {
    match input.split_first() {
        Some((size, rest)) => (rest, usize::from(*size) + 1),
        None => (&[], 1),
    }
}

/// Splits the input at each line of `--`, for a target that takes several messages.
pub fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    const SEPARATOR: &[u8] = b"\n--\n";
    std::iter::from_fn(move || {
        if input.is_empty() {
            return None;
        }
        let end = input.windows(SEPARATOR.len()).position(|word| word == SEPARATOR).unwrap_or(input.len());
        let message = &input[..end];
        input = input.get(end + SEPARATOR.len()..).unwrap_or_default();
        Some(message)
    })
}
