//! Decides which of a program's escape sequences reach the user's terminal, and undoes what it leaves changed.
//!
//! A terminal can be told to read and set the clipboard, to move files, and to type back text that the program chose. So only
//! the sequences that are known to draw, to set up the keyboard and the mouse, or to ask for numbers get through.

mod escapes;

use std::collections::{BTreeMap, BTreeSet};

use escapes::{ESCAPE, Token, Tokenizer};

/// The private modes that a terminal starts with off: cursor keys, reverse video, the origin, blinking, reverse wrapping, the
/// keypad, side margins, the alternate screens, mouse and focus reports, bracketed paste, synchronized output, and reports of
/// the theme and the size.
const MODES_NORMALLY_OFF: [u16; 23] = [
    1, 5, 6, 9, 12, 45, 47, 66, 69, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 1047, 1049, 2004, 2026,
    2031, 2048,
];
/// The private modes that a terminal starts with on: line wrapping, and the visible cursor.
const MODES_NORMALLY_ON: [u16; 2] = [7, 25];
/// The private modes that are not reset: the mouse wheel, the meta key, the saved cursor and grapheme clusters. Terminals
/// differ in how these start, and none of them hides anything.
const MODES_LEFT_AS_SET: [u16; 6] = [1007, 1034, 1036, 1039, 1048, 2027];
/// The window operations that report a size in numbers, or save and restore the title.
const WINDOW_OPERATIONS: [&str; 5] = ["14", "16", "18", "22", "23"];
const LINK_SCHEMES: [&str; 4] = ["http://", "https://", "file://", "mailto:"];

/// What a program can leave changed, apart from modes. They are undone in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Keyboard,
    ModifiedKeys,
    Keypad,
    Insertion,
    Margins,
    Characters,
    Style,
    Link,
    Palette,
    Foreground,
    Background,
    CursorColour,
    CursorShape,
    /// The cursor may stand above text that the program drew, which would then look like a part of Gabion's next lines.
    CursorPosition,
}

impl Change {
    fn reset_sequence(self) -> &'static str {
        match self {
            Self::Keyboard => "\x1b[<99u\x1b[=0u",
            Self::ModifiedKeys => "\x1b[>4m",
            Self::Keypad => "\x1b>",
            Self::Insertion => "\x1b[4l",
            // Setting the margins moves the cursor.
            Self::Margins => "\x1b7\x1b[r\x1b8",
            Self::Characters => "\x0f\x1b(B",
            Self::Style => "\x1b[m",
            Self::Link => "\x1b]8;;\x1b\\",
            Self::Palette => "\x1b]104\x1b\\",
            Self::Foreground => "\x1b]110\x1b\\",
            Self::Background => "\x1b]111\x1b\\",
            Self::CursorColour => "\x1b]112\x1b\\",
            Self::CursorShape => "\x1b[0 q",
            Self::CursorPosition => "\x1b[J",
        }
    }
}

/// Filters one program's output on its way to the terminal.
#[derive(Default)]
pub struct ScreenFilter {
    tokenizer: Tokenizer,
    state: ScreenState,
}

/// What the program has changed in the terminal so far.
#[derive(Default)]
struct ScreenState {
    may_copy: bool,
    /// The private modes that are not as they usually are, each with whether it is on.
    modes: BTreeMap<u16, bool>,
    changes: BTreeSet<Change>,
    /// A saved cursor has a style and a character set of its own, which come back with it.
    has_saved_cursor: bool,
}

impl ScreenFilter {
    /// Lets the program set the clipboard. It can never read it.
    pub fn allow_copying(&mut self) {
        self.state.may_copy = true;
    }

    /// Returns the part of `output` that may be written to the terminal. An unfinished sequence waits for the next call.
    pub fn filter(&mut self, output: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(output.len());
        self.tokenizer.feed(output, &mut |token| self.state.pass(token, &mut passed));
        passed
    }

    /// Returns the sequences that put the terminal back as the program found it, so that nothing conceals or fakes what
    /// Gabion says next.
    pub fn resets(&self) -> Vec<u8> {
        let mut resets = String::new();
        for (mode, is_on) in &self.state.modes {
            resets += &format!("\x1b[?{mode}{}", if *is_on { 'l' } else { 'h' });
        }
        let mut changes = self.state.changes.clone();
        if self.state.has_saved_cursor {
            changes.extend([Change::Characters, Change::Style]);
        }
        resets.extend(changes.into_iter().map(Change::reset_sequence));
        resets.into_bytes()
    }
}

