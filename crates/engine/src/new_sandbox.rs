//! Gathers all that a new sandbox starts with: its settings, secrets, image, agents and saved files.

use gabion_base::Result;
use gabion_image::Progress;
use gabion_image_library::choose_image;
use gabion_policy::{Key, WorkspaceMode};
use gabion_sandbox::config::{Config, Extensions, SandboxOptions};
use gabion_sandbox::saving::{fit_to_workspace, has_project_files};
use gabion_sandbox::supervisor::Past;
use gabion_store::{SavedState, Store};

/// Returns the settings of a new sandbox, with its secrets and its image, and what the sandbox starts from.
pub fn prepare(
    store: &Store,
    extensions: &'static dyn Extensions,
    mut options: SandboxOptions,
    snapshot: Option<&str>,
    progress: &dyn Progress,
) -> Result<(Config, Past)> {
    let Some(snapshot) = snapshot else {
        let config = Config::load(store, extensions, &options)?;
        return Ok((complete_config(store, config, None, progress)?, Past::None));
    };
    let saved = store.snapshot(snapshot)?;
    if saved.workspace_mode == WorkspaceMode::None && options.workspace.is_none() {
        options.flags.insert(0, (Key::WorkspaceMode, saved.workspace_mode.to_string()));
    }
    let is_in_project = std::env::current_dir().is_ok_and(|current| current.starts_with(&saved.workspace));
    let uses_saved_workspace = options.workspace.is_none()
        && has_project_files(&saved)
        && (is_in_project || saved.project.is_some());
    let config = if uses_saved_workspace {
        Config::load_for_workspace(store, extensions, &options, saved.workspace.clone())?
    } else {
        Config::load(store, extensions, &options)?
    };
    let saved = fit_to_workspace(saved, &config.workspace, config.mode())?;
    let config = complete_config(store, config, Some(&saved), progress)?;
    Ok((config, Past::Saved(Box::new(saved))))
}

fn complete_config(
    store: &Store,
    config: Config,
    saved: Option<&SavedState>,
    progress: &dyn Progress,
) -> Result<Config> {
    // The secrets come first, since a password manager may not work in the user namespace that an image needs.
    let mut config = config.fetch_secrets(None)?;
    choose_image(store, &mut config, saved, progress)?;
    config.prepare_agents(store)
}
