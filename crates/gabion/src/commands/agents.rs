//! `agents`, `login` and `logout`: list the agents that have a profile, and manage their logins.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use gabion_base::{Error, Result, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::agents::login::{self, InsideLogin};
use gabion_engine::agents::{self, ConfiguredAgent};
use gabion_engine::operation::BlockedInterrupts;
use gabion_engine::{Afterwards, Config, Run, SandboxOptions};
use gabion_policy::Key;
use gabion_policy::agent::Profile;
use gabion_store::Store;
use serde::Serialize;

use super::summary;
use crate::attach::{self, Attachment};
use crate::progress::ImageProgress;
use crate::{arguments, ask, say};

#[derive(Serialize)]
struct AgentJson {
    command: String,
    installed: bool,
    /// The names of the variables that may hold the agent's API key.
    keys: Vec<String>,
    logged_in: bool,
    name: String,
}

pub fn list(store: &Store, format: &arguments::Format) -> Result<()> {
    let mut entries = Vec::new();
    for name in agents::names() {
        match agents::profile(&name) {
            Ok(profile) => entries.push(AgentJson {
                command: profile.command.clone(),
                installed: agents::program(&profile).is_some(),
                keys: profile.keys.iter().filter_map(|key| key.variable.clone()).collect(),
                logged_in: login::exists(store, &profile),
                name: profile.name.clone(),
            }),
            Err(error) => say::error(&error),
        }
    }
    if format.json {
        return say::json(&entries);
    }
    let yes_or_no = |is_so: bool| if is_so { "yes" } else { "no" }.to_owned();
    let mut rows = vec![["NAME", "COMMAND", "INSTALLED", "LOGGED IN", "KEYS"].map(str::to_owned)];
    for agent in entries {
        rows.push([
            agent.name,
            text::escape(&agent.command),
            yes_or_no(agent.installed),
            yes_or_no(agent.logged_in),
            agent.keys.join(" "),
        ]);
    }
    say::table(&rows)
}

pub fn login(store: &Store, arguments: &arguments::Login) -> Result<()> {
    let profile = agents::profile(&agents::profile_name(&arguments.agent))?;
    if let Some(inside) = InsideLogin::of(store, &profile) {
        return log_in_inside(store, &profile, &inside, arguments);
    }
    // Ctrl-C ends the agent, and Gabion then clears up after it.
    let interrupts = BlockedInterrupts::block();
    login::sign_in(store, &profile, &arguments.arguments)?;
    drop(interrupts);
    say::line(format!("logged in; sandboxes of {} now use this login, and never see it", profile.name));
    Ok(())
}

/// Logs in an agent whose tokens have to be inside its sandboxes. The user has to agree to that once.
fn log_in_inside(
    store: &Store,
    profile: &Profile,
    login: &InsideLogin,
    arguments: &arguments::Login,
) -> Result<()> {
    let name = &profile.name;
    if !login.waits_to_be_carried_over() {
        agents::installed_program(profile)?;
    }
    if !login.is_agreed_to() {
        explain_login_inside(profile);
        let agrees =
            arguments.yes || ask::confirm(&format!("Keep the login inside the sandboxes of {name}?"));
        if !agrees {
            return Err(Error::new("you have not agreed, so nothing was changed")
                .fix(format!("use a key, or agree: gabion login --yes {name}")));
        }
        login.agree()?;
        if login.waits_to_be_carried_over() {
            login.carry_over()?;
            say::line(format!("your login is carried over; sandboxes of {name} now have it"));
            return Ok(());
        }
    }
    let signing_in = login.begin_signing_in()?;
    let selection = SandboxOptions {
        workspace: Some(store.path().to_owned()),
        flags: vec![(Key::WorkspaceMode, "none".to_owned())],
        signing_in: Some(Arc::new(ConfiguredAgent::signing_in(profile.clone(), signing_in.login.clone())?)),
        ..SandboxOptions::default()
    };
    let login_arguments = profile.login.iter().flat_map(|login| &login.arguments).map(OsString::from);
    let mut command = vec![OsString::from(&profile.command)];
    command.extend(login_arguments.chain(arguments.arguments.iter().cloned()));
    run_login(store, selection, command)?;
    // The agent's exit status says little, since some agents go on to other work after the login.
    let is_logged_in = login.finish_signing_in(&signing_in)?;
    if !is_logged_in {
        return Err(login::unfinished(profile));
    }
    say::line(format!("logged in; sandboxes of {name} now have this login"));
    Ok(())
}

