//! The ids of users and groups in an image, and the ids that stand for them on the host.

use serde::{Deserialize, Serialize};

const NOBODY: u32 = 65_534;

/// A user id and a group id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
    /// The first user of most systems, and of most images.
    pub const ORDINARY: Self = Self { uid: 1000, gid: 1000 };

    /// Returns this process's effective ids.
    pub fn of_caller() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    /// Returns the ids that own a file.
    pub fn of(stat: &rustix::fs::Stat) -> Self {
        Self { uid: stat.st_uid, gid: stat.st_gid }
    }

    /// Returns the ids in the form that rustix's `chown` calls take.
    pub fn for_chown(self) -> (Option<rustix::fs::Uid>, Option<rustix::fs::Gid>) {
        (Some(rustix::fs::Uid::from_raw(self.uid)), Some(rustix::fs::Gid::from_raw(self.gid)))
    }
}

/// A range of the host's ids that no account has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub first: Ids,
    pub count: u32,
}

/// How the ids inside an image map to the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdMap {
    /// Every id maps to the caller's, so all files are the caller's.
    #[default]
    Single,
    /// Each id maps to its offset in `range`, except that the ids `own` map to the caller's. Only in that way
    /// can an ordinary user's project belong to a user inside.
    Ranged { range: Range, own: Option<Ids> },
}

impl IdMap {
    /// Whether the map covers both of these ids of the image.
    pub fn has(self, ids: Ids) -> bool {
        match self {
            Self::Single => true,
            Self::Ranged { range, .. } => ids.uid.max(ids.gid) < range.count,
        }
    }

    /// Maps ids of the image to the host's. An id beyond the range becomes nobody.
    pub fn on_host(self, inside: Ids, caller: Ids) -> Ids {
        let Self::Ranged { range, own } = self else { return caller };
        let map = |uid_or_gid: fn(Ids) -> u32| {
            let id = uid_or_gid(inside);
            if own.map(uid_or_gid) == Some(id) {
                uid_or_gid(caller)
            } else if id < range.count {
                uid_or_gid(range.first) + id
            } else {
                uid_or_gid(range.first) + NOBODY.min(range.count - 1)
            }
        };
        Ids { uid: map(|ids| ids.uid), gid: map(|ids| ids.gid) }
    }

    /// Maps ids of the host to the image's. An id that is not in the map becomes root.
    pub fn inside(self, on_host: Ids, caller: Ids) -> Ids {
        let Self::Ranged { range, own } = self else { return Ids::ROOT };
        let map = |uid_or_gid: fn(Ids) -> u32| {
            let id = uid_or_gid(on_host);
            if let Some(own) = own
                && id == uid_or_gid(caller)
            {
                return uid_or_gid(own);
            }
            id.checked_sub(uid_or_gid(range.first)).filter(|offset| *offset < range.count).unwrap_or(0)
        };
        Ids { uid: map(|ids| ids.uid), gid: map(|ids| ids.gid) }
    }

    /// Returns a name for the map, for use in cache keys. Files that were unpacked under one map are of no
    /// use under another.
    pub fn key(self) -> String {
        let Self::Ranged { range: Range { first, count }, own } = self else { return "single".to_owned() };
        let own = own.map(|Ids { uid, gid }| format!("-{uid}.{gid}")).unwrap_or_default();
        format!("{}.{}+{count}{own}", first.uid, first.gid)
    }
}
