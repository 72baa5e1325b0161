//! Imports an image from a file or a directory: a root filesystem's archive, what `docker save` writes, or an OCI
//! layout. The last two are called saved images here.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text, tree};
use gabion_policy::image::{Reference, Version};
use gabion_policy::paths::normalize;
use serde::Deserialize;

use crate::blobs::{BUFFER_SIZE, MeteredReader};
use crate::format::{
    Configuration, Descriptor, Image, Layer, MAX_DOCUMENT_SIZE, Manifest, digest_mismatch, layer_too_large,
    parse_json,
};
use crate::layer::{Archive, Kind, decompressed};
use crate::{Draft, Images};

const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";
/// An archive with this many members or more is taken for a root filesystem.
const MAX_SAVED_FILES: usize = 10_000;

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerIndexEntry {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

/// The files of a saved image.
enum SavedFiles {
    Directory(PathBuf),
    /// The files have been copied out of an archive.
    Extracted {
        /// Where each file's copy is, by its name in the archive.
        copies: HashMap<PathBuf, PathBuf>,
        /// The target of each link in the archive. The links are followed in memory, and never made.
        links: HashMap<PathBuf, PathBuf>,
        _draft: Draft,
    },
}

impl SavedFiles {
    fn open(&self, name: &Path) -> Result<File> {
        self.try_open(name).cannot_on("read its", name)
    }

    fn try_open(&self, name: &Path) -> io::Result<File> {
        match self {
            Self::Directory(directory) => Ok(tree::open_file(tree::open_root(directory)?, name)?),
            Self::Extracted { copies, links, .. } => {
                let real = gabion_store::rooted::resolve(name, |real| links.get(real).cloned())?;
                File::open(copies.get(&real).ok_or(io::ErrorKind::NotFound)?)
            }
        }
    }

    fn read_document(&self, name: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name)?.take(MAX_DOCUMENT_SIZE).read_to_end(&mut bytes).cannot_on("read its", name)?;
        Ok(bytes)
    }
}

/// Whether a saved image could have this path. No root filesystem has only such names at its top.
fn could_be_in_saved_image(path: &Path) -> bool {
    let first = path.iter().next().unwrap_or_default().to_string_lossy();
    let is_digest = first
        .trim_start_matches("sha256:")
        .get(..64)
        .is_some_and(|start| start.bytes().all(|byte| byte.is_ascii_hexdigit()));
    is_digest || ["", "blobs", "oci-layout", "repositories", OCI_INDEX, DOCKER_INDEX].contains(&&*first)
}

/// Returns the entries of an index that belong to the image to import, of which there is at least one. That image is
/// the only one, or else the one that is called `name`.
fn select_entries<T>(
    mut entries: Vec<T>,
    name: &Reference,
    names_of: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let mut distinct_names: Vec<Vec<String>> =
        entries.iter().map(&names_of).filter(|names| !names.is_empty()).collect();
    distinct_names.dedup();
    if distinct_names.len() > 1 {
        // An OCI layout may name an image by its tag alone.
        let is_wanted = |other: &String| {
            Reference::parse(other).as_ref() == Ok(name) || name.version == Version::Tag(other.clone())
        };
        entries.retain(|entry| names_of(entry).iter().any(is_wanted));
    }
    if entries.is_empty() {
        let shown: Vec<String> = distinct_names.into_iter().flatten().take(10).collect();
        return Err(Error::new(format!(
            "it does not hold exactly one image: {}",
            text::escape(shown.join(", "))
        ))
        .fix("give -t one of its names, or save one image alone"));
    }
    Ok(entries)
}

/// Returns the names that the annotations of an entry in an OCI index give to its image.
fn annotated_names(entry: &Descriptor) -> Vec<String> {
    entry
        .annotations
        .iter()
        .flatten()
        .filter(|(key, _)| key.ends_with("image.ref.name") || key.ends_with("image.name"))
        .map(|(_, name)| name.clone())
        .collect()
}

fn path_in_layout(blob: &Descriptor) -> Result<PathBuf> {
    Ok(Path::new("blobs/sha256").join(blob.hex()?))
}

