//! Lets the user settle a conflict in the merge tool that git's settings name.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Stdio;

use gabion_base::{Context, Result};
use gabion_survey::git_scratch::ScratchRepository;

use super::scratch::ScratchGit;
use crate::ReviewedSandbox;
use crate::text_merge::ConflictTexts;

/// Runs `git mergetool` on a copy of the file in a scratch repository, so that only the user's own settings count, and
/// not the project's. Returns the result, or `None` if the user gave up.
pub fn run_merge_tool(
    reviewed: ReviewedSandbox<'_>,
    tool: Option<&str>,
    path: &Path,
    texts: &ConflictTexts,
) -> Result<Option<Vec<u8>>> {
    let git = ScratchGit::from(ScratchRepository::new(reviewed.store, &reviewed.record.workspace, b"", b"")?);
    let name = plain_name(path.file_name().unwrap_or_default());
    let mut records = String::new();
    for (stage, bytes) in [(1, &texts.ancestor), (2, &texts.host), (3, &texts.own)] {
        records += &format!("100644 {} {stage}\t{name}\n", git.write_object("blob", bytes)?);
    }
    git.run_with_input(&["update-index", "--index-info"], records.as_bytes())?;
    let work = git.path("work");
    let file = work.join(&name);
    let prepare = || -> std::io::Result<()> {
        std::fs::create_dir(&work)?;
        std::fs::create_dir(git.path("info"))?;
        std::fs::write(git.path("info/attributes"), "* -text -filter -ident -working-tree-encoding\n")?;
        std::fs::write(&file, texts.with_markers(&reviewed.sandbox.name))
    };
    prepare().cannot_on("write", &file)?;

    let mut command = git.command(&[
        "-c",
        "core.bare=false",
        "-c",
        "mergetool.keepBackup=false",
        "mergetool",
        "--no-prompt",
    ]);
    if let Some(tool) = tool {
        command.arg(format!("--tool={tool}"));
    }
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| !names_a_repository(name)));
    command.env("GIT_DIR", git.path("")).env("GIT_WORK_TREE", &work).current_dir(&work);
    // Standard output is kept for the report.
    let status =
        command.stdin(Stdio::inherit()).stdout(std::io::stderr()).status().cannot("run git mergetool")?;
    if !status.success() || !git.run(&["ls-files", "--unmerged"])?.is_empty() {
        return Ok(None);
    }
    Ok(Some(texts.in_style_of_host(std::fs::read(&file).cannot_on("read", &file)?)))
}

/// Makes a file's name harmless, because the sandbox chose it and a shell script starts the tool. The ending stays,
/// since it tells the tool the language.
fn plain_name(name: &OsStr) -> String {
    let is_plain = |found: char| found.is_alphanumeric() || "._-".contains(found);
    let plain: String =
        name.to_string_lossy().chars().map(|found| if is_plain(found) { found } else { '_' }).collect();
    if plain.starts_with(['.', '-']) { format!("_{plain}") } else { plain }
}

fn names_a_repository(variable: &OsStr) -> bool {
    ["GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"].iter().any(|name| variable == *name)
}
