//! Says whether a sandbox sees a path of the host, and why, for `gabion why PATH`.

use std::path::Path;

use gabion_base::text;
use gabion_policy::Access;
use gabion_policy::paths::{self, is_within};
use gabion_policy::secrets::Secrecy;
use serde::Serialize;

use crate::secret_paths::secrecy_of;
use crate::system::package_files;
use crate::{HideReason, Mask, Role, Share, View, links};

/// The answer for one path.
#[derive(Serialize)]
pub struct Explanation {
    pub path: String,
    pub visible: bool,
    /// Whether a write inside reaches the host at once.
    pub writes_through: bool,
    pub reason: String,
    /// The flag that would show the path, or show it whole.
    pub fix: Option<String>,
}

impl Explanation {
    fn visible(path: &Path, reason: &str, fix: Option<String>) -> Self {
        Self {
            path: text::lossy(path.as_os_str().as_encoded_bytes()),
            visible: true,
            writes_through: false,
            reason: reason.to_owned(),
            fix,
        }
    }

    fn invisible(path: &Path, reason: &str, fix: Option<String>) -> Self {
        Self { visible: false, ..Self::visible(path, reason, fix) }
    }
}

impl View {
    /// Explains an absolute path of the host.
    pub fn explain(&self, path: &Path) -> Explanation {
        let real = match links::trace(path) {
            Ok(resolved) => resolved.path,
            Err(_) => path.to_owned(),
        };
        let containing = self.shares.iter().filter(|share| is_within(&real, &share.source));
        let share = containing.max_by_key(|share| (share.source.as_os_str().len(), share.role));
        // What the user shared by name is visible even if it is, or lies in, something hidden.
        let mask = path
            .ancestors()
            .chain(real.ancestors())
            .filter(|ancestor| share.is_none_or(|share| !is_within(&share.source, ancestor)))
            .find_map(|ancestor| self.masks.get(ancestor));
        if let Some(explanation) = mask.and_then(|mask| explain_masked(path, mask)) {
            return explanation;
        }
        if self.files.contains_key(path) || self.files.contains_key(&real) {
            return Explanation::visible(
                path,
                "the sandbox has a copy of its own, with no credentials",
                None,
            );
        }
        match share {
            Some(share) => self.explain_shared(path, &real, share),
            None if self.has_package_file(path) || self.has_package_file(&real) => {
                let reason =
                    "a package installed it, so the sandbox has a read-only copy with no credentials";
                Explanation::visible(path, reason, None)
            }
            None => self.explain_unshared(path, &real),
        }
    }

    fn has_package_file(&self, path: &Path) -> bool {
        self.package_files.as_ref().is_some_and(|copy| package_files::has(&copy.path, path))
    }

    fn explain_unshared(&self, path: &Path, real: &Path) -> Explanation {
        if real == self.home || real == Path::new("/tmp") {
            let reason = "the sandbox has a writable one of its own, with only what is shared in it";
            return Explanation::invisible(path, reason, None);
        }
        let has_colon = path.as_os_str().as_encoded_bytes().contains(&b':');
        let reason = if path.ancestors().chain(real.ancestors()).any(is_named_as_secret) {
            "it is not in the project, and it looks like a secret"
        } else if has_colon {
            "it is not in the project, and --mount cannot name a path with a colon"
        } else if self.image.is_some() {
            "it is not in the project or a mount"
        } else {
            "it is not in the project, the system, a toolchain or a cache"
        };
        let fix = if has_colon { None } else { Some(flag_with_path("--mount", path)) };
        Explanation::invisible(path, reason, fix)
    }

    fn explain_shared(&self, path: &Path, real: &Path, share: &Share) -> Explanation {
        let is_trusted = self.trusted_later.iter().any(|trusted| is_within(real, trusted));
        let what = match share.role {
            Role::Configuration | Role::System | Role::PackageFiles => "part of the system",
            Role::Tool => "part of a toolchain or cache",
            Role::History => "an agent's history",
            Role::Login => "an agent's login",
            Role::Workspace => "in the project",
            Role::Mount | Role::Prepared => "in a mount",
        };
        let relative = paths::below(real, &share.source).unwrap_or(Path::new(""));
        let inside = self.place(&paths::join(&share.target, relative));
        let location = if inside == real { String::new() } else { format!(", at {}", text::path(&inside)) };
        let writes = match share.access {
            Access::ReadOnly => "is read-only",
            Access::ReadWrite if is_trusted => "is read-only, because the host trusts it later",
            Access::ReadWrite => "writes reach the host at once",
            Access::CopyOnWrite if share.role == Role::Workspace => "changes are held for review",
            Access::CopyOnWrite => "changes stay in the sandbox",
        };
        Explanation {
            writes_through: share.access == Access::ReadWrite && !is_trusted,
            ..Explanation::visible(path, &format!("it is {what}{location}, and {writes}"), None)
        }
    }
}

/// Returns `None` for a mask that withholds nothing.
fn explain_masked(path: &Path, mask: &Mask) -> Option<Explanation> {
    let show = Some(flag_with_path("--show", path));
    Some(match mask {
        Mask::Hidden(HideReason::Private) => {
            Explanation::invisible(path, "it is Gabion's own state or settings", None)
        }
        Mask::Hidden(HideReason::Secret) => Explanation::invisible(path, "it looks like a secret", show),
        Mask::Hidden(HideReason::Requested) => {
            Explanation::invisible(path, "a hide pattern matches it", show)
        }
        Mask::Hidden(HideReason::Unsearched) => {
            Explanation::invisible(path, "it could not be searched for secrets", show)
        }
        Mask::Scrubbed(_) => Explanation::visible(path, "it is shown with its credentials taken out", show),
        Mask::GitIndex(_) | Mask::Pinned(_) => return None,
    })
}

fn flag_with_path(flag: &str, path: &Path) -> String {
    format!("{flag} {}", text::word(path.as_os_str().as_encoded_bytes()))
}

fn is_named_as_secret(path: &Path) -> bool {
    secrecy_of(path, path.is_dir()) == Some(Secrecy::Secret)
}
