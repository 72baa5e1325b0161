//! A sandbox's changes as data for a page, and the digest that ties an `apply` to what was shown.

use std::collections::HashMap;
use std::io;

use gabion_base::{Context, Error, Result, digest, text};
use gabion_review::{Change, Content, FilePatch, HistoryPlan, Hold, Line, PatchFormat, RefChange};
use serde::{Deserialize, Serialize};

use crate::report::{ChangeInfo, RefInfo, commit_heading, lossy_path, object_lines, ref_line};
use gabion_sandbox::sandboxes::StoredSandbox;

const MAX_FILES: usize = 2000;
const MAX_LINES_PER_FILE: usize = 5000;
const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_LINE_LENGTH: usize = 2000;

#[derive(Serialize, Deserialize)]
pub struct Review {
    /// It differs whenever anything that `apply` would do differs.
    digest: String,
    files: Vec<ReviewedFile>,
    /// How many more files there are than the limit allows to list.
    unlisted: usize,
    /// Ignored files are only counted: they are not applied, and a build may write them all the time.
    ignored: usize,
    history: Vec<ReviewedRef>,
    /// Why the history of a repository cannot be applied.
    failures: Vec<Error>,
}

#[derive(Serialize, Deserialize)]
struct ReviewedFile {
    #[serde(flatten)]
    change: ChangeInfo,
    is_never_applied: bool,
    /// Its name is not UTF-8. A page would name it by its escapes, which another file may have for a name.
    has_raw_name: bool,
    /// A directory has none.
    #[serde(flatten)]
    hunks: Option<Hunks>,
}

#[derive(Serialize, Deserialize)]
struct Hunks {
    lines: Vec<String>,
    is_cut: bool,
    is_binary: bool,
}

#[derive(Serialize, Deserialize)]
struct ReviewedRef {
    #[serde(flatten)]
    change: RefInfo,
    /// The path that approves the ref when it is named.
    path: String,
    summary: String,
    contents: Vec<RefContent>,
    is_cut: bool,
}

/// A part of what a ref brings.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum RefContent {
    /// The text of a commit or a tag.
    Heading { heading: String, text: Vec<String> },
    File {
        path: String,
        notes: Option<String>,
        #[serde(flatten)]
        hunks: Hunks,
    },
}

pub(super) fn review(stored: &StoredSandbox) -> Result<Review> {
    review_up_to(stored, MAX_FILES)
}

/// Fails unless the sandbox's changes have the digest `shown`. The caller has paused the sandbox.
pub(super) fn check_digest(stored: &StoredSandbox, shown: &str) -> Result<()> {
    if review_up_to(stored, 0)?.digest == shown {
        return Ok(());
    }
    let name = &stored.sandbox.name;
    Err(Error::new(format!(
        "nothing was applied, as the changes of {name} are no longer those that were shown"
    ))
    .fix("review them again"))
}

/// Describes at most `max_files` files. The digest is of all of them.
fn review_up_to(stored: &StoredSandbox, max_files: usize) -> Result<Review> {
    let mut changes = stored.changes()?;
    let history = HistoryPlan::new(stored.subject(), &mut changes, &[], |_, is_ignored| !is_ignored);
    changes.find_renames();
    let (ignored, listed): (Vec<_>, Vec<_>) =
        changes.listed().into_iter().partition(|change| change.ignored.is_some());
    let mut refs: Vec<ReviewedRef> = history.refs().into_iter().map(ReviewedRef::new).collect();

    // A rename is two changes, and is shown as the second.
    let shown: Vec<&Change> = listed.iter().copied().filter(|change| !change.is_renamed_away()).collect();
    let mut files = Vec::new();
    let mut positions = HashMap::new();
    for change in shown.iter().take(max_files) {
        positions.insert((&change.path, change.kind.name()), files.len());
        files.push(ReviewedFile::new(change));
    }

    let mut facts = String::new();
    for change in &listed {
        facts += &digest(&serde_json::to_vec(&ChangeInfo::new(change)).cannot("describe a change")?);
    }
    // The ids of the commits stand for their content.
    facts += &serde_json::to_string(&refs).cannot("describe a ref")?;
    let mut bytes_left = MAX_TOTAL_BYTES;
    for (change, patch) in changes.patches(&stored.record, &listed) {
        // The digest is of the very bytes that are shown, since a write through a mapping changes no time.
        facts +=
            &patch.digest().unwrap_or_else(|| format!("{:?}", (change.own, change.written, change.host)));
        if let Some(position) = positions.get(&(&change.path, change.kind.name())) {
            files[*position].hunks = Some(Hunks::new(&patch, &mut bytes_left));
        }
    }
    if max_files > 0 {
        for (reviewed, change) in refs.iter_mut().zip(history.refs()) {
            reviewed.add_contents(change, &history, stored, &mut bytes_left);
        }
    }
    Ok(Review {
        digest: digest(facts.as_bytes()),
        unlisted: shown.len() - files.len(),
        files,
        ignored: ignored.len(),
        history: refs,
        failures: history.failures.clone(),
    })
}

