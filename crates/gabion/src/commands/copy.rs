//! `cp`: copies files into or out of a sandbox, as a stream to or from a task that runs inside.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use gabion_base::channel::Channel;
use gabion_base::transfer::{self, Sender};
use gabion_base::{Context, Error, Result, text, tree};
use gabion_engine::EXTENSIONS;
use gabion_engine::remains;
use gabion_engine::sandboxes::{State, StoredSandbox};
use gabion_engine::{Summary, SupervisorReply, Task};
use gabion_guest::protocol::{BULK_INPUT_CHUNK, Control, Report, Stdio, Work};
use gabion_policy::paths::{below, normalize};
use gabion_store::Store;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::{current_directory, prepare_to_read_sandboxes};
use crate::arguments;
use crate::say;

/// An argument of the form `NAME:PATH`.
struct SandboxPath<'a> {
    name: &'a str,
    path: PathBuf,
}

impl<'a> SandboxPath<'a> {
    /// Returns `None` for a path of the host. `./a:b` is one, since `./a` is no valid name.
    fn parse(argument: &'a OsStr) -> Option<Self> {
        let bytes = argument.as_bytes();
        let colon = bytes.iter().position(|byte| *byte == b':')?;
        let name = std::str::from_utf8(&bytes[..colon]).ok()?;
        gabion_store::check_name(name).ok()?;
        let path = &bytes[colon + 1..];
        Some(Self { name, path: if path.is_empty() { ".".into() } else { OsStr::from_bytes(path).into() } })
    }
}

pub fn copy(store: &Store, arguments: &arguments::Cp) -> Result<()> {
    let source = Path::new(&arguments.source);
    let destination = Path::new(&arguments.destination);
    match (SandboxPath::parse(&arguments.source), SandboxPath::parse(&arguments.destination)) {
        (None, Some(SandboxPath { name, path })) => {
            with_running_sandbox(store, name, |stored| copy_in(stored, source, path))
        }
        (Some(inside), None) => copy_out_or_from_remains(store, &inside, source, destination),
        _ => Err(Error::new("exactly one of the two paths must be in a sandbox").fix(
            "write NAME:PATH for that one, and ./PATH for a file of the host that has a colon in its name",
        )),
    }
}

/// Copies out of the sandbox, or if that fails, from what a sandbox of that name has left. `typed` is the whole argument.
fn copy_out_or_from_remains(
    store: &Store,
    source: &SandboxPath<'_>,
    typed: &Path,
    destination: &Path,
) -> Result<()> {
    let name = source.name;
    let copied =
        with_running_sandbox(store, name, |stored| copy_out(stored, source.path.clone(), destination));
    let Err(error) = copied else { return Ok(()) };
    // The sandbox may be gone, or its name may be another's by now.
    let inside = normalize(&source.path);
    match remains::find(store, name, &inside) {
        Some(root) => {
            prepare_to_read_sandboxes(store);
            copy_remains(&root, typed, &inside, destination)
        }
        None if !store.has_sandbox(name) && remains::has_any(store, name) => {
            Err(Error::new(format!("{name} is gone, and has left nothing at {}", text::path(&inside)))
                .fix(format!("name a full path, or take all that it left: gabion cp {name}:/ DIRECTORY")))
        }
        None => Err(error),
    }
}

/// Calls `copy` with the sandbox running. One that was stopped is woken for that, and stopped again.
fn with_running_sandbox(
    store: &Store,
    name: &str,
    copy: impl FnOnce(&mut StoredSandbox) -> Result<()>,
) -> Result<()> {
    let mut stored = StoredSandbox::open(store, name)?;
    let was_stopped = stored.state() == State::Stopped && stored.wake(EXTENSIONS)?;
    let copied = copy(&mut stored);
    if was_stopped {
        let stopped = stored.stop(Duration::ZERO);
        copied?;
        stopped?;
        return Ok(());
    }
    copied
}

