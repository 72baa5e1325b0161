//! Shares the programs and libraries that the user's environment names, each with the rest of its installation.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;
use gabion_jail::mount_table::{Mount, MountTable};
use gabion_policy::paths::is_within;
use gabion_survey::Depth;
use rustix::fs::FileType;

use super::{is_too_broad, python, share_tool};
use crate::host_list::{HOST_LIST, matches_any, names_toolchain};
use crate::links::LinkResolver;
use crate::{HideReason, Mask, Request, View};

/// A directory that has a `bin` and is no toolchain may be a project of the user's, so only these of its entries are shared.
const BESIDE_BIN: [&str; 5] = ["include", "lib", "lib64", "libexec", "share"];
/// A directory of a search path is shared only if it is one of these, or lies shortly below one.
const LIBRARY_DIRECTORIES: [&str; 4] = ["include", "lib", "lib64", "node_modules"];
/// The directories with a dot in `node_modules` that hold packages and their programs.
const PACKAGE_MANAGERS_DIRECTORIES: [&str; 5] = [".bin", ".bun", ".deno", ".pnpm", ".store"];
/// This reaches from `lib/python3.13/site-packages` to `lib`.
const MAX_DEPTH_IN_LIBRARIES: usize = 2;

pub(super) fn add(view: &mut View, request: &Request<'_>, resolver: &LinkResolver<'_>) {
    let mut finder = Finder { view, resolver, mounts: request.mounts };
    for directory in finder.paths_in(&["PATH"]) {
        if let Some(directory) = finder.share_program_directory(&directory) {
            finder.share_linked_programs(&directory);
        }
    }
    let mut installations = finder.paths_in(&HOST_LIST.sdk_variables);
    for (name, value) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| names_toolchain(name, &value))
            && !is_within(request.workspace, Path::new(&value))
        {
            installations.push(value.into());
        }
    }
    for installation in installations {
        finder.share_installation(&installation);
    }
    for directory in finder.paths_in(&HOST_LIST.library_variables) {
        finder.share_libraries(&directory);
    }
    for name in &HOST_LIST.program_variables {
        // Such a variable may have options, or a wrapper, beside the program.
        for word in std::env::var(name).unwrap_or_default().split(' ').filter(|word| word.starts_with('/')) {
            finder.share_program(Path::new(word));
        }
    }
}

struct Finder<'a> {
    view: &'a mut View,
    resolver: &'a LinkResolver<'a>,
    mounts: &'a MountTable,
}

