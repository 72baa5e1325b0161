//! The interpreters of the light tiers. They are linked here alone, so that no other crate waits for their builds.

use std::path::Path;

use gabion_base::{Error, Result};
use gabion_light::Runner;
use gabion_policy::Isolation;
use gabion_store::Store;

fn left_out(tier: Isolation) -> Error {
    Error::new(format!("this build of Gabion has no {} tier", tier.name()))
        .fix("build it with its default features")
}

/// To be called first in `main`. It does not return if this process was started to be such a tier's guest.
pub fn run_guest_if_asked() {
    let Some((tier, _shelf)) = gabion_engine::light_guest_asked_for() else { return };
    gabion_light::main(|| -> Result<Box<dyn Runner>> {
        match tier {
            #[cfg(feature = "wasm")]
            Isolation::Wasm => Ok(Box::new(gabion_wasm::Wasm::new(&_shelf)?)),
            #[cfg(feature = "simulated")]
            Isolation::Simulated => Ok(Box::new(gabion_shell::Shell)),
            _ => Err(left_out(tier)),
        }
    })
}

/// `what` is a runtime, or `wasm` for all of them.
#[cfg(feature = "wasm")]
pub fn prepare(store: &Store, what: &str, package: Option<&Path>, note: &dyn Fn(&str)) -> Result<()> {
    for runtime in
        gabion_wasm::runtimes::Runtime::ALL.into_iter().filter(|one| [one.name(), "wasm"].contains(&what))
    {
        runtime.prepare(&store.wasm()?, package, &store.scratch()?.0, note)?;
        note(&format!("{0} is ready; try it: gabion run --isolation wasm -- {0} FILE", runtime.name()));
    }
    Ok(())
}

#[cfg(not(feature = "wasm"))]
pub fn prepare(_: &Store, _: &str, _: Option<&Path>, _: &dyn Fn(&str)) -> Result<()> {
    Err(left_out(Isolation::Wasm))
}
