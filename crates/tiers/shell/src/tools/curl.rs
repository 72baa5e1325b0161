//! `curl`, with the options that scripts use most.

use std::time::{Duration, Instant};

use bashkit::async_trait;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use gabion_light::http::Reply;
use url::form_urlencoded::byte_serialize;

use super::web::{self, Request};
use super::{Tool, ToolCall, ToolError, ToolResult};

// These are curl's exit statuses.
const HTTP_ERROR: i32 = 22;
const WRITE_ERROR: i32 = 23;
const READ_ERROR: i32 = 26;

/// The ids of the options that add to the body.
const DATA_OPTIONS: [&str; 5] = ["data", "data_raw", "data_binary", "data_urlencode", "json"];

/// Make HTTP requests
#[derive(Parser)]
#[command(name = "curl", version = "(simulated)", args_override_self = true)]
struct Options {
    #[arg(short, long)]
    silent: bool,
    #[arg(short = 'S', long)]
    show_error: bool,
    /// Without effect: it shows no progress, expands no URL, and asks for no compression
    #[arg(long, short = '#', short_aliases = ['g', 'N'])]
    #[arg(aliases = ["no-progress-meter", "globoff", "no-buffer", "compressed", "http1.1"])]
    progress_bar: bool,
    #[arg(short, long)]
    verbose: bool,
    #[arg(short, long)]
    fail: bool,
    #[arg(long, conflicts_with = "fail")]
    fail_with_body: bool,
    #[arg(short = 'L', long)]
    location: bool,
    #[arg(short = 'X', long)]
    request: Option<String>,
    #[arg(short = 'I', long)]
    head: bool,
    #[arg(short = 'G', long)]
    get: bool,
    #[arg(short = 'H', long)]
    header: Vec<String>,
    #[arg(short, long)]
    user: Option<String>,
    #[arg(short = 'A', long, default_value = "curl/8.7.1")]
    user_agent: String,
    #[arg(short = 'e', long)]
    referer: Option<String>,
    #[arg(short, long, allow_hyphen_values = true)]
    data: Vec<String>,
    #[arg(long, allow_hyphen_values = true)]
    data_raw: Vec<String>,
    #[arg(long, allow_hyphen_values = true)]
    data_binary: Vec<String>,
    #[arg(long, allow_hyphen_values = true)]
    data_urlencode: Vec<String>,
    #[arg(long, allow_hyphen_values = true)]
    json: Vec<String>,
    /// NAME=TEXT, or NAME=@FILE[;type=TYPE]
    #[arg(short = 'F', long, conflicts_with_all = DATA_OPTIONS)]
    form: Vec<String>,
    #[arg(short = 'T', long, conflicts_with_all = DATA_OPTIONS, conflicts_with = "form")]
    upload_file: Option<String>,
    #[arg(short, long)]
    output: Vec<String>,
    #[arg(short = 'O', long, conflicts_with = "output")]
    remote_name: bool,
    #[arg(short, long)]
    include: bool,
    #[arg(short = 'D', long)]
    dump_header: Option<String>,
    /// With http_code, content_type, size_download, url_effective, num_redirects and time_total, as %{NAME}
    #[arg(short, long, allow_hyphen_values = true)]
    write_out: Option<String>,
    #[arg(short, long, value_parser = web::seconds)]
    max_time: Option<Duration>,
    /// Without effect: the gateway connects, with its own limit
    #[arg(long, value_parser = web::seconds)]
    connect_timeout: Option<Duration>,
    #[arg(long, default_value = "0")]
    retry: u8,
    #[arg(long)]
    url: Vec<String>,
    #[arg(required_unless_present = "url")]
    urls: Vec<String>,
}

