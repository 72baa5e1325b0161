//! Makes the Wasmtime store in which one command runs.

use std::sync::Arc;

use gabion_light::Process;
use wasmtime::{Engine, Store, UpdateDeadline};

/// Returns a store whose code stops when `process` is ended.
pub fn new_store<T>(engine: &Engine, process: &Arc<Process>, data: T) -> wasmtime::Result<Store<T>> {
    let mut store = Store::new(engine, data);
    let watched = process.clone();
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(move |_| {
        watched.check_running()?;
        Ok(UpdateDeadline::Continue(1))
    });
    // If the process was ended earlier, the epoch has moved already, and the callback would not be called.
    process.check_running()?;
    Ok(store)
}
