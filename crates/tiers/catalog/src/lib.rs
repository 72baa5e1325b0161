//! Every tier, behind the interface of `gabion_tier`. This is the one place that turns a tier's name into its code.
//!
//! `machine` runs another kernel in the default tier's jail, and `light` starts a guest that needs no namespaces.

pub mod differences;
mod light;
mod machine;

use std::time::Duration;

use gabion_jail::{Jail, Kernel};
use gabion_machine::program::{forget_unused, remove_idle_entries};
use gabion_policy::Isolation;
use gabion_store::Store;
use gabion_tier::{ProcessTier, Tier};

pub use gabion_machine::program::guest as guest_program;
pub use gabion_machine::vm::kernel::prepare as prepare_kernel;
pub use light::guest_arguments as light_guest_arguments;

use light::{SimulatedTier, WasmTier};
use machine::MachineTier;

pub fn tier(isolation: Isolation) -> &'static dyn Tier {
    match isolation {
        Isolation::Process => &ProcessTier,
        Isolation::Simulated => &SimulatedTier,
        Isolation::Wasm => &WasmTier,
        Isolation::Gvisor => &MachineTier { isolation: Isolation::Gvisor, kernel: Kernel::Gvisor },
        Isolation::Microvm => &MachineTier { isolation: Isolation::Microvm, kernel: Kernel::Vm },
    }
}

/// `main` must call this first. It does not return if this process was started in order to fork a guest, or to be one.
pub fn fork_guest_if_asked() {
    gabion_machine::run_inside_if_asked();
    Jail::run_forker_if_requested(machine::run_init);
}

/// Deletes the saved boots and the compiled programs that have not been used for `idle`. The WebAssembly runtimes stay,
/// with their own compiled code.
pub fn clean_caches(store: &Store, idle: Duration) {
    forget_unused(&store.path().join("machines"), idle);
    remove_idle_entries(&store.path().join("wasm/compiled"), idle);
}
