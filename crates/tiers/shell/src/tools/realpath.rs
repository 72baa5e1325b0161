//! The tool `realpath`.

use std::path::{Component, Path, PathBuf};

use bashkit::async_trait;
use clap::Parser;
use gabion_light::files::{Files, FinalLink};
use rustix::io::{Errno, Result};

use super::{Tool, ToolCall, ToolResult};

const MAX_LINKS: usize = 40;

/// Print paths with no link in them
#[derive(Parser)]
#[command(name = "realpath", args_override_self = true)]
pub struct Realpath {
    #[arg(short = 'e', long)]
    canonicalize_existing: bool,
    #[arg(short = 'm', long)]
    canonicalize_missing: bool,
    #[arg(short, long)]
    strip: bool,
    #[arg(short, long)]
    quiet: bool,
    #[arg(short, long)]
    zero: bool,
    #[arg(long)]
    relative_to: Option<String>,
    #[arg(required = true)]
    paths: Vec<String>,
}

impl Realpath {
    fn resolve(&self, files: &Files, path: &Path) -> Result<PathBuf> {
        let mut real = PathBuf::new();
        let mut rest = path.to_owned();
        let mut links = 0;
        loop {
            let mut components = rest.components();
            let Some(component) = components.next() else { return Ok(real) };
            let later = components.as_path().to_owned();
            match component {
                Component::CurDir => {}
                Component::ParentDir => {
                    real.pop();
                }
                _ => real.push(component),
            }
            rest = later;
            if !self.strip
                && let Ok(target) = files.link_target(&real)
            {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP);
                }
                real.pop();
                rest = target.join(rest);
                continue;
            }
            let is_last = rest.as_os_str().is_empty();
            if self.canonicalize_existing || !(is_last || self.canonicalize_missing || self.strip) {
                files.stat(&real, FinalLink::Follow)?;
            }
        }
    }
}

/// Returns the way from `base` to `path`.
fn relative(path: &Path, base: &Path) -> PathBuf {
    let shared = path.iter().zip(base).take_while(|(one, other)| one == other).count();
    let up = base.iter().skip(shared).map(|_| "..".as_ref());
    let relative: PathBuf = up.chain(path.iter().skip(shared)).collect();
    if relative.as_os_str().is_empty() { ".".into() } else { relative }
}

#[async_trait]
impl Tool for Realpath {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let base = match &self.relative_to {
            Some(typed) => Some(
                call.on_file(typed, |files, path| self.resolve(files, path))
                    .map_err(|message| (1, message))?,
            ),
            None => None,
        };
        for typed in &self.paths {
            let Some(real) = call.ok_or_report(call.on_file(typed, |files, path| self.resolve(files, path)))
            else {
                continue;
            };
            let shown = base.as_ref().map_or(real.clone(), |base| relative(&real, base));
            call.output.extend(shown.as_os_str().as_encoded_bytes());
            call.output.push(if self.zero { 0 } else { b'\n' });
        }
        let status = call.status(1);
        if self.quiet {
            call.errors.clear();
        }
        Ok(status)
    }
}
