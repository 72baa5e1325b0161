//! Downloads manifests and blobs. A blob whose connection breaks is resumed where it stopped.

use std::io::{self, Read};

use gabion_base::{Context, Error, Result};
use gabion_net::client::Reply;

use super::retry::Backoff;
use super::{Repository, no_body};
use crate::format::{Descriptor, MAX_DOCUMENT_SIZE};

/// The content of a blob, as it arrives. The caller has to check it against its digest.
pub(super) struct BlobDownload<'a> {
    repository: &'a Repository<'a>,
    blob: &'a Descriptor,
    reply: Reply,
    /// How many bytes have been handed to the caller.
    offset: u64,
    /// How many bytes of the reply the caller has had already. A server that ignores `Range` sends those again.
    repeated: u64,
}

impl Repository<'_> {
    /// Downloads a manifest or an index, by its tag or its digest. Returns `None` if there is no such manifest.
    pub(super) fn find_manifest(&self, version: &str, media_types: &str) -> Result<Option<Vec<u8>>> {
        let headers = [("accept", media_types.to_owned())];
        let mut backoff = Backoff::new(self);
        loop {
            let reply = self.send("GET", self.manifest_url(version)?, &headers, no_body)?;
            if reply.status == 404 {
                return Ok(None);
            }
            let body = self.check_status(reply)?.read_body(MAX_DOCUMENT_SIZE);
            let is_cut_short = body.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof);
            if !is_cut_short || !backoff.wait_after_break() {
                return body.map(Some).cannot("read its manifest");
            }
        }
    }

    /// Starts to download a blob.
    pub(super) fn get_blob<'a>(&'a self, blob: &'a Descriptor) -> Result<BlobDownload<'a>> {
        let reply = self.check_status(self.send("GET", self.blob_url(blob)?, &[], no_body)?)?;
        Ok(BlobDownload { repository: self, blob, reply, offset: 0, repeated: 0 })
    }
}

impl BlobDownload<'_> {
    /// Reads the next bytes that the caller has not had. It fails if the reply ends before the blob does.
    fn read_new(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.repeated -= io::copy(&mut self.reply.by_ref().take(self.repeated), &mut io::sink())?;
        let length = self.reply.read(buffer)?;
        if length == 0 && !buffer.is_empty() && self.offset < self.blob.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.offset += length as u64;
        Ok(length)
    }

    /// Asks for the rest of the blob. It asks the registry again, since an address that the registry redirected to may
    /// have expired.
    fn resume(&mut self) -> Result<()> {
        let repository = self.repository;
        let headers = [("range", format!("bytes={}-", self.offset))];
        let reply = repository.send("GET", repository.blob_url(self.blob)?, &headers, no_body)?;
        self.reply = repository.check_status(reply)?;
        let start = if self.reply.status == 206 { range_start(&self.reply) } else { Some(0) };
        match start {
            Some(start) if start <= self.offset => self.repeated = self.offset - start,
            _ => return Err(Error::new(format!("{} sent the wrong part of it", repository.registry))),
        }
        Ok(())
    }
}

/// Returns the first number of a header such as `Content-Range: bytes 100-199/200`.
fn range_start(reply: &Reply) -> Option<u64> {
    let range = reply.headers("content-range").next()?.strip_prefix("bytes ")?;
    range.split_once('-')?.0.parse().ok()
}

impl Read for BlobDownload<'_> {
    /// The attempts are counted anew in each call, so a download goes on for as long as it makes progress.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut backoff = Backoff::new(self.repository);
        loop {
            let outcome = self.read_new(buffer);
            if outcome.is_ok() || self.offset >= self.blob.size || !backoff.wait_after_break() {
                return outcome;
            }
            self.resume().map_err(io::Error::other)?;
        }
    }
}
