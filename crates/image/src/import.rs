//! Takes in a root filesystem's archive, what `docker save` writes, or an OCI layout.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result, Time, text};
use gabion_policy::image::{Reference, Version};
use gabion_policy::paths::normalize;
use serde::Deserialize;

use crate::blobs::{Metered, PIECE};
use crate::format::{self, Configuration, Descriptor, Image, LARGEST_DOCUMENT, Layer, Manifest};
use crate::layer::{Archive, Kind, decompressed, too_large};
use crate::{Draft, Images};

const LAYOUT_INDEX: &str = "index.json";
const SAVED_INDEX: &str = "manifest.json";
const MOST_FILES: usize = 10_000;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

/// The files of a saved image.
enum Files {
    Directory(PathBuf),
    /// Copies by their names, and the links among those.
    Taken {
        copies: HashMap<PathBuf, PathBuf>,
        links: HashMap<PathBuf, PathBuf>,
        _draft: Draft,
    },
}

impl Files {
    fn open(&self, name: &Path) -> Result<File> {
        let found = match self {
            Self::Directory(top) => gabion_base::tree::open_root(top)
                .and_then(|top| gabion_base::tree::open_file(top, name))
                .map_err(io::Error::from),
            Self::Taken { copies, links, .. } => {
                gabion_store::rooted::resolve(name, |real| links.get(real).cloned())
                    .and_then(|real| File::open(copies.get(&real).ok_or(io::ErrorKind::NotFound)?))
            }
        };
        found.cannot_on("read its", name)
    }

    fn document(&self, name: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name)?
            .take(LARGEST_DOCUMENT)
            .read_to_end(&mut bytes)
            .cannot_on("read its", name)
            .map(|_| bytes)
    }
}

/// No root filesystem has only such names at its top.
fn is_of_saved_image(path: &Path) -> bool {
    let first = path.iter().next().unwrap_or_default().to_string_lossy();
    let is_digest = first
        .trim_start_matches("sha256:")
        .get(..64)
        .is_some_and(|start| start.bytes().all(|byte| byte.is_ascii_hexdigit()));
    is_digest || ["", "blobs", "oci-layout", "repositories", LAYOUT_INDEX, SAVED_INDEX].contains(&&*first)
}

/// The only one, or else the one that is called `name`.
fn choose<T>(mut all: Vec<T>, name: &Reference, names_of: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let is_it = |known: &String| {
        Reference::parse(known).as_ref() == Ok(name) || name.version == Version::Tag(known.clone())
    };
    let mut distinct: Vec<Vec<String>> =
        all.iter().map(&names_of).filter(|names| !names.is_empty()).collect();
    distinct.dedup();
    all.retain(|image| distinct.len() < 2 || names_of(image).iter().any(is_it));
    if all.is_empty() {
        let listed = text::escape(distinct.concat().into_iter().take(10).collect::<Vec<_>>().join(", "));
        return Err(Error::new(format!("it does not hold exactly one image: {listed}"))
            .fix("give -t one of its names, or save one image alone"));
    }
    Ok(all)
}

