//! Merges three versions of a text line by line, and describes a conflict between them.

use similar::{MergeResolution, TextMergeConfig};

use crate::content::{self, is_binary};

/// Larger texts are not merged line by line.
pub(crate) const MAX_MERGED_SIZE: usize = 4 << 20;

/// A conflict between two versions of a text.
pub(crate) struct Unmerged {
    /// The base's content, which is empty if both sides made the file.
    pub ancestor: Vec<u8>,
    pub converts_line_ends: bool,
}

/// The three versions of a text that could not be merged.
pub struct ConflictTexts {
    pub ancestor: Vec<u8>,
    pub host: Vec<u8>,
    pub own: Vec<u8>,
    /// The versions have been given LF, and the host's file has CRLF.
    wants_crlf: bool,
}

impl ConflictTexts {
    pub(crate) fn new(versions: [&[u8]; 3], converts_line_ends: bool) -> Self {
        let wants_crlf = converts_line_ends && content::has_crlf(versions[1]);
        let [ancestor, host, own] =
            versions.map(|bytes| if converts_line_ends { content::with_lf(bytes) } else { bytes.to_vec() });
        Self { ancestor, host, own, wants_crlf }
    }

    /// Returns the merged text, with git's markers around each place where the two sides disagree.
    pub fn with_markers(&self, sandbox: &str) -> Vec<u8> {
        let mut merge =
            TextMergeConfig::default().merge_lines(&self.ancestor[..], &self.host[..], &self.own[..]);
        let mut marked = Vec::new();
        // Writing to memory cannot fail.
        let _ = merge.labels("base", "host", sandbox).to_writer(&mut marked);
        marked
    }

    /// Gives `text` the line ends of the host's file.
    pub fn in_style_of_host(&self, text: Vec<u8>) -> Vec<u8> {
        if self.wants_crlf { content::with_line_end(&text, b"\r\n") } else { text }
    }
}

pub(crate) fn are_texts(versions: [&[u8]; 3]) -> bool {
    versions.iter().all(|bytes| !is_binary(bytes) && bytes.len() <= MAX_MERGED_SIZE)
}

/// Merges two versions of a file line by line. Returns `None` if they conflict.
pub(crate) fn merge(ancestor: &[u8], theirs: &[u8], ours: &[u8]) -> Option<Vec<u8>> {
    if ancestor == theirs || ancestor == ours {
        return Some(if ancestor == ours { theirs } else { ours }.to_vec());
    }
    if !are_texts([ancestor, theirs, ours]) {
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
