//! Finds or makes the baseline for the project as it is now.
//!
//! Copying takes time, and the user may commit or switch branch meanwhile. So a copy is followed by another look at the
//! project, and by a small layer with whatever changed, until a look finds that the baseline is current.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result, Time, text};
use gabion_policy::paths::below;
use gabion_store::{Baseline, LatestBaseline, Lease, Store, StoredPath};
use gabion_survey::contents::note_suspects;
use rustix::fs::{AtFlags, CWD, StatxFlags};

use crate::large::classify;
use crate::layer::{self, Contents, Progress};
use crate::manifest::{Manifest, Storage};
use crate::project::{Exception, Project};
use crate::scan::scan;

/// A project that needs more than this copied gets no baseline.
const MAX_FILES: u64 = 1_000_000;
const MAX_BYTES: u64 = 16 << 30;
/// A larger ignored tree that cannot be linked is mounted, and not copied.
const MAX_COPIED_TREE_SIZE: u64 = 1 << 30;
/// The look-up of a missing file asks every layer.
const MAX_LAYERS: usize = 4;
/// A layer of at most this cost is quicker to write again than to keep below another.
const SMALL_LAYER_COST: u64 = 64;
/// After this many copies, ordinary files that still keep changing are taken as they were last copied.
const MAX_COPIES: u32 = 2;
/// Git's state has to be that of one moment, and it gets this long to come to rest.
const GIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Git may hold its lock for minutes, as while its editor is open. It counts as at rest if nothing changes for this long.
const GIT_PAUSE: Duration = Duration::from_millis(100);
/// While git holds its lock and only ordinary files change, the copy is accepted after this long.
const GIT_LOCK_TIMEOUT: Duration = GIT_PAUSE.saturating_mul(20);

/// The result of one [`Capture::step`].
pub enum CaptureStep {
    /// This baseline matches the project.
    Ready(Baseline, Manifest),
    /// The caller has to survey the project anew, and take another step.
    Again,
    /// The project is not copied, for this reason.
    TooLarge(String),
}

/// The search for one project's baseline. The caller surveys the project and calls [`Self::step`], until that has a result.
pub struct Capture<'a> {
    store: &'a Store,
    lease: &'a Lease,
    /// This keeps other starts of this project waiting, so that they share the layer and do not write one each.
    lock: Option<OwnedFd>,
    /// The baseline that the previous step wrote.
    latest: Option<(LatestBaseline, Manifest)>,
    /// How many layers have been written so far.
    copies: u32,
    first_copy_ended: Option<Instant>,
    /// The files that the last copy could not take.
    left_out: Vec<PathBuf>,
    /// The trees that were found too costly to copy.
    mounted: Vec<PathBuf>,
}

impl<'a> Capture<'a> {
    pub fn new(store: &'a Store, lease: &'a Lease) -> Self {
        Self {
            store,
            lease,
            lock: None,
            latest: None,
            copies: 0,
            first_copy_ended: None,
            left_out: Vec::new(),
            mounted: Vec::new(),
        }
    }

