//! Reads what git's attributes and settings say of how a file is merged.
//!
//! They are the host's, so a sandbox cannot change them. Git only reads them, and runs no filter or driver that they
//! name.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, tree};
use gabion_store::{Repository, Worktree};
use gabion_survey::git_refs;
use gabion_survey::git_scratch::{ScratchRepository, output_of};

use crate::ReviewedSandbox;

/// The attributes of one file that bear on merging it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    /// The file is never merged line by line.
    pub is_binary: bool,
    /// Git stores the file with LF, whatever line ends it has in the working tree.
    pub converts_line_ends: bool,
}

/// Returns the attributes of `paths`, which are relative to the top of the working tree. Where git cannot be asked, no
/// file has any attribute.
pub(crate) fn read(
    reviewed: ReviewedSandbox<'_>,
    repository: &Repository,
    worktree: Option<&Worktree>,
    paths: &[PathBuf],
) -> BTreeMap<PathBuf, Attributes> {
    match worktree {
        Some(worktree) if !paths.is_empty() => {
            ask_git(reviewed, repository, worktree, paths).unwrap_or_default()
        }
        _ => BTreeMap::new(),
    }
}

fn ask_git(
    reviewed: ReviewedSandbox<'_>,
    repository: &Repository,
    worktree: &Worktree,
    paths: &[PathBuf],
) -> Result<BTreeMap<PathBuf, Attributes>> {
    let git = ScratchRepository::new(reviewed.store, &reviewed.record.workspace, b"", b"")?;
    let common = tree::open_absolute(&repository.common).cannot_on("read", &repository.common)?;
    let repository_rules = git_refs::read_list(common, "info/attributes");
    std::fs::create_dir(git.path("info"))
        .and_then(|()| std::fs::write(git.path("info/attributes"), repository_rules))
        .cannot_on("write", git.path("info"))?;

    let setting = |arguments: &[&str]| {
        let mut command = git.command(arguments);
        command.env("GIT_DIR", &worktree.directory).env_remove("GIT_CONFIG_NOSYSTEM").envs(users_settings());
        output_of(&mut command).ok().map(|value| String::from_utf8_lossy(&value).trim_end().to_owned())
    };
    let has_autocrlf = setting(&["config", "--get", "core.autocrlf"]).is_some_and(|value| {
        ["true", "input", "yes", "on", "1", ""].contains(&value.to_lowercase().as_str())
    });
    let users_rules = match setting(&["config", "--type=path", "--get", "core.attributesFile"]) {
        Some(path) => PathBuf::from(path),
        None => default_rules_of_user(),
    };

    let names: Vec<u8> =
        paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let option = format!("core.attributesFile={}", users_rules.display());
    let mut command = git.command(&["-c", &option, "check-attr", "--stdin", "-z", "text", "eol", "merge"]);
    command.env("GIT_WORK_TREE", &worktree.root).current_dir(&worktree.root).stdin(git.input(&names)?);
    let answers = output_of(&mut command)?;
    let fields: Vec<&[u8]> = answers.split(|byte| *byte == 0).collect();
    let mut found = BTreeMap::new();
    for [path, _, text, _, _, eol, _, _, merge] in fields.as_chunks().0 {
        let converts_line_ends = match *text {
            b"unset" => false,
            b"unspecified" => has_autocrlf || *eol != b"unspecified",
            _ => true,
        };
        let is_binary = *merge == b"unset" || *merge == b"binary";
        found.insert(PathBuf::from(OsStr::from_bytes(path)), Attributes { is_binary, converts_line_ends });
    }
    Ok(found)
}

/// Returns the variables by which git finds the user's own settings.
fn users_settings() -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
    let names = ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];
    names.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)))
}

fn default_rules_of_user() -> PathBuf {
    let home = std::env::var_os("HOME").unwrap_or_default();
    let settings = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty());
    settings.map_or_else(|| Path::new(&home).join(".config"), PathBuf::from).join("git/attributes")
}
