//! Carries a sandbox's edits into a file that it saw with a placeholder for each secret.
//!
//! The merge is between redacted texts, and so is the patch that `diff` shows. Each secret then goes back into its own
//! line, which the sandbox has to have left as it was.

use std::ops::Range;

use gabion_base::Result;
use gabion_policy::secret_contents::{self, PLACEHOLDER, SecretMatch};
use gabion_policy::{secrets, trusted_later};
use gabion_survey::contents::new_secrets;
use memchr::memmem;

use crate::ancestor_finder::AncestorFinder;
use crate::change::{Change, Hold, Kind, TRUSTED_INDIRECTLY};
use crate::merge::{SideContent, merge_files};
use crate::merge_base::MergeBase;
use crate::trees::ComparedTrees;

const REDACTED_COPY: &str = "it is a copy of a redacted file, and lacks your secret";

/// Merges the edits to redacted files, and holds back copies of such files.
pub(crate) fn carry_edits(base: &MergeBase<'_>, trees: &ComparedTrees, all: &mut [Change]) -> Result<()> {
    if base.withheld.is_empty() {
        return Ok(());
    }
    for change in all.iter_mut().filter(|change| !change.is_directory && change.kind != Kind::Deleted) {
        if base.withheld.contains(change.path.as_path()) {
            merge_edit(base, trees, &AncestorFinder::new(base)?, change);
        } else if change.hold.is_none() && trees.has_redacted_copy(base.reviewed.record, &change.path) {
            change.hold = Some(Hold::UntilNamed(REDACTED_COPY));
        }
    }
    Ok(())
}

/// Merges the sandbox's edit of a redacted file into the host's. Returns `None`, and leaves the change as one that is
/// never applied, unless all goes well.
fn merge_edit(
    base: &MergeBase<'_>,
    trees: &ComparedTrees,
    finder: &AncestorFinder<'_>,
    change: &mut Change,
) -> Option<()> {
    let path = change.path.as_path();
    let host = change.host?;
    let own = change.own?;
    if !host.is_file() || !own.is_file() {
        return None;
    }
    let ancestor = finder.find(path, change.base_entry.file()?.text.as_ref())?;
    // Only a file that the sandbox saw with placeholders is merged. Any other may have secrets that no rule finds.
    let has_secrets_name = secrets::classify(b"", path.file_name()?.as_encoded_bytes(), false).is_some();
    if has_secrets_name || memmem::find(&ancestor.bytes, PLACEHOLDER).is_none() {
        return None;
    }
    let theirs = trees.read_host_file(change, secret_contents::MAX_SIZE).ok()?;
    let ours = trees.read_sandbox_file(change, secret_contents::MAX_SIZE).ok()?;
    let secrets = new_secrets(path, &theirs, || Some(ancestor.bytes.clone()));
    let before = secret_contents::redact(&theirs, &secrets);
    let host = SideContent { file: host, bytes: before.clone() };
    let own = SideContent { file: own, bytes: ours };
    let (after, mode) = merge_files(base, path, &ancestor, host, own)?;
    change.merged = Some((restore_secrets(&after, &theirs, &secrets)?, mode));
    change.hold = trusted_later::reason(path).map(Hold::UntilNamed);
    if base.reviewed.record.trusted.iter().any(|trusted| path.starts_with(trusted)) {
        change.hold = Some(Hold::UntilNamed(TRUSTED_INDIRECTLY));
    }
    change.conflict = false;
    change.redacted = Some(Box::new([before, after]));
    Some(())
}

/// Puts the lines of `original` that have the `secrets` in the place of their redacted forms, in order.
fn restore_secrets(redacted: &[u8], original: &[u8], secrets: &[SecretMatch]) -> Option<Vec<u8>> {
    let mut spans: Vec<(Range<usize>, Vec<SecretMatch>)> = Vec::new();
    for SecretMatch { kind, range } in secrets {
        let start = memchr::memrchr(b'\n', &original[..range.start]).map_or(0, |at| at + 1);
        let end = memchr::memchr(b'\n', &original[range.end..]).map_or(original.len(), |at| range.end + at);
        if spans.last().is_none_or(|(span, _)| span.end < start) {
            spans.push((start..end, Vec::new()));
        }
        let (span, within) = spans.last_mut()?;
        span.end = span.end.max(end);
        within.push(SecretMatch { kind: *kind, range: range.start - span.start..range.end - span.start });
    }
    let mut restored = Vec::new();
    let mut rest = redacted;
    for (span, within) in spans {
        let line = secret_contents::redact(&original[span.clone()], &within);
        let is_whole_line = |at: &usize| {
            (*at == 0 || rest[at - 1] == b'\n') && rest.get(at + line.len()).is_none_or(|next| *next == b'\n')
        };
        let at = memmem::find_iter(rest, &line).find(is_whole_line)?;
        restored.extend(&rest[..at]);
        restored.extend(&original[span]);
        rest = &rest[at + line.len()..];
    }
    restored.extend(rest);
    Some(restored)
}
