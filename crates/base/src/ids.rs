//! The ids of users and groups in an image, and what stands for them on the host.

use serde::{Deserialize, Serialize};

const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
    /// The first user of most systems, and of most images.
    pub const ORDINARY: Self = Self { uid: 1000, gid: 1000 };

    pub fn of_caller() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    pub fn of(stat: &rustix::fs::Stat) -> Self {
        Self { uid: stat.st_uid, gid: stat.st_gid }
    }

    pub fn typed(self) -> (Option<rustix::fs::Uid>, Option<rustix::fs::Gid>) {
        (Some(rustix::fs::Uid::from_raw(self.uid)), Some(rustix::fs::Gid::from_raw(self.gid)))
    }
}

/// Ids of the host that no account has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub first: Ids,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdMap {
    /// All files are the caller's.
    #[default]
    Single,
    /// Each id has its place in the range, except that `own` are the caller's. Only so can an ordinary user's
    /// project belong to someone inside.
    Ranged { range: Range, own: Option<Ids> },
}

impl IdMap {
    pub fn has(self, ids: Ids) -> bool {
        match self {
            Self::Single => true,
            Self::Ranged { range, .. } => ids.uid.max(ids.gid) < range.count,
        }
    }

    /// An id beyond the range becomes nobody.
    pub fn on_host(self, inside: Ids, caller: Ids) -> Ids {
        let Self::Ranged { range, own } = self else { return caller };
        let map = |pick: fn(Ids) -> u32| match pick(inside) {
            id if own.map(pick) == Some(id) => pick(caller),
            id if id < range.count => pick(range.first) + id,
            _ => pick(range.first) + NOBODY.min(range.count - 1),
        };
        Ids { uid: map(|ids| ids.uid), gid: map(|ids| ids.gid) }
    }

    /// An id that is not in the map becomes root.
    pub fn inside(self, on_host: Ids, caller: Ids) -> Ids {
        let Self::Ranged { range, own } = self else { return Ids::ROOT };
        let map = |pick: fn(Ids) -> u32| match own.filter(|_| pick(on_host) == pick(caller)) {
            Some(own) => pick(own),
            None => pick(on_host).checked_sub(pick(range.first)).filter(|id| *id < range.count).unwrap_or(0),
        };
        Ids { uid: map(|ids| ids.uid), gid: map(|ids| ids.gid) }
    }

    /// Files that were unpacked under one map are of no use under another.
    pub fn key(self) -> String {
        let Self::Ranged { range: Range { first, count }, own } = self else { return "single".to_owned() };
        let own = own.map(|Ids { uid, gid }| format!("-{uid}.{gid}")).unwrap_or_default();
        format!("{}.{}+{count}{own}", first.uid, first.gid)
    }
}
