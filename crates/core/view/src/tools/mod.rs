//! Shares the user's toolchains and package caches.
//!
//! Caches and version managers are listed in `data/host.txt`. `programs` finds the rest by following `PATH` and other variables,
//! and `python` by following virtual environments.

mod programs;
mod python;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{path_from_env, tree};
use gabion_policy::Access;
use gabion_policy::paths::is_within;
use gabion_survey::Depth;
use rustix::fs::FileType;

pub(crate) use self::programs::outermost_node_modules;
use crate::host_list::{HOST_LIST, matches_any};
use crate::links::LinkResolver;
use crate::{Request, Role, Share, View, is_in_kernel_directory};

/// The whole machine uses these directories, so none is ever taken for a tool's own.
const MACHINE_WIDE_DIRECTORIES: [&str; 10] =
    ["/etc", "/media", "/mnt", "/opt", "/run", "/srv", "/tmp", "/var", "/var/lib", "/var/tmp"];

/// The variables that move parts of the home directory, each with the part that it moves.
pub(crate) const XDG_DIRECTORIES: [(&str, &str); 3] =
    [("XDG_CACHE_HOME", ".cache/"), ("XDG_CONFIG_HOME", ".config/"), ("XDG_DATA_HOME", ".local/share/")];

/// Shares the listed directories, and then the programs that the environment and the project lead to.
pub(crate) fn add(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    for (locations, depth) in
        [(&HOST_LIST.managers, Depth::OutsidePackages), (&HOST_LIST.caches, Depth::TopLevel)]
    {
        for location in locations {
            let path = location.moved_path().unwrap_or_else(|| path_in_home(&view.home, location.default));
            if location.only.is_empty() {
                share_tool(view, resolver, &path, depth);
            } else {
                share_entries(view, resolver, &path, &location.only);
            }
        }
    }
    programs::add(view, request, resolver);
    python::add_for_project(view, request, resolver);
}

/// Shares some entries of a directory. Masks on the others would not do, since a tool may add one while the sandbox runs.
fn share_entries(view: &mut View, resolver: &LinkResolver<'_>, directory: &Path, patterns: &[&str]) {
    let Some(directory) = view.resolve_and_mirror(resolver, directory) else { return };
    if is_too_broad(&directory, &view.home) || view.share_showing(&directory).is_some() {
        return;
    }
    let is_own =
        directory.metadata().is_ok_and(|metadata| metadata.uid() == rustix::process::geteuid().as_raw());
    let group = if is_within(&directory, &view.home) { &view.home } else { &directory }.clone();
    for (name, file_type) in tree::open_root(&directory).and_then(tree::entries).unwrap_or_default() {
        if matches!(file_type, FileType::Directory | FileType::RegularFile) && matches_any(patterns, &name) {
            view.shares.push(Share {
                access: if is_own { Access::CopyOnWrite } else { Access::ReadOnly },
                group: Some(group.clone()),
                ..Share::at_same_path(directory.join(name), file_type == FileType::Directory, Role::Tool)
            });
        }
    }
}

/// Joins `relative` to the home directory, or to the XDG directory that has taken over that part of it.
pub(crate) fn path_in_home(home: &Path, relative: &str) -> PathBuf {
    for (variable, prefix) in XDG_DIRECTORIES {
        if let Some(rest) = relative.strip_prefix(prefix)
            && let Some(directory) = path_from_env(variable)
        {
            return directory.join(rest);
        }
    }
    home.join(relative)
}

/// Whether sharing `path` would show far more than one tool.
fn is_too_broad(path: &Path, home: &Path) -> bool {
    is_within(home, path)
        || [".local", ".local/share", ".config", ".cache"].iter().any(|part| path == home.join(part))
        || MACHINE_WIDE_DIRECTORIES.iter().any(|directory| path == Path::new(directory))
        || is_in_kernel_directory(path)
}

/// Shares a tool's file or directory, in place of any tools within it. A directory that the user owns is copy-on-write.
/// Returns the resolved path if a share was added.
pub(crate) fn share_tool(
    view: &mut View,
    resolver: &LinkResolver<'_>,
    path: &Path,
    depth: Depth,
) -> Option<PathBuf> {
    let path = view.resolve_and_mirror(resolver, path)?;
    if is_too_broad(&path, &view.home) {
        return None;
    }
    // What is visible already needs no share. But a version manager under `/usr` still has to be writable, and has to be
    // searched for secrets.
    let existing_role = view.share_showing(&path).map(|share| share.role);
    if existing_role.is_some_and(|role| role != Role::System || depth == Depth::Everything) {
        return None;
    }
    let metadata = path.metadata().ok()?;
    let is_directory = metadata.is_dir();
    if !is_directory && !metadata.is_file() {
        return None;
    }
    // A directory as shallow as `/usr/local` is the system's, even if a tool's variable names it.
    if existing_role.is_some() && (!is_directory || path.components().count() <= 3) {
        return None;
    }
    let is_writable = is_directory && metadata.uid() == rustix::process::geteuid().as_raw();
    let group = if is_within(&path, &view.home) { Some(view.home.as_path()) } else { path.parent() };
    let share = Share {
        access: if is_writable { Access::CopyOnWrite } else { Access::ReadOnly },
        depth: is_directory.then_some(depth),
        group: group.map(Path::to_owned),
        ..Share::at_same_path(path.clone(), is_directory, Role::Tool)
    };
    view.shares.retain(|other| other.role != Role::Tool || !is_within(&other.source, &path));
    view.shares.push(share);
    Some(path)
}