    /// Returns the project's latest baseline if it is current, and otherwise adds a layer to it.
    pub fn step(&mut self, mut project: Project<'_>, progress: Progress<'_>) -> Result<CaptureStep> {
        let began = Time::now();
        let roots: Vec<&Path> = project.roots.iter().map(|root| root.path).collect();
        let (mut latest, previous) = self.latest.take().unwrap_or_else(|| self.load_latest(&roots));
        if self.copies == 0 {
            self.mounted.clone_from(&latest.mounted);
        }
        project.mounted.extend(self.mounted.iter().cloned());
        project.mounted.retain(|path| project.roots[0].path.join(path).is_dir());
        let mut wanted = scan(&project, &previous)?;
        if !latest.layers.is_empty() && self.is_current(&project, &previous, &wanted)? {
            let baseline = self.describe(&project, &latest, began);
            self.lock = None;
            return Ok(CaptureStep::Ready(baseline, previous));
        }
        if self.lock.is_none() {
            self.lock = Some(self.store.lock_latest_baseline(&roots)?);
            // Another start may have added a layer while this one waited for the lock.
            if self.store.latest_baseline(&roots).is_some_and(|newer| newer.layers != latest.layers) {
                return Ok(CaptureStep::Again);
            }
        }

        let can_link = is_on_same_mount(project.workspace(), &self.store.baselines_path());
        let to_mount = choose_storage(&mut project, &previous, &mut wanted, can_link)?;
        self.mounted = to_mount.clone();
        latest.mounted = to_mount;
        if let Some(reason) = exceeded_limit(&wanted, can_link) {
            return Ok(CaptureStep::TooLarge(reason));
        }
        self.add_layer(&project, &mut latest, previous, &mut wanted, progress)?;
        self.store.set_latest_baseline(&roots, &latest)?;
        self.latest = Some((latest, wanted));
        self.copies += 1;
        self.first_copy_ended.get_or_insert_with(Instant::now);
        if project.is_git_busy() {
            std::thread::sleep(GIT_PAUSE);
        }
        Ok(CaptureStep::Again)
    }

    /// Returns the record of `latest`, which was found to match the project at the time `taken`.
    fn describe(&self, project: &Project<'_>, latest: &LatestBaseline, taken: Time) -> Baseline {
        let left_out = self
            .left_out
            .iter()
            .filter(|path| !matches!(project.exceptions.get(*path), Some(Exception::Hidden)))
            .filter_map(|path| below(path, project.workspace()))
            .map(PathBuf::from)
            .collect();
        Baseline {
            layers: layer_ids(latest),
            roots: project.roots.iter().map(|root| StoredPath(root.path.to_owned())).collect(),
            taken,
            mounted: project.mounted.clone(),
            left_out,
        }
    }

    /// A baseline that cannot be read counts as none, so it is made anew.
    fn load_latest(&self, roots: &[&Path]) -> (LatestBaseline, Manifest) {
        let Some(latest) = self.store.latest_baseline(roots) else { return Default::default() };
        match Manifest::load(self.store, &layer_ids(&latest)) {
            Ok(manifest) => (latest, manifest),
            Err(_) => Default::default(),
        }
    }

    /// Whether the `stored` baseline will do for the project as it is `now`. Fails if git never comes to rest.
    fn is_current(&self, project: &Project<'_>, stored: &Manifest, now: &Manifest) -> Result<bool> {
        let mut has_changed = false;
        let mut has_git_changed = false;
        for (index, root) in project.roots.iter().enumerate() {
            // Right after a copy, its files are often not settled yet. The next start copies those again.
            for path in now.tree(index).changed_since(stored.tree(index), self.copies == 0) {
                let is_in_git = root.in_git_directory(&path).is_some();
                // A file that cannot be read would otherwise be tried for ever.
                let is_given_up = self.copies >= MAX_COPIES && self.left_out.contains(&root.path.join(&path));
                has_changed = true;
                has_git_changed |= is_in_git && !is_given_up;
            }
        }
        if !has_changed {
            return Ok(true);
        }
        if self.copies < MAX_COPIES {
            return Ok(false);
        }
        if !has_git_changed && !project.is_git_busy() {
            return Ok(true);
        }
        match self.first_copy_ended {
            // A log that grows while git's editor is open is no reason to give up.
            Some(ended) if !has_git_changed => Ok(ended.elapsed() > GIT_LOCK_TIMEOUT),
            Some(ended) if ended.elapsed() > GIT_TIMEOUT => Err(Error::new(format!(
                "git has kept changing {} for {} seconds, so the project cannot be copied as of one moment",
                text::path(project.workspace()),
                GIT_TIMEOUT.as_secs()
            ))
            .fix("try again when your git command has ended")),
            _ => Ok(false),
        }
    }

