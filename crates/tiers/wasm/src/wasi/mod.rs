//! Implements WASI 0.1, for core modules. Wasmtime's implementation serves only the host's directories, so
//! these calls are our own.

mod clocks;
mod descriptors;
mod numbers;
mod paths;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use gabion_light::files::Handle;
use gabion_light::{Command, Ended, Process, Stream};
use rustix::io::Errno;
use wasmtime::{Caller, Extern, Linker, Memory, bail};
use wasmtime_wasi::I32Exit;

use crate::command;
use crate::memory::MemoryLimiter;

const WASI: &str = "wasi_snapshot_preview1";
const MAX_DESCRIPTORS: usize = 1024;

/// The host's state for one running module.
pub struct Instance {
    pub memory_limiter: MemoryLimiter,
    pub process: Arc<Process>,
    pub argv: Vec<OsString>,
    pub environment: Vec<OsString>,
    pub directory: PathBuf,
    /// The table of descriptors. The preopened directories are added when the module first uses a descriptor
    /// other than the standard streams.
    descriptors: Vec<Option<Descriptor>>,
    has_preopens: bool,
    /// The module's exported memory, once it has been looked up.
    memory: Option<Memory>,
    /// The reply to Python's latest HTTP request, until Python takes it.
    pub pending_reply: Vec<u8>,
}

impl Instance {
    /// Returns the state with which `command` starts, which has only the standard streams open.
    pub fn new(memory_limiter: MemoryLimiter, command: &Command) -> Self {
        let streams =
            [Descriptor::Input, Descriptor::Output(Stream::Stdout), Descriptor::Output(Stream::Stderr)];
        Self {
            process: memory_limiter.process.clone(),
            memory_limiter,
            argv: command.argv.clone(),
            environment: command::variables(command),
            directory: command.directory.clone(),
            descriptors: streams.map(Some).into(),
            has_preopens: false,
            memory: None,
            pending_reply: Vec::new(),
        }
    }

    /// Preopens `/`, in place of the usual directories.
    pub fn preopen_only_root(&mut self) {
        let root = Descriptor::Directory { path: "/".into(), preopened_as: Some("/".into()), listing: None };
        self.descriptors.push(Some(root));
        self.has_preopens = true;
    }
}

/// What a descriptor stands for.
enum Descriptor {
    Input,
    Output(Stream),
    Directory { path: PathBuf, preopened_as: Option<OsString>, listing: Option<descriptors::Listing> },
    File { handle: Handle, position: u64, appends: bool, rights: u64 },
}

/// The failure of a call. An error number goes back to the module, and the end of its process stops it.
pub enum CallError {
    Errno(Errno),
    Ended(Ended),
}

impl From<Errno> for CallError {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Ended> for CallError {
    fn from(ended: Ended) -> Self {
        Self::Ended(ended)
    }
}

type CallResult<T = ()> = Result<T, CallError>;

/// One call of the module's to the host. Every address that the module passes is checked.
pub struct WasiCall<'a> {
    pub instance: &'a mut Instance,
    memory: &'a mut [u8],
}

impl<'a> WasiCall<'a> {
    pub fn from_caller(caller: &'a mut Caller<'_, Instance>) -> wasmtime::Result<Self> {
        let memory =
            caller.data().memory.or_else(|| caller.get_export("memory").and_then(Extern::into_memory));
        let Some(memory) = memory else { bail!("it exports no memory") };
        let (bytes, instance) = memory.data_and_store_mut(caller);
        instance.memory = Some(memory);
        Ok(Self { instance, memory: bytes })
    }

    /// Returns a part of the module's memory.
    pub fn bytes(&self, at: u32, length: u32) -> Result<&[u8], Errno> {
        self.memory.get(at as usize..at as usize + length as usize).ok_or(Errno::FAULT)
    }

