//! Reads and writes the files of a volume, without a sandbox. Sandboxes write there too, so no link may lead out of
//! it.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use gabion_base::confined::{Confined, normalize_from_root};
use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Context, Time, tree};
use gabion_guest::calls::MAX_LISTED_ENTRIES;
use gabion_http::allowance::Share;
use gabion_http::{Failure, Outcome, Reply, Request, Response, download, parse_json, stream};
use gabion_protocol::ids;
use gabion_protocol::key::{Key, tokens_match};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::keys;
use crate::server::Server;
use crate::server::meter::Meter;

const CHUNK_SIZE: usize = 256 * 1024;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Attributes {
    uid: Option<u16>,
    gid: Option<u16>,
    mode: Option<u16>,
}

/// A file of a volume, as the API describes it.
#[derive(Serialize)]
struct FileInfo {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: i64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: Time,
    mtime: Time,
    ctime: Time,
    /// Where a symbolic link points.
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

/// The path in a volume that a request is about.
struct VolumePath {
    root: Confined,
    map: IdMap,
    path: PathBuf,
}

impl VolumePath {
    /// Turns the error of a system call into a failure that names the path.
    fn check<T>(&self, result: Result<T, Errno>) -> Outcome<T> {
        result.map_err(|errno| Failure::of_file(errno, &self.path.to_string_lossy()))
    }

    fn default_owner(&self) -> Ids {
        self.map.on_host(Ids::ORDINARY, Ids::of_caller())
    }

    fn describe(&self, path: &Path) -> Result<FileInfo, Errno> {
        let (stat, target) = self.root.stat(path)?;
        let kind = match tree::kind(&stat) {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "unknown",
        };
        let owner = if self.map == IdMap::Single {
            Ids::ORDINARY
        } else {
            self.map.inside(Ids::of(&stat), Ids::of_caller())
        };
        Ok(FileInfo {
            name: path.file_name().map_or("/".into(), |name| name.to_string_lossy().into_owned()),
            kind,
            path: path.to_string_lossy().into_owned(),
            size: stat.st_size,
            mode: stat.st_mode & 0o7777,
            uid: owner.uid,
            gid: owner.gid,
            atime: Time(stat.st_atime.saturating_mul(1_000_000_000)),
            mtime: Time::modified(&stat),
            ctime: Time::changed(&stat),
            target: target.map(|target| target.to_string_lossy().into_owned()),
        })
    }

    fn set_attributes(&self, Attributes { uid, gid, mode }: &Attributes) -> Result<FileInfo, Errno> {
        let entry: OwnedFd = self.root.open(&self.path, OFlags::PATH, 0)?;
        let inside = Ids { uid: uid.unwrap_or_default().into(), gid: gid.unwrap_or_default().into() };
        let (new_uid, new_gid) = self.map.on_host(inside, Ids::of_caller()).for_chown();
        let new_uid = if uid.is_some() { new_uid } else { None };
        let new_gid = if gid.is_some() { new_gid } else { None };
        fs::chownat(&entry, "", new_uid, new_gid, AtFlags::EMPTY_PATH)?;
        if let Some(mode) = *mode {
            fs::chmod(tree::proc_path(&entry), Mode::from_raw_mode(mode.into()))?;
        }
        self.describe(&self.path)
    }

    fn make_directory(&self, attributes: &Attributes, is_forced: bool) -> Result<FileInfo, Errno> {
        if is_forced {
            self.root.make_parents(&self.path, self.default_owner())?;
        }
        match self.root.make_directory(&self.path, 0o755, self.default_owner()) {
            Err(Errno::EXIST)
                if is_forced && self.root.resolved_kind(&self.path) == Ok(FileType::Directory) => {}
            made => made?,
        }
        self.set_attributes(attributes)
    }

