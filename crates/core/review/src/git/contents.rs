//! Reads all that the commits, tags and stashes of a [`HistoryPlan`] hold, for `diff` to show.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use gabion_policy::paths::{below, is_within};
use gabion_store::Record;
use gabion_survey::git_objects::ObjectReader;
use gabion_survey::git_refs::is_object_id;

use super::import::Import;
use super::plan::HistoryPlan;
use super::ref_planner::{Action, RefChange};
use super::scratch::{GITLINK_MODE, TreeItem, split_item};
use crate::patch::{Blob, FilePatch};

/// One piece of what a ref brings. Every text in it is as the sandbox wrote it.
pub enum Content {
    /// Says whose the files after it are, as in `commit ID`. `text` has the object's headers and its message.
    Heading {
        title: String,
        text: Vec<u8>,
    },
    File(FilePatch),
}

pub type ContentVisitor<'a> = &'a mut dyn FnMut(&RefChange, Content) -> io::Result<()>;

impl HistoryPlan {
    /// Visits what each ref that `is_wanted` brings, oldest commit first. A commit that several refs have is visited
    /// once.
    pub fn each_content(
        &self,
        record: &Record,
        is_wanted: impl Fn(&RefChange) -> bool,
        visit: ContentVisitor<'_>,
    ) -> io::Result<()> {
        for import in &self.imports {
            let objects = import.git.objects().map_err(io::Error::other)?;
            let mut reader =
                ContentReader { import, record, objects, visited_commits: HashSet::new(), visit };
            for change in
                import.refs.iter().filter(|change| change.action != Action::Nothing && is_wanted(change))
            {
                reader.read_ref(change)?;
            }
        }
        Ok(())
    }
}

/// Whether a patch may show the new content of a file where the host has a secret. It never shows the old.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NewSide {
    FromSandbox,
    FromHost,
}

struct ContentReader<'a> {
    import: &'a Import,
    record: &'a Record,
    objects: ObjectReader,
    visited_commits: HashSet<String>,
    visit: ContentVisitor<'a>,
}

impl ContentReader<'_> {
    fn read_ref(&mut self, change: &RefChange) -> io::Result<()> {
        /// A tag can lead to a tag.
        const MAX_TAG_DEPTH: usize = 16;
        let Some(mut tip) = change.to.clone().filter(|to| is_object_id(to)) else { return Ok(()) };
        for _ in 0..MAX_TAG_DEPTH {
            let types = self.import.git.types([tip.as_str()].into_iter()).map_err(io::Error::other)?;
            let kind = types.into_values().next().unwrap_or_default();
            match kind.as_str() {
                "commit" => return self.read_commits(change, &tip),
                "tag" => {
                    let text = self.visit_heading(change, format!("tag {tip}"), Some(&tip))?;
                    tip = header_values(&text, "object").next().unwrap_or_default();
                }
                "tree" => {
                    self.visit_heading(change, format!("tree {tip}"), None)?;
                    return self.read_files(change, None, &tip, NewSide::FromSandbox);
                }
                _ => {
                    self.visit_heading(change, format!("blob {tip}"), Some(&tip))?;
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn read_commits(&mut self, change: &RefChange, tip: &str) -> io::Result<()> {
        let new = self.list_commits(tip, &self.import.host_tips)?;
        for commit in &new {
            if !self.visited_commits.contains(commit) {
                self.visited_commits.insert(commit.clone());
                let text = self.visit_heading(change, format!("commit {commit}"), Some(commit))?;
                let parent = header_values(&text, "parent").next();
                self.read_files(change, parent.as_deref(), commit, NewSide::FromSandbox)?;
            }
        }
        // A ref may also lose commits, or gain some that the host has on another branch.
        if let Some(from) = change.from.as_ref().filter(|from| is_object_id(from))
            && matches!(
                change.action,
                Action::Advanced | Action::Rewritten | Action::Replayed | Action::Switched
            )
            && (!self.import.git.is_ancestor(from, tip)
                || self.list_commits(tip, std::slice::from_ref(from))? != new)
        {
            self.visit_heading(change, format!("all changes from {from} to {tip}"), None)?;
            self.read_files(change, Some(from), tip, NewSide::FromHost)?;
        }
        Ok(())
    }

    fn list_commits(&self, tip: &str, known: &[String]) -> io::Result<Vec<String>> {
        let git = &self.import.git;
        let arguments = ["rev-list", "--reverse", "--topo-order", "--stdin"];
        let listed = git
            .run_with_input(&arguments, git.revisions(&[tip], known).as_bytes())
            .map_err(io::Error::other)?;
        Ok(String::from_utf8_lossy(&listed).lines().map(str::to_owned).collect())
    }

    /// Visits a heading with the text of the object `id`, and returns that text.
    fn visit_heading(&mut self, change: &RefChange, title: String, id: Option<&str>) -> io::Result<Vec<u8>> {
        let text = match id {
            Some(id) => {
                self.objects.read(id).map_err(io::Error::other)?.unwrap_or_else(|| b"(over 64 MiB)".to_vec())
            }
            None => Vec::new(),
        };
        (self.visit)(change, Content::Heading { title, text: text.clone() })?;
        Ok(text)
    }

    fn read_files(
        &mut self,
        change: &RefChange,
        from: Option<&str>,
        to: &str,
        side: NewSide,
    ) -> io::Result<()> {
        for (path, [old, new]) in self.import.git.differences(from, Some(to)).map_err(io::Error::other)? {
            let is_secret = self.is_secret(&path);
            let mut old = self.blob(&path, old.as_ref(), !is_secret)?;
            let new = self.blob(&path, new.as_ref(), !is_secret || side == NewSide::FromSandbox)?;
            // Without the old content, all of the new is shown.
            if new.as_ref().is_some_and(Blob::is_read) {
                old = old.filter(Blob::is_read);
            }
            (self.visit)(change, Content::File(FilePatch::between(old, new, self.import.git.sha256)))?;
        }
        Ok(())
    }

    fn is_secret(&self, path: &Path) -> bool {
        self.import.agreed[0].worktrees.iter().any(|worktree| {
            let whole = worktree.root.join(path);
            let inner = below(&whole, &self.record.workspace);
            inner.is_some_and(|inner| self.record.withheld.iter().any(|secret| is_within(inner, secret)))
        })
    }

    fn blob(&mut self, path: &Path, item: Option<&TreeItem>, may_read: bool) -> io::Result<Option<Blob>> {
        let Some((mode, id)) = item.map(|item| split_item(item)) else { return Ok(None) };
        let mode = u32::from_str_radix(mode, 8).map_err(io::Error::other)?;
        let bytes = if mode == GITLINK_MODE {
            Some(format!("Subproject commit {id}\n").into_bytes())
        } else if may_read {
            self.objects.read(id).map_err(io::Error::other)?
        } else {
            None
        };
        Ok(Some(Blob::with_git_mode(path.to_owned(), mode, bytes)))
    }
}

/// Returns the ids that the headers of this name have, in a commit or a tag.
fn header_values(object: &[u8], name: &str) -> impl Iterator<Item = String> {
    let text = String::from_utf8_lossy(object);
    let headers = text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(' '));
    let ids = headers.filter(|(found, id)| *found == name && is_object_id(id)).map(|(_, id)| id.to_owned());
    ids.collect::<Vec<_>>().into_iter()
}