impl Finder<'_> {
    /// Returns the absolute paths that these variables list. WSL appends Windows' own `PATH`, whose programs cannot run inside,
    /// and whose directories are slow even to look at, so those are left out.
    fn paths_in(&self, variables: &[&str]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for value in variables.iter().filter_map(std::env::var_os) {
            paths.extend(std::env::split_paths(&value).filter(|path| path.is_absolute()));
        }
        let windows_drives: Vec<&Mount> =
            self.mounts.0.iter().filter(|mount| is_windows_drive(mount)).collect();
        paths.retain(|path| !windows_drives.iter().any(|drive| is_within(path, &drive.point)));
        paths
    }

    /// Shares a directory of programs with what they need. Returns its resolved path if it is newly shared, and is no part of
    /// a version manager or toolchain.
    fn share_program_directory(&mut self, directory: &Path) -> Option<PathBuf> {
        let directory = self.view.resolve_and_mirror(self.resolver, directory)?;
        if self.view.share_showing(&directory).is_some() {
            return None;
        }
        if let Some(packages) = outermost_node_modules(&directory) {
            self.share_node_modules(packages);
            return None;
        }
        let is_manager =
            |path: &&Path| HOST_LIST.managers.iter().any(|manager| path.ends_with(manager.default));
        if let Some(manager) = directory.ancestors().find(is_manager) {
            self.share(manager, Depth::OutsidePackages);
            return None;
        }
        let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| directory.ends_with(name));
        if is_bin && let Some(prefix) = directory.parent() {
            self.share_prefix(prefix);
        }
        self.share(&directory, Depth::Everything)
    }

    /// Shares the directory that a variable names as an SDK's.
    fn share_installation(&mut self, installation: &Path) {
        let Some(installation) = self.view.resolve_and_mirror(self.resolver, installation) else { return };
        if self.view.share_showing(&installation).is_some() {
            python::add_for_environment(self.view, self.resolver, &installation);
        } else if let Some(directory) = self.share_program_directory(&installation.join("bin")) {
            self.share_linked_programs(&directory);
        } else {
            self.share_prefix(&installation);
        }
    }

    /// Shares a toolchain whole, and of any other installation the directories that lie beside its `bin`.
    fn share_prefix(&mut self, prefix: &Path) {
        if is_too_broad(prefix, &self.view.home) {
            return;
        }
        if HOST_LIST.is_toolchain(prefix) {
            self.share(prefix, Depth::OutsidePackages);
            python::add_for_environment(self.view, self.resolver, prefix);
            return;
        }
        for name in BESIDE_BIN {
            self.share(&prefix.join(name), Depth::OutsidePackages);
        }
    }

    /// Build tools keep their caches here, under names with a dot, and those have the code and settings of the project.
    fn share_node_modules(&mut self, directory: &Path) {
        let Some(directory) = self.share(directory, Depth::TopLevel) else { return };
        for (name, file_type) in tree::open_root(&directory).and_then(tree::entries).unwrap_or_default() {
            let is_cache = name.as_encoded_bytes().starts_with(b".")
                && !matches_any(&PACKAGE_MANAGERS_DIRECTORIES, &name);
            if is_cache && file_type == FileType::Directory {
                self.view.masks.insert(directory.join(name), Mask::Hidden(HideReason::Secret));
            }
        }
    }

    fn share_libraries(&mut self, directory: &Path) {
        let is_for_libraries = |path: &&Path| LIBRARY_DIRECTORIES.iter().any(|name| path.ends_with(name));
        let Some(libraries) = directory.ancestors().take(MAX_DEPTH_IN_LIBRARIES + 1).find(is_for_libraries)
        else {
            return;
        };
        if libraries.ends_with("node_modules") {
            self.share_node_modules(libraries);
            return;
        }
        self.share(libraries, Depth::OutsidePackages);
        // The files of pkg-config name the headers too.
        if directory.ends_with("pkgconfig") {
            self.share(&libraries.with_file_name("include"), Depth::OutsidePackages);
        }
    }

    /// Shares the programs that the links in `directory` lead to. Installers put such links in `~/.local/bin`.
    fn share_linked_programs(&mut self, directory: &Path) {
        for (name, file_type) in tree::open_root(directory).and_then(tree::entries).unwrap_or_default() {
            if file_type == FileType::Symlink {
                self.share_program(&directory.join(name));
            }
        }
    }

    fn share_program(&mut self, program: &Path) {
        let Some(program) = self.view.resolve_and_mirror(self.resolver, program) else { return };
        let is_executable =
            program.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0);
        if !is_executable {
            return;
        }
        let directory = program.parent().unwrap_or(&program);
        if self.view.share_showing(&program).is_some() {
            // pipx's environments are shared already, but the Python that they were made from may not be.
            python::add_for_environment(self.view, self.resolver, directory.parent().unwrap_or(directory));
        } else if directory.ends_with("bin") || outermost_node_modules(directory).is_some() {
            self.share_program_directory(directory);
        } else {
            self.share(&program, Depth::TopLevel);
        }
    }

    fn share(&mut self, path: &Path, depth: Depth) -> Option<PathBuf> {
        share_tool(self.view, self.resolver, path, depth)
    }
}

/// A package of npm's needs the packages beside it, and with pnpm also those further up.
pub(crate) fn outermost_node_modules(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|ancestor| ancestor.file_name() == Some(OsStr::new("node_modules"))).last()
}

/// WSL gives such a mount the source `C:\`, `drvfs` or `drvfsC0`, by its version and its transport.
fn is_windows_drive(mount: &Mount) -> bool {
    mount.source.starts_with("drvfs")
        || matches!(mount.source.as_bytes(), [b'A'..=b'Z', b':'] | [b'A'..=b'Z', b':', b'\\', ..])
}
