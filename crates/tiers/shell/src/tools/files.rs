//! The tools `rm`, `mv`, `cp`, `ln` and `sleep`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bashkit::async_trait;
use clap::{Args, Parser};
use gabion_light::Process;
use gabion_light::files::{FileInfo, Files, FinalLink};
use rustix::io::{Errno, Result};

use super::{ToolCall, ToolResult};
use crate::limits::NO_TIMEOUT;

#[derive(Parser)]
#[command(multicall = true, args_override_self = true)]
pub enum FileTool {
    /// Remove files
    Rm {
        #[arg(short, short_alias = 'R', long)]
        recursive: bool,
        #[arg(short, long)]
        force: bool,
        #[arg(short, long)]
        dir: bool,
        #[arg(short, long)]
        verbose: bool,
        #[arg(required_unless_present = "force")]
        paths: Vec<String>,
    },
    /// Move files
    Mv(OverwriteOptions),
    /// Copy files
    Cp(CopyOptions),
    /// Make links
    Ln {
        #[arg(short, long)]
        symbolic: bool,
        #[arg(short, long)]
        no_dereference: bool,
        #[command(flatten)]
        operands: Operands,
    },
    /// Wait for seconds, or with m, h or d for longer
    Sleep {
        #[arg(required = true, value_parser = parse_interval)]
        intervals: Vec<Duration>,
    },
}

#[derive(Args)]
pub struct Operands {
    #[arg(short, long)]
    force: bool,
    #[arg(short, long)]
    verbose: bool,
    #[arg(short, long)]
    target_directory: Option<String>,
    #[arg(short = 'T', long, conflicts_with = "target_directory")]
    no_target_directory: bool,
    #[arg(required = true)]
    paths: Vec<String>,
}

#[derive(Args)]
pub struct OverwriteOptions {
    #[arg(short, long)]
    no_clobber: bool,
    #[arg(short, long)]
    update: bool,
    #[command(flatten)]
    operands: Operands,
}

#[derive(Args)]
pub struct CopyOptions {
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    #[arg(short, long)]
    archive: bool,
    #[arg(short, long)]
    preserve: bool,
    #[arg(short = 'L', long)]
    dereference: bool,
    #[arg(short = 'P', short_alias = 'd', long)]
    no_dereference: bool,
    #[command(flatten)]
    overwrite: OverwriteOptions,
}

fn parse_interval(word: &str) -> std::result::Result<Duration, &'static str> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0)];
    let (number, unit) = units
        .iter()
        .find_map(|(letter, unit)| Some((word.strip_suffix(*letter)?, *unit)))
        .unwrap_or((word, 1.0));
    let seconds = number.parse::<f64>().ok().filter(|seconds| *seconds >= 0.0).ok_or("it is not a time")?;
    Ok(Duration::from_secs_f64((seconds * unit).min(NO_TIMEOUT.as_secs_f64())))
}

#[async_trait]
impl super::Tool for FileTool {
    const USAGE_STATUS: i32 = 1;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult {
        let mut run = FileRun {
            name: call.name,
            process: call.process,
            directory: call.directory,
            output: String::new(),
            errors: String::new(),
        };
        match self {
            Self::Sleep { intervals } => tokio::time::sleep(intervals.into_iter().sum()).await,
            Self::Rm { recursive, force, dir, verbose, paths } => {
                for path in &paths {
                    match run.remove(path, recursive, dir) {
                        Err(Errno::NOENT | Errno::NOTDIR) if force => {}
                        done => run.report(done, &format!("remove '{path}'"), verbose, || {
                            format!("removed '{path}'")
                        }),
                    }
                }
            }
            Self::Mv(options) => run.transfer_each(&options.operands, "move", |files, from, to| {
                let info = files.stat(from, FinalLink::NoFollow)?;
                if options.keeps_target(files, info, to) { Ok(()) } else { files.move_anywhere(from, to) }
            }),
            Self::Cp(options) => run.transfer_each(&options.overwrite.operands, "copy", |files, from, to| {
                options.check_directory(files, from, to)?;
                options.copy(files, from, to)
            }),
            Self::Ln { symbolic, no_dereference, operands } => run.link(operands, symbolic, no_dereference),
        }
        call.output = run.output.into();
        call.errors = run.errors;
        Ok(call.status(1))
    }
}

