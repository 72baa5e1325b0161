//! The store of blobs: files that are named by their digest. A blob is either there whole, or not at all.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result};
use gabion_policy::units::show_size;
use gabion_store::ImageDirectory;
use sha2::{Digest, Sha256};

use crate::format::{
    self, Configuration, Descriptor, Documents, Image, Layer, MAX_DOCUMENT_SIZE, Manifest, digest_mismatch,
};
use crate::{Images, Meter};

/// The size of the buffers through which layers are read and written.
pub(crate) const BUFFER_SIZE: usize = 256 * 1024;

/// A reader or writer that hashes and counts the bytes that go through it.
pub struct Hashing<T> {
    pub inner: T,
    pub length: u64,
    hasher: Sha256,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, length: 0, hasher: Sha256::new() }
    }

    /// Returns the digest of the bytes so far, as `sha256:HEX`.
    pub fn digest(&self) -> String {
        format!("sha256:{}", gabion_base::hex(&self.hasher.clone().finalize()))
    }

    fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.update(&buffer[..length]);
        Ok(length)
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.inner.write(bytes)?;
        self.update(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A reader that reports its progress.
pub(crate) struct MeteredReader<T> {
    pub inner: T,
    pub meter: Meter,
}

impl<T: Read> Read for MeteredReader<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        (self.meter)(length as u64);
        Ok(length)
    }
}

