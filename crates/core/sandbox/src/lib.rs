//! The life of a sandbox. There is no daemon: each sandbox has a supervisor process of its own, which holds its gateway,
//! limits and log.
//!
//! Each row uses only the rows above it:
//!
//! | Subject | Modules |
//! | --- | --- |
//! | Limits, and the messages of a supervisor | `limits`, `watch`, `messages`, `remains` |
//! | The settings of one sandbox | `config`, `secrets`, `served`, `presets`, `history` |
//! | A stored sandbox, and the way to its supervisor | `sandboxes`, `dial`, `client`, `link`, `moved`, `usage`, `garbage` |
//! | The supervisor | `doors`, `supervisor` |
//! | Starting again, saving, and starting children | `restart`, `rules`, `saving`, `family` |
//!
//! Tiers, agents, images and brokers are in crates above this one. It reaches them through [`Extensions`].

mod client;
pub mod config;
mod dial;
pub mod doors;
pub mod family;
pub mod garbage;
pub mod history;
pub mod limits;
pub mod link;
pub mod messages;
pub mod moved;
pub mod presets;
pub mod remains;
mod restart;
mod rules;
pub mod sandboxes;
pub mod saving;
pub mod secrets;
pub mod served;
pub mod supervisor;
mod usage;
mod watch;

pub use config::{Agent, Extensions};
pub use usage::snapshot_size;
pub use watch::charge as disk_charge_of;
