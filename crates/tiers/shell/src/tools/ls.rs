//! The tool `ls`. It lists as the real one does into a pipe.

use std::cmp::Reverse;
use std::time::Duration;

use bashkit::async_trait;
use clap::Parser;
use gabion_base::Time;
use gabion_light::files::{FileInfo, FinalLink};
use rustix::fs::FileType;

use super::stat::{format_time, mode_letters};
use super::{Tool, ToolCall, ToolResult};

/// An older file is shown with its year, in the place of its time of day.
const HALF_A_YEAR: Duration = Duration::from_secs(31_556_952 / 2);
const BLOCK_SIZE: u64 = 4096;

/// List files
#[derive(Parser)]
#[command(name = "ls", args_override_self = true, disable_help_flag = true)]
pub struct Ls {
    #[arg(short, long)]
    all: bool,
    #[arg(short = 'A', long)]
    almost_all: bool,
    #[arg(short, long)]
    directory: bool,
    #[arg(short = 'F', long)]
    classify: bool,
    /// Put a slash after directories
    #[arg(short = 'p')]
    slash: bool,
    #[arg(short)]
    long: bool,
    #[arg(short, long)]
    human_readable: bool,
    #[arg(short, long)]
    reverse: bool,
    #[arg(short = 'R', long)]
    recursive: bool,
    #[arg(short = 'S', overrides_with = "by_time")]
    by_size: bool,
    #[arg(short = 't')]
    by_time: bool,
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    paths: Vec<String>,
}

struct Entry {
    name: String,
    /// The path from the working directory.
    path: String,
    info: FileInfo,
}

impl Ls {
    fn sort(&self, entries: &mut [Entry]) {
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        if self.by_size {
            entries.sort_by_key(|entry| Reverse(entry.info.size));
        } else if self.by_time {
            entries.sort_by_key(|entry| Reverse(entry.info.modified));
        }
        if self.reverse {
            entries.reverse();
        }
    }

    /// Returns the character that `-F` or `-p` puts after a name.
    fn suffix(&self, info: &FileInfo) -> &'static str {
        match info.kind {
            FileType::Directory if self.classify || self.slash => "/",
            FileType::Symlink if self.classify && !self.long => "@",
            FileType::RegularFile if self.classify && info.mode & 0o111 != 0 => "*",
            _ => "",
        }
    }

    fn format_size(&self, bytes: u64) -> String {
        if !self.human_readable || bytes < 1024 {
            return bytes.to_string();
        }
        let mut amount = bytes as f64 / 1024.0;
        let mut units = "KMGTPE";
        while amount.ceil() >= 1024.0 {
            amount /= 1024.0;
            units = &units[1..];
        }
        let tenths = (amount * 10.0).ceil() / 10.0;
        if tenths < 10.0 {
            format!("{tenths:.1}{}", &units[..1])
        } else {
            format!("{}{}", amount.ceil(), &units[..1])
        }
    }

    fn print(&self, call: &mut ToolCall<'_>, entries: &[Entry]) {
        let widest =
            |text: &dyn Fn(&FileInfo) -> String| entries.iter().map(|entry| text(&entry.info).len()).max();
        let links_width = widest(&|info| info.links.to_string()).unwrap_or(0);
        let size_width = widest(&|info| self.format_size(info.size)).unwrap_or(0);
        for Entry { name, path, info } in entries {
            let mut line = format!("{name}{}", self.suffix(info));
            if self.long {
                let is_recent =
                    info.modified <= Time::now() && Time::now().since(info.modified) < HALF_A_YEAR;
                let time = format_time(info.modified, if is_recent { "%b %e %H:%M" } else { "%b %e  %Y" });
                let mode = mode_letters(info);
                let user = &call.process.sandbox.config.user;
                let size = self.format_size(info.size);
                line = format!(
                    "{mode} {:>links_width$} {user} {user} {size:>size_width$} {time} {line}",
                    info.links
                );
                if let Ok(target) = call.on_file(path, |files, path| files.link_target(path)) {
                    let followed = call.on_file(path, |files, path| files.stat(path, FinalLink::Follow));
                    let mark = match followed {
                        Ok(info) if self.classify => self.suffix(&info),
                        _ => "",
                    };
                    line += &format!(" -> {}{mark}", target.display());
                }
            }
            call.print_line(line);
        }
    }

    fn entries_of(&self, call: &ToolCall<'_>, directory: &str) -> Result<Vec<Entry>, String> {
        let mut listed = call.on_file(directory, |files, path| files.list(path))?;
        if self.all {
            for name in [".", ".."] {
                listed.push((
                    name.into(),
                    call.on_file(directory, |files, path| files.stat(&path.join(name), FinalLink::Follow))?,
                ));
            }
        }
        let mut entries = Vec::new();
        for (name, info) in listed {
            let name = name.to_string_lossy().into_owned();
            if self.all || self.almost_all || !name.starts_with('.') {
                entries.push(Entry {
                    path: format!("{}/{name}", directory.trim_end_matches('/')),
                    name,
                    info,
                });
            }
        }
        self.sort(&mut entries);
        Ok(entries)
    }

    /// Returns the entry for an operand. A link to a directory stands for that directory, unless the options
    /// ask about the link itself.
    fn operand(&self, call: &ToolCall<'_>, typed: &str) -> Result<Entry, String> {
        let unfollowed = call.on_file(typed, |files, path| files.stat(path, FinalLink::NoFollow))?;
        let follows = !(self.directory || self.long || self.classify);
        let followed = call.on_file(typed, |files, path| files.stat(path, FinalLink::Follow));
        let info = followed.ok().filter(|info| follows && info.is_directory()).unwrap_or(unfollowed);
        Ok(Entry { name: typed.to_owned(), path: typed.to_owned(), info })
    }
}

#[async_trait]
impl Tool for Ls {
    const USAGE_STATUS: i32 = 2;

    async fn run(mut self, call: &mut ToolCall<'_>) -> ToolResult {
        if self.paths.is_empty() {
            self.paths.push(".".to_owned());
        }
        let mut operands = Vec::new();
        for typed in &self.paths {
            match self.operand(call, typed) {
                Ok(entry) => operands.push(entry),
                Err(message) => call.print_error(format!("cannot access {message}")),
            }
        }
        self.sort(&mut operands);
        let (directories, files): (Vec<Entry>, Vec<Entry>) =
            operands.into_iter().partition(|entry| entry.info.is_directory() && !self.directory);
        self.print(call, &files);

        let mut pending: Vec<String> = directories.into_iter().rev().map(|entry| entry.path).collect();
        while let Some(directory) = pending.pop() {
            let Some(entries) = call.ok_or_report(self.entries_of(call, &directory)) else { continue };
            if self.paths.len() > 1 || self.recursive {
                call.print_line(format!("{}{directory}:", if call.output.is_empty() { "" } else { "\n" }));
            }
            if self.long {
                let stored = entries.iter().filter(|entry| entry.info.kind != FileType::Symlink);
                let bytes: u64 = stored.map(|entry| entry.info.size.next_multiple_of(BLOCK_SIZE)).sum();
                call.print_line(format!(
                    "total {}",
                    self.format_size(if self.human_readable { bytes } else { bytes / 1024 })
                ));
            }
            self.print(call, &entries);
            for entry in entries.into_iter().rev() {
                if self.recursive && entry.info.is_directory() && entry.name != "." && entry.name != ".." {
                    pending.push(entry.path);
                }
            }
        }
        Ok(call.status(2))
    }
}
