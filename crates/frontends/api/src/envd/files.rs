//! `/files`: reads and writes a sandbox's files, for a client that has its token or a signed URL. No file is held
//! in memory whole.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use flate2::write::MultiGzDecoder;
use gabion_base::Time;
use gabion_guest::calls::Action;
use gabion_http::{Failure, Outcome, Query, Reply, Request, Response, download, stream};
use gabion_policy::units::MIB;
use gabion_protocol::key::{Key, tokens_match};
use hyper::Method;
use serde::Serialize;

use super::calls::FileCall;
use super::filesystem::{metadata_of, name_of};
use super::multipart::Form;
use crate::keys;
use crate::served::ServedSandbox;
use crate::server::Server;
use crate::server::index::IndexEntry;

pub const FILE_PARAMETERS: [&str; 4] = ["path", "username", "signature", "signature_expiration"];
const CHUNK_SIZE: usize = 256 * 1024;
const MAX_FILES: usize = 10_000;
/// Metadata is kept small, because filesystems keep a file's attributes in one block.
const MAX_METADATA_SIZE: usize = 3 * 1024;

/// A file that has been written, as the API describes it.
#[derive(Serialize)]
struct WrittenFile {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    metadata: BTreeMap<String, String>,
}

pub(super) async fn answer(
    server: &Arc<Server>,
    id: Option<&str>,
    request: &mut Request,
) -> Outcome<Response> {
    let query = request.query(&FILE_PARAMETERS)?;
    let served = match id {
        Some(id) if query.get("signature").is_none() => super::admit(server, id, request).await?,
        _ => admit_by_signature(server, id, &query, request).await?,
    };
    let served = served.ensure_running(server).await?;
    let user = served.user(query.get("username"));
    let path = query.get("path").filter(|path| !path.is_empty());
    if request.head.method == Method::POST {
        return write(&served, user, path, request).await;
    }
    let path = path.ok_or_else(|| Failure::invalid("the parameter `path` is missing"))?;
    read(&served, user, path).await
}

async fn read(served: &ServedSandbox, user: Option<String>, path: &str) -> Outcome<Response> {
    let mut answers = FileCall::start(served, user, path.to_owned(), Action::Read).await?;
    let entry = answers.entry().await?;
    let (sink, body) = stream();
    // A size of 0 may only mean that it is not known, which the first bytes show.
    let mut next = answers.bytes().await;
    let is_size_known = entry.size > 0 || matches!(next, Ok(None));
    let length = is_size_known.then_some(entry.size);
    tokio::spawn(async move {
        let mut left = length.map_or(usize::MAX, |length| length as usize);
        while let Ok(chunk) = next {
            let mut bytes = match chunk {
                Some(bytes) if left > 0 => bytes,
                _ => return sink.finish().await,
            };
            bytes.truncate(left);
            left -= bytes.len();
            if !sink.send(bytes).await {
                return;
            }
            next = answers.bytes().await;
        }
    });
    Ok(download(&entry.path, length, body))
}

async fn admit_by_signature(
    server: &Server,
    id: Option<&str>,
    query: &Query,
    request: &mut Request,
) -> Outcome<ServedSandbox> {
    let signer = signer(server, id, query, request.head.method == Method::POST)?;
    if query
        .value::<i64>("signature_expiration")?
        .is_some_and(|seconds| seconds < Time::now().0 / 1_000_000_000)
    {
        return Err(Failure::unauthenticated("the signature has expired"));
    }
    request.key = Some(signer.owner.clone());
    Ok(ServedSandbox::find_with_key(server, &signer.id).await?.0)
}

/// Returns the sandbox whose token signed a URL. In plain mode the URL names no sandbox, so each one is tried.
pub fn signer(server: &Server, id: Option<&str>, query: &Query, is_write: bool) -> Outcome<Arc<IndexEntry>> {
    let refused =
        || Failure::unauthenticated("the signature is missing or wrong, or its sandbox was not found");
    let given = query.get("signature").ok_or_else(refused)?;
    let expiry = query.value::<i64>("signature_expiration")?;
    let operation = if is_write { "write" } else { "read" };
    let [path, user] = ["path", "username"].map(|name| query.get(name).unwrap_or_default());
    // With a colon in the user, one signed text could be read as another path and operation.
    if path.len() > 4096 || user.len() > 256 || user.contains(':') {
        return Err(refused());
    }
    let is_signed_for = |key: &Key, id: &str| {
        let until = expiry.map(|seconds| format!(":{seconds}")).unwrap_or_default();
        let text = format!("{path}:{operation}:{user}:{}{until}", key.derive_token("envd", id));
        tokens_match(
            given,
            &format!(
                "v1_{}",
                STANDARD_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
            ),
        )
    };
    let candidates = match id {
        Some(id) => vec![server.index.get(id).ok_or_else(Failure::gone)?],
        None => server.index.all(),
    };
    let mut keys_by_name = HashMap::new();
    for entry in candidates {
        let key = keys_by_name
            .entry(entry.owner.clone())
            .or_insert_with(|| keys::find(&server.store, &entry.owner).ok());
        if key.as_ref().is_some_and(|key| is_signed_for(key, &entry.id)) {
            return Ok(entry);
        }
    }
    Err(refused())
}

