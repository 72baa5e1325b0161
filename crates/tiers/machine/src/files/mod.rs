//! Serves the jail's root to a microVM, in FUSE's protocol over the wire.
//!
//! The VMM therefore needs no shared filesystem, and never sees the files. A node is identified by its path, and the
//! server holds open only what the guest has open. That lets an overlay forget names, and lets a copy of the machine go
//! on over a copy of the files. The host's kernel resolves the paths, which is safe because the sandbox may reach
//! everything in this root.

mod abi;
mod attributes;
mod contents;
mod entries;
mod nodes;
mod saved;

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gabion_guest::protocol::SMALL_ALLOCATION;
use gabion_jail::Users;
use rustix::fs::{self, AtFlags, Stat};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use abi::{Reply, Request, op};
use nodes::Nodes;

/// How long the guest may remember a file that the host can change.
const SHORT_VALIDITY: Duration = Duration::from_millis(25);
/// This is two of the guest's clock ticks, since the guest rounds a validity to ticks.
const VALIDITY_ROUNDING: Duration = Duration::from_millis(10);
/// How long the guest may remember any other file.
const LONG_VALIDITY: Duration = Duration::from_secs(3600);
/// The most data in one read or write.
pub const MAX_WRITE_SIZE: u32 = 256 * 1024;

/// A file or directory that the guest has open.
#[derive(Serialize, Deserialize)]
struct Handle {
    node: u64,
    /// The access mode that it was opened with.
    flags: u32,
    /// This is `None` for a directory, and for a file that a copy of the machine could not open again.
    #[serde(skip)]
    file: Option<File>,
    /// A directory's names and types, as they were when it was read from the start.
    listing: Vec<(serde_bytes::ByteBuf, u32)>,
}

/// Answers a guest's FUSE requests, which are untrusted.
pub struct FileServer {
    nodes: Nodes,
    handles: HashMap<u64, Handle>,
    last_handle: u64,
    /// The number of entries in all handles' listings.
    listed_entries: usize,
    users: Users,
    max_file_size: u64,
    caches_expire_at: Instant,
}

/// What the relay has to do about a request.
pub enum Outcome {
    Reply(Vec<u8>),
    /// The request takes this many bytes of disk at once, so the supervisor has to admit it first.
    Allocation(u64),
    /// The request needs no reply, or is too short to get one.
    Nothing,
}

impl FileServer {
    /// `shared` lists the mounts whose files the host may change.
    pub fn new(shared: Vec<PathBuf>, users: Users, max_file_size: u64) -> Self {
        Self {
            nodes: Nodes::new(shared),
            handles: HashMap::new(),
            last_handle: 0,
            listed_entries: 0,
            users,
            max_file_size,
            caches_expire_at: Instant::now(),
        }
    }

    /// Returns when the guest will have forgotten all that it has been told so far about files that the host can change.
    pub fn caches_expire_at(&self) -> Instant {
        self.caches_expire_at
    }

    /// Handles one request. `verdict` is the supervisor's on an allocation, once it has been asked.
    pub fn answer(&mut self, bytes: &[u8], verdict: Option<Result<()>>) -> Outcome {
        let Ok(mut request) = Request::parse(bytes) else { return Outcome::Nothing };
        let outcome = match (request.op, verdict) {
            (op::FORGET | op::BATCH_FORGET, _) => {
                let _ = self.forget(&mut request);
                return Outcome::Nothing;
            }
            (op::FALLOCATE, None)
                if let Ok(length @ SMALL_ALLOCATION..) = contents::allocation_size(request.clone()) =>
            {
                return Outcome::Allocation(length);
            }
            (_, Some(Err(errno))) => Err(errno),
            _ => self.dispatch(&mut request),
        };
        Outcome::Reply(abi::reply_to(request.unique, outcome))
    }

    fn forget(&mut self, request: &mut Request<'_>) -> Result<()> {
        if request.op == op::FORGET {
            let count = request.u64()?;
            self.nodes.forget(request.node, count);
            return Ok(());
        }
        // A batch starts with a 32-bit count and 32 bits of padding.
        let batch_size = request.u64()? as u32;
        for _ in 0..batch_size {
            let [node, count] = request.u64s()?;
            self.nodes.forget(node, count);
        }
        Ok(())
    }

