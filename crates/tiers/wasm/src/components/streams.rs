//! A component's standard streams, and the streams of its files.

use std::sync::Arc;

use gabion_light::files::Handle;
use gabion_light::{Process, Stream};
use hyper::body::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use wasmtime_wasi::async_trait;
use wasmtime_wasi::cli::{IsTerminal, StdinStream, StdoutStream};
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

/// The limit on the bytes that one read of a file returns, and that one write to its stream is offered.
pub const MAX_CHUNK_SIZE: usize = 1 << 20;

/// A component's standard input.
#[derive(Clone)]
pub struct Input(pub Arc<Process>);

impl IsTerminal for Input {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdinStream for Input {
    /// Only WASI 0.3 calls this, and that version is not linked.
    fn async_stream(&self) -> Box<dyn AsyncRead + Send + Sync> {
        Box::new(tokio::io::empty())
    }

    fn p2_stream(&self) -> Box<dyn InputStream> {
        Box::new(self.clone())
    }
}

#[async_trait]
impl Pollable for Input {
    async fn ready(&mut self) {
        let _ = self.0.readable().await;
    }
}

impl InputStream for Input {
    fn read(&mut self, size: usize) -> StreamResult<Bytes> {
        self.0.check_running().map_err(|ended| StreamError::Trap(ended.into()))?;
        self.0.read_now(size).map(Bytes::from).ok_or(StreamError::Closed)
    }
}

/// A component's standard output or standard error.
#[derive(Clone)]
pub struct Output {
    process: Arc<Process>,
    stream: Stream,
    /// The bytes that `check_write` last allowed, less those that have been written since.
    permit: usize,
}

impl Output {
    pub fn new(process: &Arc<Process>, stream: Stream) -> Self {
        Self { process: process.clone(), stream, permit: 0 }
    }
}

impl IsTerminal for Output {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Output {
    /// Only WASI 0.3 calls this, and that version is not linked.
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

#[async_trait]
impl Pollable for Output {
    async fn ready(&mut self) {
        let _ = self.process.writable(self.stream).await;
    }
}

impl OutputStream for Output {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let left = self.permit.checked_sub(bytes.len());
        self.permit = left.ok_or_else(|| StreamError::trap("it wrote more than it was allowed to"))?;
        self.process.write_now(self.stream, &bytes).map_err(|ended| StreamError::Trap(ended.into()))
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        self.permit = self.process.write_capacity(self.stream);
        self.process.check_running().map(|()| self.permit).map_err(|ended| StreamError::Trap(ended.into()))
    }
}

/// A stream that reads or writes a file.
pub struct FileStream {
    pub process: Arc<Process>,
    pub handle: Arc<Handle>,
    /// The offset of the next read or write. A stream that has none appends.
    pub position: Option<u64>,
}

fn stream_error(errno: rustix::io::Errno) -> StreamError {
    StreamError::LastOperationFailed(std::io::Error::from(errno).into())
}

#[async_trait]
impl Pollable for FileStream {
    async fn ready(&mut self) {}
}

impl InputStream for FileStream {
    fn read(&mut self, size: usize) -> StreamResult<Bytes> {
        let mut bytes = vec![0; size.min(MAX_CHUNK_SIZE)];
        let position = self.position.get_or_insert(0);
        let count = self.handle.read_at(&mut bytes, *position).map_err(stream_error)?;
        *position = position.saturating_add(count as u64);
        bytes.truncate(count);
        if count == 0 && size > 0 { Err(StreamError::Closed) } else { Ok(bytes.into()) }
    }
}

impl OutputStream for FileStream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.process.end_if_too_large(self.handle.write_all(&bytes, self.position)).map_err(stream_error)?;
        self.position = self.position.map(|position| position.saturating_add(bytes.len() as u64));
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        self.process.check_running().map(|()| MAX_CHUNK_SIZE).map_err(|ended| StreamError::Trap(ended.into()))
    }
}
