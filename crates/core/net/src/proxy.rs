//! The HTTP proxy that the host's environment names. The gateway uses it once the policy has allowed a connection.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_policy::{Host, split_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_RESPONSE_HEAD_SIZE: usize = 16 * 1024;

pub(crate) struct Proxy {
    pub host: Host,
    pub port: u16,
    /// The header lines to add to each request. They hold the proxy's login, which the sandbox never sees.
    pub headers: String,
}

impl Proxy {
    /// Returns the proxy for a destination, if the environment names one and `no_proxy` does not exempt it.
    pub fn for_destination(host: &Host, port: u16) -> Result<Option<Self>, String> {
        let variables: &[&str] = match port {
            80 => &["http_proxy", "all_proxy"],
            443 => &["https_proxy", "all_proxy"],
            _ => &["https_proxy", "http_proxy", "all_proxy"],
        };
        let Some((name, url)) = variables.iter().find_map(|name| Some((name, read_variable(name)?))) else {
            return Ok(None);
        };
        if let Some(list) = read_variable("no_proxy")
            && list.split([',', ' ']).any(|entry| exempts(entry, host, port))
        {
            return Ok(None);
        }
        match Self::parse(&url) {
            Some(proxy) => Ok(Some(proxy)),
            // The value may hold a password, so the error names only the variable.
            None => Err(format!("{name} is not of the form http://[USER:PASSWORD@]HOST[:PORT]")),
        }
    }

    /// Parses `[http://][USER:PASSWORD@]HOST[:PORT]`.
    fn parse(url: &str) -> Option<Self> {
        let rest = match url.strip_prefix("http://") {
            Some(rest) => rest,
            None if url.contains("://") => return None,
            None => url,
        };
        let rest = rest.trim_end_matches('/');
        let (headers, authority) = match rest.rsplit_once('@') {
            Some((login, authority)) => (authorization_line(login), authority),
            None => (String::new(), rest),
        };
        let (host, port) = split_port(authority);
        let port = match port {
            Some(port) => port.parse().ok()?,
            None => 80,
        };
        Some(Self { host: Host::parse(host).ok()?, port, headers })
    }

    /// Asks the proxy, with `CONNECT`, to turn the stream into a tunnel to `authority`.
    pub async fn open_tunnel(&self, stream: &mut TcpStream, authority: &str) -> io::Result<()> {
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{}\r\n", self.headers);
        stream.write_all(request.as_bytes()).await?;
        // The response is read a byte at a time, because what follows its head belongs to the sandbox.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_RESPONSE_HEAD_SIZE {
            head.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        let is_complete = matches!(response.parse(&head), Ok(httparse::Status::Complete(_)));
        match response.code {
            Some(200..=299) if is_complete => Ok(()),
            Some(407) => Err(io::Error::other("it answered 407, so check the USER:PASSWORD@ in its URL")),
            Some(code) => Err(io::Error::other(format!("it answered {code}"))),
            None => Err(io::Error::other("its answer is not HTTP")),
        }
    }
}

/// Reads an environment variable under its name in lower case, or else in upper case. An empty one counts as unset.
fn read_variable(name: &str) -> Option<String> {
    let read = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    read(name).or_else(|| read(&name.to_uppercase()))
}

/// Returns the header line for the percent-encoded `USER:PASSWORD` of a proxy's URL.
fn authorization_line(login: &str) -> String {
    let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
    format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(login))
}

/// Whether an entry of `no_proxy` covers the destination. It may be a domain, an address, a range or `*`, and may
/// have a port.
fn exempts(entry: &str, host: &Host, port: u16) -> bool {
    let (pattern, entry_port) = split_port(entry.trim());
    let covers_host = match (Host::parse(pattern.trim_start_matches(['*', '.'])), host) {
        (Ok(Host::Name(domain)), Host::Name(name)) => *name == domain || name.is_below(&domain),
        (Ok(other), _) => other == *host,
        (Err(_), Host::Address(address)) if pattern != "*" => {
            pattern.parse::<ipnet::IpNet>().is_ok_and(|range| range.contains(address))
        }
        (Err(_), _) => pattern == "*",
    };
    covers_host && entry_port.is_none_or(|entry_port| entry_port.parse() == Ok(port))
}
