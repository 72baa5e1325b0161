//! Plans `/etc`, `/dev` and `/proc`, which the guest mounts while the supervisor is still surveying the project.

use std::path::PathBuf;

use gabion_jail::{Content, DEVICE_LINKS, Entry, Kernel, MountOrigin};
use gabion_view::{Role, View};

use super::{Layout, SizeLimits};

const DEVICES: [&str; 6] = ["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];

impl Layout {
    /// Returns the entries that depend only on the view from [`View::of_system`].
    pub fn early_entries(system: &View, limits: SizeLimits, kernel: Kernel) -> Vec<Entry> {
        let mut entries = Vec::new();
        for share in system.shares.iter().filter(|share| share.role == Role::Configuration) {
            let from = MountOrigin::Public(share.source.clone());
            let content = Content::Bind { from, is_directory: share.is_directory, writable: false };
            entries.push(entry(&share.target, content));
        }
        match kernel {
            Kernel::Host => {
                entries.extend(DEVICES.map(|device| entry(device, Content::Device)));
                entries
                    .extend(DEVICE_LINKS.map(|(link, target)| entry(link, Content::Symlink(target.into()))));
                entries.extend([
                    entry("/dev/pts", Content::Terminals),
                    entry("/dev/shm", Content::SharedMemory { size: limits.shared_memory }),
                    entry("/proc", Content::Processes),
                    // This file lists the caller's kernel keys, which no namespace hides. See keyrings(7).
                    entry("/proc/keys", Content::Blank { is_directory: false }),
                ]);
            }
            Kernel::None => {
                // A light tier has no terminals.
                let devices = DEVICES.into_iter().filter(|device| *device != "/dev/tty");
                entries.extend(devices.map(|device| entry(device, Content::Device)));
            }
            Kernel::Gvisor | Kernel::Vm => {
                // These empty files make `/dev`, `/proc` and `/sys` exist, for the other kernel to mount its own on.
                for path in [gabion_guest::HOSTED_PATH, "/proc/.keep", "/sys/.keep"] {
                    entries.push(entry(path, Content::File(Vec::new())));
                }
            }
        }
        entries
    }
}

fn entry(path: impl Into<PathBuf>, content: Content) -> Entry {
    Entry { path: path.into(), content }
}
