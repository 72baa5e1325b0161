//! Builds a Dockerfile. A step is remembered by the layers below it and by all that goes into it.

mod copy;
mod mounts;
mod run;

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gabion_base::{Context, Error, Result, Time, digest, text};
use gabion_image::dockerfile::{CopySource, Dockerfile, Instruction, Keyword, Variables};
use gabion_image::layer::chain;
use gabion_image::{ARCHITECTURE, Configuration, Image, Layer, Progress};
use gabion_net::client::Url;
use gabion_policy::image::Reference;
use gabion_policy::{NetworkPolicy, Refusal, WorkspaceMode};
use gabion_store::{RootFilesystem, Stack, Store};
use gabion_view::DEFAULT_PATH;

use crate::library::{Library, NoProgress};
use gabion_sandbox::config::{Config, Extensions, SandboxOptions};
use gabion_sandbox::supervisor::{Past, Run};

const MAX_FILE_SIZE: u64 = 1 << 20;
const USUAL_FILES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];

pub struct Build {
    /// Its workspace is the context.
    pub selection: SandboxOptions,
    /// `-` is standard input.
    pub file: Option<PathBuf>,
    /// The file's text, for a build that has no context.
    pub text: Option<String>,
    pub names: Vec<Reference>,
    pub arguments: Vec<(String, String)>,
    pub target: Option<String>,
    pub uses_cache: bool,
    /// Builds share their steps only under the same name. A step may make a secret.
    pub cache_name: String,
    pub pulls: bool,
}

pub trait Watcher: Progress {
    fn begin(&self, config: &Config);
    /// Of a step's command.
    fn output(&self, bytes: &[u8]);
    /// That command has ended.
    fn end_output(&self) {}
}

impl Watcher for NoProgress {
    fn begin(&self, _: &Config) {}

    fn output(&self, _: &[u8]) {}
}

/// An image as far as it has been built.
#[derive(Clone)]
struct Stage {
    index: usize,
    configuration: Configuration,
    layers: Vec<Layer>,
    /// How many of those came with the image that it started from.
    inherited: usize,
    arguments: Vec<(String, String)>,
    has_command: bool,
}

struct Builder<'a> {
    build: &'a Build,
    library: &'a Library<'a>,
    watcher: &'a dyn Watcher,
    file: &'a Dockerfile,
    file_name: String,
    context: Rc<CopySource>,
    /// The sandbox of each step in turn.
    run: Run,
    globals: Variables,
    declared: BTreeSet<String>,
    /// `None` while it is being built.
    built: HashMap<usize, Option<Stage>>,
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let opened = std::fs::File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path });
    if opened.and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)).cannot_on("read", path)?
        as u64
        > MAX_FILE_SIZE
    {
        return Err(Error::new(format!("{} is over 1 MiB", text::path(path))));
    }
    gabion_policy::file::decode(&bytes, &text::path(path))
}

