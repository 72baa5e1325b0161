//! What each tier can do. Code above the tiers asks for a capability, and never for a tier's name.

use crate::units::MIB;
use crate::values::Isolation;

/// What a tier can do, and how the host can see into it.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// It runs Linux programs. So it can have the host's tools, images, agents and ports.
    pub linux_programs: bool,
    /// Its guest is in namespaces, with mounts of its own. So it can write to a directory of the host.
    pub namespaces: bool,
    /// A command can have a terminal.
    pub terminals: bool,
    /// The workload's processes are the host's, so the supervisor can count and measure them.
    pub visible_processes: bool,
    /// The workload runs on a kernel of the sandbox's own.
    pub own_kernel: bool,
    /// Its guest can follow the workload's calls, for `--trace`.
    pub traces_calls: bool,
    /// Its processes can be saved and restored.
    pub saves_memory: bool,
    /// It has a virtual processor, to which `--vm-accel` applies.
    pub virtual_processor: bool,
    pub memory_guard: MemoryGuard,
    /// The most memory that a sandbox gets without asking for it, if the tier has such a bound.
    pub max_default_memory: Option<u64>,
    pub shell: Shell,
    /// The program that runs JavaScript.
    pub javascript: &'static str,
}

/// What holds a sandbox to its memory limit where there is no cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryGuard {
    /// The supervisor adds up what the host's processes use.
    Polling,
    /// The supervisor measures one process, in which nothing can hide its memory.
    OneProcess,
    /// The guest refuses to allocate more.
    Guest,
    /// The machine has no more memory than that.
    Machine,
}

/// The shell that a tier has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shell {
    /// The shells of the host or of the image.
    Installed,
    /// A shell that is part of the guest, and answers to `bash` and `sh`.
    BuiltIn,
    None,
}

const PROCESS: Capabilities = Capabilities {
    linux_programs: true,
    namespaces: true,
    terminals: true,
    visible_processes: true,
    own_kernel: false,
    traces_calls: true,
    saves_memory: false,
    virtual_processor: false,
    memory_guard: MemoryGuard::Polling,
    max_default_memory: None,
    shell: Shell::Installed,
    javascript: "node",
};

const GVISOR: Capabilities = Capabilities {
    visible_processes: false,
    own_kernel: true,
    traces_calls: false,
    saves_memory: true,
    ..PROCESS
};

const MICROVM: Capabilities = Capabilities {
    traces_calls: true,
    virtual_processor: true,
    memory_guard: MemoryGuard::Machine,
    // Saving a microVM reads all of its memory, used or not.
    max_default_memory: Some(2048 * MIB),
    ..GVISOR
};

const SIMULATED: Capabilities = Capabilities {
    linux_programs: false,
    namespaces: false,
    terminals: false,
    traces_calls: false,
    visible_processes: false,
    memory_guard: MemoryGuard::OneProcess,
    shell: Shell::BuiltIn,
    ..PROCESS
};

const WASM: Capabilities =
    Capabilities { memory_guard: MemoryGuard::Guest, shell: Shell::None, javascript: "js", ..SIMULATED };

impl Isolation {
    pub fn capabilities(self) -> Capabilities {
        match self {
            Self::Process => PROCESS,
            Self::Simulated => SIMULATED,
            Self::Wasm => WASM,
            Self::Gvisor => GVISOR,
            Self::Microvm => MICROVM,
        }
    }
}
