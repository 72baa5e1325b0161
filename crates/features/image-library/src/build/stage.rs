//! Builds one stage of a Dockerfile, and first the stages and images that it needs.

use std::rc::Rc;

use gabion_base::ids::Ids;
use gabion_base::{Error, Result, text};
use gabion_image::dockerfile::{CopySource, Instruction, Variables};
use gabion_image::{ARCHITECTURE, Configuration, Image, Layer};
use gabion_net::client::Url;
use gabion_policy::image::Reference;
use gabion_policy::{NetworkPolicy, Refusal};
use gabion_sandbox::config::BuildBase;
use gabion_store::SandboxImage;
use gabion_view::DEFAULT_PATH;

use super::{Builder, expand_flag};

/// An image as far as it has been built.
#[derive(Clone)]
pub(super) struct Stage {
    index: usize,
    pub configuration: Configuration,
    pub layers: Vec<Layer>,
    /// How many of the layers came with the image that the stage started from.
    inherited_layers: usize,
    /// The variables that came with that image.
    inherited_environment: Vec<String>,
    /// The values that `ARG` has set.
    pub arguments: Vec<(String, String)>,
    /// Whether the stage has had a `CMD` of its own.
    pub has_command: bool,
}

impl Stage {
    fn new(configuration: Configuration, layers: Vec<Layer>) -> Self {
        Self {
            index: 0,
            inherited_layers: layers.len(),
            inherited_environment: configuration.config.env.clone(),
            configuration,
            layers,
            arguments: Vec::new(),
            has_command: false,
        }
    }

    /// Returns the variables of the next step. Of an `ENV` and an `ARG` with one name the later counts, as in BuildKit:
    /// the arguments come last here, and an `ENV` removes an earlier one from them.
    pub(super) fn variables(&self, escape: char) -> Variables {
        let mut values = Vec::new();
        for entry in &self.configuration.config.env {
            if let Some((name, value)) = entry.split_once('=') {
                values.push((name.to_owned(), value.to_owned()));
            }
        }
        values.extend_from_slice(&self.arguments);
        Variables { escape, values }
    }
}

fn is_native_platform(platform: &str) -> bool {
    matches!(platform, "" | "linux") || platform.split('/').take(2).eq(["linux", ARCHITECTURE])
}