impl ScreenState {
    /// Appends the token to `out` if it is allowed, and records what it changes.
    fn pass(&mut self, token: Token<'_>, out: &mut Vec<u8>) {
        const SHIFT_OUT: u8 = 0x0e;
        match token {
            Token::Text(text) => {
                if text.contains(&SHIFT_OUT) {
                    self.changes.insert(Change::Characters);
                }
                out.extend(text);
            }
            Token::Escape(sequence) => {
                let is_allowed = self.track_escape(sequence);
                if is_allowed {
                    out.push(ESCAPE);
                    out.extend(sequence);
                }
            }
            Token::Control(sequence) if sequence.starts_with('?') && sequence.ends_with(['h', 'l']) => {
                self.set_modes(sequence, out);
            }
            Token::Control(sequence) => {
                let is_allowed = self.track_control(sequence);
                if is_allowed {
                    out.extend(format!("\x1b[{sequence}").bytes());
                }
            }
            Token::Command(command, terminator) => {
                let is_allowed = self.track_command(command);
                if is_allowed {
                    out.extend(format!("\x1b]{command}{terminator}").bytes());
                }
            }
        }
    }

    fn set_changed(&mut self, change: Change, is_changed: bool) {
        if is_changed {
            self.changes.insert(change);
        } else {
            self.changes.remove(&change);
        }
    }

    /// Records what a short escape sequence changes, and returns whether it is allowed.
    fn track_escape(&mut self, sequence: &[u8]) -> bool {
        match sequence {
            b"D" | b"E" | b"H" | b"c" | [b')', _] => {}
            b"7" => self.has_saved_cursor = true,
            b"8" | b"M" => self.set_changed(Change::CursorPosition, true),
            b"=" | b">" => self.set_changed(Change::Keypad, sequence == b"="),
            [b'(', set] if *set != b'B' => self.set_changed(Change::Characters, true),
            b"(B" => {}
            _ => return false,
        }
        true
    }

    /// Passes on `? MODES h`, which turns private modes on, or `? MODES l`, which turns them off. Unknown modes are left out.
    fn set_modes(&mut self, sequence: &str, out: &mut Vec<u8>) {
        let (list, action) = sequence[1..].split_at(sequence.len() - 2);
        let is_on = action == "h";
        let mut known = Vec::new();
        for mode in list.split(';').filter_map(|mode| mode.parse::<u16>().ok()) {
            let is_normally_on = MODES_NORMALLY_ON.contains(&mode);
            if !is_normally_on && !MODES_NORMALLY_OFF.contains(&mode) && !MODES_LEFT_AS_SET.contains(&mode) {
                continue;
            }
            if is_on == is_normally_on || MODES_LEFT_AS_SET.contains(&mode) {
                self.modes.remove(&mode);
            } else {
                self.modes.insert(mode, is_on);
            }
            self.has_saved_cursor |= [1048, 1049].contains(&mode);
            known.push(mode.to_string());
        }
        if !known.is_empty() {
            out.extend(format!("\x1b[?{}{action}", known.join(";")).bytes());
        }
    }

    /// Records what a control sequence changes, and returns whether it is allowed.
    ///
    /// A control sequence has an optional prefix, numbers, and then the characters that name its function.
    fn track_control(&mut self, sequence: &str) -> bool {
        let (prefix, rest) = sequence.split_at(usize::from(sequence.starts_with(['<', '=', '>', '?'])));
        let function =
            rest.trim_start_matches(|character: char| character.is_ascii_digit() || ";:".contains(character));
        let numbers = &rest[..rest.len() - function.len()];
        let is_default = ["", "0", "00"].contains(&numbers);
        match (prefix, function) {
            // These insert, erase, scroll, or move the cursor no higher.
            (
                "",
                "@" | "B" | "C" | "D" | "E" | "G" | "I" | "J" | "K" | "L" | "M" | "P" | "S" | "T" | "X" | "Z",
            ) => {}
            ("", "`" | "a" | "b" | "e" | "g" | "!p") | ("?", "J" | "K") => {}
            ("", "A" | "F" | "H" | "d" | "f" | "u") => self.set_changed(Change::CursorPosition, true),
            // The terminal answers these with numbers, or with its own name.
            ("" | ">" | "=", "c") | ("" | "?", "n" | "$p") | ("?", "u" | "m") | (">", "q") => {}
            ("", "t") => return WINDOW_OPERATIONS.contains(&numbers.split(';').next().unwrap_or_default()),
            ("", "s") => self.has_saved_cursor = true,
            ("", "m") => self.set_changed(Change::Style, !is_default),
            ("", "r") => self.changes.extend([Change::Margins, Change::CursorPosition]),
            ("", " q") => self.set_changed(Change::CursorShape, !is_default),
            ("", "h" | "l") if numbers == "4" => self.set_changed(Change::Insertion, function == "h"),
            (">", "m") if numbers.starts_with('4') => self.set_changed(Change::ModifiedKeys, true),
            (">" | "=", "u") => self.set_changed(Change::Keyboard, true),
            ("<", "u") => {}
            _ => return false,
        }
        true
    }

