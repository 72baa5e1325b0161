//! What each tool does. A tool either asks the [`Backend`] to act on a sandbox as a whole, or works inside one through a
//! [`SandboxClient`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use gabion_audit::{EVENT_TYPES, Reader};
use gabion_base::text::{self, count};
use gabion_base::{Context, Error, Result};
use gabion_engine::{Resource, Summary, Task};
use gabion_guest::protocol::{Stdio, Work};
use gabion_mcp_protocol::excerpt::{self, Excerpt, MAX_REPLY_SIZE};
use gabion_mcp_protocol::http::{self, Response};
use gabion_mcp_protocol::{Handler, Reply, ToolOutput, Toolbox};
use gabion_policy::WorkspaceMode;
use gabion_store::StoredPath;
use hyper::http::request::Parts;
use serde_json::{Value, json};

use crate::backend::{Backend, SandboxAction};
use crate::catalogue::{Call, Language, ToolOptions};
use crate::client::{JobOutput, MAX_FILE_SIZE, SandboxClient, default_task};

/// The limit on a command or a program's source. It is passed as one argument, which Linux limits to 128 KiB (execve(2)).
const MAX_SOURCE_LENGTH: usize = 100_000;
const BROWSER_TIMEOUT: Duration = Duration::from_secs(120);

/// The tools that let a model work in sandboxes.
pub(crate) struct Tools {
    pub backend: Arc<dyn Backend>,
    pub tool_options: ToolOptions,
}

/// Answers one request of MCP's HTTP transport, whose whole body has been read.
pub async fn answer_http(
    backend: Arc<dyn Backend>,
    tool_options: ToolOptions,
    head: Parts,
    body: Vec<u8>,
) -> Response {
    http::answer(Handler::new(Tools { backend, tool_options }), head, body).await
}

impl Toolbox for Tools {
    fn instructions(&self) -> String {
        let ToolOptions { settings, may_apply, user_sandboxes, .. } = &self.tool_options;
        let mut allowed: Vec<String> = settings.allow.iter().map(ToString::to_string).collect();
        allowed.extend(settings.secrets.iter().map(|secret| secret.rule().to_string()));
        let network = if allowed.is_empty() {
            "no network".to_owned()
        } else {
            format!("a network of only {}", allowed.join(", "))
        };
        let files = match settings.workspace_mode.unwrap_or_default() {
            WorkspaceMode::None => "It has none of the user's files.",
            WorkspaceMode::ReadOnly => "It starts in the user's project, which it can only read.",
            WorkspaceMode::Live => "It starts in the user's project, and its writes there are real.",
            _ if *may_apply => {
                "It starts in a copy of the user's project. Its changes reach the real one only by apply."
            }
            _ => {
                "It starts in a copy of the user's project. Only the user can bring its changes over, with: gabion apply NAME"
            }
        };
        let first = match user_sandboxes.join(", ").as_str() {
            "" => "Call create_sandbox first, and give its name to the other tools.".to_owned(),
            names => format!(
                "The user has set up these sandboxes, whose names the tools take: {names}. create_sandbox makes others."
            ),
        };
        format!("{first} A new sandbox has {network}. {files}")
    }

    fn list(&self) -> Reply<'_, Value> {
        Box::pin(async { Ok(self.tool_options.tools()) })
    }

    fn call(&self, name: String, arguments: Value) -> Reply<'_, ToolOutput> {
        Box::pin(async move {
            if !self.tool_options.offers(&name) {
                return Ok(ToolOutput::UnknownTool);
            }
            let call = serde_json::from_value(json!({ "name": name, "arguments": arguments }))
                .map_err(|error| Error::new(format!("the arguments of {name} are wrong: {error}")))?;
            self.perform(call).await
        })
    }
}

/// Checks a tool's `timeout_seconds`, and fills in the default.
fn command_timeout(seconds: Option<u32>) -> Result<Duration> {
    let seconds = seconds.unwrap_or(300);
    if !(1..=86_400).contains(&seconds) {
        return Err(Error::new("timeout_seconds must be from 1 to 86400"));
    }
    Ok(Duration::from_secs(seconds.into()))
}

