//! The tool `patch`, for unified diffs and git's. A file gets all of its hunks or none, and their context
//! must match exactly.

use std::path::{Component, Path, PathBuf};

use bashkit::async_trait;
use clap::Parser;
use diffy::patch_set::{FileMode, FileOperation, FilePatch, ParseOptions, PatchSet};
use gabion_light::files::{Files, FinalLink};
use rustix::io::Errno;

use super::{Tool, ToolCall, ToolResult};

const ERROR_STATUS: i32 = 2;

/// Apply a unified diff
#[derive(Parser)]
#[command(name = "patch", args_override_self = true)]
pub struct Patch {
    #[arg(short = 'p', long)]
    strip: Option<usize>,
    #[arg(short, long)]
    input: Option<String>,
    #[arg(short, long, default_value = ".")]
    directory: String,
    #[arg(short = 'R', long)]
    reverse: bool,
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, alias = "quiet")]
    silent: bool,
    /// Without effect: it never asks, turns a patch round, makes a backup or changes line ends
    #[arg(short = 'N', long, short_aliases = ['f', 't', 'u'])]
    #[arg(aliases = ["force", "batch", "unified", "binary", "no-backup-if-mismatch"])]
    forward: bool,
    file: Option<String>,
    patch_file: Option<String>,
}

#[async_trait]
impl Tool for Patch {
    const USAGE_STATUS: i32 = ERROR_STATUS;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let source = match self.patch_file.as_ref().or(self.input.as_ref()) {
            Some(name) if name != "-" => Path::new(&self.directory).join(name).to_string_lossy().into_owned(),
            _ => "-".into(),
        };
        let text = call.read(&source).await.map_err(|message| (ERROR_STATUS, message))?;
        for patch in parse(&text).map_err(|message| (ERROR_STATUS, message))? {
            if let Err(message) = self.apply(call, &patch) {
                call.print_error(message);
            }
        }
        Ok(call.status(1))
    }
}

fn parse(text: &[u8]) -> Result<Vec<FilePatch<'_, [u8]>>, String> {
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let count =
        |start: &[u8]| text.split(|byte| *byte == b'\n').filter(|line| line.starts_with(start)).count();
    let format = if count(b"diff --git ") > 0 { ParseOptions::gitdiff() } else { ParseOptions::unidiff() };
    let patches = PatchSet::parse_bytes(text, format).collect::<Result<Vec<_>, _>>();
    let patches = patches.map_err(|error| format!("malformed patch: {error}"))?;
    // After a hunk that is longer than its header says, the parser takes the next ones for prose.
    let hunks: usize = patches.iter().filter_map(|patch| Some(patch.patch().as_text()?.hunks().len())).sum();
    if hunks != count(b"@@ -") {
        return Err("malformed patch: a hunk's line counts are wrong".into());
    }
    Ok(patches)
}

/// Returns whether the patch makes a new file. `diff -N` marks a missing file only by an empty range at line
/// 0.
fn creates_file(patch: &diffy::Patch<'_, [u8]>) -> bool {
    matches!(patch.hunks(), [only] if only.old_range().start() == 0 && only.old_range().is_empty())
}

impl Patch {
    /// Returns the name of the file to patch, given its name in the patch.
    fn name(&self, in_patch: &[u8]) -> Result<String, String> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let whole = str::from_utf8(in_patch).map_err(|_| "a file's name is not UTF-8")?;
        let name = match self.strip {
            Some(count) => whole.splitn(count.saturating_add(1), '/').nth(count),
            None => whole.rsplit('/').next(),
        };
        let is_inside = |name: &&str| {
            !name.is_empty()
                && Path::new(name)
                    .components()
                    .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        name.filter(is_inside)
            .map(Into::into)
            .ok_or(format!("{whole} names no file in this directory; check -p"))
    }

    fn path(&self, call: &ToolCall<'_>, name: &str) -> PathBuf {
        call.directory.join(&self.directory).join(name)
    }

