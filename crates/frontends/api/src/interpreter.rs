//! The code interpreter: a template with Jupyter kernels, and a small server in front of them that starts on first use.

use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Result, Time};
use gabion_engine::EXTENSIONS;
use gabion_engine::images::build::Watcher;
use gabion_engine::images::template::{self, BaseImage, Recipe, TemplateSource};
use gabion_engine::{SupervisorReply, SupervisorRequest};
use gabion_http::{Failure, Outcome, Request, Response, stream, to_json};
use gabion_policy::Key;
use gabion_protocol::ids;
use gabion_protocol::key::tokens_match;
use gabion_protocol::route::INTERPRETER_PORT;
use gabion_protocol::template_names::INTERPRETER_TEMPLATE;
use gabion_store::Store;
use http_body_util::BodyExt;
use serde::Serialize;

use crate::ceiling::flag;
use crate::ports::{self, TRAFFIC_TOKEN};
use crate::records::json_table;
use crate::records::template::{Build, Status, Template, image_of};
use crate::served::ServedSandbox;
use crate::served::start::run_to_end;
use crate::server::Server;

/// Where the interpreter is installed in the template.
const DIRECTORY: &str = "/opt/gabion/interpreter";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const FILES: [(&str, &str); 5] = [
    ("requirements.txt", include_str!("../interpreter/requirements.txt")),
    ("server.py", include_str!("../interpreter/server.py")),
    ("kernels.py", include_str!("../interpreter/kernels.py")),
    ("outputs.py", include_str!("../interpreter/outputs.py")),
    ("gabion_display.py", include_str!("../interpreter/gabion_display.py")),
];

/// Returns the lines of a Dockerfile that install the interpreter.
fn install_steps() -> String {
    let [requirements, sources @ ..] =
        FILES.map(|(name, content)| format!("COPY <<'END' {DIRECTORY}/{name}\n{content}END\n"));
    let no_venv =
        "the template needs Python 3.11 or later with its venv module, which Debian has in python3-venv";
    format!(
        "USER root\nRUN install -d -o user -g user {DIRECTORY} {DIRECTORY}/venv\n{requirements}USER user\n\
         RUN python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' && python3 -m venv {DIRECTORY}/venv || {{ echo '{no_venv}'; exit 1; }}\n\
         ENV PATH={DIRECTORY}/venv/bin:$PATH\n\
         RUN pip install --no-cache-dir --disable-pip-version-check --progress-bar off -r {DIRECTORY}/requirements.txt\n\
         {}RUN python {DIRECTORY}/server.py --check\n",
        sources.concat()
    )
}

/// Builds the template for all keys, on the host's tools or on the image that the flags name. Its steps reach
/// the user's Python package index.
pub fn prepare(store: &Store, flags: &[(Key, String)], watcher: &impl Watcher) -> Result<()> {
    json_table::make_directory(&store.serve_path())?;
    let id = ids::uuid()?;
    let now = Time::now();
    let image = flags.iter().find(|(key, _)| *key == Key::Image).map(|(_, name)| name.clone());
    let flags = flags.iter().filter(|(key, _)| *key != Key::Image).map(|(key, value)| flag(*key, value));
    let recipe = Recipe {
        name: image_of(&id),
        has_host_tools: image.is_none(),
        from: image.map_or(BaseImage::HostTools, |name| BaseImage::Image { name, may_pull: true }),
        steps: install_steps(),
        uploads: Vec::new(),
        flags: flags.chain([flag(Key::Allow, "@pip")]).collect(),
        uses_cache: false,
        owner: String::new(),
    };
    template::build(store, EXTENSIONS, &recipe, watcher)?;
    let build = Build {
        status: Status::Ready,
        finished: Some(Time::now()),
        source: Some(TemplateSource::Image(recipe.name)),
        has_host_tools: recipe.has_host_tools,
        ..Build::new(id, now)
    };
    let table = Template::table(store, None);
    let earlier =
        table.get(INTERPRETER_TEMPLATE).ok().flatten().map(|template| template.sources()).unwrap_or_default();
    table.put(INTERPRETER_TEMPLATE, &Template::of_all_keys(INTERPRETER_TEMPLATE, build))?;
    template::release(store, EXTENSIONS, &earlier);
    Ok(())
}

/// Forwards a request to the interpreter in a sandbox, and starts the interpreter if it is not running.
pub async fn answer(server: &Arc<Server>, id: &str, request: &mut Request) -> Outcome<Response> {
    let (served, key) = ServedSandbox::find_with_key(server, id).await?;
    let has_token = |header: &str, purpose: &str| {
        tokens_match(request.header(header).unwrap_or_default(), &key.derive_token(purpose, id))
    };
    if !has_token(TRAFFIC_TOKEN, "traffic") && !has_token("x-access-token", "envd") {
        return Err(Failure::unauthenticated("the interpreter needs a token of the sandbox's"));
    }
    request.head.headers.remove("x-access-token");
    request.head.headers.remove("x-api-key");
    request.key = Some(key.name);
    let served = served.ensure_running(server).await?;
    let mut socket = ports::dial(&served, INTERPRETER_PORT, true).await?;
    if socket.is_none() {
        start(&served).await?;
        socket = ports::dial(&served, INTERPRETER_PORT, true).await?;
    }
    let socket = socket.ok_or_else(|| ports::closed(INTERPRETER_PORT))?;
    let runs_code = request.head.uri.path() == "/execute";
    let response = ports::forward(server, &served, Box::new(socket), None, request).await?;
    if runs_code && response.status().is_success() && !served.entry.has_advised() {
        return Ok(with_advice(served, response));
    }
    Ok(response)
}

async fn start(served: &ServedSandbox) -> Outcome<()> {
    let python = format!("{DIRECTORY}/venv/bin/python");
    let script = format!("{DIRECTORY}/server.py");
    match run_to_end(served, &[&python, &script], START_TIMEOUT).await? {
        (0, _) => Ok(()),
        (127, _) => Err(Failure::invalid(format!(
            "this sandbox has no code interpreter; create it from {INTERPRETER_TEMPLATE}, or from a template that is built on that"
        ))),
        (code, output) => Err(gabion_base::Error::new(format!(
            "the code interpreter did not start (exit {code}): {output}"
        ))
        .into()),
    }
}

/// A line of the reply to `/execute` that carries output.
#[derive(Serialize)]
struct OutputLine {
    #[serde(rename = "type")]
    stream: &'static str,
    text: String,
    /// The time in nanoseconds since 1970.
    timestamp: i64,
}

/// Passes a run's output on. If the sandbox has been refused a connection for the first time, it adds a line that
/// says how to allow it.
fn with_advice(served: ServedSandbox, response: Response) -> Response {
    let (mut head, mut lines) = response.into_parts();
    let (sink, body) = stream();
    head.headers.remove(hyper::header::CONTENT_LENGTH);
    tokio::spawn(async move {
        loop {
            let frame = tokio::select! {
                frame = lines.frame() => frame,
                () = sink.closed() => return,
            };
            let Some(frame) = frame else { break };
            let Ok(frame) = frame else { return };
            if !sink.send(frame.into_data().unwrap_or_default()).await {
                return;
            }
        }
        if let Ok((_, SupervisorReply::Status(status))) =
            served.ask(&SupervisorRequest::Status, Failure::from).await
            && let Some(text) = served.entry.take_advice(status.first_blocked.as_slice())
        {
            let line = OutputLine { stream: "stderr", text, timestamp: Time::now().0 };
            sink.send(format!("{}\n", to_json(line))).await;
        }
        sink.finish().await;
    });
    Response::from_parts(head, body)
}
