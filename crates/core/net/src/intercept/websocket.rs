//! An intercepted connection that has become a WebSocket.
//!
//! The server's frames are followed, so that the scrubber knows where each ends, and never delays the end of a message.
//! RFC 6455, section 5.2, has the format of a frame.

use std::io;
use std::sync::Arc;

use gabion_policy::Request;
use hyper::body::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

use crate::scrub::Scrubber;

const BUFFER_SIZE: usize = 32 * 1024;
/// The bits of a frame's first byte that extensions use, such as compression.
const RESERVED_BITS: u8 = 0x70;
/// The bit of a frame's second byte that says that its payload is masked.
const MASK_BIT: u8 = 0x80;

pub(super) struct WebSocketTunnel {
    pub inside: OnUpgrade,
    pub outside: OnUpgrade,
    pub scrubber: Option<Scrubber>,
    /// This keeps the request under way for as long as the tunnel is open.
    pub _in_flight: Arc<Request>,
}

impl WebSocketTunnel {
    /// Copies both ways, until both directions have ended or one has failed.
    pub async fn run(self) {
        let Ok((inside, outside)) = tokio::try_join!(self.inside, self.outside) else { return };
        let (mut from_inside, mut to_inside) = tokio::io::split(TokioIo::new(inside));
        let (mut from_outside, mut to_outside) = tokio::io::split(TokioIo::new(outside));
        let sending = async {
            tokio::io::copy(&mut from_inside, &mut to_outside).await?;
            to_outside.shutdown().await
        };
        let receiving = async {
            if let Some(scrubber) = self.scrubber {
                copy_scrubbed_frames(from_outside, &mut to_inside, scrubber).await?;
            } else {
                tokio::io::copy(&mut from_outside, &mut to_inside).await?;
            }
            to_inside.shutdown().await
        };
        let _ = tokio::try_join!(sending, receiving);
    }
}

async fn copy_scrubbed_frames(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
    mut scrubber: Scrubber,
) -> io::Result<()> {
    let mut from = BufReader::with_capacity(BUFFER_SIZE, from);
    let mut to = BufWriter::new(to);
    while !from.fill_buf().await?.is_empty() {
        let mut payload_left = copy_frame_header(&mut from, &mut to).await?;
        while payload_left > 0 {
            let available = from.fill_buf().await?;
            if available.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let length = payload_left.min(available.len() as u64) as usize;
            let chunk = Bytes::copy_from_slice(&available[..length]);
            from.consume(length);
            payload_left -= length as u64;
            to.write_all(&scrubber.push(chunk, payload_left == 0)).await?;
        }
        to.flush().await?;
    }
    Ok(())
}

/// Checks and copies the header of a frame from the server, and returns the length of its payload.
async fn copy_frame_header(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<u64> {
    let mut header = [0; 10];
    from.read_exact(&mut header[..2]).await?;
    // Either could hide a secret. A server may not mask its frames, and this one was offered no compression.
    if header[0] & RESERVED_BITS != 0 || header[1] & MASK_BIT != 0 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // The second byte is the length, or says that the length is in the next two or eight bytes.
    let header_length = match header[1] {
        126 => 4,
        127 => 10,
        _ => 2,
    };
    from.read_exact(&mut header[2..header_length]).await?;
    to.write_all(&header[..header_length]).await?;
    let length_bytes = if header_length == 2 { &header[1..2] } else { &header[2..header_length] };
    Ok(length_bytes.iter().fold(0, |length, byte| length << 8 | u64::from(*byte)))
}
