//! HTTP as the server speaks it: connections, requests, replies, and which part of the API gets each.

mod failure;
mod listen;
pub mod multipart;
mod reply;
mod request;
mod route;
pub mod tls;

pub use failure::{Failure, Outcome};
pub use listen::{Front, Wire, listen};
pub use reply::{Body, Reply, Response, download, respond, stream, whole};
pub use request::{Query, Request, STALL, end_hop, parse_json};
pub use route::{Entry, check_head, target};
