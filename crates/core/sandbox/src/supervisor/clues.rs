//! Collects the signs of which wall a command has met. A sandbox cannot make them grow without bound.
//!
//! The supervisor draws no conclusion from them, and never looks at the host because of a path that a sandbox has named.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use gabion_guest::protocol::{Exec, Stream};
use gabion_view::Visibility;

use super::sessions::Session;
use super::state::Supervisor;
use crate::messages::{Clues, Trace};

/// How much is kept of the end of a command's standard error, and how much of the end of its other output.
const MAX_TAIL: usize = 32 << 10;
const MAX_PROGRAMS: usize = 512;
const MAX_PROGRAM_NAME: usize = 32;
const MAX_PORTS: usize = 1024;
/// How many bytes of paths a trace may have.
const MAX_TRACE_BYTES: usize = 1 << 20;
/// How many blocked destinations a trace names.
const MAX_TRACED_DESTINATIONS: usize = 100;

/// What has been collected while one command ran.
#[derive(Default)]
pub(super) struct ClueCollector {
    /// The command's working directory inside.
    pub directory: PathBuf,
    errors: VecDeque<u8>,
    other_output: VecDeque<u8>,
    programs: BTreeSet<String>,
    ports: BTreeSet<u16>,
    missing_paths: BTreeSet<PathBuf>,
    missing_path_bytes: usize,
}

impl ClueCollector {
    pub fn note_output(&mut self, stream: Stream, data: &[u8]) {
        let tail = if stream == Stream::Stderr { &mut self.errors } else { &mut self.other_output };
        let data = &data[data.len().saturating_sub(MAX_TAIL)..];
        tail.drain(..(tail.len() + data.len()).saturating_sub(MAX_TAIL));
        tail.extend(data);
    }

    pub fn note_exec(&mut self, exec: &Exec) {
        if let Some(name) = exec.program.file_name().and_then(|name| name.to_str())
            && name.len() <= MAX_PROGRAM_NAME
            && self.programs.len() < MAX_PROGRAMS
        {
            self.programs.insert(name.to_owned());
        }
    }

    pub fn note_port(&mut self, port: u16) {
        if self.ports.len() < MAX_PORTS {
            self.ports.insert(port);
        }
    }

    fn note_missing_path(&mut self, path: &Path) {
        let length = path.as_os_str().len();
        if self.missing_path_bytes < MAX_TRACE_BYTES && length <= nix::libc::PATH_MAX as usize {
            let is_new = self.missing_paths.insert(path.to_owned());
            if is_new {
                self.missing_path_bytes += length;
            }
        }
    }
}

impl Supervisor<'_> {
    /// Notes a path that a traced process has looked for. One that is missing from a share is missing on the host too.
    pub fn handle_missing_path(&mut self, inside: &Path) {
        let Some(path) = self.outline.path_on_host(inside) else { return };
        if self.outline.visibility(&path) == Visibility::Shown {
            return;
        }
        for session in self.sessions.unconcluded_mut() {
            session.clues.note_missing_path(inside);
        }
    }

    /// Takes the clues for the summary of a command that has failed, or was traced.
    ///
    /// They describe the host. So a sandbox whose summaries go to a parent or to a client of the server has none.
    pub fn take_clues(&self, session: &mut Session, exit_code: u8) -> Option<Box<Clues>> {
        let config = &self.run.config;
        let collected = std::mem::take(&mut session.clues);
        let is_wanted = exit_code != 0 || config.is_traced();
        if !is_wanted || !config.is_users_own() || !session.is_program() || !self.guest.is_ready {
            return None;
        }
        let mut trace = None;
        if config.is_traced() {
            trace = Some(Trace {
                missing_paths: collected.missing_paths.into_iter().collect(),
                is_cut_short: collected.missing_path_bytes >= MAX_TRACE_BYTES,
                blocked: self.describe_first_blocked(&session.refusals, MAX_TRACED_DESTINATIONS),
            });
        }
        let policy = self.network.gateway.policy();
        let mut ports_in_use: Vec<u16> = policy.loopback_ports().into_iter().map(|(_, port)| port).collect();
        ports_in_use.extend(config.settings.publish.iter().map(|published| published.host_port));
        let mut output = Vec::from(collected.errors);
        output.push(b'\n');
        output.extend(collected.other_output);
        Some(Box::new(Clues {
            outline: self.outline.clone(),
            isolation: config.isolation(),
            directory: collected.directory,
            output,
            programs: collected.programs,
            tried_ports: collected.ports,
            ports_in_use,
            trace,
        }))
    }
}
