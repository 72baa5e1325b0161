//! The JSON documents of the OCI image specification, and Docker's forms of them.
//!
//! An index lists a manifest for each platform. A manifest lists a configuration and the layers. Each points to the
//! next by a [`Descriptor`]. The fields here have the specification's names.

use std::collections::BTreeMap;

use gabion_base::{Error, Result, Time, text};
use gabion_policy::image::hex_of;
use gabion_policy::units::show_size;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// This machine's architecture, as images name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub(crate) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const CONFIGURATION_TYPE: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
/// The value of `Accept` in a request for a manifest or an index.
pub(crate) const ACCEPTED_MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
pub(crate) const MAX_DOCUMENT_SIZE: u64 = 8 << 20;
/// Docker has the same limit.
const MAX_LAYERS: usize = 127;
/// An index may list other indexes, up to this depth.
const MAX_INDEX_DEPTH: usize = 4;

/// A pointer to a blob.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    #[serde(default, skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing)]
    pub annotations: Option<BTreeMap<String, String>>,
}

/// The system that a manifest in an index is for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// A manifest, which has `config` and `layers`, or an index, which has `manifests`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Manifest {
    pub schema_version: u32,
    pub media_type: Option<String>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
    #[serde(skip_serializing)]
    pub manifests: Option<Vec<Descriptor>>,
}

/// An image's configuration document.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Configuration {
    pub architecture: String,
    pub os: String,
    #[serde(deserialize_with = "null_as_default")]
    pub config: RunConfig,
    pub rootfs: Filesystem,
    #[serde(deserialize_with = "null_as_default")]
    pub history: Vec<Value>,
    /// All other fields, which are kept as they are.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// The `rootfs` of a configuration, which has the digest of each layer's plain archive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filesystem {
    #[serde(rename = "type")]
    kind: String,
    #[serde(deserialize_with = "null_as_default")]
    diff_ids: Vec<String>,
}

/// The part of a configuration that says how the image is meant to be run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RunConfig {
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "String::is_empty")]
    pub user: String,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "String::is_empty")]
    pub working_dir: String,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    /// All other fields, such as `Labels` and `Volumes`.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// Reads `null` as the default value, because Go writes an empty list that way.
fn null_as_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// One layer of an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// The layer's blob, which is usually compressed.
    pub packed: Descriptor,
    /// The digest of its plain archive.
    pub diff_id: String,
}

/// An image for this machine's platform, whose manifest and configuration agree.
#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Descriptor,
    /// The configuration's blob. Its digest is the image's id.
    pub config_descriptor: Descriptor,
    pub configuration: Configuration,
    /// The layers, lowest first.
    pub layers: Vec<Layer>,
}

/// The bytes of an image's manifest and of its configuration.
pub type Documents = [Vec<u8>; 2];

/// Gets a document. The flag says whether it is a manifest, which registries serve apart from other blobs.
pub type Fetch<'a> = &'a dyn Fn(&Descriptor, bool) -> Result<Vec<u8>>;

pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", gabion_base::digest(bytes))
}

/// Parses a document. `what` names it in the error.
pub(crate) fn parse_json<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::new(format!("its {what} is malformed: {}", text::escape(cause.to_string()))))
}

pub(crate) fn digest_mismatch(expected: &str) -> Error {
    Error::new(format!("what came for {expected} has another digest"))
        .fix("it was damaged or changed at its source or on the way; try again, or from another source")
}

pub(crate) fn layer_too_large(limit: u64) -> Error {
    Error::new(format!("a layer expands to over {}", show_size(limit)))
        .fix("if you trust it, raise --layer-limit")
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    // Docker lists an image's attestations under the platform `unknown`.
    let offered: Vec<String> =
        offered.filter(|platform| platform.os != "unknown").take(12).map(Platform::name).collect();
    let offered = if offered.is_empty() { "no platform".to_owned() } else { offered.join(", ") };
    Error::new(format!("it is for {offered}, and this machine's platform is linux/{ARCHITECTURE}"))
        .fix("use a tag that was built for this platform; Gabion emulates no other")
}

impl Descriptor {
    pub(crate) fn for_content(media_type: &str, bytes: &[u8]) -> Self {
        Self {
            media_type: media_type.to_owned(),
            digest: digest_of(bytes),
            size: bytes.len() as u64,
            ..Self::default()
        }
    }

    /// Returns the digits of the digest. It fails unless that is well formed, so they are safe in a path or a URL.
    pub(crate) fn hex(&self) -> Result<&str> {
        hex_of(&self.digest)
            .ok_or_else(|| Error::new(format!("`{}` is not a SHA-256 digest", text::escape(&self.digest))))
    }

    /// Returns the first 12 digits of the digest, as Docker shows it.
    pub fn short(&self) -> &str {
        hex_of(&self.digest).map_or("", |hex| &hex[..12])
    }
}

impl Platform {
    fn is_this_machine(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }

    fn name(&self) -> String {
        let variant = self.variant.as_ref().map(|variant| format!("/{variant}")).unwrap_or_default();
        text::escape(format!("{}/{}{variant}", self.os, self.architecture))
    }
}

impl Configuration {
    /// Returns the configuration that `FROM scratch` starts with.
    pub fn empty() -> Self {
        Self { architecture: ARCHITECTURE.to_owned(), os: "linux".to_owned(), ..Self::default() }
    }

