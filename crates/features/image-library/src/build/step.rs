//! Carries out one instruction of a stage, or takes its layer from the cache.

use gabion_base::ids::IdMap;
use gabion_base::{Result, Time, digest};
use gabion_image::Layer;
use gabion_image::dockerfile::{Instruction, Keyword, Variables, assignments, split};
use gabion_image::layer::chain;

use super::{Builder, Stage, StepStart};

/// How many bytes of an instruction the build's progress shows.
const MAX_SHOWN_LENGTH: usize = 100;

/// The result of a step.
pub(super) struct StepOutput {
    /// The step's layer, or `None` if it changed no file.
    layer: Option<Layer>,
    created: Time,
}

impl Builder<'_> {
    pub(super) fn build_step(&mut self, stage: &mut Stage, instruction: &Instruction) -> Result<()> {
        let variables = stage.variables(self.file.escape);
        stage.configuration.apply_instruction(instruction, &variables)?;
        let output = match instruction.keyword {
            Keyword::Run => Some(self.run(stage, instruction, &variables)?),
            Keyword::Add | Keyword::Copy => Some(self.copy(stage, instruction, &variables)?),
            Keyword::Workdir => self.make_working_directory(stage, instruction)?,
            _ => {
                self.update_stage(stage, instruction, variables)?;
                None
            }
        };
        let StepOutput { layer, created } = match output {
            Some(output) => output,
            None => {
                self.announce(instruction, false);
                // The step takes the time of the one before, so that a wholly cached build gives the same image.
                StepOutput { layer: None, created: stage.configuration.created().unwrap_or_default() }
            }
        };
        stage.configuration.note(&instruction.text, layer.is_some(), created);
        stage.layers.extend(layer);
        stage.configuration.check_layer_count(stage.layers.len())
    }

    /// Applies the effects of an instruction that depend on the rest of its stage.
    fn update_stage(
        &mut self,
        stage: &mut Stage,
        instruction: &Instruction,
        variables: Variables,
    ) -> Result<()> {
        match instruction.keyword {
            Keyword::Arg => stage.arguments.extend(self.declare_arguments(instruction, variables)?),
            Keyword::Env => {
                let assigned = assignments(&instruction.rest, &variables)?;
                stage.arguments.retain(|(name, _)| assigned.iter().all(|(other, _)| other != name));
            }
            Keyword::Cmd => stage.has_command = true,
            // The inherited command was meant for the inherited entry point.
            Keyword::Entrypoint if !stage.has_command => stage.configuration.config.cmd.clear(),
            _ => {}
        }
        Ok(())
    }

    /// Carries out an `ARG`, and returns those of its arguments that have a value. Each can use the ones before it.
    pub(super) fn declare_arguments(
        &mut self,
        instruction: &Instruction,
        mut variables: Variables,
    ) -> Result<Vec<(String, String)>> {
        let mut arguments = Vec::new();
        for word in split(&instruction.rest, variables.escape) {
            for (name, default) in variables.pairs(word)? {
                if let Some(value) = self.argument_value(&name, default) {
                    arguments.push((name.clone(), value.clone()));
                    variables.values.push((name.clone(), value));
                }
                self.declared_arguments.insert(name);
            }
        }
        Ok(arguments)
    }

    /// Returns the value of the last `--build-arg` for `name`, or else `default`, or else the global value.
    fn argument_value(&self, name: &str, default: Option<String>) -> Option<String> {
        if let Some((_, value)) = self.build.arguments.iter().rfind(|(given, _)| given == name) {
            return Some(value.clone());
        }
        default.or_else(|| self.globals.get(name).map(str::to_owned))
    }

    /// Takes a step's layer from the cache, or else calls `make` and caches its layer. `inputs` must describe all that
    /// the layer depends on, apart from the layers below it.
    pub(super) fn cached_layer(
        &mut self,
        stage: &Stage,
        instruction: &Instruction,
        inputs: &str,
        make: impl FnOnce(&mut Self) -> Result<Option<Layer>>,
    ) -> Result<StepOutput> {
        let images = &self.library.images;
        let key = self.cache_key(stage, inputs);
        if self.build.uses_cache
            && let Some((layer, created)) = images.recall_step(&key)
        {
            self.announce(instruction, true);
            return Ok(StepOutput { layer, created });
        }
        self.announce(instruction, false);
        let layer = make(self)?;
        let created = Time::now();
        images.remember_step(&key, layer.clone(), created)?;
        Ok(StepOutput { layer, created })
    }

    fn cache_key(&self, stage: &Stage, inputs: &str) -> String {
        let below = chain(&stage.layers).pop().unwrap_or_default();
        let is_single = self.library.map == IdMap::Single;
        digest(format!("{below} {is_single}{} {inputs}", self.build.cache_name).as_bytes())
    }

    /// Tells the watcher which instruction the build has reached.
    pub(super) fn announce(&self, instruction: &Instruction, is_cached: bool) {
        let first_line = instruction.text.lines().next().unwrap_or_default();
        let words = first_line.split_whitespace().collect::<Vec<_>>().join(" ");
        let (shown, rest) = words.split_at(words.floor_char_boundary(MAX_SHOWN_LENGTH));
        let ellipsis = if rest.is_empty() { "" } else { "..." };
        let text = format!("{shown}{ellipsis}");
        self.watcher.step_started(StepStart { line: instruction.line, text, is_cached });
    }
}
