//! Puts one entry of the plan into the root that is being built.
//!
//! The project, an image or an earlier start of the sandbox may have put a symbolic link anywhere on the way
//! to an entry. Paths are therefore checked with [`tree::open`], which follows no link, before anything is
//! mounted on them.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use gabion_base::{Time, entry, tree};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountFlags};

use super::mounts::{READ_ONLY, WRITABLE, attach, bind, clone_mounts, make_empty};
use super::stage::staged_path;
use super::{ROOT, RootBuilder};
use crate::mask::write_new_file;
use crate::plan::{Content, Entry};

/// The modification time that marks a file as written by Gabion, in a directory where the sandbox has files
/// of its own.
pub const GENERATED_FILE_TIME: Time = Time(1_000_000_000_000_000_000);

impl RootBuilder {
    pub(super) fn place(&mut self, entry: &Entry) -> io::Result<()> {
        let path = &Path::new(ROOT).join(entry.path.strip_prefix("/").map_err(io::Error::other)?);
        match &entry.content {
            Content::File(content) => ignore_if_occupied(self.write_generated_file(path, content)),
            Content::Symlink(target) => ignore_if_occupied(self.make_symlink(path, target)),
            Content::FixedLink(target) => self.mount_symlink(path, target),
            Content::Bind { from, is_directory, writable } => {
                self.make_mount_point(path, *is_directory)?;
                bind(&staged_path(from), path, if *writable { WRITABLE } else { READ_ONLY })
            }
            Content::Device => {
                self.make_mount_point(path, false)?;
                bind(&entry.path, path, READ_ONLY - MountAttrFlags::MOUNT_ATTR_NODEV)
            }
            // The blank is a device node, because one cannot be opened on this mount and git passes over it.
            // It is not `/dev/null` itself, or each write to that on the whole machine would wake whoever
            // watches the file.
            Content::Blank { is_directory: false } => {
                let blank = self.unused_name();
                fs::mknodat(CWD, &blank, FileType::CharacterDevice, Mode::from_raw_mode(0o444), 0)?;
                cover_if_present(&blank, path)
            }
            Content::Blank { is_directory: true } => {
                let blank = self.unused_name();
                fs::mkdir(&blank, Mode::from_raw_mode(0o555))?;
                cover_if_present(&blank, path)
            }
            Content::Replacement(content) => {
                let replacement = self.unused_name();
                write_new_file(CWD, &replacement, 0o644, content)?;
                cover_if_present(&replacement, path)
            }
            Content::Pin { read_only } => {
                mount_onto_itself(path, if *read_only { READ_ONLY } else { WRITABLE })
            }
            Content::Processes => self.mount_new(path, "proc", MountFlags::NODEV | MountFlags::NOEXEC, ""),
            Content::Terminals => {
                self.mount_new(path, "devpts", MountFlags::NOEXEC, "ptmxmode=666,mode=620,max=256")
            }
            Content::SharedMemory { size } => {
                self.mount_new(path, "tmpfs", MountFlags::NODEV, &format!("mode=1777,size={size}"))
            }
        }
    }

    /// Writes a file. In a directory that lasts, the file of an earlier start is renewed unless the sandbox
    /// has written to it.
    fn write_generated_file(&mut self, path: &Path, content: &[u8]) -> io::Result<()> {
        self.make_parents(path)?;
        if path.parent().is_some_and(|parent| self.is_fresh(parent)) {
            return write_new_file(CWD, path, 0o644, content);
        }
        let is_generated =
            tree::stat(CWD, path).is_ok_and(|stat| Time::modified(&stat) == GENERATED_FILE_TIME);
        if is_generated {
            let is_current =
                tree::read(CWD, path, content.len() as u64).is_ok_and(|earlier| earlier == content);
            if !is_current {
                fs::unlink(path)?;
            }
        }
        write_new_file(CWD, path, 0o644, content)?;
        entry::set_time((CWD, path.as_os_str()), GENERATED_FILE_TIME)
    }

    fn make_symlink(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        self.make_parents(path)?;
        Ok(fs::symlink(target, path)?)
    }

    /// Mounts a symbolic link at `path`. This goes by descriptors, because a mount by path would follow the
    /// link.
    fn mount_symlink(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let link_name = self.unused_name();
        fs::symlink(target, &link_name)?;
        self.make_mount_point(path, false)?;
        let link = tree::open(CWD, &link_name, OFlags::PATH | OFlags::NOFOLLOW)?;
        let mount_point = tree::open(CWD, path, OFlags::PATH | OFlags::NOFOLLOW)?;
        let copy = clone_mounts(link.as_fd(), Path::new(""), READ_ONLY)?;
        Ok(attach(&copy, mount_point.as_fd(), Path::new(""))?)
    }