fn explain_login_inside(profile: &Profile) {
    let mut lines = vec![
        format!("only {} itself may hold and renew this login, so its tokens go inside", profile.command),
        format!(
            "any program in a sandbox of {} can then read them, and send them to a host that you allow",
            profile.name
        ),
    ];
    let keys = profile.keys.iter().filter_map(|key| key.variable.as_deref());
    if let Some(key) = keys.max_by_key(|name| name.ends_with("API_KEY")) {
        lines.push(format!("an API key, in {key}, stays outside: the sandbox has only a placeholder for it"));
    }
    say::lines(lines);
}

/// Runs the agent's own login command in a sandbox, which is removed afterwards.
fn run_login(store: &Store, selection: SandboxOptions, command: Vec<OsString>) -> Result<()> {
    let (config, past) =
        gabion_engine::prepare(store, EXTENSIONS, selection, None, &ImageProgress { is_quiet: true })?;
    say::warn_about_settings(&config);
    let attachment = Attachment::new(config.isolation())?;
    let run = Run {
        memory: None,
        command,
        config,
        name: None,
        directory: None,
        stdio: attachment.stdio(),
        is_input_null: attach::is_input_null(),
        afterwards: Afterwards::Remove,
        past,
    };
    let supervisor = gabion_engine::start(store, &run)?;
    let ended = attachment.relay(supervisor, |_started| {})?.summary;
    let has_succeeded = ended.code == 0 && ended.blocked.0.is_empty();
    summary::print_for_run(run.config.mode(), &ended, has_succeeded, false);
    Ok(())
}

/// Offers to log in if `command` starts an agent that has no credential. Returns whether the agent has a login now.
pub fn offer_login(store: &Store, config: &Config, command: &[OsString]) -> Result<bool> {
    let needs_no_login =
        command.iter().any(|word| ["--help", "-h", "--version"].iter().any(|flag| word == flag));
    if needs_no_login {
        return Ok(false);
    }
    let needs_login = |profile: &&Profile| {
        profile.login.is_some()
            && command.first().is_some_and(|program| Path::new(program).ends_with(&profile.command))
            && agents::program(profile).is_some()
    };
    let without_credential = config.agents.iter().filter(|agent| agent.lacks_credential());
    let Some(profile) = without_credential.map(|agent| agent.profile()).find(needs_login) else {
        return Ok(false);
    };
    let arguments = arguments::Login { agent: profile.name.clone(), yes: false, arguments: Vec::new() };
    if ask::is_possible()
        && InsideLogin::of(store, profile).is_some_and(|login| login.waits_to_be_carried_over())
    {
        login(store, &arguments)?;
        return Ok(true);
    }
    let question = format!(
        "{} has no key, and no login for Gabion. Log in now, once for all sandboxes?",
        profile.command
    );
    let agrees = ask::confirm(&question);
    if agrees {
        login(store, &arguments)?;
    }
    Ok(agrees)
}

pub fn logout(store: &Store, agent: &str) -> Result<()> {
    let name = agents::profile_name(agent);
    // Only the form of the name is checked, since a login may outlive its profile.
    gabion_policy::agent::check_name(&name)?;
    let was_logged_in = login::forget(store, &name)?;
    if was_logged_in {
        say::line(format!("forgot the login of {name}; the host's own is as it was"));
    } else {
        say::line(format!("{} was not logged in", agents::profile(&name)?.name));
    }
    Ok(())
}
