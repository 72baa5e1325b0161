//! What a request asks for. One that a server could read otherwise than the gateway does is refused.

use gabion_policy::{Host, Request, RequestPath, WEBSOCKET, split_port};
use hyper::header::{CONNECTION, HOST, UPGRADE};
use hyper::http::request::Parts;
use hyper::{Method, Uri, Version};

use super::Link;

/// Some servers take the host from these.
const HOST_OVERRIDES: [&str; 4] = ["forwarded", "x-forwarded-host", "x-host", "x-original-host"];
/// And the method or the path from these.
const OVERRIDES: [&str; 5] =
    ["x-http-method", "x-http-method-override", "x-method-override", "x-original-url", "x-rewrite-url"];

pub(super) fn parameters(query: &str) -> impl Iterator<Item = (String, &str)> {
    query.split(['&', ';']).map(|parameter| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        (percent_encoding::percent_decode_str(name).decode_utf8_lossy().to_ascii_lowercase(), value)
    })
}

/// Also leaves `head` as it should go to the server. The error says what is ambiguous.
pub(super) fn read(link: &Link, head: &mut Parts, has_rules: bool) -> Result<Request, String> {
    if [Method::CONNECT, Method::TRACE]
        .iter()
        .any(|method| head.method.as_str().eq_ignore_ascii_case(method.as_str()))
    {
        return Err("CONNECT and TRACE are not passed on".to_owned());
    }
    check_host(link, head)?;
    let query = head.uri.query().map(str::to_owned);
    let mut overrides = HOST_OVERRIDES.iter().chain(OVERRIDES.iter().filter(|_| has_rules));
    if let Some(name) = overrides.find(|name| head.headers.keys().any(|key| is_alike(key.as_str(), name))) {
        return Err(format!("its header {name} could change what it asks for"));
    }
    if has_rules && parameters(query.as_deref().unwrap_or_default()).any(|(name, _)| name == "_method") {
        return Err("its parameter _method could change what it asks for".to_owned());
    }
    let path = RequestPath::parse(head.uri.path())?;
    let is_websocket = head.version == Version::HTTP_11
        && head.method == Method::GET
        && head
            .headers
            .get_all(UPGRADE)
            .iter()
            .map(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
            .eq([true]);
    // The requests of any other protocol could not be read, so the client goes on with this one.
    if !is_websocket && head.headers.remove(UPGRADE).is_some() {
        head.headers.remove(CONNECTION);
        head.headers.remove("http2-settings");
    }
    let method = if is_websocket { WEBSOCKET } else { head.method.as_str() }.to_owned();
    Ok(Request { method, path, query, updates: Vec::new() })
}

/// Behind CGI and its heirs, an underscore is a hyphen.
fn is_alike(name: &str, known: &str) -> bool {
    name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte }).eq(known.bytes())
}

fn check_host(link: &Link, head: &Parts) -> Result<(), String> {
    let in_headers = head.headers.get_all(HOST).iter().map(|value| value.to_str().unwrap_or_default());
    let mut authorities =
        head.uri.authority().map(|authority| authority.as_str()).into_iter().chain(in_headers).peekable();
    authorities.peek().ok_or("it names no host")?;
    let is_destination = |authority: &&str| {
        let (host, port) = split_port(authority);
        Host::parse(host).is_ok_and(|host| link.is_named(&host))
            && port.is_none_or(|port| port.parse() == Ok(link.to.port))
    };
    authorities.find(|authority| !is_destination(authority)).map_or(Ok(()), |other| {
        Err(format!("it names the host {}", other.chars().take(300).collect::<String>()))
    })
}

/// Gives it the target that the next hop expects.
pub(super) fn aim(link: &Link, head: &mut Parts, query: Option<&str>) -> Result<(), hyper::http::Error> {
    let start = match (&link.forwarding, head.uri.authority()) {
        (Some(proxy), _) => format!("http://{}", proxy.authority),
        (None, Some(authority)) if head.version == Version::HTTP_2 => format!("https://{authority}"),
        (None, None) if query == head.uri.query() => return Ok(()),
        (None, _) => String::new(),
    };
    if let Some(authority) = head.uri.authority().filter(|_| head.version != Version::HTTP_2) {
        head.headers.insert(HOST, authority.as_str().parse()?);
    }
    let (mark, query) = query.map_or(("", ""), |query| ("?", query));
    head.uri = Uri::try_from(format!("{start}{}{mark}{query}", head.uri.path()))?;
    for (name, value) in link.forwarding.iter().filter_map(|proxy| proxy.headers.trim_end().split_once(": "))
    {
        head.headers.insert(hyper::header::HeaderName::try_from(name)?, value.parse()?);
    }
    Ok(())
}
