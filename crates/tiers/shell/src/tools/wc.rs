//! The tool `wc`.

use bashkit::async_trait;
use clap::Parser;

use super::{Tool, ToolCall, ToolResult};

/// The columns are this wide where the size of an input is not known ahead.
const WIDTH_FOR_PIPES: usize = 7;

/// Count lines, words and bytes
#[derive(Parser)]
#[command(name = "wc", args_override_self = true)]
pub struct Wc {
    #[arg(short, long)]
    lines: bool,
    #[arg(short, long)]
    words: bool,
    #[arg(short = 'm', long)]
    chars: bool,
    #[arg(short = 'c', long)]
    bytes: bool,
    files: Vec<String>,
}

/// Returns the numbers of lines, words, characters and bytes in `content`.
fn count(content: &[u8]) -> [usize; 4] {
    [
        content.split(|byte| *byte == b'\n').count() - 1,
        content.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).count(),
        content.utf8_chunks().map(|chunk| chunk.valid().chars().count()).sum(),
        content.len(),
    ]
}

#[async_trait]
impl Tool for Wc {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mut selected = [self.lines, self.words, self.chars, self.bytes];
        if !selected.contains(&true) {
            selected = [true, true, false, true];
        }
        let mut rows = Vec::new();
        let mut total = [0; 4];
        if self.files.is_empty() {
            rows.push((count(call.input), String::new()));
        }
        for typed in &self.files {
            let content = call.read(typed).await;
            let Some(counts) = call.ok_or_report(content).as_deref().map(count) else { continue };
            total = std::array::from_fn(|column| total[column] + counts[column]);
            rows.push((counts, format!(" {typed}")));
        }
        if self.files.len() > 1 {
            rows.push((total, " total".to_owned()));
        }
        let width =
            if self.files.len() <= 1 && selected.iter().filter(|is_selected| **is_selected).count() == 1 {
                1
            } else if self.files.is_empty() || self.files.iter().any(|typed| typed == "-") {
                WIDTH_FOR_PIPES
            } else {
                total[3].to_string().len()
            };
        for (counts, name) in rows {
            let shown = counts.iter().zip(selected).filter(|(_, is_selected)| *is_selected);
            let columns: Vec<String> = shown.map(|(count, _)| format!("{count:>width$}")).collect();
            call.print_line(columns.join(" ") + &name);
        }
        Ok(call.status(1))
    }
}
