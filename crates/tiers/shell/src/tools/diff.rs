//! The tool `diff`. It compares bytes, and prints the normal or the unified format.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::FinalLink;
use similar::{Algorithm, DiffOp, DiffTag};

use super::{Tool, ToolCall, ToolResult};

/// The time for finding the shortest difference. After it, the difference is still right, but may be longer
/// than it need be.
const TIMEOUT: Duration = Duration::from_secs(2);
const ERROR_STATUS: i32 = 2;

/// Compare files line by line
#[derive(Parser)]
#[command(name = "diff", args_override_self = true)]
pub struct Diff {
    /// The unified format, with 3 lines of context
    #[arg(short)]
    unified: bool,
    /// The same, with this many
    #[arg(short = 'U', long = "unified")]
    context: Option<u16>,
    #[arg(short = 'q', long)]
    brief: bool,
    #[arg(short = 's', long)]
    report_identical_files: bool,
    #[arg(short, long)]
    recursive: bool,
    #[arg(short = 'N', long)]
    new_file: bool,
    #[arg(short = 'a', long)]
    text: bool,
    #[arg(short, long)]
    ignore_case: bool,
    #[arg(short = 'w', long)]
    ignore_all_space: bool,
    #[arg(short = 'b', long)]
    ignore_space_change: bool,
    #[arg(long)]
    strip_trailing_cr: bool,
    #[arg(short = 'L', long)]
    label: Vec<String>,
    old: String,
    new: String,
}

#[async_trait]
impl Tool for Diff {
    const USAGE_STATUS: i32 = ERROR_STATUS;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let inside = |directory: &str, file: &str| join(directory, file.rsplit('/').next().unwrap_or(file));
        let first = match [&self.old, &self.new].map(|typed| is_directory(call, typed)) {
            [Some(true), Some(false)] => [inside(&self.old, &self.new), self.new.clone()],
            [Some(false), Some(true)] => [self.old.clone(), inside(&self.new, &self.old)],
            _ => [self.old.clone(), self.new.clone()],
        };
        let mut pending = vec![(first, 0)];
        let mut status = 0;
        while let Some((pair, depth)) = pending.pop() {
            match self.compare(call, &pair, depth, &mut pending).await {
                Ok(differs) => status = status.max(i32::from(differs)),
                Err(message) => {
                    call.print_error(message);
                    status = ERROR_STATUS;
                }
            }
        }
        Ok(status)
    }
}

fn join(directory: &str, name: &str) -> String {
    format!("{}/{name}", directory.trim_end_matches('/'))
}

/// Returns whether an operand is a directory, or `None` if it does not exist.
fn is_directory(call: &ToolCall<'_>, typed: &str) -> Option<bool> {
    if typed == "-" || typed.starts_with("/dev/fd/") || typed == "/dev/stdin" {
        return Some(false);
    }
    Some(call.process.files().stat(&call.path(typed).ok()?, FinalLink::Follow).ok()?.is_directory())
}

impl Diff {
    /// Compares a pair of paths, and returns whether they differ. For two directories, it adds their entries
    /// to `pending` instead, each with its depth.
    async fn compare(
        &self,
        call: &mut ToolCall<'_>,
        pair: &[String; 2],
        depth: usize,
        pending: &mut Vec<([String; 2], usize)>,
    ) -> Result<bool, String> {
        call.process.check_running().map_err(|ended| ended.to_string())?;
        let [old, new] = pair;
        let kinds = pair.each_ref().map(|typed| is_directory(call, typed));
        match kinds {
            [Some(_), None] | [None, Some(_)] if depth > 0 && !self.new_file => {
                let only = if kinds[0].is_some() { old } else { new };
                let (directory, name) = only.rsplit_once('/').unwrap_or_default();
                call.print_line(format!("Only in {directory}: {name}"));
                Ok(true)
            }
            [Some(was), Some(is)] if was != is => {
                let [was, is] = [was, is].map(|kind| if kind { "directory" } else { "regular file" });
                call.print_line(format!("File {old} is a {was} while file {new} is a {is}"));
                Ok(true)
            }
            _ if !kinds.contains(&Some(true)) => self.compare_files(call, pair, kinds, depth > 0).await,
            _ if depth > 0 && !self.recursive => {
                call.print_line(format!("Common subdirectories: {old} and {new}"));
                Ok(false)
            }
            _ => {
                let mut names = BTreeSet::new();
                for (typed, _) in pair.iter().zip(kinds).filter(|(_, kind)| kind.is_some() || !self.new_file)
                {
                    let listed = call.view.read_dir(&call.path(typed)?).await;
                    let entries = listed.map_err(|error| super::describe_error(typed, error))?;
                    names.extend(entries.into_iter().map(|entry| entry.name));
                }
                pending
                    .extend(names.iter().rev().map(|name| ([join(old, name), join(new, name)], depth + 1)));
                Ok(false)
            }
        }
    }

