//! `keys`: makes, lists and revokes the server's API keys.

use std::io::Write;

use gabion_api::holdings::{self, Holdings};
use gabion_api::keys;
use gabion_base::{Error, Result, Time};
use gabion_protocol::key::{Key, Quotas};
use gabion_store::Store;
use serde::Serialize;

use super::prepare_to_read_sandboxes;
use crate::arguments::{KeyQuotas, KeysCommand};
use crate::say;

#[derive(Serialize)]
struct KeyJson<'a> {
    name: &'a str,
    created: Time,
    quotas: Quotas,
    owns: Holdings,
}

pub fn keys(store: &Store, command: KeysCommand) -> Result<()> {
    match command {
        KeysCommand::Create(arguments) => {
            let token = keys::issue_token(store, &create_or_update(store, &arguments)?)?;
            say::report(|out| writeln!(out, "{token}"))
        }
        KeysCommand::Set(arguments) => set_quotas(store, &arguments),
        KeysCommand::Ls(format) => list(store, format.json),
        KeysCommand::Revoke { name } => {
            keys::revoke(store, &keys::find(store, &name)?)?;
            say::line(format!("no token of {name} works any more; for a new one: gabion keys create {name}"));
            Ok(())
        }
        KeysCommand::Rm { name, force } => remove(store, &name, force),
    }
}

/// Makes the key if it is new, and sets the quotas that were given.
fn create_or_update(store: &Store, arguments: &KeyQuotas) -> Result<Key> {
    keys::create(store, &arguments.name, |quotas| {
        quotas.sandboxes = arguments.max_sandboxes.unwrap_or(quotas.sandboxes);
        quotas.templates = arguments.max_templates.unwrap_or(quotas.templates);
        quotas.volumes = arguments.max_volumes.unwrap_or(quotas.volumes);
        quotas.secrets = arguments.max_secrets.unwrap_or(quotas.secrets);
    })
}

fn set_quotas(store: &Store, arguments: &KeyQuotas) -> Result<()> {
    let quotas =
        [arguments.max_sandboxes, arguments.max_templates, arguments.max_volumes, arguments.max_secrets];
    if quotas.iter().all(Option::is_none) {
        return Err(Error::new("no quota was given").fix("add one, such as --max-sandboxes 10"));
    }
    // Unlike `keys create`, this refuses a key that does not exist.
    keys::find(store, &arguments.name)?;
    create_or_update(store, arguments)?;
    Ok(())
}

fn remove(store: &Store, name: &str, force: bool) -> Result<()> {
    let key = keys::find(store, name)?;
    if !force && owns_anything(&holdings::of(store, &key)) {
        return Err(Error::new(format!("{name} still owns sandboxes, templates, volumes or secrets"))
            .fix(format!("see `gabion keys ls`, or delete them with it: gabion keys rm --force {name}")));
    }
    prepare_to_read_sandboxes(store);
    holdings::remove_key(store, &key)?;
    say::line(format!("removed {name}"));
    Ok(())
}

fn owns_anything(owns: &Holdings) -> bool {
    !owns.sandboxes.is_empty() || owns.templates > 0 || owns.volumes > 0 || owns.secrets > 0
}

fn list(store: &Store, is_json: bool) -> Result<()> {
    let all = keys::all(store);
    let entries: Vec<KeyJson<'_>> = all
        .iter()
        .map(|key| KeyJson {
            name: &key.name,
            created: key.created,
            quotas: key.quotas,
            owns: holdings::of(store, key),
        })
        .collect();
    if is_json {
        return say::sorted_json(&entries);
    }
    let mut rows = vec![["NAME", "SANDBOXES", "TEMPLATES", "VOLUMES", "SECRETS"].map(str::to_owned)];
    for KeyJson { name, quotas, owns, .. } in entries {
        rows.push([
            name.to_owned(),
            format!("{} of {}", owns.sandboxes.len(), quotas.sandboxes),
            format!("{} of {}", owns.templates, quotas.templates),
            format!("{} of {}", owns.volumes, quotas.volumes),
            format!("{} of {}", owns.secrets, quotas.secrets),
        ]);
    }
    say::table(&rows)
}