/// Returns a task that runs the program with these arguments, of which the first is its name.
fn program_task(words: &[&str]) -> Result<Task> {
    if words.iter().any(|word| word.len() > MAX_SOURCE_LENGTH || word.contains('\0')) {
        return Err(Error::new("the text is over 100,000 bytes, or has a NUL in it")
            .fix("write it to a file, and run that"));
    }
    Ok(default_task(Work::Program(words.iter().map(Into::into).collect())))
}

impl Tools {
    async fn perform(&self, call: Call) -> Result<ToolOutput> {
        match call {
            Call::CreateSandbox { snapshot, deny } => {
                self.ask_backend(SandboxAction::Create { snapshot, deny: deny.unwrap_or_default() }).await
            }
            Call::ListSandboxes {} => self.ask_backend(SandboxAction::List).await,
            Call::Diff { sandbox, path } => self.ask_backend(SandboxAction::Diff { sandbox, path }).await,
            Call::Apply { sandbox } => self.ask_backend(SandboxAction::Apply(sandbox)).await,
            Call::Snapshot { sandbox } => self.ask_backend(SandboxAction::Snapshot(sandbox)).await,
            Call::Rollback { sandbox, snapshot } => {
                self.ask_backend(SandboxAction::Rollback { sandbox, snapshot }).await
            }
            Call::Fork { sandbox } => self.ask_backend(SandboxAction::Fork(sandbox)).await,
            Call::RemoveSandbox { sandbox } => self.ask_backend(SandboxAction::Remove(sandbox)).await,
            Call::RunCommand { sandbox, command, directory, timeout_seconds, background } => {
                let client = self.client(sandbox, Some(command_timeout(timeout_seconds)?)).await?;
                let directory = directory.map(|directory| StoredPath(directory.into()));
                let text = if background == Some(true) {
                    start_in_background(&client, &command, directory, timeout_seconds.is_some()).await?
                } else {
                    run_in_shell(&client, &command, directory).await?
                };
                Ok(ToolOutput::Text(text))
            }
            Call::RunCode { sandbox, language, code, timeout_seconds } => {
                let client = self.client(sandbox, Some(command_timeout(timeout_seconds)?)).await?;
                run_code(&client, language, code).await.map(ToolOutput::Text)
            }
            Call::ReadFile { sandbox, path, offset, limit } => {
                let content = self.client(sandbox, None).await?.read(&path).await?;
                let first_line = offset.unwrap_or(1).max(1) as usize;
                let max_lines = limit.unwrap_or(u32::MAX).max(1) as usize;
                Ok(ToolOutput::Text(excerpt::page(&content, first_line, max_lines)))
            }
            Call::WriteFile { sandbox, path, content } => {
                self.client(sandbox, None).await?.write(&path, &content).await?;
                let size = count(content.len(), "byte");
                Ok(ToolOutput::Text(format!("wrote {size} to {}", text::escape(path))))
            }
            Call::EditFile { sandbox, path, old_text, new_text, replace_all } => {
                let client = self.client(sandbox, None).await?;
                edit_file(&client, &path, &old_text, &new_text, replace_all == Some(true))
                    .await
                    .map(ToolOutput::Text)
            }
            Call::ReadLog { sandbox, types, limit } => {
                let reader = self.backend.log(&sandbox)?;
                let types = types.unwrap_or_default();
                let limit = limit.unwrap_or(100).clamp(1, 1000) as usize;
                let reading = tokio::task::spawn_blocking(move || latest_records(reader, &types, limit));
                reading.await.cannot("read the log")?.map(ToolOutput::Text)
            }
            Call::BrowserOpen { sandbox, url } => {
                self.browse(sandbox, json!({ "action": "open", "url": url })).await
            }
            Call::BrowserClick { sandbox, selector } => {
                self.browse(sandbox, json!({ "action": "click", "selector": selector })).await
            }
            Call::BrowserType { sandbox, selector, text, submit } => {
                let submit = submit == Some(true);
                let action =
                    json!({ "action": "type", "selector": selector, "text": text, "submit": submit });
                self.browse(sandbox, action).await
            }
            Call::BrowserRead { sandbox, selector } => {
                let action = match selector {
                    Some(selector) => json!({ "action": "read", "selector": selector }),
                    None => json!({ "action": "read" }),
                };
                self.browse(sandbox, action).await
            }
            Call::BrowserScreenshot { sandbox } => {
                self.browse(sandbox, json!({ "action": "screenshot" })).await
            }
        }
    }