    /// Puts a layer on `latest`. The new layer takes in those below it that are not much larger than itself, so a stack
    /// stays short, and a file is copied again only a few times however many starts there are.
    fn add_layer(
        &mut self,
        project: &Project<'_>,
        latest: &mut LatestBaseline,
        mut below: Manifest,
        wanted: &mut Manifest,
        progress: Progress<'_>,
    ) -> Result<()> {
        let mut contents = contents_between(&below, wanted);
        let depth = latest.layers.len();
        let mut cost: u64 = contents.iter().map(Contents::cost).sum();
        while let Some((_, top_cost)) = latest.layers.first()
            && (latest.layers.len() >= MAX_LAYERS || *top_cost <= SMALL_LAYER_COST.max(2 * cost))
        {
            cost += latest.layers.remove(0).1;
        }
        if latest.layers.len() < depth {
            below = Manifest::load(self.store, &layer_ids(latest))?;
            contents = contents_between(&below, wanted);
        }
        let id = self.store.make_baseline_layer(self.lease, |layer| {
            let left_out = layer::write(project, layer, &contents, &below, wanted, progress)?;
            note_suspects(self.store, project.workspace(), &left_out.suspects)?;
            self.left_out = left_out.all;
            wanted.save(layer, &below).cannot_on("copy", project.workspace())
        })?;
        latest.layers.insert(0, (id, contents.iter().map(Contents::cost).sum()));
        Ok(())
    }
}

/// Decides how each file of `wanted` is stored. Returns the large trees that are too costly to copy. Those are mounted,
/// so they are added to `project.mounted`, and `wanted` is scanned again if any of them is new.
fn choose_storage(
    project: &mut Project<'_>,
    previous: &Manifest,
    wanted: &mut Manifest,
    can_link: bool,
) -> Result<Vec<PathBuf>> {
    let mut to_mount = Vec::new();
    for (path, size) in classify(project, wanted) {
        if !can_link && size.bytes > MAX_COPIED_TREE_SIZE {
            to_mount.push(path);
        }
    }
    if to_mount.iter().any(|path| !project.mounted.contains(path)) {
        project.mounted.extend(to_mount.iter().cloned());
        *wanted = scan(project, previous)?;
        classify(project, wanted);
    }
    project.mounted.sort_unstable();
    project.mounted.dedup();
    Ok(to_mount)
}

fn layer_ids(latest: &LatestBaseline) -> Vec<String> {
    latest.layers.iter().map(|(id, _)| id.clone()).collect()
}

fn contents_between(below: &Manifest, wanted: &Manifest) -> Vec<Contents> {
    let trees = wanted.trees.iter().enumerate();
    trees.map(|(root, tree)| Contents::between(below.tree(root), tree)).collect()
}

/// A hard link cannot cross mounts, even of one filesystem. See `EXDEV` in link(2).
fn is_on_same_mount(left: &Path, right: &Path) -> bool {
    let mount_of = |path: &Path| {
        let stat = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
        Some((stat.stx_mnt_id, stat.stx_dev_major, stat.stx_dev_minor))
    };
    mount_of(left).is_some_and(|mount| Some(mount) == mount_of(right))
}

/// Says which limit the files that would have to be copied are over, if any.
fn exceeded_limit(manifest: &Manifest, can_link: bool) -> Option<String> {
    let mut files = 0;
    let mut bytes = 0;
    for (_, directory) in manifest.trees.iter().flat_map(|tree| tree.directories()) {
        for file in &directory.files {
            let is_copied = match file.storage {
                Storage::Copy | Storage::Replacement(_) => true,
                Storage::Link | Storage::Object => !can_link,
                Storage::NotStored | Storage::Mounted => false,
            };
            if is_copied {
                files += 1;
                bytes += file.stamp.size;
            }
        }
    }
    if files > MAX_FILES {
        Some("it has over a million files".to_owned())
    } else if bytes > MAX_BYTES {
        Some(format!("it has over {} GiB", MAX_BYTES >> 30))
    } else {
        None
    }
}