impl Images<'_> {
    pub(crate) fn blob_path(&self, blob: &Descriptor) -> Result<PathBuf> {
        Ok(self.store.image_directory(ImageDirectory::Blobs).join(blob.hex()?))
    }

    pub fn open_blob(&self, blob: &Descriptor) -> Result<File> {
        let path = self.blob_path(blob)?;
        File::open(&path)
            .cannot_on("read", path)
            .map_err(|error| error.fix("pull, import or build the image again"))
    }

    /// Whether the layer's packed archive is in the store.
    pub fn has_blob(&self, layer: &Layer) -> bool {
        self.blob_path(&layer.packed).is_ok_and(|path| path.exists())
    }

    /// Syncs a finished file, which is at `draft`, and renames it into the store.
    fn commit_blob(&self, file: &File, draft: &Path, blob: &Descriptor) -> Result<()> {
        let path = self.blob_path(blob)?;
        file.sync_all().cannot_on("write", &path)?;
        std::fs::rename(draft, &path).cannot_on("write", &path)
    }

    /// Copies a blob into the store, and verifies it. It waits for anyone else who is fetching the blob, and calls
    /// `open_source` only if the blob is still missing then.
    pub(crate) fn fetch_blob<R: Read>(
        &self,
        blob: &Descriptor,
        open_source: impl FnOnce() -> Result<R>,
    ) -> Result<()> {
        let _lock = self.lock(blob.hex()?)?;
        if self.blob_path(blob)?.exists() {
            return Ok(());
        }
        if blob.size > self.layer_limit {
            return Err(format::layer_too_large(self.layer_limit));
        }
        let draft = self.store.image_directory(ImageDirectory::Drafts).join(blob.hex()?);
        let copied = open_source().and_then(|source| self.copy_blob(source, &draft, blob));
        if copied.is_err() {
            let _ = std::fs::remove_file(&draft);
        }
        copied
    }

    fn copy_blob(&self, source: impl Read, draft: &Path, blob: &Descriptor) -> Result<()> {
        // Reading one byte more than the stated size makes a longer blob fail the check of its digest.
        let mut source = BufReader::with_capacity(BUFFER_SIZE, Hashing::new(source.take(blob.size + 1)));
        let mut file = File::create(draft).cannot_on("write", draft)?;
        if let Err(cause) = io::copy(&mut source, &mut file)
            && cause.kind() != io::ErrorKind::UnexpectedEof
        {
            return Err(Error::cannot(&format!("fetch {}", blob.digest), &cause));
        }
        let received = source.get_ref();
        if received.length < blob.size {
            let came = show_size(received.length);
            let size = show_size(blob.size);
            return Err(
                Error::new(format!("{} is truncated: {came} of {size} came", blob.digest)).fix("try again")
            );
        }
        if received.digest() != blob.digest {
            return Err(digest_mismatch(&blob.digest));
        }
        self.commit_blob(&file, draft, blob)
    }

    /// Compresses and stores the plain archive that `write` writes, and returns it as a layer.
    pub fn make_layer(&self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Layer> {
        let draft = self.draft()?;
        let path = draft.0.join("layer");
        let file = Hashing::new(File::create(&path).cannot_on("write", &path)?);
        let encoder = flate2::write::GzEncoder::new(file, flate2::Compression::new(2));
        let mut plain = BufWriter::with_capacity(BUFFER_SIZE, Hashing::new(encoder));
        write(&mut plain)?;

        let plain = plain.into_inner().cannot_on("write", &path)?;
        let diff_id = plain.digest();
        let file = plain.inner.finish().cannot_on("write", &path)?;
        let media_type = format!("{}+gzip", format::LAYER_TYPE);
        let packed =
            Descriptor { media_type, digest: file.digest(), size: file.length, ..Descriptor::default() };
        self.commit_blob(&file.inner, &path, &packed)?;
        Ok(Layer { packed, diff_id })
    }

    /// Reads a manifest or a configuration from the store.
    pub(crate) fn read_document(&self, blob: &Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_blob(blob)?.take(MAX_DOCUMENT_SIZE).read_to_end(&mut bytes).cannot("read an image")?;
        Ok(bytes)
    }

    pub(crate) fn store_documents(&self, documents: Documents) -> Result<()> {
        for bytes in &documents {
            let path = self.blob_path(&Descriptor::for_content("", bytes))?;
            if !path.exists() {
                gabion_store::write_durably(&path, bytes).cannot_on("write", path)?;
            }
        }
        Ok(())
    }

    /// Reads the stored image whose manifest has this digest.
    pub fn image(&self, manifest: &str) -> Result<Image> {
        let manifest =
            self.read_document(&Descriptor { digest: manifest.to_owned(), ..Descriptor::default() })?;
        let (image, _) = Image::read(manifest, &|blob, _| self.read_document(blob))?;
        Ok(image)
    }

    /// Makes and stores an image of layers that are already in the store. The image has no name yet.
    pub fn assemble(&self, mut configuration: Configuration, layers: &[Layer]) -> Result<Image> {
        configuration.set_layers(layers);
        self.assemble_from_json(serde_json::to_vec(&configuration).cannot("write the image")?, layers)
    }

    /// Like [`Self::assemble`], for a configuration that has to stay as it is, byte for byte.
    pub(crate) fn assemble_from_json(&self, configuration: Vec<u8>, layers: &[Layer]) -> Result<Image> {
        let manifest = Manifest {
            schema_version: 2,
            media_type: Some(format::MANIFEST_TYPE.to_owned()),
            config: Some(Descriptor::for_content(format::CONFIGURATION_TYPE, &configuration)),
            layers: Some(layers.iter().map(|layer| with_oci_media_type(&layer.packed)).collect()),
            manifests: None,
        };
        let manifest = serde_json::to_vec(&manifest).cannot("write the image")?;
        let (image, documents) = Image::read(manifest, &|_, _| Ok(configuration.clone()))?;
        self.store_documents(documents)?;
        Ok(image)
    }
}

/// Docker has its own media types for the same kinds of layer, and those have no place in an OCI manifest.
fn with_oci_media_type(layer: &Descriptor) -> Descriptor {
    let media_type = match ["gzip", "zstd"].into_iter().find(|name| layer.media_type.ends_with(name)) {
        Some(compression) => format!("{}+{compression}", format::LAYER_TYPE),
        None => format::LAYER_TYPE.to_owned(),
    };
    Descriptor { media_type, ..layer.clone() }
}
