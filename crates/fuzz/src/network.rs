//! Targets for what a sandbox sends to the gateway. Where a real server's parser is at hand, the gateway's must agree with it.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Mutex;

use futures_util::FutureExt;
use gabion_net::Push;
use gabion_net::dns::{Question, Reply};
use gabion_net::inspect::Inspector;
use gabion_policy::{Host, split_port};
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;

use crate::input::split_piece_size;

/// Parses the input as a DNS question, and checks each kind of reply to it.
pub fn dns(input: &[u8]) {
    let Some(question) = Question::parse(input) else { return };
    if let Some(name) = question.name() {
        assert!(question.written().eq_ignore_ascii_case(name.as_str()));
    }
    question.type_name();
    for reply in [Reply::Address(Ipv4Addr::LOCALHOST), Reply::NoData, Reply::NoSuchName] {
        let reply = question.reply(&reply);
        assert!(reply.len() <= input.len() + 16 && reply[..2] == input[..2]);
        // A reply must not parse as a question, or two resolvers could answer each other for ever.
        assert!(Question::parse(&reply).is_none());
    }
}

fn is_allowed(host: &Host) -> bool {
    host.to_string() == "good.test"
}

/// Returns the bytes that the gateway's inspector lets through to the server.
fn forwarded_bytes(input: &[u8], port: u16) -> Vec<u8> {
    let (bytes, size) = split_piece_size(input);
    let mut inspector = Inspector::new(port, None, &is_allowed);
    let mut passed = Vec::new();
    for piece in bytes.chunks(size) {
        let Ok(allowed) = inspector.pass(piece) else { break };
        passed.extend_from_slice(&allowed);
    }
    assert!(bytes.starts_with(&passed));
    passed
}

/// Checks that rustls finds no server name but the allowed one in what was passed on.
pub fn tls(input: &[u8]) {
    for port in [443, 8443] {
        let passed = forwarded_bytes(input, port);
        let mut acceptor = rustls::server::Acceptor::default();
        let mut rest = &passed[..];
        while !rest.is_empty() && acceptor.read_tls(&mut rest).is_ok() {
            match acceptor.accept() {
                Ok(None) => continue,
                Ok(Some(hello)) => {
                    let name = hello.client_hello().server_name().map(str::to_owned);
                    assert!(name.iter().all(|name| is_allowed(&Host::parse(name).unwrap())), "{name:?}");
                }
                Err(_) => {}
            }
            break;
        }
    }
}

/// Checks that hyper finds no host but the allowed one in any request that was passed on.
pub fn http(input: &[u8]) {
    for port in [80, 8080] {
        let passed = forwarded_bytes(input, port);
        let hosts = Mutex::new(Vec::new());
        let answer = async |request: hyper::Request<Incoming>| {
            let headers = request.headers().get_all("host").iter().map(|host| host.as_bytes());
            let all = headers.chain(request.uri().authority().map(|host| host.as_str().as_bytes()));
            hosts.lock().unwrap().extend(all.map(|host| String::from_utf8_lossy(host).into_owned()));
            request.into_body().collect().await.map(|_| hyper::Response::new(Empty::<Bytes>::new()))
        };
        let connection = TokioIo::new(tokio::io::join(&passed[..], tokio::io::sink()));
        let server = hyper::server::conn::http1::Builder::new()
            .half_close(true)
            .serve_connection(connection, hyper::service::service_fn(&answer));
        let _ = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(server);
        for host in hosts.lock().unwrap().iter() {
            assert!(Host::parse(split_port(host).0).is_ok_and(|host| is_allowed(&host)), "{host:?}");
        }
    }
}

/// Checks that a git push is judged the same however it is cut up, and is passed on whole.
pub fn push(input: &[u8]) {
    let (bytes, size) = split_piece_size(input);
    let read = |size: usize| {
        let frames =
            bytes.chunks(size).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece))));
        let mut body = StreamBody::new(futures_util::stream::iter(frames));
        let (push, start) = Push::read(&mut body).now_or_never().unwrap()?;
        assert_eq!([start, body.collect().now_or_never().unwrap().unwrap().to_bytes()].concat(), bytes);
        for update in &push.updates {
            assert!(update.name.starts_with("refs/") && !update.name.contains([' ', '\n', '\0']));
        }
        Ok::<_, &str>((push.rejection("no"), push.updates))
    };
    assert_eq!(read(size), read(usize::MAX));
}
