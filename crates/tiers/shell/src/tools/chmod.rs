//! The tool `chmod`, and the parser of the modes that it and `mkdir` take.

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::FinalLink;
use rustix::fs::FileType;

use super::{Tool, ToolCall, ToolResult};

const UMASK: u32 = 0o022;

/// Change the modes of files
#[derive(Parser)]
#[command(name = "chmod", args_override_self = true)]
pub struct Chmod {
    #[arg(short = 'R', long)]
    recursive: bool,
    #[arg(allow_hyphen_values = true)]
    mode: String,
    #[arg(required = true)]
    files: Vec<String>,
}

/// Returns `mode` after the change `typed`, which is in octal or in a form such as `u+x,go-w`.
pub fn changed_mode(typed: &str, mut mode: u32, is_directory: bool) -> Result<u32, String> {
    let invalid = || format!("the mode '{typed}' is invalid, or has a set-id or sticky bit");
    if typed.starts_with(|first: char| first.is_ascii_digit()) {
        return u32::from_str_radix(typed, 8).ok().filter(|mode| *mode <= 0o777).ok_or_else(invalid);
    }
    for clause in typed.split(',') {
        let (letters, mut actions) = clause.split_at(clause.find(['+', '-', '=']).ok_or_else(invalid)?);
        let mut classes = 0;
        for letter in letters.chars() {
            classes |= match letter {
                'u' => 0o700,
                'g' => 0o070,
                'o' => 0o007,
                'a' => 0o777,
                _ => return Err(invalid()),
            };
        }
        // A clause that names nobody applies to everyone, but sets no bit that the umask has.
        let cleared = if letters.is_empty() { 0o777 } else { classes };
        let changed = if letters.is_empty() { 0o777 & !UMASK } else { classes };
        while let Some((operator, rest)) = actions.split_at_checked(1) {
            let (rights, later) = rest.split_at(rest.find(['+', '-', '=']).unwrap_or(rest.len()));
            let mut bits = 0;
            for right in rights.chars() {
                bits |= match right {
                    'r' => 4,
                    'w' => 2,
                    'x' => 1,
                    'X' => u32::from(is_directory || mode & 0o111 != 0),
                    'u' => mode >> 6 & 7,
                    'g' => mode >> 3 & 7,
                    'o' => mode & 7,
                    _ => return Err(invalid()),
                };
            }
            let bits = (bits * 0o111) & changed;
            mode = match operator {
                "+" => mode | bits,
                "-" => mode & !bits,
                _ => (mode & !cleared) | bits,
            };
            actions = later;
        }
    }
    Ok(mode)
}

#[async_trait]
impl Tool for Chmod {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mut pending = self.files;
        while let Some(typed) = pending.pop() {
            let Some(info) =
                call.ok_or_report(call.on_file(&typed, |files, path| files.stat(path, FinalLink::Follow)))
            else {
                continue;
            };
            let mode =
                changed_mode(&self.mode, info.mode, info.is_directory()).map_err(|message| (1, message))?;
            call.ok_or_report(call.on_file(&typed, |files, path| files.set_mode(path, mode)));
            if self.recursive && info.is_directory() {
                let entries = call.ok_or_report(call.on_file(&typed, |files, path| files.list(path)));
                for (name, info) in entries.unwrap_or_default() {
                    if info.kind != FileType::Symlink {
                        pending.push(format!("{typed}/{}", name.to_string_lossy()));
                    }
                }
            }
        }
        Ok(call.status(1))
    }
}
