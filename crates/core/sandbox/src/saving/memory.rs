//! Saves the memory of a paused sandbox that has a kernel of its own, so that its processes can go on in a copy.

use std::ffi::OsString;
use std::os::fd::OwnedFd;

use gabion_base::{Context, Result, tree};
use gabion_store::{Lease, SavedMemory};

use crate::limits::{Limit, Resource};
use crate::messages::SupervisorRequest;
use crate::sandboxes::StoredSandbox;

impl StoredSandbox {
    /// Has the supervisor write the sandbox's memory, and moves the files that it wrote into a new layer.
    pub(super) fn save_memory(&self, lease: &Lease) -> Result<SavedMemory> {
        let status = self.status()?.ok_or_else(|| self.not_running())?;
        let limits = self.limits_to_keep(&status.limits);
        let directory =
            tree::open_dir(&self.sandbox, gabion_store::MEMORY_DIRECTORY).cannot("save its memory")?;
        let answer = self.ask(&SupervisorRequest::SaveMemory);
        let entries = tree::entries(&directory).unwrap_or_default();
        let names: Vec<OsString> = entries.into_iter().map(|(name, _)| name).collect();
        let layer = match answer {
            Ok(Some(_)) => self.move_into_layer(lease, &directory, &names),
            Ok(None) => Err(self.not_running()),
            Err(error) => Err(error),
        };
        for name in &names {
            let _ = tree::remove(&directory, name);
        }
        Ok(SavedMemory { layer: layer?, limits })
    }

    /// Returns the flags for memory and processes that the sandbox was given, which its saved memory needs again.
    fn limits_to_keep(&self, limits: &[Limit]) -> Vec<(String, String)> {
        let mut flags = Vec::new();
        for limit in limits {
            let name = limit.resource.name();
            if !self.record.launch.flags.iter().any(|(flag, _)| flag == name) {
                continue;
            }
            match (limit.resource, limit.amount) {
                // The size in `value` is rounded.
                (Resource::Memory, Some(bytes)) => flags.push((name.to_owned(), bytes.to_string())),
                (Resource::Pids, _) => flags.push((name.to_owned(), limit.value.clone())),
                _ => {}
            }
        }
        flags
    }

    fn move_into_layer(&self, lease: &Lease, directory: &OwnedFd, names: &[OsString]) -> Result<String> {
        self.store.make_layer(lease, |layer| {
            // The VMM and the relay may be another user.
            rustix::fs::fchmod(layer, rustix::fs::Mode::from_raw_mode(0o755))?;
            for name in names {
                rustix::fs::renameat(directory, name, layer, name)?;
            }
            Ok(())
        })
    }
}
