//! Lets one of root's threads make files as a sandbox's workload.

use std::io;

use gabion_base::ids::Ids;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::thread::{self, CapabilitySets};

/// While this value lives, the files that its thread makes belong to the workload. The thread keeps root's
/// rights.
pub struct FileIdentity {
    previous_uid: Uid,
    previous_gid: Gid,
    capabilities: CapabilitySets,
}

impl FileIdentity {
    /// Switches this thread's filesystem ids to `workload`, until the value returned is dropped.
    pub fn assume(workload: Ids) -> io::Result<Self> {
        let capabilities = thread::capabilities(None)?;
        let previous_uid = setfsuid(Uid::from_raw(workload.uid));
        let previous_gid = setfsgid(Gid::from_raw(workload.gid));
        // The guard exists before the next call can fail, so that a failure restores the ids.
        let identity = Self { previous_uid, previous_gid, capabilities };
        // The kernel has just dropped the capabilities that bear on files (see capabilities(7)).
        thread::set_capabilities(None, capabilities)?;
        Ok(identity)
    }
}

impl Drop for FileIdentity {
    fn drop(&mut self) {
        setfsuid(self.previous_uid);
        setfsgid(self.previous_gid);
        let _ = thread::set_capabilities(None, self.capabilities);
    }
}
