//! The supervisor's hold on the guest, which is PID 1 of the sandbox: its channel, its process and what it has handed over.
//!
//! What the guest sends is handled in `guest_messages`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use gabion_base::channel::Channel;
use gabion_base::{Context, Result, tree};
use gabion_guest::protocol::{Census, Control, ToGuest};
use gabion_jail::Jail;
use gabion_policy::{Capabilities, Isolation};
use gabion_tier::Machine;

use super::sessions::JobId;

/// The process at the other end of the guest's channel.
///
/// It is a [`Jail`], except in tests. Those play the guest themselves, and so drive a supervisor that has no sandbox.
pub(super) trait GuestProcess {
    fn guest_channel(&self) -> &Channel;
    fn guest_channel_mut(&mut self) -> &mut Channel;
    /// Stops the process with SIGSTOP, and returns whether it has stopped.
    fn stop_process(&self) -> bool;
    fn continue_process(&self);
    /// Kills the process, and does not wait for it.
    fn kill_process(&self);
    /// Kills the process, and returns once nothing runs in the sandbox.
    fn kill_process_and_wait(&mut self);
}

impl GuestProcess for Jail {
    fn guest_channel(&self) -> &Channel {
        &self.channel
    }

    fn guest_channel_mut(&mut self) -> &mut Channel {
        &mut self.channel
    }

    fn stop_process(&self) -> bool {
        self.suspend()
    }

    fn continue_process(&self) {
        self.resume();
    }

    fn kill_process(&self) {
        self.kill();
    }

    fn kill_process_and_wait(&mut self) {
        self.end();
    }
}

/// A handle on an overlay that lies on one of the host's own directories.
pub(super) struct HostOverlay {
    pub handle: OwnedFd,
    pub is_writable: bool,
}

pub(super) struct Guest {
    process: Box<dyn GuestProcess>,
    /// The kernel that the sandbox runs on, unless that is the host's.
    pub machine: Option<Box<dyn Machine>>,
    pub capabilities: Capabilities,
    /// Whether the guest has reported that the sandbox is up.
    pub is_ready: bool,
    /// What a kernel of the sandbox's own last said that the workload uses.
    pub census: Census,
    pub host_overlays: Vec<HostOverlay>,
    /// The sandbox's `/dev/shm`.
    pub shared_memory: Option<OwnedFd>,
}

impl Guest {
    pub fn new(
        process: impl GuestProcess + 'static,
        machine: Option<Box<dyn Machine>>,
        isolation: Isolation,
    ) -> Self {
        Self {
            process: Box::new(process),
            machine,
            capabilities: isolation.capabilities(),
            is_ready: false,
            census: Census::default(),
            host_overlays: Vec::new(),
            shared_memory: None,
        }
    }

    pub fn channel(&self) -> &Channel {
        self.process.guest_channel()
    }

    pub fn channel_mut(&mut self) -> &mut Channel {
        self.process.guest_channel_mut()
    }

    /// Sends a message without waiting. Errors are ignored, since a guest that has gone shows as the end of its channel.
    pub fn send(&mut self, message: &ToGuest) {
        let _ = self.channel_mut().post(message);
    }

    pub fn send_control(&mut self, job: JobId, control: Control) {
        self.send(&ToGuest::Control(job, control));
    }

    /// Takes the next `count` descriptors that the guest has sent, or fails if it has sent fewer.
    pub fn take_descriptors(&mut self, count: u8) -> Result<Vec<OwnedFd>> {
        let channel = self.channel_mut();
        let descriptors: io::Result<Vec<_>> = (0..count).map(|_| channel.descriptor()).collect();
        descriptors.cannot("understand the guest")
    }

    /// Asks for every process to be paused. Returns whether they are, or `None` if the guest will answer that later.
    pub fn pause(&mut self) -> Option<bool> {
        self.send(&ToGuest::Pause);
        // Only a Linux program can see a signal or undo one, so SIGSTOP is enough for any other workload.
        if self.capabilities.linux_programs { None } else { Some(self.process.stop_process()) }
    }

    pub fn resume(&mut self) {
        self.send(&ToGuest::Resume);
        if !self.capabilities.linux_programs {
            self.process.continue_process();
        }
    }

    /// Asks every process to end.
    pub fn terminate(&mut self) {
        self.send(&ToGuest::Terminate);
        if !self.capabilities.linux_programs {
            self.process.continue_process();
        }
    }

    /// Kills the guest and the VMM, and does not wait for them.
    pub fn kill(&mut self) {
        self.process.kill_process();
        if let Some(vmm) = self.machine.as_mut().and_then(|machine| machine.vmm()) {
            vmm.kill();
        }
    }

    /// Kills the guest and the VMM, and returns once nothing runs in the sandbox.
    pub fn kill_and_wait(&mut self) {
        self.process.kill_process_and_wait();
        if let Some(vmm) = self.machine.as_mut().and_then(|machine| machine.vmm()) {
            vmm.end();
        }
    }

    /// Lets go of the overlays, the guest's process and the machine, so that the cgroups can be removed.
    pub fn release(&mut self) {
        self.host_overlays.clear();
        self.process.kill_process_and_wait();
        self.machine = None;
    }

    /// Makes the overlays forget the names that they have cached, which would hide the user's edits on the host.
    pub fn refresh_host_overlays(&self) -> Result<()> {
        for overlay in &self.host_overlays {
            gabion_jail::drop_lookup_cache(overlay.handle.as_fd(), overlay.is_writable)
                .cannot("bring the project up to date")?;
        }
        Ok(())
    }

    /// Whether `/dev/shm` is known to be empty.
    pub fn is_shared_memory_empty(&self) -> bool {
        if !self.capabilities.visible_processes {
            return !self.census.has_shared_memory;
        }
        let Some(directory) = &self.shared_memory else { return false };
        tree::open_dir(directory, "").and_then(tree::entries).is_ok_and(|entries| entries.is_empty())
    }
}
