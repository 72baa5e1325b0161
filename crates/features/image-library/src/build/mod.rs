//! Builds an image from a Dockerfile.
//!
//! A step that makes a layer is cached, under a key made from the layers below it and from all of its inputs.

mod clone;
mod context;
mod copy;
mod download;
mod git_url;
mod mount_options;
mod mounts;
mod run;
mod stage;
mod step;
mod watcher;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::{Context, Error, Result, text};
use gabion_image::dockerfile::{CopySource, Dockerfile, Instruction, SyntaxError, Variables, parse_boolean};
use gabion_image::{ARCHITECTURE, Image};
use gabion_policy::WorkspaceMode;
use gabion_policy::image::Reference;
use gabion_sandbox::config::{Config, Extensions, SandboxOptions};
use gabion_sandbox::supervisor::{Past, Run};
use gabion_store::{RootFilesystem, Stack, Store};

use crate::library::Library;
use stage::Stage;
pub use watcher::{StepFailure, StepStart, Watcher};

const MAX_FILE_SIZE: u64 = 1 << 20;
const DEFAULT_FILE_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
/// How many of the files with secrets a build names.
const MAX_SECRETS_NAMED: usize = 5;

/// A request to build an image.
pub struct Build {
    /// The options of the steps' sandboxes. Their workspace is the build's context.
    pub selection: SandboxOptions,
    /// The path of the Dockerfile, or `-` for standard input.
    pub file: Option<PathBuf>,
    /// The Dockerfile's text, for a build that has no context.
    pub text: Option<String>,
    pub names: Vec<Reference>,
    /// The values of `--build-arg`.
    pub arguments: Vec<(String, String)>,
    /// The stage to build. The default is the last one.
    pub target: Option<String>,
    pub uses_cache: bool,
    /// Only builds with the same name share cached steps, because a step may make a secret.
    pub cache_name: String,
    /// Whether to pull images even if they are stored already.
    pub pulls: bool,
}

/// The state of one build.
struct Builder<'a> {
    build: &'a Build,
    library: &'a Library<'a>,
    watcher: &'a dyn Watcher,
    file: &'a Dockerfile,
    file_name: String,
    context: Rc<CopySource>,
    /// The description of a sandbox, which each `RUN` adjusts and then starts.
    run: Run,
    /// The variables that `FROM` can use: the platform's, and those of each `ARG` before the first stage.
    globals: Variables,
    /// The names that an `ARG` has declared so far.
    declared_arguments: BTreeSet<String>,
    /// The stages by index. A stage is `None` while it is being built.
    stages: HashMap<usize, Option<Stage>>,
    /// The flags that would have let through what the failed step was blocked from.
    unblocking_flags: Vec<String>,
    has_reported_failure: bool,
}

pub fn build(
    store: &Store,
    extensions: &'static dyn Extensions,
    build: &Build,
    watcher: &dyn Watcher,
) -> Result<Image> {
    let directory = build.selection.workspace.clone().unwrap_or_default();
    if !directory.is_dir() {
        return Err(Error::new(format!("the context {} is not a directory", text::path(&directory)))
            .fix("give a directory; a Dockerfile goes after --file, and `--file -` is standard input"));
    }
    let mut config = Config::load(store, extensions, &build.selection)?;
    let Some(path) = find_dockerfile(build, &directory) else {
        return Err(Error::new(format!("{} has no Dockerfile", text::path(&config.workspace)))
            .fix("name one with --file"));
    };
    let file_name = text::path(path.strip_prefix(".").unwrap_or(&path));
    let parsed = match &build.text {
        Some(text) => Dockerfile::parse(text),
        None => Dockerfile::parse(&read_text(&path)?),
    };
    let file = match parsed {
        Ok(file) => file,
        Err(SyntaxError { line, error }) => {
            return Err(report_failure(watcher, &file_name, line, error, Vec::new()));
        }
    };
    let target = find_target(&file, &file_name, build.target.as_deref())?;

    restrict_settings(&mut config);
    let mut config = config.resolve_secrets(store, None)?;
    watcher.begin(&config);
    let library = Library::open(store, &config.settings, watcher)?;
    let context = match build.text {
        Some(_) => CopySource::new(empty_filesystem(), library.map),
        None => context::open(store, &mut config, &path)?,
    };
    // A step's sandbox does not have the workspace, which only the context reads.
    config.settings.workspace_mode = Some(WorkspaceMode::None);
    config.settings.show_nothing();
    config.additions.is_build_step = true;

    let mut builder = Builder {
        build,
        library: &library,
        watcher,
        file: &file,
        file_name,
        context: Rc::new(context),
        run: Run::lasting(config, None, None, Past::None),
        globals: platform_variables(file.escape),
        declared_arguments: BTreeSet::new(),
        stages: HashMap::new(),
        unblocking_flags: Vec::new(),
        has_reported_failure: false,
    };
    builder.declare_global_arguments()?;
    let Stage { configuration, layers, .. } = builder.build_stage(target)?;
    builder.report_unused_arguments();
    if let Some(withheld) = builder.describe_withheld_secrets() {
        watcher.note(&format!("{withheld}; --show puts one in"));
    }
    library.keep(library.images.assemble(configuration, &layers)?, &build.names)
}

/// Tells the watcher which line has failed, and returns the error with the file and the line in its message.
fn report_failure(
    watcher: &dyn Watcher,
    file_name: &str,
    line: usize,
    error: Error,
    flags: Vec<String>,
) -> Error {
    watcher.step_failed(StepFailure { line, reason: error.message.clone(), flags });
    error.at(format!("{file_name}:{line}"))
}

