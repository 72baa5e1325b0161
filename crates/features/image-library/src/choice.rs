//! Chooses the image that a new sandbox starts from.

use gabion_base::ids::IdMap;
use gabion_base::{Error, Result};
use gabion_image::{Images, Progress, RunConfig};
use gabion_policy::image::Reference;
use gabion_policy::{Access, Key};
use gabion_sandbox::config::{Config, ImageCommand};
use gabion_store::{SavedState, Store};
use gabion_view::WORKSPACE;

use crate::library::Library;

/// Gives `config` its image. A snapshot has its own, whatever the settings files say.
pub fn choose_image(
    store: &Store,
    config: &mut Config,
    saved: Option<&SavedState>,
    progress: &dyn Progress,
) -> Result<()> {
    if let Some(saved) = saved {
        config.keep_snapshot_settings(saved)?;
        use_image_of_snapshot(store, config, saved, progress)?;
    } else if let Some(name) = config.settings.image.clone() {
        use_named_image(store, config, &name, progress)?;
    }
    let Some(image) = &config.image else { return Ok(()) };
    let works_below_project =
        image.directory.as_ref().is_some_and(|directory| directory.starts_with(WORKSPACE));
    if works_below_project && config.mode().access().is_some() {
        config.notes.push(format!(
            "the project covers the image's own {WORKSPACE}; --workspace-mode none shows that"
        ));
    }
    if image.map == IdMap::Single {
        config.notes.push(
            "it has only one id, so changes of user and owner do nothing (see gabion doctor)".to_owned(),
        );
    }
    Ok(())
}

fn use_image_of_snapshot(
    store: &Store,
    config: &mut Config,
    saved: &SavedState,
    progress: &dyn Progress,
) -> Result<()> {
    let saved_name = saved.image.as_ref().map(|image| image.name.clone());
    let asked_name = config.settings.image.as_ref().map(Reference::to_string);
    if config.has_flag(Key::Image) && saved_name != asked_name {
        let saved_name = saved_name.unwrap_or_else(|| "the host's tools".to_owned());
        return Err(Error::new(format!("the snapshot was taken with {saved_name}")).fix("leave out --image"));
    }
    let Some(mut image) = saved.image.clone() else {
        config.image = None;
        return Ok(());
    };
    if config.has_flag(Key::User)
        && let Some(user) = &config.settings.user
    {
        image.user.clone_from(user);
    }
    if let Some(manifest) = &image.manifest {
        let stored = Images::open(store, progress, 0)?.image(manifest)?;
        config.image_command = command_of(stored.configuration.config);
    }
    config.image = Some(image);
    Ok(())
}

fn use_named_image(
    store: &Store,
    config: &mut Config,
    name: &Reference,
    progress: &dyn Progress,
) -> Result<()> {
    // A pull may take long, so what would fail the start is checked first.
    config.check_workspace()?;
    config.check_tier()?;
    let library = Library::open(store, &config.settings, progress)?;
    let service = config.launch.service.as_ref();
    let image = if service.is_some() {
        // The error is replaced, since a client must not be told which other images there are.
        library.images.get(name).map_err(|_| {
            Error::new("the template's image has been removed, or is damaged")
                .fix("build it again; for `base`, the operator restarts the server")
        })?
    } else {
        library.find_or_pull(name)?
    };
    let writes_to_host = config.mode().access() == Some(Access::ReadWrite)
        || config.settings.mounts.iter().any(|mount| mount.access == Access::ReadWrite);
    config.image = Some(library.sandbox_image(name, &image, writes_to_host, service)?);
    config.image_command = command_of(image.configuration.config);
    Ok(())
}

fn command_of(config: RunConfig) -> ImageCommand {
    ImageCommand { entrypoint: config.entrypoint, arguments: config.cmd }
}
