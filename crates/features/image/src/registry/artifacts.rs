//! Uses a registry's repository to hold Gabion's own artifacts. Each is a note and any number of blobs, under a tag.
//!
//! Some registries, such as GHCR, delete nothing. There a deleted artifact's tag is given to a tombstone, which is a
//! manifest that stands for no artifact.

use gabion_base::{Context, Error, Result, text};
use gabion_net::client::Payload;
use gabion_policy::image::Reference;
use serde_json::{Value, json};

use super::retry::is_transient;
use super::{RegistrySettings, Repository, home_registry, no_body};
use crate::Images;
use crate::format::{Descriptor, MANIFEST_TYPE, MAX_DOCUMENT_SIZE, digest_of, parse_json};

/// The media type of an artifact's configuration, which marks it as Gabion's.
const ARTIFACT_TYPE: &str = "application/vnd.gabion.artifact.v1+json";
const BLOB_TYPE: &str = "application/vnd.gabion.blob.v1";
const NOTE_ANNOTATION: &str = "gabion.note";
/// The annotation that marks a tombstone.
const TOMBSTONE_ANNOTATION: &str = "gabion.deleted";
/// A repository with tombstones has one under this tag too. In any other, a list of the tags needs no manifest read.
const TOMBSTONES_TAG: &str = "gabion-tombstones";
/// A manifest has to have a configuration, so every artifact has this one.
const EMPTY_CONFIGURATION: &[u8] = b"{}";
const MAX_TAG_PAGES: usize = 1000;

/// A repository that holds artifacts.
pub struct ArtifactRepository {
    repository: Repository<'static>,
}

pub struct Artifact {
    /// Any text. It is kept in an annotation of the manifest.
    pub note: String,
    pub blobs: Vec<Descriptor>,
}

/// What has become of an artifact that was to be deleted.
#[derive(Debug, PartialEq, Eq)]
pub enum Deletion {
    Deleted,
    /// The artifact can no longer be found by its tag, but the registry has refused to delete its manifest.
    Untagged,
}

impl ArtifactRepository {
    /// Connects to the repository of `name`, whose tag is ignored.
    pub fn connect(settings: &RegistrySettings<'_>, name: &Reference) -> Result<Self> {
        let repository =
            Repository::connect(settings, &home_registry(name), &name.repository, "pull,push", None)?;
        Ok(Self { repository })
    }

    /// Lists the tags that have an artifact.
    pub fn tags(&self) -> Result<Vec<String>> {
        let all_tags = self.all_tags()?;
        if !all_tags.iter().any(|tag| tag == TOMBSTONES_TAG) {
            return Ok(all_tags);
        }
        let mut tags = Vec::new();
        for tag in all_tags {
            if self.read_manifest(&tag)?.is_some_and(|manifest| !is_tombstone(&manifest)) {
                tags.push(tag);
            }
        }
        Ok(tags)
    }

    /// Lists all tags. A repository that does not exist yet has none.
    fn all_tags(&self) -> Result<Vec<String>> {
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
        self.repository.find_manifest(tag, MANIFEST_TYPE)
    }

    /// Returns the artifact under a tag, or `None` if there is none.
    pub fn read(&self, tag: &str) -> Result<Option<Artifact>> {
        let Some(bytes) = self.read_manifest(tag)? else { return Ok(None) };
        if is_tombstone(&bytes) {
            return Ok(None);
        }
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
        let earlier = self.read_manifest(tag)?;
        let manifest = self.write_manifest(tag, (NOTE_ANNOTATION, &artifact.note), &artifact.blobs)?;
        if let Some(earlier) = earlier
            && earlier != manifest
        {
            let _ = self.try_delete(&digest_of(&earlier));
        }
        Ok(())
    }

    /// Puts a manifest with this annotation and these blobs under a tag, and returns it.
    fn write_manifest(
        &self,
        tag: &str,
        (name, value): (&str, &str),
        blobs: &[Descriptor],
    ) -> Result<Vec<u8>> {
        let repository = &self.repository;
        let configuration = Descriptor::for_content(ARTIFACT_TYPE, EMPTY_CONFIGURATION);
        repository.upload_blob(&configuration, || Ok(Payload::Bytes(EMPTY_CONFIGURATION.into())))?;

        // Some registries want at least one layer.
        let blobs = if blobs.is_empty() { std::slice::from_ref(&configuration) } else { blobs };
        let layers: Vec<_> = blobs
            .iter()
            .map(|blob| Descriptor { media_type: BLOB_TYPE.to_owned(), ..blob.clone() })
            .collect();
        // Most registries delete a manifest, and not a tag. With its tag in it, no two tags share a manifest.
        let annotations = json!({ name: value, "org.opencontainers.image.ref.name": tag });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": configuration,
            "layers": layers,
            "annotations": annotations,
        });
        let manifest = manifest.to_string().into_bytes();
        repository.put_manifest(tag, MANIFEST_TYPE, || Ok(Payload::Bytes(manifest.clone())))?;
        Ok(manifest)
    }

    /// Deletes the artifact under a tag, if there is one, in the first way that the registry allows.
    pub fn delete(&self, tag: &str) -> Result<Deletion> {
        let Some(manifest) = self.read_manifest(tag)? else { return Ok(Deletion::Deleted) };
        let digest = digest_of(&manifest);
        if self.try_delete(&digest)? {
            return Ok(Deletion::Deleted);
        }
        // Google's registries delete a manifest only once it has no tag.
        if self.try_delete(tag)? {
            let is_deleted = self.try_delete(&digest)?;
            return Ok(if is_deleted { Deletion::Deleted } else { Deletion::Untagged });
        }
        // Somebody else may have deleted it meanwhile.
        if self.read_manifest(tag)?.is_none() {
            return Ok(Deletion::Deleted);
        }
        self.write_manifest(TOMBSTONES_TAG, (TOMBSTONE_ANNOTATION, "true"), &[])?;
        self.write_manifest(tag, (TOMBSTONE_ANNOTATION, "true"), &[])?;
        Ok(Deletion::Untagged)
    }

    /// Deletes a tag or a manifest. Returns false if the registry refuses.
    fn try_delete(&self, tag_or_digest: &str) -> Result<bool> {
        let repository = &self.repository;
        let reply = repository.send("DELETE", repository.manifest_url(tag_or_digest)?, &[], no_body)?;
        if (400..500).contains(&reply.status) && !is_transient(&reply) {
            return Ok(false);
        }
        repository.check_status(reply)?;
        Ok(true)
    }

    /// Whether the repository has the blob.
    pub fn has(&self, blob: &Descriptor) -> Result<bool> {
        self.repository.has_blob(blob)
    }
}

fn is_tombstone(manifest: &[u8]) -> bool {
    let manifest: Value = serde_json::from_slice(manifest).unwrap_or_default();
    manifest["annotations"][TOMBSTONE_ANNOTATION].is_string()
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
