//! Tools that replace bashkit's own. bashkit's take an empty path for the working directory, pass over
//! failures, accept options that they ignore, and treat bytes as text. They would therefore lose or corrupt
//! files that the real tools keep.

mod chmod;
mod compress;
mod create;
mod curl;
mod diff;
mod files;
mod ls;
mod patch;
mod realpath;
mod stat;
mod tar;
mod tee;
mod tr;
mod wc;
mod web;
mod wget;

use std::fmt::Display;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bashkit::{BashBuilder, Builtin, BuiltinContext, ExecResult, FileSystem, async_trait};
use gabion_light::Process;
use gabion_light::files::Files;

/// The tools of bashkit's that remain in use, and that would take an empty operand for the working directory.
const PATH_TOOLS: [&str; 4] = ["du", "find", "rmdir", "touch"];

/// Registers these tools with the interpreter.
pub fn add(mut builder: BashBuilder, process: &Arc<Process>) -> BashBuilder {
    for name in ["rm", "mv", "cp", "ln", "sleep"] {
        builder = register::<files::FileTool>(builder, name, process);
    }
    for name in ["gzip", "gunzip", "zcat", "bzip2", "bunzip2", "bzcat"] {
        builder = register::<compress::Compress>(builder, name, process);
    }
    builder = register::<chmod::Chmod>(builder, "chmod", process);
    builder = register::<ls::Ls>(builder, "ls", process);
    builder = register::<create::Mkdir>(builder, "mkdir", process);
    builder = register::<create::Mktemp>(builder, "mktemp", process);
    builder = register::<realpath::Realpath>(builder, "realpath", process);
    builder = register::<stat::Stat>(builder, "stat", process);
    builder = register::<tar::Tar>(builder, "tar", process);
    builder = register::<tr::Tr>(builder, "tr", process);
    builder = register::<wc::Wc>(builder, "wc", process);
    builder = register::<curl::Curl>(builder, "curl", process);
    builder = register::<diff::Diff>(builder, "diff", process);
    builder = register::<patch::Patch>(builder, "patch", process);
    builder = register::<tee::Tee>(builder, "tee", process);
    register::<wget::Wget>(builder, "wget", process)
}

fn register<T: Tool>(builder: BashBuilder, name: &'static str, process: &Arc<Process>) -> BashBuilder {
    builder.builtin(name, Box::new(ToolBuiltin::<T> { name, process: process.clone(), tool: PhantomData }))
}

/// Gives each empty path a name that no file has.
pub fn guard_empty_paths(name: &str, arguments: &mut [String]) {
    if !PATH_TOOLS.contains(&name) {
        return;
    }
    for word in arguments {
        // The paths of `find` end where its expression starts.
        if name == "find" && word.starts_with('-') {
            break;
        }
        if word.is_empty() {
            word.push('\0');
        }
    }
}

/// An exit status, with the message that goes to standard error.
type ToolError = (i32, String);

/// A tool's exit status, or the error that has stopped it.
type ToolResult = Result<i32, ToolError>;

/// A tool, as its parsed command line. clap shows the doc comments of an implementing type and its fields in
/// `--help`.
#[async_trait]
trait Tool: clap::Parser + Send + 'static {
    /// The exit status for a command line that cannot be parsed.
    const USAGE_STATUS: i32;

    async fn run(self, call: &mut ToolCall<'_>) -> ToolResult;
}

/// One run of a tool, with its surroundings and the output that it has made so far.
struct ToolCall<'a> {
    name: &'static str,
    process: &'a Process,
    directory: &'a Path,
    /// The shell's view of the files, which also has `/dev/stdin` and process substitutions.
    view: &'a dyn FileSystem,
    input: &'a [u8],
    /// The value of `TMPDIR`.
    tmpdir: Option<&'a str>,
    output: Vec<u8>,
    errors: String,
}

impl ToolCall<'_> {
    /// Returns the full path for an operand, as the user typed it.
    fn path(&self, typed: &str) -> Result<PathBuf, String> {
        if typed.is_empty() {
            return Err("'': No such file or directory".into());
        }
        Ok(self.directory.join(typed))
    }

    /// Runs a file operation on the operand `typed`. The error has the operand and the cause.
    fn on_file<T>(
        &self,
        typed: &str,
        act: impl FnOnce(&Files, &Path) -> rustix::io::Result<T>,
    ) -> Result<T, String> {
        let done = self.process.end_if_too_large(act(self.process.files(), &self.path(typed)?));
        done.map_err(|errno| format!("'{typed}': {}", crate::files::describe_errno(errno)))
    }

    /// Returns the value, or prints the error, for a tool that goes on after one.
    fn ok_or_report<T>(&mut self, result: Result<T, String>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(message) => {
                self.print_error(message);
                None
            }
        }
    }

    /// Returns `failure` if the tool has printed an error, and otherwise 0.
    fn status(&self, failure: i32) -> i32 {
        if self.errors.is_empty() { 0 } else { failure }
    }

    /// Reads a file whole. `-` stands for standard input.
    async fn read(&self, typed: &str) -> Result<Vec<u8>, String> {
        if typed == "-" {
            return Ok(self.input.into());
        }
        self.view.read_file(&self.path(typed)?).await.map_err(|error| describe_error(typed, error))
    }

    /// Writes a file whole. `-` stands for standard output.
    async fn write(&mut self, typed: &str, content: &[u8]) -> Result<(), String> {
        if typed == "-" {
            self.output.extend(content);
            return Ok(());
        }
        self.view.write_file(&self.path(typed)?, content).await.map_err(|error| describe_error(typed, error))
    }

    fn print_line(&mut self, line: impl Display) {
        self.output.extend(format!("{line}\n").bytes());
    }

    fn print_error(&mut self, message: impl Display) {
        self.errors += &format!("{}: {message}\n", self.name);
    }
}

fn describe_error(typed: &str, error: bashkit::Error) -> String {
    match error {
        bashkit::Error::Io(cause) => format!("{typed}: {cause}"),
        other => format!("{typed}: {other}"),
    }
}

/// Adapts a [`Tool`] to bashkit.
struct ToolBuiltin<T> {
    name: &'static str,
    process: Arc<Process>,
    tool: PhantomData<fn() -> T>,
}

#[async_trait]
impl<T: Tool> Builtin for ToolBuiltin<T> {
    async fn execute(&self, context: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        let words = [self.name].into_iter().chain(context.args.iter().map(String::as_str));
        let tool = match T::try_parse_from(words) {
            Ok(tool) => tool,
            Err(help) if !help.use_stderr() => return Ok(ExecResult::ok(help.to_string())),
            Err(error) => return Ok(ExecResult::err(format!("{}: {error}", self.name), T::USAGE_STATUS)),
        };
        let mut call = ToolCall {
            name: self.name,
            process: &self.process,
            directory: context.cwd,
            view: &*context.fs,
            input: context.stdin_bytes().unwrap_or_default(),
            tmpdir: context.env.get("TMPDIR").map(String::as_str),
            output: Vec::new(),
            errors: String::new(),
        };
        let status = match tool.run(&mut call).await {
            Ok(status) => status,
            Err((status, message)) => {
                call.print_error(message);
                status
            }
        };
        Ok(ExecResult { stdout: call.output.into(), ..ExecResult::err(call.errors, status) })
    }
}
