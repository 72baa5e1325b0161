//! Follows the modes that a program turns on in the terminal, to turn off those that it leaves.

use std::collections::BTreeSet;

/// Application cursor keys, the alternate screens, mouse and focus reports, and bracketed paste.
const NORMALLY_OFF: [u16; 12] = [1, 47, 1047, 1049, 1000, 1002, 1003, 1004, 1006, 1015, 2004, 2026];
/// Line wrapping, and the cursor.
const NORMALLY_ON: [u16; 2] = [7, 25];
const LONGEST_SEQUENCE: usize = 64;
const ESCAPE: u8 = 0x1b;

#[derive(Default)]
pub struct Screen {
    changed: BTreeSet<u16>,
    /// The start of a sequence that the last chunk ended in.
    unfinished: Vec<u8>,
}

impl Screen {
    pub fn observe(&mut self, output: &[u8]) {
        let output = [&std::mem::take(&mut self.unfinished), output].concat();
        for start in memchr::memchr_iter(ESCAPE, &output) {
            let sequence = &output[start..output.len().min(start + LONGEST_SEQUENCE)];
            match sequence.iter().skip(2).position(u8::is_ascii_alphabetic) {
                Some(length) => self.note(&sequence[1..length + 2], sequence[length + 2]),
                None if sequence.len() < LONGEST_SEQUENCE => self.unfinished = sequence.to_vec(),
                None => {}
            }
        }
    }

    /// `ESC [ ? MODES h` turns modes on, and `l` off.
    fn note(&mut self, body: &[u8], action: u8) {
        let Some(modes) = body.strip_prefix(b"[?").filter(|_| b"hl".contains(&action)) else { return };
        for mode in String::from_utf8_lossy(modes).split(';').filter_map(|mode| mode.parse().ok()) {
            let usual: &[u16] = if action == b'h' { &NORMALLY_OFF } else { &NORMALLY_ON };
            if usual.contains(&mode) {
                self.changed.insert(mode);
            } else {
                self.changed.remove(&mode);
            }
        }
    }

    pub fn resets(&self) -> Vec<u8> {
        let reset =
            |mode: &u16| format!("\x1b[?{mode}{}", if NORMALLY_ON.contains(mode) { 'h' } else { 'l' });
        let colours = (!self.changed.is_empty()).then(|| "\x1b[m".to_owned());
        self.changed.iter().map(reset).chain(colours).collect::<String>().into_bytes()
    }
}
