//! Chooses how each share is mounted, and splits one that has other mounts below it.
//!
//! The kernel gives an ordinary user no overlay of such a directory, since that would uncover what the
//! mounts hide. So the directory is rebuilt in memory from its own files, and each of its subdirectories
//! gets an overlay of its own.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gabion_base::{Context, Result, Time, tree};
use gabion_jail::mount_table::MountTable;
use gabion_jail::{MaskEntry, MaskKind};
use gabion_policy::Access;
use gabion_view::{Mask, Role, Share, View};
use rustix::fs::FileType;

/// A larger file is mounted read-only instead of copied.
const MAX_COPIED_SIZE: u64 = 4 << 20;
/// When the host's `/` is shared, these directories stay the sandbox's own.
const EXCLUDED_FROM_ROOT: [&str; 7] = ["/dev", "/etc", "/proc", "/run", "/sys", "/tmp", "/usr"];

/// A share, or a piece of one, with the way to mount it.
pub(super) struct PlannedShare {
    pub share: Share,
    pub method: MountMethod,
}

pub(super) enum MountMethod {
    Bind,
    Overlay,
    /// An overlay of these entries, and of nothing from the host.
    Rebuilt(Vec<MaskEntry>),
}

/// Appends `share` to `planned`, whole if it can be mounted so, and otherwise in pieces.
pub(super) fn split(
    share: Share,
    view: &View,
    mounts: &MountTable,
    planned: &mut Vec<PlannedShare>,
) -> Result<()> {
    let spans_mounts =
        share.is_directory && view.baseline_root(&share).is_none() && mounts.has_mounts_below(&share.source);
    let is_bind = share.access == Access::ReadWrite
        || matches!(share.role, Role::Configuration | Role::PackageFiles)
        || (share.role == Role::System && spans_mounts)
        || (!share.is_directory && share.access == Access::ReadOnly);
    if share.target == Path::new("/") {
        // Nothing can be mounted over the sandbox's root, so only its entries are.
        split_directory(&share, view, mounts, planned)?;
    } else if is_bind {
        planned.push(PlannedShare { share, method: MountMethod::Bind });
    } else if spans_mounts {
        let entries = split_directory(&share, view, mounts, planned)?;
        planned.push(PlannedShare { share, method: MountMethod::Rebuilt(entries) });
    } else {
        planned.push(PlannedShare { share, method: MountMethod::Overlay });
    }
    Ok(())
}

/// Plans a share for each subdirectory, and for each file that is not copied. Returns the entries that rebuild the
/// directory itself.
fn split_directory(
    share: &Share,
    view: &View,
    mounts: &MountTable,
    planned: &mut Vec<PlannedShare>,
) -> Result<Vec<MaskEntry>> {
    let may_copy = share.target != Path::new("/");
    let directory = tree::open_root(&share.source).cannot_on("read", &share.source)?;
    let mut entries = Vec::new();
    for (name, file_type) in tree::entries(&directory).cannot_on("read", &share.source)? {
        let source = share.source.join(&name);
        let mask = view.masks.get(&source);
        let is_excluded = share.source == Path::new("/")
            && EXCLUDED_FROM_ROOT.iter().any(|excluded| source == Path::new(excluded));
        if is_excluded || matches!(mask, Some(Mask::Hidden(_))) {
            continue;
        }
        let Ok(metadata) = source.symlink_metadata() else { continue };
        let mode = metadata.mode() & 0o777;
        let modified = Time(metadata.mtime() * 1_000_000_000 + metadata.mtime_nsec());
        let child_share = |access| Share {
            source: source.clone(),
            target: share.target.join(&name),
            is_directory: metadata.is_dir(),
            access,
            group: None,
            ..share.clone()
        };
        let kind = match file_type {
            FileType::Directory => {
                split(child_share(share.access), view, mounts, planned)?;
                MaskKind::Directory { mode, modified }
            }
            FileType::Symlink => MaskKind::Symlink(source.read_link().cannot_on("read", &source)?),
            _ if metadata.is_file() => {
                let content = if let Some(replacement) = mask.and_then(Mask::replacement) {
                    replacement
                } else if may_copy && let Ok(copy) = tree::read(&directory, &name, MAX_COPIED_SIZE) {
                    copy
                } else {
                    // The empty file is only a mount point.
                    planned.push(PlannedShare {
                        share: child_share(Access::ReadOnly),
                        method: MountMethod::Bind,
                    });
                    Vec::new()
                };
                MaskKind::File { mode, modified, content }
            }
            _ => continue,
        };
        entries.push(MaskEntry { path: name.into(), kind, owner: None });
    }
    Ok(entries)
}
