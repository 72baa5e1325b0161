//! A request and its query, which are read within limits on size and time.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, HeaderMap};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use crate::allowance::{Allowance, Share};
use crate::failure::{Failure, Outcome};

/// How long a client may send nothing of a body, or take nothing of a stream.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The headers that apply to one connection only, and that a proxy must not forward (RFC 9110, section 7.6.1).
const HOP_BY_HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

pub struct Request {
    pub head: Parts,
    /// The body, until it is taken to be forwarded.
    pub body: Option<Incoming>,
    pub is_encrypted: bool,
    /// Whether a router sent it to a node, or a node to a router.
    pub is_from_peer: bool,
    /// The name of the client's key, once that is known. It is for the log.
    pub key: Option<String>,
    /// The key's share of the memory for bodies, to which the buffered part of this one is charged.
    pub memory: Option<Share>,
}

impl Request {
    /// Attributes the request to a key, once it has shown one of that key's tokens. What is buffered of its body is
    /// then charged to the key's share of `bodies`.
    pub fn admit(&mut self, bodies: &Arc<Allowance>, key: &str) -> Outcome<()> {
        self.key = Some(key.to_owned());
        self.memory = Some(bodies.take(key, 0)?);
        Ok(())
    }

    /// Records that `bytes` of the body are now buffered, and fails if the key may not use so much memory.
    pub fn charge_memory(&mut self, bytes: usize) -> Outcome<()> {
        match &mut self.memory {
            Some(share) => share.resize(bytes),
            None => Ok(()),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn bearer(&self) -> Option<&str> {
        self.header("authorization")?.strip_prefix("Bearer ")
    }

    /// Returns the API token that the client sent, or an empty string.
    pub fn token(&self) -> &str {
        self.header("x-api-key").or(self.bearer()).unwrap_or_default()
    }

    /// Returns a digest that is the same for all retries of one call by `key`, if the call has an
    /// `Idempotency-Key`.
    pub fn attempt(&self, key: &str) -> Option<String> {
        if self.head.method != hyper::Method::POST {
            return None;
        }
        let given = self.header("idempotency-key")?;
        let path = self.head.uri.path_and_query()?;
        Some(gabion_base::digest(format!("{key} {path} {given}").as_bytes()))
    }

    /// Returns the host that the client addressed, with its port.
    pub fn host(&self) -> &str {
        self.head
            .uri
            .authority()
            .map(|authority| authority.as_str())
            .or_else(|| self.header("host"))
            .unwrap_or_default()
    }

    /// Returns the decoded segments of the path.
    pub fn segments(&self) -> Vec<String> {
        let parts = self.head.uri.path().split('/').skip(1);
        parts.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).collect()
    }

    /// Parses the query, and refuses any parameter that is not in `known`.
    pub fn query(&self, known: &[&str]) -> Outcome<Query> {
        Query::parse(self.head.uri.query().unwrap_or_default(), known)
    }

    /// Returns the length of the body, if the client has declared it.
    pub fn length(&self) -> Option<u64> {
        self.body.as_ref()?.size_hint().exact()
    }

    /// Returns the next chunk of the body, which is never empty.
    pub async fn chunk(&mut self) -> Outcome<Option<Bytes>> {
        let stalled =
            |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "nothing of the body came for 60 seconds");
        tokio::time::timeout(STALL_TIMEOUT, self.chunk_without_timeout()).await.map_err(stalled)?
    }

    /// Like [`Self::chunk`], but lets the client take as long as it likes.
    pub async fn chunk_without_timeout(&mut self) -> Outcome<Option<Bytes>> {
        let Some(body) = &mut self.body else { return Ok(None) };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Failure::invalid("the body broke off"))?;
            if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    /// Reads the whole body into memory.
    pub async fn read_body(&mut self, max_size: usize) -> Outcome<Vec<u8>> {
        let too_large = || Failure::too_large(format!("the body is over {} MiB", max_size >> 20));
        if self.length().is_some_and(|length| length > max_size as u64) {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if bytes.len() + chunk.len() > max_size {
                return Err(too_large());
            }
            bytes.extend(chunk);
            self.charge_memory(bytes.len())?;
        }
        Ok(bytes)
    }

