//! Decides who the workload is, inside and on the host, and which maps of ids make it so.

use std::io;
use std::os::fd::OwnedFd;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Error, Result};
use rustix::process::{self, DumpableBehavior, Pid, Signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::id_maps::{
    Extent, ID_COUNT, REMAP_BASE, REMAP_RANGE, can_remap, extents_swapping, map_single_id,
    write_uid_and_gid_maps,
};
use crate::privileges::{self, Kernel, Users};
use crate::{network, sys, user_namespace};

/// The ids of a sandbox's workload, and the kernel that it runs on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The ids that own the project inside. With the host's tools, they are also the workload's.
    pub inside: Ids,
    /// What `inside` is on the host, when root starts the sandbox. With `None`, it is the caller.
    pub remapped: Option<Ids>,
    /// The map of an image's ids. A sandbox with the host's tools has none.
    pub map: Option<IdMap>,
    /// The workload's kernel. For any but the host's, the jail holds the program that runs that kernel.
    pub kernel: Kernel,
}

/// Returns the map of ids for an image in which `owner` has the project. The inner error says why there is
/// only one id.
///
/// An ordinary user's process also enters a user namespace here, so that it can reach the image's files from
/// now on.
pub fn image_id_map(owner: Ids) -> Result<Result<IdMap>> {
    if Ids::of_caller().uid != 0 {
        let subordinate_ids = user_namespace::enter_once(true)?;
        return Ok(subordinate_ids.map(|range| IdMap::Ranged { range, own: Some(owner) }));
    }
    if can_remap()? {
        return Ok(Ok(IdMap::Ranged { range: REMAP_RANGE, own: None }));
    }
    Ok(Err(Error::new("this user namespace has no ids to spare")
        .fix("run Gabion outside it, or as an ordinary user")))
}

impl Identity {
    /// Returns the identity of a sandbox that uses the host's tools.
    pub fn for_caller() -> Result<Self> {
        let caller = Ids::of_caller();
        if caller.uid != 0 {
            return Ok(Self { inside: caller, remapped: None, map: None, kernel: Kernel::Host });
        }
        // Root's workload is an ordinary user inside, because agents refuse their unattended modes as uid 0.
        let on_host = IdMap::Ranged { range: REMAP_RANGE, own: None }.on_host(Ids::ORDINARY, caller);
        let remapped = if can_remap()? { Some(on_host) } else { None };
        Ok(Self { inside: Ids::ORDINARY, remapped, map: None, kernel: Kernel::Host })
    }

    /// Returns the identity of a sandbox whose files were written under `map`. Fails if the caller can no
    /// longer use that map.
    pub fn for_image(map: IdMap, owner: Ids) -> Result<Self> {
        let available = image_id_map(owner)?;
        if map == IdMap::Single {
            if available.is_ok() && Ids::of_caller().uid == 0 {
                return Err(
                    Error::new("its files were written in another user namespace").fix("make a new sandbox")
                );
            }
        } else if available? != map {
            return Err(Error::new("your subordinate ids have changed since its files were written")
                .fix("put /etc/subuid and /etc/subgid back, or make a new sandbox"));
        }
        let remapped = match map {
            IdMap::Ranged { own: None, .. } => Some(map.on_host(owner, Ids::ROOT)),
            _ => None,
        };
        Ok(Self { inside: owner, remapped, map: Some(map), kernel: Kernel::Host })
    }

    /// Returns how many users the sandbox has.
    pub fn users(&self) -> Users {
        match self.map {
            None => Users::One,
            Some(IdMap::Single) => Users::Pretended,
            Some(IdMap::Ranged { .. }) => Users::Many,
        }
    }

    /// Lets the sandbox's users use `ping`.
    pub(crate) fn allow_ping(&self) {
        let own = self.inside.gid;
        match self.map {
            Some(IdMap::Ranged { range, own: None }) => network::allow_ping(0, range.count - 1),
            // The kernel compares the host's ids, among which the caller's own group lies before or after all the others.
            Some(IdMap::Ranged { range, own: Some(_) }) => {
                network::allow_ping(own, range.count - 1);
                if !network::can_ping() {
                    network::allow_ping(0, own);
                }
            }
            Some(IdMap::Single) | None => network::allow_ping(own, own),
        }
    }

    /// Writes the maps of the user namespace that `guest` was forked into. The host calls this.
    pub(crate) fn write_maps(&self, guest: Pid) -> io::Result<()> {
        let process = guest.as_raw_nonzero().to_string();
        let caller = Ids::of_caller();
        let (range, caller_inside) = match self.map {
            Some(IdMap::Ranged { range, own }) => (range, own),
            _ if self.remapped.is_some() => (REMAP_RANGE, None),
            _ => return map_single_id(&process, self.inside, caller),
        };
        write_uid_and_gid_maps(&process, |id_of| {
            let whole = Extent { inside: 0, outside: id_of(range.first), count: range.count };
            let Some(caller_inside) = caller_inside.map(id_of) else { return vec![whole] };
            let mut extents = whole.without(caller_inside);
            extents.push(Extent { inside: caller_inside, outside: id_of(caller), count: 1 });
            extents
        })
    }

    /// Takes the workload's ids. The child calls this inside, where its capabilities survive the change
    /// because it is not uid 0 there.
    pub(crate) fn assume(&self) -> io::Result<()> {
        if self.remapped.is_some() || self.users() == Users::Many {
            privileges::set_ids_without_groups(self.inside)?;
        }
        Ok(())
    }

    /// Makes a user namespace for an idmapped mount, through which `owner`'s files belong to the workload.
    /// The child that made it is added to `children`, since waiting for it now would slow the start.
    pub(crate) fn make_idmap(
        &self,
        owner: Ids,
        is_written_through: bool,
        children: &mut Vec<Pid>,
    ) -> io::Result<OwnedFd> {
        let holder = sys::zombie_in_user_namespace()?;
        children.push(holder);
        let process = holder.as_raw_nonzero().to_string();
        write_uid_and_gid_maps(&process, |id_of| {
            let owner = id_of(owner);
            let workload = id_of(self.inside);
            // What other users inside write to the host must not become some account's, least of all root's.
            // So their files keep their ids of the remapped range.
            if is_written_through && self.users() == Users::Many {
                let mut extents =
                    Extent { inside: REMAP_BASE, outside: REMAP_BASE, count: ID_COUNT }.without(workload);
                extents.push(Extent { inside: owner, outside: REMAP_BASE + workload, count: 1 });
                extents
            } else {
                extents_swapping(owner, workload)
            }
        })?;
        std::fs::File::open(format!("/proc/{process}/ns/user")).map(OwnedFd::from)
    }
}

/// Makes PID 1 of a jail uid 0, as runsc has to be, in a network namespace that this uid owns. With one id,
/// that takes a nested user namespace in which the id is called 0.
pub fn become_root(users: Users) -> io::Result<()> {
    if users == Users::Many {
        privileges::set_ids(Ids::ROOT)?;
    } else {
        // The ids are read first, because the new namespace has none until its maps are written.
        let outside = Ids::of_caller();
        // A process that is not dumpable does not own its files in `/proc`, and so could not write those
        // maps.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)?;
        map_single_id("self", Ids::ROOT, outside)?;
        network::set_up()?;
    }
    // These two come last, because a change of identity resets them. runsc opens its network namespace
    // through `/proc`, so it has to be dumpable.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}
