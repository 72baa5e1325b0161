//! Where the targets that write files do so.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gabion_base::tree;

const TOP: &str = "/scratch";
/// Inputs aim at it, by name and with `..`.
const DECOY: &str = "/scratch/decoy";

/// Each input starts with an empty one.
pub struct Scratch {
    untouched: Vec<String>,
}

impl Scratch {
    pub fn new() -> Self {
        assert!(std::env::var_os("GABION_FUZZ_JAILED").is_some(), "only tests/fuzz may run this target");
        let top = tree::open_root(TOP.as_ref()).unwrap();
        tree::entries(&top).unwrap().iter().for_each(|(name, _)| tree::remove(&top, name).unwrap());
        fs::create_dir_all(Path::new(TOP).join("work")).and_then(|()| fs::create_dir(DECOY)).unwrap();
        fs::write(Path::new(DECOY).join("file"), "decoy").unwrap();
        Self { untouched: outside() }
    }

    pub fn directory(&self, name: &str) -> (PathBuf, OwnedFd) {
        let path = Path::new(TOP).join("work").join(name);
        fs::create_dir(&path).unwrap();
        (path.clone(), tree::open_root(&path).unwrap())
    }

    pub fn check_that_nothing_escaped(&self) {
        assert_eq!(outside(), self.untouched);
    }
}

fn outside() -> Vec<String> {
    let names = fs::read_dir(TOP).unwrap().map(|entry| format!("{:?}", entry.unwrap().file_name()));
    names.chain(described(DECOY.as_ref())).collect()
}

/// All that a write, a link or a change of mode would alter.
pub fn described(path: &Path) -> Vec<String> {
    let about = path.symlink_metadata().unwrap();
    let own = (about.ino(), about.mode(), about.nlink(), about.len(), about.mtime(), about.mtime_nsec());
    let inner = about.is_dir().then(|| fs::read_dir(path).unwrap()).into_iter().flatten();
    inner.flat_map(|entry| described(&entry.unwrap().path())).chain([format!("{path:?} {own:?}")]).collect()
}
