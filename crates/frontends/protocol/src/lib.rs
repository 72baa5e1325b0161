//! What the server and the router have to agree on: how a request names a sandbox, a template and a key, and the messages
//! and certificates by which routers and nodes talk. Nothing here runs a sandbox or stores anything.

pub mod ids;
pub mod json_rpc;
pub mod key;
pub mod limits;
pub mod route;
pub mod template_names;
pub mod trust;
pub mod wire;
