//! What is said of a file.

use std::cell::OnceCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use gabion_base::confined::Confined;
use gabion_base::{Time, accounts, entry, text, tree};
use rustix::fs::{FileType, OFlags};

use super::Entry;
use crate::user;

/// The start of the names of the attributes that hold a file's metadata.
pub(super) const METADATA: &str = "user.e2b.";

/// Has the lists of users and groups.
#[derive(Default)]
pub(super) struct Describer(OnceCell<[Vec<u8>; 2]>);

pub(super) fn metadata_of(file: &File) -> Vec<(String, String)> {
    let found = entry::attributes(file.as_fd(), |name| name.starts_with(METADATA));
    found.into_iter().map(|(name, value)| (name[METADATA.len()..].to_owned(), text::lossy(&value))).collect()
}

impl Describer {
    pub fn describe(&self, root: &Confined, path: &Path) -> rustix::io::Result<Entry> {
        let (stat, target) = root.stat(path)?;
        let [users, groups] = self.0.get_or_init(|| ["/etc/passwd", "/etc/group"].map(user::read));
        let name = |list: &[u8], id: u32| accounts::name_of(list, id).unwrap_or_else(|| id.to_string());
        let leads_to_directory = || root.kind_behind(path).ok().map(|kind| kind == FileType::Directory);
        let file =
            (tree::kind(&stat) == FileType::RegularFile).then(|| root.open_file(path, OFlags::RDONLY, 0));
        Ok(Entry {
            path: path.to_string_lossy().into_owned(),
            mode: stat.st_mode,
            size: stat.st_size as u64,
            owner: name(users, stat.st_uid),
            group: name(groups, stat.st_gid),
            modified: Time::modified(&stat),
            link: target.map(|target| (target.to_string_lossy().into_owned(), leads_to_directory())),
            metadata: file.and_then(Result::ok).as_ref().map(metadata_of).unwrap_or_default(),
        })
    }
}
