//! Reads the mounts of this process from `/proc/self/mountinfo`, whose format is in proc(5).

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use gabion_base::{Context, Result};

/// One line of the table.
#[derive(Clone)]
pub struct Mount {
    /// The directory of the filesystem that is mounted.
    pub root: PathBuf,
    /// The path at which the mount appears.
    pub point: PathBuf,
    /// The type of the filesystem, such as `ext4`.
    pub filesystem: String,
    /// What was mounted, such as a device's path.
    pub source: String,
    /// The filesystem's own options, separated by commas.
    pub options: String,
    /// The major and minor number, which are the same for every mount of one filesystem.
    pub device: String,
}

/// All the mounts, in the kernel's order.
#[derive(Clone)]
pub struct MountTable(pub Vec<Mount>);

impl MountTable {
    pub fn read() -> Result<Self> {
        let mut text = Vec::with_capacity(8192);
        let file = std::fs::File::open("/proc/self/mountinfo");
        file.and_then(|mut file| file.read_to_end(&mut text)).cannot("read /proc/self/mountinfo")?;
        Ok(Self(text.split(|byte| *byte == b'\n').filter_map(parse_line).collect()))
    }

    pub fn has_mounts_below(&self, directory: &Path) -> bool {
        self.0.iter().any(|mount| mount.point != directory && mount.point.starts_with(directory))
    }

    /// Returns the mount through which `path` is reached.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        let holders = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        holders.max_by_key(|mount| mount.point.as_os_str().len())
    }

    /// Returns the other paths at which bind mounts show `path`, or a part of it.
    pub fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let Some(holder) = self.holding(path) else { return Vec::new() };
        let path_in_filesystem = holder.root.join(path.strip_prefix(&holder.point).unwrap_or(path));
        let mut aliases = Vec::new();
        for other in &self.0 {
            if other.device != holder.device || other.point == holder.point {
                continue;
            }
            if let Ok(rest) = path_in_filesystem.strip_prefix(&other.root) {
                aliases.push(other.point.components().chain(rest.components()).collect());
            } else if other.root.starts_with(&path_in_filesystem) {
                aliases.push(other.point.clone());
            }
        }
        aliases
    }
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let mut fields = line.split(|byte| *byte == b' ');
    // The line starts with the ids of the mount and of its parent.
    let device = text(fields.nth(2)?);
    let root = unescape(fields.next()?);
    let point = unescape(fields.next()?);
    // A hyphen ends the optional fields. After it come the filesystem's type, its source and its options.
    let mut rest = fields.skip_while(|field| *field != b"-");
    let filesystem = text(rest.nth(1)?);
    let source = text(rest.next()?);
    let options = text(rest.next()?);
    Some(Mount { root, point, filesystem, source, options, device })
}

/// Decodes a path, in which the kernel writes spaces, tabs, newlines and backslashes in octal.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}