    /// Copies `bytes` into the module's memory.
    pub fn put(&mut self, at: u32, bytes: &[u8]) -> Result<(), Errno> {
        let target = self.memory.get_mut(at as usize..at as usize + bytes.len()).ok_or(Errno::FAULT)?;
        target.copy_from_slice(bytes);
        Ok(())
    }

    fn put_size(&mut self, at: u32, size: usize) -> CallResult {
        Ok(self.put(at, &(size as u32).to_le_bytes())?)
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T, Ended>>) -> CallResult<T> {
        Ok(gabion_light::block_on(work).map_err(|_| Errno::NOMEM)??)
    }

    /// Writes the number of strings in a list, and the bytes that they need with their NULs.
    fn put_list_sizes(
        &mut self,
        list: fn(&Instance) -> &[OsString],
        count_at: u32,
        size_at: u32,
    ) -> CallResult {
        let list = list(self.instance);
        let count = list.len();
        let size = list.iter().map(|word| word.len() + 1).sum();
        self.put_size(count_at, count)?;
        self.put_size(size_at, size)
    }

    /// Writes a list as C strings at `text_at`, and their addresses at `pointers_at`.
    fn put_list(&mut self, list: fn(&Instance) -> &[OsString], pointers_at: u32, text_at: u32) -> CallResult {
        let mut pointers = Vec::new();
        let mut text = Vec::new();
        for word in list(self.instance) {
            pointers.extend(text_at.wrapping_add(text.len() as u32).to_le_bytes());
            text.extend(word.as_encoded_bytes().iter().chain(&[0]));
        }
        self.put(pointers_at, &pointers)?;
        Ok(self.put(text_at, &text)?)
    }

    fn args_sizes_get(&mut self, count: u32, size: u32) -> CallResult {
        self.put_list_sizes(|instance| &instance.argv, count, size)
    }

    fn args_get(&mut self, pointers: u32, text: u32) -> CallResult {
        self.put_list(|instance| &instance.argv, pointers, text)
    }

    fn environ_sizes_get(&mut self, count: u32, size: u32) -> CallResult {
        self.put_list_sizes(|instance| &instance.environment, count, size)
    }

    fn environ_get(&mut self, pointers: u32, text: u32) -> CallResult {
        self.put_list(|instance| &instance.environment, pointers, text)
    }

    fn random_get(&mut self, at: u32, length: u32) -> CallResult {
        self.bytes(at, length)?;
        // The kernel fills up to 256 bytes whole in one call. See getrandom(2).
        for piece in self.memory[at as usize..][..length as usize].chunks_mut(256) {
            rustix::rand::getrandom(piece, rustix::rand::GetRandomFlags::empty())?;
        }
        Ok(())
    }
}

/// Defines WASI's functions in a linker. Each calls the method of [`WasiCall`] that has its name, unless `=
/// RESULT` gives it a fixed result.
macro_rules! define_imports {
    ($linker:ident: $($name:ident($($argument:ident: $kind:ty),*) $(= $answer:expr)?;)*) => {$(
        $linker.func_wrap(WASI, stringify!($name), |mut caller: Caller<'_, Instance>, $($argument: $kind),*| {
            let mut call = WasiCall::from_caller(&mut caller)?;
            let result: CallResult = define_imports!(@do call $name($($argument),*) $($answer)?);
            call.instance.process.check_running()?;
            match result {
                Ok(()) => Ok(0),
                Err(CallError::Errno(errno)) => Ok(numbers::errno_number(errno)),
                Err(CallError::Ended(ended)) => wasmtime::Result::<u32>::Err(ended.into()),
            }
        })?;
    )*};
    (@do $call:ident $name:ident($($argument:ident),*)) => { $call.$name($($argument),*) };
    (@do $call:ident $name:ident($($argument:ident),*) $answer:expr) => {{ let _ = (&mut $call, $($argument),*); $answer }};
}

