//! Copies a share as a sandbox sees it, so with none of its secrets.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gabion_base::{entry, text, tree};
use gabion_store::take_after;
use rustix::fs::{self, FileType, Mode};

use super::{Cover, View};

impl View {
    /// Fills the empty directory `to` from the host's directory at `source`.
    pub fn copy_share(&self, source: &Path, to: BorrowedFd<'_>) -> io::Result<()> {
        let survey = self.surveys.get(source).ok_or(io::ErrorKind::NotFound)?;
        let copier = Copier { view: self, root: source, listing: survey.listing()? };
        copier.directory(tree::open_root(source)?.as_fd(), to, Path::new(""))
    }
}

struct Copier<'a> {
    view: &'a View,
    root: &'a Path,
    /// Only what was searched is copied, as a file that came since may be a secret.
    listing: gabion_survey::Listing<'a>,
}

impl Copier<'_> {
    fn directory(&self, from: BorrowedFd<'_>, to: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
        if path.iter().count() > tree::MAX_DEPTH {
            return Err(io::Error::other(format!("the project is nested over {} deep", tree::MAX_DEPTH)));
        }
        for (name, _) in self.listing.entries(path) {
            let inner = path.join(name);
            let cover = self.view.covers.get(&self.root.join(&inner));
            let Some(stat) =
                tree::stat_entry(from, name).ok().filter(|_| !matches!(cover, Some(Cover::Hidden(_))))
            else {
                continue;
            };
            let copy = || match (cover.and_then(Cover::replacement), tree::kind(&stat)) {
                (Some(content), _) => {
                    let mut file = entry::create((to, name))?;
                    file.write_all(&content)?;
                    entry::give_owner((to, name), entry::owner(&stat))?;
                    Ok(fs::fchmod(file, Mode::from_raw_mode(stat.st_mode & 0o777))?)
                }
                (None, FileType::RegularFile | FileType::Symlink) => entry::copy((from, name), (to, name)),
                _ => Ok(()),
            };
            if tree::kind(&stat) == FileType::Directory {
                fs::mkdirat(to, name, Mode::RWXU)?;
                self.directory(
                    tree::open_dir(from, name)?.as_fd(),
                    tree::open_dir(to, name)?.as_fd(),
                    &inner,
                )?;
            } else {
                copy().map_err(|error: io::Error| {
                    io::Error::other(format!("{}: {error}", text::path(&inner)))
                })?;
            }
        }
        take_after(to, &fs::fstat(from)?)
    }
}
