//! The JSON of `diff` and `apply`. Its fields are a promise to users, and `docs/concepts/review.md` lists them.

use gabion_review::{Action, Change, Fingerprint, Kind, RefChange};
use serde::{Deserialize, Serialize};

use super::lossy_path;

#[derive(Default, Serialize)]
pub struct DiffJson {
    pub name: Option<String>,
    pub changes: Vec<ChangeInfo>,
    pub commits: usize,
    pub history: Vec<RefInfo>,
}

#[derive(Default, Serialize)]
pub struct ApplyJson {
    pub name: Option<String>,
    pub applied: Vec<ChangeInfo>,
    pub remaining: Vec<ChangeInfo>,
    pub history: Vec<RefInfo>,
    pub conflicts: Vec<ConflictInfo>,
    /// Whether the sandbox was removed, because it had nothing left.
    pub removed: bool,
}

#[derive(Serialize)]
pub struct ConflictInfo {
    pub path: String,
    /// Where the sandbox's version was put.
    pub copy: Option<String>,
}

/// One changed file or directory.
#[derive(Serialize, Deserialize)]
pub struct ChangeInfo {
    path: String,
    /// The exact bytes of a path that is not UTF-8.
    path_hex: Option<String>,
    kind: String,
    directory: bool,
    held_back: bool,
    reason: Option<String>,
    mark: Option<String>,
    ignored: bool,
    conflict: bool,
    in_use: bool,
    database: Option<String>,
    merged: bool,
    on_branch: bool,
    renamed_from: Option<String>,
    renamed_to: Option<String>,
    #[serde(rename = "type")]
    file_type: Option<String>,
    old_type: Option<String>,
    mode: Option<String>,
    old_mode: Option<String>,
    size: Option<u64>,
}

/// One branch, tag, stash or `HEAD` that changes.
#[derive(Serialize, Deserialize)]
pub struct RefInfo {
    repository: String,
    #[serde(rename = "ref")]
    name: String,
    action: String,
    from: Option<String>,
    to: Option<String>,
    diverted_to: Option<String>,
    replayed_onto: Option<String>,
    held_back: bool,
    reason: Option<String>,
    commits: Vec<CommitInfo>,
}

#[derive(Serialize, Deserialize)]
struct CommitInfo {
    id: String,
    author: String,
    time: String,
    subject: String,
}

impl ChangeInfo {
    pub fn new(change: &Change) -> Self {
        let type_of = |file: Fingerprint| file.type_name().to_owned();
        let mode_of = |file: Fingerprint| format!("{:03o}", file.permissions());
        let counterpart = change.counterpart.as_deref().map(lossy_path);
        let is_utf8 = change.path.to_str().is_some();
        Self {
            path: lossy_path(&change.path),
            path_hex: if is_utf8 {
                None
            } else {
                Some(gabion_base::hex(change.path.as_os_str().as_encoded_bytes()))
            },
            kind: change.kind.name().to_owned(),
            directory: change.is_directory,
            held_back: change.hold.is_some(),
            reason: change.hold.map(|hold| hold.reason().to_owned()),
            mark: change.mark.map(str::to_owned),
            ignored: change.ignored.is_some(),
            conflict: change.conflict,
            in_use: change.is_in_use,
            database: change.database.as_ref().map(|database| lossy_path(&database.path)),
            merged: change.merged.is_some(),
            on_branch: change.on_branch,
            renamed_from: if change.kind == Kind::Added { counterpart.clone() } else { None },
            renamed_to: if change.kind == Kind::Deleted { counterpart } else { None },
            file_type: change.own.map(type_of),
            old_type: change.host.map(type_of),
            mode: change.own.map(mode_of),
            old_mode: change.host.map(mode_of),
            size: if change.is_directory { None } else { change.own.map(|file| file.size) },
        }
    }
}

impl RefInfo {
    pub fn new(change: &RefChange) -> Self {
        let mut commits = Vec::new();
        for commit in &change.commits {
            commits.push(CommitInfo {
                id: commit.id.clone(),
                author: commit.author.clone(),
                time: commit.time.clone(),
                subject: commit.subject.clone(),
            });
        }
        let reason = match (&change.hold, &change.action) {
            (Some((reason, _)), _) => Some(reason.clone()),
            (None, Action::Kept(why)) => Some((*why).to_owned()),
            (None, _) => None,
        };
        Self {
            repository: lossy_path(&change.repository),
            name: change.name.clone(),
            action: change.action.name().to_owned(),
            from: change.from.clone(),
            to: change.to.clone(),
            diverted_to: if let Action::Diverted(name, _) = &change.action {
                Some(name.clone())
            } else {
                None
            },
            replayed_onto: change.replayed_onto.clone(),
            held_back: change.hold.is_some(),
            reason,
            commits,
        }
    }
}