    /// Mounts a new instance of a virtual filesystem.
    fn mount_new(
        &mut self,
        path: &Path,
        filesystem: &str,
        flags: MountFlags,
        options: &str,
    ) -> io::Result<()> {
        self.make_mount_point(path, true)?;
        let options = CString::new(options)?;
        Ok(mount::mount(filesystem, path, filesystem, flags | MountFlags::NOSUID, options.as_c_str())?)
    }

    fn make_mount_point(&mut self, path: &Path, is_directory: bool) -> io::Result<()> {
        self.move_obstruction_aside(path, is_directory)?;
        self.make_parents(path)?;
        // Making it fails if it is there, and also on a read-only mount, where the plan has made sure that it
        // exists.
        if let Err(errno) = make_empty(path, is_directory) {
            // The mount will cover any directories that were made at or below this path.
            self.fresh_directories.retain(|directory| !directory.starts_with(path));
            if !exists_without_links(path)? {
                return Err(errno.into());
            }
        }
        Ok(())
    }

    /// Renames whatever the sandbox has put on the way to `path` in its own directories, if that is not the
    /// directory or file that the mount needs.
    fn move_obstruction_aside(&self, path: &Path, is_directory: bool) -> io::Result<()> {
        let containing = self.inherited_directories.iter().filter(|directory| path.starts_with(directory));
        let Some(inherited) = containing.max() else { return Ok(()) };
        let steps: Vec<&Path> = path.ancestors().take_while(|ancestor| ancestor != inherited).collect();
        for step in steps.into_iter().rev() {
            let Ok(stat) = tree::stat(CWD, step) else { break };
            // What lies on another mount is not the sandbox's own.
            if mount_id(step) != mount_id(inherited) {
                break;
            }
            let needed =
                if is_directory || step != path { FileType::Directory } else { FileType::RegularFile };
            if tree::kind(&stat) != needed {
                return Ok(fs::rename(step, step.with_added_extension(format!("aside-{}", stat.st_ino)))?);
            }
        }
        Ok(())
    }

    /// Makes the directories above `path`. A link among them is an error, because the project's links must
    /// not steer a mount.
    pub(super) fn make_parents(&mut self, path: &Path) -> io::Result<()> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        if self.is_fresh(parent) || exists_without_links(parent)? {
            return Ok(());
        }
        self.make_parents(parent)?;
        make_empty(parent, true)?;
        if parent.parent().is_some_and(|grandparent| self.is_fresh(grandparent)) {
            self.fresh_directories.push(parent.to_owned());
        }
        Ok(())
    }

    fn is_fresh(&self, directory: &Path) -> bool {
        self.fresh_directories.iter().any(|fresh| fresh.as_os_str() == directory.as_os_str())
    }
}

/// Ignores the errors that mean that something is in the way, so that what the sandbox has there from an
/// earlier start stays.
fn ignore_if_occupied(result: io::Result<()>) -> io::Result<()> {
    let Err(error) = result else { return Ok(()) };
    match Errno::from_io_error(&error) {
        Some(Errno::EXIST | Errno::LOOP | Errno::NOTDIR) => Ok(()),
        _ => Err(error),
    }
}

/// Returns whether `path` exists. A symbolic link anywhere in it is an error.
fn exists_without_links(path: &Path) -> io::Result<bool> {
    match tree::open(CWD, path, OFlags::PATH) {
        Ok(_) => Ok(true),
        Err(Errno::NOENT) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Mounts `cover` read-only over `path`, if that exists. The path may be in a live project, where nothing
/// must be made.
fn cover_if_present(cover: &Path, path: &Path) -> io::Result<()> {
    if exists_without_links(path)? { bind(cover, path, READ_ONLY) } else { Ok(()) }
}

fn mount_onto_itself(path: &Path, attributes: MountAttrFlags) -> io::Result<()> {
    let mount_point = tree::open(CWD, path, OFlags::PATH | OFlags::NOFOLLOW)?;
    let copy = clone_mounts(mount_point.as_fd(), Path::new(""), attributes)?;
    Ok(attach(&copy, mount_point.as_fd(), Path::new(""))?)
}

fn mount_id(path: &Path) -> rustix::io::Result<u64> {
    fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID).map(|stat| stat.stx_mnt_id)
}