    /// Records what an operating system command changes, and returns whether it is allowed.
    fn track_command(&mut self, command: &str) -> bool {
        let (number, rest) = command.split_once(';').unwrap_or((command, ""));
        let (first, second) = rest.split_once(';').unwrap_or((rest, ""));
        match number {
            // The title can be set, and never read back.
            "0" | "1" | "2" | "104" | "110" | "111" | "112" => {}
            "4" if second == "?" => return first.parse::<u8>().is_ok(),
            "10" | "11" | "12" if rest == "?" => {}
            "4" if !rest.contains('?') => self.set_changed(Change::Palette, true),
            "10" if second.is_empty() => self.set_changed(Change::Foreground, true),
            "11" if second.is_empty() => self.set_changed(Change::Background, true),
            "12" if second.is_empty() => self.set_changed(Change::CursorColour, true),
            "8" if second.is_empty() || LINK_SCHEMES.iter().any(|scheme| second.starts_with(scheme)) => {
                self.set_changed(Change::Link, !second.is_empty());
            }
            // This is a notification or a progress bar. With other numbers, some terminals run programs or report variables.
            "9" => {
                return first == "4"
                    || !rest.trim_start().starts_with(|character: char| character.is_ascii_digit());
            }
            "777" => return first == "notify",
            // Anything but base64 asks for the clipboard's content.
            "52" => {
                return self.may_copy
                    && second.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte));
            }
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result must be the same however the output is cut into chunks.
    fn filtered(output: &[u8]) -> String {
        let mut screen = ScreenFilter::default();
        let bytewise: Vec<u8> = output.iter().flat_map(|byte| screen.filter(&[*byte])).collect();
        assert_eq!(bytewise, ScreenFilter::default().filter(output));
        String::from_utf8(bytewise).unwrap()
    }

    #[test]
    fn what_draws_passes_unchanged() {
        let output = "\x1b[?1049h\x1b[2J\x1b[;5H\x1b[38:2::1:2:3mgrüß 日本\x1b(0q\x1b(B\x1b[m\r\n\x1b]0;title\x07\x1b[6n\x1b[>1u\
            \x1b]8;;https://a.test\x1b\\link\x1b]8;;\x1b\\\x1b]11;?\x1b\\\x1b[5 q\x1b[?2026$p\x1b[?1049l";
        assert_eq!(filtered(output.as_bytes()), output);
    }

    #[test]
    fn what_reaches_beyond_the_screen_is_dropped() {
        let sequences = [
            "\x1b]52;c;YQ==\x07",
            "\x1b]52;c;?\x1b\\",
            "\x1b]052;c;?\x07",
            "\x1b]5522;type=read\x1b\\",
            "\x1b]5113;ac=send\x1b\\",
            "\x1b]1337;File=name=YQ==:YQ==\x07",
            "\x1b_Gt=f;L2V0Yw==\x1b\\",
            "\x1b[21t",
            "\x1b[5i",
            "\x1bP$qm\x1b\\",
            "\x1bP+q4142\x1b\\",
            "\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\",
            "\x1b]50;?\x07",
            "\x1b]9;7;calc\x07",
            "\x1b]8;;ssh://a.test\x07",
            "\x1b[?2l",
            "\x1b%@",
            "\x1b[1;1;1;1;1;1*y",
            "\x1b]0;a\u{9c}\u{9d}52;c;?\x07",
            "\x1b[?5522h",
            "\x1b[2h",
            "\x05",
            "\x18",
            "\x1bktitle\x1b\\",
        ];
        for sequence in sequences {
            assert_eq!(filtered(format!("a{sequence}b").as_bytes()), "ab", "{sequence:?}");
        }
        assert_eq!(filtered(b"\x9d52;c;?\x07\xc2\x9d"), "\u{fffd}52;c;?\x07");
        assert_eq!(filtered(b"\xc2\x1b[5i\x9d"), "\u{fffd}");
    }
}
