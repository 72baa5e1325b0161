//! Copies a connection both ways. What the sandbox sends goes through an [`Inspector`]. What the server sends passes
//! at once, so the server may speak first.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::inspect::{Inspector, Violation};
use crate::splice::Pipe;

const MIN_BUFFER_SIZE: usize = 16 * 1024;
const MAX_BUFFER_SIZE: usize = 256 * 1024;
/// A single read of this many bytes shows a bulk transfer, which is worth splicing.
const BULK_READ_SIZE: usize = 64 * 1024;
/// The start of a response that agrees to switch protocols.
const SWITCHING_PROTOCOLS: &[u8] = b"HTTP/1.1 101";

/// Makes closing the stream reset it, so that its peer cannot take a failure for the end of the data.
pub(crate) fn reset(stream: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

/// Copies until both directions have ended. After a violation, or an error in receiving, both streams are reset.
///
/// `upload_permit` is released when the sandbox has no more to send.
pub(crate) async fn relay(
    inside: &mut TcpStream,
    outside: &mut TcpStream,
    mut inspector: Inspector<'_>,
    upload_permit: OwnedSemaphorePermit,
) -> Result<(), Violation> {
    let _ = inside.set_nodelay(true);
    let _ = outside.set_nodelay(true);
    let (mut from_inside, to_inside) = inside.split();
    let (from_outside, mut to_outside) = outside.split();
    let (upgrade_sender, upgrade_receiver) = oneshot::channel();

    // Either direction ends both by failing. The error is the violation, if that is the cause.
    let sending = async {
        let _upload_permit = upload_permit;
        let sent = send(&mut from_inside, &mut to_outside, &mut inspector, upgrade_receiver).await;
        if let Ok(Some(violation)) = sent {
            return Err(Some(violation));
        }
        // An error in sending is ignored: a server may answer and close without reading everything, and its answer
        // must still arrive.
        let _ = to_outside.shutdown().await;
        Ok(())
    };
    let receiving = async { receive(from_outside, to_inside, upgrade_sender).await.map_err(|_| None) };
    let Err(violation) = tokio::try_join!(sending, receiving) else { return Ok(()) };
    reset(inside);
    reset(outside);
    match violation {
        Some(violation) => Err(violation),
        None => Ok(()),
    }
}

/// Replaces the buffer's content with the next read, and grows it while reads fill it. Returns false at the end of
/// the stream.
async fn refill(from: &mut ReadHalf<'_>, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let capacity = (buffer.len() * 2).clamp(MIN_BUFFER_SIZE, MAX_BUFFER_SIZE);
    buffer.clear();
    buffer.reserve_exact(capacity);
    Ok(from.read_buf(buffer).await? > 0)
}

/// Copies from the sandbox to the server. Returns at the end of the stream, or with the violation that stopped it.
async fn send(
    from: &mut ReadHalf<'_>,
    to: &mut WriteHalf<'_>,
    inspector: &mut Inspector<'_>,
    mut upgrade_receiver: oneshot::Receiver<bool>,
) -> io::Result<Option<Violation>> {
    let mut buffer = Vec::new();
    loop {
        if inspector.awaits_upgrade() {
            let switched = (&mut upgrade_receiver).await.unwrap_or(false);
            inspector.finish_upgrade(switched);
            // Passing nothing makes the inspector go on with what it holds.
            buffer.clear();
        } else if !refill(from, &mut buffer).await? {
            return Ok(None);
        }
        match inspector.pass(&buffer) {
            Ok(passed) => to.write_all(&passed).await?,
            Err(violation) => return Ok(Some(violation)),
        }
        if buffer.len() >= BULK_READ_SIZE
            && inspector.has_finished()
            && let Some(pipe) = Pipe::try_new()
        {
            pipe.splice_to_end(from.as_ref(), to.as_ref()).await?;
            return Ok(None);
        }
    }
}

/// Copies from the server to the sandbox. It tells `upgrade_sender` whether the server's first response switches
/// protocols.
async fn receive(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    upgrade_sender: oneshot::Sender<bool>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    let mut first_bytes = Vec::<u8>::new();
    let mut upgrade_sender = Some(upgrade_sender);
    while refill(&mut from, &mut buffer).await? {
        first_bytes.extend(buffer.iter().take(SWITCHING_PROTOCOLS.len() - first_bytes.len()));
        if first_bytes.len() == SWITCHING_PROTOCOLS.len()
            && let Some(sender) = upgrade_sender.take()
        {
            let _ = sender.send(first_bytes == SWITCHING_PROTOCOLS);
        }
        to.write_all(&buffer).await?;
        if buffer.len() >= BULK_READ_SIZE
            && let Some(pipe) = Pipe::try_new()
        {
            pipe.splice_to_end(from.as_ref(), to.as_ref()).await?;
            break;
        }
    }
    to.shutdown().await
}
