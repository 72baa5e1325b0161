//! A sandbox's only way out. It runs outside the sandbox, answers DNS, and decides on each connection.

pub mod client;
mod dial;
pub mod dns;
mod gateway;
pub mod inspect;
mod names;
mod open;
mod outbound;
mod proxy;
mod publish;
mod relay;
mod secret;
mod splice;
mod tls;
mod verdict;

pub use dial::is_own;
pub use gateway::{Addresses, Blocked, DOOR_HOST, Gateway, Keys, Notice};
pub use open::{ESCAPED, Push};
pub use publish::{Published, connect_inside};
pub use secret::{Login, Secret};
pub use tls::{Authority, Roots, certificate_parameters, new_key, provider};
