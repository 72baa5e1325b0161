//! Uses a registry's repository to hold Gabion's own artifacts. Each is a note and any number of blobs, under a tag.

use gabion_base::{Context, Error, Result, text};
use gabion_net::client::Payload;
use gabion_policy::image::Reference;
use serde_json::{Value, json};

use super::{RegistrySettings, Repository, home_registry, no_body};
use crate::Images;
use crate::format::{Descriptor, MANIFEST_TYPE, MAX_DOCUMENT_SIZE, digest_of, parse_json};

/// The media type of an artifact's configuration, which marks it as Gabion's.
const ARTIFACT_TYPE: &str = "application/vnd.gabion.artifact.v1+json";
const BLOB_TYPE: &str = "application/vnd.gabion.blob.v1";
const NOTE_ANNOTATION: &str = "gabion.note";
/// A manifest has to have a configuration, so every artifact has this one.
const EMPTY_CONFIGURATION: &[u8] = b"{}";
const MAX_TAG_PAGES: usize = 1000;

/// A repository that holds artifacts.
pub struct ArtifactRepository {
    repository: Repository,
}

pub struct Artifact {
    /// Any text. It is kept in an annotation of the manifest.
    pub note: String,
    pub blobs: Vec<Descriptor>,
}

impl ArtifactRepository {
    /// Connects to the repository of `name`, whose tag is ignored.
    pub fn connect(settings: &RegistrySettings<'_>, name: &Reference) -> Result<Self> {
        let repository =
            Repository::connect(settings, &home_registry(name), &name.repository, "pull,push,delete")?;
        Ok(Self { repository })
    }

    /// Lists all tags. A repository that does not exist yet has none.
    pub fn tags(&self) -> Result<Vec<String>> {
        let repository = &self.repository;
        let mut tags = Vec::new();
        let mut url = repository.url("tags/list")?;
        for _ in 0..MAX_TAG_PAGES {
            let reply = repository.send("GET", url.clone(), &[], no_body)?;
            if reply.status == 404 {
                return Ok(tags);
            }
            let mut reply = repository.check_status(reply)?;
            let body = reply.read_body(MAX_DOCUMENT_SIZE).cannot("list its tags")?;
            let page: Value = parse_json(&body, "list of tags")?;
            if let Some(listed) = page["tags"].as_array() {
                tags.extend(listed.iter().filter_map(Value::as_str).map(str::to_owned));
            }
            let Some(next_page) = reply.headers("link").find_map(link_target) else { return Ok(tags) };
            url = url.join(next_page)?;
        }
        Err(Error::new(format!("{} lists over {MAX_TAG_PAGES} pages of tags", repository.registry)))
    }

    fn read_manifest(&self, tag: &str) -> Result<Option<Vec<u8>>> {
        let url = self.repository.manifest_url(tag)?;
        let reply = self.repository.send("GET", url, &[("accept", MANIFEST_TYPE.to_owned())], no_body)?;
        if reply.status == 404 {
            return Ok(None);
        }
        self.repository.check_status(reply)?.read_body(MAX_DOCUMENT_SIZE).cannot("read a manifest").map(Some)
    }

    /// Returns the artifact under a tag, or `None` if there is no such tag.
    pub fn read(&self, tag: &str) -> Result<Option<Artifact>> {
        let Some(bytes) = self.read_manifest(tag)? else { return Ok(None) };
        let manifest: Value = parse_json(&bytes, "manifest")?;
        if manifest["config"]["mediaType"] == ARTIFACT_TYPE
            && let Some(note) = manifest["annotations"][NOTE_ANNOTATION].as_str()
            && let Ok(blobs) = serde_json::from_value(manifest["layers"].clone())
        {
            return Ok(Some(Artifact { note: note.to_owned(), blobs }));
        }
        let name = &self.repository.name;
        Err(Error::new(format!("{name}:{} was not written by this version of Gabion", text::escape(tag))))
    }

    /// Puts an artifact under a tag, in the place of any earlier one. Its blobs have to have been sent already.
    pub fn write(&self, tag: &str, artifact: &Artifact) -> Result<()> {
        let repository = &self.repository;
        let configuration = Descriptor::for_content(ARTIFACT_TYPE, EMPTY_CONFIGURATION);
        repository.upload_blob(&configuration, || Ok(Payload::Bytes(EMPTY_CONFIGURATION.into())))?;

        // Some registries want at least one layer.
        let blobs =
            if artifact.blobs.is_empty() { std::slice::from_ref(&configuration) } else { &artifact.blobs };
        let layers: Vec<_> = blobs
            .iter()
            .map(|blob| Descriptor { media_type: BLOB_TYPE.to_owned(), ..blob.clone() })
            .collect();
        // It is a manifest that gets deleted, and not a tag. With its tag in it, no two tags share a manifest.
        let annotations = json!({ NOTE_ANNOTATION: artifact.note, "org.opencontainers.image.ref.name": tag });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": configuration,
            "layers": layers,
            "annotations": annotations,
        });
        let manifest = manifest.to_string().into_bytes();

        let earlier = self.read_manifest(tag)?;
        repository.put_manifest(tag, MANIFEST_TYPE, || Ok(Payload::Bytes(manifest.clone())))?;
        if let Some(earlier) = earlier
            && earlier != manifest
        {
            let _ = self.delete_manifest(&earlier);
        }
        Ok(())
    }

    /// Deletes the artifact under a tag, if there is one.
    pub fn delete(&self, tag: &str) -> Result<()> {
        match self.read_manifest(tag)? {
            Some(manifest) => self.delete_manifest(&manifest),
            None => Ok(()),
        }
    }

    fn delete_manifest(&self, manifest: &[u8]) -> Result<()> {
        let repository = &self.repository;
        let reply =
            repository.send("DELETE", repository.manifest_url(&digest_of(manifest))?, &[], no_body)?;
        if reply.status == 405 {
            return Err(Error::new(format!("{} deletes nothing", repository.registry))
                .fix("the operator has to enable that, as with REGISTRY_STORAGE_DELETE_ENABLED=true"));
        }
        if reply.status != 404 {
            repository.check_status(reply)?;
        }
        Ok(())
    }

    /// Whether the repository has the blob.
    pub fn has(&self, blob: &Descriptor) -> Result<bool> {
        self.repository.has_blob(blob)
    }
}

/// Returns the URL in a `Link` header, which has the form `<URL>; rel="next"`.
fn link_target(link: &str) -> Option<&str> {
    let (url, _) = link.strip_prefix('<')?.split_once('>')?;
    Some(url)
}

impl Images<'_> {
    /// Uploads a blob from the store, unless the repository has it.
    pub fn send_blob(&self, artifacts: &ArtifactRepository, blob: &Descriptor) -> Result<()> {
        self.push_blob(&artifacts.repository, blob)
    }

    /// Downloads a blob into the store, unless the store has it.
    pub fn receive_blob(&self, artifacts: &ArtifactRepository, blob: &Descriptor) -> Result<()> {
        self.fetch_blob(blob, || artifacts.repository.get_blob(blob))
    }

    /// Removes a blob from the store at once. The caller has to know that no image uses it.
    pub fn remove_blob(&self, blob: &Descriptor) {
        if let Ok(path) = self.blob_path(blob) {
            let _ = std::fs::remove_file(path);
        }
    }
}
