//! The HTTP client that `curl` and `wget` share. Its errors have curl's exit statuses.

use std::time::Duration;

use base64::Engine;
use gabion_light::Process;
use gabion_light::http::{Failure, Reply};
use url::Url;

use super::ToolError;
use crate::limits::NO_TIMEOUT;

const MAX_REDIRECTIONS: usize = 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
pub const FORM: &str = "application/x-www-form-urlencoded";
/// curl's exit status for a request that has timed out.
pub const TIMED_OUT: i32 = 28;

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub url: Url,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// Parses a number of seconds, which may have a fraction.
pub fn seconds(word: &str) -> Result<Duration, &'static str> {
    word.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok()).ok_or("it is not a time")
}

/// Returns the first value of the header `name`.
pub fn header<'a>(headers: &'a [(String, String)], name: &str) -> Option<&'a str> {
    headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
}

impl Request {
    /// Returns a GET request for a URL as the user typed it. Each of `headers` has the form `Name: value`.
    pub fn new(typed: &str, headers: &[String]) -> Result<Self, ToolError> {
        let whole = if typed.contains("://") { typed.into() } else { format!("http://{typed}") };
        let url = Url::parse(&whole).map_err(|error| (3, format!("{typed}: {error}")))?;
        let split = |line: &String| match line.split_once(':') {
            Some((name, value)) => Ok((name.into(), value.trim().into())),
            None => Err((2, format!("the header '{line}' has no colon"))),
        };
        let headers = headers.iter().map(split).collect::<Result<_, _>>()?;
        Ok(Self { method: "GET".into(), url, headers, body: Vec::new() })
    }

    /// Sets a header, unless it has been set already.
    pub fn suggest(&mut self, name: &str, value: &str) {
        if header(&self.headers, name).is_none() {
            self.headers.push((name.into(), value.into()));
        }
    }

    pub fn log_in(&mut self, name_and_password: &[u8]) {
        let encoded = base64::engine::general_purpose::STANDARD.encode(name_and_password);
        self.suggest("Authorization", &format!("Basic {encoded}"));
    }

    /// Returns the last segment of the URL's path, unless that is empty.
    pub fn file_name(&self) -> Option<&str> {
        self.url.path_segments()?.next_back().filter(|name| !name.is_empty())
    }

    /// Sends the request, and returns every reply on the way. After redirections, `self` is the last request.
    pub async fn send(
        &mut self,
        process: &Process,
        follows_redirections: bool,
        timeout: Option<Duration>,
    ) -> Result<Vec<Reply>, ToolError> {
        if !self.url.username().is_empty() {
            let credentials = format!("{}:{}", self.url.username(), self.url.password().unwrap_or_default());
            self.log_in(&Vec::from_iter(percent_encoding::percent_decode_str(&credentials)));
        }
        self.suggest("Accept", "*/*");
        // An empty value removes a default header.
        self.headers.retain(|(_, value)| !value.is_empty());
        let timeout = timeout.filter(|time| !time.is_zero()).unwrap_or(DEFAULT_TIMEOUT).min(NO_TIMEOUT);
        tokio::time::timeout(timeout, self.exchange(process, follows_redirections))
            .await
            .map_err(|_| (TIMED_OUT, "timed out".to_owned()))?
    }

    async fn exchange(
        &mut self,
        process: &Process,
        follows_redirections: bool,
    ) -> Result<Vec<Reply>, ToolError> {
        let mut replies = Vec::new();
        while replies.len() <= MAX_REDIRECTIONS {
            let fetched =
                process.fetch(&self.method, self.url.as_str(), &self.headers, self.body.clone()).await;
            let mut reply = fetched.map_err(|failure| (status_for(&failure), failure.to_string()))?;
            let is_redirected = follows_redirections && matches!(reply.status, 301..=303 | 307 | 308);
            let location = if is_redirected { header(&reply.headers, "location") } else { None };
            let Some(location) = location else {
                replies.push(reply);
                return Ok(replies);
            };
            let next = self.url.join(location).map_err(|error| (3, format!("a redirection: {error}")))?;
            if next.origin() != self.url.origin() {
                self.remove_headers(&["authorization", "cookie", "host"]);
            }
            if (reply.status < 303 && self.method == "POST") || (reply.status == 303 && self.method != "HEAD")
            {
                self.remove_headers(&["content-type", "content-length"]);
                self.method = "GET".into();
                self.body = Vec::new();
            }
            self.url = next;
            reply.body = Vec::new();
            replies.push(reply);
        }
        Err((47, format!("more than {MAX_REDIRECTIONS} redirections")))
    }

    fn remove_headers(&mut self, names: &[&str]) {
        self.headers.retain(|(name, _)| !names.contains(&name.to_ascii_lowercase().as_str()));
    }
}

fn status_for(failure: &Failure) -> i32 {
    match failure {
        Failure::Invalid(_) => 3,
        Failure::Denied(_) | Failure::Unreachable(_) => 7,
        Failure::Tls(_) => 35,
        Failure::Broken(_) => 56,
        Failure::TooLarge => 63,
    }
}
