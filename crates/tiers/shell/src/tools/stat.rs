//! The tool `stat`, which needs a format.

use bashkit::async_trait;
use clap::Parser;
use gabion_base::Time;
use gabion_light::files::{FileInfo, FinalLink};
use rustix::fs::FileType;

use super::{Tool, ToolCall, ToolResult};

/// Describe files
#[derive(Parser)]
#[command(name = "stat", args_override_self = true)]
pub struct Stat {
    /// With %a, %A, %F, %h, %n, %s, %y and %Y
    #[arg(short = 'c', long, allow_hyphen_values = true)]
    format: String,
    #[arg(short = 'L', long)]
    dereference: bool,
    #[arg(required = true)]
    files: Vec<String>,
}

/// Returns a file's type and permissions in the form `drwxr-xr-x`.
pub fn mode_letters(info: &FileInfo) -> String {
    let mut letters = String::from(match info.kind {
        FileType::Directory => 'd',
        FileType::Symlink => 'l',
        FileType::RegularFile => '-',
        _ => 'c',
    });
    for (index, letter) in "rwxrwxrwx".chars().enumerate() {
        letters.push(if info.mode & (0o400 >> index) == 0 { '-' } else { letter });
    }
    letters
}

/// Formats a time in UTC, because the sandbox has no time zones.
pub fn format_time(time: Time, format: &str) -> String {
    jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default().strftime(format).to_string()
}

/// Returns the value of the format's field `%letter`, or `None` if there is no such field.
fn field(letter: char, name: &str, info: &FileInfo) -> Option<String> {
    Some(match letter {
        '%' => "%".to_owned(),
        'a' => format!("{:o}", info.mode),
        'A' => mode_letters(info),
        'F' => match info.kind {
            FileType::Directory => "directory",
            FileType::Symlink => "symbolic link",
            FileType::RegularFile if info.size == 0 => "regular empty file",
            FileType::RegularFile => "regular file",
            _ => "character special file",
        }
        .to_owned(),
        'h' => info.links.to_string(),
        'n' => name.to_owned(),
        's' => info.size.to_string(),
        'y' => format_time(info.modified, "%F %T.%9f +0000"),
        'Y' => format_time(info.modified, "%s"),
        _ => return None,
    })
}

#[async_trait]
impl Tool for Stat {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let final_link = if self.dereference { FinalLink::Follow } else { FinalLink::NoFollow };
        for typed in &self.files {
            let Some(info) =
                call.ok_or_report(call.on_file(typed, |files, path| files.stat(path, final_link)))
            else {
                continue;
            };
            let mut line = String::new();
            let mut letters = self.format.chars();
            while let Some(letter) = letters.next() {
                if letter == '%' {
                    let field = letters.next().and_then(|letter| field(letter, typed, &info));
                    line +=
                        &field.ok_or((1, "its --help lists the fields that a format can have".to_owned()))?;
                } else {
                    line.push(letter);
                }
            }
            call.print_line(line);
        }
        Ok(call.status(1))
    }
}
