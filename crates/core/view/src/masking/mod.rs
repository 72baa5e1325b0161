//! Decides what is hidden or replaced within the shares.
//!
//! `findings` surveys the shares for secrets by name. `contents` corrects that by what the project's files hold.
//! `shown` takes out what the user reveals with `--show`. What is left becomes the view's masks.

mod contents;
mod expand;
mod findings;
mod shown;

use std::path::{Path, PathBuf};

use gabion_base::{Result, text};
use gabion_policy::hide::{HidePattern, PatternArgument};
use gabion_policy::paths::is_within;
use gabion_policy::secret_contents;
use gabion_survey::EntryKind;

use self::findings::{Findings, HiddenPath};
use self::shown::ShownPaths;
use crate::git::{self, DotGit};
use crate::{HideReason, KERNEL_DIRECTORIES, Mask, Request, Role, View, dotfiles};

/// These are no part of a workspace of `/`, so they are not searched with it.
const SKIPPED_BELOW_ROOT: [&str; 2] = ["/run", "/usr"];

/// Returns Gabion's own directories, by every path that the host's mounts give them.
pub(crate) fn private_paths(request: &Request<'_>) -> Vec<PathBuf> {
    let mut private = request.private.to_vec();
    for path in request.private {
        private.extend(request.mounts.aliases(path));
    }
    private
}

/// Returns the directories that no survey enters, given the [`private_paths`].
pub(crate) fn skipped_paths(private: &[PathBuf]) -> Vec<PathBuf> {
    let system = KERNEL_DIRECTORIES.iter().chain(&SKIPPED_BELOW_ROOT).map(PathBuf::from);
    private.iter().cloned().chain(system).collect()
}

/// Adds the masks to a view that has its shares, and then protects the git repositories in them.
pub(crate) fn add(view: &mut View, request: &Request<'_>) -> Result<()> {
    let private = private_paths(request);
    let mut shown = ShownPaths::new(request);
    let mut findings = Findings::collect(view, request, &shown, &skipped_paths(&private))?;
    let committed = contents::judge(view, request, &mut findings)?;
    view.unmatched_patterns = unmatched_patterns(request, &findings);

    shown.extend(matched_by_show_patterns(request, &findings));
    shown.extend(committed);
    view.shows_secrets = !shown.is_empty();

    let Findings { mut hidden, settings_files, replaced, replaced_in_secret_directories, dot_gits } =
        findings;
    for (path, mask) in replaced {
        if shown.reveals(&path, HideReason::Secret) {
            view.revealed.push(path);
        } else {
            view.masks.insert(path, mask);
        }
    }
    for HiddenPath { path, reason, .. } in &hidden {
        if shown.reveals(path, *reason) {
            view.revealed.push(path.clone());
        }
    }
    for file in settings_files {
        if !shown.reveals(&file, HideReason::Secret) {
            scrub_or_hide(view, file, &mut hidden);
        }
    }
    view.masks.retain(|file, _| !shown.reveals(file, HideReason::Secret));

    // These files keep their replacements. They count as shown only so that their directories are not hidden whole.
    shown.extend(replaced_in_secret_directories);
    add_hiding_masks(view, request, &shown, hidden, private);
    remove_hidden_items(view);
    protect_repositories(view, request, &dot_gits)
}

/// Returns the secrets that a `--show` pattern matches.
fn matched_by_show_patterns(request: &Request<'_>, findings: &Findings) -> Vec<PathBuf> {
    let secrets = findings.hidden.iter().filter(|hidden| hidden.reason == HideReason::Secret);
    secrets
        .map(|hidden| (&hidden.path, hidden.kind == EntryKind::File))
        .chain(findings.paths_to_replace().map(|path| (path, true)))
        .filter(|(path, is_file)| {
            request.settings.show_patterns.iter().any(|pattern| pattern.covers(path, *is_file))
        })
        .map(|(path, _)| path.clone())
        .collect()
}

