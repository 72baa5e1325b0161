//! A share is a file or directory of the host that is visible in a sandbox.

use std::path::PathBuf;

use gabion_policy::Access;
use gabion_survey::Depth;

/// Why something is shared. When two shares have the same target, the role that is listed later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A part of `/etc`, `/var` or `/sys`.
    Configuration,
    /// The system's programs and libraries, such as `/usr`.
    System,
    /// The copy, in the state directory, of what packages installed in `/etc` and `/var`.
    PackageFiles,
    /// One of the user's toolchains or package caches.
    Tool,
    /// An agent's history, from the state directory.
    History,
    /// An agent's login, from the state directory.
    Login,
    /// Something else from the state directory, such as a build step's mount. Its files have the right owners
    /// already.
    Prepared,
    /// The project, or its git directory.
    Workspace,
    /// A path that the user named with `--mount` or `--show`.
    Mount,
}

impl Role {
    /// Whether the user chose this share, as the project or as a mount.
    pub fn is_user_chosen(self) -> bool {
        matches!(self, Self::Workspace | Self::Mount)
    }
}

/// A file or directory of the host, and where and how the sandbox sees it.
#[derive(Clone, Debug)]
pub struct Share {
    /// The path on the host, with its links resolved.
    pub source: PathBuf,
    /// The path in the view.
    pub target: PathBuf,
    pub is_directory: bool,
    pub access: Access,
    pub role: Role,
    /// How far the share is searched for secrets. With `None` it is not searched.
    pub depth: Option<Depth>,
    /// A directory above the source. Shares that have the same one can be served by one overlay.
    pub group: Option<PathBuf>,
}

impl Share {
    /// Returns a read-only share that has the same path inside as on the host, and is not searched.
    pub(crate) fn at_same_path(path: PathBuf, is_directory: bool, role: Role) -> Self {
        Self {
            target: path.clone(),
            source: path,
            is_directory,
            access: Access::ReadOnly,
            role,
            depth: None,
            group: None,
        }
    }
}
