//! Answers `gabion` inside a sandbox that has `--delegate`.
//!
//! That sandbox is the parent, and the sandboxes that it makes are its children. Both sides are the same binary, but only the
//! host's side, which is here, is trusted. `messages` has what the two say, and `broker` answers one connection. It leaves the
//! commands that only print and end to `commands`, whose output goes to the parent through `forward`.

mod broker;
mod commands;
mod forward;
mod messages;

pub(crate) use broker::answer;
pub use messages::{ChangesRequest, ChildDiffRequest, ChildRequest, Command, Reply, Request, VERSION};
