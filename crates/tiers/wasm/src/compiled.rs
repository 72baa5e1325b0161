//! Compiles WebAssembly, and caches the code.
//!
//! To load compiled code is to run it, so only a helper process can write the cache. The helper runs no workload,
//! and names each entry after the very bytes that it has compiled. The guest's process gets a descriptor to read.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result, Time, digest};
use gabion_jail::{Grant, bare, sys};
use gabion_light::{Process, block_on};
use rustix::process::{self, Resource, Rlimit, WaitOptions};
use rustix::thread::UnshareFlags;
use wasmtime::component::Component;
use wasmtime::{Config, Engine, Module};

use crate::errors;
use crate::runtimes::Runtime;

pub const STACK_SIZE: usize = 8 << 20;
const MAX_FILE_SIZE: u64 = 256 << 20;
/// The limit on the cache's size, past which the least recently used entries are removed.
const MAX_CACHE_SIZE: u64 = 1 << 30;
const MAX_COMPILER_MEMORY: u64 = 4 << 30;
const MAX_FRAME_SIZE: usize = 64 * 1024;

/// The WebAssembly to compile.
pub enum WasmSource {
    Runtime(Runtime),
    File(File),
}

pub enum Compiled {
    Module(Module),
    Component(Component),
}

/// Returns an engine with the settings that the helper and the guest must share.
pub fn new_engine() -> Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(STACK_SIZE).async_stack_size(STACK_SIZE + (1 << 20));
    Engine::new(&config)
        .map_err(|error| Error::new(format!("cannot start Wasmtime: {}", errors::reason(&error))))
}

/// Returns the error for a file that is not WebAssembly.
pub fn not_webassembly(name: &str) -> Error {
    Error::new(format!("{name} is not WebAssembly")).fix(match name.rsplit('.').next() {
        Some("py") => format!("run it as: python {name}"),
        Some("js" | "mjs" | "cjs") => format!("run it as: js {name}"),
        _ => "build it for wasm32-wasip1 or wasm32-wasip2, or use --isolation process".to_owned(),
    })
}

/// Checks that `file` starts with WebAssembly's magic number.
pub fn check_magic(file: &File, name: &str) -> Result<()> {
    let mut magic = [0; 4];
    match file.read_exact_at(&mut magic, 0) {
        Ok(()) if magic == *b"\0asm" => Ok(()),
        _ => Err(not_webassembly(name)),
    }
}

/// The guest's channel to the helper process.
pub struct Compiler(Mutex<Channel>);

impl Compiler {
    /// Forks the helper.
    pub fn start(cache: &Path) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().cannot("make a socket pair")?;
        if sys::fork(UnshareFlags::empty()).cannot("start the compiler")?.is_none() {
            sys::run_detached(Channel::new(theirs, MAX_FRAME_SIZE), |requests| {
                serve(requests, cache).is_err().into()
            })
        }
        Ok(Self(Channel::new(ours, MAX_FRAME_SIZE).into()))
    }

    /// Has the helper compile `source` unless it is in the cache, and loads the code.
    pub fn load(&self, engine: &Engine, process: &Process, source: WasmSource) -> Result<Compiled> {
        let mut answer = self.request(process, source).cannot("reach the compiler")?;
        let Some(is_component) = answer.receive::<Result<bool>>().cannot("reach the compiler")? else {
            return Err(Error::new("the compiler gave up, at 4 GiB of memory or for a fault of its own"));
        };
        let is_component = is_component?;
        let file = File::from(answer.descriptor().cannot("reach the compiler")?);
        drop(answer);
        deserialize(engine, file, is_component).map_err(|error| {
            Error::new(format!("cannot load compiled code: {}", errors::reason(&error)))
                .fix("clear the cache: gabion prune")
        })
    }

    /// Sends `source` to the helper, with a socket for the answer. Returns that socket once the answer has come.
    fn request(&self, process: &Process, source: WasmSource) -> std::io::Result<Channel> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut descriptors = vec![OwnedFd::from(theirs)];
        let runtime = match source {
            WasmSource::Runtime(runtime) => Some(runtime),
            WasmSource::File(file) => {
                descriptors.push(file.into());
                None
            }
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).send_with(&runtime, descriptors)?;
        ours.set_nonblocking(true)?;
        let answered = async { tokio::net::UnixStream::from_std(ours.try_clone()?)?.readable().await };
        block_on(process.unless_ended(answered))?.map_err(std::io::Error::other)??;
        Ok(Channel::new(ours, MAX_FRAME_SIZE))
    }
}