    fn read(self, share: Share) -> Outcome<Response> {
        let file = self.check(self.root.open_file(&self.path, OFlags::RDONLY, 0))?;
        let length = file.metadata().cannot("read the file")?.len();
        let (sink, body) = stream();
        tokio::spawn(async move {
            let _share = share;
            let mut file = file.take(length);
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_SIZE);
                let read = block_in_place(|| file.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut chunk));
                let Ok(count) = read else { return };
                if count == 0 {
                    return sink.finish().await;
                }
                if !sink.send(chunk).await {
                    return;
                }
            }
        });
        Ok(download(&self.path.to_string_lossy(), Some(length), body))
    }

    /// Writes the request's body to the path. The file appears whole, or not at all.
    async fn write(
        &self,
        request: &mut Request,
        meter: Meter,
        attributes: Attributes,
        is_forced: bool,
    ) -> Outcome<FileInfo> {
        if is_forced {
            self.check(self.root.make_parents(&self.path, self.default_owner()))?;
        }
        let (parent, name) = self.check(self.root.parent(&self.path))?;
        let existing = tree::stat_entry(&parent, name).ok();
        match existing.as_ref().map(tree::kind) {
            Some(FileType::Directory) => return self.check(Err(Errno::ISDIR)),
            Some(_) if !is_forced => return self.check(Err(Errno::EXIST)),
            _ => {}
        }
        let temporary =
            TemporaryFile { directory: &parent, name: format!(".gabion-upload-{}", ids::random(8)?) };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = std::fs::File::from(self.check(fs::openat(
            &parent,
            &temporary.name,
            flags,
            Mode::from_raw_mode(0o644),
        ))?);
        let existing = existing.filter(|stat| tree::kind(stat) == FileType::RegularFile);
        let (uid, gid) = existing.as_ref().map_or_else(|| self.default_owner(), Ids::of).for_chown();
        self.check(fs::fchown(&file, uid, gid))?;
        let mode = existing.map_or(0o644, |stat| stat.st_mode & 0o777);
        self.check(fs::fchmod(&file, Mode::from_raw_mode(mode)))?;
        while let Some(chunk) = request.chunk().await? {
            block_in_place(|| {
                meter.spend(chunk.len(), || Ok(file.write_all(&chunk).cannot("write the file")?))
            })?;
        }
        self.check(block_in_place(|| fs::fsync(&file)))?;
        self.check(fs::renameat(&parent, &temporary.name, &parent, name))?;
        self.check(self.set_attributes(&attributes))
    }
}

/// A file that is being uploaded. It is removed when this is dropped, unless it has been renamed.
struct TemporaryFile<'a> {
    directory: &'a OwnedFd,
    name: String,
}

impl Drop for TemporaryFile<'_> {
    fn drop(&mut self) {
        let _ = fs::unlinkat(self.directory, &self.name, AtFlags::empty());
    }
}

/// Returns the key that owns the volume, if the request has the volume's token.
fn authenticate(server: &Server, id: &str, request: &Request) -> Option<Key> {
    let (name, proof) = request.bearer()?.split_once('.')?;
    keys::find(&server.store, name).ok().filter(|key| tokens_match(proof, &key.derive_token("volume", id)))
}

/// Answers `/volumecontent/ID/WHAT`, where `what` is `file`, `dir` or `path`.
pub async fn answer(server: &Server, id: &str, what: &str, request: &mut Request) -> Outcome<Response> {
    let key = authenticate(server, id, request);
    let key = key.ok_or_else(|| Failure::unauthenticated("the token is missing, or is not this volume's"))?;
    super::table(&server.store, &key).get(id)?.ok_or_else(|| Failure::missing("volume", id))?;
    server.check_volumes_here(&key.name)?;
    let volume_root = server.store.volume_path(&key.name, id);
    let method = request.head.method.clone();
    let share = server.streams.take(&key.name, 1)?;
    request.admit(&server.bodies, &key.name)?;
    let query = request.query(match (method.as_str(), what) {
        ("GET", "dir") => &["path", "depth"],
        ("POST" | "PUT", _) => &["path", "uid", "gid", "mode", "force"],
        _ => &["path"],
    })?;
    let path = query
        .get("path")
        .filter(|path| path.len() <= 4096)
        .ok_or_else(|| Failure::invalid("the parameter `path` is missing or too long"))?;
    let target = VolumePath {
        root: Confined(tree::open_root(&volume_root).cannot("open the volume")?),
        map: super::id_map()?,
        path: normalize_from_root(path.as_ref()),
    };
    let attributes =
        Attributes { uid: query.value("uid")?, gid: query.value("gid")?, mode: query.value("mode")? };
    let meter = |expected| server.meters.open(&volume_root, server.ceiling.disk, "the volume", expected);
    let reply = match (method.as_str(), what) {
        ("GET", "file") => return target.read(share),
        ("PUT", "file") => {
            let meter = meter(request.length().unwrap_or(0))?;
            Reply::created(
                target.write(request, meter, attributes, query.value("force")?.unwrap_or(true)).await?,
            )
        }
        ("GET", "dir") => {
            let depth = query.value("depth")?.unwrap_or(1);
            let listed = target
                .check(block_in_place(|| target.root.list(&target.path, depth, MAX_LISTED_ENTRIES / 10)))?;
            Reply::ok(block_in_place(|| {
                listed.iter().flat_map(|path| target.describe(path)).collect::<Vec<_>>()
            }))
        }
        ("POST", "dir") => {
            meter(0)?;
            Reply::created(
                target.check(target.make_directory(&attributes, query.value("force")?.unwrap_or(false)))?,
            )
        }
        ("GET", "path") => Reply::ok(target.check(target.describe(&target.path))?),
        ("PATCH", "path") => {
            Reply::ok(target.check(target.set_attributes(&parse_json(&request.read_body(1 << 20).await?)?))?)
        }
        ("DELETE", "path") => {
            target.check(block_in_place(|| target.root.remove(&target.path)))?;
            Reply::no_content()
        }
        _ => return Err(Failure::no_route(&method, request.head.uri.path())),
    };
    Ok(reply.into())
}