struct Upload {
    answers: FileCall,
    buffer: Vec<u8>,
    /// How many more bytes the sandbox's disk could hold at most.
    room: u64,
}

impl Upload {
    async fn add(&mut self, bytes: &[u8]) -> Outcome<()> {
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= CHUNK_SIZE {
            self.answers.feed(std::mem::take(&mut self.buffer)).await
        } else {
            Ok(())
        }
    }

    async fn add_gzipped(&mut self, request: &mut Request) -> Outcome<()> {
        let mut decoder = MultiGzDecoder::new(Vec::new());
        let malformed = |_| Failure::invalid("the body is not gzip");
        while let Some(chunk) = request.chunk().await? {
            let mut rest = &chunk[..];
            while !rest.is_empty() {
                // One write unpacks no more than the decoder's own buffer holds.
                rest = &rest[decoder.write(rest).map_err(malformed)?..];
                self.add(&std::mem::take(decoder.get_mut())).await?;
            }
        }
        self.add(&decoder.finish().map_err(malformed)?).await
    }

    async fn finish(mut self) -> Outcome<WrittenFile> {
        if !self.buffer.is_empty() {
            self.answers.feed(self.buffer).await?;
        }
        self.answers.feed(Vec::new()).await?;
        let entry = self.answers.entry().await?;
        Ok(WrittenFile {
            name: name_of(&entry).to_owned(),
            kind: "file",
            metadata: metadata_of(&entry),
            path: entry.path,
        })
    }
}

fn too_large() -> Failure {
    Failure::no_space("the file is larger than the sandbox's disk")
}

async fn write(
    served: &ServedSandbox,
    user: Option<String>,
    path: Option<&str>,
    request: &mut Request,
) -> Outcome<Response> {
    let named = request
        .head
        .headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    let metadata: Vec<_> = named
        .map(|(name, value)| (name.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
        .collect();
    if metadata.iter().map(|(name, value)| name.len() + value.len() + 32).sum::<usize>() > MAX_METADATA_SIZE {
        return Err(Failure::invalid("the metadata is over 3 KiB"));
    }
    let room = served.notes.resources().disk_mb * MIB;
    if request.length().is_some_and(|length| length >= room) {
        return Err(too_large());
    }
    let begin = async |path: Option<&str>| {
        let path = path.ok_or_else(|| Failure::invalid("the parameter `path` is missing"))?.to_owned();
        let answers = FileCall::start(served, user.clone(), path, Action::Write(metadata.clone())).await?;
        Outcome::Ok(Upload { answers, buffer: Vec::new(), room })
    };
    let is_form = request
        .header("content-type")
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with("multipart/form-data"));
    let is_gzipped = match request.header("content-encoding") {
        None | Some("identity") => false,
        Some("gzip") if !is_form => true,
        Some(_) => return Err(Failure::unsupported("that Content-Encoding; only a plain body can be gzip")),
    };
    if !is_form {
        let mut upload = begin(path).await?;
        if is_gzipped {
            upload.add_gzipped(request).await?;
        }
        while let Some(chunk) = request.chunk().await? {
            upload.add(&chunk).await?;
        }
        return Ok(Reply::ok(vec![upload.finish().await?]).into());
    }
    let mut form = Form::new(request)?;
    let mut written = Vec::new();
    let max_files = if path.is_some() { 1 } else { MAX_FILES };
    while let Some(part) = form.next_part().await? {
        if part.name != "file" || written.len() >= max_files {
            return Err(Failure::invalid(format!(
                "a form has parts called `file`: one with `path`, or else up to {MAX_FILES}"
            )));
        }
        let mut upload = begin(path.or(part.file_name.as_deref())).await?;
        while let Some(chunk) = form.chunk().await? {
            upload.add(&chunk).await?;
        }
        written.push(upload.finish().await?);
    }
    Ok(Reply::ok(written).into())
}