#[allow(unsafe_code)]
fn deserialize(engine: &Engine, mut file: File, is_component: bool) -> wasmtime::Result<Compiled> {
    if !is_component {
        // SAFETY: the helper had this engine's settings compile it, and an entry of the cache is never written again.
        return unsafe { Module::deserialize_open_file(engine, file) }.map(Compiled::Module);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    // SAFETY: as above.
    unsafe { Component::deserialize(engine, bytes) }.map(Compiled::Component)
}

/// The helper's loop. It compiles one program at a time, each in a process of its own, because a hostile file
/// may kill that process.
fn serve(mut requests: Channel, cache: &Path) -> Result<()> {
    let _ = rustix::thread::set_name(c"gabion-compiler");
    let limit = Rlimit { current: Some(MAX_COMPILER_MEMORY), maximum: Some(MAX_COMPILER_MEMORY) };
    let _ = process::setrlimit(Resource::Data, limit);
    gabion_jail::set_limits(u64::MAX, None)?;
    let sealed = bare::seal_helper(&[Grant { path: cache.to_owned(), is_writable: true }]);
    while let Some(runtime) = requests.receive::<Option<Runtime>>().cannot("hear the guest")? {
        let requester = UnixStream::from(requests.descriptor().cannot("hear the guest")?);
        let source = match runtime {
            Some(runtime) => WasmSource::Runtime(runtime),
            None => WasmSource::File(requests.descriptor().cannot("hear the guest")?.into()),
        };
        if let Some(child) = sys::fork(UnshareFlags::empty()).cannot("start the compiler")? {
            let _ = process::waitpid(Some(child), WaitOptions::empty());
            continue;
        }
        // The child exits as soon as the guest stops waiting for it.
        if let Ok(mut requester) = requester.try_clone() {
            let _ = std::thread::Builder::new()
                .spawn(move || sys::exit(requester.read(&mut [0]).is_err().into()));
        }
        let mut answer = Channel::new(requester, 0);
        let compiled = match &sealed {
            Ok(()) => find_or_compile(cache, source),
            Err(error) => Err(error.clone()),
        };
        let _ = match compiled {
            Ok((file, is_component)) => answer.send_with(&Result::Ok(is_component), vec![file.into()]),
            Err(error) => answer.send(&Result::<bool>::Err(error)),
        };
        sys::exit(0)
    }
    Ok(())
}

/// Returns the cache's entry for `source`, which is compiled if need be, and whether it is a component.
pub fn find_or_compile(cache: &Path, source: WasmSource) -> Result<(File, bool)> {
    let engine = new_engine()?;
    let mut hasher = DefaultHasher::new();
    engine.precompile_compatibility_hash().hash(&mut hasher);
    let (directory, name, bytes) = match &source {
        WasmSource::Runtime(runtime) => (runtime.directory(cache), runtime.digest().to_owned(), None),
        WasmSource::File(file) => {
            let mut bytes = Vec::new();
            file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).cannot("read the program")?;
            if bytes.len() as u64 > MAX_FILE_SIZE {
                return Err(Error::new("the program is over 256 MiB"));
            }
            (cache.join("compiled"), digest(&bytes), Some(bytes))
        }
    };
    // In the preamble, the version is followed by a layer number, which is 1 for a component.
    let is_component = bytes.as_ref().is_some_and(|bytes| bytes.get(6) == Some(&1));
    let path = directory.join(format!("{name}-{:x}.cwasm", hasher.finish()));
    if let Ok(file) = File::open(&path) {
        let _ = file.set_times(std::fs::FileTimes::new().set_accessed(SystemTime::now()));
        return Ok((file, is_component));
    }
    let bytes = match source {
        WasmSource::Runtime(runtime) => runtime.read_module(cache)?,
        WasmSource::File(_) => bytes.unwrap_or_default(),
    };
    let code =
        if is_component { engine.precompile_component(&bytes) } else { engine.precompile_module(&bytes) };
    let code = code.map_err(|error| {
        Error::new(format!("the program is not valid WebAssembly: {}", errors::reason(&error)))
    })?;
    let draft = directory.join(format!("draft-{}", Time::now().0));
    match write_entry(&directory, &draft, &path, &code) {
        Ok(file) => Ok((file, is_component)),
        Err(error) => {
            let _ = std::fs::remove_file(&draft);
            Err(error).cannot_on("write", &path)
        }
    }
}

/// Writes `code` to `draft`, renames that to `path`, and returns the file opened for reading only.
fn write_entry(directory: &Path, draft: &Path, path: &Path, code: &[u8]) -> std::io::Result<File> {
    std::fs::create_dir_all(directory)?;
    make_room(directory, code.len() as u64);
    let writer = File::create_new(draft)?;
    writer.write_all_at(code, 0)?;
    writer.sync_all()?;
    let reader = File::open(draft)?;
    std::fs::rename(draft, path)?;
    Ok(reader)
}

/// Removes the least recently used entries and drafts, until `needed` more bytes fit in the cache.
fn make_room(directory: &Path, needed: u64) {
    let Ok(listing) = directory.read_dir() else { return };
    let mut entries: Vec<(SystemTime, u64, PathBuf)> = Vec::new();
    for entry in listing.flatten() {
        let path = entry.path();
        if let Ok(metadata) = entry.metadata()
            && metadata.is_file()
            && path.extension().is_none_or(|extension| extension == "cwasm")
            && let Ok(accessed) = metadata.accessed()
        {
            entries.push((accessed, metadata.len(), path));
        }
    }
    entries.sort_unstable();
    let mut total = needed;
    for (_, size, path) in entries.into_iter().rev() {
        total += size;
        if total > MAX_CACHE_SIZE {
            let _ = std::fs::remove_file(path);
        }
    }
}
