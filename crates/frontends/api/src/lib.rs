//! `gabion serve`: E2B's API, on top of the engine's own sandboxes. A sandbox's record holds all that is known
//! about it, and its supervisor enforces its deadline, so the server can stop and start without affecting
//! sandboxes.
//!
//! The modules form layers, and none uses a layer that is above its own:
//!
//! 1. `startup` starts the server, and `routes` hands each request to its handler.
//! 2. The handlers are `mcp`, `cluster`, `extensions`, `envd`, `interpreter`, `ports`, `sandboxes`, `templates`, `volumes`
//!    and `secrets`.
//! 3. They share `served`, which is one sandbox, `call`, which is one call by a key, and `key_files`.
//! 4. `server` is the state that all requests share, and `node` is the part of it that exists only in a cluster.
//! 5. `records` and `keys` are what is stored, and `ceiling` is what the operator allows.

mod address;
mod call;
mod ceiling;
mod certificate;
mod cluster;
mod envd;
mod extensions;
pub mod holdings;
mod interpreter;
mod key_files;
pub mod keys;
mod log_level;
mod mcp;
mod node;
mod ports;
mod records;
mod routes;
mod sandboxes;
mod secrets;
mod served;
mod server;
mod startup;
mod templates;
mod volumes;

pub use address::{Address, Mode, dead_end_variables};
pub use interpreter::prepare as prepare_interpreter;
pub use node::Membership;
pub use server::Options;
pub use startup::serve;
