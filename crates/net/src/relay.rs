//! Copies a connection both ways. The server's bytes pass at once, so it may speak first.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::inspect::{Inspector, Violation};
use crate::splice::Pipe;

const SMALLEST_BUFFER: usize = 16 * 1024;
const LARGEST_BUFFER: usize = 256 * 1024;
/// A read of this much shows a bulk transfer.
const BULK: usize = 64 * 1024;

/// Makes closing the stream reset it, so that its peer cannot take a failure for the end of the data.
pub(crate) fn reset(stream: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO));
}

/// `upload` is let go when the sandbox has no more to send.
pub(crate) async fn relay(
    inside: &mut TcpStream,
    outside: &mut TcpStream,
    mut inspector: Inspector<'_>,
    upload: OwnedSemaphorePermit,
    refuse: impl FnOnce(Violation),
) {
    let _ = (inside.set_nodelay(true), outside.set_nodelay(true));
    let ((mut from_inside, to_inside), (from_outside, mut to_outside)) = (inside.split(), outside.split());
    let (switched, answer) = oneshot::channel();
    let sending = async {
        let _upload = upload;
        match send(&mut from_inside, &mut to_outside, &mut inspector, answer).await {
            Ok(Err(violation)) => {
                refuse(violation);
                Err(io::ErrorKind::PermissionDenied.into())
            }
            // A server may answer and close without reading everything, and its answer must still arrive.
            _ => to_outside.shutdown().await.or(Ok(())),
        }
    };
    if tokio::try_join!(sending, receive(from_outside, to_inside, switched)).is_err() {
        reset(inside);
        reset(outside);
    }
}

/// Reads into a buffer that grows while reads fill it. False at the end of the stream.
async fn read(from: &mut ReadHalf<'_>, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let wanted = (buffer.len() * 2).clamp(SMALLEST_BUFFER, LARGEST_BUFFER);
    buffer.clear();
    buffer.reserve_exact(wanted);
    Ok(from.read_buf(buffer).await? > 0)
}

async fn send(
    from: &mut ReadHalf<'_>,
    to: &mut WriteHalf<'_>,
    inspector: &mut Inspector<'_>,
    mut switched: oneshot::Receiver<bool>,
) -> io::Result<Result<(), Violation>> {
    let mut buffer = Vec::new();
    loop {
        if inspector.awaits_upgrade() {
            inspector.upgraded((&mut switched).await.unwrap_or(false));
            buffer.clear();
        } else if !read(from, &mut buffer).await? {
            return Ok(Ok(()));
        }
        match inspector.pass(&buffer) {
            Ok(passed) => to.write_all(&passed).await?,
            Err(violation) => return Ok(Err(violation)),
        }
        if let Some(pipe) = (buffer.len() >= BULK && inspector.has_finished()).then(Pipe::new).flatten() {
            return pipe.carry(from.as_ref(), to.as_ref()).await.map(Ok);
        }
    }
}

/// Also says whether the server's first words were to switch protocols.
async fn receive(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    switched: oneshot::Sender<bool>,
) -> io::Result<()> {
    const SWITCHING: &[u8] = b"HTTP/1.1 101";
    let (mut buffer, mut start, mut switched) = (Vec::new(), Vec::<u8>::new(), Some(switched));
    while read(&mut from, &mut buffer).await? {
        start.extend(buffer.iter().take(SWITCHING.len() - start.len()));
        switched
            .take_if(|_| start.len() == SWITCHING.len())
            .map(|switched| switched.send(start == SWITCHING));
        to.write_all(&buffer).await?;
        if let Some(pipe) = (buffer.len() >= BULK).then(Pipe::new).flatten() {
            pipe.carry(from.as_ref(), to.as_ref()).await?;
            break;
        }
    }
    to.shutdown().await
}
