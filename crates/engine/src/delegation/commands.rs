//! Runs a parent's commands that only print and end, with each name resolved among its descendants.
//!
//! Each request is taken apart whole, so that a field that is added to one has to be thought about here.

use gabion_base::{Error, Result};
use gabion_policy::units::parse_duration;
use gabion_sandbox::config::Parent;

use super::messages::{ChildDiffRequest, Command};
use crate::operation::{self, DiffRequest, Frontend, LogRequest, Operation};

/// A child's flags are limited because they are kept in its record.
const MAX_FLAGS: usize = 256;
const MAX_RULE_LENGTH: usize = 1024;

/// Runs the command. Returns false if it has failed for one of several sandboxes, and has said why.
pub(super) fn run(parent: &Parent<'_>, command: Command, frontend: &dyn Frontend) -> Result<bool> {
    let execute = |operation| operation::execute(parent.store, parent.config.extensions, operation, frontend);
    match command {
        Command::List { is_json } => {
            let descendants = parent.descendants();
            let newest_first: Vec<_> = descendants.iter().rev().collect();
            operation::show_sandboxes(&newest_first, &[], is_json, frontend)?;
        }
        Command::Diff(request) => {
            execute(Operation::Diff(diff_request(parent, request)?))?;
        }
        Command::Log(LogRequest { name, types, since, until, form, follows }) => {
            let name = Some(parent.descendant_log_id(name.as_deref())?);
            execute(Operation::Log(LogRequest { name, types, since, until, form, follows }))?;
        }
        Command::Allow { name, rules } => {
            execute(Operation::Allow { name: name_for_rules(parent, &name, &rules)?, rules })?;
        }
        Command::Deny { name, rules } => {
            execute(Operation::Deny { name: name_for_rules(parent, &name, &rules)?, rules })?;
        }
        Command::Stop { names, timeout } => {
            let names = full_names(parent, &names)?;
            let grace = parse_duration(&timeout).map_err(|error| error.at("--timeout"))?;
            return Ok(execute_for_each(parent, names, frontend, |name| Operation::Stop { name, grace }));
        }
        // `Operation::Start` would read the settings files, and a child's settings come from its parent's.
        Command::Start { names } => {
            for name in &names {
                parent.start_again(&mut parent.child(Some(name))?)?;
            }
        }
        Command::Remove { names, force } => {
            let names = full_names(parent, &names)?;
            let has_succeeded =
                execute_for_each(parent, names, frontend, |name| Operation::Remove { name, force });
            execute(Operation::CollectLayers)?;
            return Ok(has_succeeded);
        }
    }
    Ok(true)
}

/// Does an operation on each named sandbox, also after a failure. Returns whether all have succeeded.
fn execute_for_each(
    parent: &Parent<'_>,
    full_names: Vec<String>,
    frontend: &dyn Frontend,
    operation_for: impl Fn(String) -> Operation,
) -> bool {
    let mut has_succeeded = true;
    for name in full_names {
        if let Err(error) =
            operation::execute(parent.store, parent.config.extensions, operation_for(name), frontend)
        {
            frontend.warn(&error);
            has_succeeded = false;
        }
    }
    has_succeeded
}

/// Returns the names that these descendants have on the host. Any other name is an error.
fn full_names(parent: &Parent<'_>, names: &[String]) -> Result<Vec<String>> {
    names.iter().map(|name| parent.descendant(name).map(|stored| stored.sandbox.name)).collect()
}

fn diff_request(parent: &Parent<'_>, request: ChildDiffRequest) -> Result<DiffRequest> {
    let ChildDiffRequest { name, paths, shows_ignored, form, has_colours } = request;
    let child = match name {
        Some(name) => parent.descendant(&name)?,
        None => parent.child(None)?,
    };
    Ok(DiffRequest {
        name: child.sandbox.name,
        id: Some(child.record.id),
        paths,
        shows_ignored,
        form,
        has_colours,
        is_for_terminal: false,
    })
}

/// Checks that the descendant can be given these rules, and returns the name that it has on the host.
fn name_for_rules(parent: &Parent<'_>, name: &str, rules: &[String]) -> Result<String> {
    if rules.is_empty() {
        return Err(Error::new("no rule was given"));
    }
    let child = parent.descendant(name)?;
    check_flag_limits(child.record.launch.flags.len() + rules.len(), rules.iter())?;
    operation::check_rules_are_whole(rules)?;
    Ok(child.sandbox.name)
}

/// Refuses to give a child `total` flags if that is too many, or any of `rules` that is too long.
pub(super) fn check_flag_limits<'a>(total: usize, mut rules: impl Iterator<Item = &'a String>) -> Result<()> {
    if total > MAX_FLAGS || rules.any(|rule| rule.len() > MAX_RULE_LENGTH) {
        return Err(Error::new(format!(
            "a child has at most {MAX_FLAGS} flags and rules, and a rule {MAX_RULE_LENGTH} bytes"
        )));
    }
    Ok(())
}
