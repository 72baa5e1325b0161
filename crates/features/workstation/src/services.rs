//! Starts a workstation's services, and finds their addresses. All are behind one port, and a token in the path.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use gabion_base::{Context, Error, Result, text};
use gabion_guest::calls::{Action, Call};
use gabion_guest::protocol::{Control, Report, Stdio, Work};
use gabion_policy::{Key, Publish};
use gabion_store::Store;
use serde::Serialize;

use super::PLACE;
use gabion_sandbox::config::{Extensions, SandboxOptions};
use gabion_sandbox::messages::{Summary, SupervisorReply, Task};
use gabion_sandbox::sandboxes::StoredSandbox;

/// Inside, `door.mjs` listens on it.
const PORT: u16 = 7421;
const TOKEN_FILE: &str = "/dev/shm/workstation/token";
const TOKEN_LENGTH: usize = 32;
/// Longer than `service.mjs` waits, so that it can say why.
const TIMEOUT: Duration = Duration::from_secs(150);
const MAX_OUTPUT: usize = 4096;

#[derive(Serialize)]
pub struct Addresses {
    pub name: String,
    pub devtools: String,
    pub jupyter: String,
    pub editor: String,
}

fn host_port<'a>(published: impl Iterator<Item = &'a String>) -> Option<u16> {
    published
        .filter_map(|text| Publish::parse(text).ok())
        .find(|port| port.port == PORT)
        .map(|port| port.host_port)
}

/// Publishes the services on a free port, unless a flag has chosen one.
pub fn add_port(options: &mut SandboxOptions) -> Result<()> {
    let published = options.flags.iter().filter(|(key, _)| *key == Key::Publish).map(|(_, value)| value);
    if host_port(published).is_none() {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let host_port = free.cannot("find a free port on loopback")?.port();
        options.flags.push((Key::Publish, Publish { host_port, port: PORT }.to_string()));
    }
    Ok(())
}

/// In a sandbox that is up. Those that are running stay as they are.
pub fn start_services(store: &Store, extensions: &'static dyn Extensions, name: &str) -> Result<Addresses> {
    let mut stored = StoredSandbox::open(store, name)?;
    let status = stored.status()?.ok_or_else(|| stored.not_running())?;
    let port = host_port(status.publish.iter()).ok_or_else(|| {
        Error::new(format!("{name} does not publish a workstation's port")).fix(format!(
            "choose another name, or copy it: gabion snapshot {name} SNAP; gabion workstation --snapshot SNAP"
        ))
    })?;
    let words = ["/usr/local/bin/node".to_owned(), format!("{PLACE}/start.mjs"), PORT.to_string()];
    let (ended, output) =
        run_to_end(&mut stored, extensions, Work::Program(words.map(OsString::from).into()))?;
    if ended.code != 0 {
        let need = match ended.limits_hit.is_empty() {
            true => "the image of `gabion prepare workstation`, or one built on that",
            false => "a higher limit",
        };
        let limits = ended.limits_hit.into_iter().map(|(_, message)| message);
        let said = Some(text::escape(output.trim_ascii())).filter(|said| !said.is_empty());
        let reasons: Vec<String> = limits.chain(ended.error.map(|error| error.message)).chain(said).collect();
        return Err(Error::new(format!("the services of {name} did not start: {}", reasons.join("; ")))
            .fix(format!("it needs {need}; to remove it: gabion rm --force {name}")));
    }
    let start = format!("127.0.0.1:{port}/{}", token(&mut stored, extensions)?);
    Ok(Addresses {
        name: name.to_owned(),
        devtools: format!("ws://{start}/devtools"),
        jupyter: format!("http://{start}/jupyter/lab"),
        editor: format!("http://{start}/editor/"),
    })
}

/// By a file call, since what a program prints is in the audit log. The file's bytes end the answer.
fn token(stored: &mut StoredSandbox, extensions: &'static dyn Extensions) -> Result<String> {
    let (_, answer) = run_to_end(
        stored,
        extensions,
        Work::Call(Call { path: TOKEN_FILE.to_owned(), action: Action::Read }),
    )?;
    let name = &stored.sandbox.name;
    let token = answer.last_chunk::<TOKEN_LENGTH>().filter(|token| token.iter().all(u8::is_ascii_hexdigit));
    token.map(|token| text::lossy(token)).ok_or_else(|| {
        Error::new(format!("{TOKEN_FILE} in {name} is not a token"))
            .fix(format!("get a new one: gabion stop {name}; gabion workstation --name {name}"))
    })
}

/// With the start of its output.
fn run_to_end(
    stored: &mut StoredSandbox,
    extensions: &'static dyn Extensions,
    work: Work,
) -> Result<(Summary, Vec<u8>)> {
    let task = Task {
        work,
        environment: Vec::new(),
        directory: None,
        stdio: Stdio::default(),
        is_input_null: true,
        timeout: Some(TIMEOUT),
        user: None,
        is_detached: false,
        label: None,
    };
    let (mut channel, mut output) = (stored.run(extensions, task, |_| ())?.0, Vec::new());
    loop {
        match channel.receive().cannot("hear the supervisor")? {
            Some(SupervisorReply::Report(Report::Output(stream, bytes))) => {
                let _ = channel.send(&Control::Written(stream, bytes.len()));
                output.extend(bytes);
                output.truncate(MAX_OUTPUT);
            }
            Some(SupervisorReply::Finished(summary)) => return Ok((summary, output)),
            Some(SupervisorReply::Failed(error)) => return Err(error),
            Some(_) => {}
            None => return Err(stored.not_running()),
        }
    }
}
