//! Cuts text down to a size that suits a model.

use std::collections::VecDeque;

use gabion_base::text;

/// The most bytes of text that one reply holds.
pub const MAX_REPLY_SIZE: usize = 20_000;

/// Keeps the start and the end of a stream, where a command says what it does and how that went.
pub struct Excerpt {
    /// How many bytes are kept of the start, and how many of the end.
    half_size: usize,
    start: Vec<u8>,
    end: VecDeque<u8>,
    /// The length of all that was pushed, including what has been dropped.
    total_length: u64,
}

/// Escapes whatever could drive a terminal, or hide text from a person who reads along with the model. Newlines and tabs stay.
pub fn escape_for_model(bytes: &[u8]) -> String {
    let escape_piece = |piece: &[u8]| match piece.split_last() {
        Some((b'\n', line)) => text::escape(line.strip_suffix(b"\r").unwrap_or(line)) + "\n",
        Some((b'\t', cell)) => text::escape(cell) + "\t",
        _ => text::escape(piece),
    };
    bytes.split_inclusive(|byte| b"\n\t".contains(byte)).map(escape_piece).collect()
}

impl Excerpt {
    pub fn new(max_size: usize) -> Self {
        Self { half_size: max_size / 2, start: Vec::new(), end: VecDeque::new(), total_length: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.half_size - self.start.len()));
        self.start.extend(first);
        self.end.extend(&rest[rest.len().saturating_sub(self.half_size)..]);
        self.end.drain(..self.end.len().saturating_sub(self.half_size));
        self.total_length += bytes.len() as u64;
    }

    /// Returns the escaped text. If it has to be cut, a note in the middle says so, and gives `advice` on how to get the rest.
    pub fn into_text(mut self, advice: &str) -> String {
        let is_whole = self.total_length == (self.start.len() + self.end.len()) as u64;
        if is_whole {
            self.start.extend(self.end.drain(..));
        }
        let start = escape_for_model(&self.start);
        let end = escape_for_model(self.end.make_contiguous());
        // Escaping makes text longer, so even a stream that was kept whole may have to be cut.
        if is_whole && start.len() <= 2 * self.half_size {
            return start;
        }
        let end = if is_whole { &start } else { &end };
        format!(
            "{}\n[cut: only the start and the end of {} bytes are shown; {advice}]\n{}",
            &start[..start.floor_char_boundary(self.half_size)],
            self.total_length,
            &end[end.ceil_char_boundary(end.len().saturating_sub(self.half_size))..]
        )
    }
}

/// Escapes `text`, and cuts its middle out if it is too long for one reply.
pub fn shorten(text: &str, advice: &str) -> String {
    let mut excerpt = Excerpt::new(MAX_REPLY_SIZE);
    excerpt.push(text.as_bytes());
    excerpt.into_text(advice)
}

/// Returns as many lines as fit in a reply, from the one numbered `first`, counting from 1. They are not escaped, so that the
/// model can quote them in an edit.
pub fn page(content: &str, first: usize, max_lines: usize) -> String {
    let total = content.split_inclusive('\n').count();
    let mut shown = String::new();
    let mut next = first;
    for line in content.split_inclusive('\n').skip(first - 1).take(max_lines) {
        if shown.len() + line.len() > MAX_REPLY_SIZE {
            if shown.is_empty() {
                let start = &line[..line.floor_char_boundary(MAX_REPLY_SIZE)];
                return format!(
                    "{start}\n[cut: line {next} of {total} has {} bytes; see the rest with run_command]",
                    line.len()
                );
            }
            break;
        }
        shown += line;
        next += 1;
    }
    if first > total.max(1) {
        format!("[the file has only {}]", text::count(total, "line"))
    } else if next <= total {
        format!("{shown}[cut: lines {first} to {} of {total}; go on with offset {next}]", next - 1)
    } else {
        shown
    }
}
