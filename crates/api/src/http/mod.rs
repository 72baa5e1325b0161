//! HTTP as the server speaks it: connections, requests, replies, and which part of the API gets each.

mod failure;
mod listen;
pub mod multipart;
mod reply;
mod request;
mod route;
pub mod tls;

pub use failure::{Failure, Outcome};
pub use listen::{Wire, listen};
pub use reply::{Reply, Response, download, respond, stream, whole};
pub use request::{Query, Request, STALL, parse_json};