/// Defines all of WASI's functions in `linker`.
pub fn add_imports(linker: &mut Linker<Instance>) -> wasmtime::Result<()> {
    define_imports! { linker:
        args_get(pointers: u32, text: u32);
        args_sizes_get(count: u32, size: u32);
        environ_get(pointers: u32, text: u32);
        environ_sizes_get(count: u32, size: u32);
        clock_res_get(clock: u32, out: u32);
        clock_time_get(clock: u32, precision: u64, out: u32);
        fd_advise(fd: u32, offset: u64, length: u64, advice: u32) = Ok(());
        fd_allocate(fd: u32, offset: u64, length: u64) = Err(Errno::NOTSUP.into());
        fd_close(fd: u32);
        fd_datasync(fd: u32);
        fd_fdstat_get(fd: u32, out: u32);
        fd_fdstat_set_flags(fd: u32, flags: u32);
        fd_fdstat_set_rights(fd: u32, base: u64, inherited: u64) = Err(Errno::NOTSUP.into());
        fd_filestat_get(fd: u32, out: u32);
        fd_filestat_set_size(fd: u32, size: u64);
        fd_filestat_set_times(fd: u32, accessed: u64, modified: u64, which: u32);
        fd_pread(fd: u32, iovecs: u32, count: u32, offset: u64, out: u32);
        fd_prestat_get(fd: u32, out: u32);
        fd_prestat_dir_name(fd: u32, at: u32, length: u32);
        fd_pwrite(fd: u32, iovecs: u32, count: u32, offset: u64, out: u32);
        fd_read(fd: u32, iovecs: u32, count: u32, out: u32);
        fd_readdir(fd: u32, at: u32, length: u32, cookie: u64, out: u32);
        fd_renumber(from: u32, to: u32);
        fd_seek(fd: u32, offset: i64, whence: u32, out: u32);
        fd_sync(fd: u32);
        fd_tell(fd: u32, out: u32);
        fd_write(fd: u32, iovecs: u32, count: u32, out: u32);
        path_create_directory(fd: u32, at: u32, length: u32);
        path_filestat_get(fd: u32, lookup: u32, at: u32, length: u32, out: u32);
        path_filestat_set_times(fd: u32, lookup: u32, at: u32, length: u32, accessed: u64, modified: u64, which: u32);
        path_link(fd: u32, lookup: u32, at: u32, length: u32, to_fd: u32, to_at: u32, to_length: u32);
        path_open(fd: u32, lookup: u32, at: u32, length: u32, how: u32, rights: u64, inherited: u64, flags: u32, out: u32);
        path_readlink(fd: u32, at: u32, length: u32, room_at: u32, room: u32, out: u32);
        path_remove_directory(fd: u32, at: u32, length: u32);
        path_rename(fd: u32, at: u32, length: u32, to_fd: u32, to_at: u32, to_length: u32);
        path_symlink(target_at: u32, target_length: u32, fd: u32, at: u32, length: u32);
        path_unlink_file(fd: u32, at: u32, length: u32);
        poll_oneoff(subscriptions: u32, events: u32, count: u32, out: u32);
        proc_raise(signal: u32) = Err(Errno::NOTSUP.into());
        random_get(at: u32, length: u32);
        sched_yield() = Ok(());
        sock_accept(fd: u32, flags: u32, out: u32) = Err(Errno::NOTSOCK.into());
        sock_recv(fd: u32, iovecs: u32, count: u32, flags: u32, out: u32, out_flags: u32) = Err(Errno::NOTSOCK.into());
        sock_send(fd: u32, iovecs: u32, count: u32, flags: u32, out: u32) = Err(Errno::NOTSOCK.into());
        sock_shutdown(fd: u32, how: u32) = Err(Errno::NOTSOCK.into());
    }
    linker.func_wrap(WASI, "proc_exit", |code: i32| wasmtime::Result::<()>::Err(I32Exit(code).into()))?;
    Ok(())
}
