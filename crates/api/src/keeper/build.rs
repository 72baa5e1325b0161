//! Builds a template's image with the engine's builder.

use std::path::PathBuf;
use std::sync::Mutex;

use gabion_base::channel::Channel;
use gabion_base::{Context, Error, Result};
use gabion_engine::images::Library;
use gabion_engine::images::build::{Build, Watcher};
use gabion_engine::{Config, served};
use gabion_image::layer::decompressed;
use gabion_image::{Configuration, Image, Meter, Progress};
use gabion_policy::image::Reference;
use gabion_policy::units::show_size;
use gabion_store::{Service, Store};
use serde::{Deserialize, Serialize};

use super::Word;
use crate::lock;
use crate::templates::REGISTRY;

const LONGEST_LINE: usize = 2000;

#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// Of the image to make.
    pub name: String,
    pub from: From,
    pub has_host_tools: bool,
    /// The Dockerfile after its `FROM` and `SHELL`, which are its first two lines.
    pub steps: String,
    /// Archives, which the steps can copy from as [`Recipe::part`].
    pub uploads: Vec<PathBuf>,
    pub flags: Vec<(String, String)>,
    pub uses_cache: bool,
    /// The name of its key.
    pub owner: String,
}

#[derive(Serialize, Deserialize)]
pub enum From {
    HostTools,
    /// One that has been furnished already.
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

pub fn build(store: &Store, recipe: &Recipe, watcher: &impl Watcher) -> Result<()> {
    let service =
        Service { has_host_tools: recipe.has_host_tools, has_soft_limits: true, ..Service::default() };
    let selection = served::selection(store, &recipe.flags, service)?;
    let settings = Config::load(store, &selection)?.settings;
    let (library, mut parts) = (Library::open(store, &settings, watcher)?, Vec::new());
    let built = prepare(&library, recipe, &mut parts).and_then(|start| {
        let build = Build {
            selection,
            file: Some("template".into()),
            text: Some(start + &recipe.steps),
            names: vec![Reference::parse(&recipe.name)?],
            arguments: Vec::new(),
            target: None,
            uses_cache: recipe.uses_cache,
            cache_name: recipe.owner.clone(),
            pulls: false,
        };
        gabion_engine::images::build::build(store, &build, watcher).map(drop)
    });
    parts.iter().for_each(|name| drop(library.images.forget(name)));
    built
}

/// Returns the start of the Dockerfile.
fn prepare(library: &Library<'_>, recipe: &Recipe, parts: &mut Vec<Reference>) -> Result<String> {
    let (images, first) = (&library.images, Reference::parse(&Recipe::part(&recipe.name, "from"))?);
    parts.push(first.clone());
    let image = match &recipe.from {
        From::HostTools => library.furnish(None, &first)?,
        From::Template(name) => library.keep(images.get(&Reference::parse(name)?)?, parts)?,
        From::Image { name, may_pull } => {
            let name = Reference::parse(name)?;
            // An id or a digest would also find another key's template.
            let is_shared = |image: &Image| {
                let mut names = images.names().into_iter().flatten();
                names.any(|named| {
                    named.manifest == image.manifest.digest
                        && !named.name.starts_with(&format!("{REGISTRY}/"))
                })
            };
            let image = match images.find(&name)?.filter(is_shared) {
                Some(image) => image,
                None if *may_pull => library.pull(&name)?.0,
                None => {
                    return Err(Error::new(format!(
                        "{name} is not stored here, and this server does not pull from {}",
                        name.registry
                    ))
                    .fix(format!(
                        "the operator can run `gabion image pull {name}`, or: gabion serve --pull-from {}",
                        name.registry
                    )));
                }
            };
            library.furnish(Some(image), &first)?
        }
    };
    for (index, path) in recipe.uploads.iter().enumerate() {
        let layer = images.make_layer(|out| {
            let plain = std::fs::File::open(path).and_then(decompressed).cannot("read an upload")?;
            let mut plain = std::io::Read::take(plain, images.layer_limit);
            std::io::copy(&mut plain, out).cannot("read an upload")?;
            let too_large =
                || Error::new(format!("an upload expands to over {}", show_size(images.layer_limit)));
            (plain.limit() > 0).then_some(()).ok_or_else(too_large)
        })?;
        parts.push(Reference::parse(&Recipe::part(&recipe.name, index))?);
        library.keep(images.assemble(Configuration::empty(), &[layer])?, &parts[parts.len() - 1..])?;
    }
    if !recipe.has_host_tools && !library.has(&image, "/bin/bash")? {
        return Err(Error::new("the image has no /bin/bash, in which the SDKs run their commands")
            .fix("start from one that has"));
    }
    Ok(format!("FROM {first}\nSHELL [\"/bin/bash\", \"-l\", \"-c\"]\n"))
}

/// Sends a build's log to the server, a line at a time.
pub(super) struct Reporter<'a> {
    server: &'a Mutex<Channel>,
    line: Mutex<Vec<u8>>,
}

impl<'a> Reporter<'a> {
    pub fn new(server: &'a Mutex<Channel>) -> Self {
        Self { server, line: Mutex::default() }
    }

    /// With the server gone, nobody would keep the image.
    fn send(&self, line: &[u8]) {
        if lock(self.server).send(&Word::Line(String::from_utf8_lossy(line).into_owned())).is_err() {
            gabion_jail::sys::exit(1);
        }
    }

    fn end_line(&self) {
        Some(std::mem::take(&mut *lock(&self.line)))
            .filter(|line| !line.is_empty())
            .inspect(|line| self.send(line));
    }
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        self.end_line();
    }
}

impl Progress for Reporter<'_> {
    fn note(&self, line: &str) {
        self.end_line();
        self.send(line.as_bytes());
    }

    fn meter(&self, what: &str, total: u64) -> Meter {
        what.starts_with("pulling").then(|| self.note(&format!("{what} ({})", show_size(total))));
        Box::new(|_| ())
    }
}

impl Watcher for Reporter<'_> {
    fn begin(&self, _: &Config) {}

    fn output(&self, bytes: &[u8]) {
        for byte in bytes {
            let is_end = b"\r\n".contains(byte);
            lock(&self.line).extend((!is_end).then_some(byte));
            if is_end || lock(&self.line).len() >= LONGEST_LINE {
                self.end_line();
            }
        }
    }
}