/// One run of a file tool, with the output that it has made so far.
struct FileRun<'a> {
    name: &'static str,
    process: &'a Process,
    directory: &'a Path,
    output: String,
    errors: String,
}

impl FileRun<'_> {
    fn path(&self, typed: &str) -> Result<PathBuf> {
        if typed.is_empty() {
            return Err(Errno::NOENT);
        }
        let path = self.directory.join(typed);
        // Only a directory can have a slash after its name. `cp` alone follows a link to one.
        if typed.ends_with('/') {
            let final_link = if self.name == "cp" { FinalLink::Follow } else { FinalLink::NoFollow };
            let info = self.process.files().stat(&path.components().collect::<PathBuf>(), final_link);
            if info.is_ok_and(|info| !info.is_directory()) {
                return Err(Errno::NOTDIR);
            }
        }
        Ok(path)
    }

    /// Prints the error of the action `what`, or for `--verbose` the message of its success.
    fn report(&mut self, done: Result<()>, what: &str, is_verbose: bool, success: impl FnOnce() -> String) {
        match self.process.end_if_too_large(done) {
            Ok(()) if is_verbose => self.output += &(success() + "\n"),
            Ok(()) => {}
            Err(errno) => {
                self.errors +=
                    &format!("{}: cannot {what}: {}\n", self.name, crate::files::describe_errno(errno))
            }
        }
    }

    fn remove(&self, typed: &str, is_recursive: bool, takes_empty_directory: bool) -> Result<()> {
        let files = self.process.files();
        let path = self.path(typed)?;
        let removed = if is_recursive { files.remove_all(&path) } else { files.remove_file(&path) };
        if removed == Err(Errno::ISDIR) && takes_empty_directory {
            return files.remove_directory(&path);
        }
        removed
    }

    /// Returns each source with its target, as the user would type them.
    fn pairs(
        &self,
        operands: &Operands,
        final_link: FinalLink,
    ) -> std::result::Result<Vec<(String, String)>, String> {
        let (target, sources) = match (&operands.target_directory, operands.paths.split_last()) {
            (Some(directory), _) => (directory, &operands.paths[..]),
            (None, Some((target, sources @ [_, ..]))) => (target, sources),
            _ => return Err("missing destination file operand".into()),
        };
        let leads_to_directory = |typed: &str, final_link: FinalLink| {
            let info = self.process.files().stat(&self.directory.join(typed), final_link);
            !typed.is_empty() && info.is_ok_and(|info| info.is_directory())
        };
        let has_slash = target.ends_with('/');
        let is_directory = !operands.no_target_directory
            && leads_to_directory(target, if has_slash { FinalLink::Follow } else { final_link });
        let becomes_directory = self.name != "ln" && leads_to_directory(&sources[0], FinalLink::Follow);
        if !is_directory
            && (sources.len() > 1 || operands.target_directory.is_some() || (has_slash && !becomes_directory))
        {
            return Err(format!("target '{target}' is not a directory"));
        }
        let inside = |source: &str| {
            let name = source.trim_end_matches('/').rsplit('/').next().filter(|name| *name != "..");
            format!("{}/{}", target.trim_end_matches('/'), name.unwrap_or("."))
        };
        let pair =
            |source: &String| (source.clone(), if is_directory { inside(source) } else { target.clone() });
        Ok(sources.iter().map(pair).collect())
    }

    /// Calls `act` with each source as it was typed and the path of its target, and reports the results.
    fn for_each_pair(
        &mut self,
        operands: &Operands,
        final_link: FinalLink,
        verb: &str,
        act: impl Fn(&Self, &str, &Path) -> Result<()>,
    ) {
        let pairs = match self.pairs(operands, final_link) {
            Ok(pairs) => pairs,
            Err(message) => {
                self.errors += &format!("{}: {message}\n", self.name);
                return;
            }
        };
        for (from, to) in pairs {
            let done = match self.path(&to) {
                Ok(target) => act(self, &from, &target),
                Err(errno) => Err(errno),
            };
            let success = || match verb {
                "move" => format!("renamed '{from}' -> '{to}'"),
                "link" => format!("'{to}' -> '{from}'"),
                _ => format!("'{from}' -> '{to}'"),
            };
            self.report(done, &format!("{verb} '{from}' to '{to}'"), operands.verbose, success);
        }
    }

    /// Calls `act` with the paths of each source and its target, for `mv` and `cp`.
    fn transfer_each(
        &mut self,
        operands: &Operands,
        verb: &str,
        act: impl Fn(&Files, &Path, &Path) -> Result<()>,
    ) {
        self.for_each_pair(operands, FinalLink::Follow, verb, |run, from, to| {
            act(run.process.files(), &run.path(from)?, to)
        });
    }

    fn link(&mut self, mut operands: Operands, is_symbolic: bool, replaces_link: bool) {
        if operands.paths.len() == 1 && operands.target_directory.is_none() {
            operands.paths.push(".".into());
        }
        let final_link = if replaces_link { FinalLink::NoFollow } else { FinalLink::Follow };
        self.for_each_pair(&operands, final_link, "link", |run, typed, to| {
            let files = run.process.files();
            let from = run.path(typed)?;
            let source = files.real_path(&from, FinalLink::NoFollow).map(|(path, _)| path);
            if !is_symbolic && let Err(errno) = source {
                return Err(errno);
            }
            if operands.force
                && let Ok((replaced, _)) = files.real_path(to, FinalLink::NoFollow)
            {
                if source == Ok(replaced) {
                    return Err(Errno::EXIST);
                }
                files.remove_file(to)?;
            }
            if is_symbolic {
                files.make_symlink(typed.as_ref(), to)
            } else {
                files.make_link(&from, FinalLink::NoFollow, to)
            }
        });
    }
}

