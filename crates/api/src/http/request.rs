//! A request, read within limits.

use std::str::FromStr;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, HeaderMap};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::{Failure, Outcome};
use crate::allowance::Share;
use crate::server::Server;

/// How long a client may send nothing of a body, or take nothing of a stream.
pub const STALL: Duration = Duration::from_secs(60);
const OF_ONE_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

pub struct Request {
    pub head: Parts,
    /// Until it has been passed on.
    pub body: Option<Incoming>,
    pub is_encrypted: bool,
    /// A router at a node, or a node at a router.
    pub is_from_peer: bool,
    /// For the log, once it is known.
    pub key: Option<String>,
    /// What is held of its body.
    pub memory: Option<Share>,
}

impl Request {
    /// For when it has shown a token of this key's.
    pub fn admit(&mut self, server: &Server, key: &str) -> Outcome<()> {
        self.key = Some(key.to_owned());
        server.bodies.take(key, 0).map(|share| self.memory = Some(share))
    }

    pub fn hold(&mut self, bytes: usize) -> Outcome<()> {
        self.memory.as_mut().map_or(Ok(()), |share| share.resize(bytes))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn bearer(&self) -> Option<&str> {
        self.header("authorization")?.strip_prefix("Bearer ")
    }

    /// That of a key.
    pub fn token(&self) -> &str {
        self.header("x-api-key").or(self.bearer()).unwrap_or_default()
    }

    /// What all retries of one call of this key's have in common.
    pub fn attempt(&self, key: &str) -> Option<String> {
        let given = self.header("idempotency-key").filter(|_| self.head.method == hyper::Method::POST)?;
        let path = self.head.uri.path_and_query()?;
        Some(gabion_base::digest(format!("{key} {path} {given}").as_bytes()))
    }

    /// With its port.
    pub fn host(&self) -> &str {
        self.head
            .uri
            .authority()
            .map(|authority| authority.as_str())
            .or_else(|| self.header("host"))
            .unwrap_or_default()
    }

    pub fn segments(&self) -> Vec<String> {
        let parts = self.head.uri.path().split('/').skip(1);
        parts.map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()).collect()
    }

    pub fn query(&self, known: &[&str]) -> Outcome<Query> {
        Query::parse(self.head.uri.query().unwrap_or_default(), known)
    }

    /// If the client has said.
    pub fn length(&self) -> Option<u64> {
        self.body.as_ref()?.size_hint().exact()
    }

    /// The next piece of the body, which is never empty.
    pub async fn chunk(&mut self) -> Outcome<Option<Bytes>> {
        let stalled =
            |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "nothing of the body came for 60 seconds");
        tokio::time::timeout(STALL, self.chunk_whenever()).await.map_err(stalled)?
    }

    pub async fn chunk_whenever(&mut self) -> Outcome<Option<Bytes>> {
        let Some(body) = &mut self.body else { return Ok(None) };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| Failure::invalid("the body broke off"))?;
            if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    pub async fn whole(&mut self, most: usize) -> Outcome<Vec<u8>> {
        let (too_large, mut bytes) =
            (|| Failure::too_large(format!("the body is over {} MiB", most >> 20)), Vec::new());
        if self.length().is_some_and(|length| length > most as u64) {
            return Err(too_large());
        }
        while let Some(chunk) = self.chunk().await? {
            (bytes.len() + chunk.len() <= most).then(|| bytes.extend(chunk)).ok_or_else(too_large)?;
            self.hold(bytes.len())?;
        }
        Ok(bytes)
    }

    /// A client that cannot finish sending does not read why it was refused.
    pub async fn drain(&mut self) {
        const MOST: usize = 16 << 20;
        if self.length().is_some_and(|length| length > MOST as u64)
            || self.head.headers.contains_key("expect")
        {
            return;
        }
        let mut drained = 0;
        while let Ok(Ok(Some(chunk))) =
            tokio::time::timeout(Duration::from_millis(200), self.chunk_whenever()).await
        {
            drained += chunk.len().max(64 * 1024);
            if drained > 4 * MOST {
                return;
            }
        }
    }
}

pub fn end_hop(headers: &mut HeaderMap) {
    let listed =
        headers.get_all(CONNECTION).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let listed: Vec<String> = listed.map(|name| name.trim().to_ascii_lowercase()).collect();
    listed.iter().map(String::as_str).chain(OF_ONE_HOP).for_each(|name| drop(headers.remove(name)));
}

/// No body is an empty object.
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

pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn any(text: &str) -> Self {
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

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

    /// It may be repeated, or have commas.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.0.iter().filter(|(known, _)| known == name);
        values.flat_map(|(_, value)| value.split(',')).filter(|value| !value.is_empty()).collect()
    }

    pub fn choices(&self, name: &str, known: &[&str]) -> Outcome<Vec<&str>> {
        let chosen = self.list(name);
        let is_fine = chosen.iter().all(|value| known.contains(value));
        is_fine
            .then_some(chosen)
            .ok_or_else(|| Failure::invalid(format!("{name} must be one of {}", known.join(", "))))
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

    pub fn limit(&self, usual: usize, most: usize) -> Outcome<usize> {
        let limit = Some(self.value("limit")?.unwrap_or(usual)).filter(|limit| (1..=most).contains(limit));
        limit.ok_or_else(|| Failure::invalid(format!("limit must be from 1 to {most}")))
    }
}
