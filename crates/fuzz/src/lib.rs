//! The fuzz targets that `tests/fuzz` runs. Each takes any bytes. It panics if a parser panics, or if a parser's result breaks
//! one of the guarantees that the target asserts.
#![allow(clippy::unwrap_used, clippy::panic)]

mod guest;
mod images;
mod input;
mod layers;
mod network;
mod project;
mod refusal;
mod scratch;

pub type Target = fn(&[u8]);

/// The targets, by name. Each has its seeds, and the inputs with which it has found bugs, in `inputs/NAME`.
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
