//! Splits a terminal's stream into text and whole escape sequences.
//!
//! What comes out is well formed, so the user's terminal cannot parse it differently than this module did. A sequence that
//! is cut short or too long is dropped, as are the one-byte forms of escapes, and broken UTF-8 is replaced.

pub const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
/// Asks the terminal to type its answerback message.
const ENQUIRY: u8 = 0x05;
/// CAN and SUB, which both end a sequence. Some terminals also take the first for the start of a ZMODEM file transfer.
const CANCELS: [u8; 2] = [0x18, 0x1a];
const MAX_CONTROL_LENGTH: usize = 256;
/// This leaves room for what a program copies to the clipboard.
const MAX_COMMAND_LENGTH: usize = 1 << 20;

/// A run of text, or one whole escape sequence.
#[derive(Clone, Copy)]
pub enum Token<'a> {
    /// Printable characters, and controls such as a line break.
    Text(&'a [u8]),
    /// What follows `ESC` in a short sequence, such as `(B`.
    Escape(&'a [u8]),
    /// A control sequence (CSI): what follows `ESC [`, such as `?25h`.
    Control(&'a str),
    /// An operating system command (OSC): what follows `ESC ]`, such as `0;title`, and the terminator that it had.
    Command(&'a str, &'static str),
}

/// What the tokenizer is in the middle of.
#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    Control,
    Command,
    /// A string for the terminal itself, which may be a query, a file transfer, or a sequence for tmux to pass on.
    Dropped,
}

#[derive(Default)]
pub struct Tokenizer {
    state: State,
    /// The unfinished sequence, or the start of a character.
    pending: Vec<u8>,
}

impl Tokenizer {
    /// Calls `emit` for each token that `bytes` completes. An unfinished one waits for the next call.
    pub fn feed(&mut self, mut bytes: &[u8], emit: &mut impl FnMut(Token<'_>)) {
        while !bytes.is_empty() {
            if self.state == State::Text {
                let (text, rest) = bytes.split_at(memchr::memchr(ESCAPE, bytes).unwrap_or(bytes.len()));
                self.feed_text(text, emit);
                bytes = rest;
            }
            if let Some(byte) = bytes.split_off_first() {
                self.feed_sequence_byte(*byte, emit);
            }
        }
    }

    /// Emits text that has no `ESC` in it, without the characters that a terminal must not get.
    fn feed_text(&mut self, bytes: &[u8], emit: &mut impl FnMut(Token<'_>)) {
        let whole = [&std::mem::take(&mut self.pending), bytes].concat();
        let is_dropped = |character: char| {
            ('\u{80}'..='\u{9f}').contains(&character)
                || [ENQUIRY, CANCELS[0], CANCELS[1]].map(char::from).contains(&character)
        };
        let mut chunks = whole.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            for part in chunk.valid().split(is_dropped) {
                emit(Token::Text(part.as_bytes()));
            }
            match std::str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                // The rest of this character may come with the next call.
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.pending = chunk.invalid().to_vec()
                }
                Err(_) => emit(Token::Text("\u{fffd}".as_bytes())),
            }
        }
    }

    /// Takes the next byte of an escape sequence, or the `ESC` that starts one.
    fn feed_sequence_byte(&mut self, byte: u8, emit: &mut impl FnMut(Token<'_>)) {
        let next = match (self.state, byte) {
            // `ESC \` ends a string too, and is then dropped as a sequence of its own.
            (State::Command, BELL | ESCAPE) => {
                if let Ok(command) = std::str::from_utf8(&self.pending)
                    && !command.contains(char::is_control)
                {
                    emit(Token::Command(command, if byte == BELL { "\x07" } else { "\x1b\\" }));
                }
                if byte == BELL { State::Text } else { State::Escape }
            }
            (_, ESCAPE) => State::Escape,
            _ if CANCELS.contains(&byte) => State::Text,
            (State::Command, _) if self.pending.len() < MAX_COMMAND_LENGTH => {
                self.pending.push(byte);
                return;
            }
            (State::Dropped, BELL) => State::Text,
            (State::Command | State::Dropped, _) => State::Dropped,
            // A terminal obeys a control character in the middle of a sequence, and then goes on with the sequence.
            (_, b'\x07'..=b'\r') => {
                emit(Token::Text(&[byte]));
                return;
            }
            (State::Escape, b'[') if self.pending.is_empty() => State::Control,
            (State::Escape, b']') if self.pending.is_empty() => State::Command,
            (State::Escape, b'P' | b'X' | b'^' | b'_' | b'k') if self.pending.is_empty() => State::Dropped,
            (State::Escape, b' '..=b'/') | (State::Control, b' '..=b'?')
                if self.pending.len() < MAX_CONTROL_LENGTH =>
            {
                self.pending.push(byte);
                return;
            }
            (State::Escape, b'0'..=b'~') => {
                self.pending.push(byte);
                emit(Token::Escape(&self.pending));
                State::Text
            }
            (State::Control, b'@'..=b'~') => {
                self.pending.push(byte);
                emit(Token::Control(&String::from_utf8_lossy(&self.pending)));
                State::Text
            }
            _ => State::Text,
        };
        self.state = next;
        self.pending.clear();
    }
}
