//! Settles what both sides changed, where the file that they started from can be had.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Result, Time, tree};
use gabion_policy::paths::below;
use rustix::fs::{AtFlags, StatxFlags};
use similar::{MergeResolution, TextMergeConfig};

use crate::base::Base;
use crate::change::{Change, Hold, Kind, Sides};
use crate::content::{self, Fingerprint, LARGEST_READ, is_binary, lines};
use crate::ledger::{Ledger, Origin};
use crate::{bases, compare, git};

const LARGEST_MERGE: usize = 4 << 20;

/// The file that both sides started from.
pub(crate) struct Ancestor {
    pub bytes: Vec<u8>,
    pub executable: bool,
    pub is_link: bool,
}

impl Ancestor {
    pub fn is(&self, file: Fingerprint, bytes: &[u8]) -> bool {
        self.bytes == bytes
            && self.is_link != file.is_file()
            && (self.is_link || self.executable == is_executable(file))
    }
}

fn is_executable(file: Fingerprint) -> bool {
    file.permissions() & 0o100 != 0
}

/// Takes out the changes that turn out to be none, and clears the conflicts that are none.
pub(crate) fn reconcile(base: &Base<'_>, sides: &Sides, all: &mut Vec<Change>) -> Result<()> {
    let is_open = |change: &Change| {
        change.conflict && !change.is_directory && !matches!(change.hold, Some(Hold::Always(_)))
    };
    let open: Vec<&Change> = all.iter().filter(|change| is_open(change)).collect();
    if open.is_empty() {
        return Ok(());
    }
    let ancestors = ancestors(base, &open)?;
    all.retain_mut(|change| !is_open(change) || settle(sides, change, ancestors.get(&change.path)));
    Ok(())
}

pub(crate) fn ancestors(base: &Base<'_>, open: &[&Change]) -> Result<BTreeMap<PathBuf, Ancestor>> {
    let (subject, texts) = (base.subject, Ledger::texts(base.subject)?);
    let (mut found, copy, bases) = (BTreeMap::new(), compare::project_copy(subject), bases::load(subject));
    let mut in_git: BTreeMap<(&Path, &Path, &str), Vec<PathBuf>> = BTreeMap::new();
    for change in open {
        let Origin::File { commit, text, .. } = &change.origin else { continue };
        let noted = bases.get(change.path.as_path()).filter(|_| base.ledger.origin(&change.path).is_none());
        let in_ledger =
            text.as_ref().and_then(|(digest, executable)| Some((texts.get(digest)?, *executable)));
        let kept = in_ledger.or(noted.and_then(Option::as_ref).map(|text| (&text.content, text.executable)));
        let kept = kept.map(|(text, executable)| Ancestor {
            bytes: text.clone().into(),
            executable,
            is_link: false,
        });
        let commit = commit.as_ref().filter(|_| noted.is_none());
        let copied = || {
            let copy = copy.as_ref().filter(|_| base.ledger.origin(&change.path).is_none())?;
            let file = Fingerprint::of(&tree::stat(copy, &change.path).ok()?);
            let bytes = content::read(copy.as_fd(), &change.path, LARGEST_READ).ok()?;
            Some(Ancestor { bytes, executable: is_executable(file), is_link: !file.is_file() })
        };
        if let Some(ancestor) = kept.or_else(copied) {
            found.insert(change.path.clone(), ancestor);
        } else if let Some((commit, (repository, worktree))) = commit.zip(base.worktree_of(&change.path)) {
            let path =
                below(&subject.record.workspace.join(&change.path), &worktree.root).map(Path::to_owned);
            in_git.entry((&repository.common, &worktree.root, commit)).or_default().extend(path);
        }
    }
    for ((common, root, commit), paths) in in_git {
        // Without git or without the commit there is no base, and so a conflict.
        for (path, ancestor) in git::committed_files(subject, common, commit, &paths).unwrap_or_default() {
            found.extend(
                below(&root.join(path), &subject.record.workspace).map(|path| (path.to_owned(), ancestor)),
            );
        }
    }
    Ok(found)
}

