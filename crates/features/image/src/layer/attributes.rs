//! The extended attributes that a layer keeps: those in the `user` namespace, and a program's capabilities.
//!
//! Archives have capabilities in revision 2. Revision 3 adds the id of a root user, and the capabilities then hold only
//! in a user namespace with that root. See "File capability extended attribute versioning" in `capabilities(7)`.

use std::os::fd::BorrowedFd;

use gabion_base::entry::{self, CAPABILITIES, is_user_attribute};
use gabion_base::ids::{IdMap, Ids};
use rustix::fs::{self, XattrFlags};

/// The length of the capabilities without the id of a root.
const REVISION_2_LENGTH: usize = 20;
const REVISION_OFFSET: usize = 3;

/// Returns the capabilities without any id of a root, and marked with this revision.
fn with_revision(capabilities: &[u8], revision: u8) -> Option<Vec<u8>> {
    let mut bytes = capabilities.get(..REVISION_2_LENGTH)?.to_vec();
    bytes[REVISION_OFFSET] = revision;
    Some(bytes)
}

/// Gives a file the attributes from an archive. Those that the filesystem refuses are left out.
///
/// Capabilities are tied to the image's root, so that they never hold under the host's.
pub(super) fn write(file: BorrowedFd<'_>, attributes: &[(String, Vec<u8>)], map: IdMap) {
    for (name, value) in attributes {
        let image_root = map.on_host(Ids::ROOT, Ids::of_caller()).uid;
        if name == CAPABILITIES && image_root != 0 {
            if let Some(mut capabilities) = with_revision(value, 3) {
                capabilities.extend(image_root.to_le_bytes());
                let _ = fs::fsetxattr(file, name.as_str(), &capabilities, XattrFlags::empty());
            }
        } else if is_user_attribute(name) {
            let _ = fs::fsetxattr(file, name.as_str(), value, XattrFlags::empty());
        }
    }
}

/// Returns a file's attributes as an archive has them, sorted by name.
pub(super) fn read(file: BorrowedFd<'_>) -> Vec<(String, Vec<u8>)> {
    let mut attributes = Vec::new();
    for (name, value) in entry::attributes(file, |name| is_user_attribute(name) || name == CAPABILITIES) {
        if name != CAPABILITIES {
            attributes.push((name, value));
        } else if let Some(capabilities) = with_revision(&value, 2) {
            attributes.push((name, capabilities));
        }
    }
    attributes.sort_unstable();
    attributes
}
