//! Gathers the settings of a run: flags over the project's file over the user's.

use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, path_from_env, text};
use gabion_jail::Identity;
use gabion_jail::mount_table::MountTable;
use gabion_policy::paths::{Anchors, is_within, normalize};
use gabion_policy::{Key, Settings, WorkspaceMode, file};
use gabion_store::Store;
use gabion_tiers::view::Request;

use crate::limits;

pub const PROJECT_FILE: &str = "gabion.toml";

/// What the command line says.
#[derive(Default)]
pub struct Selection {
    pub workspace: Option<PathBuf>,
    pub flags: Vec<(Key, String)>,
}

pub struct Config {
    pub settings: Settings,
    /// With no link in it.
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// Gabion's own state and settings.
    pub private: Vec<PathBuf>,
    /// The project's file, if part of it waits for `gabion trust`.
    pub untrusted: Option<ProjectFile>,
    is_named: bool,
}

pub struct ProjectFile {
    pub path: PathBuf,
    pub content: String,
    /// The settings that give a sandbox more than it would have without the file.
    pub widenings: Vec<String>,
    whole: Settings,
    narrowing: Settings,
}

impl Config {
    pub fn load(store: &Store, selection: &Selection) -> Result<Self> {
        let current = std::env::current_dir().cannot("find the current directory")?;
        let home = home();
        let anchors = Anchors { base: &current, home: &home };
        let workspace = match &selection.workspace {
            Some(named) => anchors
                .resolve(named)
                .canonicalize()
                .and_then(|path| path.read_dir().map(|_| path))
                .cannot_on("use the workspace", named)
                .map_err(|error| error.fix("give --workspace a directory that exists"))?,
            None => current.clone(),
        };
        let mut flags = Settings::default();
        for (key, value) in &selection.flags {
            flags.set(*key, value, anchors).map_err(|error| error.at(format!("--{}", key.name())))?;
        }
        let user = user_settings(&workspace, &home)?;
        let (project, untrusted) = match ProjectFile::find_over(store, &workspace, &user)? {
            None => (Settings::default(), None),
            Some(file) if file.widenings.is_empty() || store.trusts(&file.path, &file.content) => {
                (file.whole, None)
            }
            Some(file) => (file.narrowing.clone(), Some(file)),
        };
        let private = private_directories(store, &home);
        let settings = user.overlaid_with(project).overlaid_with(flags);
        Ok(Self { settings, workspace, home, private, untrusted, is_named: selection.workspace.is_some() })
    }

    /// The defaults, whatever any file says.
    pub(crate) fn plain(store: &Store, workspace: &Path) -> Result<Self> {
        let (workspace, home) = (workspace.canonicalize().cannot_on("use", workspace)?, home());
        let private = private_directories(store, &home);
        Ok(Self { settings: Settings::default(), workspace, home, private, untrusted: None, is_named: true })
    }

    pub fn mode(&self) -> WorkspaceMode {
        self.settings.workspace_mode.unwrap_or_default()
    }

    pub(crate) fn view_request<'a>(
        &'a self,
        name: &'a str,
        identity: Identity,
        store: &'a Store,
        mounts: &'a MountTable,
    ) -> Request<'a> {
        let Self { settings, workspace, home, private, .. } = self;
        Request { name, settings, workspace, home, private, identity, store, mounts }
    }

    /// A workspace that holds the whole home directory is more likely an accident than a choice.
    pub(crate) fn check_workspace(&self) -> Result<()> {
        let home = self.home.canonicalize().unwrap_or_else(|_| self.home.clone());
        if self.is_named || self.mode() == WorkspaceMode::None || !is_within(&home, &self.workspace) {
            return Ok(());
        }
        let path = text::word(self.workspace.as_os_str().as_encoded_bytes());
        Err(Error::new(format!("the workspace would be {path}, with your whole home directory in it")).fix(format!(
            "change to a project first, or use --workspace-mode none; if you mean it, say --workspace {path}"
        )))
    }
}

fn home() -> PathBuf {
    let home = path_from_env("HOME").map(|home| normalize(&home));
    home.filter(|home| home != Path::new("/")).unwrap_or_else(|| "/home/user".into())
}

fn user_directory(home: &Path) -> PathBuf {
    path_from_env("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("gabion")
}

fn private_directories(store: &Store, home: &Path) -> Vec<PathBuf> {
    let others = [Store::usual_location(), Some(user_directory(home))].into_iter().flatten();
    others.map(|path| path.canonicalize().unwrap_or(path)).chain([store.path().to_owned()]).collect()
}

/// Its relative paths are relative to each project in turn.
fn user_settings(workspace: &Path, home: &Path) -> Result<Settings> {
    let path = user_directory(home).join("config.toml");
    let parse =
        |content: String| file::parse(&content, &text::path(&path), Anchors { base: workspace, home });
    read(&path)?.map_or_else(|| Ok(Settings::default()), parse)
}

/// `None` if there is no such file. One that cannot be read is an error, as it may hold denials.
fn read(path: &Path) -> Result<Option<String>> {
    if path.symlink_metadata().is_err_and(|error| error.kind() != std::io::ErrorKind::PermissionDenied)
        || path.parent().is_some_and(|parent| parent.metadata().is_err())
    {
        return Ok(None);
    }
    let advise = |error: Error| error.fix("make it a readable text file of at most 256 KiB, or remove it");
    let mut bytes = Vec::new();
    let opened = std::fs::File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY)
        .open(path);
    let whole = opened.and_then(|opened| {
        Ok(opened.metadata()?.is_file()
            && opened.take(file::MAX_SIZE + 1).read_to_end(&mut bytes)? as u64 <= file::MAX_SIZE)
    });
    if !whole.cannot_on("read", path).map_err(advise)? {
        return Err(advise(Error::new(format!("{} is too large, or not a file", text::path(path)))));
    }
    file::decode(&bytes, &text::path(path)).map(Some)
}

impl ProjectFile {
    /// The file that applies to `directory`.
    pub fn find(store: &Store, directory: &Path) -> Result<Option<Self>> {
        Self::find_over(store, directory, &user_settings(directory, &home())?)
    }

    /// Looks upwards as far as the top of the repository, through directories of the same owner.
    fn find_over(store: &Store, directory: &Path, user: &Settings) -> Result<Option<Self>> {
        let (home, owner) = (home(), |path: &Path| path.metadata().map(|about| about.uid()).ok());
        for base in directory.ancestors() {
            if base != directory && (is_within(&home, base) || owner(base) != owner(directory)) {
                break;
            }
            let path = base.join(PROJECT_FILE);
            if let Some(content) = read(&path)? {
                let whole = file::parse(&content, &text::path(&path), Anchors { base, home: &home })?;
                let (narrowing, widenings) =
                    whole.clone().within(&limits::defaults(store.path()).overlaid_with(user.clone()));
                return Ok(Some(Self { path, content, widenings, whole, narrowing }));
            }
            if base.join(".git").exists() {
                break;
            }
        }
        Ok(None)
    }
}