impl Builder<'_> {
    /// Returns the finished stage at `index`, and builds it if it has not been built yet.
    pub(super) fn build_stage(&mut self, index: usize) -> Result<Stage> {
        match self.stages.get(&index) {
            Some(Some(stage)) => return Ok(stage.clone()),
            Some(None) => return Err(Error::new("a stage needs itself").fix("copy from an earlier one")),
            None => {}
        }
        self.stages.insert(index, None);
        let definition = &self.file.stages[index];
        let from = &definition.from;
        // This comes before the stage's base is pulled or built, which may take long.
        self.check_supported(std::slice::from_ref(from))?;
        self.check_supported(&definition.steps)?;
        let mut stage = self.start_stage(index).map_err(|error| self.locate_error(from, error))?;
        let triggers = self.take_triggers(&mut stage, from)?;
        self.check_supported(&triggers)?;
        for instruction in triggers.iter().chain(&definition.steps) {
            self.build_step(&mut stage, instruction)
                .map_err(|error| self.locate_error(instruction, error))?;
        }
        self.stages.insert(index, Some(stage.clone()));
        Ok(stage)
    }

    /// Removes the `ONBUILD` instructions that the stage has inherited, and returns them.
    fn take_triggers(&mut self, stage: &mut Stage, from: &Instruction) -> Result<Vec<Instruction>> {
        let mut triggers = Vec::new();
        for text in std::mem::take(&mut stage.configuration.config.on_build) {
            let trigger = Instruction::parse_trigger(&text, from.line, self.file.escape)
                .map_err(|error| self.locate_error(from, error.at("the image's ONBUILD")))?;
            triggers.push(trigger);
        }
        Ok(triggers)
    }

    /// Carries out the `FROM` of the stage at `index`.
    fn start_stage(&mut self, index: usize) -> Result<Stage> {
        let definition = &self.file.stages[index];
        if let Some(platform) = expand_flag(&definition.from, "platform", &self.globals)?
            && !is_native_platform(&platform)
        {
            return Err(Error::new(format!("the platform {} is not this machine's", text::escape(platform)))
                .fix("leave out --platform"));
        }
        let name = self.globals.word(&definition.image)?;
        let mut stage = match self.file.stage(&name, index) {
            Some(earlier) => self.build_stage(earlier)?,
            None => self.stage_from_image(&name)?,
        };
        self.announce(&definition.from, false);
        if !stage.configuration.config.env.iter().any(|entry| entry.starts_with("PATH=")) {
            stage.configuration.config.set_variable("PATH", DEFAULT_PATH);
        }
        Ok(Stage { index, has_command: false, ..stage })
    }

    fn stage_from_image(&self, name: &str) -> Result<Stage> {
        if name == "scratch" {
            return Ok(Stage::new(Configuration::empty(), Vec::new()));
        }
        let name = Reference::parse(name)?;
        let image = match self.library.images.find(&name)? {
            Some(stored) if !self.build.pulls => stored,
            _ => self.pull(&name)?,
        };
        Ok(Stage::new(image.configuration, image.layers))
    }

    /// Pulls an image. That needs no `--allow`, since nearly every Dockerfile pulls one, but a `--deny` still holds.
    fn pull(&self, name: &Reference) -> Result<Image> {
        let server = Url::parse(&format!("https://{}", name.registry.server()))?;
        let mut policy = NetworkPolicy::default();
        for rule in &self.run.config.settings.deny {
            policy.add(rule.clone(), false);
        }
        if let Err(refusal @ Refusal::Denied(_)) =
            policy.decide(&server.host.with_canonical_loopback(), server.port)
        {
            return Err(Error::new(format!("cannot pull {name}: {refusal}"))
                .fix("pull it first, with: gabion image pull"));
        }
        self.watcher.note(&format!("pulling {name} from {}", name.registry));
        let (image, _) = self.library.pull(name)?;
        Ok(image)
    }

    /// Makes the stage as it is now the image of the build's sandboxes. Presets then take their hosts from its base.
    pub(super) fn use_stage_image(&mut self, stage: &Stage) -> Result<&mut SandboxImage> {
        let run_config = &stage.configuration.config;
        let map = self.library.map;
        let layers = self.library.unpack(&stage.layers, map)?;
        let config = &mut self.run.config;
        config.build_base = Some(BuildBase {
            layers: layers[layers.len() - stage.inherited_layers..].to_vec(),
            environment: stage.inherited_environment.clone(),
        });
        Ok(config.image.insert(SandboxImage {
            name: String::new(),
            manifest: None,
            layers,
            map,
            owner: Ids::ORDINARY,
            user: run_config.user.clone(),
            environment: run_config.env.clone(),
            directory: Some(run_config.absolute("")),
            volumes: run_config.volumes(),
            has_host_tools: config.launch.service.as_ref().is_some_and(|service| service.has_host_tools),
        }))
    }

    /// Opens what `from` names: a stage by its name or number, or an image. Without `from`, it returns the context.
    pub(super) fn open_source(&mut self, stage: &Stage, from: Option<&str>) -> Result<Rc<CopySource>> {
        let Some(from) = from else { return Ok(self.context.clone()) };
        let other = match self.file.stage(from, usize::MAX).or(from.parse().ok()) {
            Some(index) if index >= self.file.stages.len() || index == stage.index => {
                return Err(Error::new(format!("there is no other stage {}", text::escape(from)))
                    .fix("copy from an earlier one"));
            }
            Some(index) => self.build_stage(index)?,
            None => self.stage_from_image(from)?,
        };
        let root = self.library.open_filesystem(&other.layers)?;
        Ok(Rc::new(CopySource::new(root, self.library.map)))
    }
}
