//! Copies a share as a sandbox sees it, and so without its secrets.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gabion_base::{entry, text, tree};
use gabion_store::copy_directory_metadata;
use rustix::fs::{self, FileType, Mode, Stat};

use crate::{Mask, View, file_clock};

impl View {
    /// Fills the empty directory `to` from the host's directory at `source`.
    pub fn copy_share(&self, source: &Path, to: BorrowedFd<'_>) -> io::Result<()> {
        let survey = self.surveys.get(source).ok_or(io::ErrorKind::NotFound)?;
        file_clock::wait_for_next_tick();
        let copier = Copier { view: self, root: source, listing: survey.listing()? };
        copier.copy_directory(tree::open_root(source)?.as_fd(), to, Path::new(""))
    }
}

struct Copier<'a> {
    view: &'a View,
    root: &'a Path,
    /// Only what the survey listed is copied, because a file that has appeared since may be a secret.
    listing: gabion_survey::Listing<'a>,
}

impl Copier<'_> {
    /// Copies the directory whose path from the root is `path`.
    fn copy_directory(&self, from: BorrowedFd<'_>, to: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(io::Error::other(format!("the project is nested over {} deep", tree::MAX_DEPTH)));
        }
        for (name, _) in self.listing.entries(path) {
            let child = path.join(name);
            let mask = self.view.masks.get(&self.root.join(&child));
            let Ok(stat) = tree::stat_entry(from, name) else { continue };
            if matches!(mask, Some(Mask::Hidden(_))) {
                continue;
            }
            if tree::kind(&stat) == FileType::Directory {
                fs::mkdirat(to, name, Mode::RWXU)?;
                let child_from = tree::open_dir(from, name)?;
                let child_to = tree::open_dir(to, name)?;
                self.copy_directory(child_from.as_fd(), child_to.as_fd(), &child)?;
            } else {
                copy_file(from, to, name, &stat, mask)
                    .map_err(|error| io::Error::other(format!("{}: {error}", text::path(&child))))?;
            }
        }
        copy_directory_metadata(to, &fs::fstat(from)?)
    }
}

/// Copies a file or link, or writes its mask's content in its place. Sockets, pipes and devices are left out.
fn copy_file(
    from: BorrowedFd<'_>,
    to: BorrowedFd<'_>,
    name: &OsStr,
    stat: &Stat,
    mask: Option<&Mask>,
) -> io::Result<()> {
    if let Some(content) = mask.and_then(Mask::replacement) {
        let mut file = entry::create((to, name))?;
        file.write_all(&content)?;
        entry::set_owner((to, name), entry::owner(stat))?;
        fs::fchmod(file, Mode::from_raw_mode(stat.st_mode & 0o777))?;
    } else if matches!(tree::kind(stat), FileType::RegularFile | FileType::Symlink) {
        entry::copy((from, name), (to, name))?;
    }
    Ok(())
}
