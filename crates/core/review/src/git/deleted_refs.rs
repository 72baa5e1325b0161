//! Finds the tags and notes that a sandbox started with, and has deleted. A record lists only branches, because a
//! repository may have many thousands of tags, so these are read from the baseline.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::Path;

use gabion_survey::git_refs::{self, NOTES, TAGS};
use gabion_survey::reftable::{Sections, Tables};
use rustix::fs::FileType;

use super::sandbox_view::GitDirectory;

/// Returns the tags and notes that the baseline has and the sandbox lacks, each with its value in the baseline.
pub(super) fn find(common: &GitDirectory) -> io::Result<BTreeMap<String, String>> {
    if !may_have_deleted_any(common)? {
        return Ok(BTreeMap::new());
    }
    let mut refs = listed_refs(|name| common.at_start(name));
    add_loose_refs_at_start(common, &mut refs)?;
    let still_listed = listed_refs(|name| common.read(name));
    refs.retain(|name, _| !still_listed.contains_key(name) && common.read(name).is_none());
    Ok(refs)
}

/// Whether the sandbox has written to any place where git keeps tags or notes.
fn may_have_deleted_any(common: &GitDirectory) -> io::Result<bool> {
    for prefix in [TAGS, NOTES] {
        let directory = common.layers.descend(Path::new(prefix))?;
        if directory.opaque || directory.top().is_some() {
            return Ok(true);
        }
    }
    Ok(common.layers.find(OsStr::new("packed-refs")).is_some() || common.has_written_tables())
}

/// Returns the tags and notes in `packed-refs` or in a reftable. `read` reads a file of the git directory.
fn listed_refs(read: impl Fn(&str) -> Option<Vec<u8>>) -> BTreeMap<String, String> {
    let tables = Tables::read(|name| read(name), Sections::Refs).unwrap_or_default();
    let packed = read("packed-refs").unwrap_or_default();
    let mut refs = BTreeMap::new();
    for prefix in [TAGS, NOTES] {
        for (name, id) in
            git_refs::parse_packed(&packed, prefix).chain(git_refs::refs_in_tables(&tables, prefix))
        {
            refs.insert(name.to_owned(), id.to_owned());
        }
    }
    refs
}

fn add_loose_refs_at_start(common: &GitDirectory, refs: &mut BTreeMap<String, String>) -> io::Result<()> {
    let mut pending = vec![TAGS.to_owned(), NOTES.to_owned()];
    while let Some(prefix) = pending.pop() {
        let directory = common.start.descend(Path::new(&prefix))?;
        for (file, (file_type, level)) in directory.entries()? {
            let name = format!("{prefix}/{}", file.to_string_lossy());
            if file.to_str().is_none() || !git_refs::is_ref_name(&name) {
                continue;
            }
            if file_type == FileType::Directory {
                pending.push(name);
            } else if file_type == FileType::RegularFile
                && let Some(id) = git_refs::read_value(directory.at(level)?, &file)
                && git_refs::is_object_id(&id)
            {
                refs.insert(name, id);
            }
        }
    }
    Ok(())
}
