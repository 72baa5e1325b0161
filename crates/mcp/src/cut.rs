//! Text in the size that suits a model.

use std::collections::VecDeque;

use gabion_base::text;

/// In bytes, for one reply.
pub const ROOM: usize = 20_000;

/// Keeps the start and the end of a stream, where a command says what it does and how that went.
pub struct Ends {
    half: usize,
    start: Vec<u8>,
    end: VecDeque<u8>,
    length: u64,
}

/// Lines and tabs stay. What could drive a terminal, or hide text from whoever reads over the model's shoulder, is escaped.
pub fn harmless(bytes: &[u8]) -> String {
    let piece = |piece: &[u8]| match piece.split_last() {
        Some((b'\n', line)) => text::escape(line.strip_suffix(b"\r").unwrap_or(line)) + "\n",
        Some((b'\t', cell)) => text::escape(cell) + "\t",
        _ => text::escape(piece),
    };
    bytes.split_inclusive(|byte| b"\n\t".contains(byte)).map(piece).collect()
}

impl Ends {
    pub fn new(room: usize) -> Self {
        Self { half: room / 2, start: Vec::new(), end: VecDeque::new(), length: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.half - self.start.len()));
        self.start.extend(first);
        self.end.extend(&rest[rest.len().saturating_sub(self.half)..]);
        self.end.drain(..self.end.len().saturating_sub(self.half));
        self.length += bytes.len() as u64;
    }

    /// `advice` says how to get the rest.
    pub fn into_text(mut self, advice: &str) -> String {
        let is_whole = self.length == (self.start.len() + self.end.len()) as u64;
        if is_whole {
            self.start.extend(self.end.drain(..));
        }
        // Escapes make it longer.
        let (start, end) = (harmless(&self.start), harmless(self.end.make_contiguous()));
        if is_whole && start.len() <= 2 * self.half {
            return start;
        }
        let end = if is_whole { &start } else { &end };
        format!(
            "{}\n[cut: only the start and the end of {} bytes are shown; {advice}]\n{}",
            &start[..start.floor_char_boundary(self.half)],
            self.length,
            &end[end.ceil_char_boundary(end.len().saturating_sub(self.half))..]
        )
    }
}

pub fn shorten(text: &str, advice: &str) -> String {
    let mut ends = Ends::new(ROOM);
    ends.push(text.as_bytes());
    ends.into_text(advice)
}

/// Exact lines from the one numbered `first`, so that they can be quoted in an edit.
pub fn page(content: &str, first: usize, most: usize) -> String {
    let (mut shown, mut next, total) = (String::new(), first, content.split_inclusive('\n').count());
    for line in content.split_inclusive('\n').skip(first - 1).take(most) {
        if shown.len() + line.len() > ROOM {
            if shown.is_empty() {
                let start = &line[..line.floor_char_boundary(ROOM)];
                return format!(
                    "{start}\n[cut: line {next} of {total} has {} bytes; see the rest with run_command]",
                    line.len()
                );
            }
            break;
        }
        (shown, next) = (shown + line, next + 1);
    }
    match next {
        _ if first > total.max(1) => format!("[the file has only {}]", text::count(total, "line")),
        _ if next <= total => {
            format!("{shown}[cut: lines {first} to {} of {total}; go on with offset {next}]", next - 1)
        }
        _ => shown,
    }
}
