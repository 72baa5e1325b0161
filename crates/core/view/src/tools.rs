//! Shares the user's toolchains and package caches.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{path_from_env, tree};
use gabion_policy::Access;
use gabion_policy::paths::is_within;
use gabion_survey::Depth;
use rustix::fs::FileType;

use crate::links::LinkResolver;
use crate::{Role, Share, View, is_in_kernel_directory};

/// Where version managers keep everything: a name in the home directory, and the variable that moves it, if any.
pub(crate) const VERSION_MANAGERS: &[(&str, &str)] = &[
    (".asdf", "ASDF_DATA_DIR"),
    (".bun", "BUN_INSTALL"),
    (".cargo", "CARGO_HOME"),
    (".deno", "DENO_INSTALL"),
    (".dotnet", "DOTNET_ROOT"),
    (".ghcup", ""),
    (".linuxbrew", "HOMEBREW_PREFIX"),
    (".nvm", "NVM_DIR"),
    (".opam", "OPAMROOT"),
    (".pyenv", "PYENV_ROOT"),
    (".rbenv", "RBENV_ROOT"),
    (".rustup", "RUSTUP_HOME"),
    (".rvm", ""),
    (".sdkman", "SDKMAN_DIR"),
    (".volta", "VOLTA_HOME"),
];

/// Where downloaded packages are kept: a path in the home directory, and the variable that moves it, if any.
pub(crate) const CACHES: &[(&str, &str)] = &[
    (".cache/ccache", "CCACHE_DIR"),
    (".cache/deno", "DENO_DIR"),
    (".cache/go-build", "GOCACHE"),
    (".cache/node/corepack", "COREPACK_HOME"),
    (".cache/node-gyp", ""),
    (".cache/pip", "PIP_CACHE_DIR"),
    (".cache/pnpm", ""),
    (".cache/pypoetry", "POETRY_CACHE_DIR"),
    (".cache/uv", "UV_CACHE_DIR"),
    (".cache/yarn", "YARN_CACHE_FOLDER"),
    (".gradle/caches", ""),
    (".gradle/wrapper", ""),
    (".local/lib", ""),
    (".local/pipx/venvs", ""),
    (".local/share/fnm", "FNM_DIR"),
    (".local/share/mise", "MISE_DATA_DIR"),
    (".local/share/pipx/venvs", ""),
    (".local/share/pnpm", "PNPM_HOME"),
    (".local/share/uv/python", "UV_PYTHON_INSTALL_DIR"),
    (".local/share/uv/tools", "UV_TOOL_DIR"),
    (".m2/repository", ""),
    (".m2/wrapper", ""),
    (".npm/_cacache", "npm_config_cache"),
    (".nuget/packages", "NUGET_PACKAGES"),
    (".yarn/berry/cache", ""),
    ("go/pkg/mod", "GOMODCACHE"),
];

/// A `bin` beside one of these belongs to a toolchain that needs its whole directory: Go, a JDK, conda,
/// Maven or a Python environment.
const TOOLCHAIN_MARKERS: [&str; 5] = ["pkg/tool", "lib/modules", "conda-meta", "boot", "pyvenv.cfg"];
/// The parent of any other `bin` may be a project of the user's, so only these of its entries are shared.
const BESIDE_BIN: [&str; 5] = ["include", "lib", "lib64", "libexec", "share"];
/// The whole machine uses these directories, so none is ever taken for a tool's own.
const MACHINE_WIDE_DIRECTORIES: [&str; 10] =
    ["/etc", "/media", "/mnt", "/opt", "/run", "/srv", "/tmp", "/var", "/var/lib", "/var/tmp"];

/// The variables that move parts of the home directory, each with the part that it moves.
pub(crate) const XDG_DIRECTORIES: [(&str, &str); 3] =
    [("XDG_CACHE_HOME", ".cache/"), ("XDG_CONFIG_HOME", ".config/"), ("XDG_DATA_HOME", ".local/share/")];

/// Shares the well-known tool directories, and the programs on `PATH`.
pub(crate) fn add(view: &mut View, resolver: &LinkResolver<'_>) {
    for (locations, depth) in [(VERSION_MANAGERS, Depth::OutsidePackages), (CACHES, Depth::TopLevel)] {
        for (default, variable) in locations {
            let moved = if variable.is_empty() { None } else { path_from_env(variable) };
            let path = moved.unwrap_or_else(|| path_in_home(&view.home, default));
            share_tool(view, resolver, &path, depth);
        }
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let toolchains =
        ["JAVA_HOME", "GOROOT"].into_iter().filter_map(path_from_env).map(|home| home.join("bin"));
    for directory in std::env::split_paths(&search_path).filter(|path| path.is_absolute()).chain(toolchains) {
        if let Some(directory) = share_program_directory(view, resolver, &directory) {
            share_linked_programs(view, resolver, &directory);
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

/// Shares a directory of programs with what they need. Returns its resolved path if it is newly shared, and is no part of
/// a version manager or toolchain.
fn share_program_directory(
    view: &mut View,
    resolver: &LinkResolver<'_>,
    directory: &Path,
) -> Option<PathBuf> {
    let directory = view.resolve_and_mirror(resolver, directory)?;
    if view.share_showing(&directory).is_some() {
        return None;
    }
    let is_bin = directory.ends_with("bin") || directory.ends_with("sbin") || directory.ends_with("condabin");
    let prefix =
        if is_bin { directory.parent().filter(|prefix| !is_too_broad(prefix, &view.home)) } else { None };
    let manager =
        directory.ancestors().find(|path| VERSION_MANAGERS.iter().any(|(name, _)| path.ends_with(name)));
    let toolchain =
        prefix.filter(|prefix| TOOLCHAIN_MARKERS.iter().any(|marker| prefix.join(marker).exists()));
    if let Some(installation) = manager.or(toolchain) {
        share_tool(view, resolver, installation, Depth::OutsidePackages);
        return None;
    }
    if let Some(prefix) = prefix {
        for name in BESIDE_BIN {
            share_tool(view, resolver, &prefix.join(name), Depth::OutsidePackages);
        }
    }
    share_tool(view, resolver, &directory, Depth::Everything)
}

/// Shares the programs that the links in `directory` lead to. Installers put such links in `~/.local/bin`.
fn share_linked_programs(view: &mut View, resolver: &LinkResolver<'_>, directory: &Path) {
    for (name, file_type) in tree::open_root(directory).and_then(tree::entries).unwrap_or_default() {
        if file_type != FileType::Symlink {
            continue;
        }
        let Some(program) = view.resolve_and_mirror(resolver, &directory.join(name)) else { continue };
        let is_executable =
            program.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0);
        if !is_executable || view.share_showing(&program).is_some() {
            continue;
        }
        match program.parent() {
            Some(bin) if bin.ends_with("bin") => share_program_directory(view, resolver, bin),
            _ => share_tool(view, resolver, &program, Depth::TopLevel),
        };
    }
}
