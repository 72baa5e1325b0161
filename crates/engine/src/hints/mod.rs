//! Works out which walls a command has met, and which flags would let it through.
//!
//! The supervisor collects [`Clues`], and this module compares them with what the host has. A hint therefore tells
//! something of the host, and is only for the user. Only the command line asks for hints, after the command has ended.
//!
//! A command chooses its own output, and a project its manifests. So they only ever name what to look at: `host` decides
//! what may be advised, and no sentence of theirs is repeated.

mod host;
mod manifests;
mod output;
mod packages;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gabion_base::text;
use gabion_policy::paths::{is_within, normalize};
use gabion_policy::{Isolation, Key};
use gabion_sandbox::messages::{Blocked, Clues, Summary};
use gabion_view::HideReason;
use nix::sys::signal::Signal;

use host::Host;
use output::Output;

/// Something that was in a command's way.
#[derive(Debug, PartialEq, Eq)]
pub enum Hint {
    /// The host has this path, and the sandbox does not. With `is_mountable`, sharing it can be advised.
    Unshared { path: PathBuf, is_mountable: bool },
    /// The host has this path, which may be a secret. No flag is advised.
    UnsharedSecret(PathBuf),
    /// The host has a socket at this path.
    Socket(PathBuf),
    /// The path is hidden. With `is_showable`, it is one file of the project.
    Hidden { path: PathBuf, reason: HideReason, is_showable: bool },
    /// The command has tried to write to a read-only mount. The flag's value would make that copy-on-write.
    ReadOnlyMount { path: PathBuf, mount: Option<String> },
    /// A manifest of the project depends on this path outside it. `mount` is the value of the flag that shares it.
    Dependency { manifest: &'static str, path: PathBuf, mount: Option<String> },
    /// The project belongs to a package manager's workspace at `root`. `directory` is where the command ran, from there.
    Workspace { tool: &'static str, root: PathBuf, directory: PathBuf },
    /// The host has a listener on this port of its loopback.
    HostPort(u16),
    /// A system call was refused. Root in a microVM could make it, which takes the parts that are true here.
    ForbiddenCall { call: &'static str, needs_microvm: bool, needs_image: bool },
    /// A browser could not set up its own sandbox.
    BrowserSandbox,
    /// The command wanted to be root, and has no image.
    NeedsRoot,
}

impl Hint {
    /// Returns the setting that gives the command what it lacked, if that is one setting and shows no secret.
    pub fn setting(&self) -> Option<(Key, String)> {
        match self {
            Self::Unshared { path, is_mountable: true } => Some((Key::Mount, path.to_str()?.to_owned())),
            Self::ReadOnlyMount { mount, .. } | Self::Dependency { mount, .. } => {
                Some((Key::Mount, mount.clone()?))
            }
            Self::HostPort(port) => Some((Key::HostPort, port.to_string())),
            _ => None,
        }
    }

    /// Returns the directory or file that following the hint would share.
    fn shared_path(&self) -> Option<&Path> {
        match self {
            Self::Unshared { path, is_mountable: true }
            | Self::Dependency { path, mount: Some(_), .. }
            | Self::Workspace { root: path, .. } => Some(path),
            _ => None,
        }
    }
}

/// All that a traced command has looked for and the host has.
pub struct TraceReport<'a> {
    pub hints: Vec<Hint>,
    pub blocked: &'a [Blocked],
    /// Whether the command has looked for more paths than a trace keeps.
    pub is_cut_short: bool,
    /// The home directory, for which a settings file can write `~`.
    pub home: &'a Path,
}

/// Returns what may explain the failure of a command. It leaves out what [`for_trace`] has.
pub fn for_failure(summary: &Summary) -> Vec<Hint> {
    let Some(clues) = &summary.clues else { return Vec::new() };
    if summary.code == 0 || summary.signal == Some(Signal::SIGINT as u8) {
        return Vec::new();
    }
    let output = Output::new(&clues.output, summary.error.as_ref());
    let host = Host::new(&clues.outline);
    let privilege = privilege_hint(clues, &output);
    // A program that wants root also misses the host's system files, and sharing those would not help it.
    if privilege == Some(Hint::NeedsRoot) {
        return vec![Hint::NeedsRoot];
    }
    let mut hints = Vec::new();
    if clues.trace.is_none() {
        hints = packages::hints(clues, &host, &output);
        add_paths(&mut hints, clues, &host, output.missing_paths());
        if output.has_refused_connection() {
            let mut ports = output.refused_ports();
            ports.extend(&clues.tried_ports);
            hints.extend(host_ports(clues, &ports));
        }
    }
    for word in output.read_only_paths() {
        if let Some(hint) = path_on_host(clues, word).and_then(|path| host.explain_read_only(&path))
            && !hints.contains(&hint)
        {
            hints.push(hint);
        }
    }
    hints.extend(privilege);
    hints
}

/// Returns what a command has looked for, if it was traced.
pub fn for_trace(summary: &Summary) -> Option<TraceReport<'_>> {
    let clues = summary.clues.as_deref()?;
    let trace = clues.trace.as_ref()?;
    let host = Host::new(&clues.outline);
    let mut hints = packages::hints(clues, &host, &Output::new(&clues.output, None));
    // A trace begins when the first program runs, so only Gabion's own error tells of that program being missing.
    let error = Output::new(&[], summary.error.as_ref());
    let traced = trace.missing_paths.iter().map(PathBuf::as_path);
    add_paths(&mut hints, clues, &host, traced.chain(error.missing_paths()));
    hints.extend(host_ports(clues, &clues.tried_ports));
    Some(TraceReport {
        hints,
        blocked: &trace.blocked,
        is_cut_short: trace.is_cut_short,
        home: &clues.outline.home,
    })
}

/// Returns the path of the host that the command means by `inside`, which may be relative.
fn path_on_host(clues: &Clues, inside: &Path) -> Option<PathBuf> {
    let absolute = match inside.strip_prefix("~") {
        Ok(rest) => clues.outline.home.join(rest),
        Err(_) => clues.directory.join(inside),
    };
    clues.outline.path_on_host(&normalize(&absolute))
}

/// Adds a hint for each of `paths` that the host has and the sandbox lacks, unless another hint shares it anyway.
fn add_paths<'a>(
    hints: &mut Vec<Hint>,
    clues: &Clues,
    host: &Host<'_>,
    paths: impl IntoIterator<Item = &'a Path>,
) {
    // In this order a directory comes before what is in it.
    let paths: BTreeSet<PathBuf> = paths.into_iter().filter_map(|path| path_on_host(clues, path)).collect();
    for path in paths {
        let Some(hint) = host.explain_missing(&path) else { continue };
        let is_shared_anyway = match &hint {
            Hint::Unshared { path, .. } => {
                hints.iter().filter_map(Hint::shared_path).any(|shared| is_within(path, shared))
            }
            _ => false,
        };
        if !is_shared_anyway && !hints.contains(&hint) {
            hints.push(hint);
        }
    }
}

