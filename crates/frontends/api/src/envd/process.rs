//! The service `process.Process`: commands and terminals.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use gabion_base::ErrorKind;
use gabion_engine::images::furnish::HOME;
use gabion_engine::{CommandStatus, SupervisorReply, SupervisorRequest, Task};
use gabion_guest::protocol::{BULK_INPUT_CHUNK, Control, Stdio, Terminal, WindowSize, Work};
use gabion_http::{Empty, Failure, Outcome, Reply, Request, Response};
use gabion_store::StoredPath;
use hyper::StatusCode;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::feed::{self, ProcessEvent, ProcessMessage};
use super::refusal;
use super::rpc::{self, Messages};
use crate::served::ServedSandbox;
use crate::server::feeds::{FeedId, Listener};

/// The list of all commands has to fit in one frame, so a longer label loses its variables and the ends of its
/// arguments.
const MAX_LABEL_SIZE: usize = 8 * 1024;
/// The limit on the size of a command's arguments and variables together.
const MAX_COMMAND_SIZE: usize = 1 << 20;
const MAX_TAG_LENGTH: usize = 256;
const DELETE_KEY: u8 = 0x7f;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProcessConfig {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

impl ProcessConfig {
    fn argv(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.cmd).chain(&self.args)
    }
}

/// What the supervisor keeps with a command, as JSON, so that the server can list it later.
#[derive(Serialize, Deserialize)]
struct Label {
    config: ProcessConfig,
    tag: Option<String>,
}

#[derive(Serialize)]
struct ProcessList {
    processes: Vec<ProcessInfo>,
}

#[derive(Serialize)]
struct ProcessInfo {
    pid: u32,
    config: ProcessConfig,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StartRequest {
    process: ProcessConfig,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PtySize {
    cols: u16,
    rows: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

/// The request of any method that acts on a running command, with the fields of them all.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ControlRequest {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Pty>,
}

/// A message in the client's stream of `StreamInput`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct InputMessage {
    start: Option<ControlRequest>,
    data: Option<ControlRequest>,
    #[serde(rename = "keepalive")]
    _keepalive: Value,
}

impl From<Pty> for WindowSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

fn encode_label(mut config: ProcessConfig, tag: Option<String>) -> String {
    let whole = json!({ "config": config, "tag": tag }).to_string();
    if whole.len() <= MAX_LABEL_SIZE {
        return whole;
    }
    config.envs.clear();
    config.args.truncate(4);
    for word in config.args.iter_mut().chain([&mut config.cmd]).chain(&mut config.cwd) {
        word.truncate(word.floor_char_boundary(170));
    }
    json!({ "config": config, "tag": tag }).to_string()
}

/// Parses a command's label. A command from `gabion exec` has none, so one is made from its arguments.
fn label_of(command: &CommandStatus) -> Option<Label> {
    let Some(label) = &command.label else {
        let (cmd, args) = command.argv.split_first()?;
        return Some(Label {
            config: ProcessConfig { cmd: cmd.clone(), args: args.to_vec(), ..ProcessConfig::default() },
            tag: None,
        });
    };
    serde_json::from_str(label).ok()
}

fn no_such_command() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "the sandbox has no such command running")
}

impl ServedSandbox {
    pub(super) async fn commands(&self) -> Outcome<Vec<CommandStatus>> {
        match self.ask(&SupervisorRequest::Commands, refusal).await? {
            (_, SupervisorReply::Commands(all)) => Ok(all),
            _ => Ok(Vec::new()),
        }
    }

    /// Returns the latest command that matches. A command that ended with nobody listening can still be found.
    async fn select(&self, Selector { pid, tag }: &Selector) -> Outcome<CommandStatus> {
        let fits = |command: &CommandStatus| {
            label_of(command)
                .is_some_and(|label| *pid == Some(command.pid) || (tag.is_some() && label.tag == *tag))
        };
        self.commands().await?.into_iter().rfind(fits).ok_or_else(no_such_command)
    }

    async fn running(&self, selector: &Selector) -> Outcome<CommandStatus> {
        let command = self.select(selector).await?;
        if command.code.is_some() {
            return Err(no_such_command());
        }
        Ok(command)
    }

    async fn send_control(&self, command: &CommandStatus, control: Control) -> Outcome<()> {
        let refused = |error: gabion_base::Error| match error.kind {
            ErrorKind::CommandEnded => no_such_command(),
            ErrorKind::InputClosed => Failure::new(
                StatusCode::PRECONDITION_FAILED,
                format!("{}; start it with stdin enabled", error.message),
            ),
            _ => refusal(gabion_base::Error { fix: None, ..error }),
        };
        self.ask(&SupervisorRequest::Steer(command.id, control), refused).await.map(drop)
    }

