//! Who the workload is, inside and on the host.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use gabion_base::ids::{IdMap, Ids, Range};
use gabion_base::{Context, Error, Result};
use rustix::fs::{Gid, Uid};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::privileges::{Kernel, Users};
use crate::reach::{self, IDS_WANTED};
use crate::sys;

/// Root's sandboxes take their ids from a range that neither `useradd` nor systemd hands out.
const REMAP_BASE: u32 = 0x7000_0000;
const REMAPPED: Range = Range { first: Ids { uid: REMAP_BASE, gid: REMAP_BASE }, count: IDS_WANTED };

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// Who owns the project inside. With the host's tools, that is the workload.
    pub inside: Ids,
    /// Those ids on the host, when root starts it. Otherwise they are the caller's.
    pub remapped: Option<Ids>,
    /// Only an image has one.
    pub map: Option<IdMap>,
    /// The workload's. For any but the host's, the jail holds what runs that kernel.
    pub kernel: Kernel,
}

/// Whether root has ids to give away. Root of a container's user namespace is an ordinary user of the host.
fn can_remap() -> Result<bool> {
    let map = std::fs::read_to_string("/proc/self/uid_map").cannot("read /proc/self/uid_map")?;
    let numbers: Vec<u64> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
    let ranges = numbers.as_chunks::<3>().0;
    let (first, end) = (u64::from(REMAP_BASE), u64::from(REMAP_BASE + IDS_WANTED));
    let has_range = ranges.iter().any(|[start, _, count]| *start <= first && end <= start + count);
    if has_range || ranges.iter().any(|[start, outside, _]| *start == 0 && *outside != 0) {
        return Ok(has_range);
    }
    Err(Error::new("this user namespace has no id but the host's root to give the workload")
        .fix("run Gabion outside it, or as an ordinary user"))
}

/// The map for an image in which `owner` has the project. From here on this process reaches its files. The inner
/// error says why there is only one id.
pub fn image_ids(owner: Ids) -> Result<Result<IdMap>> {
    if Ids::of_caller().uid != 0 {
        return Ok(reach::enter(true)?.map(|range| IdMap::Ranged { range, own: Some(owner) }));
    }
    let few = || {
        Error::new("this user namespace has no ids to spare")
            .fix("run Gabion outside it, or as an ordinary user")
    };
    Ok(can_remap()?.then_some(IdMap::Ranged { range: REMAPPED, own: None }).ok_or_else(few))
}

impl Identity {
    pub fn for_caller() -> Result<Self> {
        let (caller, map, kernel) = (Ids::of_caller(), None, Kernel::Host);
        if caller.uid != 0 {
            return Ok(Self { inside: caller, remapped: None, map, kernel });
        }
        // Agents refuse their unattended modes as uid 0.
        let host = IdMap::Ranged { range: REMAPPED, own: None }.on_host(Ids::ORDINARY, caller);
        Ok(Self { inside: Ids::ORDINARY, remapped: can_remap()?.then_some(host), map, kernel })
    }

    /// For files that were written under `map`.
    pub fn for_image(map: IdMap, owner: Ids) -> Result<Self> {
        let now = image_ids(owner)?;
        if map != IdMap::Single && now.clone()? != map {
            return Err(Error::new("your subordinate ids have changed since its files were written")
                .fix("put /etc/subuid and /etc/subgid back, or make a new sandbox"));
        }
        if map == IdMap::Single && now.is_ok() && Ids::of_caller().uid == 0 {
            return Err(
                Error::new("its files were written in another user namespace").fix("make a new sandbox")
            );
        }
        let is_remapped = matches!(map, IdMap::Ranged { own: None, .. });
        Ok(Self {
            inside: owner,
            remapped: is_remapped.then(|| map.on_host(owner, Ids::ROOT)),
            map: Some(map),
            kernel: Kernel::Host,
        })
    }

    pub fn users(&self) -> Users {
        match self.map {
            None => Users::One,
            Some(IdMap::Single) => Users::Pretended,
            Some(IdMap::Ranged { .. }) => Users::Many,
        }
    }

    pub(crate) fn write_maps(&self, guest: Pid) -> io::Result<()> {
        let (process, caller) = (guest.as_raw_nonzero().to_string(), Ids::of_caller());
        let (range, own) = match self.map {
            Some(IdMap::Ranged { range, own }) => (range, own),
            _ if self.remapped.is_some() => (REMAPPED, None),
            _ => return map_one(&process, self.inside, caller),
        };
        write_both(&process, |pick| match own.map(pick) {
            Some(own) => {
                [around(own, 0, pick(range.first), range.count), vec![(own, pick(caller), 1)]].concat()
            }
            None => vec![(0, pick(range.first), range.count)],
        })
    }

