//! Puts back what an apply changed, and gives the changes back to their sandbox.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_store::{Place, Record, Sandbox, Store};

use crate::Subject;
use crate::content::{self, Fingerprint};
use crate::git;
use crate::journal::{self, Amendment, BACKUPS, Entry, Header, Plan, Source, Step, Turn};
use crate::ledger::Ledger;

#[derive(Default)]
pub struct Undone {
    /// The files that are back, and those that are gone again.
    pub restored: Vec<PathBuf>,
    pub removed: Vec<PathBuf>,
    /// Each ref, and the value that it had until now.
    pub refs: Vec<(String, Option<String>)>,
    /// What was edited since, and so left alone.
    pub edited: Vec<String>,
    /// The sandbox that has the changes again, or else where the files that were taken out are.
    pub sandbox: Option<String>,
    pub displaced: PathBuf,
}

/// Unless `keep_edited`, refuses if anything that the apply changed has been changed again.
pub fn undo(store: &Store, turn: &Turn, entry: &Entry, keep_edited: bool, dry_run: bool) -> Result<Undone> {
    let project = tree::open_root(entry.project()).cannot_on("open the project", entry.project())?;
    let own = tree::open_root(&entry.path).cannot_on("read", &entry.path)?;
    let (steps, applied): (Vec<Step>, journal::Outcome) = (entry.read("steps")?, entry.read("outcome")?);
    let (mut plan, mut undone, mut restored) = (Plan::new(project.as_fd()), Undone::default(), Vec::new());
    let is_moved = |step: &Step| matches!(step, Step::Git(step) if step.moved_ref().is_some());
    let moved: Vec<&Path> = steps.iter().filter(|step| is_moved(step)).filter_map(common_of).collect();
    let new_history_has_moved = steps.iter().any(|step| {
        matches!(step, Step::File { path, new, .. } if git::is_bookkeeping(&path.0) && !is_index(&path.0)
            && content::digest_at(project.as_fd(), &path.0).as_ref() != new.as_ref().map(|new| &new.digest))
    });
    for step in steps.iter().rev() {
        match step {
            Step::Git(step) if moved.contains(&step.common()) => {
                undone.edited.extend(step.moved_ref().map(text::escape))
            }
            Step::Git(step) => {
                undone.refs.extend(match step {
                    git::Step::Ref { name, new, .. } => Some((name.clone(), new.clone())),
                    git::Step::Stash { id, .. } => Some(("refs/stash".to_owned(), Some(id.clone()))),
                    git::Step::Index { .. } => None,
                });
                plan.git([step.reversed()]);
            }
            Step::Directory { path, old: None, .. } => _ = plan.remove_if_emptied(&path.0),
            Step::Directory { path, old: Some(old), new: None } => {
                _ = plan.make_directory(&path.0, &|_| old.mode)
            }
            Step::Directory { path, old: Some(old), new: Some(new) } => {
                if plan.existing(&path.0).is_some_and(|now| content::permissions(&now) == new.mode) {
                    plan.set_mode(&path.0, old.mode);
                }
            }
            // A repository that has been used since must stay whole.
            Step::File { path, .. } if new_history_has_moved && git::is_in_repository(&path.0) => {
                undone.edited.extend(
                    path.0.ends_with("config").then(|| text::path(path.0.parent().unwrap_or(&path.0))),
                );
            }
            Step::File { path: Place(path), old, new, .. } => {
                let now = plan.existing(path).as_ref().map(Fingerprint::of);
                let digest = now.and_then(|_| content::digest_at(project.as_fd(), path));
                let backup = || old.map(|_| Source::Backup(own.as_fd(), Path::new(BACKUPS).join(path)));
                let is_as_before = || {
                    digest.is_some()
                        && digest == content::digest_at(own.as_fd(), &Path::new(BACKUPS).join(path))
                };
                let is_as_applied = match new {
                    Some(new) => digest.as_ref() == Some(&new.digest) || (is_index(path) && now.is_some()),
                    None => now.is_none(),
                };
                let has_parent = |plan: &mut Plan<'_>| {
                    path.parent().is_some_and(|parent| plan.make_directory(parent, &|_| 0o755))
                };
                if is_as_applied && has_parent(&mut plan) && plan.file(path, now, backup()) {
                    let list = if old.is_some() { &mut undone.restored } else { &mut undone.removed };
                    list.extend((!git::is_bookkeeping(path)).then(|| path.clone()));
                    restored.extend(old.map(|(was, stamp)| (Place(path.clone()), was, stamp, entry.time())));
                } else if (old.is_some() || now.is_some()) && !is_as_before() {
                    let place = journal::beside(path, "before")
                        .find(|place| plan.is_free(place))
                        .filter(|_| old.is_some());
                    let place = place.filter(|place| {
                        keep_edited && has_parent(&mut plan) && plan.file(place, None, backup())
                    });
                    let note = place.map(|place| format!(" (its old version is {})", text::path(&place)));
                    undone.edited.push(text::path(path) + &note.unwrap_or_default());
                }
            }
        }
    }
    if !undone.edited.is_empty() && !keep_edited {
        return Err(Error::new(format!(
            "nothing was undone, because these have changed since the apply: {}",
            undone.edited.join(", ")
        ))
        .fix("to leave them as they are and undo the rest: gabion undo --keep-edited"));
    }
    if dry_run {
        return Ok(undone);
    }
    let sandbox = bring_back_sandbox(store, entry)?;
    undone.sandbox = sandbox.as_ref().map(|(sandbox, _)| sandbox.name.clone());
    let header = Header { time: Time::now(), undoes: Some(entry.id.clone()), ..entry.header.clone() };
    let finished = Entry::commit(store, turn, header, plan, || {
        let subject = sandbox.as_ref().map(|(sandbox, record)| Subject { store, sandbox, record });
        let ledger = subject.map(|subject| unamended(subject, applied.amendment, &moved)).transpose()?;
        let target = subject.map(|subject| Place(subject.sandbox.ledger_path(subject.record.epoch)));
        Ok((journal::Outcome { amendment: Amendment::default(), ledger: target, restored }, ledger))
    })?;
    Ok(Undone { displaced: finished.path.join(BACKUPS), ..undone })
}

