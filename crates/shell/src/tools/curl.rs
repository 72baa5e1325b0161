//! `curl`, with the options that scripts use most.

use std::time::{Duration, Instant};

use bashkit::async_trait;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use gabion_light::http::Reply;
use url::form_urlencoded::byte_serialize;

use super::web::{self, Request, Trouble};
use super::{Call, Ending, Tool};

const UNREADABLE: i32 = 26;
const UNWRITABLE: i32 = 23;
/// The options that add to the body, by their ids.
const OF_DATA: [&str; 5] = ["data", "data_raw", "data_binary", "data_urlencode", "json"];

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
    #[arg(short = 'F', long, conflicts_with_all = OF_DATA)]
    form: Vec<String>,
    #[arg(short = 'T', long, conflicts_with_all = OF_DATA, conflicts_with = "form")]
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

pub struct Curl {
    options: Options,
    /// Each with its option's id, in the order typed.
    data: Vec<(&'static str, String)>,
}

impl FromArgMatches for Curl {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut data = Vec::new();
        for id in OF_DATA {
            let (places, values) = (matches.indices_of(id), matches.get_many::<String>(id));
            let typed = places.into_iter().flatten().zip(values.into_iter().flatten());
            data.extend(typed.map(|(place, value)| (place, (id, value.clone()))));
        }
        data.sort();
        Ok(Self {
            options: Options::from_arg_matches(matches)?,
            data: data.into_iter().map(|(_, part)| part).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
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
    const MISUSE: i32 = 2;

    async fn run(self, call: &mut Call<'_>) -> Ending {
        let (options, mut status) = (&self.options, 0);
        for (index, url) in options.url.iter().chain(&options.urls).enumerate() {
            status = 0;
            if let Err((failure, complaint)) = self.transfer(call, url, options.output.get(index)).await {
                (!options.silent || options.show_error)
                    .then(|| call.complain(format!("({failure}) {complaint}")));
                status = failure;
            }
        }
        Ok(status)
    }
}

async fn read(call: &Call<'_>, name: &str) -> Result<Vec<u8>, Trouble> {
    call.read(name).await.map_err(|complaint| (UNREADABLE, complaint))
}

impl Curl {
    async fn joined_data(&self, call: &Call<'_>) -> Result<Vec<u8>, Trouble> {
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

    async fn multipart(&self, call: &Call<'_>, boundary: &str) -> Result<Vec<u8>, Trouble> {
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

    async fn request(&self, call: &Call<'_>, url: &str) -> Result<Request, Trouble> {
        let (options, data) = (&self.options, self.joined_data(call).await?);
        let mut request = Request::new(url, &options.header)?;
        request.suggest("User-Agent", &options.user_agent);
        options.referer.iter().for_each(|referer| request.suggest("Referer", referer));
        options.user.iter().for_each(|user| request.log_in(user.as_bytes()));
        if let Some(file) = &options.upload_file {
            if let (None, Ok(mut path)) = (request.file_name().map(drop), request.url.path_segments_mut()) {
                path.pop_if_empty().extend(file.rsplit('/').next());
            }
            (request.method, request.body) = ("PUT".into(), read(call, file).await?);
        } else if !options.form.is_empty() {
            let boundary = format!("------------------------{}", gabion_base::Time::now().0);
            request.suggest("Content-Type", &format!("multipart/form-data; boundary={boundary}"));
            (request.method, request.body) = ("POST".into(), self.multipart(call, &boundary).await?);
        } else if options.get && !data.is_empty() {
            let earlier = request.url.query().map(|query| format!("{query}&")).unwrap_or_default();
            request.url.set_query(Some(&(earlier + &String::from_utf8_lossy(&data))));
        } else if !options.get && !self.data.is_empty() {
            if !options.json.is_empty() {
                ["Content-Type", "Accept"]
                    .into_iter()
                    .for_each(|name| request.suggest(name, "application/json"));
            }
            request.suggest("Content-Type", web::FORM);
            (request.method, request.body) = ("POST".into(), data);
        }
        request.method =
            options.request.clone().or(options.head.then(|| "HEAD".into())).unwrap_or(request.method);
        Ok(request)
    }

    /// The last request that was made, and the replies that led to it.
    async fn send(&self, call: &Call<'_>, first: &Request) -> (Request, Result<Vec<Reply>, Trouble>) {
        let (options, mut tries) = (&self.options, 0);
        loop {
            let mut request = first.clone();
            let sent = request.send(call.process, options.location, options.max_time).await;
            let may_pass = match &sent {
                Ok(replies) => {
                    replies.last().is_some_and(|reply| matches!(reply.status, 408 | 429 | 500 | 502..=504))
                }
                Err((status, _)) => *status == 28,
            };
            if !may_pass || tries == options.retry {
                return (request, sent);
            }
            tokio::time::sleep(Duration::from_secs(1 << tries.min(9))).await;
            tries += 1;
        }
    }

    async fn transfer(&self, call: &mut Call<'_>, url: &str, output: Option<&String>) -> Result<(), Trouble> {
        let (first, began) = (self.request(call, url).await?, Instant::now());
        let target = match output {
            None if self.options.remote_name => {
                first.file_name().ok_or((UNWRITABLE, "the URL names no file".into()))?
            }
            named => named.map_or("-", String::as_str),
        };
        let (last, sent) = self.send(call, &first).await;
        let delivered = match &sent {
            Ok(replies) => self.deliver(call, replies, target).await,
            Err(trouble) => Err(trouble.clone()),
        };
        if let Some(format) = &self.options.write_out {
            call.output.extend(filled(format, &last, &sent.unwrap_or_default(), began)?.bytes());
        }
        delivered
    }

    async fn deliver(&self, call: &mut Call<'_>, replies: &[Reply], target: &str) -> Result<(), Trouble> {
        let (options, heads) = (&self.options, String::from_iter(replies.iter().map(head)));
        let Some(reply) = replies.last() else { return Ok(()) };
        if options.verbose {
            call.errors.extend(heads.lines().map(|line| format!("< {line}\n")));
        }
        if let Some(file) = &options.dump_header {
            call.write(file, heads.as_bytes()).await.map_err(|complaint| (UNWRITABLE, complaint))?;
        }
        let has_failed = reply.status >= 400 && (options.fail || options.fail_with_body);
        if !has_failed || options.fail_with_body {
            let shown = if options.include || options.head { heads.as_bytes() } else { b"" };
            call.write(target, &[shown, &reply.body].concat())
                .await
                .map_err(|complaint| (UNWRITABLE, complaint))?;
        }
        if has_failed {
            Err((22, format!("The requested URL returned error: {}", reply.status)))
        } else {
            Ok(())
        }
    }
}

fn head(reply: &Reply) -> String {
    let reason = hyper::StatusCode::from_u16(reply.status).ok().and_then(|status| status.canonical_reason());
    let headers = String::from_iter(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    format!("HTTP/1.1 {} {}\r\n{headers}\r\n", reply.status, reason.unwrap_or_default())
}

fn filled(format: &str, request: &Request, replies: &[Reply], began: Instant) -> Result<String, Trouble> {
    let (format, reply) =
        (format.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r"), replies.last());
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
            "time_total" => format!("{:.6}", began.elapsed().as_secs_f64()),
            _ => return Err((2, format!("--write-out has no variable {name}; see curl --help"))),
        };
        text += rest;
    }
    Ok(text)
}
