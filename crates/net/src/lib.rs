//! A sandbox's only way out. It runs outside the sandbox, answers DNS, and decides on each connection.

mod dial;
mod dns;
mod gateway;
mod inspect;
mod names;
mod outbound;
mod proxy;
mod publish;
mod relay;

pub use dial::is_own;
pub use gateway::{Addresses, Gateway, Notice};
pub use publish::Published;
