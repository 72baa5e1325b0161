//! Writes the maps of ids of a user namespace, which user_namespaces(7) describes.

use std::io::{self, Write};

use gabion_base::ids::{Ids, Range};
use gabion_base::{Context, Error, Result};

/// The number of ids that a sandbox needs. An image's ids go up to that of `nobody`.
pub(crate) const ID_COUNT: u32 = 65_536;
/// Root's sandboxes take their ids from a range that neither `useradd` nor systemd hands out.
pub(crate) const REMAP_BASE: u32 = 0x7000_0000;
pub(crate) const REMAP_RANGE: Range =
    Range { first: Ids { uid: REMAP_BASE, gid: REMAP_BASE }, count: ID_COUNT };

/// Returns whether root has the ids of [`REMAP_RANGE`] to give away. Root of a container's user namespace may
/// not, but it is an ordinary user of the host. It is an error if neither holds, since the workload would
/// then be the host's root.
pub(crate) fn can_remap() -> Result<bool> {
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

/// One line of a map: `count` ids from `inside` in a namespace stand for those from `outside` in its parent.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub inside: u32,
    pub outside: u32,
    pub count: u32,
}

impl Extent {
    /// Splits the extent in two, and leaves out the id at this offset.
    pub fn without(self, offset: u32) -> Vec<Self> {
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
pub(crate) fn extents_swapping(owner: u32, workload: u32) -> Vec<Extent> {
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
pub(crate) fn write_uid_and_gid_maps(
    process: &str,
    extents: impl Fn(fn(Ids) -> u32) -> Vec<Extent>,
) -> io::Result<()> {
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
