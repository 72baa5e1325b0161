//! Reads what a request's head asks for, and rewrites its target for the next hop.
//!
//! A request that a server could read differently than the gateway does is refused.

use gabion_policy::{Host, Request, RequestPath, WEBSOCKET, split_port};
use hyper::header::{CONNECTION, HOST, HeaderName, UPGRADE};
use hyper::http::request::Parts;
use hyper::{Method, Uri, Version};

use super::Interceptor;
use crate::inspect::Forwarding;

/// Some servers take the host from these headers.
const HOST_OVERRIDES: [&str; 4] = ["forwarded", "x-forwarded-host", "x-host", "x-original-host"];
/// Some servers take the method or the path from these headers.
const METHOD_AND_PATH_OVERRIDES: [&str; 5] =
    ["x-http-method", "x-http-method-override", "x-method-override", "x-original-url", "x-rewrite-url"];

/// Returns each parameter's name, decoded and in lower case, with its value as it was written.
pub(super) fn query_parameters(query: &str) -> impl Iterator<Item = (String, &str)> {
    query.split(['&', ';']).map(|parameter| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        (percent_encoding::percent_decode_str(name).decode_utf8_lossy().to_ascii_lowercase(), value)
    })
}

/// Returns the request as the policy sees it. The error says what is ambiguous about it.
///
/// It also removes from `head` any offer to switch to a protocol other than WebSocket.
pub(super) fn parse_request(
    interceptor: &Interceptor,
    head: &mut Parts,
    has_request_rules: bool,
) -> Result<Request, String> {
    let method = head.method.as_str();
    if method.eq_ignore_ascii_case("CONNECT") || method.eq_ignore_ascii_case("TRACE") {
        return Err("CONNECT and TRACE are not passed on".to_owned());
    }
    check_host(interceptor, head)?;
    refuse_headers(head, &HOST_OVERRIDES)?;
    let query = head.uri.query().map(str::to_owned);
    if has_request_rules {
        refuse_headers(head, &METHOD_AND_PATH_OVERRIDES)?;
        if query_parameters(query.as_deref().unwrap_or_default()).any(|(name, _)| name == "_method") {
            return Err("its parameter _method could change what it asks for".to_owned());
        }
    }
    let path = RequestPath::parse(head.uri.path())?;

    let is_websocket = asks_for_websocket(head);
    // The gateway could not read the requests of any other protocol, so the client has to go on with this one.
    if !is_websocket && head.headers.contains_key(UPGRADE) {
        head.headers.remove(UPGRADE);
        head.headers.remove(CONNECTION);
        head.headers.remove("http2-settings");
    }
    let method = if is_websocket { WEBSOCKET } else { head.method.as_str() };
    Ok(Request { method: method.to_owned(), path, query, updates: Vec::new() })
}

fn asks_for_websocket(head: &Parts) -> bool {
    let mut offers = head.headers.get_all(UPGRADE).iter();
    head.version == Version::HTTP_11
        && head.method == Method::GET
        && offers.next().is_some_and(|offer| offer.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && offers.next().is_none()
}

/// Fails if the request has a header with one of these names.
fn refuse_headers(head: &Parts, names: &[&str]) -> Result<(), String> {
    for name in names {
        if head.headers.keys().any(|key| is_same_header(key.as_str(), name)) {
            return Err(format!("its header {name} could change what it asks for"));
        }
    }
    Ok(())
}

/// Behind CGI and the interfaces that follow it, an underscore in a header's name is the same as a hyphen.
fn is_same_header(name: &str, hyphenated: &str) -> bool {
    name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte }).eq(hyphenated.bytes())
}

/// Checks that the request names a host, and that its target and each `Host` header name only the destination.
fn check_host(interceptor: &Interceptor, head: &Parts) -> Result<(), String> {
    if head.uri.authority().is_none() && !head.headers.contains_key(HOST) {
        return Err("it names no host".to_owned());
    }
    let in_target = head.uri.authority().map(|authority| authority.as_str());
    let in_headers = head.headers.get_all(HOST).iter().map(|value| value.to_str().unwrap_or_default());
    for authority in in_target.into_iter().chain(in_headers) {
        let (host, port) = split_port(authority);
        let is_destination = Host::parse(host).is_ok_and(|host| interceptor.is_destination(&host))
            && port.is_none_or(|port| port.parse() == Ok(interceptor.destination.port));
        if !is_destination {
            return Err(format!("it names the host {}", authority.chars().take(300).collect::<String>()));
        }
    }
    Ok(())
}

/// Gives the request the form of target that the next hop expects, with `query` in it. A proxy also gets its login.
pub(super) fn rewrite_target(
    interceptor: &Interceptor,
    head: &mut Parts,
    query: Option<&str>,
) -> Result<(), hyper::http::Error> {
    let is_http2 = head.version == Version::HTTP_2;
    let origin = match (&interceptor.forwarding, head.uri.authority()) {
        (Some(forwarding), _) => format!("http://{}", forwarding.authority),
        (None, Some(authority)) if is_http2 => format!("https://{authority}"),
        (None, None) if query == head.uri.query() => return Ok(()),
        (None, _) => String::new(),
    };
    if !is_http2 && let Some(authority) = head.uri.authority() {
        head.headers.insert(HOST, authority.as_str().parse()?);
    }
    let mut target = origin + head.uri.path();
    if let Some(query) = query {
        target.push('?');
        target.push_str(query);
    }
    head.uri = Uri::try_from(target)?;
    if let Some((name, value)) = interceptor.forwarding.as_ref().and_then(Forwarding::login_header) {
        head.headers.insert(HeaderName::try_from(name)?, value.parse()?);
    }
    Ok(())
}
