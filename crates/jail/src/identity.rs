//! Who the workload is, inside and on the host.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use gabion_base::{Context, Error, Result};
use rustix::fs::{Gid, Uid};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::sys;

/// Root's sandboxes take their ids from a range that neither `useradd` nor systemd hands out.
const REMAP_BASE: u32 = 0x7000_0000;
const REMAP_COUNT: u32 = 65_536;
/// What root becomes inside, since agents refuse their unattended modes as uid 0.
const ORDINARY: Ids = Ids { uid: 1000, gid: 1000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    fn of_caller() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    pub fn typed(self) -> (Option<Uid>, Option<Gid>) {
        (Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub inside: Ids,
    /// The workload's ids on the host, when root starts it. Otherwise they are the caller's.
    pub remapped: Option<Ids>,
}

impl Identity {
    pub fn for_caller() -> Result<Self> {
        let caller = Ids::of_caller();
        if caller.uid != 0 {
            return Ok(Self { inside: caller, remapped: None });
        }
        let map = std::fs::read_to_string("/proc/self/uid_map").cannot("read /proc/self/uid_map")?;
        let numbers: Vec<u64> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        let ranges = numbers.as_chunks::<3>().0;
        let (first, end) = (u64::from(REMAP_BASE), u64::from(REMAP_BASE + REMAP_COUNT));
        if ranges.iter().any(|[start, _, count]| *start <= first && end <= start + count) {
            let host = Ids { uid: REMAP_BASE + ORDINARY.uid, gid: REMAP_BASE + ORDINARY.gid };
            return Ok(Self { inside: ORDINARY, remapped: Some(host) });
        }
        // Root of a container's user namespace is an ordinary user of the host.
        if ranges.iter().any(|[start, outside, _]| *start == 0 && *outside != 0) {
            return Ok(Self { inside: ORDINARY, remapped: None });
        }
        Err(Error::new("this user namespace has no id but the host's root to give the workload")
            .fix("run Gabion outside it, or as an ordinary user"))
    }

    pub(crate) fn write_maps(&self, guest: Pid) -> io::Result<()> {
        let process = guest.as_raw_nonzero().to_string();
        if self.remapped.is_none() {
            return map_one(&process, self.inside, Ids::of_caller());
        }
        let map = format!("0 {REMAP_BASE} {REMAP_COUNT}");
        write_proc(&process, "uid_map", &map)?;
        write_proc(&process, "gid_map", &map)
    }

    /// Called inside, where capabilities survive the change because the process is not uid 0 there.
    pub(crate) fn assume(&self) -> io::Result<()> {
        if self.remapped.is_some() {
            let (uid, gid) = (Uid::from_raw(self.inside.uid), Gid::from_raw(self.inside.gid));
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        }
        Ok(())
    }
}

/// A user namespace for an idmapped mount, through which `owner`'s files belong to the workload.
/// The child that made it is added to `children`, since waiting for it now would slow the start.
pub(crate) fn idmap_for(owner: Ids, children: &mut Vec<Pid>) -> io::Result<OwnedFd> {
    let holder = sys::zombie_in_user_namespace()?;
    children.push(holder);
    let process = holder.as_raw_nonzero().to_string();
    write_proc(&process, "uid_map", &swapping(owner.uid, ORDINARY.uid))?;
    write_proc(&process, "gid_map", &swapping(owner.gid, ORDINARY.gid))?;
    std::fs::File::open(format!("/proc/{process}/ns/user")).map(OwnedFd::from)
}

/// Maps every id to its own place in the remapped range, except that the two given trade places.
fn swapping(owner: u32, workload: u32) -> String {
    let (low, high) = (owner.min(workload), owner.max(workload));
    let mut extents = vec![(0, 0, low), (owner, workload, 1)];
    extents.push((low + 1, low + 1, high.min(REMAP_COUNT).saturating_sub(low + 1)));
    if high < REMAP_COUNT {
        extents.push((high + 1, high + 1, REMAP_COUNT - high - 1));
        extents.push((workload, owner, u32::from(owner != workload)));
    }
    let line = |(from, to, count): (u32, u32, u32)| format!("{from} {} {count}\n", REMAP_BASE + to);
    extents.into_iter().filter(|extent| extent.2 > 0).map(line).collect()
}

/// Lets this process into every file that its user owns, whatever the mode. A sandbox can `chmod 0` its
/// directories, and that must not hide them from the disk limit or from review.
pub fn reach_own_files() -> Result<()> {
    let caller = Ids::of_caller();
    static HAS_ENTERED: std::sync::OnceLock<Result<()>> = std::sync::OnceLock::new();
    let enter = || sys::unshare(UnshareFlags::NEWUSER).and_then(|()| map_one("self", caller, caller));
    if caller.uid == 0 {
        Ok(())
    } else {
        HAS_ENTERED.get_or_init(|| enter().map_err(no_user_namespace)).clone()
    }
}

/// Says which of the usual obstacles kept a user namespace from working.
pub(crate) fn no_user_namespace(cause: io::Error) -> Error {
    let is = |name: &str, value: &str| {
        std::fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|text| text.trim() == value)
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let fix = if is("user/max_user_namespaces", "0") {
        "they are switched off; run: sudo sysctl user.max_user_namespaces=16384".to_owned()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "they are for root alone here; run: sudo sysctl kernel.unprivileged_userns_clone=1".to_owned()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        let binary = std::env::current_exe().unwrap_or_default();
        let profile = format!("abi <abi/4.0>, profile gabion {binary:?} flags=(unconfined) {{ userns, }}");
        let (profile, file) = (gabion_base::text::word(profile), "/etc/apparmor.d/gabion");
        format!(
            "AppArmor restricts them; run: echo {profile} | sudo tee {file} && sudo apparmor_parser -r {file}"
        )
    } else if status.contains("Seccomp:\t2") {
        "a seccomp filter forbids them, as in a container or another sandbox; run Gabion outside it"
            .to_owned()
    } else {
        "check that this is not a chroot, and the limits in /proc/sys/user".to_owned()
    };
    Error::cannot("make a user namespace", &cause).fix(fix)
}

fn map_one(process: &str, inside: Ids, outside: Ids) -> io::Result<()> {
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
