//! Decides what of the host a sandbox sees, whichever tier shows it.
//!
//! The caller describes the sandbox in a [`Request`], and gets a [`View`], which has three main parts:
//!
//! - A [`Share`] is a file or directory of the host that is visible inside, such as `/usr` or the project.
//! - A [`Mask`] hides or replaces one path within a share, such as the project's `.env`.
//! - Generated files and links, such as `/etc/passwd`, exist only inside.
//!
//! A view is plain data, and nothing here mounts anything. Start reading at `assemble.rs`, which calls the
//! other modules in order.

mod additions;
mod assemble;
mod baseline;
mod certificates;
mod copy;
mod dotfiles;
mod environment;
mod explain;
mod file_clock;
mod git;
mod host_list;
mod image;
mod image_view;
mod index_patch;
mod key_store;
mod links;
mod mask;
mod masking;
mod outline;
mod pnpm;
mod request;
mod scanner;
mod secret_paths;
mod share;
mod system;
mod tools;
mod variables;
mod view;

use std::path::Path;

use gabion_policy::paths::is_within;

pub use baseline::BaselineStage;
pub use certificates::{host_certificates, pem};
pub use explain::Explanation;
pub use image::{find_account, has_program};
pub use image_view::{ImageView, WORKSPACE};
pub use index_patch::IndexPatch;
pub use links::LinkResolver;
pub use mask::{HideReason, Mask};
pub use outline::{Outline, SharedPath, Visibility};
pub use request::{Additions, PriorState, Request};
pub use scanner::SecretScanner;
pub use share::{Role, Share};
pub use system::system_settings;
pub use variables::{is_kept_variable, kept_variables};
pub use view::{GitSecrets, ProjectBaseline, View};

/// The kernel's filesystems. A sandbox has its own instance of each.
pub const KERNEL_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];
/// The value of `PATH` when neither the host nor the image supplies one.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

fn is_in_kernel_directory(path: &Path) -> bool {
    KERNEL_DIRECTORIES.iter().any(|directory| is_within(path, Path::new(directory)))
}
