//! The server's HTTP layer: connections, requests, replies, and the routing of each request to a part of the API.

mod failure;
mod listen;
pub mod multipart;
mod reply;
mod request;
mod route;
pub mod tls;

pub use failure::{ErrorBody, Failure, Outcome};
pub use listen::{ByteStream, Front, listen};
pub use reply::{Body, Empty, Health, PageItem, Reply, Response, download, respond, stream, to_json, whole};
pub use request::{Query, Request, STALL_TIMEOUT, parse_json, remove_hop_headers};
pub use route::{Entry, check_head, target};
