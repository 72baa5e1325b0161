//! The archives that a build copies from. The SDKs upload them without an API key, so the URL is signed.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use gabion_base::{Context, Time};
use gabion_http::{Empty, Failure, Outcome, Reply, Request, Response};
use gabion_protocol::ids::{self, is_id};
use gabion_protocol::key::{Key, tokens_match};
use gabion_store::Store;
use serde::Serialize;

use crate::call::Call;
use crate::keys;
use crate::records::json_table;
use crate::server::Server;

/// The limit on the size of all that a key has uploaded and that has not expired.
const MAX_TOTAL_SIZE: u64 = 8 << 30;
const LINK_SECONDS: i64 = 3600;
/// How long an upload is kept after its last use.
const KEPT_FOR: Duration = Duration::from_secs(86_400);

pub(super) fn path(store: &Store, key: &Key, hash: &str) -> Outcome<PathBuf> {
    if !is_id(hash) {
        return Err(Failure::invalid("the hash of the files is malformed"));
    }
    Ok(keys::directory(store, key, "uploads").join(hash))
}

fn signature(key: &Key, hash: &str, expiry: i64) -> String {
    key.derive_token("upload", &format!("{hash} {expiry}"))
}

#[derive(Serialize)]
struct UploadLink {
    /// Whether the server has the archive already.
    present: bool,
    url: String,
}

/// Returns a signed URL to upload an archive to. If the server has that archive, this counts as a use of it.
pub fn link(call: &Call, template: &str, hash: &str) -> Outcome<Reply> {
    call.query(&[])?;
    super::find_own(call, template)?;
    let path = path(&call.server.store, &call.key, hash)?;
    let expiry = Time::now().0 / 1_000_000_000 + LINK_SECONDS;
    let is_present = std::fs::File::open(path).and_then(|file| file.set_modified(SystemTime::now())).is_ok();
    let signature = signature(&call.key, hash, expiry);
    let url = format!(
        "{}/gabion/v1/uploads/{}/{hash}?expires={expiry}&signature={signature}",
        call.base_url, call.key.name
    );
    Ok(Reply::created(UploadLink { present: is_present, url }))
}

/// A file that is being uploaded. It is removed when this is dropped, unless it has been renamed.
struct TemporaryFile(PathBuf);

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

pub async fn receive(server: &Server, key: &str, hash: &str, request: &mut Request) -> Outcome<Response> {
    let query = request.query(&["expires", "signature"])?;
    let expiry = query.value("expires")?.filter(|expiry| *expiry >= Time::now().0 / 1_000_000_000);
    let is_signed = |key: &Key| {
        expiry.is_some_and(|expiry| {
            tokens_match(query.get("signature").unwrap_or_default(), &signature(key, hash, expiry))
        })
    };
    let key = keys::find(&server.store, key).ok().filter(is_signed);
    let key = key.ok_or_else(|| Failure::forbidden("the link is wrong, or has expired"))?;
    let path = path(&server.store, &key, hash)?;
    let directory = keys::directory(&server.store, &key, "uploads");
    let _share = server.streams.take(&key.name, 1)?;
    request.key = Some(key.name);
    json_table::make_directory(&directory)?;
    let temporary = TemporaryFile(directory.join(format!("draft.{}", ids::random(8)?)));
    let mut file = std::fs::File::create_new(&temporary.0).cannot("store the upload")?;
    let meter = server.meters.open(
        &directory,
        MAX_TOTAL_SIZE,
        "this key's uploads of the last day",
        request.length().unwrap_or(0),
    )?;
    while let Some(chunk) = request.chunk().await? {
        tokio::task::block_in_place(|| {
            meter.spend(chunk.len(), || Ok(file.write_all(&chunk).cannot("store the upload")?))
        })?;
    }
    tokio::task::block_in_place(|| {
        file.sync_all()?;
        std::fs::rename(&temporary.0, path)
    })
    .cannot("store the upload")?;
    Ok(Reply::ok(Empty {}).into())
}

/// Removes the key's uploads that have not been used for a day.
pub fn expire(store: &Store, key: &Key) {
    for entry in std::fs::read_dir(keys::directory(store, key, "uploads")).into_iter().flatten().flatten() {
        if entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEPT_FOR))
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
