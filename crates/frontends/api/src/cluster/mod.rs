//! What the server does as one of many behind `gabion-router`: it answers the routers' calls, moves sandboxes to other
//! nodes, and drains. It never talks to Kubernetes itself.

mod calls;
mod drain;
mod moves;
mod pressure;

pub use calls::{Admitted, admit};
pub use drain::{maintain, shut_down};
pub use moves::revive;
