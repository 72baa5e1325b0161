//! Decides which part of the API a request is for.

mod control;

use std::sync::Arc;

use gabion_http::observe::Gauges;
use gabion_http::{Front, Health, Outcome, Reply, Request, Response};
use gabion_protocol::route::{ENVD_PORT, Entry, INTERPRETER_PORT, Target, check_head, target};
use gabion_protocol::trust::Role;
use gabion_protocol::wire;
use hyper::Method;
use tokio_rustls::TlsAcceptor;

use crate::cluster::{self, Admitted};
use crate::server::Server;
use crate::{envd, interpreter, ports, templates, volumes};

impl Front for Server {
    const MAX_CONNECTIONS: u64 = 4096;
    const PEER: &'static str = Role::Router.name();

    fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    fn tls(&self) -> Option<TlsAcceptor> {
        Some(self.tls.clone())
    }

    async fn answer(self: Arc<Self>, mut request: Request) -> Response {
        let target = target(&self.domain, &request);
        let entry = Entry::of(&request, &target);
        // Each router makes a call every second, so a node logs such calls, and probes, only if they fail.
        let is_routine =
            self.node.is_some() && (!request.is_from_peer || request.header(wire::CALL).is_some());
        match dispatch(&self, &mut request, target).await {
            Ok(response) if is_routine => response,
            outcome => entry.close(&self.gauges, &mut request, outcome).await,
        }
    }
}

async fn dispatch(server: &Arc<Server>, request: &mut Request, target: Outcome<Target>) -> Outcome<Response> {
    let target = check_head(request, target)?;
    let _pass = match &server.node {
        Some(node) => match cluster::admit(server, node, request).await? {
            Admitted::Answered(response) => return Ok(response),
            Admitted::Passed(pass) => pass,
        },
        None => None,
    };
    let segments = request.segments();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    match (target, &request.head.method, &segments[..]) {
        (Some((id, ENVD_PORT)), ..) => envd::answer(server, Some(&id), request).await,
        (Some((id, INTERPRETER_PORT)), ..) => interpreter::answer(server, &id, request).await,
        (Some((id, port)), ..) => ports::answer(server, &id, port, request).await,
        (None, _, ["files"]) => envd::answer(server, None, request).await,
        (None, &Method::GET, ["health"]) => Ok(Reply::ok(Health::OK).into()),
        (None, _, ["volumecontent", id, what]) => {
            let subject = request.header(wire::SUBJECT).map(str::to_owned);
            let evicted = async {
                let node = server.node.as_ref()?;
                Some(node.eviction(subject.as_ref()?).await)
            };
            tokio::select! {
                answer = volumes::content::answer(server, id, what, request) => answer,
                Some(failure) = evicted => Err(failure),
            }
        }
        (None, &Method::PUT, ["gabion", "v1", "uploads", key, hash]) => {
            templates::uploads::receive(server, key, hash, request).await
        }
        _ => control::answer(server, request).await,
    }
}