/// Returns a hint for each of `ports` on which the host listens, and which does not lead there yet.
fn host_ports(clues: &Clues, ports: &BTreeSet<u16>) -> Vec<Hint> {
    if ports.is_empty() {
        return Vec::new();
    }
    let listening = gabion_guest::ports::listening_ports();
    let closed = ports.intersection(&listening).filter(|port| !clues.ports_in_use.contains(port));
    closed.map(|port| Hint::HostPort(*port)).collect()
}

/// Returns the hint for a command that wanted more power than a sandbox's processes have.
fn privilege_hint(clues: &Clues, output: &Output) -> Option<Hint> {
    if !clues.isolation.capabilities().linux_programs {
        return None;
    }
    // A browser also complains of the calls that it could not make, and has a way to do without them.
    if output.has_failed_browser_sandbox() {
        return Some(Hint::BrowserSandbox);
    }
    let needs_image = !clues.outline.has_image;
    let needs_microvm = clues.isolation != Isolation::Microvm;
    if let Some(call) = output.forbidden_call()
        && (needs_image || needs_microvm)
    {
        return Some(Hint::ForbiddenCall { call, needs_microvm, needs_image });
    }
    if needs_image && output.wants_root() { Some(Hint::NeedsRoot) } else { None }
}

/// Returns `path` as text, if a flag can name it as it is shown. A colon would end a mount's source.
fn nameable(path: &Path) -> Option<&str> {
    path.to_str().filter(|name| !name.contains(':') && !name.contains(text::is_unsafe))
}