    async fn ask_backend(&self, action: SandboxAction) -> Result<ToolOutput> {
        let text = self.backend.obey(action).await?;
        Ok(ToolOutput::Text(excerpt::shorten(&text, "ask for one path")))
    }

    async fn client(&self, sandbox: String, timeout: Option<Duration>) -> Result<SandboxClient<'_>> {
        SandboxClient::new(&*self.backend, sandbox, timeout).await
    }

    /// Runs `gabion-browser` in the sandbox, with `action` as its argument.
    async fn browse(&self, sandbox: String, action: Value) -> Result<ToolOutput> {
        let client = self.client(sandbox, Some(BROWSER_TIMEOUT)).await?;
        let job = client.start(program_task(&["gabion-browser", &action.to_string()])?).await?;
        let JobOutput { summary, stdout, stderr } = job.collect(&[]).await?;
        let stdout = String::from_utf8_lossy(stdout.trim_ascii()).into_owned();
        let stderr = String::from_utf8_lossy(stderr.trim_ascii()).into_owned();
        match summary.code {
            0 if action["action"] == "screenshot" && is_base64(&stdout) => Ok(ToolOutput::Png(stdout)),
            0 => Ok(ToolOutput::Text(with_notes(excerpt::shorten(&stdout, "give a selector"), &summary))),
            127 => Err(Error::new("the sandbox has no browser")
                .fix("the user can give it one with: --image workstation")),
            _ => Err(Error::new(with_notes(stderr, &summary))),
        }
    }
}

fn is_base64(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
}

fn with_notes(text: String, summary: &Summary) -> String {
    let mut lines = vec![text];
    lines.extend(notes(summary));
    lines.join("\n")
}

/// Returns a line for each thing that may explain a failure: Gabion's own errors, limits that were hit, and blocked connections.
fn notes(summary: &Summary) -> Vec<String> {
    let errors = summary.troubles.iter().chain(&summary.error).map(|error| error.message.clone());
    let limits = summary
        .limits_hit
        .iter()
        .filter(|(resource, _)| *resource != Resource::Cpus)
        .map(|(_, message)| message.clone());
    let blocked = summary.blocked.0.iter().map(|blocked| match &blocked.remedy {
        Some(remedy) => {
            format!("{} was blocked; only the user can let it through, with: {remedy}", blocked.destination)
        }
        None => format!("{} was blocked", blocked.destination),
    });
    errors.chain(limits).chain(blocked).map(|note| format!("[{}]", text::escape(note))).collect()
}

/// Runs the task with no input. Returns how it ended, and the text for the model: its output, the notes and its exit status.
async fn run(client: &SandboxClient<'_>, task: Task) -> Result<(Summary, String)> {
    let task = Task { stdio: Stdio { terminal: None, merged: true }, is_input_null: true, ..task };
    let job = client.start(task).await?;
    let mut excerpt = Excerpt::new(MAX_REPLY_SIZE);
    let on_output = |_, bytes: &[u8]| {
        excerpt.push(bytes);
        Ok(())
    };
    let summary = job.follow(&[], on_output).await?;
    let output = excerpt.into_text("send it to a file, and use read_file or grep");
    let mut lines: Vec<String> = output.lines().map(str::to_owned).collect();
    lines.extend(notes(&summary));
    lines.push(format!("[exit status {}]", summary.code));
    Ok((summary, lines.join("\n")))
}

