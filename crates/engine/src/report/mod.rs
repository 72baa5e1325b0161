//! The words in which every front end tells the user about sandboxes and their changes. Nothing here prints.

mod apply;
mod banner;
mod changes;
mod colours;
mod command;
mod diff;
mod hints;
mod json;
mod listing;
mod summary;
mod tally;

use std::io::{self, Write};
use std::path::Path;

use gabion_base::{Error, text};

pub(crate) use apply::ApplyReport;
pub use banner::{banner, lost_memory, needless_rule, settings_warnings, start_warnings};
pub use changes::{
    change_line, change_notes, commit_heading, commit_lines, object_lines, ref_line, short_ref,
};
pub use colours::Colours;
pub use command::{how_to_come_back, stale_warnings, supervisor_killed, taken_over};
pub(crate) use diff::DiffReport;
pub use hints::{hint_lines, trace_lines};
pub use json::{ApplyJson, ChangeInfo, DiffJson, RefInfo};
pub(crate) use listing::sandbox_rows;
pub use listing::{count_changes, describe_changes};
pub use summary::{exec_summary, next_steps, run_summary};
pub use tally::{describe_tally, left_behind, throw_away_question};

/// Lays out a notice as text. The first line gets Gabion's name, and the others line up under it. All are escaped.
pub fn format_notice<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> String {
    let mut formatted = String::new();
    for line in lines {
        let prefix = if formatted.is_empty() { "gabion: " } else { "        " };
        formatted += &format!("{prefix}{}\n", text::escape(line.as_ref()));
    }
    formatted
}

/// An error as the lines of a notice.
pub fn error_lines(error: &Error) -> Vec<String> {
    let mut lines = vec![error.message.clone()];
    if let Some(fix) = &error.fix {
        lines.push(format!("fix: {fix}"));
    }
    lines
}

/// Writes rows in aligned columns.
pub fn write_table<const N: usize>(out: &mut dyn Write, rows: &[[String; N]]) -> io::Result<()> {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

/// Names the `first` few of `total` things, as in `a, b and 3 more`.
pub fn some_of(first: &[String], total: usize) -> String {
    let named = first.join(", ");
    match total.saturating_sub(first.len()) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// A path as JSON has it.
pub fn lossy_path(path: &Path) -> String {
    text::lossy(path.as_os_str().as_encoded_bytes())
}
