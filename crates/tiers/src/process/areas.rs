//! The directories that hold a sandbox's writes: new ones, or those of its last life.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result, Time, entry, tree};
use gabion_jail::{Ids, Upper};
use gabion_policy::paths::{below, is_within};
use gabion_store::{Area, Part, Place, Sandbox, Stack};
use rustix::fs::{self, AtFlags, FileType, Mode};

use crate::view::{Inside, Request, Role};

/// The sandbox's own directory is the first source of every plan.
pub(super) const OWN: usize = 0;

/// Where a sandbox keeps its writes, and how.
#[derive(Clone, Copy)]
pub struct Own<'a> {
    pub sandbox: &'a Sandbox,
    /// How many starts it has had before.
    pub generation: u32,
    pub is_lasting: bool,
}

pub(super) struct Areas<'a> {
    own: Own<'a>,
    request: &'a Request<'a>,
    made: Vec<Area>,
    root: OnceCell<PathBuf>,
}

fn give_to_root(slot: entry::Slot<'_>, inside: &Inside) -> std::io::Result<()> {
    let Ids { uid, gid } = inside.base.map.on_host(Ids::ROOT, Ids::of_caller());
    entry::give_owner(slot, (uid, gid))
}

impl<'a> Areas<'a> {
    pub fn new(own: Own<'a>, request: &'a Request<'a>) -> Self {
        Self { own, request, made: Vec::new(), root: OnceCell::new() }
    }

    /// Lets the workload reach into the sandbox's directory, and returns that.
    pub fn open_up(&self) -> Result<&'a Path> {
        let sandbox = self.own.sandbox;
        if self.request.identity.remapped.is_some() {
            fs::fchmod(sandbox, Mode::from_raw_mode(0o711)).cannot_on("open up", sandbox.path())?;
        }
        Ok(sandbox.path())
    }

    fn past(&self, target: &Path) -> Option<&'a Area> {
        self.request.past.areas.iter().find(|area| area.target == target)
    }

    fn kept_directory(&self, area: &'a Area) -> Option<&'a Path> {
        area.upper
            .as_ref()
            .map(|upper| upper.0.as_path())
            .filter(|upper| tree::open_dir(self.own.sandbox, upper).is_ok())
    }

    /// Such a share needs an overlay to itself.
    pub fn has_past(&self, target: &Path) -> bool {
        self.past(target).is_some_and(|area| !area.layers.is_empty() || self.kept_directory(area).is_some())
    }

    /// Whether the sandbox has files of its own in its home, where the host has come to have a tool.
    pub fn would_cover_own_files(&self, home: &Path, tool: &Path) -> bool {
        fn has_files(directory: &Stack, depth: usize) -> bool {
            let is_file = |(name, (kind, _)): (OsString, (FileType, usize))| match kind {
                FileType::Directory => {
                    depth > 0 && directory.child(&name).is_ok_and(|inner| has_files(&inner, depth - 1))
                }
                _ => kind == FileType::RegularFile,
            };
            directory.entries().unwrap_or_default().into_iter().any(is_file)
        }
        let Some((area, inner)) =
            self.past(home).zip(below(tool, home)).filter(|_| self.past(tool).is_none())
        else {
            return false;
        };
        let stack =
            self.request.store.stack(self.own.sandbox, area).ok().and_then(|home| home.descend(inner).ok());
        stack.is_some_and(|directory| has_files(&directory, 16))
    }

    pub fn layers(&self, target: &Path) -> Vec<PathBuf> {
        self.past(target)
            .iter()
            .flat_map(|area| &area.layers)
            .map(|id| self.request.store.layer_path(id))
            .collect()
    }

    /// The directory for the writes to `target`. A new one takes after the layer below it, if there is one.
    pub fn directory(&self, target: &Path, name: &str, mode: u32, modified: Option<Time>) -> Result<PathBuf> {
        if let Some(kept) = self.past(target).and_then(|area| self.kept_directory(area)) {
            return Ok(kept.to_owned());
        }
        let below = self.layers(target).first().and_then(|layer| fs::stat(layer).ok());
        self.make(name, below.map_or(mode, |below| below.st_mode & 0o7777), modified).map(PathBuf::from)
    }

    /// The same for the root of an image, which is root's.
    pub fn root(&self, inside: &Inside) -> Result<PathBuf> {
        if let Some(known) = self.root.get() {
            return Ok(known.clone());
        }
        let directory = self.directory(Path::new("/"), "root", 0o755, None)?;
        let given = give_to_root((self.own.sandbox.as_fd(), directory.as_os_str()), inside);
        given.cannot_on("make", self.own.sandbox.path().join(&directory))?;
        Ok(self.root.get_or_init(|| directory).clone())
    }

    /// A directory in that one, for another overlay's writes.
    pub fn in_root(&self, inside: &Inside, name: &str) -> Result<PathBuf> {
        let root = self.root(inside)?;
        let make = || -> std::io::Result<()> {
            let parent = tree::open_dir(self.own.sandbox, &root)?;
            if fs::mkdirat(&parent, name, Mode::RWXU).is_ok() {
                fs::chmodat(&parent, name, Mode::from_raw_mode(0o755), AtFlags::empty())?;
                give_to_root((parent.as_fd(), name.as_ref()), inside)?;
            }
            Ok(tree::open_dir(parent, name).map(drop)?)
        };
        make().cannot_on("make", self.own.sandbox.path().join(&root).join(name)).map(|()| root.join(name))
    }

    fn make(&self, name: &str, mode: u32, modified: Option<Time>) -> Result<String> {
        let Own { sandbox, generation, .. } = self.own;
        let name = if generation == 0 { name.to_owned() } else { format!("{name}.{generation}") };
        let make = || -> std::io::Result<()> {
            fs::mkdirat(sandbox, &name, Mode::from_raw_mode(mode))?;
            if mode != 0o700 {
                fs::chmodat(sandbox, &name, Mode::from_raw_mode(mode), AtFlags::empty())?;
            }
            let slot = (sandbox.as_fd(), name.as_ref());
            self.request
                .identity
                .remapped
                .map_or(Ok(()), |Ids { uid, gid }| entry::give_owner(slot, (uid, gid)))?;
            modified.map_or(Ok(()), |time| entry::set_time(slot, time))
        };
        make().cannot_on("make", sandbox.path().join(&name)).map(|()| name)
    }

    pub fn upper(&self, changes: PathBuf, overlay: usize) -> Result<Upper> {
        let work = self.make(&format!("work-{overlay}"), 0o700, None)?;
        Ok(Upper { source: OWN, changes, work, is_volatile: !self.own.is_lasting })
    }

    pub fn add(&mut self, target: &Path, role: Role, directory: PathBuf) {
        let part = match role {
            Role::Workspace if is_within(target, self.request.workspace) => Part::Project,
            Role::Workspace => Part::Git,
            _ => Part::Other,
        };
        let layers = self.past(target).map(|area| area.layers.clone()).unwrap_or_default();
        self.made.push(Area { target: target.to_owned(), part, upper: Some(Place(directory)), layers });
    }

    pub fn into_all(self) -> Vec<Area> {
        let is_left_out = |area: &&Area| {
            self.has_past(&area.target) && self.made.iter().all(|made| made.target != area.target)
        };
        let left_out: Vec<Area> = self.request.past.areas.iter().filter(is_left_out).cloned().collect();
        [self.made, left_out].concat()
    }
}
