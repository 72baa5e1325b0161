//! Keeps a lasting sandbox's shell state between commands. The state is a script in the home directory, so it
//! lasts as long as the files do, and forks have it too.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bashkit::{Bash, ShellState};
use gabion_base::text;
use gabion_light::{Command, Process};

use crate::invocation::quoted;
use crate::limits::MAX_SCRIPT_SIZE;

const STATE_FILE: &str = ".gabion-shell";
/// The variables that are not saved, because they belong to the shell or to one command.
const TRANSIENT: &str =
    "_ BASH BASHOPTS BASHPID SHELLOPTS PWD OLDPWD OPTARG OPTERR OPTIND PIPESTATUS FUNCNAME REPLY IFS SHLVL";

/// The saved state that one command started from.
pub struct SavedState<'a> {
    process: &'a Process,
    path: PathBuf,
    /// The script as it was read.
    script: String,
    /// The interpreter's state before the script ran. What still has that value is not saved.
    initial: ShellState,
    /// The saved values of the variables for which this command was given values of its own.
    overridden: BTreeMap<String, Option<String>>,
    /// The saved working directory, if this command was given one of its own.
    directory: Option<PathBuf>,
}

fn is_kept(name: &str) -> bool {
    // bashkit keeps its internal state in names like `_READONLY_x`.
    let is_internal =
        name.strip_prefix('_').is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_uppercase()));
    let belongs_to_shell = is_internal || name.starts_with("BASH_") || name.starts_with("SHOPT_");
    !belongs_to_shell
        && TRANSIENT.split(' ').all(|transient| transient != name)
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl<'a> SavedState<'a> {
    /// Restores the saved state into `bash`. Returns `None` if the sandbox is not lasting, or has no home.
    pub async fn restore(process: &'a Process, command: &Command, bash: &mut Bash) -> Option<Self> {
        if !process.is_in_lasting_sandbox() {
            return None;
        }
        let defaults = &process.sandbox.config.usual;
        let home = defaults.environment.iter().find_map(|entry| entry.to_str()?.strip_prefix("HOME="))?;
        let path = PathBuf::from(home).join(STATE_FILE);
        let script = process.files().read(&path, MAX_SCRIPT_SIZE).unwrap_or_default();
        let mut state = Self {
            process,
            path,
            script: String::from_utf8_lossy(&script).into_owned(),
            initial: bash.shell_state(),
            overridden: BTreeMap::new(),
            directory: None,
        };
        if command.directory != defaults.directory {
            state.directory = Some(defaults.directory.clone());
        }
        if !state.script.is_empty() {
            let _ = bash
                .exec(&format!("cd {}\n{}", quoted(&defaults.directory.to_string_lossy()), state.script))
                .await;
            state.apply_overrides(command, bash).await;
        }
        Some(state)
    }

    /// Puts the command's own directory and variables over the restored ones, and remembers what they replace.
    async fn apply_overrides(&mut self, command: &Command, bash: &mut Bash) {
        let defaults = &self.process.sandbox.config.usual;
        let restored = bash.shell_state_view();
        let mut overrides = String::new();
        if command.directory != defaults.directory {
            self.directory = Some(restored.cwd.clone());
            overrides += &format!("cd {}\n", quoted(&command.directory.to_string_lossy()));
        }
        let added = command.environment.iter().skip(defaults.environment.len());
        for (name, value) in added.filter_map(|entry| text::assignment(entry)) {
            let name = name.to_string_lossy().into_owned();
            overrides += &format!("export {}\n", quoted(&format!("{name}={}", value.to_string_lossy())));
            let is_saved = self.script.lines().any(|line| line.starts_with(&format!("export {name}=")));
            let saved_value = if is_saved { restored.env.get(&name).cloned() } else { None };
            self.overridden.insert(name, saved_value);
        }
        let _ = bash.exec(&overrides).await;
    }

    /// Saves the state of `bash` for the next command, if it has changed.
    pub fn save(self, bash: &Bash) {
        let current = bash.shell_state();
        let mut lines = self.definitions(&current);
        lines.sort_unstable();
        let directory = self.directory.unwrap_or(current.cwd);
        if directory != self.process.sandbox.config.usual.directory {
            lines.push(format!("cd {}", quoted(&directory.to_string_lossy())));
        }
        let script: String = lines.into_iter().map(|line| line + "\n").collect();
        if script == self.script {
            return;
        }
        // The file is replaced by a rename, because another command may be reading it.
        let files = self.process.files();
        let draft = self.path.with_extension(gabion_base::Time::now().0.to_string());
        if files.write(&draft, script.as_bytes()).is_ok() {
            let _ = files.rename(&draft, &self.path);
        }
    }

    /// Returns the commands that would define the variables, aliases and functions of `current`.
    fn definitions(&self, current: &ShellState) -> Vec<String> {
        let assign = |name: &str, value: &str| format!("{name}={}", quoted(value));
        let mut lines = Vec::new();
        for (name, value) in &current.variables {
            if is_kept(name)
                && !current.env.contains_key(name)
                && self.initial.variables.get(name) != Some(value)
            {
                lines.push(assign(name, value));
            }
        }
        for (name, value) in current.env.iter().filter(|(name, _)| is_kept(name)) {
            let value = current.variables.get(name).unwrap_or(value);
            if self.initial.env.get(name) != Some(value) {
                lines.push(format!("export {}", assign(name, value)));
            } else if let Some(Some(saved_value)) = self.overridden.get(name) {
                lines.push(format!("export {}", assign(name, saved_value)));
            }
        }
        for (name, items) in &current.arrays {
            if is_kept(name) && !self.initial.arrays.contains_key(name) {
                lines.extend(items.iter().map(|(index, value)| assign(&format!("{name}[{index}]"), value)));
            }
        }
        for (name, items) in current.assoc_arrays.iter().filter(|(name, _)| is_kept(name)) {
            let mut line = format!("declare -A {name}");
            for (key, value) in BTreeMap::from_iter(items) {
                line += &format!("; {}", assign(&format!("{name}[{}]", quoted(key)), value));
            }
            lines.push(line);
        }
        for (name, value) in &current.aliases {
            lines.push(format!("alias {}", quoted(&format!("{name}={value}"))));
        }
        lines.extend(current.functions.values().filter_map(|function| function.source.clone()));
        lines
    }
}
