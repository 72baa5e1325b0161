//! Files that are named by their digest. One is there whole, or not at all.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result};
use gabion_policy::units::show_size;
use gabion_store::Shelf;
use sha2::{Digest, Sha256};

use crate::Images;
use crate::format::{self, Configuration, Descriptor, Image, LARGEST_DOCUMENT, Layer, Manifest};

pub(crate) const PIECE: usize = 256 * 1024;

/// Hashes and counts what is read or written through it.
pub struct Hashing<T> {
    pub inner: T,
    pub length: u64,
    hasher: Sha256,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, length: 0, hasher: Sha256::new() }
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", gabion_base::hex(&self.hasher.clone().finalize()))
    }

    fn take_in(&mut self, bytes: &[u8]) -> usize {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
        bytes.len()
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.inner.read(into).map(|length| self.take_in(&into[..length]))
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map(|length| self.take_in(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub(crate) struct Metered<T>(pub T, pub crate::Meter);

impl<T: Read> Read for Metered<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|length| (self.1)(*length as u64))
    }
}

pub(crate) fn mismatch(wanted: &Descriptor) -> Error {
    Error::new(format!("what came for {} has another digest", wanted.digest))
        .fix("it was damaged or changed at its source or on the way; try again, or from another source")
}

impl Images<'_> {
    pub(crate) fn blob_path(&self, blob: &Descriptor) -> Result<PathBuf> {
        Ok(self.store.shelf(Shelf::Blobs).join(blob.hex()?))
    }

    pub fn open_blob(&self, blob: &Descriptor) -> Result<File> {
        let path = self.blob_path(blob)?;
        File::open(&path)
            .cannot_on("read", path)
            .map_err(|error| error.fix("pull, import or build the image again"))
    }

    pub fn has_blob(&self, layer: &Layer) -> bool {
        self.blob_path(&layer.packed).is_ok_and(|path| path.exists())
    }

    fn put_away(&self, file: &File, draft: &Path, blob: &Descriptor) -> Result<()> {
        let path = self.blob_path(blob)?;
        file.sync_all().and_then(|()| std::fs::rename(draft, &path)).cannot_on("write", path)
    }

    /// Opens `source` only if the blob is not here, and nobody else is fetching it.
    pub(crate) fn fetch_blob<R: Read>(
        &self,
        blob: &Descriptor,
        source: impl FnOnce() -> Result<R>,
    ) -> Result<()> {
        let _turn = self.lock(blob.hex()?)?;
        if self.blob_path(blob)?.exists() {
            return Ok(());
        }
        if blob.size > self.layer_limit {
            return Err(crate::layer::too_large(self.layer_limit));
        }
        let draft = self.store.shelf(Shelf::Drafts).join(blob.hex()?);
        let fetch = || {
            let mut source = BufReader::with_capacity(PIECE, Hashing::new(source()?.take(blob.size + 1)));
            let mut file = File::create(&draft).cannot_on("write", &draft)?;
            let copied = io::copy(&mut source, &mut file);
            let source = source.get_ref();
            match copied {
                Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => {
                    Err(Error::cannot(&format!("fetch {}", blob.digest), &cause))
                }
                _ if source.length < blob.size => {
                    let [came, size] = [source.length, blob.size].map(show_size);
                    Err(Error::new(format!("{} is truncated: {came} of {size} came", blob.digest))
                        .fix("try again"))
                }
                _ if source.digest() != blob.digest => Err(mismatch(blob)),
                _ => self.put_away(&file, &draft, blob),
            }
        };
        fetch().inspect_err(|_| drop(std::fs::remove_file(&draft)))
    }

    /// A layer of the plain archive that `write` writes.
    pub fn make_layer(&self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Layer> {
        let draft = self.draft()?;
        let path = draft.0.join("layer");
        let file = Hashing::new(File::create(&path).cannot_on("write", &path)?);
        let packer = flate2::write::GzEncoder::new(file, flate2::Compression::new(2));
        let mut plain = BufWriter::with_capacity(PIECE, Hashing::new(packer));
        write(&mut plain)?;
        let plain = plain.into_inner().cannot_on("write", &path)?;
        let (diff_id, file) = (plain.digest(), plain.inner.finish().cannot_on("write", &path)?);
        let media_type = format!("{}+gzip", format::LAYER);
        let packed =
            Descriptor { media_type, digest: file.digest(), size: file.length, ..Descriptor::default() };
        self.put_away(&file.inner, &path, &packed).map(|()| Layer { packed, diff_id })
    }

    pub(crate) fn document(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_blob(blob)?
            .take(LARGEST_DOCUMENT)
            .read_to_end(&mut bytes)
            .cannot("read an image")
            .map(|_| bytes)
    }

    pub(crate) fn keep_documents(&self, documents: [Vec<u8>; 2]) -> Result<()> {
        documents.iter().try_for_each(|bytes| {
            let path = self.blob_path(&Descriptor::of("", bytes))?;
            if path.exists() {
                Ok(())
            } else {
                gabion_store::write_durably(&path, bytes).cannot_on("write", path)
            }
        })
    }

    pub fn image(&self, manifest: &str) -> Result<Image> {
        let manifest = self.document(&Descriptor { digest: manifest.to_owned(), ..Descriptor::default() })?;
        Image::read(manifest, &|blob, _| self.document(blob)).map(|(image, _)| image)
    }

    /// An image of layers that are here.
    pub fn assemble(&self, mut configuration: Configuration, layers: &[Layer]) -> Result<Image> {
        configuration.set_layers(layers);
        self.assemble_with(serde_json::to_vec(&configuration).cannot("write the image")?, layers)
    }

    pub(crate) fn assemble_with(&self, configuration: Vec<u8>, layers: &[Layer]) -> Result<Image> {
        // Docker's names for the same things have no place in an OCI manifest.
        let as_oci = |Layer { packed, .. }: &Layer| {
            let packing = ["gzip", "zstd"].into_iter().find(|packing| packed.media_type.ends_with(packing));
            Descriptor {
                media_type: packing
                    .map_or(format::LAYER.to_owned(), |packing| format!("{}+{packing}", format::LAYER)),
                ..packed.clone()
            }
        };
        let manifest = Manifest {
            schema_version: 2,
            media_type: Some(format::MANIFEST.to_owned()),
            config: Some(Descriptor::of(format::CONFIGURATION, &configuration)),
            layers: Some(layers.iter().map(as_oci).collect()),
            manifests: None,
        };
        let (image, documents) =
            Image::read(serde_json::to_vec(&manifest).cannot("write the image")?, &|_, _| {
                Ok(configuration.clone())
            })?;
        self.keep_documents(documents).map(|()| image)
    }
}
