//! Runs components, with WASI 0.2. Wasmtime's implementation serves everything but the files, the standard
//! streams and the sending of requests.

mod files;
mod streams;

use std::sync::Arc;

use gabion_light::http::Failure;
use gabion_light::{Command, Process, Stream, block_on};
use http_body_util::BodyExt;
use hyper::{Request, Response};
use wasmtime::component::{Component, HasSelf, Linker, ResourceTable};
use wasmtime_wasi::p2::bindings::CommandPre;
use wasmtime_wasi::p2::bindings::filesystem::{preopens, types};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{
    Error, RequestOptions, WasiBody, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks, WasiHttpView,
};

use crate::command;
use crate::memory::MemoryLimiter;
use crate::store::new_store;

/// The limit on a component's resources, such as files, streams and requests, all together.
const MAX_RESOURCES: usize = 4096;

/// A component whose imports have been resolved.
pub type Linked = CommandPre<Instance>;

/// The host's state for one running component.
pub struct Instance {
    memory_limiter: MemoryLimiter,
    directory: std::path::PathBuf,
    table: ResourceTable,
    wasi: WasiCtx,
    http: WasiHttpCtx,
    gateway: GatewayHooks,
}

impl WasiView for Instance {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for Instance {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { hooks: &mut self.gateway, table: &mut self.table, ctx: &mut self.http }
    }
}

/// Sends a component's HTTP requests through the gateway.
struct GatewayHooks(Arc<Process>);

type BoxedFuture<T> = Box<dyn Future<Output = Result<T, Error>> + Send>;

impl WasiHttpHooks for GatewayHooks {
    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _: BoxedFuture<()>,
    ) -> BoxedFuture<(Response<WasiBody>, BoxedFuture<()>)> {
        let process = self.0.clone();
        let timeout =
            options.and_then(|options| options.first_byte_timeout).unwrap_or(std::time::Duration::MAX);
        Box::new(async move {
            let sent = tokio::time::timeout(timeout, process.send(request)).await;
            let response = sent.map_err(|_| Error::HttpResponseTimeout)?.map_err(to_wasi_error)?;
            let response = response.map(|body| body.map_err(Error::Hyper).boxed_unsync());
            Ok((response, Box::new(async { Ok(()) }) as BoxedFuture<()>))
        })
    }
}

fn to_wasi_error(failure: Failure) -> Error {
    match failure {
        Failure::Denied(_) => Error::HttpRequestDenied,
        Failure::Invalid(_) => Error::HttpRequestUriInvalid,
        Failure::Unreachable(cause) => Error::Connect(cause),
        Failure::Tls(cause) => Error::Tls(cause),
        Failure::Broken(_) | Failure::TooLarge => Error::HttpProtocolError,
    }
}

/// Resolves a component's imports to Wasmtime's WASI, with our filesystem in the place of its own.
pub fn link(component: &Component) -> wasmtime::Result<Linked> {
    let mut linker = Linker::new(component.engine());
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    linker.allow_shadowing(true);
    types::add_to_linker::<_, HasSelf<Instance>>(&mut linker, |instance| instance)?;
    preopens::add_to_linker::<_, HasSelf<Instance>>(&mut linker, |instance| instance)?;
    CommandPre::new(linker.instantiate_pre(component)?)
}

/// Runs a new instance of a component, and returns its exit status.
pub fn run(linked: &Linked, memory_limiter: MemoryLimiter, command: &Command) -> wasmtime::Result<u8> {
    let process = memory_limiter.process.clone();
    let mut wasi = WasiCtx::builder();
    for entry in command::variables(command) {
        if let Some((name, value)) = entry.to_string_lossy().split_once('=') {
            wasi.env(name, value);
        }
    }
    wasi.args(&command.argv.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>())
        .stdin(streams::Input(process.clone()))
        .stdout(streams::Output::new(&process, Stream::Stdout))
        .stderr(streams::Output::new(&process, Stream::Stderr))
        .allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false);
    let mut table = ResourceTable::new();
    table.set_max_capacity(MAX_RESOURCES);
    let directory = command.directory.clone();
    let gateway = GatewayHooks(process.clone());
    let instance =
        Instance { memory_limiter, directory, table, wasi: wasi.build(), http: WasiHttpCtx::new(), gateway };
    let mut store = new_store(linked.engine(), &process, instance)?;
    store.limiter(|instance| &mut instance.memory_limiter);
    let run =
        async move { linked.instantiate_async(&mut store).await?.wasi_cli_run().call_run(&mut store).await };
    let exit = block_on(process.unless_ended(run))???;
    Ok(if exit.is_ok() { 0 } else { 1 })
}