/// Returns the values of `--hide` and `--show` that do nothing, each with its flag.
fn unmatched_patterns(request: &Request<'_>, findings: &Findings) -> Vec<String> {
    let has_match = |pattern: &HidePattern| {
        request.workspace.join(pattern.to_string()).symlink_metadata().is_ok()
            || findings
                .hidden
                .iter()
                .any(|hidden| pattern.covers(&hidden.path, hidden.kind == EntryKind::File))
            || findings.paths_to_replace().any(|path| pattern.covers(path, true))
    };
    let mut unmatched = Vec::new();
    for PatternArgument { is_to_hide, text: typed_text, meanings } in &request.settings.pattern_arguments {
        if !meanings.is_empty() && !meanings.iter().any(has_match) {
            let flag = if *is_to_hide { "hide" } else { "show" };
            unmatched.push(format!("--{flag} {}", text::word(typed_text)));
        }
    }
    unmatched
}

/// Masks a settings file with a copy that lacks its credentials. A file that cannot be scrubbed is added to `hidden`.
fn scrub_or_hide(view: &mut View, file: PathBuf, hidden: &mut Vec<HiddenPath>) {
    let Ok(real) = file.canonicalize() else { return };
    match dotfiles::read_scrubbed(&file) {
        Some(scrubbed) if scrubbed.had_credentials => {
            let other_secrets = secret_contents::find(&file, &scrubbed.content);
            let content = secret_contents::redact(&scrubbed.content, &other_secrets);
            view.masks.insert(real, Mask::Scrubbed(content));
        }
        None if real.is_file() => {
            hidden.push(HiddenPath { path: file, kind: EntryKind::Symlink, reason: HideReason::Secret });
        }
        _ => {}
    }
}

fn add_hiding_masks(
    view: &mut View,
    request: &Request<'_>,
    shown: &ShownPaths,
    hidden: Vec<HiddenPath>,
    private: Vec<PathBuf>,
) {
    let mut masks = Vec::with_capacity(hidden.len());
    for path in hidden {
        shown.hide_unless_shown(path, &mut masks);
    }
    // Not even `--show` reveals the files that secrets are read from, or Gabion's own directories.
    for path in &request.additions.secret_files {
        masks.push((path.clone(), Mask::Hidden(HideReason::Secret)));
    }
    for path in private {
        if parent_exists(&path) {
            masks.push((path, Mask::Hidden(HideReason::Private)));
        }
    }
    // Building the map in one go is much quicker for thousands of masks. Of two masks for a path, the later wins.
    view.masks = std::mem::take(&mut view.masks).into_iter().chain(masks).collect();
}

/// A path is masked only if its parent exists, because the mask would otherwise make the missing directories appear.
fn parent_exists(path: &Path) -> bool {
    path.parent().is_some_and(Path::is_dir)
}

/// Removes the shared programs, generated files and generated links that lie within something hidden.
fn remove_hidden_items(view: &mut View) {
    let mut shares = std::mem::take(&mut view.shares);
    shares.retain(|share| !matches!(share.role, Role::System | Role::Tool) || !view.hides(&share.source));
    view.shares = shares;

    let masks = &view.masks;
    let is_hidden_on_request = |path: &Path| {
        path.ancestors()
            .any(|ancestor| matches!(masks.get(ancestor), Some(Mask::Hidden(HideReason::Requested))))
    };
    view.files.retain(|path, _| !is_hidden_on_request(path));
    view.symlinks.retain(|path, _| !is_hidden_on_request(path));
}

/// Keeps git working inside despite the masks, and notes the paths that the host's git will trust.
fn protect_repositories(view: &mut View, request: &Request<'_>, dot_gits: &[DotGit]) -> Result<()> {
    git::index::patch_indexes(view, request.store, dot_gits);
    git::refs::pin_heads(view, request, dot_gits);
    git::borrowed::add(view, request, dot_gits)?;
    for dot_git in dot_gits {
        let trusted = git::config::trusted_paths(view, &dot_git.path);
        view.trusted_indirectly.extend(trusted);
    }
    // A link to the whole project would hold back every change.
    view.trusted_indirectly.retain(|path| !is_within(request.workspace, path));
    view.trusted_later.extend_from_slice(&view.trusted_indirectly);
    Ok(())
}
