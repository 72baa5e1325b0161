//! What `tests/fuzz` runs. Each target takes any bytes, and panics if a parser does, or breaks a promise.
#![allow(clippy::unwrap_used, clippy::panic)]

mod guest;
mod images;
mod layers;
mod network;
mod project;
mod scratch;

use gabion_base::{Result, text};

pub type Target = fn(&[u8]);

/// Each has its seeds, and the faults that it has found, in `inputs/NAME`.
pub const TARGETS: [(&str, Target); 15] = [
    ("frames", guest::frames),
    ("copy", guest::copy),
    ("fuse", guest::fuse),
    ("trace", guest::trace),
    ("dns", network::dns),
    ("tls", network::tls),
    ("http", network::http),
    ("push", network::push),
    ("archive", layers::archive),
    ("layers", layers::layers),
    ("manifest", images::manifest),
    ("headers", images::headers),
    ("dockerfile", images::dockerfile),
    ("policy", project::policy),
    ("git", project::git),
];

/// A refusal is printed, so it must not carry anything that a terminal acts on.
#[track_caller]
fn accepted<T>(outcome: Result<T>) -> Option<T> {
    let check = |error: &gabion_base::Error| {
        let mut said = error.message.chars().chain(error.fix.iter().flat_map(|fix| fix.chars()));
        assert!(!said.any(text::is_unsafe), "{error:?}");
    };
    outcome.inspect_err(check).ok()
}

/// The first byte chooses the size of the pieces in which the rest arrives.
fn in_pieces(input: &[u8]) -> (&[u8], usize) {
    input.split_first().map_or((&[], 1), |(size, rest)| (rest, usize::from(*size) + 1))
}

/// For a target that takes several messages.
fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    const SEPARATOR: &[u8] = b"\n--\n";
    std::iter::from_fn(move || {
        let end = input.windows(SEPARATOR.len()).position(|word| word == SEPARATOR).unwrap_or(input.len());
        let message = (!input.is_empty()).then_some(&input[..end]);
        input = input.get(end + SEPARATOR.len()..).unwrap_or_default();
        message
    })
}