impl Images<'_> {
    /// `-` is standard input. It is neither unpacked nor named yet.
    pub fn import(&self, path: &Path, name: &Reference) -> Result<Image> {
        if path.is_dir() {
            return self.import_saved(&Files::Directory(path.to_owned()), name)?.ok_or_else(|| {
                Error::new("it is a directory, and no OCI layout")
                    .fix("for a root filesystem, make a tar archive of it first")
            });
        }
        let draft = self.draft()?;
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        let spooled = draft.0.join("input");
        // It is read twice.
        let path = if path.metadata().cannot("read it")?.is_file() {
            path
        } else {
            File::open(path)
                .and_then(|mut input| io::copy(&mut input, &mut File::create(&spooled)?))
                .cannot("read it")?;
            &spooled
        };
        if let Some(image) =
            self.take_files(path)?.map(|files| self.import_saved(&files, name)).transpose()?.flatten()
        {
            return Ok(image);
        }
        let mut configuration = Configuration::empty();
        configuration.note("gabion image import", true, Time::now());
        self.assemble(configuration, &[self.repack(File::open(path).cannot("read it")?)?])
    }

    fn repack(&self, file: File) -> Result<Layer> {
        let meter = self.progress.meter("reading a layer", file.metadata().map_or(0, |about| about.len()));
        let mut plain =
            decompressed(Metered(file, meter)).cannot("read it")?.take(self.layer_limit.saturating_add(1));
        self.make_layer(|out| match io::copy(&mut plain, out).cannot("read it")? {
            0 => Err(Error::new("it is empty")),
            length if length > self.layer_limit => Err(too_large(self.layer_limit)),
            _ => Ok(()),
        })
    }

    /// `None` as soon as it turns out to be a root filesystem.
    fn take_files(&self, path: &Path) -> Result<Option<Files>> {
        let plain = File::open(path).and_then(decompressed).cannot("read it")?;
        let mut archive =
            Archive::new(BufReader::with_capacity(PIECE, plain), self.layer_limit.saturating_mul(4));
        let (mut copies, mut links, draft) = (HashMap::new(), HashMap::new(), self.draft()?);
        for number in 0..MOST_FILES {
            let Some(member) = archive.next_member()? else {
                return Ok(Some(Files::Taken { copies, links, _draft: draft }));
            };
            match member.kind {
                _ if !is_of_saved_image(&member.path) => break,
                Kind::File(_) => {
                    let copy = draft.0.join(number.to_string());
                    File::create(&copy)
                        .and_then(|mut copy| archive.copy_to(&mut copy))
                        .cannot_on("read its", &member.path)?;
                    copies.insert(member.path, copy);
                }
                Kind::Symlink(target) => drop(links.insert(member.path, target)),
                Kind::Link(target) => {
                    drop(links.insert(member.path, normalize(&Path::new("/").join(target))))
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn import_saved(&self, files: &Files, name: &Reference) -> Result<Option<Image>> {
        // Docker writes both, and its index may list platforms that it has not saved.
        if let Ok(listed) = files.document(SAVED_INDEX.as_ref()) {
            let all: Vec<SavedImage> = format::parse(&listed, SAVED_INDEX)?;
            let saved = choose(all, name, |image| image.repo_tags.clone().unwrap_or_default())?.remove(0);
            let configuration = files.document(&saved.config)?;
            let paths = saved.layers.unwrap_or_default();
            format::parse::<Configuration>(&configuration, "configuration")?.check(paths.len())?;
            let layers =
                paths.iter().map(|path| self.repack(files.open(path)?)).collect::<Result<Vec<_>>>()?;
            let image = self.assemble_with(configuration, &layers)?;
            let damaged =
                image.layers.iter().zip(&layers).find(|(stated, found)| stated.diff_id != found.diff_id);
            let damaged = damaged
                .map(|(stated, _)| Descriptor { digest: stated.diff_id.clone(), ..Descriptor::default() });
            return damaged.map_or(Ok(Some(image)), |wanted| Err(crate::blobs::mismatch(&wanted)));
        }
        let Ok(index) = files.document(LAYOUT_INDEX.as_ref()) else { return Ok(None) };
        let names_of = |entry: &Descriptor| {
            let named = entry
                .annotations
                .iter()
                .flatten()
                .filter(|(key, _)| key.ends_with("image.ref.name") || key.ends_with("image.name"));
            named.map(|(_, name)| name.clone()).collect()
        };
        let listed = choose(
            format::parse::<Manifest>(&index, LAYOUT_INDEX)?.manifests.unwrap_or_default(),
            name,
            names_of,
        )?;
        let path_of = |blob: &Descriptor| blob.hex().map(|hex| Path::new("blobs/sha256").join(hex));
        let (image, documents) = Image::among(listed, &|blob, _| files.document(&path_of(blob)?))?;
        for Layer { packed, .. } in &image.layers {
            self.fetch_blob(packed, || files.open(&path_of(packed)?))?;
        }
        self.keep_documents(documents).map(|()| Some(image))
    }
}