/// Copies from what a sandbox left outside its project. The files go through the same stream as a sandbox's do, since its
/// receiver trusts nothing.
fn copy_remains(root: &OwnedFd, typed: &Path, inside: &Path, destination: &Path) -> Result<()> {
    check_destination(destination)?;
    let inner = inside.strip_prefix("/").unwrap_or(inside);
    let (parent, name) = match inner.file_name() {
        Some(_) => tree::open_parent(root, inner).cannot_on("read", inside)?,
        None => (tree::open_dir(root, "").cannot_on("read", inside)?, OsStr::new(".")),
    };
    let name_at_destination =
        if typed.as_os_str().as_bytes().ends_with(b"/.") { None } else { inside.file_name() };
    let open = directory_opener(&current_directory()?)?;
    let (mut reader, mut writer) = io::pipe().cannot("make a pipe")?;
    std::thread::scope(|scope| {
        let sender = scope
            .spawn(move || Sender { out: &mut writer, except: None }.send((parent.as_fd(), name), inside, 0));
        let received = transfer::receive(&mut reader, destination, name_at_destination, &open);
        let has_ended = reader.read(&mut [0]).is_ok_and(|length| length == 0);
        drop(reader);
        let sent = sender.join().unwrap_or(Ok(()));
        // If the stream ended early, the sender's error says why. Otherwise the sender only saw its pipe close.
        if received.is_err() && has_ended { sent.and(received) } else { received }
    })
}

/// Returns a function that opens a directory of the host. A link in the project may be a sandbox's work, so the function
/// follows none that leads out of the project.
fn directory_opener(workspace: &Path) -> Result<impl Fn(&Path) -> io::Result<OwnedFd> + use<>> {
    let current = current_directory()?;
    let workspace = workspace.to_owned();
    Ok(move |path: &Path| {
        let absolute: PathBuf = current.join(path).components().collect();
        let climbs = |inner: &&Path| inner.components().any(|part| part == Component::ParentDir);
        let Some(inner) = below(&absolute, &workspace).filter(|inner| !climbs(inner)) else {
            return Ok(tree::open_root(&absolute)?);
        };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        match rustix::fs::openat2(
            tree::open_root(&workspace)?,
            Path::new(".").join(inner),
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH,
        ) {
            Err(rustix::io::Errno::XDEV) => Err(io::Error::other("a link in the project leads out of it")),
            opened => Ok(opened?),
        }
    })
}

fn copy_in(stored: &mut StoredSandbox, source: &Path, destination: PathBuf) -> Result<()> {
    let (parent, name) =
        transfer::locate(source, &directory_opener(&stored.record.workspace)?).cannot_on("read", source)?;
    tree::stat_entry(&parent, &name).cannot_on("read", source)?;
    let state = rustix::fs::stat(stored.store.path()).cannot("find the state directory")?;
    if std::fs::read_link(tree::proc_path(&parent)).is_ok_and(|real| real.starts_with(stored.store.path())) {
        return Err(Error::new(format!(
            "{} is Gabion's own state, which no sandbox sees",
            text::path(source)
        )));
    }
    let work = Work::Receive(destination, transfer::name_at_destination(source).unwrap_or_default().into());
    let mut task = CopyTask::start(stored, work)?;
    let mut out = BufWriter::with_capacity(BULK_INPUT_CHUNK, &mut task);
    let state_directory = (state.st_dev, state.st_ino);
    let sent =
        Sender { out: &mut out, except: Some(state_directory) }.send((parent.as_fd(), &name), source, 0);
    let sent = sent.and_then(|()| out.flush().cannot_on("copy", source));
    // Dropping the writer itself would try to flush it again after a failure.
    drop(out.into_parts());
    task.finish(sent)
}

