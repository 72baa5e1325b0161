//! A connection that has become a WebSocket. The server's frames are followed, so that a message is never held back.

use std::io;
use std::sync::Arc;

use gabion_policy::Request;
use hyper::body::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

use super::echo::Scrubber;

const BUFFER: usize = 32 * 1024;

pub(super) struct Tunnel {
    pub inside: OnUpgrade,
    pub outside: OnUpgrade,
    pub scrubber: Option<Scrubber>,
    /// It counts as under way for as long as the tunnel is open.
    pub _request: Arc<Request>,
}

impl Tunnel {
    pub async fn carry(self) {
        let Ok((inside, outside)) = tokio::try_join!(self.inside, self.outside) else { return };
        let (mut from_inside, mut to_inside) = tokio::io::split(TokioIo::new(inside));
        let (mut from_outside, mut to_outside) = tokio::io::split(TokioIo::new(outside));
        let sending = async {
            tokio::io::copy(&mut from_inside, &mut to_outside).await?;
            to_outside.shutdown().await
        };
        let receiving = async {
            match self.scrubber {
                Some(scrubber) => pass_frames(from_outside, &mut to_inside, scrubber).await?,
                None => drop(tokio::io::copy(&mut from_outside, &mut to_inside).await?),
            }
            to_inside.shutdown().await
        };
        let _ = tokio::try_join!(sending, receiving);
    }
}

async fn pass_frames(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
    mut scrubber: Scrubber,
) -> io::Result<()> {
    let (mut from, mut to) = (BufReader::with_capacity(BUFFER, from), BufWriter::new(to));
    while !from.fill_buf().await?.is_empty() {
        let mut header = [0; 10];
        from.read_exact(&mut header[..2]).await?;
        // A server may not mask its frames, and none was offered compression.
        if header[0] & 0x70 != 0 || header[1] & 0x80 != 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let width = match header[1] {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        from.read_exact(&mut header[2..][..width]).await?;
        let digits = if width == 0 { &header[1..2] } else { &header[2..][..width] };
        let mut left = digits.iter().fold(0, |length, byte| length << 8 | u64::from(*byte));
        to.write_all(&header[..2 + width]).await?;
        while left > 0 {
            let ready = from.fill_buf().await?;
            let piece = Bytes::copy_from_slice(&ready[..left.min(ready.len() as u64) as usize]);
            if piece.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            from.consume(piece.len());
            left -= piece.len() as u64;
            to.write_all(&scrubber.push(piece, left == 0)).await?;
        }
        to.flush().await?;
    }
    Ok(())
}
