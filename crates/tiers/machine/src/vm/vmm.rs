//! The interface to a VMM. A microVM needs it only to boot a kernel with an initramfs, to give it one stream of bytes
//! and a console, and to pause, save and load it. It needs no shared filesystem, disk or network device.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use gabion_base::channel::PollSource;
use serde::{Deserialize, Serialize};

use super::qemu::Qemu;
use crate::config::Origin;

/// The kernel's image, as a path in the VMM's jail.
pub const KERNEL: &str = "/machine/kernel";
/// This directory in the VMM's jail has those of `initramfs`, `memory` and `state` that the origin needs.
pub const START_FILES: &str = "/machine/from";

/// A microVM's hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub ram: u64,
    pub cores: u64,
    pub is_emulated: bool,
}

impl Shape {
    /// Returns the RAM for a workload's limit on memory. It has room for the kernel and its page tables, and for the modules
    /// and the guest's program, which are in memory twice during the boot.
    pub fn ram_for(memory: u64) -> u64 {
        (memory + memory / 32 + (320 << 20)).next_multiple_of(2 << 20)
    }
}

/// The descriptors that the VMM inherits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct VmmDescriptors {
    pub wire: RawFd,
    pub control: RawFd,
    pub console: RawFd,
    /// This is `/dev/kvm`, where the VMM's own user may not open it.
    pub kvm: Option<RawFd>,
}

/// A program that runs microVMs.
pub trait Vmm {
    const PROGRAM: &str;
    const HOW_TO_INSTALL: &str;

    fn arguments(shape: Shape, origin: Origin, descriptors: VmmDescriptors) -> Vec<OsString>;
    /// Connects to the VMM's control socket, loads any saved state, and returns once the machine runs.
    fn connect(socket: OwnedFd, origin: Origin, timeout: Duration) -> io::Result<Box<dyn Control>>;
}

/// Controls a running VMM, which may be hostile.
pub trait Control {
    fn source(&self) -> PollSource<'_>;
    /// Reads an event once [`Self::source`] is ready. Returns false if the machine has stopped by itself.
    fn is_still_running(&mut self) -> bool;
    fn pause(&mut self) -> io::Result<()>;
    fn resume(&mut self) -> io::Result<()>;
    /// Saves a paused machine's state. A boot's state leaves out the memory, which is already in its file.
    fn save(&mut self, destination: &mut File, max_size: u64, is_boot: bool) -> io::Result<()>;
}

/// The VMM that Gabion uses.
pub type SelectedVmm = Qemu;

pub fn connect(socket: OwnedFd, origin: Origin, timeout: Duration) -> io::Result<Box<dyn Control>> {
    SelectedVmm::connect(socket, origin, timeout)
}