    async fn send_input(&self, command: &CommandStatus, input: Input) -> Outcome<()> {
        let (text, control): (_, fn(Vec<u8>) -> Control) = match (input, command.has_terminal) {
            (Input { stdin: Some(text), pty: None }, false) => (text, Control::Input),
            (Input { stdin: None, pty: Some(text) }, true) => (text, Control::Keys),
            (_, true) => {
                return Err(Failure::invalid("the command has a terminal, so its input must be `pty`"));
            }
            (_, false) => {
                return Err(Failure::invalid("the command has no terminal, so its input must be `stdin`"));
            }
        };
        let bytes = STANDARD_PAD_INDIFFERENT.decode(text.replace('-', "+").replace('_', "/"));
        for chunk in bytes.map_err(|_| Failure::invalid("the input is not base64"))?.chunks(BULK_INPUT_CHUNK)
        {
            self.send_control(command, control(chunk.to_vec())).await?;
        }
        Ok(())
    }

    fn feed_id(&self, command: u32) -> FeedId {
        FeedId { command, generation: self.stored.record.generation }
    }
}

pub(super) async fn answer(
    served: ServedSandbox,
    user: Option<String>,
    method: &str,
    request: &mut Request,
) -> Outcome<Response> {
    match method {
        "Start" => return start(served, user, request).await,
        "Connect" => return connect(served, request).await,
        "StreamInput" => return stream_input(&served, request).await,
        "List" => return list(&served).await,
        "SendInput" | "SendSignal" | "CloseStdin" | "Update" => {}
        _ => return Err(Failure::no_route(&request.head.method, request.head.uri.path())),
    }
    let ControlRequest { process, input, signal, pty } = rpc::message(request).await?;
    let command = served.running(&process).await?;
    match (method, pty, command.has_terminal) {
        ("SendInput", ..) => served.send_input(&command, input).await?,
        ("SendSignal", ..) => send_signal(&served, &command, &signal).await?,
        ("CloseStdin", _, false) => served.send_control(&command, Control::Input(Vec::new())).await?,
        ("CloseStdin", ..) => return Err(Failure::invalid("the command has a terminal; send it Ctrl-D")),
        (_, Some(pty), true) => served.send_control(&command, Control::Resize(pty.into())).await?,
        _ => {
            return Err(Failure::invalid(
                "only a command with a terminal can be updated, and only with a size",
            ));
        }
    }
    Ok(Reply::ok(Empty {}).into())
}

async fn list(served: &ServedSandbox) -> Outcome<Response> {
    let running =
        served.commands().await?.into_iter().filter(|command| command.code.is_none() && command.pid > 0);
    let describe = |command| {
        label_of(&command).map(|Label { config, tag }| ProcessInfo { pid: command.pid, config, tag })
    };
    Ok(Reply::ok(ProcessList { processes: running.filter_map(describe).collect() }).into())
}

async fn send_signal(served: &ServedSandbox, command: &CommandStatus, signal: &Value) -> Outcome<()> {
    let is_requested = |known: &Signal| *signal == format!("SIGNAL_{known}") || *signal == *known as i32;
    let signal = [Signal::SIGKILL, Signal::SIGTERM].into_iter().find(is_requested);
    let signal =
        signal.ok_or_else(|| Failure::unsupported("any signal but SIGNAL_SIGKILL and SIGNAL_SIGTERM"))?;
    served.send_control(command, Control::Signal { number: signal as i32, whole_group: true }).await?;
    if signal != Signal::SIGKILL {
        return Ok(());
    }
    // Wait for the command to end, so that the next call no longer finds it.
    for attempt in 0..10 {
        if !served.commands().await?.iter().any(|other| other.id == command.id && other.code.is_none()) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(1 << attempt)).await;
    }
    Ok(())
}

async fn stream_input(served: &ServedSandbox, request: &mut Request) -> Outcome<Response> {
    let mut messages = Messages::default();
    let mut command = None;
    while let Some(InputMessage { start, data, .. }) = messages.next(request).await? {
        if let Some(start) = start {
            command = Some(served.running(&start.process).await?);
        }
        if let Some(data) = data {
            served
                .send_input(
                    command.as_ref().ok_or_else(|| Failure::invalid("`start` must come first"))?,
                    data.input,
                )
                .await?;
        }
    }
    Ok(rpc::empty_stream())
}

