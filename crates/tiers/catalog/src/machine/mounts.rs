//! Describes a jail's mounts to the kernel that runs in it, which sees them all as one tree.

use std::path::{Path, PathBuf};

use gabion_jail::{Content, Entry, HostChanges, MountOrigin, Plan};
use gabion_machine::Mounts;

/// Returns which directories are writable, and which of the plan's entries lie in `/dev`.
pub(super) fn describe(plan: &Plan) -> Mounts {
    let mounts = writability(plan).unwrap_or(Mounts { is_root_writable: true, ..Mounts::default() });
    Mounts { in_devices: outermost_in_dev(plan), ..mounts }
}

/// Returns the paths of the mounts whose files the host may change while the sandbox runs.
pub(super) fn shared_with_host(plan: &Plan) -> Vec<PathBuf> {
    let is_shared = |entry: &&Entry| match &entry.content {
        Content::Bind { from: MountOrigin::Overlay(index, _), .. } => {
            plan.overlays[*index].host_changes != HostChanges::Never
        }
        Content::Bind { from: MountOrigin::Source(index, _), .. } => plan.sources[*index].is_written_through,
        _ => false,
    };
    plan.entries.iter().filter(is_shared).map(|entry| entry.path.clone()).collect()
}

/// Lists the directories that differ from their parent mount in being writable.
///
/// Some mounts cannot be listed: a file, a path that is not UTF-8, and one below a mount that is written through, where a
/// name could be changed from outside before the kernel has come to it. If such a mount is writable within a read-only
/// one, this returns `None`, and the kernel leaves all checks to the host.
fn writability(plan: &Plan) -> Option<Mounts> {
    let is_root_writable = plan.root.is_some();
    let mut listed: Vec<(String, bool)> = Vec::new();
    let mut written_through: Vec<&Path> = Vec::new();
    for Entry { path, content } in plan.entries.iter().filter(|entry| !entry.path.starts_with("/dev")) {
        let Content::Bind { from, is_directory, writable } = content else { continue };
        let parent = listed.iter().rfind(|(parent, _)| path.starts_with(parent));
        let is_parent_writable = parent.map_or(is_root_writable, |(_, writable)| *writable);
        if *writable != is_parent_writable {
            if *is_directory
                && !written_through.iter().any(|parent| path.starts_with(parent))
                && let Some(name) = path.to_str()
            {
                listed.push((name.to_owned(), *writable));
            } else if *writable {
                return None;
            }
        }
        if matches!(from, MountOrigin::Source(index, _) if plan.sources[*index].is_written_through) {
            written_through.push(path);
        }
    }
    Some(Mounts { is_root_writable, below: listed, in_devices: Vec::new() })
}

/// Returns the paths to mount again over the kernel's own `/dev`. Each is directly in `/dev`, or lies in `/dev/shm`, which
/// the kernel has of its own too.
fn outermost_in_dev(plan: &Plan) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in plan.entries.iter().filter(|entry| entry.path.starts_with("/dev")) {
        // The three components are `/`, `dev` and a name.
        let components = if entry.path.starts_with("/dev/shm") { usize::MAX } else { 3 };
        let path: PathBuf = entry.path.iter().take(components).collect();
        if let Ok(path) = path.into_os_string().into_string() {
            paths.push(path);
        }
    }
    paths.sort_unstable();
    paths.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
    paths
}
