//! Writes the difference between two versions of a file in git's patch format.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::text;
use similar::{Algorithm, DiffOp, DiffTag};

use crate::content::{Fingerprint, blob_id, is_binary, lines};

const CONTEXT_LINES: usize = 3;
/// After this the patch is still right, and only longer than it could be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const LINK_MODE: u32 = 0o120_000;

/// Whom a patch is written for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PatchFormat {
    /// For a person: what a terminal would act on is spelled out.
    Readable,
    /// For `git apply`. It is as safe to print, because a file that is not plain text goes as a binary patch.
    Exact,
}

/// What a line of a patch is, so that the caller can colour it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Line {
    Header,
    Hunk,
    Context,
    Removed,
    Added,
}

type EmitLine<'a> = &'a mut dyn FnMut(Line, &str) -> io::Result<()>;

/// One side of a patch: a file's path, its mode as git writes it, and its content.
pub(crate) struct Blob {
    path: PathBuf,
    mode: u32,
    /// The content, or `None` if the file is too large or cannot be read.
    bytes: Option<Vec<u8>>,
}

impl Blob {
    pub fn new(path: PathBuf, file: Fingerprint, permissions: u32, bytes: Option<Vec<u8>>) -> Self {
        let mode = if permissions & 0o100 == 0 { 0o100_644 } else { 0o100_755 };
        Self { path, mode: if file.is_file() { mode } else { LINK_MODE }, bytes }
    }

    pub fn with_git_mode(path: PathBuf, mode: u32, bytes: Option<Vec<u8>>) -> Self {
        Self { path, mode, bytes }
    }

    pub fn is_read(&self) -> bool {
        self.bytes.is_some()
    }
}

/// The change to one file, from which its patch is written.
pub struct FilePatch {
    old: Option<Blob>,
    new: Option<Blob>,
    sha256: bool,
}

impl FilePatch {
    pub(crate) fn between(old: Option<Blob>, new: Option<Blob>, sha256: bool) -> Self {
        Self { old, new, sha256 }
    }

    /// Returns where the file is afterwards, or was until it was deleted.
    pub fn path(&self) -> &Path {
        self.new.as_ref().or(self.old.as_ref()).map_or(Path::new(""), |blob| &blob.path)
    }

    /// Describes what the hunks do not show: that the file is new or deleted, or has another mode.
    pub fn notes(&self) -> Option<String> {
        match (&self.old, &self.new) {
            (None, Some(new)) => Some(format!("new, mode {:o}", new.mode)),
            (Some(old), Some(new)) if old.mode != new.mode => {
                Some(format!("mode {:o} to {:o}", old.mode, new.mode))
            }
            (Some(_), Some(_)) => None,
            (_, None) => Some("deleted".to_owned()),
        }
    }

    /// Returns the old and the new content, or `None` if either could not be read.
    fn contents(&self) -> Option<[&[u8]; 2]> {
        Some([content_of(self.old.as_ref())?, content_of(self.new.as_ref())?])
    }

    /// Whether both sides could be read.
    pub fn is_complete(&self) -> bool {
        self.contents().is_some()
    }

    /// Returns a digest of the new content, if that could be read.
    pub fn new_digest(&self) -> Option<String> {
        content_of(self.new.as_ref()).map(gabion_base::digest)
    }

    /// Returns a digest of both sides' content, if both could be read.
    pub fn digest(&self) -> Option<String> {
        Some(self.contents()?.map(gabion_base::digest).concat())
    }

    pub fn is_binary(&self) -> bool {
        self.contents().is_none_or(|both| both.into_iter().any(is_binary))
    }

    /// Whether this is text that [`PatchFormat::Exact`] would have to encode, so that a reader could not see it.
    pub fn is_disguised(&self) -> bool {
        !self.is_binary() && !self.contents().is_some_and(|both| both.into_iter().all(is_plain))
    }

    /// Returns how many lines are added and removed, unless the file is binary.
    pub fn line_counts(&self) -> Option<(usize, usize)> {
        if self.is_binary() {
            return None;
        }
        let [old, new] = self.contents()?.map(lines);
        let mut added = 0;
        let mut removed = 0;
        for edit in diff_lines(&old, &new).into_iter().filter(|edit| edit.tag() != DiffTag::Equal) {
            added += edit.new_range().len();
            removed += edit.old_range().len();
        }
        Some((added, removed))
    }

    /// Passes each line of the patch to `emit`.
    pub fn write(&self, form: PatchFormat, emit: EmitLine<'_>) -> io::Result<()> {
        let old = self.old.as_ref();
        let new = self.new.as_ref();
        // Git writes a change between a file and a link as a deletion and an addition.
        if let (Some(from), Some(to)) = (old, new)
            && (from.mode == LINK_MODE) != (to.mode == LINK_MODE)
        {
            self.write_pair(old, None, form, emit)?;
            return self.write_pair(None, new, form, emit);
        }
        self.write_pair(old, new, form, emit)
    }

