//! Handles the requests that look up, make, remove and rename entries of directories. The guest's kernel has already
//! checked the caller's permissions.

use std::ffi::OsStr;
use std::os::fd::AsFd;

use gabion_jail::{Ids, Users};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::abi::{self, Reply, Request, op};
use super::nodes::Location;
use super::{FileServer, LONG_VALIDITY};

impl FileServer {
    pub(super) fn look_up(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let name = request.name()?;
        match self.look_up_entry(request.node, name) {
            Err(Errno::NOENT) if !self.nodes.is_shared(request.node) => {
                self.nodes.remove_name(request.node, name);
                Ok(abi::missing_entry_reply(LONG_VALIDITY))
            }
            found => found.map(|(_, reply)| reply),
        }
    }

    /// Counts a lookup of a name. Returns its node, and the reply that describes it.
    pub(super) fn look_up_entry(&mut self, parent: u64, name: &OsStr) -> Result<(u64, Reply)> {
        let location = self.nodes.locate_child(parent, name)?;
        let stat = fs::statat(location.base(), &location.path, AtFlags::SYMLINK_NOFOLLOW)?;
        let node = self.nodes.record_lookup(parent, name, &location.path, &stat)?;
        let validity = self.grant_validity(node, &stat);
        Ok((node, abi::entry_reply(validity, node, self.nodes.inode_number(node, &stat), &stat)))
    }

    pub(super) fn read_link(&self, node: u64) -> Result<Reply> {
        let location = self.nodes.locate(node)?;
        fs::readlinkat(location.base(), &location.path, Vec::new()).map(|target| Reply(target.into_bytes()))
    }

    /// Makes the request's caller the owner of a new file, since the relay makes each file as the project's owner.
    pub(super) fn give_to_caller(&self, request: &Request<'_>, location: &Location, mode: u32) {
        if self.users != Users::Many || request.caller == Ids::of_caller() {
            return;
        }
        let inherits_group = self.stat(request.node).is_ok_and(|parent| parent.st_mode & libc::S_ISGID != 0);
        let (uid, gid) = request.caller.for_chown();
        let gid = if inherits_group { None } else { gid };
        let _ = fs::chownat(location.base(), &location.path, uid, gid, AtFlags::SYMLINK_NOFOLLOW);
        // A change of owner clears the set-id bits. See chown(2).
        if mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            let _ = fs::chmodat(location.base(), &location.path, Mode::from_raw_mode(mode), AtFlags::empty());
        }
    }

    /// Handles `SYMLINK`, `MKDIR` and `MKNOD`. It refuses to make a device.
    pub(super) fn make_entry(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let mode = match request.op {
            op::MKNOD => request.u32s::<4>()?[0],
            op::MKDIR => request.u32s::<2>()?[0] & 0o1777,
            _ => 0,
        };
        let name = request.name()?;
        let location = self.nodes.locate_child(request.node, name)?;
        match (request.op, FileType::from_raw_mode(mode)) {
            (op::SYMLINK, _) => fs::symlinkat(request.c_string()?, location.base(), &location.path),
            (op::MKDIR, _) => fs::mkdirat(location.base(), &location.path, Mode::from_raw_mode(mode)),
            (_, kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket)) => {
                fs::mknodat(location.base(), &location.path, kind, Mode::from_raw_mode(mode), 0)
            }
            _ => Err(Errno::PERM),
        }?;
        self.give_to_caller(request, &location, mode);
        self.look_up_entry(request.node, name).map(|(_, reply)| reply)
    }

    pub(super) fn remove(&mut self, request: &mut Request<'_>) -> Result<()> {
        let name = request.name()?;
        let location = self.nodes.locate_child(request.node, name)?;
        let flags = if request.op == op::RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(location.base(), &location.path, flags)?;
        self.nodes.remove_name(request.node, name);
        Ok(())
    }

    pub(super) fn rename(&mut self, request: &mut Request<'_>) -> Result<()> {
        let old_parent = request.node;
        let new_parent = request.u64()?;
        let flags = if request.op == op::RENAME2 {
            RenameFlags::from_bits_retain(request.u32s::<2>()?[0])
        } else {
            RenameFlags::empty()
        };
        let old = request.name()?;
        let new = request.name()?;
        let open = |parent| self.nodes.locate(parent)?.open(OFlags::PATH | OFlags::DIRECTORY, 0);
        gabion_guest::rename::rename_or_rebuild(
            (open(old_parent)?.as_fd(), old),
            (open(new_parent)?.as_fd(), new),
            flags,
        )?;
        let moved = self.nodes.remove_name(old_parent, old);
        let replaced = self.nodes.remove_name(new_parent, new);
        if let Some(node) = moved {
            self.nodes.add_name(node, new_parent, new);
        }
        if flags.contains(RenameFlags::EXCHANGE)
            && let Some(node) = replaced
        {
            self.nodes.add_name(node, old_parent, old);
        }
        Ok(())
    }

    pub(super) fn link(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let node = request.u64()?;
        let name = request.name()?;
        let from = self.nodes.locate(node)?;
        let to = self.nodes.locate_child(request.node, name)?;
        fs::linkat(from.base(), &from.path, to.base(), &to.path, AtFlags::empty())?;
        self.nodes.add_name(node, request.node, name);
        self.look_up_entry(request.node, name).map(|(_, reply)| reply)
    }
}
