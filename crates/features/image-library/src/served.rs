//! Starts the sandboxes of `gabion serve`, each from a template's image or from saved files.

use gabion_base::{Error, Result};
use gabion_sandbox::Extensions;
use gabion_sandbox::config::Config;
use gabion_sandbox::sandboxes::StoredSandbox;
use gabion_sandbox::served::{ServedSandboxSpec, sandbox_options};
use gabion_sandbox::supervisor::{Past, Run, start_lasting};
use gabion_store::{SavedState, Store};

use crate::choice::choose_image;
use crate::library::NoProgress;

/// Starts a sandbox with the snapshot's files, or else with those of the image that its flags name.
pub fn create(
    store: &Store,
    extensions: &'static dyn Extensions,
    spec: ServedSandboxSpec,
    snapshot: Option<&str>,
) -> Result<()> {
    let saved = snapshot.map(|name| store.snapshot(name)).transpose()?;
    start(store, extensions, spec, saved)
}

pub(crate) fn start(
    store: &Store,
    extensions: &'static dyn Extensions,
    spec: ServedSandboxSpec,
    saved: Option<SavedState>,
) -> Result<()> {
    let ServedSandboxSpec { name, flags, service } = spec;
    let mut config = Config::load_for_workspace(
        store,
        extensions,
        &sandbox_options(store, &flags, service)?,
        store.serve_path(),
    )?;
    choose_image(store, &mut config, saved.as_ref(), &NoProgress)?;
    let past = match saved {
        Some(saved) => Past::Saved(Box::new(saved)),
        None => Past::None,
    };
    start_lasting(store, &mut Run::lasting(config, Some(name), None, past))?;
    Ok(())
}

/// Starts a sandbox with the files of `source` for each of `specs`. Returns the error of each that did not start.
pub fn fork(
    source: &mut StoredSandbox,
    extensions: &'static dyn Extensions,
    specs: Vec<ServedSandboxSpec>,
) -> Result<Vec<Option<Error>>> {
    let store = source.store.clone();
    let lease = store.lease_layers()?;
    let (saved, _) = source.save_for_forks(extensions, &lease)?;
    let mut errors = Vec::new();
    for spec in specs {
        let name = spec.name.clone();
        let started = start(&store, extensions, spec, Some(saved.clone()));
        if started.is_ok() {
            source.log("forked", Some(name));
        }
        errors.push(started.err());
    }
    Ok(errors)
}