    /// Adds a step to the image's history, and makes its time the image's time of creation.
    pub fn note(&mut self, created_by: &str, has_layer: bool, created: Time) {
        self.history.push(
            serde_json::json!({ "created": created, "created_by": created_by, "empty_layer": !has_layer }),
        );
        self.other.insert("created".to_owned(), created.to_string().into());
    }

    /// Returns when the image was made, if it says so.
    pub fn created(&self) -> Option<Time> {
        Time::parse(self.other.get("created")?.as_str()?)
    }

    pub(crate) fn set_layers(&mut self, layers: &[Layer]) {
        self.rootfs = Filesystem {
            kind: "layers".to_owned(),
            diff_ids: layers.iter().map(|layer| layer.diff_id.clone()).collect(),
        };
    }

    /// Checks that the image can run on this machine, and has a valid digest for each of its layers.
    pub(crate) fn validate(&self, layer_count: usize) -> Result<()> {
        if self.rootfs.kind != "layers" {
            return Err(Error::new("it is not an image of a filesystem"));
        }
        let platform =
            Platform { os: self.os.clone(), architecture: self.architecture.clone(), variant: None };
        if !platform.is_this_machine() {
            return Err(wrong_platform(std::iter::once(&platform)));
        }
        let diff_ids = &self.rootfs.diff_ids;
        if diff_ids.len() != layer_count || diff_ids.iter().any(|id| hex_of(id).is_none()) {
            return Err(Error::new("its configuration does not give the digest of each of its layers"));
        }
        self.check_layer_count(layer_count)
    }

    /// Fails if an image cannot have this many layers.
    pub fn check_layer_count(&self, layer_count: usize) -> Result<()> {
        if layer_count > MAX_LAYERS {
            return Err(
                Error::new(format!("the image has over {MAX_LAYERS} layers")).fix("join some of its steps")
            );
        }
        Ok(())
    }
}

impl Image {
    /// Reads an image from its manifest, or from an index, in which it picks this machine's platform.
    pub fn read(document: Vec<u8>, fetch: Fetch<'_>) -> Result<(Self, Documents)> {
        Self::resolve(parse_json(&document, "manifest")?, document, fetch)
    }

    /// Like [`Self::read`], for some of the entries of an index.
    pub(crate) fn read_from_entries(entries: Vec<Descriptor>, fetch: Fetch<'_>) -> Result<(Self, Documents)> {
        Self::resolve(Manifest { manifests: Some(entries), ..Manifest::default() }, Vec::new(), fetch)
    }

    /// Follows any indexes down to a manifest, and then fetches and checks its configuration.
    fn resolve(
        mut manifest: Manifest,
        mut manifest_bytes: Vec<u8>,
        fetch: Fetch<'_>,
    ) -> Result<(Self, Documents)> {
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(entries) = &manifest.manifests else { break };
            manifest_bytes = fetch_verified(fetch, choose_platform(entries)?, true)?;
            manifest = parse_json(&manifest_bytes, "manifest")?;
        }
        let Manifest { schema_version: 2, config: Some(config_descriptor), layers, media_type, .. } =
            manifest
        else {
            return Err(Error::new("its manifest is not of OCI's or Docker's second schema")
                .fix("push it again with a current tool"));
        };
        let configuration_bytes = fetch_verified(fetch, &config_descriptor, false)?;
        let configuration: Configuration = parse_json(&configuration_bytes, "configuration")?;
        let blobs = layers.unwrap_or_default();
        configuration.validate(blobs.len())?;

        let mut layers = Vec::new();
        for (packed, diff_id) in blobs.into_iter().zip(&configuration.rootfs.diff_ids) {
            // A malformed digest is refused here, before it can become a part of a path or a URL.
            packed.hex()?;
            layers.push(Layer { packed, diff_id: diff_id.clone() });
        }
        let manifest =
            Descriptor::for_content(media_type.as_deref().unwrap_or(MANIFEST_TYPE), &manifest_bytes);
        Ok((
            Self { manifest, config_descriptor, configuration, layers },
            [manifest_bytes, configuration_bytes],
        ))
    }

    /// Returns the total size of the image's packed layers.
    pub fn size(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.packed.size))
    }
}

/// Fetches a document whose digest is well formed, and checks that it has that digest.
fn fetch_verified(fetch: Fetch<'_>, descriptor: &Descriptor, is_manifest: bool) -> Result<Vec<u8>> {
    descriptor.hex()?;
    let bytes = fetch(descriptor, is_manifest)?;
    if digest_of(&bytes) != descriptor.digest {
        return Err(digest_mismatch(&descriptor.digest));
    }
    Ok(bytes)
}

/// Picks the entry of an index for this machine. One that names no platform is the last resort.
fn choose_platform(entries: &[Descriptor]) -> Result<&Descriptor> {
    entries
        .iter()
        .filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_this_machine))
        // The lowest variant runs on every machine of the architecture.
        .min_by_key(|entry| match &entry.platform {
            Some(platform) => (0, platform.variant.as_ref()),
            None => (1, None),
        })
        .ok_or_else(|| wrong_platform(entries.iter().flat_map(|entry| &entry.platform)))
}
