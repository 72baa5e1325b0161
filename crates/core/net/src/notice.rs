//! What the gateway tells the supervisor.

use std::os::fd::OwnedFd;

use gabion_audit::Event;
use gabion_base::Error;
use gabion_policy::Host;

/// A message from the gateway to the supervisor.
#[expect(clippy::large_enum_variant, reason = "nearly all notices are records")]
pub enum Notice {
    /// An event for the audit log.
    Record(Event),
    /// A connection to this host has been made.
    Reached(Host),
    /// A connection or a request has been refused.
    Blocked(Blocked),
    /// A connection to this host and port has begun to wait for the user to add a rule.
    Asked(Host, u16),
    /// Something went wrong that the user has to put right.
    Trouble(Error),
    /// The workload has connected to this port of [`crate::DOOR_HOST`]. The socket is the far end of its connection.
    Door(u16, OwnedFd),
    /// Lets the workload's `connect` return. `refusal` is the `errno` that it fails with, if it fails.
    Verdict { id: u64, refusal: Option<i32> },
    /// Asks the guest for sockets inside the sandbox, which the supervisor passes to [`crate::Gateway::deliver`].
    NeedSockets { id: u64, port: u16 },
}

/// A connection or a request that the gateway refused.
#[derive(Clone, PartialEq, Eq)]
pub struct Blocked {
    pub host: Host,
    pub port: u16,
    /// The method and the path, if only one request was refused, and not the whole connection.
    pub request: Option<(String, String)>,
    /// The command-line flag that would allow it.
    pub remedy: Option<String>,
}
