//! Runs the guest in a microVM, which has a stock kernel, this program as its init, and no device but the wire and a
//! console. The VMM has a jail of its own, with none of the sandbox's files. This file is the relay's side of it.

mod boot;
mod confine;
pub(crate) mod init;
mod initramfs;
pub mod kernel;
pub(crate) mod modules;
mod qemu;
mod vmm;
mod vmm_jail;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use gabion_base::channel::PollSource;
use gabion_base::{Context, Error, Result};
use gabion_guest::protocol::FromGuest;
use gabion_jail::{Confinement, seccomp};
use rustix::event::PollFlags;
use rustix::io::Errno;

pub use boot::Host;
pub use vmm::Shape;
pub use vmm_jail::JailedVmm;

use crate::config::RelayConfig;
use crate::console::Console;
use crate::files::{FileServer, Outcome};
use crate::machine::{Machine, Peers, RELAY_ID_BIT, StartedMachine};
use crate::wire::{FromTunnel, ToTunnel, Wire};
use vmm::Control;

/// The names under which the guest's kernel starts this program.
pub const INIT: &str = "/init";
pub const MODPROBE: &str = "/modprobe";
/// While this many allocations wait for the supervisor, a further one is refused.
const MAX_PENDING_ALLOCATIONS: usize = 1024;

struct Vm {
    control: Box<dyn Control>,
    console: Console,
    files: FileServer,
    /// The FUSE requests that wait for the supervisor's verdict, by the id of their `Allocate`.
    pending_allocations: HashMap<u64, Vec<u8>>,
    allocation_count: u64,
    /// This is more than an honest VMM would save.
    max_saved_size: u64,
}

pub(crate) fn timeout_error(timeout: Duration) -> Error {
    Error::new(format!("the sandbox's kernel did not start within {} seconds", timeout.as_secs())).fix(
        "a KVM that is nested, or has no VMX or SVM, may open and still run no kernel: use --isolation gvisor there; \
         on a host that is only slow, set GABION_BOOT_TIMEOUT to more seconds",
    )
}

fn ended_error(console: &mut Console) -> Error {
    console.ended_error("the microVM").fix("if it never starts, check for QEMU 8.2 or later: gabion doctor")
}

/// Confines the relay as a file server, restores its saved `state` if there is one, and connects to the VMM.
pub(crate) fn start(
    config: &RelayConfig,
    confinement: Confinement,
    [wire, control, console]: [OwnedFd; 3],
    state: Option<&mut dyn Read>,
) -> Result<StartedMachine> {
    seccomp::restrict_unaudited(Confinement { users: gabion_jail::Users::One, ..confinement })
        .cannot("confine the file server")?;
    confinement.become_file_server().cannot("confine the file server")?;
    rustix::process::umask(rustix::fs::Mode::empty());
    let mut files = FileServer::new(config.shared.clone(), confinement.users, config.setup.largest_file);
    if let Some(state) = state {
        files.restore(state).cannot("read the saved memory")?;
    }
    let mut console = Console::new(console);
    let Some(origin) = config.vm else { return Err(Error::new("the relay was told of no microVM")) };
    let control = vmm::connect(control, origin, config.patience).map_err(|_| ended_error(&mut console))?;
    let max_saved_size = Shape::ram_for(config.setup.memory).saturating_mul(2);
    let machine = Vm {
        control,
        console,
        files,
        pending_allocations: HashMap::new(),
        allocation_count: 0,
        max_saved_size,
    };
    let wire = Wire::duplex(wire).cannot("reach the guest")?;
    Ok(StartedMachine { machine: Box::new(machine), wire })
}

impl Machine for Vm {
    fn sources(&self) -> Vec<PollSource<'_>> {
        vec![self.console.source(), self.control.source()]
    }

    fn handle_ready(&mut self, ready: &[PollFlags], _: &mut Peers) -> Result<()> {
        if !ready[0].is_empty() {
            self.console.read();
        }
        if !ready[1].is_empty() && !self.control.is_still_running() {
            return Err(self.exit_error());
        }
        Ok(())
    }

    fn intercept(&mut self, message: FromTunnel, peers: &mut Peers) -> Result<Option<FromTunnel>> {
        let FromTunnel::Files(request) = message else { return Ok(Some(message)) };
        let is_full = self.pending_allocations.len() >= MAX_PENDING_ALLOCATIONS;
        let mut outcome = self.files.answer(&request, None);
        if is_full && matches!(outcome, Outcome::Allocation(_)) {
            outcome = self.files.answer(&request, Some(Err(Errno::NOSPC)));
        }
        match outcome {
            Outcome::Reply(reply) => peers.wire.queue(&ToTunnel::Files(reply)).cannot("serve a file")?,
            Outcome::Allocation(bytes) => {
                self.allocation_count += 1;
                let id = RELAY_ID_BIT | self.allocation_count;
                self.pending_allocations.insert(id, request);
                peers
                    .supervisor
                    .queue(&FromGuest::Allocate { id, bytes }, Vec::new())
                    .cannot("serve a file")?;
            }
            Outcome::Nothing => {}
        }
        Ok(None)
    }

    fn apply_verdict(&mut self, id: u64, refusal: Option<i32>, wire: &mut Wire) -> io::Result<()> {
        let verdict = match refusal {
            Some(errno) => Err(Errno::from_raw_os_error(errno)),
            None => Ok(()),
        };
        let Some(request) = self.pending_allocations.remove(&id) else { return Ok(()) };
        match self.files.answer(&request, Some(verdict)) {
            Outcome::Reply(reply) => wire.queue(&ToTunnel::Files(reply)),
            _ => Ok(()),
        }
    }

    fn caches_expire_at(&self) -> Instant {
        self.files.caches_expire_at()
    }

    fn pause(&mut self) -> Result<()> {
        self.control.pause().cannot("pause the microVM")
    }

    fn resume(&mut self) -> Result<()> {
        self.control.resume().cannot("resume the microVM")
    }

    fn save(&mut self, mut kernel_state: File, relay_state: &mut dyn Write) -> Result<()> {
        if !self.pending_allocations.is_empty() {
            return Err(Error::new("it was in the middle of taking disk space").fix("try again"));
        }
        self.control.save(&mut kernel_state, self.max_saved_size, false).cannot("save the microVM")?;
        self.files.save(relay_state).cannot("save the microVM")
    }

    fn exit_error(&mut self) -> Error {
        ended_error(&mut self.console)
    }
}