    fn write_pair(
        &self,
        old: Option<&Blob>,
        new: Option<&Blob>,
        form: PatchFormat,
        emit: EmitLine<'_>,
    ) -> io::Result<()> {
        let (Some(from), Some(to)) = (old.or(new), new.or(old)) else { return Ok(()) };
        let name = |side: &str, blob: &Blob| quote(&Path::new(side).join(&blob.path), form);
        let mut header = vec![format!("diff --git {} {}", name("a", from), name("b", to))];
        match (old, new) {
            (None, _) => header.push(format!("new file mode {:o}", to.mode)),
            (_, None) => header.push(format!("deleted file mode {:o}", from.mode)),
            _ if from.mode != to.mode => {
                header.extend([format!("old mode {:o}", from.mode), format!("new mode {:o}", to.mode)])
            }
            _ => {}
        }
        if from.path != to.path {
            header.extend([format!("rename from {}", name("", from)), format!("rename to {}", name("", to))]);
        }
        let contents = match (content_of(old), content_of(new)) {
            (Some(before), Some(after)) => Some((before, after)),
            _ => None,
        };
        let is_same = contents.is_some_and(|(before, after)| before == after);
        if is_same && header.len() == 1 {
            return Ok(());
        }
        for line in &header {
            emit(Line::Header, line)?;
        }
        let [source, target] = [("a", old), ("b", new)]
            .map(|(side, blob)| blob.map_or("/dev/null".into(), |blob| name(side, blob)));
        let is_text =
            |bytes: &[u8]| if form == PatchFormat::Exact { is_plain(bytes) } else { !is_binary(bytes) };
        match contents {
            _ if is_same => Ok(()),
            Some((before, after)) if is_text(before) && is_text(after) => {
                emit(Line::Header, &format!("--- {source}"))?;
                emit(Line::Header, &format!("+++ {target}"))?;
                write_hunks(&lines(before), &lines(after), form, emit)
            }
            Some((before, after)) if form == PatchFormat::Exact => {
                let id = |blob: Option<&Blob>, bytes: &[u8]| {
                    let id = blob_id(bytes, self.sha256);
                    if blob.is_some() { id } else { "0".repeat(id.len()) }
                };
                emit(Line::Header, &format!("index {}..{}", id(old, before), id(new, after)))?;
                emit(Line::Header, "GIT binary patch")?;
                write_binary_literal(after, emit)
            }
            _ => emit(Line::Context, &format!("Binary files {source} and {target} differ")),
        }
    }
}

fn content_of(blob: Option<&Blob>) -> Option<&[u8]> {
    blob.map_or(Some(&[]), |blob| blob.bytes.as_deref())
}

/// Whether the bytes can be printed as they are. A byte-order mark and CRLF line ends do no harm.
fn is_plain(bytes: &[u8]) -> bool {
    let is_safe = |line: &str| !line.contains(|found: char| found != '\t' && text::is_unsafe(found));
    std::str::from_utf8(bytes).is_ok_and(|text| text.trim_start_matches('\u{feff}').lines().all(is_safe))
}

fn diff_lines(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_TIMEOUT))
}

fn write_hunks(old: &[&[u8]], new: &[&[u8]], form: PatchFormat, emit: EmitLine<'_>) -> io::Result<()> {
    for hunk in similar::group_diff_ops(diff_lines(old, new), CONTEXT_LINES) {
        let span = |range: fn(&DiffOp) -> std::ops::Range<usize>| {
            let length: usize = hunk.iter().map(|edit| range(edit).len()).sum();
            let start =
                hunk.iter().map(range).find(|range| !range.is_empty()).map_or(0, |range| range.start + 1);
            format!("{start},{length}")
        };
        emit(Line::Hunk, &format!("@@ -{} +{} @@", span(DiffOp::old_range), span(DiffOp::new_range)))?;
        for edit in &hunk {
            let before = &old[edit.old_range()];
            let after = &new[edit.new_range()];
            if edit.tag() == DiffTag::Equal {
                write_lines(Line::Context, ' ', before, form, emit)?;
            } else {
                write_lines(Line::Removed, '-', before, form, emit)?;
                write_lines(Line::Added, '+', after, form, emit)?;
            }
        }
    }
    Ok(())
}

fn write_lines(
    kind: Line,
    sign: char,
    lines: &[&[u8]],
    form: PatchFormat,
    emit: EmitLine<'_>,
) -> io::Result<()> {
    for line in lines {
        let content = line.strip_suffix(b"\n").unwrap_or(line);
        let shown = match form {
            PatchFormat::Exact => String::from_utf8_lossy(content).into_owned(),
            PatchFormat::Readable => {
                content.split(|byte| *byte == b'\t').map(text::escape).collect::<Vec<_>>().join("\t")
            }
        };
        emit(kind, &format!("{sign}{shown}"))?;
        if content.len() == line.len() {
            emit(Line::Context, "\\ No newline at end of file")?;
        }
    }
    Ok(())
}

/// Writes the body of a binary patch: the bytes deflated, in git's base 85, with each line's length as its first
/// letter.
fn write_binary_literal(bytes: &[u8], emit: EmitLine<'_>) -> io::Result<()> {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes)?;
    emit(Line::Header, &format!("literal {}", bytes.len()))?;
    for chunk in encoder.finish()?.chunks(52) {
        let mut line = String::from(char::from(DIGITS[9 + chunk.len()]));
        for group in chunk.chunks(4) {
            let value = (0..4).fold(0, |value: u32, index| {
                value << 8 | group.get(index).map_or(0, |byte| u32::from(*byte))
            });
            line.extend(
                (0..5).rev().map(|place| char::from(DIGITS[(value / 85_u32.pow(place) % 85) as usize])),
            );
        }
        emit(Line::Context, &line)?;
    }
    emit(Line::Context, "")
}

fn quote(path: &Path, form: PatchFormat) -> String {
    let bytes = path.as_os_str().as_bytes();
    let is_bare = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    if form == PatchFormat::Readable || bytes.iter().all(is_bare) {
        return text::path(path);
    }
    let spell = |byte: &u8| {
        if is_bare(byte) || *byte == b' ' { char::from(*byte).to_string() } else { format!("\\{byte:03o}") }
    };
    format!("\"{}\"", bytes.iter().map(spell).collect::<String>())
}
