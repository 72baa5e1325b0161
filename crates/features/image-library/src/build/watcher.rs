//! What a build tells the front end that asked for it.

use std::fmt;

use gabion_image::Progress;
use gabion_sandbox::config::Config;
use serde::{Deserialize, Serialize};

use crate::library::NoProgress;

/// Receives the progress and the output of a build.
pub trait Watcher: Progress {
    /// Is called once before the first step, with the configuration of the steps' sandboxes.
    fn begin(&self, config: &Config);

    fn step_started(&self, step: StepStart) {
        self.note(&step.to_string());
    }

    /// Is called at most once, when a line of the Dockerfile has failed. The build then returns its error.
    fn step_failed(&self, _failure: StepFailure) {}

    /// Receives output of a step's command.
    fn output(&self, bytes: &[u8]);

    /// Is called when a step's command has ended.
    fn end_output(&self) {}
}

impl Watcher for NoProgress {
    fn begin(&self, _: &Config) {}

    fn output(&self, _: &[u8]) {}
}

/// The instruction that a build has reached.
#[derive(Serialize, Deserialize)]
pub struct StepStart {
    /// The number of its line in the Dockerfile.
    pub line: usize,
    /// Its text, which is cut short if it is long.
    pub text: String,
    pub is_cached: bool,
}

impl fmt::Display for StepStart {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cached = if self.is_cached { " (cached)" } else { "" };
        write!(formatter, "line {}: {}{cached}", self.line, self.text)
    }
}

/// Why a build has failed.
#[derive(Serialize, Deserialize)]
pub struct StepFailure {
    /// The number of the line in the Dockerfile.
    pub line: usize,
    /// What went wrong, without the file and the line.
    pub reason: String,
    /// The flags that would let through what the step was blocked from, such as `--allow example.com`.
    pub flags: Vec<String>,
}
