//! Turns masks into the layers above an overlay's source. A small layer is made in memory at each start, and a large one
//! is cached on disk.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, tree};
use gabion_jail::{Ids, MaskEntry, MaskKind, write_mask};
use gabion_policy::paths::{self, below};
use gabion_store::{CachedDirectory, Store};
use gabion_survey::Survey;
use gabion_view::Mask;
use rustix::fs::{self, FileType, Mode, Timestamps};

/// From this many hidden paths on, a layer is quicker to cache than to make.
const MIN_CACHED_WHITEOUTS: usize = 64;
/// The name of the layer within its cached directory.
pub(super) const CACHED_LAYER: &str = "layer";

/// Builds the entries of one layer over the host's directory `base`. The paths in it are relative to `base`.
pub(super) struct MaskLayer<'a> {
    base: &'a Path,
    /// Each entry comes after its parent, so the first is the layer's root.
    pub entries: Vec<MaskEntry>,
    directories: HashSet<PathBuf>,
}

impl<'a> MaskLayer<'a> {
    pub fn over(base: &'a Path) -> Self {
        let mut layer = Self { base, entries: Vec::new(), directories: HashSet::new() };
        layer.add_directory(Path::new(""));
        layer
    }

    /// Returns the mode and time of the host's entry at `path`, if it has one of this type.
    fn host_attributes(&self, path: &Path, file_type: FileType) -> Option<(u32, Time)> {
        let stat =
            fs::lstat(paths::join(self.base, path)).ok().filter(|stat| tree::kind(stat) == file_type)?;
        Some((stat.st_mode & 0o7777, Time::modified(&stat)))
    }

    pub fn add_directory(&mut self, path: &Path) {
        if !self.directories.contains(path) {
            let (mode, modified) =
                self.host_attributes(path, FileType::Directory).unwrap_or((0o755, Time::now()));
            self.add(path, MaskKind::Directory { mode, modified });
            self.directories.insert(path.to_owned());
        }
    }

    pub fn add_file(&mut self, path: &Path, content: Vec<u8>) {
        let (mode, modified) =
            self.host_attributes(path, FileType::RegularFile).unwrap_or((0o644, Time::now()));
        self.add(path, MaskKind::File { mode: mode & 0o777, modified, content });
    }

    fn add(&mut self, path: &Path, kind: MaskKind) {
        if let Some(parent) = path.parent() {
            self.add_directory(parent);
        }
        self.entries.push(MaskEntry { path: path.to_owned(), kind, owner: None });
    }

    /// Adds a copy of the host's file or link at `path`, and returns its size. A file over `limit` is an error, and one
    /// that cannot be read is left out.
    pub fn copy_from_host(&mut self, path: &Path, limit: u64) -> io::Result<u64> {
        let opened = tree::open_absolute(self.base).and_then(|base| tree::open_parent(base, path));
        let Ok((parent, name)) = opened else { return Ok(0) };
        if let Some(target) = gabion_store::rooted::read_link((parent.as_fd(), name)) {
            self.add(path, MaskKind::Symlink(target));
            return Ok(0);
        }
        match tree::read(&parent, name, limit) {
            Ok(content) => {
                let size = content.len() as u64;
                self.add_file(path, content);
                Ok(size)
            }
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(error),
            Err(_) => Ok(0),
        }
    }

    /// Adds a whiteout for a hidden path, or a file with the mask's content.
    pub fn add_mask(&mut self, path: &Path, mask: &Mask) {
        if matches!(mask, Mask::Hidden(_)) {
            self.add(path, MaskKind::Whiteout);
        } else if let Some(content) = mask.replacement() {
            self.add_file(path, content);
        }
    }

    fn add_masks(&mut self, masks: &[(&Path, &Mask)]) {
        for (path, mask) in masks {
            self.add_mask(path, mask);
        }
    }
}

