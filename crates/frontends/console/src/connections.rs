//! Accepts connections, and takes each request through the access checks to a file of the page or to a call.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use gabion_base::{Context, Error, Result};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::reply::{self, Failure, Reply};
use crate::state::State;
use crate::{calls, page};

const MAX_CONNECTIONS: usize = 256;
/// The most calls that run at once. Each has a thread.
const MAX_CALLS: usize = 64;
const MAX_HEAD_SIZE: usize = 64 << 10;
const MAX_BODY_SIZE: usize = 1 << 20;
/// The time that a client gets to send a request's head, and then again to send its body.
const TIMEOUT: Duration = Duration::from_secs(30);

struct Server {
    state: State,
    connections: Arc<Semaphore>,
    calls: Arc<Semaphore>,
}

pub async fn serve(state: State, listeners: Vec<std::net::TcpListener>) -> Result<()> {
    let server = Arc::new(Server {
        state,
        connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        calls: Arc::new(Semaphore::new(MAX_CALLS)),
    });
    for listener in listeners {
        listener.set_nonblocking(true).cannot("listen")?;
        let listener = TcpListener::from_std(listener).cannot("listen")?;
        tokio::spawn(accept(server.clone(), listener));
    }
    std::future::pending().await
}

async fn accept(server: Arc<Server>, listener: TcpListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the process has run out of descriptors.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Ok(permit) = server.connections.clone().try_acquire_owned() else { continue };
        let _ = stream.set_nodelay(true);
        let server = server.clone();
        let service = service_fn(move |request| {
            let answered = answer(server.clone(), request);
            async { Ok::<_, Infallible>(answered.await.unwrap_or_else(|failure| failure.reply())) }
        });
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MAX_HEAD_SIZE);
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
            drop(permit);
        });
    }
}

async fn answer(server: Arc<Server>, request: Request<Incoming>) -> std::result::Result<Reply, Failure> {
    let (head, body) = request.into_parts();
    server.state.access.check_site(&head.headers)?;
    if head.method == Method::GET
        && let Some(file) = page::file(head.uri.path())
    {
        return Ok(file);
    }
    server.state.access.check_token(&head.headers)?;
    let name = match head.uri.path().strip_prefix("/api/") {
        Some(name) if head.method == Method::POST => name.to_owned(),
        _ => return Err(calls::unknown_route()),
    };

    let read = tokio::time::timeout(TIMEOUT, Limited::new(body, MAX_BODY_SIZE).collect()).await;
    let Ok(Ok(body)) = read else {
        return Err(Failure::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the request is over 1 MiB, or too slow",
            "send less",
        ));
    };
    let permit = server.calls.clone().try_acquire_owned().map_err(|_| {
        let message = format!("the console is at work on {MAX_CALLS} requests");
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, message, "close some of its tabs")
    })?;
    let work = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        calls::answer(&server.state, &name, &body.to_bytes()).map(|value| reply::json(&value))
    });
    work.await.map_err(|cause| Error::cannot("answer", &cause))?
}