    /// Called inside, where capabilities survive the change because the process is not uid 0 there.
    pub(crate) fn assume(&self) -> io::Result<()> {
        if self.remapped.is_some() || self.users() == Users::Many {
            take_ids(self.inside)?;
        }
        Ok(())
    }

    /// A user namespace for an idmapped mount, through which `owner`'s files belong to the workload.
    /// The child that made it is added to `children`, since waiting for it now would slow the start.
    pub(crate) fn idmap_for(
        &self,
        owner: Ids,
        is_written_through: bool,
        children: &mut Vec<Pid>,
    ) -> io::Result<OwnedFd> {
        let holder = sys::zombie_in_user_namespace()?;
        children.push(holder);
        let process = holder.as_raw_nonzero().to_string();
        write_both(&process, |pick| {
            let (owner, inside) = (pick(owner), pick(self.inside));
            // What other users inside write to the host must not become some account's, least of all root's.
            if is_written_through && self.users() == Users::Many {
                [around(inside, REMAP_BASE, REMAP_BASE, IDS_WANTED), vec![(owner, REMAP_BASE + inside, 1)]]
                    .concat()
            } else {
                swapping(owner, inside)
            }
        })?;
        std::fs::File::open(format!("/proc/{process}/ns/user")).map(OwnedFd::from)
    }
}

pub(crate) fn take_ids(ids: Ids) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Makes PID 1 of a jail uid 0, as runsc has to be, in a network namespace that this uid owns. With one id, that takes
/// a user namespace in which it is called 0.
pub fn become_root(users: Users) -> io::Result<()> {
    use rustix::process::{self, DumpableBehavior, Signal};
    use rustix::thread::{self, UnshareFlags};
    if users == Users::Many {
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    } else {
        let own = Ids::of_caller();
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)?;
        map_one("self", Ids::ROOT, own)?;
        crate::network::set_up()?;
    }
    // runsc opens its network namespace through /proc.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    // A change of identity clears this.
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// The first id in a namespace, the first above it, and how many.
type Extent = (u32, u32, u32);

/// A whole range but for the id at `gap`.
fn around(gap: u32, from: u32, to: u32, count: u32) -> Vec<Extent> {
    vec![(from, to, gap), (from + gap + 1, to + gap + 1, count.saturating_sub(gap + 1))]
}

/// Maps every id to its own place in the remapped range, except that the two given trade places.
fn swapping(owner: u32, workload: u32) -> Vec<Extent> {
    let (low, high) = (owner.min(workload), owner.max(workload));
    let mut extents = vec![(0, 0, low), (owner, workload, 1)];
    extents.push((low + 1, low + 1, high.min(IDS_WANTED).saturating_sub(low + 1)));
    if high < IDS_WANTED {
        extents.push((high + 1, high + 1, IDS_WANTED - high - 1));
        extents.push((workload, owner, u32::from(owner != workload)));
    }
    extents.into_iter().map(|(from, to, count)| (from, REMAP_BASE + to, count)).collect()
}

fn write_both(process: &str, extents: impl Fn(fn(Ids) -> u32) -> Vec<Extent>) -> io::Result<()> {
    let write = |file: &str, pick: fn(Ids) -> u32| {
        let used = extents(pick).into_iter().filter(|extent| extent.2 > 0);
        write_proc(
            process,
            file,
            &used.map(|(from, to, count)| format!("{from} {to} {count}\n")).collect::<String>(),
        )
    };
    write("uid_map", |ids| ids.uid).and_then(|()| write("gid_map", |ids| ids.gid))
}

pub(crate) fn no_user_namespace(cause: io::Error) -> Error {
    let error = Error::cannot("make a user namespace", &cause);
    crate::obstacles::explain(
        error.fix("check that this is not a chroot, and the limits in /proc/sys/user"),
        None,
    )
}

pub(crate) fn map_one(process: &str, inside: Ids, outside: Ids) -> io::Result<()> {
    write_proc(process, "setgroups", "deny")?;
    write_proc(process, "uid_map", &format!("{} {} 1", inside.uid, outside.uid))?;
    write_proc(process, "gid_map", &format!("{} {} 1", inside.gid, outside.gid))
}

fn write_proc(process: &str, file: &str, content: &str) -> io::Result<()> {
    std::fs::File::options()
        .write(true)
        .open(format!("/proc/{process}/{file}"))?
        .write_all(content.as_bytes())
}