fn copy_out(stored: &mut StoredSandbox, source: PathBuf, destination: &Path) -> Result<()> {
    let open = directory_opener(&stored.record.workspace)?;
    let name = transfer::name_at_destination(&source).map(OsStr::to_owned);
    let sandbox_name = &stored.sandbox.name;
    check_destination(destination)
        .map_err(|error| error.fix(format!("to print a file: gabion exec {sandbox_name} -- cat PATH")))?;
    let mut task = CopyTask::start(stored, Work::Send(source))?;
    let received = transfer::receive(&mut task, destination, name.as_deref(), &open);
    task.finish(received)
}

/// Refuses a destination such as `/dev/stdout`. A file is replaced by a rename, which would destroy a device's node.
fn check_destination(destination: &Path) -> Result<()> {
    let is_special = destination.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
    let parent =
        std::path::absolute(destination).ok().and_then(|absolute| absolute.parent()?.canonicalize().ok());
    if is_special || parent.is_some_and(|parent| parent == Path::new("/dev") || parent.starts_with("/proc")) {
        return Err(Error::new(format!("{} is not a file or a directory", text::path(destination))));
    }
    Ok(())
}

/// The sandbox's half of a copy. Writing goes to its standard input, and reading comes from its standard output.
struct CopyTask {
    channel: Channel,
    output: VecDeque<u8>,
    /// Whether the task has read the last chunk, so that the next one may be sent.
    is_input_taken: bool,
    /// The task's summary, once it has ended.
    end: Option<Summary>,
}

impl CopyTask {
    fn start(stored: &mut StoredSandbox, work: Work) -> Result<Self> {
        let task = Task {
            label: None,
            work,
            environment: Vec::new(),
            directory: None,
            stdio: Stdio::default(),
            is_input_null: false,
            // Zero means no timeout.
            timeout: Some(Duration::ZERO),
            user: None,
            is_detached: false,
        };
        let (channel, _started) = stored.run(EXTENSIONS, task, say::warn_about_settings)?;
        Ok(Self { channel, output: VecDeque::new(), is_input_taken: true, end: None })
    }

    fn receive_reply(&mut self) -> io::Result<()> {
        let reply = if self.end.is_none() { self.channel.receive()? } else { None };
        match reply {
            Some(SupervisorReply::Report(Report::Output(stream, data))) => {
                let _ = self.channel.send(&Control::Written(stream, data.len()));
                self.output.extend(data);
            }
            Some(SupervisorReply::Report(Report::InputTaken)) => self.is_input_taken = true,
            Some(SupervisorReply::Finished(summary)) => self.end = Some(summary),
            Some(_) => {}
            None => return Err(io::Error::other("the sandbox's side ended early")),
        }
        Ok(())
    }

    /// Waits for the task's end if the host's half has succeeded. An error in the sandbox is preferred, as it explains any on
    /// this side.
    fn finish(mut self, host_result: Result<()>) -> Result<()> {
        if host_result.is_ok() {
            let _ = self.channel.send(&Control::Input(Vec::new()));
            while self.end.is_none() {
                self.receive_reply().cannot("copy")?;
                self.output.clear();
            }
        }
        match self.end {
            Some(Summary { error: Some(error), name, .. }) => Err(error.at(format!("in {name}"))),
            Some(Summary { code: code @ 1.., limits_hit, .. }) => match limits_hit.into_iter().next() {
                Some((_, message)) => Err(Error::new(message)),
                None => Err(Error::new(format!("the copy was ended with status {code}"))),
            },
            _ => host_result,
        }
    }
}

impl Read for CopyTask {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.is_empty() {
            self.receive_reply()?;
        }
        self.output.read(buffer)
    }
}

impl Write for CopyTask {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while !self.is_input_taken {
            self.receive_reply()?;
        }
        let chunk = &bytes[..bytes.len().min(BULK_INPUT_CHUNK)];
        self.is_input_taken = chunk.is_empty();
        if !chunk.is_empty() {
            self.channel.send(&Control::Input(chunk.to_vec()))?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
