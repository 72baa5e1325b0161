//! Describes a file as an [`Entry`].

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
pub(super) const METADATA_PREFIX: &str = "user.e2b.";

/// Describes files. It reads the lists of users and groups once, when it first needs them.
#[derive(Default)]
pub(super) struct Describer {
    account_files: OnceCell<[Vec<u8>; 2]>,
}

/// Returns the names and values of the metadata that the API has put on a file.
pub(super) fn metadata_of(file: &File) -> Vec<(String, String)> {
    let found = entry::attributes(file.as_fd(), |name| name.starts_with(METADATA_PREFIX));
    found
        .into_iter()
        .map(|(name, value)| (name[METADATA_PREFIX.len()..].to_owned(), text::lossy(&value)))
        .collect()
}

impl Describer {
    pub fn describe(&self, root: &Confined, path: &Path) -> rustix::io::Result<Entry> {
        let (stat, link_target) = root.stat(path)?;
        let [users, groups] =
            self.account_files.get_or_init(|| ["/etc/passwd", "/etc/group"].map(user::read_account_file));
        let name = |list: &[u8], id: u32| accounts::name_of(list, id).unwrap_or_else(|| id.to_string());
        let mut metadata = Vec::new();
        if tree::kind(&stat) == FileType::RegularFile
            && let Ok(file) = root.open_file(path, OFlags::RDONLY, 0)
        {
            metadata = metadata_of(&file);
        }
        let mut link = None;
        if let Some(target) = link_target {
            let leads_to_directory = root.resolved_kind(path).ok().map(|kind| kind == FileType::Directory);
            link = Some((target.to_string_lossy().into_owned(), leads_to_directory));
        }
        Ok(Entry {
            path: path.to_string_lossy().into_owned(),
            mode: stat.st_mode,
            size: stat.st_size as u64,
            owner: name(users, stat.st_uid),
            group: name(groups, stat.st_gid),
            modified: Time::modified(&stat),
            link,
            metadata,
        })
    }
}
