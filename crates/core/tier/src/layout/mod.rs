//! Turns a view into the plan of a jail, and makes the directories that hold the sandbox's writes.
//!
//! Each share becomes a bind mount (`binds`) or an overlay (`overlays`). `sandbox_files` adds what does not come from the
//! host, and `early` has the entries that can be mounted before the view is complete.

mod areas;
mod binds;
mod early;
mod image;
mod limits;
mod mask_layers;
mod overlays;
mod sandbox_files;
mod split;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};
use gabion_jail::{Content, Entry, HostSource, Ids, Kernel, Layer, MountOrigin, Plan};
use gabion_policy::Access;
use gabion_policy::paths::{below, is_within};
use gabion_store::{Area, CachedDirectory};
use gabion_view::{Mask, Request, Role, Share, View};

pub use areas::AreaStorage;
use areas::Areas;
pub use limits::MEMINFO_FILE;
use split::{MountMethod, PlannedShare, split};

/// The limits that shape a sandbox's files.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    /// In bytes.
    pub max_file_size: u64,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// The number of cores that programs are told of, if that is not all.
    pub visible_cores: Option<usize>,
}

/// The plan of a sandbox's jail, and what the supervisor has to keep with it.
pub struct Layout {
    pub plan: Plan,
    /// The sandbox's areas, with those of earlier starts that it does not mount this time.
    pub areas: Vec<Area>,
    /// The plan refers to these, so they must be kept for as long as the sandbox runs.
    pub cached_directories: Vec<CachedDirectory>,
    /// For each root of the project's baseline, the index of its overlay in the plan.
    pub baseline_overlays: Vec<Option<usize>>,
}

impl Layout {
    /// Plans everything but the [`Self::early_entries`], and makes the directories for the sandbox's writes.
    pub fn new(
        view: &View,
        request: &Request<'_>,
        storage: AreaStorage<'_>,
        limits: SizeLimits,
    ) -> Result<Self> {
        let areas = Areas::new(storage, request);
        let planned = plan_shares(view, request, &areas)?;
        let shares = planned.iter().map(|planned| planned.share.clone()).collect();
        let layout = Self::without_mounts(view, request, limits)?;
        let mut builder = Builder { layout, view, request, areas, shares };

        // The sandbox's directory has to be the first source.
        let sandbox_directory = builder.areas.make_sandbox_searchable()?;
        builder.add_state_source(sandbox_directory);
        if view.image.is_none() {
            builder.add_private_directories()?;
        }
        builder.add_generated_files();
        builder.add_shares(planned)?;
        if let Some(image) = &view.image {
            builder.add_image(image)?;
        }
        if request.identity.kernel == Kernel::Host {
            builder.add_limit_files(limits.visible_cores);
        }
        // Parents go before their children. The sort is stable, so a mask stays after the mount that it masks.
        builder.layout.plan.entries.sort_by_cached_key(|entry| entry.path.iter().count());
        Ok(Self { areas: builder.areas.into_all(), ..builder.layout })
    }

    fn without_mounts(view: &View, request: &Request<'_>, limits: SizeLimits) -> Result<Self> {
        // Nobody else can reach what is written in the state directory, so a set-id file there does no harm.
        let writes_to_host = |share: &Share| {
            share.access == Access::ReadWrite && !matches!(share.role, Role::Login | Role::Prepared)
        };
        let plan = Plan {
            hostname: request.name.to_owned(),
            largest_file: limits.max_file_size,
            forbid_set_id: view.shares.iter().any(writes_to_host),
            ..Plan::default()
        };
        let root_count = view.baseline.as_ref().map_or(0, |project| project.baseline.roots.len());
        let cached_directories = view
            .borrowed_objects
            .iter()
            .chain(&view.package_files)
            .map(CachedDirectory::try_clone)
            .collect::<Result<_>>()?;
        Ok(Self { plan, areas: Vec::new(), cached_directories, baseline_overlays: vec![None; root_count] })
    }
}

/// Chooses the shares to mount, and how to mount each.
fn plan_shares(view: &View, request: &Request<'_>, areas: &Areas<'_>) -> Result<Vec<PlannedShare>> {
    let mut planned = Vec::new();
    for (index, share) in view.shares.iter().enumerate() {
        // Of the shares with one target, the highest role wins, and then the one that was added last.
        let is_overridden = view.shares.iter().enumerate().any(|(other_index, other)| {
            other.target.as_os_str() == share.target.as_os_str()
                && (other.role, other_index) > (share.role, index)
        });
        if is_overridden
            || (share.role == Role::Tool && areas.would_hide_own_files(&view.home, &share.target))
        {
            continue;
        }
        split(share.clone(), view, request.mounts, &mut planned)?;
    }
    Ok(planned)
}

struct Builder<'a> {
    layout: Layout,
    view: &'a View,
    request: &'a Request<'a>,
    areas: Areas<'a>,
    /// The shares that are mounted, as they are after splitting.
    shares: Vec<Share>,
}

/// A path on which another share is to be mounted, and which the host lacks.
struct MissingMountPoint {
    host_path: PathBuf,
    is_directory: bool,
}