fn common_of(step: &Step) -> Option<&Path> {
    if let Step::Git(step) = step { Some(step.common()) } else { None }
}

/// Of a repository that the apply made. Even `git status` rewrites it.
fn is_index(path: &Path) -> bool {
    git::is_bookkeeping(path) && path.ends_with("index") && !path.iter().any(|part| part == "refs")
}

fn bring_back_sandbox(store: &Store, entry: &Entry) -> Result<Option<(Sandbox, Record)>> {
    if entry.spent_sandbox().exists() {
        store.restore_sandbox(&entry.spent_sandbox(), entry.sandbox())?;
    }
    let with_record = |sandbox: Sandbox| sandbox.record().ok().flatten().map(|record| (sandbox, record));
    Ok(store.sandboxes().filter_map(with_record).find(|(_, record)| record.id == entry.header.sandbox_id))
}

/// What a reset, a rollback or a later apply has replaced is left as it is.
fn unamended(subject: Subject<'_>, amendment: Amendment, moved: &[&Path]) -> Result<Vec<u8>> {
    let mut ledger = Ledger::load(subject)?;
    for (path, before, after) in amendment.origins.into_iter().rev() {
        if ledger.origin(&path.0).is_some_and(|now| now.is_like(&after)) {
            ledger.origins.insert(path, before);
        }
    }
    for [before, after] in
        amendment.repositories.into_iter().filter(|[before, _]| !moved.contains(&before.common.as_path()))
    {
        if ledger.repositories(subject.record).iter().any(|now| now.has_the_refs_of(&after)) {
            ledger.set_repository(before);
        }
    }
    ledger.encode(Ledger::texts(subject)?, &[])
}