/// False if the sandbox has not changed the file after all.
fn settle(sides: &Sides, change: &mut Change, ancestor: Option<&Ancestor>) -> bool {
    let ours = change.own.and_then(|own| Some((own, sides.read_own(change, LARGEST_READ).ok()?)));
    let theirs = change.host.and_then(|host| Some((host, sides.read_host(change, LARGEST_READ).ok()?)));
    let is_ancestor = |side: &Option<(Fingerprint, Vec<u8>)>| {
        side.as_ref().zip(ancestor).is_some_and(|((file, bytes), ancestor)| ancestor.is(*file, bytes))
    };
    // If it was written after the user's edit, the sandbox may have meant to take that back.
    if is_ancestor(&ours) {
        return !is_ancestor(&theirs) && is_born_later(sides, change);
    }
    let is_untouched = is_ancestor(&theirs);
    let both = ours.zip(theirs).filter(|((own, _), (host, _))| own.is_file() && host.is_file());
    let Some(((own, ours), (host, theirs))) = both.filter(|_| change.kind != Kind::Deleted) else {
        change.conflict = !is_untouched;
        return true;
    };
    let ancestor = ancestor.filter(|ancestor| !ancestor.is_link);
    let merged = ancestor.and_then(|ancestor| merge(&ancestor.bytes, &theirs, &ours));
    let is_built_upon =
        || is_born_later(sides, change) && is_copy_of_hosts(sides, change) && extends(&ours, &theirs);
    let Some(bytes) = merged.or_else(|| is_built_upon().then(|| ours.clone())) else { return true };
    let mode = match ancestor.is_none_or(|ancestor| ancestor.executable != is_executable(own)) {
        true => host.permissions() & !0o111 | own.permissions() & 0o111,
        false => host.permissions(),
    };
    let is_change = bytes != theirs || mode != host.permissions();
    change.conflict = false;
    change.merged = (!is_untouched || mode != own.permissions()).then_some((bytes, mode));
    is_change
}

pub(crate) fn merge(ancestor: &[u8], theirs: &[u8], ours: &[u8]) -> Option<Vec<u8>> {
    if ancestor == theirs || ancestor == ours {
        return Some(if ancestor == ours { theirs } else { ours }.to_vec());
    }
    if [ancestor, theirs, ours].iter().any(|bytes| is_binary(bytes) || bytes.len() > LARGEST_MERGE) {
        return None;
    }
    let merge = TextMergeConfig::default().merge_lines(ancestor, ours, theirs);
    let mut merged = Vec::new();
    for region in merge.regions() {
        let lines: Vec<&[u8]> = match region.resolution() {
            MergeResolution::Conflict => return None,
            MergeResolution::Theirs => {
                region.theirs_range().filter_map(|line| merge.theirs_line(line)).collect()
            }
            _ => region.ours_range().filter_map(|line| merge.ours_line(line)).collect(),
        };
        // A last line without its end must not be joined to what the other side put after it.
        if !lines.is_empty() && merged.last().is_some_and(|last| !b"\r\n".contains(last)) {
            return None;
        }
        merged.extend(lines.concat());
    }
    Some(merged)
}

/// Whether `ours` has every line of `theirs`, in order, so that taking it loses nothing of the user's.
fn extends(ours: &[u8], theirs: &[u8]) -> bool {
    let mut own = lines(ours).into_iter();
    !is_binary(theirs)
        && !theirs.is_empty()
        && lines(theirs).into_iter().all(|line| own.any(|found| found == line))
}

/// Whether the sandbox's file came into being after the user's last edit.
fn is_born_later(sides: &Sides, change: &Change) -> bool {
    let times = || -> Option<bool> {
        let (layer, path) = sides.own(change).ok()?;
        let own =
            rustix::fs::statx(tree::open_file(layer, path).ok()?, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)
                .ok()?;
        let born =
            Time(own.stx_btime.tv_sec.saturating_mul(1_000_000_000) + i64::from(own.stx_btime.tv_nsec));
        let host = tree::stat(sides.project().ok()?, &change.path).ok()?;
        // A copy that a snapshot made is born late, but keeps the time of its last write.
        Some(born.min(change.own?.portable().0) >= Time::changed(&host))
    };
    times().unwrap_or(false)
}

/// Whether the overlay made the sandbox's file by copying the host's. One that a program made, or that came from a
/// layer, may have any age's content.
fn is_copy_of_hosts(sides: &Sides, change: &Change) -> bool {
    let check = || -> Option<bool> {
        let ((layer, path), (area, _)) = (sides.own(change).ok()?, sides.area(&change.path).ok()?);
        let is_copied_up = rustix::fs::fgetxattr(
            tree::open_file(layer, path).ok()?,
            gabion_base::whiteout::ORIGIN,
            &mut [0_u8; 0],
        )
        .is_ok();
        Some(is_copied_up && area.descend(path.parent()?).ok()?.count(path.file_name()?) == 1)
    };
    check().unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_apart_are_merged_and_edits_together_are_not() {
        let merged = |theirs: &str, ours: &str| merge(b"a\nb\nc\nd\n", theirs.as_bytes(), ours.as_bytes());
        assert_eq!(merged("A\nb\nc\nd\n", "a\nb\nc\nD\ne").unwrap(), b"A\nb\nc\nD\ne");
        assert_eq!(merged("b\nc\nd\n", "b\nc\nD\n").unwrap(), b"b\nc\nD\n");
        assert_eq!(merged("a\nB\nc\nd\n", "a\nbee\nc\nd\n"), None);
        assert_eq!(merged("a\nb\nc\nd\nhost\n", "a\nb\nc\nd\nsandbox\n"), None);
        assert_eq!(merged("a\nb\nc\nd", "a\nb\nc\nd\ne\n"), None);
        assert_eq!(merged("A\0\nb\nc\nd\n", "a\nb\nc\nD\n"), None);
    }
}
