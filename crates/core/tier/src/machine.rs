//! What a supervisor needs of a kernel of the sandbox's own.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use gabion_base::{Error, Result, text};
use gabion_jail::cgroup::Limits;
use gabion_jail::{Identity, Jail, Plan};
use gabion_policy::VmAccel;
use gabion_store::Store;
use serde::{Deserialize, Serialize};

/// Describes the machine that a sandbox needs.
pub struct MachineRequest<'a> {
    pub store: &'a Store,
    /// The project's directory. No runsc or VMM is taken from there, since a sandbox may have written it.
    pub project: &'a Path,
    pub identity: Identity,
    pub accel: VmAccel,
    /// The workload's limits.
    pub limits: Limits,
    pub max_file_size: u64,
    /// The directory to which the machine will write its memory when it is saved. Only a lasting sandbox has one.
    pub saving: Option<PathBuf>,
    /// A directory of saved memory to restore, instead of booting.
    pub saved: Option<PathBuf>,
}

/// A kernel of a sandbox's own, which runs in the sandbox's jail. Dropping it ends the VMM.
pub trait Machine {
    /// Returns the limits that the host puts on the whole machine. The workload's own limits apply inside it.
    fn outer_limits(&self) -> Limits;

    /// Adds to the plan what the kernel needs, and starts the VMM's jail if there is one. It comes before the jail is built.
    fn prepare(&mut self, store: &Store, plan: &mut Plan) -> Result<()>;

    /// Returns the VMM's jail, which only a microVM has.
    fn vmm(&mut self) -> Option<&mut Jail>;

    /// Boots or restores the kernel. The sandbox's jail and the VMM's must both be sealed.
    fn begin(&mut self, jail: &mut Jail, name: &str, plan: &Plan) -> Result<()>;

    /// Returns what memory that this machine saves would depend on.
    fn conditions(&self) -> RestoreConditions;

    /// Empties the directory for saved memory. Returns it, and the files that the relay is to write in it.
    fn begin_saving(&self) -> Result<(&Path, Vec<OwnedFd>)>;
}

/// The facts that must be the same when saved memory is restored. Each is a name for the user, and a value.
#[derive(Serialize, Deserialize)]
pub struct RestoreConditions(pub Vec<(String, String)>);

impl RestoreConditions {
    /// Fails unless memory that was saved under the conditions `saved` can be restored under these.
    pub fn check_match(&self, saved: &Self) -> Result<()> {
        for ((name, saved_value), (current_name, current_value)) in saved.0.iter().zip(&self.0) {
            if name != current_name || saved_value != current_value {
                return Err(Error::new(format!(
                    "its {} was {}, and is now {current_value}",
                    text::escape(name),
                    text::escape(saved_value)
                )));
            }
        }
        Ok(())
    }
}
