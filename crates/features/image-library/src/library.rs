//! Finds or pulls images, unpacks them under the right ids, and names them.

use std::path::Path;

use gabion_base::ids::{IdMap, Ids};
use gabion_base::{Error, Result, Time, text};
use gabion_image::layer::Packer;
use gabion_image::{Image, Images, Layer, Meter, NameRecord, Progress, RegistrySettings};
use gabion_policy::image::{Reference, Version};
use gabion_policy::{DEFAULT_LAYER_LIMIT, Settings};
use gabion_store::{RootFilesystem, SandboxImage, SavedState, Service, Stack, Store};
use gabion_view::{find_account, host_certificates};

/// The stored images, with the settings and the id map under which they are pulled and unpacked.
pub struct Library<'a> {
    pub images: Images<'a>,
    pub(crate) settings: Settings,
    /// The id map for an image whose user is root or the ordinary user.
    pub map: IdMap,
}

/// Returns the id map in which the caller is `owner`, or the single map if the caller has no subordinate ids.
fn id_map_for(owner: Ids) -> Result<IdMap> {
    Ok(gabion_jail::image_id_map(owner)?.unwrap_or(IdMap::Single))
}

pub(crate) fn registry_settings(settings: &Settings) -> RegistrySettings<'_> {
    RegistrySettings {
        mirrors: &settings.mirrors,
        insecure: &settings.insecure_registries,
        trusted: host_certificates(),
    }
}

impl<'a> Library<'a> {
    pub fn open(store: &'a Store, settings: &Settings, progress: &'a dyn Progress) -> Result<Self> {
        let images = Images::open(store, progress, settings.layer_limit.unwrap_or(DEFAULT_LAYER_LIMIT))?;
        Ok(Self { images, settings: settings.clone(), map: id_map_for(Ids::ORDINARY)? })
    }

    /// Pulls an image from its registry, and stores it under `name`.
    pub fn pull(&self, name: &Reference) -> Result<(Image, NameRecord)> {
        let in_context = |error: Error| error.at(format!("cannot pull {name}"));
        let (image, digest) =
            self.images.pull(name, &registry_settings(&self.settings), self.map).map_err(in_context)?;
        let record = self.images.name(name, &image, Some(digest)).map_err(in_context)?;
        Ok((image, record))
    }

    pub fn find_or_pull(&self, name: &Reference) -> Result<Image> {
        if let Some(image) = self.images.find(name)? {
            return Ok(image);
        }
        let registry = &name.registry;
        self.images.progress.note(&format!("{name} is not stored here, so it is pulled from {registry}"));
        let (image, _) = self.pull(name)?;
        Ok(image)
    }

    pub fn push(&self, name: &Reference, to: &Reference) -> Result<Image> {
        let image = self.images.get(name)?;
        self.images
            .push(&image, to, &registry_settings(&self.settings))
            .map_err(|error| error.at(format!("cannot push {to}")))?;
        Ok(image)
    }

    pub fn import(&self, path: &Path, names: &[Reference]) -> Result<Image> {
        let name = names.first().ok_or_else(|| Error::new("the image needs a name"))?;
        let in_context = |error: Error| error.at(format!("cannot import {}", text::path(path)));
        let image = self.images.import(path, name).map_err(in_context)?;
        self.keep(image, names).map_err(in_context)
    }

    /// Unpacks an image and then names it, so that an image that cannot be unpacked gets no name.
    pub fn keep(&self, image: Image, names: &[Reference]) -> Result<Image> {
        self.unpack(&image.layers, self.map)?;
        for name in names {
            self.images.name(name, &image, None)?;
        }
        Ok(image)
    }

    /// Makes an image from a snapshot's image and all that its sandbox changed outside the project and the mounts.
    pub fn commit(&self, snapshot: &str, names: &[Reference]) -> Result<Image> {
        let saved = self.open_snapshot(snapshot)?;
        let (parent, manifest) = match &saved.image {
            Some(parent @ SandboxImage { manifest: Some(manifest), has_host_tools: false, .. }) => {
                (parent, manifest)
            }
            _ => {
                return Err(Error::new(format!("{snapshot} has the host's tools, which no image can hold"))
                    .fix("take a snapshot of a sandbox that has an --image"));
            }
        };
        let Image { mut configuration, mut layers, .. } = self.images.image(manifest)?;
        let changes = self.open_root_changes(&saved)?;
        let layer = self.pack_changes(&changes, parent.map)?;
        configuration.note(&format!("gabion image commit {snapshot}"), layer.is_some(), Time::now());
        configuration.config.user = parent.user.clone();
        layers.extend(layer);
        self.keep(self.images.assemble(configuration, &layers)?, names)
    }

