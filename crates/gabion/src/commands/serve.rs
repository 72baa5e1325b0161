//! `serve` and `env`: run the API server, and point E2B's SDKs at it.

use std::collections::BTreeMap;
use std::io::Write;

use gabion_api::{Address, Mode, Options, keys};
use gabion_base::{Result, text};
use gabion_store::Store;

use crate::progress::ImageProgress;
use crate::{arguments, say};

/// The names of environment variables, each with its value, or with `None` if it has to be unset.
type Variables = Vec<(&'static str, Option<String>)>;

pub fn serve(store: Store, mut arguments: arguments::Serve) -> Result<()> {
    let tls = match (arguments.tls_cert.take(), arguments.tls_key.take()) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        _ => None,
    };
    let options = Options {
        listen: arguments.listen,
        domain: arguments.domain.take(),
        tls,
        pulls_from: std::mem::take(&mut arguments.pull_from),
        max_sandboxes: arguments.max_sandboxes,
        has_private_ports: arguments.private_ports,
        has_soft_limits: arguments.soft_limits,
        membership: arguments.take_membership()?,
        flags: arguments.flags(),
    };
    gabion_api::serve(store, options, &ImageProgress { is_quiet: false })
}

/// Prints the variables for the SDKs. After a failure it prints ones that lead nowhere, since they are evaluated anyway.
pub fn env(arguments: &arguments::Env) -> Result<()> {
    match server_variables(arguments) {
        Ok(variables) => print_variables(variables, arguments.format.json),
        Err(error) => {
            print_variables(gabion_api::dead_end_variables(), arguments.format.json)?;
            Err(error)
        }
    }
}

/// Waits for the server, and returns its variables with a new token.
fn server_variables(arguments: &arguments::Env) -> Result<Variables> {
    let store = Store::open()?;
    let key = match arguments.key.as_deref().unwrap_or(keys::DEFAULT) {
        keys::DEFAULT => keys::create(&store, keys::DEFAULT, |_| ())?,
        name => keys::find(&store, name)?,
    };
    let mode = if arguments.mode == "domain" { Mode::Domain } else { Mode::Plain };
    let address = Address::wait_for(&store)?;
    address.variables(mode, keys::issue_token(&store, &key)?)
}

fn print_variables(variables: Variables, is_json: bool) -> Result<()> {
    if !is_json {
        return print_exports(variables);
    }
    let values: BTreeMap<&str, String> =
        variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    say::json(&values)
}

/// Prints the variables as commands for a shell.
pub fn print_exports(variables: Variables) -> Result<()> {
    say::report(|out| {
        for (name, value) in variables {
            match value {
                Some(value) => writeln!(out, "export {name}={}", text::word(value))?,
                None => writeln!(out, "unset {name}")?,
            }
        }
        Ok(())
    })
}
