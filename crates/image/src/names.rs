//! Which name stands for which image, and which layer each step of a build came to.

use std::io;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, digest};
use gabion_policy::image::{Reference, Version};
use gabion_store::{Shelf, Store};
use serde::{Deserialize, Serialize};

use crate::{Image, Images, Layer};

#[derive(Clone, Serialize, Deserialize)]
pub struct Named {
    /// With nothing left out.
    pub name: String,
    pub manifest: String,
    /// What its registry calls it, which may be an index.
    pub digest: String,
    pub stored: Time,
}

/// What a step of a build came to. It has no layer if it changed nothing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Step {
    pub layer: Option<Layer>,
    pub created: Time,
}

pub(crate) fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => (read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).cannot_on("read", path))
            .map_err(|error| error.fix("delete that file, and pull or build the image again")),
    }
}

fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(value).map_err(io::Error::from);
    bytes.and_then(|bytes| gabion_store::write_durably(path, &bytes)).cannot_on("write", path)
}

/// The files of a shelf that are whole.
pub(crate) fn records_in(shelf: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(gabion_store::list(shelf)?
        .iter()
        .filter(|file| file.ends_with(".json"))
        .map(|file| shelf.join(file))
        .collect())
}

impl Named {
    pub fn short_name(&self) -> String {
        Reference::parse(&self.name).map_or(self.name.clone(), |name| name.to_string())
    }
}

/// The latest first. A name that cannot be read is an error of its own.
pub fn names(store: &Store) -> Vec<Result<Named>> {
    let paths = records_in(&store.shelf(Shelf::Names)).unwrap_or_default();
    let mut all: Vec<Result<Named>> = paths.iter().filter_map(|path| read(path).transpose()).collect();
    all.sort_by_key(|named| std::cmp::Reverse(named.as_ref().ok().map(|named| named.stored)));
    all
}

impl Images<'_> {
    fn name_path(&self, name: &Reference) -> PathBuf {
        self.store.shelf(Shelf::Names).join(digest(name.full().as_bytes()) + ".json")
    }

    pub fn names(&self) -> Vec<Result<Named>> {
        names(self.store)
    }

    pub fn find(&self, name: &Reference) -> Result<Option<Image>> {
        let named = read::<Named>(&self.name_path(name))?.or_else(|| {
            let Version::Digest(wanted) = &name.version else { return None };
            self.names()
                .into_iter()
                .flatten()
                .find(|named| [&named.digest, &named.manifest].contains(&wanted))
        });
        named.or_else(|| self.with_id(name).pop()).map(|named| self.image(&named.manifest)).transpose()
    }

    /// If `name` is the start of an image's id, as `ls` shows it, all names of that image.
    fn with_id(&self, name: &Reference) -> Vec<Named> {
        let written = name.to_string();
        let id = written
            .strip_suffix(":latest")
            .filter(|id| id.len() >= 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let Some(start) = id.map(|id| format!("sha256:{id}")) else { return Vec::new() };
        let has_it = |named: &Named| {
            self.image(&named.manifest).is_ok_and(|image| image.configured_by.digest.starts_with(&start))
        };
        self.names().into_iter().flatten().filter(has_it).collect()
    }

    pub fn get(&self, name: &Reference) -> Result<Image> {
        self.find(name)?.ok_or_else(|| self.no_image(name))
    }

    fn no_image(&self, name: &Reference) -> Error {
        let names: Vec<String> = self.names().iter().flatten().map(Named::short_name).collect();
        let meant = gabion_policy::nearest(&name.to_string(), names.iter().map(String::as_str));
        Error::new(format!("there is no image called {name}")).fix(
            meant.map_or("`gabion image ls` lists them".to_owned(), |meant| format!("did you mean {meant}?")),
        )
    }

    /// The last step of anything that makes an image. Until then it is not there.
    pub fn name(&self, name: &Reference, image: &Image, digest: Option<String>) -> Result<Named> {
        let blobs = self.store.shelf(Shelf::Blobs);
        std::fs::File::open(&blobs).and_then(|shelf| shelf.sync_all()).cannot_on("sync", blobs)?;
        let manifest = image.manifest.digest.clone();
        let named = Named {
            name: name.full(),
            digest: digest.unwrap_or(manifest.clone()),
            manifest,
            stored: Time::now(),
        };
        write(&self.name_path(name), &named).map(|()| named)
    }

    pub fn forget(&self, name: &Reference) -> Result<()> {
        match std::fs::remove_file(self.name_path(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match &self.with_id(name)[..] {
                [] => Err(self.no_image(name)),
                all => all.iter().try_for_each(|named| self.forget(&Reference::parse(&named.name)?)),
            },
            removed => removed.cannot_on("remove", self.name_path(name)),
        }
    }

    fn step_path(&self, key: &str) -> PathBuf {
        self.store.shelf(Shelf::Steps).join(format!("{key}.json"))
    }

    /// Its layer, if it has one, and when it was made.
    pub fn recall_step(&self, key: &str) -> Option<(Option<Layer>, Time)> {
        let Step { layer, created } = read(&self.step_path(key)).ok()??;
        let _ = std::fs::File::open(self.step_path(key))
            .and_then(|file| file.set_modified(std::time::SystemTime::now()));
        layer.as_ref().is_none_or(|layer| self.has_blob(layer)).then_some((layer, created))
    }

    pub fn remember_step(&self, key: &str, layer: Option<Layer>, created: Time) -> Result<()> {
        write(&self.step_path(key), &Step { layer, created })
    }
}
