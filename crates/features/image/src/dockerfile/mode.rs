//! Parses the value of `--chmod`, which is a mode as `chmod(1)` takes it.

use gabion_base::{Error, Result, text};

/// Returns what `chmod` would make of `mode`, given an octal number or clauses such as `u+x,go=r`.
pub fn parse_mode(written: &str, mode: u32, is_directory: bool) -> Result<u32> {
    let parsed = if written.starts_with(|first: char| first.is_ascii_digit()) {
        u32::from_str_radix(written, 8).ok().filter(|mode| *mode <= 0o7777)
    } else {
        apply_clauses(written, mode, is_directory)
    };
    parsed.ok_or_else(|| {
        Error::new(format!("`{}` is not a mode", text::escape(written))).fix("write it as 755 or u+x")
    })
}

fn apply_clauses(clauses: &str, mut mode: u32, is_directory: bool) -> Option<u32> {
    for clause in clauses.split(',') {
        let (classes, rest) = clause.split_at(clause.find(['+', '-', '='])?);
        let (operator, permissions) = rest.split_at(1);
        let affected = class_bits(if classes.is_empty() { "a" } else { classes })?;
        let is_searchable = is_directory || mode & 0o111 != 0;
        let bits = affected & permission_bits(permissions, is_searchable)?;
        mode = match operator {
            "+" => mode | bits,
            "-" => mode & !bits,
            _ => (mode & !affected) | bits,
        };
    }
    Some(mode)
}

/// Returns all of the bits that belong to the classes of users with these letters.
fn class_bits(letters: &str) -> Option<u32> {
    let mut bits = 0;
    for letter in letters.chars() {
        bits |= match letter {
            'u' => 0o4700,
            'g' => 0o2070,
            'o' => 0o1007,
            'a' => 0o7777,
            _ => return None,
        };
    }
    Some(bits)
}

/// Returns the bits of the permissions with these letters, for every class. `X` counts only for what `is_searchable`:
/// a directory, or a file that someone may already execute.
fn permission_bits(letters: &str, is_searchable: bool) -> Option<u32> {
    let mut bits = 0;
    for letter in letters.chars() {
        bits |= match letter {
            'r' => 0o444,
            'w' => 0o222,
            'x' => 0o111,
            'X' if is_searchable => 0o111,
            'X' => 0,
            's' => 0o6000,
            't' => 0o1000,
            _ => return None,
        };
    }
    Some(bits)
}