async fn run_code(client: &SandboxClient<'_>, language: Language, code: String) -> Result<String> {
    let (interpreter, flag) = match language {
        Language::Python => ("python3", "-c"),
        Language::Javascript => (client.tier().capabilities().javascript, "-e"),
        Language::Bash => ("bash", "-c"),
    };
    // Node would take a leading minus for an option.
    let code = if code.starts_with('-') { format!("\n{code}") } else { code };
    let (_, text) = run(client, program_task(&[interpreter, flag, &code])?).await?;
    Ok(text)
}

/// Runs the command with bash, or with sh if the sandbox has no bash.
async fn run_in_shell(
    client: &SandboxClient<'_>,
    command: &str,
    directory: Option<StoredPath>,
) -> Result<String> {
    let task_for = |shell| -> Result<Task> {
        Ok(Task { directory: directory.clone(), ..program_task(&[shell, "-c", command])? })
    };
    let (summary, text) = run(client, task_for("bash")?).await?;
    // Status 127 with an error of Gabion's own means that the shell itself is missing, so nothing has run.
    if summary.code == 127 && summary.error.is_some() && client.tier().capabilities().linux_programs {
        let (_, text) = run(client, task_for("sh")?).await?;
        return Ok(text);
    }
    Ok(text)
}

/// Starts the command and leaves it running. It has no time limit unless the model gave one.
async fn start_in_background(
    client: &SandboxClient<'_>,
    command: &str,
    directory: Option<StoredPath>,
    has_timeout: bool,
) -> Result<String> {
    const CHOOSE_SHELL: &str = r#"command -v bash > /dev/null && exec bash -c "$0"; exec sh -c "$0""#;
    let words = if !client.tier().capabilities().linux_programs {
        &["sh", "-c", command][..]
    } else {
        &["sh", "-c", CHOOSE_SHELL, command]
    };
    let task = Task {
        directory,
        is_detached: true,
        timeout: if has_timeout { None } else { Some(Duration::ZERO) },
        ..program_task(words)?
    };
    let job = client.start(task).await?;
    Ok(format!("command {} runs in the background; read_log has its output", job.started.command))
}

async fn edit_file(
    client: &SandboxClient<'_>,
    path: &str,
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<String> {
    let content = client.read(path).await?;
    let shown = text::escape(path);
    let found = if old.is_empty() { 0 } else { content.matches(old).count() };
    if found == 0 {
        return Err(Error::new(format!("{shown} does not have old_text"))
            .fix("copy it from read_file, with its spaces"));
    }
    if found > 1 && !replace_all {
        return Err(Error::new(format!("{shown} has old_text {found} times"))
            .fix("quote more around it, or set replace_all"));
    }
    if content.len() + found * new.len() > 2 * MAX_FILE_SIZE {
        return Err(Error::new(format!("{shown} would be over 32 MiB")));
    }
    client.write(path, &content.replace(old, new)).await?;
    Ok(format!("made {} in {shown}", count(found, "replacement")))
}

/// Describes the log's last `limit` records of these `types`, or of any type if none is given.
fn latest_records(mut reader: Reader, types: &[String], limit: usize) -> Result<String> {
    if let Some(unknown) = types.iter().find(|name| !EVENT_TYPES.contains(&name.as_str())) {
        return Err(Error::new(format!("there is no type of record called {}", text::escape(unknown)))
            .fix(format!("use {}", EVENT_TYPES.join(", "))));
    }
    let mut kept = VecDeque::new();
    let mut total = 0;
    while let Some(record) = reader.next_record().cannot("read the log")? {
        if types.is_empty() || types.iter().any(|name| name == record.event.type_name()) {
            kept.push_back(record);
            if kept.len() > limit {
                kept.pop_front();
            }
            total += 1;
        }
    }
    let mut excerpt = Excerpt::new(MAX_REPLY_SIZE);
    excerpt.push(format!("[the last {} of {}]\n", kept.len(), count(total, "record")).as_bytes());
    for record in kept {
        for line in gabion_audit::describe(&record.event) {
            excerpt.push(format!("{} {} {line}\n", record.time.local(), record.event.type_name()).as_bytes());
        }
    }
    Ok(excerpt.into_text("ask for fewer records, or fewer types"))
}