/// curl's command line. It is parsed in two steps, because the order of the data options matters.
pub struct Curl {
    options: Options,
    /// The values of the data options, each with its option's id, in the order in which they were typed.
    data: Vec<(&'static str, String)>,
}

impl FromArgMatches for Curl {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut data = Vec::new();
        for id in DATA_OPTIONS {
            let indices = matches.indices_of(id).into_iter().flatten();
            let values = matches.get_many::<String>(id).into_iter().flatten();
            for (index, value) in indices.zip(values) {
                data.push((index, (id, value.clone())));
            }
        }
        data.sort();
        Ok(Self {
            options: Options::from_arg_matches(matches)?,
            data: data.into_iter().map(|(_, part)| part).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl CommandFactory for Curl {
    fn command() -> clap::Command {
        Options::command()
    }

    fn command_for_update() -> clap::Command {
        Options::command_for_update()
    }
}

impl Parser for Curl {}

#[async_trait]
impl Tool for Curl {
    const USAGE_STATUS: i32 = 2;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let options = &self.options;
        let mut status = 0;
        for (index, url) in options.url.iter().chain(&options.urls).enumerate() {
            status = 0;
            if let Err((failure, message)) = self.transfer(call, url, options.output.get(index)).await {
                if !options.silent || options.show_error {
                    call.print_error(format!("({failure}) {message}"));
                }
                status = failure;
            }
        }
        Ok(status)
    }
}

async fn read(call: &ToolCall<'_>, name: &str) -> Result<Vec<u8>, ToolError> {
    call.read(name).await.map_err(|message| (READ_ERROR, message))
}

impl Curl {
    /// Returns the body that the data options make together.
    async fn joined_data(&self, call: &ToolCall<'_>) -> Result<Vec<u8>, ToolError> {
        let mut parts = Vec::new();
        for (id, value) in &self.data {
            parts.push(match (*id, value.strip_prefix('@')) {
                ("data_urlencode", _) => {
                    let (name, content) = match (value.split_once('='), value.split_once('@')) {
                        (Some((name, text)), _) => (name, text.into()),
                        (None, Some((name, file))) => (name, read(call, file).await?),
                        (None, None) => ("", value.clone().into_bytes()),
                    };
                    let sign = if name.is_empty() { "" } else { "=" };
                    format!("{name}{sign}{}", String::from_iter(byte_serialize(&content))).into_bytes()
                }
                ("data_raw", _) | (_, None) => value.clone().into_bytes(),
                ("data", Some(file)) => {
                    read(call, file).await?.into_iter().filter(|byte| !b"\r\n".contains(byte)).collect()
                }
                (_, Some(file)) => read(call, file).await?,
            });
        }
        Ok(if self.options.json.is_empty() { parts.join(&b'&') } else { parts.concat() })
    }

    /// Returns the body for the fields of `--form`.
    async fn multipart(&self, call: &ToolCall<'_>, boundary: &str) -> Result<Vec<u8>, ToolError> {
        let quoted = |name: &str| name.replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A");
        let mut body = Vec::new();
        for field in &self.options.form {
            let (name, value) = field.split_once('=').ok_or((2, format!("the field '{field}' has no =")))?;
            let mut head =
                format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{}\"", quoted(name));
            let content = if let Some(file) = value.strip_prefix('@') {
                let (file, kind) = file.split_once(";type=").unwrap_or((file, "application/octet-stream"));
                let last = file.rsplit('/').next().unwrap_or(file);
                head += &format!("; filename=\"{}\"\r\nContent-Type: {}", quoted(last), quoted(kind));
                read(call, file).await?
            } else if let Some(file) = value.strip_prefix('<') {
                read(call, file).await?
            } else {
                value.into()
            };
            body.extend([head.as_bytes(), b"\r\n\r\n", &content, b"\r\n"].concat());
        }
        body.extend(format!("--{boundary}--\r\n").bytes());
        Ok(body)
    }

    async fn build_request(&self, call: &ToolCall<'_>, url: &str) -> Result<Request, ToolError> {
        let options = &self.options;
        let data = self.joined_data(call).await?;
        let mut request = Request::new(url, &options.header)?;
        request.suggest("User-Agent", &options.user_agent);
        if let Some(referer) = &options.referer {
            request.suggest("Referer", referer);
        }
        if let Some(user) = &options.user {
            request.log_in(user.as_bytes());
        }
        if let Some(file) = &options.upload_file {
            if request.file_name().is_none()
                && let Ok(mut path) = request.url.path_segments_mut()
            {
                path.pop_if_empty().extend(file.rsplit('/').next());
            }
            request.method = "PUT".into();
            request.body = read(call, file).await?;
        } else if !options.form.is_empty() {
            let boundary = format!("------------------------{}", gabion_base::Time::now().0);
            request.suggest("Content-Type", &format!("multipart/form-data; boundary={boundary}"));
            request.method = "POST".into();
            request.body = self.multipart(call, &boundary).await?;
        } else if options.get && !data.is_empty() {
            let earlier = request.url.query().map(|query| format!("{query}&")).unwrap_or_default();
            request.url.set_query(Some(&(earlier + &String::from_utf8_lossy(&data))));
        } else if !options.get && !self.data.is_empty() {
            if !options.json.is_empty() {
                request.suggest("Content-Type", "application/json");
                request.suggest("Accept", "application/json");
            }
            request.suggest("Content-Type", web::FORM);
            request.method = "POST".into();
            request.body = data;
        }
        if let Some(method) = &options.request {
            request.method = method.clone();
        } else if options.head {
            request.method = "HEAD".into();
        }
        Ok(request)
    }

    /// Sends a request, and retries it after a transient failure. Returns the last request that was made, and
    /// the replies to each of its redirections.
    async fn send(&self, call: &ToolCall<'_>, first: &Request) -> (Request, Result<Vec<Reply>, ToolError>) {
        let options = &self.options;
        let mut retries = 0;
        loop {
            let mut request = first.clone();
            let sent = request.send(call.process, options.location, options.max_time).await;
            let is_transient = match &sent {
                Ok(replies) => {
                    replies.last().is_some_and(|reply| matches!(reply.status, 408 | 429 | 500 | 502..=504))
                }
                Err((status, _)) => *status == web::TIMED_OUT,
            };
            if !is_transient || retries == options.retry {
                return (request, sent);
            }
            tokio::time::sleep(Duration::from_secs(1 << retries.min(9))).await;
            retries += 1;
        }
    }

    /// Fetches one URL, and writes the result to `output`.
    async fn transfer(
        &self,
        call: &mut ToolCall<'_>,
        url: &str,
        output: Option<&String>,
    ) -> Result<(), ToolError> {
        let first = self.build_request(call, url).await?;
        let started = Instant::now();
        let target = match output {
            None if self.options.remote_name => {
                first.file_name().ok_or((WRITE_ERROR, "the URL names no file".into()))?
            }
            named => named.map_or("-", String::as_str),
        };
        let (last, sent) = self.send(call, &first).await;
        let delivered = match &sent {
            Ok(replies) => self.deliver(call, replies, target).await,
            Err(error) => Err(error.clone()),
        };
        if let Some(format) = &self.options.write_out {
            call.output.extend(expand_write_out(format, &last, &sent.unwrap_or_default(), started)?.bytes());
        }
        delivered
    }

    /// Writes the replies' heads and the last body where the options say.
    async fn deliver(
        &self,
        call: &mut ToolCall<'_>,
        replies: &[Reply],
        target: &str,
    ) -> Result<(), ToolError> {
        let options = &self.options;
        let heads = String::from_iter(replies.iter().map(format_head));
        let Some(reply) = replies.last() else { return Ok(()) };
        if options.verbose {
            call.errors.extend(heads.lines().map(|line| format!("< {line}\n")));
        }
        if let Some(file) = &options.dump_header {
            call.write(file, heads.as_bytes()).await.map_err(|message| (WRITE_ERROR, message))?;
        }
        let has_failed = reply.status >= 400 && (options.fail || options.fail_with_body);
        if !has_failed || options.fail_with_body {
            let shown = if options.include || options.head { heads.as_bytes() } else { b"" };
            call.write(target, &[shown, &reply.body].concat())
                .await
                .map_err(|message| (WRITE_ERROR, message))?;
        }
        if has_failed {
            Err((HTTP_ERROR, format!("The requested URL returned error: {}", reply.status)))
        } else {
            Ok(())
        }
    }
}

fn format_head(reply: &Reply) -> String {
    let reason = hyper::StatusCode::from_u16(reply.status).ok().and_then(|status| status.canonical_reason());
    let headers = String::from_iter(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    format!("HTTP/1.1 {} {}\r\n{headers}\r\n", reply.status, reason.unwrap_or_default())
}

/// Expands the escapes and the variables in the format of `--write-out`.
fn expand_write_out(
    format: &str,
    request: &Request,
    replies: &[Reply],
    started: Instant,
) -> Result<String, ToolError> {
    let format = format.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r");
    let reply = replies.last();
    let mut pieces = format.split("%{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_once('}').unwrap_or((piece, ""));
        text += &match name {
            "http_code" | "response_code" => format!("{:03}", reply.map_or(0, |reply| reply.status)),
            "content_type" => {
                reply.and_then(|reply| web::header(&reply.headers, "content-type")).unwrap_or_default().into()
            }
            "size_download" => reply.map_or(0, |reply| reply.body.len()).to_string(),
            "url_effective" => request.url.to_string(),
            "num_redirects" => replies.len().saturating_sub(1).to_string(),
            "time_total" => format!("{:.6}", started.elapsed().as_secs_f64()),
            _ => return Err((2, format!("--write-out has no variable {name}; see curl --help"))),
        };
        text += rest;
    }
    Ok(text)
}
