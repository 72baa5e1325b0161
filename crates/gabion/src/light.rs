//! The interpreters of the light tiers. They are linked here alone, so that no other crate waits for their builds.

use std::path::Path;

use gabion_base::{Error, Result};
use gabion_light::Runner;
use gabion_policy::Isolation;
use gabion_store::Store;

fn tier_not_built(tier: Isolation) -> Error {
    Error::new(format!("this build of Gabion has no {} tier", tier.name()))
        .fix("build it with its default features")
}

/// Becomes a light tier's guest, and does not return, if this process was started to be one. `main` has to call this before
/// it does other work.
pub fn run_guest_if_asked() {
    let Some((tier, _wasm_directory)) = gabion_engine::light_guest_arguments() else { return };
    gabion_light::main(|| -> Result<Box<dyn Runner>> {
        match tier {
            #[cfg(feature = "wasm")]
            Isolation::Wasm => Ok(Box::new(gabion_wasm::Wasm::new(&_wasm_directory)?)),
            #[cfg(feature = "simulated")]
            Isolation::Simulated => Ok(Box::new(gabion_shell::Shell)),
            _ => Err(tier_not_built(tier)),
        }
    })
}

/// Installs runtimes of the wasm tier. `what` names a runtime, or is `wasm` for all of them.
#[cfg(feature = "wasm")]
pub fn prepare(store: &Store, what: &str, package: Option<&Path>, note: &dyn Fn(&str)) -> Result<()> {
    for runtime in gabion_wasm::runtimes::Runtime::ALL {
        if what != "wasm" && what != runtime.name() {
            continue;
        }
        runtime.prepare(&store.wasm()?, package, &store.scratch()?.0, note)?;
        note(&format!("{0} is ready; try it: gabion run --isolation wasm -- {0} FILE", runtime.name()));
    }
    Ok(())
}

#[cfg(not(feature = "wasm"))]
pub fn prepare(_: &Store, _: &str, _: Option<&Path>, _: &dyn Fn(&str)) -> Result<()> {
    Err(tier_not_built(Isolation::Wasm))
}
