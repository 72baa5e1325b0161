//! The input from which a view is built.

use std::path::{Path, PathBuf};

use gabion_jail::mount_table::MountTable;
use gabion_jail::{Identity, Kernel};
use gabion_policy::{Access, Settings};
use gabion_store::{Area, Baseline, ProjectCopy, Repository, SandboxImage, Store};

/// Describes the sandbox that a view is for.
pub struct Request<'a> {
    /// The sandbox's name, which is also its host name.
    pub name: &'a str,
    pub settings: &'a Settings,
    /// The project's directory, with its links resolved.
    pub workspace: &'a Path,
    /// The home directory as `HOME` spells it, which may lead through links.
    pub home: &'a Path,
    /// The directories of Gabion's own state and settings, which no option can reveal.
    pub private: &'a [PathBuf],
    pub identity: Identity,
    pub store: &'a Store,
    /// The host's mounts.
    pub mounts: &'a MountTable,
    pub past: PriorState<'a>,
    /// Without an image, the sandbox has the host's system and tools.
    pub image: Option<&'a SandboxImage>,
    pub additions: &'a Additions,
    /// The program that replaces an image's `sudo` on gVisor, where set-id programs gain nothing by themselves.
    pub own_sudo: &'a [u8],
    /// The certificate of the sandbox's CA, in DER.
    pub authority: Option<&'a [u8]>,
}

impl Request<'_> {
    /// Whether the tier runs Linux programs. One that does not needs none of their files.
    pub(crate) fn runs_linux_programs(&self) -> bool {
        self.identity.kernel != Kernel::None
    }

    /// Whether the sandbox works for the user in person, so that it may have their git settings and terminal.
    pub(crate) fn is_personal(&self) -> bool {
        !self.additions.is_build_step && !self.additions.is_served
    }

    /// Whether a `--hide` pattern matches `path` or a directory above it.
    pub(crate) fn asks_to_hide(&self, path: &Path) -> bool {
        self.settings.hide.iter().any(|pattern| pattern.covers(path, path.is_file()))
    }
}

/// What a sandbox brings from an earlier start, or from a snapshot.
#[derive(Clone, Copy, Default)]
pub struct PriorState<'a> {
    pub areas: &'a [Area],
    /// The repositories that stay as the sandbox knows them, however the host's have moved on.
    pub repositories: &'a [Repository],
    /// A snapshot's copy of the project, which is shown in place of the host's.
    pub project: Option<&'a ProjectCopy>,
    /// The baseline that the sandbox keeps. If there is one, `repositories` lists all of its repositories.
    pub baseline: Option<&'a Baseline>,
    /// Whether the sandbox's changes rest on a start that had no baseline, so that it cannot be given one now.
    pub stays_on_host: bool,
}

/// What agents, secrets, builds and the API add to a view.
///
/// A path inside the sandbox's home directory starts as `HOME` spells it on the host.
#[derive(Clone, Default)]
pub struct Additions {
    /// Environment variables, which `-e` overrides.
    pub variables: Vec<(String, String)>,
    /// Directories inside that go before the rest of `PATH`.
    pub search_path: Vec<PathBuf>,
    /// Variables that hold the addresses of Gabion's services. Even a light tier has these.
    pub addresses: Vec<(String, String)>,
    /// Variables that hold the placeholders of secrets. `-e` does not override these.
    pub placeholders: Vec<(String, String)>,
    /// Keys and values for git's configuration.
    pub git_settings: Vec<(String, String)>,
    /// Generated files: the path inside, and the content.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// An agent's settings: the path on the host, and the path inside.
    pub host_settings: Vec<(PathBuf, PathBuf)>,
    /// Programs of the host that have to work inside.
    pub programs: Vec<PathBuf>,
    /// An agent's history: the directory in the state directory, and the path inside.
    pub histories: Vec<(PathBuf, PathBuf)>,
    /// An agent's logins, in the same form. Writes to them reach the state directory at once.
    pub logins: Vec<(PathBuf, PathBuf)>,
    /// Links to the logins, with their targets. The sandbox cannot replace them, so no token ends up among its
    /// own files.
    pub login_links: Vec<(PathBuf, PathBuf)>,
    /// The files that secrets are read from, with their links resolved.
    pub secret_files: Vec<PathBuf>,
    /// Whether to search the contents of the project's files now. This is for files that are used as they lie on
    /// the host, where no copy into a baseline will find their secrets.
    pub searches_contents: bool,
    /// Whether the sandbox runs a step of a build, so that what it writes becomes part of an image.
    pub is_build_step: bool,
    /// Whether the sandbox is for a client of the API, who is not the user.
    pub is_served: bool,
    /// Mounts from the state directory, such as a build step's or a volume: the source, the path inside, and the
    /// access.
    pub prepared_mounts: Vec<(PathBuf, PathBuf, Access)>,
}
