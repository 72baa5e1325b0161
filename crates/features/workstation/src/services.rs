//! Starts a workstation's services, and finds their addresses. They share one port, and each path starts with a token.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use gabion_base::{Context, Error, Result, text};
use gabion_guest::calls::{Action, Call};
use gabion_guest::protocol::{Control, Report, Stdio, Work};
use gabion_policy::{Key, Publish};
use gabion_store::Store;
use serde::Serialize;

use super::PROGRAM_DIRECTORY;
use gabion_sandbox::config::{Extensions, SandboxOptions};
use gabion_sandbox::messages::{Summary, SupervisorReply, Task};
use gabion_sandbox::sandboxes::StoredSandbox;

/// The port on which `door.mjs` listens inside the sandbox.
const PORT: u16 = 7421;
const TOKEN_FILE: &str = "/dev/shm/workstation/token";
const TOKEN_LENGTH: usize = 32;
/// This is longer than `service.mjs` waits, so that the script can say why a service did not start.
const TIMEOUT: Duration = Duration::from_secs(150);
const MAX_OUTPUT: usize = 4096;

/// The name of a workstation's sandbox, and the URLs of its services on the host.
#[derive(Serialize)]
pub struct Addresses {
    pub name: String,
    pub devtools: String,
    pub jupyter: String,
    pub editor: String,
}

/// Returns the host's port on which [`PORT`] is published.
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
        let host_port = find_free_port().cannot("find a free port on loopback")?;
        options.flags.push((Key::Publish, Publish { host_port, port: PORT }.to_string()));
    }
    Ok(())
}

fn find_free_port() -> std::io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok(listener.local_addr()?.port())
}

/// Starts the services in the running sandbox `name`. Services that are running already stay as they are.
pub fn start_services(store: &Store, extensions: &'static dyn Extensions, name: &str) -> Result<Addresses> {
    let mut stored = StoredSandbox::open(store, name)?;
    let status = stored.status()?.ok_or_else(|| stored.not_running())?;
    let port = host_port(status.publish.iter()).ok_or_else(|| {
        Error::new(format!("{name} does not publish a workstation's port")).fix(format!(
            "choose another name, or copy it: gabion snapshot {name} SNAP; gabion workstation --snapshot SNAP"
        ))
    })?;
    let words =
        ["/usr/local/bin/node".to_owned(), format!("{PROGRAM_DIRECTORY}/start.mjs"), PORT.to_string()];
    let work = Work::Program(words.map(OsString::from).into());
    let (summary, output) = run_to_end(&mut stored, extensions, work)?;
    if summary.code != 0 {
        return Err(describe_failure(name, summary, &output));
    }
    let token = read_token(&mut stored, extensions)?;
    let prefix = format!("127.0.0.1:{port}/{token}");
    Ok(Addresses {
        name: name.to_owned(),
        devtools: format!("ws://{prefix}/devtools"),
        jupyter: format!("http://{prefix}/jupyter/lab"),
        editor: format!("http://{prefix}/editor/"),
    })
}

fn describe_failure(name: &str, summary: Summary, output: &[u8]) -> Error {
    let need = if summary.limits_hit.is_empty() {
        "the image of `gabion prepare workstation`, or one built on that"
    } else {
        "a higher limit"
    };
    let mut reasons: Vec<String> = summary.limits_hit.into_iter().map(|(_, message)| message).collect();
    if let Some(error) = summary.error {
        reasons.push(error.message);
    }
    let output = text::escape(output.trim_ascii());
    if !output.is_empty() {
        reasons.push(output);
    }
    Error::new(format!("the services of {name} did not start: {}", reasons.join("; ")))
        .fix(format!("it needs {need}; to remove it: gabion rm --force {name}"))
}

/// Reads the token with a file call, since what a program prints would go into the audit log.
fn read_token(stored: &mut StoredSandbox, extensions: &'static dyn Extensions) -> Result<String> {
    let call = Call { path: TOKEN_FILE.to_owned(), action: Action::Read };
    let (_, reply) = run_to_end(stored, extensions, Work::Call(call))?;
    // The file's bytes are at the end of the reply.
    if let Some(token) = reply.last_chunk::<TOKEN_LENGTH>()
        && token.iter().all(u8::is_ascii_hexdigit)
    {
        return Ok(text::lossy(token));
    }
    let name = &stored.sandbox.name;
    Err(Error::new(format!("{TOKEN_FILE} in {name} is not a token"))
        .fix(format!("get a new one: gabion stop {name}; gabion workstation --name {name}")))
}

/// Runs a job in the sandbox, and returns its summary and the first [`MAX_OUTPUT`] bytes of its output.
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
    let mut channel = stored.run(extensions, task, |_| ())?.0;
    let mut output = Vec::new();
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