    /// Returns the names of the file that an operation reads and of the one that it writes.
    fn names(
        &self,
        call: &ToolCall<'_>,
        operation: &FileOperation<'_, [u8]>,
    ) -> Result<[Option<String>; 2], String> {
        let mut names = match operation {
            FileOperation::Create(name) => [None, Some(self.name(name)?)],
            FileOperation::Delete(name) => [Some(self.name(name)?), None],
            FileOperation::Modify { original, modified } => {
                let exists = |name: &String| {
                    call.process.files().stat(&self.path(call, name), FinalLink::Follow).is_ok()
                };
                let existing =
                    [modified, original].into_iter().filter_map(|name| self.name(name).ok()).filter(exists);
                let name = match existing.min_by_key(String::len) {
                    Some(name) => name,
                    None => self.name(modified)?,
                };
                [Some(name.clone()), Some(name)]
            }
            // git writes these without its `a/` and `b/`.
            FileOperation::Rename { from, to } | FileOperation::Copy { from, to } => {
                let name = |bare: &[u8]| self.name(&[b"a/", bare].concat());
                [Some(name(from)?), Some(name(to)?)]
            }
        };
        if self.reverse {
            names.reverse();
        }
        Ok(names)
    }

    fn apply(&self, call: &mut ToolCall<'_>, patch: &FilePatch<'_, [u8]>) -> Result<(), String> {
        let [from, to] = self.names(call, patch.operation())?;
        let files = call.process.files();
        let shown = to.clone().or(from.clone()).unwrap_or_default();
        let failed = |errno: Errno| format!("{shown}: {}", crate::files::describe_errno(errno));
        let is_plain = |mode: &&FileMode| matches!(mode, FileMode::Regular | FileMode::Executable);
        let is_supported = patch.old_mode().iter().chain(&patch.new_mode()).all(is_plain)
            && !(self.reverse && patch.operation().is_copy());
        let hunks = match patch.patch().as_text() {
            Some(hunks) if is_supported => hunks,
            _ => return Err(format!("{shown}: this kind of patch needs --isolation process")),
        };
        let hunks = if self.reverse { hunks.reverse() } else { hunks.clone() };
        let [source, target] = [&from, &to].map(|name| name.as_ref().map(|name| self.path(call, name)));
        let is_taken = |path: &PathBuf| files.stat(path, FinalLink::Follow).is_ok_and(|info| info.size > 0);
        if source != target && target.as_ref().is_some_and(is_taken) {
            return Err(format!("{shown} exists already"));
        }
        let old = match &source {
            None => Vec::new(),
            Some(path) => match files.read(path, call.process.sandbox.config.memory) {
                Err(Errno::NOENT) if creates_file(&hunks) => Vec::new(),
                read => read.map_err(failed)?,
            },
        };
        let new =
            diffy::apply_bytes(&old, &hunks).map_err(|error| format!("{shown} is unchanged: {error}"))?;
        if target.is_none() && !new.is_empty() {
            return Err(format!("{shown} is not deleted: it has lines that the patch does not"));
        }
        if !self.silent {
            call.print_line(format!("{} file {shown}", if self.dry_run { "checking" } else { "patching" }));
        }
        if self.dry_run {
            return Ok(());
        }
        let stored = self.store(files, patch, source.as_deref(), target.as_deref(), &new);
        call.process.end_if_too_large(stored).map_err(failed)
    }

    /// Writes the patched `content` to `target`, and removes a `source` that has been renamed or deleted.
    fn store(
        &self,
        files: &Files,
        patch: &FilePatch<'_, [u8]>,
        source: Option<&Path>,
        target: Option<&Path>,
        content: &[u8],
    ) -> Result<(), Errno> {
        if let Some(target) = target {
            if let Some(parent) = target.parent() {
                files.make_directories(parent)?;
            }
            if let Some(source) = source
                && source != target
            {
                files.copy(source, target)?;
            }
            files.write(target, content)?;
            let mode = if self.reverse { patch.old_mode() } else { patch.new_mode() };
            if let Some(mode) = mode {
                files.set_mode(target, if *mode == FileMode::Executable { 0o755 } else { 0o644 })?;
            }
        }
        if let Some(source) = source
            && Some(source) != target
            && !patch.operation().is_copy()
        {
            files.remove_file(source)?;
        }
        Ok(())
    }
}
