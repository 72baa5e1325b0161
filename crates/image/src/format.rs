//! The documents of the OCI image specification, and Docker's forms of them.

use std::collections::BTreeMap;

use gabion_base::{Error, Result, Time, text};
use gabion_policy::image::hex_of;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const CONFIGURATION: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub(crate) const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
pub(crate) const LARGEST_DOCUMENT: u64 = 8 << 20;
/// As in Docker.
pub(crate) const MOST_LAYERS: usize = 127;
/// An index may list indexes.
const DEEPEST_INDEX: usize = 4;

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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// A manifest, or an index of them.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Configuration {
    pub architecture: String,
    pub os: String,
    #[serde(deserialize_with = "or_default")]
    pub config: Runtime,
    pub rootfs: Filesystem,
    #[serde(deserialize_with = "or_default")]
    pub history: Vec<Value>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filesystem {
    #[serde(rename = "type")]
    kind: String,
    #[serde(deserialize_with = "or_default")]
    diff_ids: Vec<String>,
}

/// How it is meant to be run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Runtime {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub user: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// Go writes an empty list as null.
fn or_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> std::result::Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    pub packed: Descriptor,
    /// The digest of its plain archive.
    pub diff_id: String,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Descriptor,
    pub configured_by: Descriptor,
    pub configuration: Configuration,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", gabion_base::digest(bytes))
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::new(format!("its {what} is malformed: {}", text::escape(cause.to_string()))))
}

impl Descriptor {
    pub(crate) fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self {
            media_type: media_type.to_owned(),
            digest: digest_of(bytes),
            size: bytes.len() as u64,
            ..Self::default()
        }
    }

    pub(crate) fn hex(&self) -> Result<&str> {
        hex_of(&self.digest)
            .ok_or_else(|| Error::new(format!("`{}` is not a SHA-256 digest", text::escape(&self.digest))))
    }

    /// As Docker shows it.
    pub fn short(&self) -> &str {
        hex_of(&self.digest).map_or("", |hex| &hex[..12])
    }
}

impl Platform {
    fn is_this(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }

    fn name(&self) -> String {
        let variant = self.variant.as_ref().map(|variant| format!("/{variant}")).unwrap_or_default();
        text::escape(format!("{}/{}{variant}", self.os, self.architecture))
    }
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    let offered: Vec<String> =
        offered.filter(|platform| platform.os != "unknown").take(12).map(Platform::name).collect();
    let offered = if offered.is_empty() { "no platform".to_owned() } else { offered.join(", ") };
    Error::new(format!("it is for {offered}, and this machine's platform is linux/{ARCHITECTURE}"))
        .fix("use a tag that was built for this platform; Gabion emulates no other")
}

impl Configuration {
    /// Of `FROM scratch`.
    pub fn empty() -> Self {
        Self { architecture: ARCHITECTURE.to_owned(), os: "linux".to_owned(), ..Self::default() }
    }

    /// Adds to the history.
    pub fn note(&mut self, created_by: &str, has_layer: bool, created: Time) {
        self.history.push(
            serde_json::json!({ "created": created, "created_by": created_by, "empty_layer": !has_layer }),
        );
        self.other.insert("created".to_owned(), created.to_string().into());
    }

    pub fn created(&self) -> Option<Time> {
        Time::parse(self.other.get("created")?.as_str()?)
    }

    pub(crate) fn set_layers(&mut self, layers: &[Layer]) {
        self.rootfs = Filesystem {
            kind: "layers".to_owned(),
            diff_ids: layers.iter().map(|layer| layer.diff_id.clone()).collect(),
        };
    }

    pub(crate) fn check(&self, layers: usize) -> Result<&[String]> {
        let platform =
            Platform { os: self.os.clone(), architecture: self.architecture.clone(), variant: None };
        let diff_ids = &self.rootfs.diff_ids;
        let problem = match layers {
            _ if self.rootfs.kind != "layers" => "it is not an image of a filesystem".to_owned(),
            _ if !platform.is_this() => return Err(wrong_platform([&platform].into_iter())),
            count if count != diff_ids.len() || !diff_ids.iter().all(|id| hex_of(id).is_some()) => {
                "its configuration does not give the digest of each of its layers".to_owned()
            }
            _ => return self.check_count(layers).map(|()| &diff_ids[..]),
        };
        Err(Error::new(problem))
    }

    pub fn check_count(&self, layers: usize) -> Result<()> {
        let too_many =
            || Error::new(format!("the image has over {MOST_LAYERS} layers")).fix("join some of its steps");
        (layers <= MOST_LAYERS).then_some(()).ok_or_else(too_many)
    }
}

/// Whether a document is a manifest, which registries serve apart from blobs.
pub type Fetch<'a> = &'a dyn Fn(&Descriptor, bool) -> Result<Vec<u8>>;

impl Image {
    /// From a manifest, or from an index by this machine's platform. Also returns its two documents.
    pub fn read(document: Vec<u8>, fetch: Fetch<'_>) -> Result<(Self, [Vec<u8>; 2])> {
        Self::descend(parse(&document, "manifest")?, document, fetch)
    }

    pub(crate) fn among(listed: Vec<Descriptor>, fetch: Fetch<'_>) -> Result<(Self, [Vec<u8>; 2])> {
        Self::descend(Manifest { manifests: Some(listed), ..Manifest::default() }, Vec::new(), fetch)
    }

    fn descend(
        mut manifest: Manifest,
        mut document: Vec<u8>,
        fetch: Fetch<'_>,
    ) -> Result<(Self, [Vec<u8>; 2])> {
        let fetch = |wanted: &Descriptor, is_manifest: bool| {
            let bytes = wanted.hex().and_then(|_| fetch(wanted, is_manifest))?;
            (digest_of(&bytes) == wanted.digest)
                .then_some(bytes)
                .ok_or_else(|| crate::blobs::mismatch(wanted))
        };
        for _ in 0..DEEPEST_INDEX {
            let Some(listed) = &manifest.manifests else { break };
            let fitting = listed.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_this));
            // The plainest variant runs on every such machine.
            let chosen = fitting.min_by_key(|entry| {
                entry.platform.as_ref().map_or((1, None), |known| (0, known.variant.as_ref()))
            });
            document = fetch(
                chosen.ok_or_else(|| wrong_platform(listed.iter().flat_map(|entry| &entry.platform)))?,
                true,
            )?;
            manifest = parse(&document, "manifest")?;
        }
        let Some(configured_by) = manifest.config.filter(|_| manifest.schema_version == 2) else {
            return Err(Error::new("its manifest is not of OCI's or Docker's second schema")
                .fix("push it again with a current tool"));
        };
        let (settings, packed) = (fetch(&configured_by, false)?, manifest.layers.unwrap_or_default());
        let configuration: Configuration = parse(&settings, "configuration")?;
        let pair = |(diff_id, packed): (&String, &Descriptor)| {
            packed.hex().map(|_| Layer { packed: packed.clone(), diff_id: diff_id.clone() })
        };
        let layers =
            configuration.check(packed.len())?.iter().zip(&packed).map(pair).collect::<Result<_>>()?;
        let manifest = Descriptor::of(manifest.media_type.as_deref().unwrap_or(MANIFEST), &document);
        Ok((Self { manifest, configured_by, configuration, layers }, [document, settings]))
    }

    /// Of its packed layers.
    pub fn size(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.packed.size))
    }
}
