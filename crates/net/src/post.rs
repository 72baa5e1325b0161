//! A request of Gabion's own, such as the one that renews a login. No sandbox has a part in it.

use std::error::Error;
use std::time::Duration;

use gabion_base::{Context, Result};
use gabion_policy::{Binding, NetworkPolicy};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;

use crate::dial::{self, Failure};
use crate::tls::Roots;

const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_REPLY: usize = 1 << 20;

/// Over HTTPS, with no redirect followed. Returns the status and the body.
pub fn post(roots: &Roots, url: &str, content_type: &str, body: String) -> Result<(u16, Vec<u8>)> {
    let action = format!("reach {url}");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().cannot(&action)?;
    let reply = runtime
        .block_on(async { tokio::time::timeout(PATIENCE, exchange(roots, url, content_type, body)).await });
    runtime.shutdown_background();
    reply.cannot(&action)?.cannot(&action)
}

async fn exchange(
    roots: &Roots,
    url: &str,
    content_type: &str,
    body: String,
) -> std::result::Result<(u16, Vec<u8>), Box<dyn Error + Send + Sync>> {
    let url: Uri = url.parse()?;
    let authority =
        url.authority().filter(|_| url.scheme_str() == Some("https")).ok_or("it is not an https URL")?;
    let binding = Binding::new("a login", authority.as_str())?;
    let (host, port) = (binding.host.clone(), binding.port);
    let policy = NetworkPolicy { secrets: vec![binding], host_ports: vec![port], ..NetworkPolicy::default() };
    let upstream = dial::dial(&policy, &host, port).await.map_err(|failure| match failure {
        Failure::Refused(refusal) => refusal.to_string(),
        Failure::Unreachable(_, reason) => reason,
    })?;
    let stream = roots.connect(&host, Vec::new(), upstream.stream).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::post(url.path_and_query().map_or("/", |target| target.as_str()))
        .header(HOST, authority.as_str())
        .header(USER_AGENT, "gabion")
        .header(ACCEPT, "application/json")
        .header(CONTENT_TYPE, content_type);
    let reply = sender.send_request(request.body(Full::new(Bytes::from(body)))?).await?;
    Ok((reply.status().as_u16(), Limited::new(reply, LARGEST_REPLY).collect().await?.to_bytes().into()))
}
