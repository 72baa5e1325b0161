//! Builds and removes the images of the server's templates.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result};
use gabion_image::layer::decompressed;
use gabion_image::{Configuration, Image, Images};
use gabion_policy::image::Reference;
use gabion_policy::units::show_size;
use gabion_store::{Service, Store};
use serde::{Deserialize, Serialize};

use crate::build::{Build, Watcher};
use crate::library::Library;
use crate::library::NoProgress;
use gabion_sandbox::config::{Config, Extensions};
use gabion_sandbox::{garbage, served};

/// The registry in the names of templates' images. No such host can exist, so none of them is ever pulled.
pub const TEMPLATE_REGISTRY: &str = "gabion.invalid";

/// What a template's sandboxes start from.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TemplateSource {
    Image(String),
    Snapshot(String),
}

/// How a template's image is built.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// The name of the image to make.
    pub name: String,
    pub from: BaseImage,
    pub has_host_tools: bool,
    /// The Dockerfile after its `FROM` and `SHELL`, which are its first two lines.
    pub steps: String,
    /// Archives, which the steps can copy from by the names that [`Recipe::part`] gives.
    pub uploads: Vec<PathBuf>,
    pub flags: Vec<(String, String)>,
    pub uses_cache: bool,
    /// The name of the key that the template belongs to.
    pub owner: String,
}

/// What a build starts from.
#[derive(Serialize, Deserialize)]
pub enum BaseImage {
    HostTools,
    /// The image of another template, which has the sandboxes' user already.
    Template(String),
    Image {
        name: String,
        may_pull: bool,
    },
}

impl Recipe {
    /// The name of an image that lasts only as long as the build.
    pub fn part(name: &str, part: impl std::fmt::Display) -> String {
        format!("{name}-{part}")
    }
}

pub fn build(
    store: &Store,
    extensions: &'static dyn Extensions,
    recipe: &Recipe,
    watcher: &dyn Watcher,
) -> Result<()> {
    let service =
        Service { has_host_tools: recipe.has_host_tools, has_soft_limits: true, ..Service::default() };
    let selection = served::sandbox_options(store, &recipe.flags, service)?;
    let settings = Config::load(store, extensions, &selection)?.settings;
    let library = Library::open(store, &settings, watcher)?;
    let mut parts = Vec::new();
    let built = make_parts(&library, recipe, &mut parts).and_then(|first_lines| {
        let build = Build {
            selection,
            file: Some("template".into()),
            text: Some(first_lines + &recipe.steps),
            names: vec![Reference::parse(&recipe.name)?],
            arguments: Vec::new(),
            target: None,
            uses_cache: recipe.uses_cache,
            cache_name: recipe.owner.clone(),
            pulls: false,
        };
        crate::build::build(store, extensions, &build, watcher)
    });
    for name in &parts {
        let _ = library.images.forget(name);
    }
    built.map(drop)
}

/// Makes the images that the steps start from and copy from, and adds their names to `parts`. Returns the Dockerfile's
/// first lines.
fn make_parts(library: &Library<'_>, recipe: &Recipe, parts: &mut Vec<Reference>) -> Result<String> {
    let base_name = Reference::parse(&Recipe::part(&recipe.name, "from"))?;
    parts.push(base_name.clone());
    let base = match &recipe.from {
        BaseImage::HostTools => library.furnish(None, &base_name)?,
        BaseImage::Template(name) => library.keep(library.images.get(&Reference::parse(name)?)?, parts)?,
        BaseImage::Image { name, may_pull } => {
            let image = find_or_pull(library, &Reference::parse(name)?, *may_pull)?;
            library.furnish(Some(image), &base_name)?
        }
    };
    for (index, path) in recipe.uploads.iter().enumerate() {
        let name = Reference::parse(&Recipe::part(&recipe.name, index))?;
        parts.push(name.clone());
        library.keep(image_of_upload(&library.images, path)?, &[name])?;
    }
    if !recipe.has_host_tools && !library.has(&base, "/bin/bash")? {
        return Err(Error::new("the image has no /bin/bash, in which the SDKs run their commands")
            .fix("start from one that has"));
    }
    Ok(format!("FROM {base_name}\nSHELL [\"/bin/bash\", \"-l\", \"-c\"]\n"))
}

fn find_or_pull(library: &Library<'_>, name: &Reference, may_pull: bool) -> Result<Image> {
    // An id or a digest would also find another key's template.
    let is_shared = |image: &Image| {
        let mut names = library.images.names().into_iter().flatten();
        names.any(|named| {
            named.manifest == image.manifest.digest
                && !named.name.starts_with(&format!("{TEMPLATE_REGISTRY}/"))
        })
    };
    if let Some(image) = library.images.find(name)?.filter(is_shared) {
        return Ok(image);
    }
    if may_pull {
        return Ok(library.pull(name)?.0);
    }
    let registry = &name.registry;
    Err(Error::new(format!("{name} is not stored here, and this server does not pull from {registry}")).fix(
        format!("the operator can run `gabion image pull {name}`, or: gabion serve --pull-from {registry}"),
    ))
}

/// Makes an image whose one layer is the archive at `path`.
fn image_of_upload(images: &Images<'_>, path: &Path) -> Result<Image> {
    let layer = images.make_layer(|out| {
        let plain = std::fs::File::open(path).and_then(decompressed).cannot("read an upload")?;
        let mut plain = std::io::Read::take(plain, images.layer_limit);
        std::io::copy(&mut plain, out).cannot("read an upload")?;
        if plain.limit() == 0 {
            return Err(Error::new(format!("an upload expands to over {}", show_size(images.layer_limit))));
        }
        Ok(())
    })?;
    images.assemble(Configuration::empty(), &[layer])
}

/// Removes what templates were made of. Sandboxes that were started from them keep what they need.
pub fn release(store: &Store, extensions: &dyn Extensions, sources: &[TemplateSource]) {
    for source in sources {
        let _ = match source {
            TemplateSource::Snapshot(name) => store.remove_snapshot(name),
            TemplateSource::Image(name) => forget_image_and_parts(store, name),
        };
    }
    garbage::collect_layers(store, extensions);
}

/// A build that was ended leaves its parts, whose names start with that of its image.
fn forget_image_and_parts(store: &Store, name: &str) -> Result<()> {
    let images = Images::open(store, &NoProgress, 0)?;
    for named in images.names().into_iter().flatten() {
        if named.name.starts_with(name)
            && let Ok(reference) = Reference::parse(&named.name)
        {
            let _ = images.forget(&reference);
        }
    }
    Ok(())
}