impl Images<'_> {
    /// Stores the image at `path`, where `-` is standard input. `name` picks one if there are several. The image is
    /// neither unpacked nor named yet.
    pub fn import(&self, path: &Path, name: &Reference) -> Result<Image> {
        if path.is_dir() {
            return self.import_saved(&SavedFiles::Directory(path.to_owned()), name)?.ok_or_else(|| {
                Error::new("it is a directory, and no OCI layout")
                    .fix("for a root filesystem, make a tar archive of it first")
            });
        }
        let draft = self.draft()?;
        let spooled = draft.0.join("input");
        let mut path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        // The input may have to be read twice, which a pipe does not allow.
        if !path.metadata().cannot("read it")?.is_file() {
            let mut input = File::open(path).cannot("read it")?;
            io::copy(&mut input, &mut File::create(&spooled).cannot("read it")?).cannot("read it")?;
            path = &spooled;
        }
        if let Some(files) = self.extract_saved_files(path)?
            && let Some(image) = self.import_saved(&files, name)?
        {
            return Ok(image);
        }
        let mut configuration = Configuration::empty();
        configuration.note("gabion image import", true, Time::now());
        let layer = self.recompress(File::open(path).cannot("read it")?)?;
        self.assemble(configuration, &[layer])
    }

    /// Stores an archive, in any compression or none, as a layer.
    fn recompress(&self, file: File) -> Result<Layer> {
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        let meter = self.progress.meter("reading a layer", size);
        let plain = decompressed(MeteredReader { inner: file, meter }).cannot("read it")?;
        let mut plain = plain.take(self.layer_limit.saturating_add(1));
        self.make_layer(|out| match io::copy(&mut plain, out).cannot("read it")? {
            0 => Err(Error::new("it is empty")),
            length if length > self.layer_limit => Err(layer_too_large(self.layer_limit)),
            _ => Ok(()),
        })
    }

    /// Copies the files out of a saved image's archive. Returns `None` as soon as the archive turns out to be a root
    /// filesystem.
    fn extract_saved_files(&self, path: &Path) -> Result<Option<SavedFiles>> {
        let plain = File::open(path).and_then(decompressed).cannot("read it")?;
        let mut archive =
            Archive::new(BufReader::with_capacity(BUFFER_SIZE, plain), self.layer_limit.saturating_mul(4));
        let mut copies = HashMap::new();
        let mut links = HashMap::new();
        let draft = self.draft()?;
        for number in 0..MAX_SAVED_FILES {
            let Some(member) = archive.next_member()? else {
                return Ok(Some(SavedFiles::Extracted { copies, links, _draft: draft }));
            };
            if !could_be_in_saved_image(&member.path) {
                break;
            }
            match member.kind {
                Kind::File(_) => {
                    let copy = draft.0.join(number.to_string());
                    let mut file = File::create(&copy).cannot_on("read its", &member.path)?;
                    archive.copy_to(&mut file).cannot_on("read its", &member.path)?;
                    copies.insert(member.path, copy);
                }
                Kind::Symlink(target) => {
                    links.insert(member.path, target);
                }
                Kind::Link(target) => {
                    links.insert(member.path, normalize(&Path::new("/").join(target)));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Returns `None` if the files have no index, and so are not a saved image.
    fn import_saved(&self, files: &SavedFiles, name: &Reference) -> Result<Option<Image>> {
        // Docker writes both indexes. Its own comes first, because its OCI index may list platforms that it has not
        // saved.
        if let Ok(index) = files.read_document(DOCKER_INDEX.as_ref()) {
            self.import_docker_save(files, &index, name).map(Some)
        } else if let Ok(index) = files.read_document(OCI_INDEX.as_ref()) {
            self.import_oci_layout(files, &index, name).map(Some)
        } else {
            Ok(None)
        }
    }

    fn import_docker_save(&self, files: &SavedFiles, index: &[u8], name: &Reference) -> Result<Image> {
        let entries: Vec<DockerIndexEntry> = parse_json(index, DOCKER_INDEX)?;
        let entry =
            select_entries(entries, name, |entry| entry.repo_tags.clone().unwrap_or_default())?.remove(0);
        let configuration = files.read_document(&entry.config)?;
        let layer_paths = entry.layers.unwrap_or_default();
        parse_json::<Configuration>(&configuration, "configuration")?.validate(layer_paths.len())?;

        let mut layers = Vec::new();
        for path in &layer_paths {
            layers.push(self.recompress(files.open(path)?)?);
        }
        let image = self.assemble_from_json(configuration, &layers)?;
        for (stated, actual) in image.layers.iter().zip(&layers) {
            if stated.diff_id != actual.diff_id {
                return Err(digest_mismatch(&stated.diff_id));
            }
        }
        Ok(image)
    }

    fn import_oci_layout(&self, files: &SavedFiles, index: &[u8], name: &Reference) -> Result<Image> {
        let index: Manifest = parse_json(index, OCI_INDEX)?;
        let entries = select_entries(index.manifests.unwrap_or_default(), name, annotated_names)?;
        let (image, documents) =
            Image::read_from_entries(entries, &|blob, _| files.read_document(&path_in_layout(blob)?))?;
        for layer in &image.layers {
            self.fetch_blob(&layer.packed, || files.open(&path_in_layout(&layer.packed)?))?;
        }
        self.store_documents(documents)?;
        Ok(image)
    }
}
