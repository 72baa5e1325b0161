//! The HTTP layer that the server and the router are both built on: connections, TLS, requests, replies and failures, with
//! the limits, the log and the metrics that go with them. Nothing here runs a sandbox.

pub mod allowance;
mod failure;
mod listen;
pub mod observe;
mod reply;
mod request;
pub mod tls;

pub use failure::{ErrorBody, Failure, Outcome};
pub use listen::{ByteStream, Front, MAX_HEAD_SIZE, listen};
pub use reply::{
    Body, BodySender, ELSEWHERE_HEADER, Empty, Health, PageItem, Reply, Response, download, respond, stream,
    to_json, whole,
};
pub use request::{Query, Request, STALL_TIMEOUT, parse_json, remove_hop_headers};
