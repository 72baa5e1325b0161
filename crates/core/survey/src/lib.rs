//! Finds out what a directory of the host holds, and which of it is secret.
//!
//! A [`Survey`] lists a tree and judges its entries by their names. [`contents`] and [`sweep`] judge files by what is in
//! them, and [`git_secrets`] does the same for git's objects. The other `git_` modules and [`reftable`] read a repository
//! without obeying its settings or hooks.

mod cache;
pub mod contents;
pub mod git_ignore;
pub mod git_index;
pub mod git_objects;
pub mod git_refs;
pub mod git_scratch;
pub mod git_secrets;
mod git_varint;
mod listing;
mod pem;
pub mod reftable;
mod scan;
pub mod scrub;
pub mod sweep;

pub use listing::{Directory, EntryKind, Finding, FindingKind, Listing, Survey};
pub use pem::{holds_only_certificates, is_only_certificates};
pub use scan::{Depth, SurveyScope, is_settled};