    async fn compare_files(
        &self,
        call: &mut ToolCall<'_>,
        pair: &[String; 2],
        kinds: [Option<bool>; 2],
        is_one_of_many: bool,
    ) -> Result<bool, String> {
        let mut contents = [Vec::new(), Vec::new()];
        for side in (0..2).filter(|side| !self.new_file || kinds[*side].is_some() || kinds == [None; 2]) {
            contents[side] = call.read(&pair[side]).await?;
        }
        let [old, new] = [0, 1].map(|side| self.label.get(side).unwrap_or(&pair[side]));
        let is_binary = !self.text && contents.iter().any(|content| content.contains(&0));
        let lines =
            contents.each_ref().map(|content| Vec::from_iter(content.split_inclusive(|byte| *byte == b'\n')));
        let keys = lines.each_ref().map(|lines| Vec::from_iter(lines.iter().map(|line| self.key(line))));
        let differs = if is_binary { contents[0] != contents[1] } else { keys[0] != keys[1] };
        if !differs {
            if self.report_identical_files {
                call.print_line(format!("Files {old} and {new} are identical"));
            }
        } else if self.brief || is_binary {
            call.print_line(format!(
                "{} {old} and {new} differ",
                if self.brief { "Files" } else { "Binary files" }
            ));
        } else {
            let deadline = Some(Instant::now() + TIMEOUT);
            let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &keys[0], &keys[1], deadline);
            let context = if self.unified { self.context.or(Some(3)) } else { self.context };
            if is_one_of_many {
                call.print_line(format!("diff -r{} {old} {new}", if context.is_some() { "u" } else { "" }));
            }
            match context {
                Some(context) => {
                    call.print_line(format!("--- {old}\n+++ {new}"));
                    print_unified(call, &lines, &steps, context.into());
                }
                None => print_normal(call, &lines, &steps),
            }
        }
        Ok(differs)
    }

    /// Returns the form of `line` that is compared, without what the options ignore.
    fn key<'a>(&self, line: &'a [u8]) -> Cow<'a, [u8]> {
        let words = || line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let key = match line.strip_suffix(b"\r\n") {
            _ if self.ignore_all_space => words().collect::<Vec<_>>().concat().into(),
            _ if self.ignore_space_change => {
                let mut words: Vec<&[u8]> = words().collect();
                // An empty first word keeps one space of the indentation.
                if line.first().is_some_and(u8::is_ascii_whitespace) {
                    words.insert(0, b"");
                }
                words.join(&b' ').into()
            }
            Some(bare) if self.strip_trailing_cr => [bare, b"\n"].concat().into(),
            _ => Cow::Borrowed(line),
        };
        if self.ignore_case { key.to_ascii_lowercase().into() } else { key }
    }
}

/// The lines of the old file and of the new one.
type Lines<'a> = [Vec<&'a [u8]>; 2];

fn print_lines(call: &mut ToolCall<'_>, mark: &str, lines: &[&[u8]]) {
    for line in lines {
        call.output.extend(mark.as_bytes().iter().chain(*line));
        if !line.ends_with(b"\n") {
            call.print_line("\n\\ No newline at end of file");
        }
    }
}

/// A step of the difference, with the lines that it covers in each file.
struct Edit {
    tag: DiffTag,
    old: Range<usize>,
    new: Range<usize>,
}

/// Counts the lines that each step covers, because `similar` leaves the position of an empty side vague.
fn to_edits(steps: &[DiffOp]) -> Vec<Edit> {
    let mut edits = Vec::new();
    let mut old_start = 0;
    let mut new_start = 0;
    for step in steps {
        let old = old_start..old_start + step.old_range().len();
        let new = new_start..new_start + step.new_range().len();
        old_start = old.end;
        new_start = new.end;
        edits.push(Edit { tag: step.tag(), old, new });
    }
    edits
}

fn print_normal(call: &mut ToolCall<'_>, lines: &Lines<'_>, steps: &[DiffOp]) {
    let span = |range: &Range<usize>| match range.len() {
        0 | 1 => range.end.to_string(),
        _ => format!("{},{}", range.start + 1, range.end),
    };
    for Edit { tag, old, new } in to_edits(steps) {
        let letter = match tag {
            DiffTag::Equal => continue,
            DiffTag::Delete => 'd',
            DiffTag::Insert => 'a',
            DiffTag::Replace => 'c',
        };
        call.print_line(format!("{}{letter}{}", span(&old), span(&new)));
        print_lines(call, "< ", &lines[0][old]);
        if tag == DiffTag::Replace {
            call.print_line("---");
        }
        print_lines(call, "> ", &lines[1][new]);
    }
}

fn print_unified(call: &mut ToolCall<'_>, lines: &Lines<'_>, steps: &[DiffOp], context: usize) {
    let span = |start: usize, end: usize| match end - start {
        0 => format!("{start},0"),
        1 => end.to_string(),
        count => format!("{},{count}", start + 1),
    };
    let changes = Vec::from_iter(to_edits(steps).into_iter().filter(|edit| edit.tag != DiffTag::Equal));
    for hunk in changes.chunk_by(|earlier, later| later.old.start - earlier.old.end <= 2 * context) {
        let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
        let before = context.min(first.old.start);
        let after = context.min(lines[0].len() - last.old.end);
        let mut at = first.old.start - before;
        let end = last.old.end + after;
        call.print_line(format!(
            "@@ -{} +{} @@",
            span(at, end),
            span(first.new.start - before, last.new.end + after)
        ));
        for Edit { old, new, .. } in hunk {
            print_lines(call, " ", &lines[0][at..old.start]);
            print_lines(call, "-", &lines[0][old.clone()]);
            print_lines(call, "+", &lines[1][new.clone()]);
            at = old.end;
        }
        print_lines(call, " ", &lines[0][at..end]);
    }
}
