//! Images as sandboxes and users need them: found or pulled, unpacked under the right ids, and named.

use std::path::Path;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Error, Result, Time, text};
use gabion_image::layer::Packer;
use gabion_image::{Image, Images, Layer, Meter, NameRecord, Progress, RegistrySettings};
use gabion_policy::image::{Reference, Version};
use gabion_policy::{DEFAULT_LAYER_LIMIT, Settings};
use gabion_store::{SandboxImage, Service, Stack, Store};
use gabion_view::{find_account, host_certificates};

pub struct Library<'a> {
    pub images: Images<'a>,
    pub(crate) settings: Settings,
    /// For an image whose user is root or the usual one.
    pub map: IdMap,
}

/// With no subordinate ids it is the single one.
fn map_for(owner: Ids) -> Result<IdMap> {
    gabion_jail::image_id_map(owner).map(|map| map.unwrap_or(IdMap::Single))
}

pub(crate) fn routes(settings: &Settings) -> RegistrySettings<'_> {
    RegistrySettings {
        mirrors: &settings.mirrors,
        insecure: &settings.insecure_registries,
        trusted: host_certificates(),
    }
}

impl<'a> Library<'a> {
    pub fn open(store: &'a Store, settings: &Settings, progress: &'a dyn Progress) -> Result<Self> {
        let images = Images::open(store, progress, settings.layer_limit.unwrap_or(DEFAULT_LAYER_LIMIT))?;
        Ok(Self { images, settings: settings.clone(), map: map_for(Ids::ORDINARY)? })
    }

    pub fn pull(&self, name: &Reference) -> Result<(Image, NameRecord)> {
        let pull = || {
            let (image, digest) = self.images.pull(name, &routes(&self.settings), self.map)?;
            self.images.name(name, &image, Some(digest)).map(|named| (image, named))
        };
        pull().map_err(|error| error.at(format!("cannot pull {name}")))
    }

    pub fn find_or_pull(&self, name: &Reference) -> Result<Image> {
        self.images.find(name)?.map_or_else(
            || {
                self.images
                    .progress
                    .note(&format!("{name} is not stored here, so it is pulled from {}", name.registry));
                self.pull(name).map(|(image, _)| image)
            },
            Ok,
        )
    }

    pub fn push(&self, name: &Reference, to: &Reference) -> Result<Image> {
        let image = self.images.get(name)?;
        self.images
            .push(&image, to, &routes(&self.settings))
            .map_err(|error| error.at(format!("cannot push {to}")))
            .map(|()| image)
    }

    pub fn import(&self, path: &Path, names: &[Reference]) -> Result<Image> {
        let name = names.first().ok_or_else(|| Error::new("the image needs a name"))?;
        let imported = self.images.import(path, name).and_then(|image| self.keep(image, names));
        imported.map_err(|error| error.at(format!("cannot import {}", text::path(path))))
    }

    /// It gets its names only once it is known to unpack.
    pub fn keep(&self, image: Image, names: &[Reference]) -> Result<Image> {
        self.unpack(&image.layers, self.map)?;
        names.iter().try_for_each(|name| self.images.name(name, &image, None).map(drop)).map(|()| image)
    }

    /// The snapshot's image, with all that its sandbox changed outside the project and the mounts.
    pub fn commit(&self, snapshot: &str, names: &[Reference]) -> Result<Image> {
        let advise = |error: Error| match self.images.store.sandbox(snapshot) {
            Ok(_) => {
                error.fix(format!("that is a sandbox; save it first: gabion snapshot {snapshot} {snapshot}"))
            }
            Err(_) => error,
        };
        let saved = self.images.store.snapshot(snapshot).map_err(advise)?;
        let Some((base, manifest)) = saved
            .image
            .as_ref()
            .and_then(|base| Some((base, base.manifest.as_ref().filter(|_| !base.has_host_tools)?)))
        else {
            return Err(Error::new(format!("{snapshot} has the host's tools, which no image can hold"))
                .fix("take a snapshot of a sandbox that has an --image"));
        };
        let Image { mut configuration, mut layers, .. } = self.images.image(manifest)?;
        let own =
            saved.areas.iter().filter(|area| area.target == Path::new("/")).flat_map(|area| &area.layers);
        let changes = Stack::new(own.map(|id| self.images.store.open_layer(id)).collect::<Result<Vec<_>>>()?);
        let layer = self.layer_of(&changes, base.map)?;
        configuration.note(&format!("gabion image commit {snapshot}"), layer.is_some(), Time::now());
        configuration.config.user = base.user.clone();
        layers.extend(layer);
        self.keep(self.images.assemble(configuration, &layers)?, names)
    }

