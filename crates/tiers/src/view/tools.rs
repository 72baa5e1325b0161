//! The user's toolchains and package caches.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{path_from_env, tree};
use gabion_policy::Access;
use gabion_policy::paths::is_within;
use gabion_survey::Depth;
use rustix::fs::FileType;

use super::links::Links;
use super::{Role, Share, View};

/// Where version managers keep everything: a name in the home directory, and the variable that moves it.
pub(super) const MANAGERS: &[(&str, &str)] = &[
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

/// Downloaded packages: a path in the home directory, and the variable that moves it.
pub(super) const CACHES: &[(&str, &str)] = &[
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
const TOOLCHAIN_MARKS: [&str; 5] = ["pkg/tool", "lib/modules", "conda-meta", "boot", "pyvenv.cfg"];
/// Of any other directory, which may be a project of the user's, only these come along.
const BESIDE_BIN: [&str; 5] = ["include", "lib", "lib64", "libexec", "share"];
/// Shared by the whole machine, so never taken for a tool's own.
const COMMON: [&str; 10] =
    ["/etc", "/media", "/mnt", "/opt", "/run", "/srv", "/tmp", "/var", "/var/lib", "/var/tmp"];

pub(super) fn add(view: &mut View, links: &Links<'_>) {
    let mut tools = Tools { view, links };
    for (known, depth) in [(MANAGERS, Depth::OutsidePackages), (CACHES, Depth::TopLevel)] {
        for (usual, variable) in known {
            let moved = Some(*variable).filter(|name| !name.is_empty()).and_then(path_from_env);
            let path = moved.unwrap_or_else(|| in_home(&tools.view.home, usual));
            tools.share(&path, depth);
        }
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let homes = ["JAVA_HOME", "GOROOT"].into_iter().filter_map(path_from_env).map(|home| home.join("bin"));
    for directory in std::env::split_paths(&search_path).filter(|path| path.is_absolute()).chain(homes) {
        if let Some(directory) = tools.share_programs(&directory) {
            tools.share_linked_programs(&directory);
        }
    }
}

/// The variables that move parts of the home directory, and the parts.
pub(super) const XDG: [(&str, &str); 3] =
    [("XDG_CACHE_HOME", ".cache/"), ("XDG_CONFIG_HOME", ".config/"), ("XDG_DATA_HOME", ".local/share/")];

pub(super) fn in_home(home: &Path, usual: &str) -> PathBuf {
    let moved = XDG.iter().find_map(|(variable, part)| {
        usual.strip_prefix(part).and_then(|rest| Some(path_from_env(variable)?.join(rest)))
    });
    moved.unwrap_or_else(|| home.join(usual))
}

pub(super) struct Tools<'a> {
    pub view: &'a mut View,
    pub links: &'a Links<'a>,
}

impl Tools<'_> {
    fn is_too_broad(&self, path: &Path) -> bool {
        let home = &self.view.home;
        is_within(home, path)
            || [".local", ".local/share", ".config", ".cache"].iter().any(|part| path == home.join(part))
            || COMMON.iter().any(|common| path == Path::new(common))
            || super::KERNEL_DIRECTORIES.iter().any(|kernel| is_within(path, Path::new(kernel)))
    }

    /// Returns the resolved path if it was not visible before.
    pub fn share(&mut self, path: &Path, depth: Depth) -> Option<PathBuf> {
        let path = self.view.follow(self.links, path)?;
        let holder = self.view.share_showing(&path).map(|share| share.role);
        // A manager under `/usr` still needs to be writable, and searched for secrets.
        if self.is_too_broad(&path)
            || holder.is_some_and(|role| role != Role::System || depth == Depth::Everything)
        {
            return None;
        }
        let about = path.metadata().ok().filter(|about| about.is_dir() || about.is_file())?;
        if holder.is_some() && (!about.is_dir() || path.components().count() <= 3) {
            return None;
        }
        let is_own = about.is_dir() && about.uid() == rustix::process::geteuid().as_raw();
        let home = &self.view.home;
        let group = if is_within(&path, home) { Some(home.as_path()) } else { path.parent() };
        let share = Share {
            access: if is_own { Access::CopyOnWrite } else { Access::ReadOnly },
            depth: about.is_dir().then_some(depth),
            group: group.map(Path::to_owned),
            ..Share::in_place(path.clone(), about.is_dir(), Role::Tool)
        };
        self.view.shares.retain(|inner| inner.role != Role::Tool || !is_within(&inner.source, &path));
        self.view.shares.push(share);
        Some(path)
    }

    /// Shares a directory of programs with what they need. Returns it if it is a plain one, newly shared.
    fn share_programs(&mut self, directory: &Path) -> Option<PathBuf> {
        let directory = self.view.follow(self.links, directory)?;
        if self.view.share_showing(&directory).is_some() {
            return None;
        }
        let is_manager = |path: &&Path| MANAGERS.iter().any(|(name, _)| path.ends_with(name));
        let is_bin =
            directory.ends_with("bin") || directory.ends_with("sbin") || directory.ends_with("condabin");
        let prefix = directory.parent().filter(|prefix| is_bin && !self.is_too_broad(prefix));
        let is_toolchain = |prefix: &&Path| TOOLCHAIN_MARKS.iter().any(|mark| prefix.join(mark).exists());
        if let Some(whole) = directory.ancestors().find(is_manager).or(prefix.filter(is_toolchain)) {
            self.share(whole, Depth::OutsidePackages);
            return None;
        }
        for beside in prefix.iter().flat_map(|prefix| BESIDE_BIN.map(|name| prefix.join(name))) {
            self.share(&beside, Depth::OutsidePackages);
        }
        self.share(&directory, Depth::Everything)
    }

    /// Installers put links in `~/.local/bin` to programs that live elsewhere.
    fn share_linked_programs(&mut self, directory: &Path) {
        for (name, file_type) in tree::open_root(directory).and_then(tree::entries).unwrap_or_default() {
            let Some(program) = (file_type == FileType::Symlink)
                .then(|| self.view.follow(self.links, &directory.join(name)))
                .flatten()
            else {
                continue;
            };
            let is_program =
                program.metadata().is_ok_and(|about| about.is_file() && about.mode() & 0o111 != 0);
            if !is_program || self.view.share_showing(&program).is_some() {
                continue;
            }
            match program.parent().filter(|parent| parent.ends_with("bin")) {
                Some(bin) => self.share_programs(bin),
                None => self.share(&program, Depth::TopLevel),
            };
        }
    }
}