impl<'a> Builder<'a> {
    fn add_shares(&mut self, planned: Vec<PlannedShare>) -> Result<()> {
        // The key is the directory that an overlay lies on, and a number that keeps unrelated shares of it apart.
        const GROUPED: usize = usize::MAX;
        let mut overlays: BTreeMap<(PathBuf, usize), Vec<Share>> = BTreeMap::new();
        for (index, PlannedShare { share, method }) in planned.into_iter().enumerate() {
            match method {
                MountMethod::Bind => self.add_bind(&share)?,
                MountMethod::Rebuilt(entries) => {
                    self.add_overlay(&share.source.clone(), &[share], Some(entries))?
                }
                MountMethod::Overlay => {
                    let key = if let Some(group) = &share.group
                        && !self.request.mounts.has_mounts_below(group)
                        && !self.areas.has_earlier_writes(&share.target)
                    {
                        (group.clone(), GROUPED)
                    } else if share.is_directory {
                        (share.source.clone(), index)
                    } else {
                        (share.source.parent().unwrap_or(&share.source).to_owned(), index)
                    };
                    overlays.entry(key).or_default().push(share);
                }
            }
        }
        for ((base, _), shares) in overlays {
            self.add_overlay(&base, &shares, None)?;
        }
        Ok(())
    }

    fn add_entry(&mut self, path: impl Into<PathBuf>, content: Content) {
        self.layout.plan.entries.push(Entry { path: path.into(), content });
    }

    /// Adds a file or directory of the host to the plan's sources, and returns its index.
    fn add_source(&mut self, path: &Path, is_directory: bool, owner: Option<Ids>, must_own: bool) -> usize {
        let is_written_through =
            self.shares.iter().any(|share| share.source == path && share.access == Access::ReadWrite);
        let sources = &mut self.layout.plan.sources;
        sources.push(HostSource { path: path.to_owned(), is_directory, owner, must_own, is_written_through });
        sources.len() - 1
    }

    /// Adds a directory in the state directory, whose files have the right owners already, as a source.
    fn add_state_source(&mut self, path: &Path) -> usize {
        self.add_source(path, true, None, false)
    }

    /// Adds each of these directories in the state directory as a source, and returns them as an overlay's layers.
    fn add_state_layers(&mut self, directories: &[PathBuf]) -> Vec<Layer> {
        let mut layers = Vec::new();
        for directory in directories {
            let source = self.add_state_source(directory);
            layers.push(Layer::Stored(MountOrigin::Source(source, PathBuf::new())));
        }
        layers
    }

    /// Adds the layers that a snapshot or an earlier start left at `target`.
    fn add_earlier_layers(&mut self, target: &Path) -> Vec<Layer> {
        let directories = self.areas.earlier_layers(target);
        self.add_state_layers(&directories)
    }

    /// Returns how the jail reaches `path` on behalf of `share`. Unless that is the system's, it becomes a source.
    fn add_share_source(&mut self, share: &Share, path: &Path, is_directory: bool) -> Result<MountOrigin> {
        if matches!(share.role, Role::Configuration | Role::System) {
            return Ok(MountOrigin::Public(path.to_owned()));
        }
        let metadata = share.source.metadata().cannot_on("share", &share.source)?;
        let must_own = share.role.is_user_chosen() && share.access != Access::ReadOnly;
        let owner = if matches!(share.role, Role::Prepared | Role::PackageFiles) {
            None
        } else {
            Some(Ids { uid: metadata.uid(), gid: metadata.gid() })
        };
        let source = self.add_source(path, is_directory, owner, must_own);
        Ok(MountOrigin::Source(source, PathBuf::new()))
    }

    /// Returns the innermost mounted share whose target contains `path`.
    fn share_showing(&self, path: &Path) -> Option<&Share> {
        let containing = self.shares.iter().filter(|share| is_within(path, &share.target));
        containing.max_by_key(|share| share.target.as_os_str().len())
    }

    /// Returns the outermost masks that lie strictly below a share's source.
    fn masks_in(&self, share: &Share) -> Vec<(&'a Path, &'a Mask)> {
        let after_source =
            self.view.masks.range::<Path, _>((Bound::Excluded(share.source.as_path()), Bound::Unbounded));
        let mut masks: Vec<(&Path, &Mask)> = after_source
            .take_while(|(path, _)| is_within(path, &share.source))
            .map(|(path, mask)| (path.as_path(), mask))
            .collect();
        masks.dedup_by(|(inner, _), (outer, _)| is_within(inner, outer));
        masks
    }

    /// Returns the mount points that `share` needs for other shares and for the home directory, and that the host lacks.
    fn missing_mount_points(&self, share: &Share) -> Vec<MissingMountPoint> {
        let mut missing: Vec<_> = self
            .shares
            .iter()
            .filter_map(|other| self.missing_mount_point(share, &other.target, other.is_directory))
            .collect();
        if !share.role.is_user_chosen()
            && self.view.image.is_none()
            && let Some(home) = self.missing_mount_point(share, &self.view.home, true)
        {
            missing.push(home);
        }
        missing
    }

    fn missing_mount_point(
        &self,
        share: &Share,
        target: &Path,
        is_directory: bool,
    ) -> Option<MissingMountPoint> {
        let relative = below(target, &share.target)?;
        // If another share lies in between, the mount point belongs to that one.
        if relative.as_os_str().is_empty() || self.share_showing(target.parent()?)?.target != share.target {
            return None;
        }
        let host_path = share.source.join(relative);
        if host_path.symlink_metadata().is_ok() {
            return None;
        }
        Some(MissingMountPoint { host_path, is_directory })
    }
}
