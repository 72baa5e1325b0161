//! What the relay needs from gVisor or from a microVM.

use std::fs::File;
use std::io::{self, Write};
use std::time::Instant;

use gabion_base::channel::{Channel, PollSource};
use gabion_base::{Error, Result};
use rustix::event::PollFlags;

use crate::wire::{FromTunnel, Wire};

/// This bit marks the ids that the relay gives out. The guest counts its own ids from 1.
pub(crate) const RELAY_ID_BIT: u64 = 1 << 62;

/// The relay's streams to its two peers.
pub(crate) struct Peers {
    pub supervisor: Channel,
    pub wire: Wire,
}

/// A machine whose kernel is booting or being restored, and the wire to it.
pub(crate) struct StartedMachine {
    pub machine: Box<dyn Machine>,
    pub wire: Wire,
}

/// Runs the other kernel.
pub(crate) trait Machine {
    /// Returns the descriptors that the relay polls for the machine.
    fn sources(&self) -> Vec<PollSource<'_>>;
    /// Handles the sources that are ready. The relay calls this in each turn, after it has read the wire and before it
    /// passes on what it read.
    fn handle_ready(&mut self, ready: &[PollFlags], peers: &mut Peers) -> Result<()>;
    /// Sees each message from the tunnel first, and may change it or consume it. Returns what is left for the relay.
    fn intercept(&mut self, message: FromTunnel, peers: &mut Peers) -> Result<Option<FromTunnel>>;
    /// Applies the supervisor's verdict on an `Allocate` that the machine itself sent.
    fn apply_verdict(&mut self, id: u64, refusal: Option<i32>, wire: &mut Wire) -> io::Result<()>;
    /// Returns the time from which a new command will see the host's files as they are now.
    fn caches_expire_at(&self) -> Instant;
    fn pause(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    /// Writes the kernel's state to `kernel_state`, or beside that file, and appends its own state to `relay_state`.
    fn save(&mut self, kernel_state: File, relay_state: &mut dyn Write) -> Result<()>;
    /// Returns the error that says why the machine has ended.
    fn exit_error(&mut self) -> Error;
}
