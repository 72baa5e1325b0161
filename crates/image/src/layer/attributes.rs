//! The extended attributes that a layer keeps: the user's, and a program's capabilities.

use std::os::fd::BorrowedFd;

use gabion_base::entry::{self, CAPABILITIES, is_users_attribute};
use gabion_base::ids::{IdMap, Ids};
use rustix::fs::{self, XattrFlags};

/// Without a root of their own, as archives have them. The next revision adds that root's id.
const PLAIN_LENGTH: usize = 20;
const REVISION_AT: usize = 3;

fn in_revision(capabilities: &[u8], revision: u8) -> Option<Vec<u8>> {
    let mut plain = capabilities.get(..PLAIN_LENGTH)?.to_vec();
    plain[REVISION_AT] = revision;
    Some(plain)
}

/// Those that the filesystem refuses stay behind. Capabilities hold only under the image's root, never the host's.
pub(super) fn set(file: BorrowedFd<'_>, attributes: &[(String, Vec<u8>)], map: IdMap) {
    for (name, value) in attributes {
        let root = map.on_host(Ids::ROOT, Ids::of_caller()).uid;
        let rooted = || Some([in_revision(value, 3)?, root.to_le_bytes().into()].concat());
        let value = if name == CAPABILITIES && root != 0 {
            rooted()
        } else {
            is_users_attribute(name).then(|| value.clone())
        };
        let _ = value.map(|value| fs::fsetxattr(file, name.as_str(), &value, XattrFlags::empty()));
    }
}

pub(super) fn get(file: BorrowedFd<'_>) -> Vec<(String, Vec<u8>)> {
    let portable = |(name, value): (String, Vec<u8>)| {
        (if name == CAPABILITIES { in_revision(&value, 2) } else { Some(value) }).map(|value| (name, value))
    };
    let all = entry::attributes(file, |name| is_users_attribute(name) || name == CAPABILITIES);
    let mut found: Vec<_> = all.into_iter().filter_map(portable).collect();
    found.sort_unstable();
    found
}
