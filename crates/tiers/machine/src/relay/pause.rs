//! Pauses, resumes and saves the machine.
//!
//! A pause has three steps. The guest flushes its kernel's caches. The tunnel then freezes, which leaves no frame half
//! sent on the wire. Last, the machine is stopped. Each of the first two steps is cut short by a timeout.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::{FromGuest, ToGuest};

use super::{Phase, Relay, SavedRelay};
use crate::state::write_state;
use crate::wire::{ToTunnel, WakeInfo};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(4);
/// A guest that has not frozen in this time is stopped as it is.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(7);

impl Relay {
    pub(super) fn begin_pause(&mut self) -> Result<()> {
        match self.phase {
            Phase::Paused { .. } => self.send_to_supervisor(&FromGuest::Paused(true), Vec::new()),
            Phase::Running => {
                self.phase = Phase::Flushing(Instant::now() + FLUSH_TIMEOUT);
                self.send_to_tunnel(&ToTunnel::Guest(ToGuest::Pause))
            }
            Phase::Starting(_) | Phase::Flushing(_) | Phase::Freezing(_) => Ok(()),
        }
    }

    /// Asks the tunnel to freeze, and holds all later messages for it until the thaw.
    pub(super) fn freeze(&mut self) -> Result<()> {
        self.send_to_tunnel(&ToTunnel::Freeze)?;
        self.peers.wire.held = Some(Vec::new());
        self.phase = Phase::Freezing(Instant::now() + FREEZE_TIMEOUT);
        self.unanswered_freezes += 1;
        Ok(())
    }

    /// Stops the machine if the tunnel has now answered the latest `Freeze`, and that pause is still wanted.
    pub(super) fn handle_frozen(&mut self) -> Result<()> {
        self.unanswered_freezes = self.unanswered_freezes.saturating_sub(1);
        if self.unanswered_freezes == 0 && matches!(self.phase, Phase::Freezing(_)) {
            self.stop_machine(true)?;
        }
        Ok(())
    }

    pub(super) fn stop_machine(&mut self, is_frozen: bool) -> Result<()> {
        self.machine.pause()?;
        self.phase = Phase::Paused { is_frozen };
        self.send_to_supervisor(&FromGuest::Paused(true), Vec::new())
    }

    /// Undoes as much of a pause as has been done.
    pub(super) fn resume(&mut self) -> Result<()> {
        match self.phase {
            Phase::Paused { .. } => self.machine.resume()?,
            Phase::Freezing(_) => {}
            Phase::Flushing(_) => {
                self.phase = Phase::Running;
                return Ok(());
            }
            Phase::Starting(_) | Phase::Running => return Ok(()),
        }
        self.phase = Phase::Running;
        let wake_info = WakeInfo::now(&self.config.name, false).cannot("reach the guest")?;
        self.peers.wire.release(&ToTunnel::Thaw(wake_info)).cannot("reach the guest")
    }

    /// Saves a paused machine to the two files that came with the supervisor's request.
    pub(super) fn save(&mut self) -> Result<()> {
        // Both descriptors are taken before any failure, so that neither is left for a later message.
        let kernel_state = self.peers.supervisor.descriptor().cannot("hear the supervisor");
        let relay_state = self.peers.supervisor.descriptor().cannot("hear the supervisor");
        if self.phase != (Phase::Paused { is_frozen: true }) {
            return Err(Error::new("its kernel did not come to rest"));
        }
        let mut writer = BufWriter::new(File::from(relay_state?));
        let held = self.peers.wire.held.clone().unwrap_or_default();
        write_state(&mut writer, &SavedRelay { held, dialled: self.dial_count }).cannot("save its memory")?;
        self.machine.save(File::from(kernel_state?), &mut writer)?;
        writer.flush().cannot("save its memory")
    }
}
