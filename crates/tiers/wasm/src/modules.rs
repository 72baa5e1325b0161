//! Links and runs core modules, which are Python, QuickJS and programs for WASI 0.1.

use gabion_light::Command;
use wasmtime::{InstancePre, Linker, Module, bail};

use crate::memory::MemoryLimiter;
use crate::runtimes::Runtime;
use crate::store::new_store;
use crate::wasi::{self, Instance};
use crate::{javascript, python};

/// Resolves a module's imports to WASI, and to those that its `runtime` needs.
pub fn link(module: &Module, runtime: Option<Runtime>) -> wasmtime::Result<InstancePre<Instance>> {
    let mut linker = Linker::new(module.engine());
    wasi::add_imports(&mut linker)?;
    match runtime {
        Some(Runtime::Python) => python::add_imports(&mut linker)?,
        Some(Runtime::JavaScript) => javascript::add_imports(&mut linker)?,
        None => {}
    }
    let linked = linker.instantiate_pre(module)?;
    if runtime.is_none() && module.get_export("_start").is_none() {
        bail!("it exports no `_start`");
    }
    Ok(linked)
}

/// Runs a new instance of a module, and returns its exit status.
pub fn run(
    linked: &InstancePre<Instance>,
    memory_limiter: MemoryLimiter,
    command: &Command,
    runtime: Option<Runtime>,
) -> wasmtime::Result<u8> {
    let process = memory_limiter.process.clone();
    let mut instance = Instance::new(memory_limiter, command);
    // Python keeps a working directory of its own, which starts at `PWD`.
    if runtime == Some(Runtime::Python) {
        instance.preopen_only_root();
    }
    let mut store = new_store(linked.module().engine(), &process, instance)?;
    store.limiter(|instance| &mut instance.memory_limiter);
    let instance = linked.instantiate(&mut store)?;
    match runtime {
        Some(Runtime::Python) => python::run(&mut store, instance),
        Some(Runtime::JavaScript) => javascript::run(&mut store, instance),
        None => instance.get_typed_func::<(), ()>(&mut store, "_start")?.call(&mut store, ()).map(|()| 0),
    }
}