fn find_dockerfile(build: &Build, directory: &Path) -> Option<PathBuf> {
    if let Some(path) = &build.file {
        return Some(path.clone());
    }
    DEFAULT_FILE_NAMES.iter().map(|name| directory.join(name)).find(|path| path.exists())
}

/// Reads a Dockerfile or a `.dockerignore`. The path `-` is standard input.
fn read_text(path: &Path) -> Result<String> {
    let real_path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let file = File::open(real_path).cannot_on("read", path)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).cannot_on("read", path)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(Error::new(format!("{} is over 1 MiB", text::path(path))));
    }
    gabion_policy::file::decode(&bytes, &text::path(path))
}

/// Returns the index of the stage called `target`, or else that of the last stage.
fn find_target(file: &Dockerfile, file_name: &str, target: Option<&str>) -> Result<usize> {
    let Some(name) = target else { return Ok(file.stages.len() - 1) };
    if let Some(index) = file.stage(name, usize::MAX) {
        return Ok(index);
    }
    let names: Vec<&str> = file.stages.iter().filter_map(|stage| stage.name.as_deref()).collect();
    let fix = if names.is_empty() {
        "name one, as in: FROM debian AS test".to_owned()
    } else {
        text::escape(format!("it has: {}", names.join(", ")))
    };
    Err(Error::new(text::escape(format!("{file_name} has no stage called {name}"))).fix(fix))
}

/// Clears the settings that do not apply to a step, which keeps the network, the secrets and the limits.
fn restrict_settings(config: &mut Config) {
    config.settings.delegate = None;
    config.settings.mcp.clear();
    config.settings.mounts.clear();
    config.settings.publish.clear();
    config.settings.env.clear();
    config.settings.user = None;
    config.agents.clear();
}

/// Returns the predefined variables, such as `BUILDPLATFORM` and `TARGETARCH`.
fn platform_variables(escape: char) -> Variables {
    let mut values = Vec::new();
    for prefix in ["BUILD", "TARGET"] {
        values.push((format!("{prefix}PLATFORM"), format!("linux/{ARCHITECTURE}")));
        values.push((format!("{prefix}OS"), "linux".to_owned()));
        values.push((format!("{prefix}ARCH"), ARCHITECTURE.to_owned()));
        values.push((format!("{prefix}VARIANT"), String::new()));
    }
    Variables { escape, values }
}

fn empty_filesystem() -> RootFilesystem {
    RootFilesystem::new(Stack::new([]))
}

/// Returns the value of an instruction's flag, with its variables expanded.
fn expand_flag(instruction: &Instruction, name: &str, variables: &Variables) -> Result<Option<String>> {
    match instruction.flag(name) {
        Some(value) => Ok(Some(variables.word(value)?)),
        None => Ok(None),
    }
}

/// Returns the value of a flag that is true or false, if it is given.
fn boolean_flag(instruction: &Instruction, name: &str, variables: &Variables) -> Result<Option<bool>> {
    match expand_flag(instruction, name, variables)? {
        Some(value) => Ok(Some(parse_boolean(&format!("--{name}"), &value)?)),
        None => Ok(None),
    }
}

/// Returns all the values of a flag that may be repeated, with their variables expanded.
fn expand_flags(instruction: &Instruction, name: &str, variables: &Variables) -> Result<Vec<String>> {
    let flags = instruction.flags.iter().filter(|(flag, _)| flag == name);
    flags.map(|(_, value)| variables.word(value)).collect()
}

impl Builder<'_> {
    /// Reports an error as that of `instruction`, unless it came from another stage and has been reported there.
    fn locate_error(&mut self, instruction: &Instruction, error: Error) -> Error {
        if self.has_reported_failure {
            return error;
        }
        self.has_reported_failure = true;
        let flags = std::mem::take(&mut self.unblocking_flags);
        report_failure(self.watcher, &self.file_name, instruction.line, error, flags)
    }

    /// Refuses the first of `instructions` that Gabion cannot build.
    fn check_supported(&mut self, instructions: &[Instruction]) -> Result<()> {
        for instruction in instructions {
            if let Err(error) = instruction.check_supported(self.file.escape) {
                return Err(self.locate_error(instruction, error));
            }
        }
        Ok(())
    }

    fn declare_global_arguments(&mut self) -> Result<()> {
        self.check_supported(&self.file.arguments)?;
        for instruction in &self.file.arguments {
            let arguments = self
                .declare_arguments(instruction, self.globals.clone())
                .map_err(|error| self.locate_error(instruction, error))?;
            self.globals.values.extend(arguments);
        }
        Ok(())
    }

    fn report_unused_arguments(&self) {
        for (name, _) in &self.build.arguments {
            if !self.declared_arguments.contains(name) {
                self.watcher.note(&format!("no ARG took --build-arg {name}"));
            }
        }
    }

    /// Says which files with secrets the steps so far have left out or scrubbed, if there are any.
    fn describe_withheld_secrets(&self) -> Option<String> {
        let withheld = self.context.withheld_encountered.borrow();
        if withheld.is_empty() {
            return None;
        }
        let named: Vec<String> =
            withheld.iter().take(MAX_SECRETS_NAMED).map(|path| text::path(path)).collect();
        let more = if withheld.len() > named.len() { " and more" } else { "" };
        Some(format!("secrets were kept out of the image, from {}{more}", named.join(", ")))
    }
}
