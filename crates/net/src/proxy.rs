//! The host's own HTTP proxy, which the gateway uses once the policy has allowed a connection.

use std::io;

use base64::Engine;
use gabion_policy::{Host, split_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_RESPONSE_HEAD: usize = 16 * 1024;

pub(crate) struct Proxy {
    pub host: Host,
    pub port: u16,
    /// Lines to add to each request: the login, which the sandbox never sees.
    pub headers: String,
}

fn variable(name: &str) -> Option<String> {
    [name.to_owned(), name.to_uppercase()]
        .into_iter()
        .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

impl Proxy {
    pub fn for_destination(host: &Host, port: u16) -> Result<Option<Self>, String> {
        let names: &[&str] = match port {
            80 => &["http_proxy", "all_proxy"],
            443 => &["https_proxy", "all_proxy"],
            _ => &["https_proxy", "http_proxy", "all_proxy"],
        };
        let is_exempt = || {
            variable("no_proxy")
                .is_some_and(|list| list.split([',', ' ']).any(|entry| exempts(entry, host, port)))
        };
        let Some((name, url)) =
            names.iter().find_map(|name| Some((name, variable(name)?))).filter(|_| !is_exempt())
        else {
            return Ok(None);
        };
        // The value may hold a password, so the error names only the variable.
        Self::parse(&url)
            .map(Some)
            .ok_or_else(|| format!("{name} is not of the form http://[USER:PASSWORD@]HOST[:PORT]"))
    }

    fn parse(url: &str) -> Option<Self> {
        let rest =
            url.strip_prefix("http://").or((!url.contains("://")).then_some(url))?.trim_end_matches('/');
        let (login, authority) =
            rest.rsplit_once('@').map_or((None, rest), |(login, authority)| (Some(login), authority));
        let (host, port) = split_port(authority);
        let header = |login: &str| {
            let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
            format!(
                "Proxy-Authorization: Basic {}\r\n",
                base64::engine::general_purpose::STANDARD.encode(login)
            )
        };
        let port = port.map_or(Some(80), |port| port.parse().ok())?;
        Some(Self { host: Host::parse(host).ok()?, port, headers: login.map(header).unwrap_or_default() })
    }

    pub async fn tunnel(&self, stream: &mut TcpStream, authority: &str) -> io::Result<()> {
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{}\r\n", self.headers);
        stream.write_all(request.as_bytes()).await?;
        // A byte at a time, as what follows the head belongs to the sandbox.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_RESPONSE_HEAD {
            head.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&head), response.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..=299)) => Ok(()),
            (_, Some(407)) => {
                Err(io::Error::other("it answered 407, so check the USER:PASSWORD@ in its URL"))
            }
            (_, Some(code)) => Err(io::Error::other(format!("it answered {code}"))),
            _ => Err(io::Error::other("its answer is not HTTP")),
        }
    }
}

/// Whether an entry of `no_proxy` covers the destination.
fn exempts(entry: &str, host: &Host, port: u16) -> bool {
    let (pattern, only_port) = split_port(entry.trim());
    let covers = match (Host::parse(pattern.trim_start_matches(['*', '.'])), host) {
        (Ok(Host::Name(parent)), Host::Name(name)) => *name == parent || name.is_below(&parent),
        (Ok(other), _) => other == *host,
        (Err(_), Host::Address(address)) if pattern != "*" => {
            pattern.parse::<ipnet::IpNet>().is_ok_and(|range| range.contains(address))
        }
        (Err(_), _) => pattern == "*",
    };
    covers && only_port.is_none_or(|only| only.parse() == Ok(port))
}