fn event_stream(request: &Request, pid: u32) -> Outcome<(Listener, Response)> {
    rpc::stream(
        request,
        ProcessMessage { event: ProcessEvent::Start { pid } },
        ProcessMessage { event: ProcessEvent::Keepalive {} },
    )
}

fn check_command(process: &ProcessConfig, tag: Option<&str>) -> Outcome<()> {
    let texts = || {
        let variables = process.envs.iter().flat_map(|(name, value)| [name, value]);
        process.argv().chain(variables).chain(&process.cwd)
    };
    if process.cmd.is_empty()
        || texts().any(|text| text.contains('\0'))
        || process.envs.keys().any(|name| name.is_empty() || name.contains('='))
    {
        return Err(Failure::invalid("the command is empty, has a NUL in it, or names a variable badly"));
    }
    if texts().map(|text| text.len() + 16).sum::<usize>() > MAX_COMMAND_SIZE
        || tag.is_some_and(|tag| tag.len() > MAX_TAG_LENGTH)
    {
        return Err(Failure::invalid(
            "the command is over 1 MiB with its variables, or its tag over 256 bytes",
        ));
    }
    Ok(())
}

fn make_task(
    served: &ServedSandbox,
    user: Option<String>,
    StartRequest { process, pty, tag, .. }: StartRequest,
) -> Outcome<Task> {
    check_command(&process, tag.as_deref())?;
    // If the template sets a working directory, all users start there. Otherwise each starts in their home.
    let is_at_home = served.stored.record.image.as_ref().and_then(|base| base.directory.as_deref())
        == Some(Path::new(HOME));
    let directory = match process.cwd.as_deref().filter(|cwd| !cwd.is_empty()).map(Path::new) {
        Some(cwd) => Some(Path::new("~").join(cwd.strip_prefix("~").unwrap_or(cwd))),
        None => (is_at_home && user.is_some()).then(|| "~".into()),
    };
    let terminal = pty.map(|pty| Terminal {
        streams: [true; 3],
        size: pty.into(),
        erase: DELETE_KEY,
        utf8: true,
        shared: false,
    });
    Ok(Task {
        work: Work::Program(process.argv().map(Into::into).collect()),
        environment: process.envs.iter().map(|(name, value)| format!("{name}={value}").into()).collect(),
        directory: directory.map(StoredPath),
        stdio: Stdio { terminal, merged: false },
        is_input_null: false,
        timeout: None,
        user,
        is_detached: false,
        label: Some(encode_label(process, tag)),
    })
}

async fn start(served: ServedSandbox, user: Option<String>, request: &mut Request) -> Outcome<Response> {
    let start: StartRequest = rpc::only_message(request).await?;
    let has_terminal = start.pty.is_some();
    let has_input = start.stdin != Some(false);
    let timeout = Some(rpc::timeout(request)?.unwrap_or_default());
    let task = Task { timeout, is_input_null: !has_input, ..make_task(&served, user, start)? };
    let (mut link, SupervisorReply::Started(started)) =
        served.ask(&SupervisorRequest::Run { task, may_be_stale: false }, refusal).await?
    else {
        return Err(Failure::gone());
    };
    if !has_input && !has_terminal {
        link.post(&Control::Input(Vec::new()));
    }
    let pid = loop {
        match link.receive().await.ok_or_else(Failure::gone)? {
            SupervisorReply::Spawned(pid) => break pid,
            SupervisorReply::Finished(summary) => {
                return Err(summary.error.map_or_else(rpc::timed_out, refusal));
            }
            _ => {}
        }
    };
    let (listener, response) = event_stream(request, pid)?;
    let id = served.feed_id(started.command);
    let is_first = served.entry.feeds.join(id, listener)?;
    if is_first {
        tokio::spawn(feed::pump(served.entry, id, link, has_terminal));
    }
    Ok(response)
}

async fn connect(served: ServedSandbox, request: &mut Request) -> Outcome<Response> {
    let command = served.select(&rpc::only_message::<ControlRequest>(request).await?.process).await?;
    let (listener, response) = event_stream(request, command.pid)?;
    let id = served.feed_id(command.id);
    let is_first = served.entry.feeds.join(id, listener)?;
    if is_first {
        tokio::spawn(async move {
            match served.ask(&SupervisorRequest::Attach(command.id), |_| no_such_command()).await {
                Ok((link, _)) => feed::pump(served.entry, id, link, command.has_terminal).await,
                Err(failure) => served.entry.feeds.end(id, vec![rpc::last_frame(Err(&failure))]).await,
            }
        });
    }
    Ok(response)
}