pub fn build(
    store: &Store,
    extensions: &'static dyn Extensions,
    build: &Build,
    watcher: &dyn Watcher,
) -> Result<Image> {
    let top = build.selection.workspace.clone().unwrap_or_default();
    if !top.is_dir() {
        return Err(Error::new(format!("the context {} is not a directory", text::path(&top)))
            .fix("give a directory; a Dockerfile goes after --file, and `--file -` is standard input"));
    }
    let mut config = Config::load(store, extensions, &build.selection)?;
    let usual = || USUAL_FILES.iter().map(|name| top.join(name)).find(|path| path.exists());
    let path = build.file.clone().or_else(usual).ok_or_else(|| {
        Error::new(format!("{} has no Dockerfile", text::path(&config.workspace))).fix("name one with --file")
    })?;
    let file_name = text::path(path.strip_prefix(".").unwrap_or(&path));
    let file = Dockerfile::parse(&build.text.clone().map_or_else(|| read_text(&path), Ok)?, &file_name)?;
    let target = match &build.target {
        Some(name) => file.stage(name, usize::MAX).ok_or_else(|| {
            let names: Vec<&str> = file.stages.iter().filter_map(|stage| stage.name.as_deref()).collect();
            Error::new(text::escape(format!("{file_name} has no stage called {name}"))).fix(
                if names.is_empty() {
                    "name one, as in: FROM debian AS test".to_owned()
                } else {
                    text::escape(format!("it has: {}", names.join(", ")))
                },
            )
        })?,
        None => file.stages.len() - 1,
    };
    // Of what the settings files say, a step gets the network, the secrets and the limits.
    let settings = &mut config.settings;
    (settings.delegate, settings.mcp) = Default::default();
    (settings.mounts, settings.publish, settings.env, settings.user, config.agents) = Default::default();
    let mut config = config.resolve_secrets(store, None)?;
    watcher.begin(&config);
    let library = Library::open(store, &config.settings, watcher)?;
    let context = Rc::new(match build.text {
        Some(_) => CopySource::new(RootFilesystem::new(Stack::new([])), library.map),
        None => copy::context(store, &mut config, &path)?,
    });
    config.settings.workspace_mode = Some(WorkspaceMode::None);
    config.settings.show_nothing();
    config.additions.is_build_step = true;
    let platform = [
        ("PLATFORM", format!("linux/{ARCHITECTURE}")),
        ("OS", "linux".into()),
        ("ARCH", ARCHITECTURE.into()),
        ("VARIANT", String::new()),
    ];
    let values = ["BUILD", "TARGET"]
        .iter()
        .flat_map(|side| platform.iter().map(move |(name, value)| (format!("{side}{name}"), value.clone())));
    let mut builder = Builder {
        build,
        library: &library,
        watcher,
        file: &file,
        file_name,
        context,
        run: Run::lasting(config, None, None, Past::None),
        globals: Variables { escape: file.escape, values: values.collect() },
        declared: BTreeSet::new(),
        built: HashMap::new(),
    };
    for instruction in &file.arguments {
        let declared = builder
            .declare(instruction, &builder.globals.clone())
            .map_err(|error| builder.at(instruction, error))?;
        builder.globals.values.extend(declared);
    }
    let Stage { configuration, layers, .. } = builder.stage(target)?;
    builder.conclude();
    library.keep(library.images.assemble(configuration, &layers)?, &build.names)
}

impl Stage {
    /// Of an `ENV` and an `ARG` with one name, the later counts, as in BuildKit. An `ENV` takes the earlier out of `arguments`.
    fn variables(&self, escape: char) -> Variables {
        let own = self.configuration.config.env.iter().filter_map(|entry| entry.split_once('='));
        let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let values = own.chain(self.arguments.iter().cloned());
        Variables { escape, values: values.collect() }
    }
}

