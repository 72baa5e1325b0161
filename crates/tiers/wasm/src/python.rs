//! Starts this build of CPython, and provides the two imports through which it makes HTTP requests. In a
//! request or a reply, each field is its length followed by its bytes.

use std::time::Duration;

use gabion_light::http::{Failure, Reply};
use gabion_light::{Process, block_on};
use wasmtime::{Caller, Linker, Store};

use crate::wasi::{Instance, WasiCall};

const PRELUDE: &str = include_str!("prelude.py");
const ENTRY_POINT: &str = "bashkit_run";
const IMPORT_MODULE: &str = "bashkit";

// These are the results of the imports.
const DONE: u32 = 0;
const UNREACHABLE: u32 = 1;
const TIMED_OUT: u32 = 2;
const INVALID: u32 = 3;

const MAX_HEADERS: u32 = 256;

/// Runs the prelude as a program of its own, and then the command. The interpreter was started before the
/// module was built, so it has no hook for a prelude.
pub fn run(store: &mut Store<Instance>, instance: wasmtime::Instance) -> wasmtime::Result<u8> {
    let entry = instance.get_typed_func::<(), i32>(&mut *store, ENTRY_POINT)?;
    let argv =
        std::mem::replace(&mut store.data_mut().argv, ["python", "-c", PRELUDE].map(Into::into).into());
    entry.call(&mut *store, ())?;
    store.data_mut().argv = argv;
    Ok(entry.call(store, ())? as u8)
}

/// Reads the fields of a request from the start of a slice.
struct FieldReader<'a>(&'a [u8]);

impl FieldReader<'_> {
    fn number(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn bytes(&mut self) -> Option<Vec<u8>> {
        let length = self.number()? as usize;
        self.0.split_off(..length).map(<[u8]>::to_vec)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?).ok()
    }
}

/// An HTTP request of the interpreter's.
struct Request {
    method: String,
    url: String,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Request {
    fn parse(encoded: &[u8]) -> Option<Self> {
        let mut fields = FieldReader(encoded);
        let method = fields.text()?;
        let url = fields.text()?;
        let count = fields.number()?;
        if count > MAX_HEADERS {
            return None;
        }
        let mut headers = Vec::new();
        for _ in 0..count {
            let name = fields.text()?;
            let value = fields.text()?;
            headers.push((name, value));
        }
        Some(Self { method, url, headers, body: fields.bytes()? })
    }
}

/// Sends an encoded request, and returns the encoded reply.
async fn fetch(process: &Process, request: &[u8]) -> Result<Vec<u8>, Failure> {
    let request = Request::parse(request).ok_or_else(|| Failure::Invalid("it is malformed".into()))?;
    let Reply { status, headers, body } =
        process.fetch(&request.method, &request.url, &request.headers, request.body).await?;
    let mut reply = [status.into(), headers.len() as u32].map(u32::to_le_bytes).concat();
    for (name, value) in &headers {
        push_field(&mut reply, name.as_bytes());
        push_field(&mut reply, value.as_bytes());
    }
    push_field(&mut reply, &body);
    Ok(reply)
}

fn push_field(encoded: &mut Vec<u8>, field: &[u8]) {
    encoded.extend((field.len() as u32).to_le_bytes());
    encoded.extend(field);
}

/// Sends a request, and writes the size of the reply at `size_at`. The reply, or the error's message, is kept for
/// [`http_take`]. A negative `millis` means no time limit.
fn http_request(
    mut caller: Caller<'_, Instance>,
    at: u32,
    length: u32,
    millis: i64,
    size_at: u32,
) -> wasmtime::Result<u32> {
    let mut call = WasiCall::from_caller(&mut caller)?;
    let process = &call.instance.process;
    let request = call.bytes(at, length)?;
    let timeout = millis.try_into().map_or(Duration::MAX, Duration::from_millis);
    let exchange = async { tokio::time::timeout(timeout, fetch(process, request)).await };
    let (code, reply) = match block_on(process.unless_ended(exchange))?? {
        Ok(Ok(reply)) => (DONE, reply),
        Ok(Err(failure @ Failure::Invalid(_))) => (INVALID, failure.to_string().into()),
        Ok(Err(failure)) => (UNREACHABLE, failure.to_string().into()),
        Err(_) => (TIMED_OUT, "the request timed out".into()),
    };
    call.put(size_at, &(reply.len() as u32).to_le_bytes())?;
    call.instance.pending_reply = reply;
    Ok(code)
}

/// Copies the kept reply into the interpreter's buffer, which must have exactly its size.
fn http_take(mut caller: Caller<'_, Instance>, at: u32, length: u32) -> wasmtime::Result<u32> {
    let mut call = WasiCall::from_caller(&mut caller)?;
    let reply = std::mem::take(&mut call.instance.pending_reply);
    if reply.len() != length as usize {
        return Ok(INVALID);
    }
    match call.put(at, &reply) {
        Ok(()) => Ok(DONE),
        Err(_) => Ok(INVALID),
    }
}

pub fn add_imports(linker: &mut Linker<Instance>) -> wasmtime::Result<()> {
    linker.func_wrap(IMPORT_MODULE, "http_request", http_request)?;
    linker.func_wrap(IMPORT_MODULE, "http_take", http_take)?;
    Ok(())
}
