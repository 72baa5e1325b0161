//! MCP over a pair of pipes, with one message on each line. The SDK's own transport is not used, because it has no answer to a
//! line that is too long or is not a message.

use std::io;
use std::sync::Arc;

use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{RoleClient, RoleServer};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::Mutex;

/// The limit on a message from a client, in bytes.
pub const MAX_MESSAGE_SIZE: usize = 4 << 20;
/// The limit on a message from a server behind the gateway.
const MAX_RESULT_SIZE: usize = 16 << 20;
/// How many bytes at each end of an oversized message are searched for its id.
const ID_SEARCH_LENGTH: usize = 200;

// The error codes of JSON-RPC 2.0.
const PARSE_ERROR: i32 = -32_700;
const INVALID_REQUEST: i32 = -32_600;

pub struct LineTransport {
    input: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    output: Arc<Mutex<Box<dyn AsyncWrite + Send + Unpin>>>,
    /// What has arrived of the next line, up to just past the size limit.
    partial_line: Vec<u8>,
    has_had_request: bool,
}

fn error_reply(id: &Value, code: i32, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } })
}

/// Returns the reply to a message that is too large. `kept` is what was kept of it, in which its id is looked for. Clients
/// write the id near the start, or at the end.
pub fn too_large_error(kept: &[u8]) -> Value {
    let id = id_at_start(kept).filter(|id| !id.is_null()).or_else(|| id_at_end(kept));
    error_reply(&id.unwrap_or_default(), INVALID_REQUEST, "the message is over 4 MiB")
}

/// Finds the id of a message that has it before its parameters.
fn id_at_start(line: &[u8]) -> Option<Value> {
    let start = String::from_utf8_lossy(&line[..line.len().min(ID_SEARCH_LENGTH)]);
    let before_parameters = start.split("\"params\"").next().unwrap_or_default();
    let (_, after_name) = before_parameters.split_once("\"id\"")?;
    let value = after_name.trim_start().strip_prefix(':')?;
    serde_json::Deserializer::from_str(value).into_iter::<Value>().next()?.ok()
}

/// Finds the id of a message that ends like `"id":7}`.
fn id_at_end(line: &[u8]) -> Option<Value> {
    let end = String::from_utf8_lossy(&line[line.len().saturating_sub(ID_SEARCH_LENGTH)..]);
    let (_, value) = end.trim_end().strip_suffix('}')?.rsplit_once("\"id\":")?;
    serde_json::from_str(value).ok()
}

/// Parses a client's message. The error is the JSON-RPC reply to send back.
pub fn parse(bytes: &[u8]) -> Result<ClientJsonRpcMessage, Value> {
    let value: Value = serde_json::from_slice(bytes)
        .map_err(|why| error_reply(&Value::Null, PARSE_ERROR, &format!("the message is not JSON: {why}")))?;
    let id = if value["id"].is_string() || value["id"].is_i64() { value["id"].clone() } else { Value::Null };
    let has_id = value.get("id").is_some();
    let invalid = || error_reply(&id, INVALID_REQUEST, "the message is not one of MCP's");
    match serde_json::from_value(value) {
        // A malformed request would otherwise pass for a notification, and get no reply.
        Ok(ClientJsonRpcMessage::Notification(_)) if has_id => Err(invalid()),
        Ok(message) => Ok(message),
        Err(_) => Err(invalid()),
    }
}

impl LineTransport {
    pub fn new(
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self {
            input: BufReader::with_capacity(64 * 1024, Box::new(input)),
            output: Arc::new(Mutex::new(Box::new(output))),
            partial_line: Vec::new(),
            has_had_request: false,
        }
    }

    /// Reads a line, or returns `None` when the input ends. A line that is over `max_length` loses its middle, but stays over
    /// that length. Cancelling the future loses no input.
    async fn next_line(&mut self, max_length: usize) -> Option<Vec<u8>> {
        loop {
            let buffer = self.input.fill_buf().await.ok()?;
            if buffer.is_empty() {
                return None;
            }
            let length = buffer.iter().position(|byte| *byte == b'\n').map_or(buffer.len(), |end| end + 1);
            self.partial_line.extend(&buffer[..length]);
            self.input.consume(length);
            if self.partial_line.len() > max_length + ID_SEARCH_LENGTH {
                self.partial_line.drain(max_length..self.partial_line.len() - ID_SEARCH_LENGTH);
            }
            if self.partial_line.ends_with(b"\n") {
                return Some(std::mem::take(&mut self.partial_line));
            }
        }
    }

    fn write<T: Serialize>(&self, message: T) -> impl Future<Output = io::Result<()>> + Send + use<T> {
        let output = self.output.clone();
        let serialized = serde_json::to_vec(&message);
        async move {
            let mut line = serialized?;
            line.push(b'\n');
            let mut output = output.lock().await;
            output.write_all(&line).await?;
            output.flush().await
        }
    }
}

impl Transport<RoleServer> for LineTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.write(message)
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            let line = self.next_line(MAX_MESSAGE_SIZE).await?;
            if line.trim_ascii().is_empty() {
                continue;
            }
            let parsed =
                if line.len() <= MAX_MESSAGE_SIZE { parse(&line) } else { Err(too_large_error(&line)) };
            let refusal = match parsed {
                Ok(message) => {
                    self.has_had_request |= matches!(message, ClientJsonRpcMessage::Request(_));
                    if self.has_had_request {
                        return Some(message);
                    }
                    // What comes before the first request is dropped, since the SDK would end at a reply to nothing.
                    continue;
                }
                Err(refusal) => refusal,
            };
            // The refusal is written by a task of its own, since the SDK may cancel this one half way through a line.
            let _ = tokio::spawn(self.write(refusal)).await;
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Transport<RoleClient> for LineTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.write(message)
    }

    /// Skips lines that are not messages, since servers print other things too. A line that is too long ends the connection, so
    /// that the call which waits for it fails.
    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        loop {
            let line = self.next_line(MAX_RESULT_SIZE).await?;
            if line.len() > MAX_RESULT_SIZE {
                return None;
            }
            if let Ok(message) = serde_json::from_slice(&line) {
                return Some(message);
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