    /// Discards the rest of the body, within limits, because a client that cannot finish sending does not read why it
    /// was refused.
    pub async fn drain(&mut self) {
        const MAX_LENGTH: usize = 16 << 20;
        if self.length().is_some_and(|length| length > MAX_LENGTH as u64)
            || self.head.headers.contains_key("expect")
        {
            return;
        }
        let mut drained = 0;
        while let Ok(Ok(Some(chunk))) =
            tokio::time::timeout(Duration::from_millis(200), self.chunk_without_timeout()).await
        {
            drained += chunk.len().max(64 * 1024);
            if drained > 4 * MAX_LENGTH {
                return;
            }
        }
    }
}

/// Removes the headers that apply only to the connection on which a message came.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed =
        headers.get_all(CONNECTION).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let listed: Vec<String> = listed.map(|name| name.trim().to_ascii_lowercase()).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP_HEADERS) {
        headers.remove(name);
    }
}

/// Parses a request's body. An empty body counts as an empty object.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    serde_json::from_slice(if body.trim_ascii().is_empty() { b"{}" } else { body }).map_err(|error| {
        let reason = error.to_string();
        match reason.strip_prefix("unknown field ").and_then(|rest| rest.split(',').next()) {
            Some(name) => Failure::invalid(format!(
                "Gabion does not support the field {}",
                &name[..name.floor_char_boundary(100)]
            )),
            None => Failure::invalid(format!(
                "the body is not what this call takes: {}",
                &reason[..reason.floor_char_boundary(300)]
            )),
        }
    })
}

/// The decoded parameters of a URL's query, in their order.
pub struct Query(Vec<(String, String)>);

impl Query {
    /// Parses a query, whatever parameters it has.
    pub fn any(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    /// Parses a query, and refuses any parameter that is not in `known`.
    pub fn parse(text: &str, known: &[&str]) -> Outcome<Self> {
        let Self(pairs) = Self::any(text);
        match pairs.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => {
                Err(Failure::invalid(format!("Gabion does not support the parameter `{name}` here")))
            }
            None => Ok(Self(pairs)),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Returns the values of a parameter that may be repeated, or may have commas between its values.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.0.iter().filter(|(known, _)| known == name);
        values.flat_map(|(_, value)| value.split(',')).filter(|value| !value.is_empty()).collect()
    }

    /// Like [`Self::list`], but refuses any value that is not in `known`.
    pub fn choices(&self, name: &str, known: &[&str]) -> Outcome<Vec<&str>> {
        let chosen = self.list(name);
        if !chosen.iter().all(|value| known.contains(value)) {
            return Err(Failure::invalid(format!("{name} must be one of {}", known.join(", "))));
        }
        Ok(chosen)
    }

    pub fn value<T: FromStr>(&self, name: &str) -> Outcome<Option<T>> {
        self.get(name)
            .map(str::parse)
            .transpose()
            .map_err(|_| Failure::invalid(format!("the parameter {name} is malformed")))
    }

    pub fn time(&self, name: &str) -> Outcome<Option<gabion_base::Time>> {
        let parse = |text| {
            gabion_base::Time::parse(text)
                .ok_or_else(|| Failure::invalid(format!("{name} is not an RFC 3339 time")))
        };
        self.get(name).map(parse).transpose()
    }

    pub fn page_size(&self) -> Outcome<usize> {
        self.limit(100, 1000)
    }

    /// Returns the parameter `limit`, which must be from 1 to `max`.
    pub fn limit(&self, default: usize, max: usize) -> Outcome<usize> {
        let limit = self.value("limit")?.unwrap_or(default);
        if !(1..=max).contains(&limit) {
            return Err(Failure::invalid(format!("limit must be from 1 to {max}")));
        }
        Ok(limit)
    }
}
