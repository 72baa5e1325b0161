//! The `wasm` tier, which runs WASI modules and components on Wasmtime. Each command is a fresh instance,
//! which has nothing but the sandbox's files, its own streams and the gateway.

mod command;
mod compiled;
mod components;
mod errors;
mod javascript;
mod memory;
mod modules;
mod open;
mod prepare;
mod python;
pub mod runtimes;
mod store;
mod wasi;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use gabion_base::{Context, Error, Result, text};
use gabion_light::files::{FinalLink, Handle, OFlags};
use gabion_light::{Command, Outcome, Process, Runner};
use wasmtime::Engine;

pub use compiled::new_engine;
use compiled::{Compiled, Compiler, WasmSource};
use memory::MemoryLimiter;
use runtimes::Runtime;

/// The limit on the number of programs that stay loaded.
const MAX_LOADED_PROGRAMS: usize = 32;

/// Identifies a loaded program.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ProgramKey {
    Runtime(Runtime),
    /// A file, until it changes. `changed` is its time of change in nanoseconds.
    File {
        identity: (u64, u64),
        size: u64,
        changed: i64,
    },
}

/// A compiled program. It has been linked, so that an instance of it costs no look-up of imports.
#[derive(Clone)]
enum Program {
    Module(wasmtime::InstancePre<wasi::Instance>),
    Component(components::Linked),
}

/// The [`Runner`] of the wasm tier.
pub struct Wasm {
    compiler: Compiler,
    engine: OnceLock<Engine>,
    loaded: Mutex<HashMap<ProgramKey, Program>>,
    /// The memory that all instances use together, in bytes.
    memory_used: Arc<AtomicU64>,
}

impl Wasm {
    /// Starts the compiler's process. `cache` is the directory of the runtimes and the compiled code. This
    /// forks, so the caller must have only one thread.
    pub fn new(cache: &Path) -> Result<Self> {
        Ok(Self {
            compiler: Compiler::start(cache)?,
            engine: OnceLock::new(),
            loaded: Mutex::default(),
            memory_used: Arc::default(),
        })
    }

    fn engine(&self) -> Result<&Engine> {
        if let Some(engine) = self.engine.get() {
            return Ok(engine);
        }
        let engine = new_engine()?;
        Ok(self.engine.get_or_init(|| engine))
    }

    /// Returns the program for `key`. Unless it is loaded already, it is compiled from `source` and linked.
    fn load(
        &self,
        process: &Process,
        name: &str,
        key: ProgramKey,
        source: impl FnOnce() -> Result<WasmSource>,
    ) -> Result<Program> {
        let loaded = || self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = loaded().get(&key) {
            return Ok(program.clone());
        }
        let runtime = if let ProgramKey::Runtime(runtime) = key { Some(runtime) } else { None };
        let program = match self.compiler.load(self.engine()?, process, source()?)? {
            Compiled::Module(module) => Program::Module(
                modules::link(&module, runtime).map_err(|error| errors::link_error(name, &error))?,
            ),
            Compiled::Component(component) => Program::Component(
                components::link(&component).map_err(|error| errors::link_error(name, &error))?,
            ),
        };
        let mut loaded = loaded();
        if loaded.len() >= MAX_LOADED_PROGRAMS {
            loaded.clear();
        }
        Ok(loaded.entry(key).or_insert(program).clone())
    }

    /// Returns the program that `command` names, with its runtime if it is Python or JavaScript.
    fn find_program(
        &self,
        process: &Process,
        command: &Command,
        name: &str,
    ) -> std::result::Result<(Program, Option<Runtime>), (u8, Error)> {
        let files = process.files();
        let path = command.directory.join(&command.argv[0]);
        if let Some(runtime) = Runtime::from_command(&command.argv[0]) {
            let program =
                self.load(process, name, ProgramKey::Runtime(runtime), || Ok(WasmSource::Runtime(runtime)));
            return program.map(|program| (program, Some(runtime))).map_err(|error| (125, error));
        }
        let info = files.stat(&path, FinalLink::Follow).map_err(|_| (127, command::not_found(name)))?;
        let open = || match files.open(&path, OFlags::RDONLY).cannot(&format!("run {name}"))? {
            Handle::OnDisk(file, _) => {
                compiled::check_magic(&file, name)?;
                Ok(WasmSource::File(file))
            }
            _ => Err(compiled::not_webassembly(name)),
        };
        let key = ProgramKey::File { identity: info.identity, size: info.size, changed: info.changed.0 };
        let program = self.load(process, name, key, open);
        program.map(|program| (program, None)).map_err(|error| (126, error))
    }
}

impl Runner for Wasm {
    fn run(&self, process: &Arc<Process>, command: Command) -> Outcome {
        let command = command::without_shell(command)?;
        let name = text::escape(command.argv[0].as_encoded_bytes());
        let (program, runtime) = self.find_program(process, &command, &name)?;
        let memory_limiter = MemoryLimiter::new(process, &self.memory_used);
        let result = match program {
            Program::Module(linked) => modules::run(&linked, memory_limiter, &command, runtime),
            Program::Component(linked) => components::run(&linked, memory_limiter, &command),
        };
        result.or_else(|error| errors::outcome(&name, &error))
    }

    fn interrupt(&self) {
        if let Some(engine) = self.engine.get() {
            engine.increment_epoch();
        }
    }
}