impl Builder<'_> {
    /// An error from another stage has its place already.
    fn at(&self, instruction: &Instruction, error: Error) -> Error {
        let file = format!("{}:", self.file_name);
        if error.message.starts_with(&file) { error } else { error.at(format!("{file}{}", instruction.line)) }
    }

    fn conclude(&self) {
        for (name, _) in self.build.arguments.iter().filter(|(name, _)| !self.declared.contains(name)) {
            self.watcher.note(&format!("no ARG took --build-arg {name}"));
        }
        let met = self.context.withheld_encountered.borrow();
        let named: Vec<String> = met.iter().take(5).map(|path| text::path(path)).collect();
        if !named.is_empty() {
            let more = if met.len() > named.len() { " and more" } else { "" };
            self.watcher.note(&format!(
                "secrets were kept out of the image, from {}{more}; --show puts one in",
                named.join(", ")
            ));
        }
    }

    fn declare(&mut self, instruction: &Instruction, variables: &Variables) -> Result<Vec<(String, String)>> {
        let (mut variables, mut declared) = (variables.clone(), Vec::new());
        for word in gabion_image::dockerfile::split(&instruction.rest, variables.escape) {
            for (name, default) in variables.pairs(word)? {
                let given = self
                    .build
                    .arguments
                    .iter()
                    .rfind(|(known, _)| *known == name)
                    .map(|(_, value)| value.clone());
                let value = given.or(default).or_else(|| self.globals.get(&name).map(str::to_owned));
                declared.extend(value.map(|value| (name.clone(), value)));
                variables.values.extend(declared.last().cloned());
                self.declared.insert(name);
            }
        }
        Ok(declared)
    }

    fn stage(&mut self, index: usize) -> Result<Stage> {
        if let Some(known) = self.built.get(&index) {
            return known
                .clone()
                .ok_or_else(|| Error::new("a stage needs itself").fix("copy from an earlier one"));
        }
        self.built.insert(index, None);
        let written = &self.file.stages[index];
        let mut stage = self.begin(index).map_err(|error| self.at(&written.from, error))?;
        let triggers = std::mem::take(&mut stage.configuration.config.on_build);
        let triggers =
            triggers.iter().map(|text| Instruction::parse_trigger(text, written.from.line, self.file.escape));
        let triggers = triggers
            .collect::<Result<Vec<_>>>()
            .map_err(|error| self.at(&written.from, error.at("the image's ONBUILD")))?;
        for instruction in triggers.iter().chain(&written.steps) {
            self.step(&mut stage, instruction).map_err(|error| self.at(instruction, error))?;
        }
        self.built.insert(index, Some(stage.clone()));
        Ok(stage)
    }

    fn begin(&mut self, index: usize) -> Result<Stage> {
        let written = &self.file.stages[index];
        let platform =
            written.from.flag("platform").map(|platform| self.globals.word(platform)).transpose()?;
        let is_this = |platform: &String| {
            platform.split('/').take(2).eq(["linux", ARCHITECTURE])
                || ["", "linux"].contains(&platform.as_str())
        };
        if let Some(platform) = platform.filter(|platform| !is_this(platform)) {
            return Err(Error::new(format!("the platform {} is not this machine's", text::escape(platform)))
                .fix("leave out --platform"));
        }
        let name = self.globals.word(&written.image)?;
        let mut stage = match self.file.stage(&name, index) {
            Some(earlier) => self.stage(earlier)?,
            None => self.of_image(&name)?,
        };
        self.announce(&written.from, false);
        if !stage.configuration.config.env.iter().any(|entry| entry.starts_with("PATH=")) {
            stage.configuration.config.set_variable("PATH", DEFAULT_PATH);
        }
        Ok(Stage { index, has_command: false, ..stage })
    }

    fn of_image(&self, name: &str) -> Result<Stage> {
        let (configuration, layers) = match (name != "scratch").then(|| Reference::parse(name)).transpose()? {
            None => (Configuration::empty(), Vec::new()),
            Some(name) => {
                let stored = self.library.images.find(&name)?.filter(|_| !self.build.pulls);
                let image = stored.map_or_else(|| self.pull(&name), Ok)?;
                (image.configuration, image.layers)
            }
        };
        Ok(Stage {
            index: 0,
            configuration,
            inherited: layers.len(),
            layers,
            arguments: Vec::new(),
            has_command: false,
        })
    }

    /// It needs no `--allow`, since nearly every Dockerfile has to, but a denial holds.
    fn pull(&self, name: &Reference) -> Result<Image> {
        let (mut policy, server) =
            (NetworkPolicy::default(), Url::parse(&format!("https://{}", name.registry.server()))?);
        self.run.config.settings.deny.iter().for_each(|rule| policy.add(rule.clone(), false));
        if let Err(refusal @ Refusal::Denied(_)) =
            policy.decide(&server.host.with_canonical_loopback(), server.port)
        {
            return Err(Error::new(format!("cannot pull {name}: {refusal}"))
                .fix("pull it first, with: gabion image pull"));
        }
        self.watcher.note(&format!("pulling {name} from {}", name.registry));
        self.library.pull(name).map(|(image, _)| image)
    }

    fn announce(&self, instruction: &Instruction, is_cached: bool) {
        let words = instruction
            .text
            .lines()
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let (shown, more) = words.split_at(words.floor_char_boundary(100));
        let (more, cached) =
            (if more.is_empty() { "" } else { "..." }, if is_cached { " (cached)" } else { "" });
        self.watcher.note(&format!("line {}: {shown}{more}{cached}", instruction.line));
    }

    fn step(&mut self, stage: &mut Stage, instruction: &Instruction) -> Result<()> {
        let variables = stage.variables(self.file.escape);
        stage.configuration.apply_instruction(instruction, &variables)?;
        let made = match instruction.keyword {
            Keyword::Run => Some(self.run(stage, instruction, &variables)?),
            Keyword::Add | Keyword::Copy => Some(self.copy(stage, instruction, &variables)?),
            Keyword::Workdir => self.make_directory(stage, instruction)?,
            _ => None,
        };
        match instruction.keyword {
            Keyword::Arg => stage.arguments.extend(self.declare(instruction, &variables)?),
            Keyword::Env => {
                let assigned = gabion_image::dockerfile::assignments(&instruction.rest, &variables)?;
                stage.arguments.retain(|(name, _)| assigned.iter().all(|(other, _)| other != name));
            }
            Keyword::Cmd => stage.has_command = true,
            // The image's command was meant for its own entry point.
            Keyword::Entrypoint if !stage.has_command => stage.configuration.config.cmd.clear(),
            _ => {}
        }
        made.is_none().then(|| self.announce(instruction, false));
        // With the time of the step before, a build that is all cached comes to the same image.
        let (layer, created) = made.unwrap_or((None, stage.configuration.created().unwrap_or_default()));
        stage.configuration.note(&instruction.text, layer.is_some(), created);
        stage.layers.extend(layer);
        stage.configuration.check_layer_count(stage.layers.len())
    }

    /// `inputs` are all that the layer depends on, apart from those below it.
    fn layer(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        inputs: &str,
        make: impl FnOnce(&mut Self) -> Result<Option<Layer>>,
    ) -> Result<(Option<Layer>, Time)> {
        let (images, below) = (&self.library.images, chain(&stage.layers).pop().unwrap_or_default());
        let is_single = self.library.map == gabion_base::ids::IdMap::Single;
        let key = digest(format!("{below} {is_single}{} {inputs}", self.build.cache_name).as_bytes());
        let known = self.build.uses_cache.then(|| images.recall_step(&key)).flatten();
        self.announce(instruction, known.is_some());
        if let Some(known) = known {
            return Ok(known);
        }
        let (layer, created) = (make(self)?, Time::now());
        images.remember_step(&key, layer.clone(), created).map(|()| (layer, created))
    }

    fn root_of(&self, stage: &Stage) -> Result<RootFilesystem> {
        self.library.images.store.rooted(&[], &self.library.unpack(&stage.layers, self.library.map)?)
    }

    /// What `--from` names: a stage by its name or number, or an image.
    fn source(&mut self, stage: &Stage, from: Option<String>) -> Result<Rc<CopySource>> {
        let Some(from) = from else { return Ok(self.context.clone()) };
        let other = match self.file.stage(&from, usize::MAX).or(from.parse().ok()) {
            Some(index) if index >= self.file.stages.len() || index == stage.index => {
                return Err(Error::new(format!("there is no other stage {}", text::escape(from)))
                    .fix("copy from an earlier one"));
            }
            Some(index) => self.stage(index)?,
            None => self.of_image(&from)?,
        };
        Ok(Rc::new(CopySource::new(self.root_of(&other)?, self.library.map)))
    }
}
