//! Finds and reads the settings files: the user's `config.toml` and the project's `gabion.toml`.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, text};
use gabion_policy::paths::{Anchors, is_within};
use gabion_policy::{McpServer, Settings, file, mcp};
use gabion_store::Store;

use super::environment::{home, user_directory};
use crate::limits;

pub const PROJECT_FILE: &str = "gabion.toml";

/// A project's `gabion.toml`.
pub struct ProjectFile {
    pub path: PathBuf,
    pub content: String,
    /// The settings that give a sandbox more than it would have without the file.
    pub widenings: Vec<String>,
    /// The settings that apply once the user trusts the file.
    pub(super) all_settings: Settings,
    /// The settings that apply until then.
    pub(super) narrowing_settings: Settings,
}

impl ProjectFile {
    /// Finds the file that applies to `directory`.
    pub fn find(store: &Store, directory: &Path) -> Result<Option<Self>> {
        Self::find_with_user_settings(store, directory, &user_settings(directory, &home())?)
    }

    /// Looks upwards as far as the top of the repository, through directories of the same owner.
    pub(super) fn find_with_user_settings(
        store: &Store,
        directory: &Path,
        user: &Settings,
    ) -> Result<Option<Self>> {
        let home = home();
        let owner = |path: &Path| path.metadata().map(|metadata| metadata.uid()).ok();
        for ancestor in directory.ancestors() {
            if ancestor != directory && (is_within(&home, ancestor) || owner(ancestor) != owner(directory)) {
                break;
            }
            let path = ancestor.join(PROJECT_FILE);
            if let Some(content) = read_settings_file(&path)? {
                let anchors = Anchors { base: ancestor, home: &home };
                return Self::parse(store, path, content, anchors, user).map(Some);
            }
            if ancestor.join(".git").exists() {
                break;
            }
        }
        Ok(None)
    }

    fn parse(
        store: &Store,
        path: PathBuf,
        content: String,
        anchors: Anchors<'_>,
        user: &Settings,
    ) -> Result<Self> {
        let home = anchors.home;
        let all_settings = file::parse(&content, &text::path(&path), anchors)?;
        if !all_settings.mcp_servers.is_empty() {
            return Err(Error::new(format!(
                "{} names MCP servers, which a project cannot",
                text::path(&path)
            ))
            .fix(format!("move them to {}", text::path(&user_settings_path(home)))));
        }
        let without_file = limits::defaults(store.path()).overlaid_with(user.clone());
        let (narrowing_settings, widenings) = all_settings.clone().split_widenings(&without_file);
        Ok(Self { path, content, widenings, all_settings, narrowing_settings })
    }
}

fn user_settings_path(home: &Path) -> PathBuf {
    user_directory(home).join("config.toml")
}

/// Reads the user's `config.toml`. Its relative paths are relative to each project in turn.
pub(super) fn user_settings(workspace: &Path, home: &Path) -> Result<Settings> {
    let path = user_settings_path(home);
    let Some(content) = read_settings_file(&path)? else { return Ok(Settings::default()) };
    let settings = file::parse(&content, &text::path(&path), Anchors { base: workspace, home })?;
    // These patterns are for every project, so it is no mistake if one matches nothing in this one.
    Ok(Settings { pattern_arguments: Vec::new(), ..settings })
}

/// Returns the text of a settings file, or `None` if there is no such file. A file that cannot be read is an error,
/// because it may hold denials.
pub fn read_settings_file(path: &Path) -> Result<Option<String>> {
    let is_missing =
        path.symlink_metadata().is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied);
    if is_missing || path.parent().is_some_and(|parent| parent.metadata().is_err()) {
        return Ok(None);
    }
    let advise = |error: Error| error.fix("make it a readable text file of at most 256 KiB, or remove it");
    let Some(bytes) = read_small_file(path).cannot_on("read", path).map_err(advise)? else {
        return Err(advise(Error::new(format!("{} is too large, or not a file", text::path(path)))));
    };
    file::decode(&bytes, &text::path(path)).map(Some)
}

/// Returns `None` if `path` is not a regular file, or is too large for a settings file.
fn read_small_file(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let opened =
        File::options().read(true).custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY).open(path)?;
    if !opened.metadata()?.is_file() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    opened.take(file::MAX_SIZE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > file::MAX_SIZE {
        return Ok(None);
    }
    Ok(Some(bytes))
}

/// Finds an MCP server of `config.toml` by its name.
pub fn server_named<'a>(servers: &'a [McpServer], name: &str) -> Result<&'a McpServer> {
    if let Some(server) = servers.iter().find(|server| server.name == name) {
        return Ok(server);
    }
    let nearest = gabion_policy::nearest(name, servers.iter().map(|server| server.name.as_str()));
    let name = gabion_base::text::escape(name);
    let fix = match nearest {
        Some(nearest) => format!("did you mean {nearest}?"),
        None => format!(
            r#"add [{}.{name}] to it, and below that: command = ["PROGRAM", "ARGUMENT"]"#,
            mcp::SECTION
        ),
    };
    Err(Error::new(format!("config.toml has no MCP server called {name}")).fix(fix))
}