impl ReviewedFile {
    fn new(change: &Change) -> Self {
        Self {
            change: ChangeInfo::new(change),
            is_never_applied: matches!(change.hold, Some(Hold::Always(_))),
            has_raw_name: change.counterpart.iter().chain([&change.path]).any(|path| path.to_str().is_none()),
            hunks: None,
        }
    }
}

impl ReviewedRef {
    fn new(change: &RefChange) -> Self {
        Self {
            change: RefInfo::new(change),
            path: lossy_path(&change.path()),
            summary: ref_line(change),
            contents: Vec::new(),
            is_cut: false,
        }
    }

    /// Adds the texts and files of the ref's commits, for as long as there are `bytes_left`.
    fn add_contents(
        &mut self,
        change: &RefChange,
        history: &HistoryPlan,
        stored: &StoredSandbox,
        bytes_left: &mut usize,
    ) {
        let mut add = |change: &RefChange, content: Content| {
            if *bytes_left == 0 || self.contents.len() == MAX_FILES {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            match content {
                Content::Heading { title, text } => {
                    let text = object_lines(&text[..text.len().min(*bytes_left)]);
                    *bytes_left = bytes_left.saturating_sub(text.iter().map(String::len).sum());
                    self.contents.push(RefContent::Heading { heading: commit_heading(change, &title), text });
                }
                Content::File(patch) => {
                    let hunks = Hunks::new(&patch, bytes_left);
                    self.is_cut |= hunks.is_cut;
                    self.contents.push(RefContent::File {
                        path: text::path(patch.path()),
                        notes: patch.notes(),
                        hunks,
                    });
                }
            }
            Ok(())
        };
        if history.each_content(&stored.record, |other| std::ptr::eq(other, change), &mut add).is_err() {
            self.is_cut = true;
        }
    }
}

impl Hunks {
    /// Takes the patch's lines, for as long as there are `bytes_left`.
    fn new(patch: &FilePatch, bytes_left: &mut usize) -> Self {
        const BYTES_AROUND_LINE: usize = 8;
        let mut lines = Vec::new();
        let mut is_cut = !patch.is_complete();
        if !patch.is_binary() {
            let written = patch.write(PatchFormat::Readable, &mut |kind, line| {
                if lines.len() == MAX_LINES_PER_FILE || *bytes_left == 0 {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                if kind == Line::Header {
                    return Ok(());
                }
                let kept = &line[..line.floor_char_boundary(MAX_LINE_LENGTH)];
                *bytes_left = bytes_left.saturating_sub(kept.len() + BYTES_AROUND_LINE);
                if kept.len() < line.len() {
                    is_cut = true;
                    lines.push(format!("{kept}…"));
                } else {
                    lines.push(kept.to_owned());
                }
                Ok(())
            });
            is_cut |= written.is_err();
        }
        Self { lines, is_cut, is_binary: patch.is_complete() && patch.is_binary() }
    }
}