/// Keeps on disk the layers that would be slow to make at each start.
pub(super) struct MaskCache<'a> {
    pub store: &'a Store,
    /// The owner of the layers' files, if that is not the caller.
    pub owner: Option<Ids>,
    /// The survey of the directory that the layers lie over, which tells which of its directories have changed.
    pub survey: Option<&'a Survey>,
    /// If this is false, every mask goes into the layer in memory.
    pub is_enabled: bool,
}

impl MaskCache<'_> {
    /// Adds the cheap masks to `in_memory`, and returns cached layers for the costly ones. The paths are the host's.
    pub fn distribute(
        &self,
        masks: Vec<(&Path, &Mask)>,
        in_memory: &mut MaskLayer<'_>,
    ) -> Result<Vec<CachedDirectory>> {
        let base = in_memory.base;
        let mut whiteouts = Vec::new();
        let mut indexes = Vec::new();
        let mut indexes_key = Vec::new();
        for (path, mask) in masks {
            let Some(path) = below(path, base) else { continue };
            match mask {
                Mask::Hidden(_) => whiteouts.push((path, mask)),
                Mask::GitIndex(patch) if patch.is_large && self.is_enabled => {
                    indexes_key.extend(patch.key.bytes());
                    indexes.push((path, mask));
                }
                _ => in_memory.add_mask(path, mask),
            }
        }
        let mut cached = Vec::new();
        if !indexes.is_empty() {
            cached.push(self.find_or_make(base, "indexes", &indexes_key, &indexes)?);
        }
        if whiteouts.len() >= MIN_CACHED_WHITEOUTS && self.is_enabled {
            let paths: Vec<&[u8]> = whiteouts.iter().map(|(path, _)| path.as_os_str().as_bytes()).collect();
            cached.push(self.find_or_make(base, "whiteouts", &paths.join(&0), &whiteouts)?);
        } else {
            in_memory.add_masks(&whiteouts);
        }
        Ok(cached)
    }

    /// Returns the cached layer of this `kind` for `base`. It is made from `masks` if there is none with this `key`.
    fn find_or_make(
        &self,
        base: &Path,
        kind: &str,
        key: &[u8],
        masks: &[(&Path, &Mask)],
    ) -> Result<CachedDirectory> {
        let slot = [kind.as_bytes(), base.as_os_str().as_bytes()].concat();
        let cached = self.store.cached_directory(&slot, key, |directory| {
            fs::mkdirat(directory, CACHED_LAYER, Mode::RWXU).cannot("make a mask")?;
            fs::fchmod(directory, Mode::from_raw_mode(0o711)).cannot("make a mask")?;
            let root = tree::open_dir(directory, CACHED_LAYER).cannot("make a mask")?;
            let mut layer = MaskLayer::over(base);
            layer.add_masks(masks);
            write_mask(root.as_fd(), &layer.entries, self.owner)
        })?;
        self.refresh(base, &cached).cannot_on("update", &cached.path)?;
        Ok(cached)
    }

    /// Gives a layer's directories the modes and times that the host's have now, because they stand in for those. The time
    /// of the cached directory itself records the latest change that has been taken over.
    fn refresh(&self, base: &Path, cached: &CachedDirectory) -> rustix::io::Result<()> {
        let last_refresh = Time::modified(&fs::fstat(cached)?);
        let Some(survey) = self.survey else { return Ok(()) };
        let mut latest_change = last_refresh;
        for directory in survey.directories.iter().filter(|directory| directory.changed > last_refresh) {
            latest_change = latest_change.max(directory.changed);
            if let Ok(in_layer) = tree::open_dir(cached, Path::new(CACHED_LAYER).join(&directory.path))
                && let Ok(on_host) = fs::lstat(base.join(&directory.path))
            {
                fs::fchmod(&in_layer, Mode::from_raw_mode(directory.mode))?;
                set_times(&in_layer, Time::modified(&on_host))?;
            }
        }
        if latest_change != last_refresh {
            set_times(cached, latest_change)?;
        }
        Ok(())
    }
}

fn set_times(directory: impl AsFd, time: Time) -> rustix::io::Result<()> {
    fs::futimens(directory, &Timestamps { last_access: time.timespec(), last_modification: time.timespec() })
}