impl OverwriteOptions {
    /// Returns whether `--no-clobber` or `--update` keeps the file at `to`.
    fn keeps_target(&self, files: &Files, source: FileInfo, to: &Path) -> bool {
        let is_kept =
            |target: FileInfo| self.no_clobber || (self.update && target.modified >= source.modified);
        files.stat(to, FinalLink::NoFollow).is_ok_and(is_kept)
    }
}

impl CopyOptions {
    fn final_link(&self) -> FinalLink {
        let keeps_links = !self.dereference && (self.recursive || self.archive || self.no_dereference);
        if keeps_links { FinalLink::NoFollow } else { FinalLink::Follow }
    }

    /// Refuses to copy a directory without `-r`, or into itself, where the copy would never end.
    fn check_directory(&self, files: &Files, from: &Path, to: &Path) -> Result<()> {
        let (source, info) = files.real_path(from, self.final_link())?;
        if !info.is_directory() {
            return Ok(());
        }
        if !self.recursive && !self.archive {
            return Err(Errno::ISDIR);
        }
        let nearest = to.ancestors().find_map(|ancestor| files.real_path(ancestor, FinalLink::Follow).ok());
        if nearest.is_some_and(|(target, _)| target.starts_with(source)) {
            return Err(Errno::INVAL);
        }
        Ok(())
    }

    fn copy(&self, files: &Files, from: &Path, to: &Path) -> Result<()> {
        let info = files.stat(from, self.final_link())?;
        if info.is_directory() {
            if files.stat(to, FinalLink::Follow).is_err() {
                files.make_directory(to)?;
            }
            // It copies all that it can, and returns the first error.
            let mut result = Ok(());
            for (name, _) in files.list(from)? {
                let copied = self.copy(files, &from.join(&name), &to.join(&name));
                result = result.and(copied);
            }
            result?;
        } else if self.overwrite.keeps_target(files, info, to) {
            return Ok(());
        } else if info.kind == rustix::fs::FileType::Symlink {
            let target = files.link_target(from)?;
            if files.stat(to, FinalLink::NoFollow).is_ok() {
                files.remove_file(to)?;
            }
            return files.make_symlink(&target, to);
        } else {
            match files.copy(from, to) {
                Err(Errno::ACCESS)
                    if self.overwrite.operands.force && files.read(from, 0) != Err(Errno::ACCESS) =>
                {
                    files.remove_file(to)?;
                    files.copy(from, to)?;
                }
                copied => copied?,
            }
        }
        if self.archive || self.preserve {
            files.set_mode(to, info.mode)?;
            files.set_modified(to, FinalLink::Follow, info.modified)?;
        }
        Ok(())
    }
}
