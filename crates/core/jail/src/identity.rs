//! Decides who the workload is, inside and on the host, and writes the maps of ids that make it so.
//! user_namespaces(7) describes those maps.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use gabion_base::ids::{IdMap, Ids, Range};
use gabion_base::{Context, Error, Result};
use rustix::process::{self, DumpableBehavior, Pid, Signal};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::privileges::{self, Kernel, Users};
use crate::sys;
use crate::user_namespace::{self, ID_COUNT};

/// Root's sandboxes take their ids from a range that neither `useradd` nor systemd hands out.
const REMAP_BASE: u32 = 0x7000_0000;
const REMAP_RANGE: Range = Range { first: Ids { uid: REMAP_BASE, gid: REMAP_BASE }, count: ID_COUNT };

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

/// Returns whether root has the ids of [`REMAP_RANGE`] to give away. Root of a container's user namespace may
/// not, but it is an ordinary user of the host. It is an error if neither holds, since the workload would
/// then be the host's root.
fn can_remap() -> Result<bool> {
    let map = std::fs::read_to_string("/proc/self/uid_map").cannot("read /proc/self/uid_map")?;
    let numbers: Vec<u64> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
    let (extents, _) = numbers.as_chunks::<3>();
    let first = u64::from(REMAP_BASE);
    let end = u64::from(REMAP_BASE + ID_COUNT);
    let has_range = extents.iter().any(|[inside, _, count]| *inside <= first && end <= inside + count);
    let is_root_unprivileged = extents.iter().any(|[inside, outside, _]| *inside == 0 && *outside != 0);
    if has_range || is_root_unprivileged {
        return Ok(has_range);
    }
    Err(Error::new("this user namespace has no id but the host's root to give the workload")
        .fix("run Gabion outside it, or as an ordinary user"))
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
        crate::network::set_up()?;
    }
    // These two come last, because a change of identity resets them. runsc opens its network namespace
    // through `/proc`, so it has to be dumpable.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// One line of a map: `count` ids from `inside` in a namespace stand for those from `outside` in its parent.
#[derive(Clone, Copy)]
struct Extent {
    inside: u32,
    outside: u32,
    count: u32,
}

impl Extent {
    /// Splits the extent in two, and leaves out the id at this offset.
    fn without(self, offset: u32) -> Vec<Self> {
        let below = Self { count: offset, ..self };
        let above = Self {
            inside: self.inside + offset + 1,
            outside: self.outside + offset + 1,
            count: self.count.saturating_sub(offset + 1),
        };
        vec![below, above]
    }
}

/// Maps every id to its own place in the remapped range, except that the two given trade places. If one of
/// them is beyond that range, only `owner` moves.
fn extents_swapping(owner: u32, workload: u32) -> Vec<Extent> {
    let extent = |inside, offset, count| Extent { inside, outside: REMAP_BASE + offset, count };
    let low = owner.min(workload);
    let high = owner.max(workload);
    let mut extents = vec![
        extent(0, 0, low),
        extent(owner, workload, 1),
        extent(low + 1, low + 1, high.min(ID_COUNT).saturating_sub(low + 1)),
    ];
    if high < ID_COUNT {
        extents.push(extent(high + 1, high + 1, ID_COUNT - high - 1));
        if owner != workload {
            extents.push(extent(workload, owner, 1));
        }
    }
    extents
}

/// Writes both maps of a process. `extents` is called for each, with a function that picks the uid or the
/// gid.
fn write_uid_and_gid_maps(process: &str, extents: impl Fn(fn(Ids) -> u32) -> Vec<Extent>) -> io::Result<()> {
    write_proc_file(process, "uid_map", &format_map(&extents(|ids| ids.uid)))?;
    write_proc_file(process, "gid_map", &format_map(&extents(|ids| ids.gid)))
}

/// Formats a map without its empty extents, which the kernel would refuse.
fn format_map(extents: &[Extent]) -> String {
    extents
        .iter()
        .filter(|extent| extent.count > 0)
        .map(|Extent { inside, outside, count }| format!("{inside} {outside} {count}\n"))
        .collect()
}

/// Returns the error for a user namespace that could not be made, with its likely cause on this host.
pub(crate) fn user_namespace_error(cause: io::Error) -> Error {
    let error = Error::cannot("make a user namespace", &cause)
        .fix("check that this is not a chroot, and the limits in /proc/sys/user");
    crate::obstacles::explain(error, None)
}

/// Maps one user and one group, which is all that a process may do without privilege.
pub(crate) fn map_single_id(process: &str, inside: Ids, outside: Ids) -> io::Result<()> {
    // The kernel takes an unprivileged `gid_map` only after `setgroups` has been denied.
    write_proc_file(process, "setgroups", "deny")?;
    write_proc_file(process, "uid_map", &format!("{} {} 1", inside.uid, outside.uid))?;
    write_proc_file(process, "gid_map", &format!("{} {} 1", inside.gid, outside.gid))
}

fn write_proc_file(process: &str, file: &str, content: &str) -> io::Result<()> {
    std::fs::File::options()
        .write(true)
        .open(format!("/proc/{process}/{file}"))?
        .write_all(content.as_bytes())
}
