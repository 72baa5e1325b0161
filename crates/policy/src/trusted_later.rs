//! Files that programs on the host run or obey without asking. A sandbox that could change one would
//! reach the host the next time the user commits, opens an editor or enters the directory.

use std::ffi::OsStr;
use std::path::Path;

const NAMES: &[(&str, &[&str])] = &[
    ("Gabion's own policy", &["gabion.toml"]),
    (
        "git runs or obeys it",
        &[
            ".gitconfig",
            ".githooks",
            ".gitmodules",
            ".husky",
            ".lefthook.yml",
            ".pre-commit-config.yaml",
            "lefthook.yml",
        ],
    ),
    (
        "an agent loads it at start",
        &[
            ".aider.conf.yml",
            ".claude",
            ".claude.json",
            ".codex",
            ".copilot",
            ".cursor",
            ".gemini",
            ".kiro",
            ".mcp.json",
        ],
    ),
    (
        "an editor loads it at start",
        &[
            ".devcontainer",
            ".devcontainer.json",
            ".dir-locals.el",
            ".exrc",
            ".idea",
            ".nvim.lua",
            ".nvimrc",
            ".vimrc",
            ".vscode",
            ".zed",
        ],
    ),
    (
        "a shell loads it at start",
        &[
            ".bash_login",
            ".bash_logout",
            ".bash_profile",
            ".bashrc",
            ".direnv",
            ".envrc",
            ".mise.toml",
            ".profile",
            ".zlogin",
            ".zprofile",
            ".zshenv",
            ".zshrc",
            "mise.toml",
        ],
    ),
];

/// Entries of a git directory that decide what git runs.
pub const GIT_CONTROLS: [&str; 5] = ["commondir", "config", "config.worktree", "gitdir", "hooks"];

/// Why the host trusts a file or directory of this name.
pub fn by_name(name: &OsStr) -> Option<&'static str> {
    let listed = |names: &[&str]| names.iter().any(|known| name.eq_ignore_ascii_case(known));
    NAMES.iter().find(|(_, names)| listed(names)).map(|(reason, _)| *reason)
}

pub fn is_git_directory(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

/// Why the host trusts this path of a project.
pub fn reason(path: &Path) -> Option<&'static str> {
    let mut parts = path.iter();
    while let Some(part) = parts.next() {
        if is_git_directory(part) {
            let rest = parts.as_path();
            let is_control = |part: &OsStr| GIT_CONTROLS.iter().any(|known| part.eq_ignore_ascii_case(known));
            // Branches and their logs may be called `config` or `hooks`.
            let controls = rest.iter().take_while(|part| *part != "refs").any(is_control);
            return (controls || rest.as_os_str().is_empty()).then_some("git runs or obeys it");
        }
        if let Some(reason) = by_name(part) {
            return Some(reason);
        }
    }
    None
}