    fn dispatch(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let empty = |()| Reply::default();
        match request.op {
            op::INIT => abi::init_reply(request),
            op::LOOKUP => self.look_up(request),
            op::GETATTR => self.attributes(request.node),
            op::SETATTR => self.set_attributes(request),
            op::READLINK => self.read_link(request.node),
            op::SYMLINK | op::MKNOD | op::MKDIR => self.make_entry(request),
            op::UNLINK | op::RMDIR => self.remove(request).map(empty),
            op::RENAME | op::RENAME2 => self.rename(request).map(empty),
            op::LINK => self.link(request),
            op::SETXATTR | op::GETXATTR | op::LISTXATTR | op::REMOVEXATTR => self.handle_xattr(request),
            op::OPEN | op::OPENDIR => self.open(request),
            op::CREATE => self.create(request),
            op::READ => self.read(request),
            op::WRITE => self.write(request),
            op::READDIR => self.read_directory(request),
            op::RELEASE | op::RELEASEDIR => self.release(request).map(empty),
            op::FSYNC | op::FSYNCDIR => self.sync(request).map(empty),
            op::FALLOCATE => self.allocate(request).map(empty),
            op::LSEEK => self.seek(request),
            op::STATFS => self.filesystem_usage(request.node),
            // After this error the guest stops sending the operation.
            _ => Err(Errno::NOSYS),
        }
    }

    fn filesystem_usage(&self, node: u64) -> Result<Reply> {
        let location = self.nodes.locate(node)?;
        let flags = fs::OFlags::PATH | fs::OFlags::NOFOLLOW;
        let file = fs::openat(location.base(), &location.path, flags, fs::Mode::empty())?;
        Ok(abi::statfs_reply(&fs::fstatvfs(file)?))
    }

    /// Returns a file that the guest has open on a node, which is the only way to a node that has lost its name.
    fn open_file_of(&self, node: u64) -> Result<&File> {
        self.handles
            .values()
            .filter(|handle| handle.node == node)
            .find_map(|handle| handle.file.as_ref())
            .ok_or(Errno::NOENT)
    }

    fn stat(&self, node: u64) -> Result<Stat> {
        let by_name = self
            .nodes
            .locate(node)
            .and_then(|location| fs::statat(location.base(), &location.path, AtFlags::SYMLINK_NOFOLLOW));
        let Err(errno) = by_name else { return by_name };
        match self.open_file_of(node) {
            Ok(file) => fs::fstat(file),
            Err(_) => Err(errno),
        }
    }

    /// Returns how long the guest may cache `stat`, and records that in `caches_expire_at` if the host can change the
    /// file. A file with hard links is cached only briefly, because each of its names is a node of its own.
    fn grant_validity(&mut self, node: u64, stat: &Stat) -> Duration {
        let is_linked = stat.st_nlink > 1 && gabion_base::tree::kind(stat) == fs::FileType::RegularFile;
        if self.nodes.is_shared(node) {
            self.caches_expire_at = Instant::now() + SHORT_VALIDITY + VALIDITY_ROUNDING;
        }
        if is_linked || self.nodes.is_shared(node) { SHORT_VALIDITY } else { LONG_VALIDITY }
    }

    fn attributes(&mut self, node: u64) -> Result<Reply> {
        let stat = self.stat(node)?;
        Ok(abi::attributes_reply(
            self.grant_validity(node, &stat),
            self.nodes.inode_number(node, &stat),
            &stat,
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Node 1 is the root of the computer that runs the test, so it is left out.
        #[test]
        fn any_request_on_an_unknown_node_is_refused(op in 1_u32..50, node in 2_u64..9, body in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..120)) {
            prop_assume!(![op::INIT, op::LINK].contains(&op));
            let request = [&[0, op].map(u32::to_ne_bytes).concat()[..], &[77, node].map(u64::to_ne_bytes).concat(), &[0; 16], &body].concat();
            if let Outcome::Reply(reply) = FileServer::new(Vec::new(), Users::One, 0).answer(&request, Some(Ok(()))) {
                prop_assert!(reply.len() == 16 && reply[4..8] != [0; 4] && reply[8] == 77);
            }
        }
    }
}
