//! Creates, starts and removes lasting sandboxes, and changes their network rules.

use gabion_base::{Error, Result};
use gabion_policy::{Key, NetworkRule};
use gabion_store::{Store, StoredPath};
use serde::{Deserialize, Serialize};

use super::{Activity, Frontend};
use crate::new_sandbox::prepare;
use crate::report;
use gabion_sandbox::config::{Config, Extensions, SandboxOptions};
use gabion_sandbox::sandboxes::{self, StoredSandbox};
use gabion_sandbox::supervisor::{Run, start_lasting_with};

#[derive(Default, Serialize, Deserialize)]
pub struct CreateRequest {
    /// Without one, a name is made up.
    pub name: Option<String>,
    /// The project. The default is the current directory.
    pub workspace: Option<StoredPath>,
    /// The sandbox's flags, each as its name and its value.
    pub flags: Vec<(String, String)>,
    /// Where its commands start, as a path inside.
    pub workdir: Option<StoredPath>,
    pub snapshot: Option<String>,
    /// Leaves out the banner. Warnings are given all the same.
    pub is_quiet: bool,
}

#[derive(Serialize, Deserialize)]
pub struct NewSandbox {
    pub name: String,
    pub id: String,
}

impl CreateRequest {
    /// A request for a sandbox with the project and flags of `options`.
    pub fn with(options: &SandboxOptions) -> Self {
        Self {
            workspace: options.workspace.clone().map(StoredPath),
            flags: options.flags.iter().map(|(key, value)| (key.name().to_owned(), value.clone())).collect(),
            ..Self::default()
        }
    }
}

pub(super) fn create(
    store: &Store,
    extensions: &'static dyn Extensions,
    request: CreateRequest,
    frontend: &dyn Frontend,
) -> Result<NewSandbox> {
    let mut options =
        SandboxOptions { workspace: request.workspace.map(|path| path.0), ..SandboxOptions::default() };
    for (name, value) in request.flags {
        options.flags.push((Key::named(&name)?, value));
    }
    let (config, past) =
        prepare(store, extensions, options, request.snapshot.as_deref(), frontend.image_watcher())?;
    warn_of_settings(&config, frontend);

    let mut run = Run::lasting(config, request.name, request.workdir.map(|path| path.0), past);
    let started = start_lasting_with(store, &mut run, &mut |stage, done, total| {
        frontend.progress(Activity::Starting(stage), done, total);
    })?;
    if let Some(reason) = &started.lost_memory {
        frontend.notice(vec![report::lost_memory(reason)]);
    }
    for warning in report::start_warnings(&started) {
        frontend.notice(vec![warning]);
    }
    if !request.is_quiet {
        frontend.notice(report::banner(&run.config, &started));
    }
    Ok(NewSandbox { name: started.name, id: started.id })
}

/// Does nothing if the sandbox is running already.
pub(super) fn start(
    store: &Store,
    extensions: &'static dyn Extensions,
    name: &str,
    frontend: &dyn Frontend,
) -> Result<()> {
    let Some((run, started)) = StoredSandbox::open(store, name)?.start(extensions)? else { return Ok(()) };
    warn_of_settings(&run.config, frontend);
    frontend.notice(report::banner(&run.config, &started));
    for variable in &run.config.settings.env {
        if variable.value.is_none() && std::env::var_os(&variable.name).is_none() {
            frontend
                .notice(vec![format!("{} is not set here, so the sandbox does not have it", variable.name)]);
        }
    }
    Ok(())
}

pub(super) fn warn_of_settings(config: &Config, frontend: &dyn Frontend) {
    for warning in report::settings_warnings(config) {
        frontend.notice(warning);
    }
}

pub(super) fn remove(store: &Store, name: &str, force: bool, frontend: &dyn Frontend) -> Result<()> {
    let may_lose = |tally: &_| frontend.confirm(&report::throw_away_question(name, tally)) == Some(true);
    let left = sandboxes::remove_for_user(store, name, force, may_lose)?;
    frontend.notice(report::left_behind(name, &left));
    Ok(())
}

/// Refuses typed rules in which an action and its host were not quoted together. As two rules they would allow the whole host.
pub fn check_rules_are_whole(rules: &[String]) -> Result<()> {
    if let Some((_last, others)) = rules.split_last()
        && others.iter().any(|word| is_action(word))
    {
        return Err(Error::new("a rule that has spaces must be one argument")
            .fix(format!("quote it: '{}'", rules.join(" "))));
    }
    Ok(())
}

/// Whether a word looks like the first of a longer rule, such as `GET,POST` or `git-push`.
fn is_action(word: &str) -> bool {
    let is_git_action = word.starts_with("git-") && !word.contains(['.', ' ']);
    is_git_action || word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b',')
}

pub(super) fn change_rules(
    store: &Store,
    extensions: &'static dyn Extensions,
    name: &str,
    rules: &[String],
    allows: bool,
    frontend: &dyn Frontend,
) -> Result<()> {
    let rules = rules.iter().map(|rule| NetworkRule::parse(rule)).collect::<Result<Vec<_>>>()?;
    let needless = StoredSandbox::open(store, name)?.change_rules(extensions, &rules, allows)?;
    let rules: Vec<String> = rules.iter().map(ToString::to_string).collect();
    let verb = if allows { "allows" } else { "denies" };
    let mut lines = vec![format!("{name} now {verb} {}", rules.join(", "))];
    for (rule, whole_host) in &needless {
        lines.push(report::needless_rule(rule, whole_host));
    }
    frontend.notice(lines);
    Ok(())
}
