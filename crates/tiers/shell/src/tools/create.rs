//! The tools `mkdir` and `mktemp`.

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::{FinalLink, OFlags};

use super::chmod::changed_mode;
use super::{Tool, ToolCall, ToolResult};

/// Make directories
#[derive(Parser)]
#[command(name = "mkdir", args_override_self = true)]
pub struct Mkdir {
    #[arg(short, long)]
    parents: bool,
    #[arg(short, long)]
    mode: Option<String>,
    #[arg(short, long)]
    verbose: bool,
    #[arg(required = true)]
    directories: Vec<String>,
}

impl Mkdir {
    fn make(&self, call: &mut ToolCall<'_>, typed: &str, mode: Option<u32>) -> Result<(), String> {
        let existing = call.on_file(typed, |files, path| files.stat(path, FinalLink::Follow));
        if self.parents && existing.is_ok_and(|info| info.is_directory()) {
            return Ok(());
        }
        call.on_file(typed, |files, path| {
            files.make_directory(path)?;
            if let Some(mode) = mode {
                files.set_mode(path, mode)?;
            }
            Ok(())
        })?;
        if self.verbose {
            call.print_line(format!("mkdir: created directory '{typed}'"));
        }
        Ok(())
    }

    fn make_with_parents(
        &self,
        call: &mut ToolCall<'_>,
        typed: &str,
        mode: Option<u32>,
    ) -> Result<(), String> {
        for (end, _) in typed.trim_end_matches('/').match_indices('/') {
            if self.parents && end > 0 {
                self.make(call, &typed[..end], None)?;
            }
        }
        self.make(call, typed, mode)
    }
}

#[async_trait]
impl Tool for Mkdir {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mode = self.mode.as_ref().map(|typed| changed_mode(typed, 0o777, true));
        let mode = mode.transpose().map_err(|message| (1, message))?;
        for typed in &self.directories {
            let result = self.make_with_parents(call, typed, mode);
            call.ok_or_report(result.map_err(|message| format!("cannot create directory {message}")));
        }
        Ok(call.status(1))
    }
}

/// Make a file or a directory with a new name
#[derive(Parser)]
#[command(name = "mktemp", args_override_self = true)]
pub struct Mktemp {
    #[arg(short, long)]
    directory: bool,
    #[arg(short = 'u', long)]
    dry_run: bool,
    #[arg(short, long)]
    quiet: bool,
    #[arg(long, default_value = "")]
    suffix: String,
    /// Make it in this directory
    #[arg(short)]
    parent: Option<String>,
    /// Make it in the temporary directory
    #[arg(short)]
    temporary: bool,
    template: Option<String>,
}

#[async_trait]
impl Tool for Mktemp {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let template = self.template.as_deref().unwrap_or("tmp.XXXXXXXXXX");
        let (with_marks, ending) = template.split_at(template.rfind('X').map_or(0, |last| last + 1));
        let stem = with_marks.trim_end_matches('X');
        if with_marks.len() - stem.len() < 3 {
            return Err((1, format!("too few X's in template '{template}'")));
        }
        let random: String = (stem.len()..with_marks.len()).map(|_| fastrand::alphanumeric()).collect();
        let mut typed = format!("{stem}{random}{ending}{}", self.suffix);
        let parent = match &self.parent {
            Some(parent) => Some(parent.as_str()),
            None if self.temporary || self.template.is_none() => {
                Some(call.tmpdir.filter(|directory| !directory.is_empty()).unwrap_or("/tmp"))
            }
            None => None,
        };
        if let Some(parent) = parent {
            typed = format!("{}/{typed}", parent.trim_end_matches('/'));
        }
        let result = call.on_file(&typed, |files, path| {
            if self.dry_run {
                return Ok(());
            }
            if self.directory {
                files.make_directory(path)?;
            } else {
                files.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            }
            files.set_mode(path, if self.directory { 0o700 } else { 0o600 })
        });
        match result {
            Ok(()) => call.print_line(typed),
            Err(_) if self.quiet => return Ok(1),
            Err(message) => call.print_error(message),
        }
        Ok(call.status(1))
    }
}
