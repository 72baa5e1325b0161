//! Lets `git clone` of a local path work in an overlay.
//!
//! Linking a file of a lower layer copies it up, and in an unprivileged overlay the link has the copy's inode number.
//! Git compares that with the number of the source, takes the difference for an attack, and gives up. But it copies the
//! objects if the link fails as it would between two filesystems, so the guest fails it that way.

use rustix::fs::{self, Mode, OFlags};

use crate::caller::Caller;

/// Returns whether a link to the file at `source`, a descriptor and the address of a path, should fail with `EXDEV`.
pub fn should_be_copied(mut caller: Caller, source: (i32, u64)) -> bool {
    is_object_in_overlay(&mut caller, source).unwrap_or(false) && is_clone_that_can_copy(&caller)
}

fn is_object_in_overlay(caller: &mut Caller, (fd, address): (i32, u64)) -> rustix::io::Result<bool> {
    let path = caller.path(address)?;
    if !path.iter().any(|part| part == "objects") {
        return Ok(false);
    }
    let base = caller.open_base_directory(fd, &path)?;
    let file = fs::openat(base, &path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    // A microVM gets its overlays through FUSE.
    Ok([libc::OVERLAYFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC].contains(&fs::fstatfs(&file)?.f_type))
}

/// With `--local`, git insists on links.
fn is_clone_that_can_copy(caller: &Caller) -> bool {
    let command_line = std::fs::read(caller.proc_path("cmdline")).unwrap_or_default();
    let words: Vec<&[u8]> = command_line.split(|byte| *byte == 0).collect();
    let has = |word: &str| words.contains(&word.as_bytes());
    let is_git = words.first().is_some_and(|program| *program == b"git" || program.ends_with(b"/git"));
    is_git && has("clone") && !has("--local") && !has("-l")
}