    /// Reads a snapshot. If `name` is a sandbox's instead, the error says how to save that sandbox.
    fn open_snapshot(&self, name: &str) -> Result<SavedState> {
        let error = match self.images.store.snapshot(name) {
            Ok(saved) => return Ok(saved),
            Err(error) => error,
        };
        if self.images.store.sandbox(name).is_ok() {
            return Err(error.fix(format!("that is a sandbox; save it first: gabion snapshot {name} {name}")));
        }
        Err(error)
    }

    /// Opens the layers that hold a snapshot's changes to its root filesystem.
    fn open_root_changes(&self, saved: &SavedState) -> Result<Stack> {
        let mut layers = Vec::new();
        for area in saved.areas.iter().filter(|area| area.target == Path::new("/")) {
            for id in &area.layers {
                layers.push(self.images.store.open_layer(id)?);
            }
        }
        Ok(Stack::new(layers))
    }

    /// Packs `changes` as a layer of an image. Returns `None` if nothing has changed.
    pub(crate) fn pack_changes(&self, changes: &Stack, map: IdMap) -> Result<Option<Layer>> {
        if changes.entries().is_ok_and(|entries| entries.is_empty()) {
            return Ok(None);
        }
        let layer = self.images.make_layer(|out| {
            let mut packer = Packer::new(out, self.images.layer_limit);
            packer.add_changes(changes, Path::new(""), map)?;
            packer.finish()
        })?;
        Ok(Some(layer))
    }

    /// Unpacks the layers that are not unpacked yet, and returns the ids that all of them have in the store.
    pub(crate) fn unpack(&self, layers: &[Layer], map: IdMap) -> Result<Vec<String>> {
        self.images.unpack(layers, map, |_| Ok(()))
    }

    /// Unpacks `layers`, and opens them as one filesystem.
    pub(crate) fn open_filesystem(&self, layers: &[Layer]) -> Result<RootFilesystem> {
        let unpacked = self.unpack(layers, self.map)?;
        self.images.store.rooted(&[], &unpacked)
    }

    /// Unpacks an image and merges its small layers. Returns the ids of the layers that a sandbox mounts.
    pub(crate) fn unpack_for_running(&self, image: &Image, map: IdMap) -> Result<Vec<String>> {
        let unpacked = self.unpack(&image.layers, map)?;
        self.images.merge_small_layers(&image.layers, unpacked)
    }

    /// Prepares `image` for a sandbox, which `writes_to_host` if it has a share whose changes reach the host directly.
    pub(crate) fn sandbox_image(
        &self,
        name: &Reference,
        image: &Image,
        writes_to_host: bool,
        service: Option<&Service>,
    ) -> Result<SandboxImage> {
        let run_config = &image.configuration.config;
        let mut layers = self.unpack_for_running(image, self.map)?;
        let user = self.settings.user.clone().unwrap_or_else(|| run_config.user.clone());
        let user_ids = self.find_user_ids(name, &layers, &user)?;
        let owner = self.choose_owner(user_ids, writes_to_host, service.is_some());
        let map = if owner == Ids::ORDINARY { self.map } else { id_map_for(owner)? };
        if map != self.map {
            layers = self.unpack_for_running(image, map)?;
        }
        // Image builders write `/` where no working directory was given.
        let directory = run_config.absolute("");
        let directory = if directory == Path::new("/") { None } else { Some(directory) };
        Ok(SandboxImage {
            name: name.to_string(),
            manifest: Some(image.manifest.digest.clone()),
            layers,
            map,
            owner,
            user,
            environment: run_config.env.clone(),
            directory,
            volumes: run_config.volumes(),
            has_host_tools: service.is_some_and(|service| service.has_host_tools),
        })
    }

    /// Looks `user` up in the unpacked `layers` of the image `name`, and checks that a sandbox can have its ids.
    fn find_user_ids(&self, name: &Reference, layers: &[String], user: &str) -> Result<Ids> {
        let ids = if user.is_empty() {
            Ids::ROOT
        } else {
            find_account(&self.images.store.rooted(&[], layers)?, user)?.ids
        };
        if !self.map.has(ids) {
            let user = text::escape(user);
            return Err(Error::new(format!("{name} runs as {user}, and a sandbox's ids go up to 65535"))
                .fix("choose another with --user"));
        }
        Ok(ids)
    }

    /// Chooses the ids that the caller's files have inside a sandbox that runs as `user`.
    fn choose_owner(&self, user: Ids, writes_to_host: bool, is_served: bool) -> Ids {
        // What the user writes to the host has to belong to the caller.
        if writes_to_host || self.map == IdMap::Single {
            return user;
        }
        // Root can write to the project whoever owns it, so the ordinary user owns it, and one copy of the layers serves
        // both. The server's volumes are shared between images, so all of its sandboxes have one map too.
        if user.uid == 0 || is_served {
            return Ids::ORDINARY;
        }
        Ids { uid: user.uid, ..Ids::ORDINARY }
    }
}

/// Parses a name to give to an image. A digest is refused, since it stands for one image for ever.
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
