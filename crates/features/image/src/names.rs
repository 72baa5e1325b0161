//! The records that point to blobs: which name stands for which image, and which layer each step of a build made.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gabion_base::{Context, Error, Result, Time, digest};
use gabion_policy::image::{Reference, Version};
use gabion_store::{ImageDirectory, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Image, Images, Layer};

/// How many digits of an image's id a user has to give.
const MIN_ID_LENGTH: usize = 12;

/// The stored record of one name of an image.
#[derive(Clone, Serialize, Deserialize)]
pub struct NameRecord {
    /// The name in full, with its registry and its tag or digest.
    pub name: String,
    /// The digest of the image's manifest.
    pub manifest: String,
    /// The digest under which its registry has the image, which may be that of an index.
    pub digest: String,
    /// When the image got this name.
    pub stored: Time,
}

impl NameRecord {
    /// Returns the name as a user would write it, without the parts that are defaults.
    pub fn short_name(&self) -> String {
        Reference::parse(&self.name).map_or(self.name.clone(), |name| name.to_string())
    }
}

/// The cached result of one step of a build.
#[derive(Serialize, Deserialize)]
pub(crate) struct StepRecord {
    /// It is `None` if the step changed no file.
    pub layer: Option<Layer>,
    pub created: Time,
}

/// Returns `None` if there is no such file.
pub(crate) fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = match std::fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).map_err(io::Error::from),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error),
    };
    parsed
        .cannot_on("read", path)
        .map_err(|error| error.fix("delete that file, and pull or build the image again"))
}

fn write_record(path: &Path, record: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(record).map_err(io::Error::from).cannot_on("write", path)?;
    gabion_store::write_durably(path, &bytes).cannot_on("write", path)
}

/// Lists the records in a directory, without any files that are still being written.
pub(crate) fn record_paths(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let files = gabion_store::list(directory)?;
    Ok(files.iter().filter(|file| file.ends_with(".json")).map(|file| directory.join(file)).collect())
}

/// Returns the names of all images, newest first. Each record that cannot be read gives an error of its own.
pub fn names(store: &Store) -> Vec<Result<NameRecord>> {
    let paths = record_paths(&store.image_directory(ImageDirectory::Names)).unwrap_or_default();
    let mut records: Vec<Result<NameRecord>> =
        paths.iter().filter_map(|path| read_record(path).transpose()).collect();
    records.sort_by_key(|record| std::cmp::Reverse(record.as_ref().ok().map(|record| record.stored)));
    records
}

impl Images<'_> {
    fn name_path(&self, name: &Reference) -> PathBuf {
        self.store.image_directory(ImageDirectory::Names).join(digest(name.full().as_bytes()) + ".json")
    }

    /// See [`names`].
    pub fn names(&self) -> Vec<Result<NameRecord>> {
        names(self.store)
    }

    /// Finds a stored image by its name, or else by its digest, or else by the start of its id.
    pub fn find(&self, name: &Reference) -> Result<Option<Image>> {
        let record = read_record::<NameRecord>(&self.name_path(name))?
            .or_else(|| self.record_by_digest(name))
            .or_else(|| self.records_by_id(name).pop());
        match record {
            Some(record) => self.image(&record.manifest).map(Some),
            None => Ok(None),
        }
    }

    /// If `name` has a digest, returns the newest record of the image with that digest.
    fn record_by_digest(&self, name: &Reference) -> Option<NameRecord> {
        let Version::Digest(digest) = &name.version else { return None };
        self.names()
            .into_iter()
            .flatten()
            .find(|record| record.digest == *digest || record.manifest == *digest)
    }

    /// If `name` is the start of an image's id, as `gabion image ls` shows it, returns all records of that image.
    fn records_by_id(&self, name: &Reference) -> Vec<NameRecord> {
        // An id parses as a name with the default tag.
        let text = name.to_string();
        let Some(id) = text.strip_suffix(":latest") else { return Vec::new() };
        if id.len() < MIN_ID_LENGTH || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Vec::new();
        }
        let prefix = format!("sha256:{id}");
        let has_id = |record: &NameRecord| {
            self.image(&record.manifest)
                .is_ok_and(|image| image.config_descriptor.digest.starts_with(&prefix))
        };
        self.names().into_iter().flatten().filter(has_id).collect()
    }

    /// Like [`Self::find`], but a missing image is an error.
    pub fn get(&self, name: &Reference) -> Result<Image> {
        self.find(name)?.ok_or_else(|| self.no_such_image(name))
    }

    fn no_such_image(&self, name: &Reference) -> Error {
        let names: Vec<String> = self.names().iter().flatten().map(NameRecord::short_name).collect();
        let fix = match gabion_policy::nearest(&name.to_string(), names.iter().map(String::as_str)) {
            Some(nearest) => format!("did you mean {nearest}?"),
            None => "`gabion image ls` lists them".to_owned(),
        };
        Error::new(format!("there is no image called {name}")).fix(fix)
    }

    /// Gives an image a name. `digest` is the one that its registry has for it, if it was pulled.
    ///
    /// This is the last step of anything that makes an image, which cannot be found until then.
    pub fn name(&self, name: &Reference, image: &Image, digest: Option<String>) -> Result<NameRecord> {
        // The blobs' directory entries reach the disk before a record points to them.
        let blobs = self.store.image_directory(ImageDirectory::Blobs);
        File::open(&blobs).and_then(|directory| directory.sync_all()).cannot_on("sync", blobs)?;
        let manifest = image.manifest.digest.clone();
        let record = NameRecord {
            name: name.full(),
            digest: digest.unwrap_or(manifest.clone()),
            manifest,
            stored: Time::now(),
        };
        write_record(&self.name_path(name), &record)?;
        Ok(record)
    }

    /// Removes a name, or all names of the image whose id `name` is. The blobs stay until they are collected.
    pub fn forget(&self, name: &Reference) -> Result<()> {
        let path = self.name_path(name);
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.forget_by_id(name),
            removed => removed.cannot_on("remove", path),
        }
    }

    fn forget_by_id(&self, id: &Reference) -> Result<()> {
        let records = self.records_by_id(id);
        if records.is_empty() {
            return Err(self.no_such_image(id));
        }
        for record in records {
            self.forget(&Reference::parse(&record.name)?)?;
        }
        Ok(())
    }

    fn step_path(&self, key: &str) -> PathBuf {
        self.store.image_directory(ImageDirectory::Steps).join(format!("{key}.json"))
    }

    /// Looks a step of a build up in the cache. Returns its layer, if it made one, and when it ran.
    pub fn recall_step(&self, key: &str) -> Option<(Option<Layer>, Time)> {
        let path = self.step_path(key);
        let StepRecord { layer, created } = read_record(&path).ok()??;
        // A step expires by the time of its last use.
        if let Ok(file) = File::open(&path) {
            let _ = file.set_modified(SystemTime::now());
        }
        if layer.as_ref().is_some_and(|layer| !self.has_blob(layer)) {
            return None;
        }
        Some((layer, created))
    }

    /// Puts the result of a step of a build in the cache.
    pub fn remember_step(&self, key: &str, layer: Option<Layer>, created: Time) -> Result<()> {
        write_record(&self.step_path(key), &StepRecord { layer, created })
    }
}
