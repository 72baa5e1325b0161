//! The gateway, which is a sandbox's only way out to the network. It runs in the supervisor, outside the sandbox.
//!
//! A connection takes these steps:
//!
//! 1. The workload looks a name up, and gets a made-up address that stands for that name (`dns`, `names`).
//! 2. It connects to that address. The gateway finds the name again, and asks the policy (`gateway`, `verdict`).
//! 3. The gateway looks up the real addresses, asks the policy about each, and connects (`outbound`, `dial`).
//! 4. Most connections are then copied both ways, with a check of the host names in them (`relay`, `inspect`).
//!    If the host has a secret or a rule on requests, the gateway ends TLS and reads each request (`intercept`).
//!
//! [`client`] is apart from all that: it makes Gabion's own HTTP requests.

pub mod client;
mod dial;
pub mod dns;
mod early_reply;
mod gateway;
pub mod inspect;
mod intercept;
mod names;
mod notice;
mod outbound;
mod percent;
mod proxy;
mod publish;
mod relay;
mod scrub;
mod secret;
mod splice;
mod state;
mod sync;
mod tls;
mod verdict;

pub use dial::is_own_address;
pub use gateway::Gateway;
pub use intercept::Push;
pub use notice::{Blocked, Notice};
pub use percent::PERCENT_ENCODED;
pub use publish::{PublishedPort, connect_inside};
pub use secret::{Login, Secret};
pub use state::{DOOR_HOST, GatewayAddresses, InterceptKeys};
pub use tls::{Authority, Roots, certificate_parameters, new_key, provider};
