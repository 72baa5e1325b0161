//! Decides whose requests the console answers.
//!
//! The token is never a cookie, which a browser would also send to the ports that sandboxes publish.

use gabion_base::{Context, Error, Result, digest, hex};
use hyper::header::{self, AsHeaderName};
use hyper::{HeaderMap, StatusCode};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::reply::Failure;

pub struct AccessControl {
    /// A random name under `localhost`, which is new for each console. A sandbox that had the port before may have left a tab
    /// or a service worker at any name that it could know.
    host: String,
    token: String,
}

impl AccessControl {
    pub fn new() -> Result<Self> {
        let mut random = [0; 40];
        getrandom(&mut random, GetRandomFlags::empty()).cannot("make the console's token")?;
        let (name, token) = random.split_at(8);
        Ok(Self { host: format!("console-{}.localhost", hex(name)), token: hex(token) })
    }

    /// Returns the URL for the user to open. The token is in its fragment, which a browser does not send to any server.
    pub fn url(&self, port: u16) -> String {
        format!("http://{}:{port}/#token={}", self.host, self.token)
    }

    /// Refuses a request for another host name, or from another origin. Every request has to pass this.
    /// Any port will do, since a tunnel may change it.
    pub fn check_site(&self, headers: &HeaderMap) -> std::result::Result<(), Failure> {
        let host = single_header(headers, header::HOST).unwrap_or_default();
        let is_port = |rest: &str| rest.strip_prefix(':').is_some_and(|port| port.parse::<u16>().is_ok());
        if !host.strip_prefix(&self.host).is_some_and(|rest| rest.is_empty() || is_port(rest)) {
            return Err(refusal(StatusCode::FORBIDDEN, "the console does not answer to this host name"));
        }
        let origin = single_header(headers, header::ORIGIN).and_then(|origin| origin.strip_prefix("http://"));
        let is_foreign_origin = headers.contains_key(header::ORIGIN) && origin != Some(host);
        // A link to the console may be on any page.
        let is_foreign_fetch = single_header(headers, "sec-fetch-site")
            .is_some_and(|site| site != "same-origin")
            && single_header(headers, "sec-fetch-dest") != Some("document");
        if is_foreign_origin || is_foreign_fetch {
            return Err(refusal(StatusCode::FORBIDDEN, "the console does not answer to other origins"));
        }
        Ok(())
    }

    /// Refuses a request that lacks the token. Only the page's own files, which are the same for everyone, are exempt.
    pub fn check_token(&self, headers: &HeaderMap) -> std::result::Result<(), Failure> {
        let given =
            single_header(headers, header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        // Digests are compared, so that the time that the comparison takes says nothing about the token.
        if given.is_some_and(|given| digest(given.as_bytes()) == digest(self.token.as_bytes())) {
            return Ok(());
        }
        Err(refusal(StatusCode::UNAUTHORIZED, "the console's token is missing or wrong"))
    }
}

/// Returns the header's value, or `None` if the header is missing, is repeated, or is not text.
fn single_header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).iter();
    let first = values.next()?;
    if values.next().is_some() {
        return None;
    }
    first.to_str().ok()
}

fn refusal(status: StatusCode, message: &str) -> Failure {
    Failure { status, error: Error::new(message).fix("open the whole URL that `gabion console` printed") }
}
