//! `image`: pulls, builds, imports, pushes, lists and removes images.

use gabion_base::{Result, Time, text};
use gabion_engine::EXTENSIONS;
use gabion_engine::images::build::{Build, build};
use gabion_engine::images::{Library, new_name};
use gabion_engine::{Config, SandboxOptions, prune};
use gabion_image::{Image, Images, NameRecord, Progress};
use gabion_policy::Variable;
use gabion_policy::image::Reference;
use gabion_policy::units::show_duration;
use gabion_store::Store;
use serde::Serialize;

use super::{prepare_to_read_sandboxes, try_each_name};
use crate::arguments::{self, Common, ImageCommand, Tags};
use crate::progress::ImageProgress;
use crate::say::{self, size};

const QUIET: ImageProgress = ImageProgress { is_quiet: true };

#[derive(Serialize)]
struct ImageJson<'a> {
    created: Option<Time>,
    /// The digest of the manifest.
    digest: &'a str,
    /// The digest of the configuration.
    id: &'a str,
    layers: usize,
    name: String,
    size_bytes: u64,
}

impl<'a> ImageJson<'a> {
    fn new(name: String, image: &'a Image) -> Self {
        Self {
            created: image.configuration.created(),
            digest: &image.manifest.digest,
            id: &image.config_descriptor.digest,
            layers: image.layers.len(),
            name,
            size_bytes: image.size(),
        }
    }
}

pub fn image(store: &Store, command: ImageCommand) -> Result<u8> {
    match command {
        ImageCommand::Pull(arguments::Pull { name, common }) => {
            let name = Reference::parse(&name)?;
            with_library(store, common, "pulled", &name, |library| {
                library.pull(&name).map(|(image, _)| image)
            })?;
        }
        ImageCommand::Push(arguments::Push { name, destination, common }) => {
            let destination = Reference::parse(destination.as_ref().unwrap_or(&name))?;
            let name = Reference::parse(&name)?;
            with_library(store, common, "pushed", &destination, |library| library.push(&name, &destination))?;
        }
        ImageCommand::Import(arguments::Import { file, names, common }) => {
            let names = parse_tags(&names)?;
            with_library(store, common, "imported", &names[0], |library| library.import(&file, &names))?;
        }
        ImageCommand::Commit(arguments::Commit { snapshot, names, common }) => {
            let names = parse_tags(&names)?;
            with_library(store, common, "saved", &names[0], |library| library.commit(&snapshot, &names))?;
        }
        ImageCommand::Build(arguments) => build_image(store, *arguments)?,
        ImageCommand::Tag { name, new } => {
            let images = Images::open(store, &QUIET, 0)?;
            let new = new_name(&new)?;
            let image = images.get(&Reference::parse(&name)?)?;
            images.name(&new, &image, None)?;
        }
        ImageCommand::Ls(format) => list(store, format.json)?,
        ImageCommand::Rm { names } => return Ok(remove(store, &names)),
    }
    Ok(0)
}

fn parse_tags(tags: &Tags) -> Result<Vec<Reference>> {
    tags.tags.iter().map(|name| new_name(name)).collect()
}

/// Opens the library with the user's settings, does `work` in it, and reports on the image that this returns.
fn with_library(
    store: &Store,
    common: Common,
    verb: &str,
    name: &Reference,
    work: impl FnOnce(&Library<'_>) -> Result<Image>,
) -> Result<()> {
    let progress = ImageProgress { is_quiet: common.quiet };
    let config = Config::load(store, EXTENSIONS, &common.registries.into())?;
    say::warn_about_settings(&config);
    gabion_engine::allow_many_descriptors();
    let image = work(&Library::open(store, &config.settings, &progress)?)?;
    report_done(&progress, verb, name, &image, common.format.json)
}

fn build_image(store: &Store, arguments: arguments::Build) -> Result<()> {
    let arguments::Build { context, names, file, build_arg, target, no_cache, pull, common, walls } =
        arguments;
    let names = parse_tags(&names)?;
    let mut build_arguments = Vec::new();
    for text in &build_arg {
        let Variable { name, value } = Variable::parse(text).map_err(|error| error.at("--build-arg"))?;
        if let Some(value) = value.or_else(|| std::env::var(&name).ok()) {
            build_arguments.push((name, value));
        }
    }
    let flags = [walls.flags(), common.registries.flags()].concat();
    let request = Build {
        selection: SandboxOptions { workspace: Some(context), flags, ..SandboxOptions::default() },
        file,
        text: None,
        names,
        arguments: build_arguments,
        target,
        uses_cache: !no_cache,
        cache_name: String::new(),
        pulls: pull,
    };
    let progress = ImageProgress { is_quiet: common.quiet };
    gabion_engine::allow_many_descriptors();
    let image = build(store, EXTENSIONS, &request, &progress)?;
    report_done(&progress, "built", &request.names[0], &image, common.format.json)
}

/// Says what was done with an image. `verb` is in the past tense, such as `pulled`.
fn report_done(
    progress: &ImageProgress,
    verb: &str,
    name: &Reference,
    image: &Image,
    is_json: bool,
) -> Result<()> {
    let layers = text::count(image.layers.len(), "layer");
    let id = image.config_descriptor.short();
    progress.note(&format!("{verb} {name} ({id}): {layers}, {} packed", size(image.size())));
    if is_json {
        say::json(&ImageJson::new(name.to_string(), image))?;
    }
    Ok(())
}

/// Removes the names, and then the layers that nothing uses any more. Returns the exit status.
fn remove(store: &Store, names: &[String]) -> u8 {
    let status = try_each_name(names, |name| {
        let images = Images::open(store, &QUIET, 0)?;
        images.forget(&Reference::parse(name)?)?;
        say::line(format!("removed {name}"));
        Ok(())
    });
    prepare_to_read_sandboxes(store);
    prune::collect_images(store, prune::AFTER_REMOVAL);
    status
}

fn list(store: &Store, is_json: bool) -> Result<()> {
    if !store.has_had_images() {
        return print_list(&[], is_json);
    }
    let images = Images::open(store, &QUIET, 0)?;
    let mut listed = Vec::new();
    for record in images.names() {
        match record {
            Ok(record) => match images.image(&record.manifest) {
                Ok(image) => listed.push((record, image)),
                Err(error) => say::error(&error.at(record.short_name())),
            },
            Err(error) => say::error(&error),
        }
    }
    print_list(&listed, is_json)
}

fn print_list(listed: &[(NameRecord, Image)], is_json: bool) -> Result<()> {
    if is_json {
        let entries = listed.iter().map(|(record, image)| ImageJson::new(record.short_name(), image));
        return say::json(&entries.collect::<Vec<_>>());
    }
    let mut rows = vec![["NAME", "ID", "STORED", "LAYERS", "PACKED"].map(str::to_owned)];
    for (record, image) in listed {
        rows.push([
            text::escape(record.short_name()),
            image.config_descriptor.short().to_owned(),
            show_duration(Time::now().since(record.stored)) + " ago",
            image.layers.len().to_string(),
            size(image.size()),
        ]);
    }
    say::table(&rows)
}