    /// `None` if nothing has changed.
    pub(crate) fn layer_of(&self, changes: &Stack, map: IdMap) -> Result<Option<Layer>> {
        if changes.entries().is_ok_and(|entries| entries.is_empty()) {
            return Ok(None);
        }
        let write = |out: &mut dyn std::io::Write| {
            let mut packer = Packer::new(out, self.images.layer_limit);
            packer.add_changes(changes, Path::new(""), map).and_then(|()| packer.finish())
        };
        self.images.make_layer(write).map(Some)
    }

    pub(crate) fn unpack(&self, layers: &[Layer], map: IdMap) -> Result<Vec<String>> {
        self.images.unpack(layers, map, |_| Ok(()))
    }

    pub(crate) fn for_running(&self, image: &Image, map: IdMap) -> Result<Vec<String>> {
        self.images.merge_small_layers(&image.layers, self.unpack(&image.layers, map)?)
    }

    /// Root can write the project whoever has it, so it leaves that to the usual user, and one copy of the layers
    /// serves both. But what `reaches_host` has to be the caller's.
    pub(crate) fn base(
        &self,
        name: &Reference,
        image: &Image,
        reaches_host: bool,
        service: Option<&Service>,
    ) -> Result<SandboxImage> {
        let (runtime, usual) = (&image.configuration.config, self.for_running(image, self.map)?);
        let user = self.settings.user.clone().unwrap_or_else(|| runtime.user.clone());
        let ids = if user.is_empty() {
            Ids::ROOT
        } else {
            find_account(&self.images.store.rooted(&[], &usual)?, &user)?.ids
        };
        if !self.map.has(ids) {
            return Err(Error::new(format!(
                "{name} runs as {}, and a sandbox's ids go up to 65535",
                text::escape(&user)
            ))
            .fix("choose another with --user"));
        }
        let owner = match ids.uid {
            _ if reaches_host || self.map == IdMap::Single => ids,
            // Volumes are shared between images, so all have one map.
            uid if uid == 0 || service.is_some() => Ids::ORDINARY,
            uid => Ids { uid, ..Ids::ORDINARY },
        };
        let map = if owner == Ids::ORDINARY { self.map } else { map_for(owner)? };
        // Builders write `/` where none was given.
        let directory = Some(runtime.absolute("")).filter(|directory| directory != Path::new("/"));
        Ok(SandboxImage {
            name: name.to_string(),
            manifest: Some(image.manifest.digest.clone()),
            layers: if map == self.map { usual } else { self.for_running(image, map)? },
            map,
            owner,
            user,
            environment: runtime.env.clone(),
            directory,
            volumes: runtime.volumes(),
            has_host_tools: service.is_some_and(|service| service.has_host_tools),
        })
    }
}

/// A digest stands for one image for ever, so nothing else may take it as a name.
pub fn new_name(text: &str) -> Result<Reference> {
    let name = Reference::parse(text)?;
    match name.version {
        Version::Tag(_) => Ok(name),
        Version::Digest(_) => Err(Error::new(format!("{name} has a digest")).fix("write NAME[:TAG]")),
    }
}

/// Discards all reports of progress.
pub struct NoProgress;

impl Progress for NoProgress {
    fn note(&self, _: &str) {}

    fn meter(&self, _: &str, _: u64) -> Meter {
        Box::new(|_| ())
    }
}
