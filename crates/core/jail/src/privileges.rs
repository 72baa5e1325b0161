//! Decides which capabilities PID 1 and root inside have, and switches a process to them. capabilities(7)
//! describes the sets.

use std::io;

use gabion_base::accounts::Account;
use gabion_base::ids::Ids;
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use crate::id_maps::ID_COUNT;

/// The capabilities of root in an image. They hold only over the sandbox's own ids, files and processes.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP);

/// How many users a sandbox has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Users {
    /// The sandbox uses the host's tools. It has one user, who can gain no privilege.
    One,
    /// The sandbox is an image with one id. A change of owner or user succeeds, and does nothing.
    Pretended,
    /// The sandbox is an image with a whole range of ids.
    Many,
}

/// The kernel that serves a workload's system calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kernel {
    #[default]
    Host,
    Gvisor,
    Vm,
    /// The workload is interpreted, and makes no system calls.
    None,
}

/// The facts that decide the capabilities and the seccomp filter of a sandbox's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pub kernel: Kernel,
    pub users: Users,
    /// Whether some file reaches the host directly, where a set-id bit or a capability would outlive the
    /// sandbox.
    pub forbid_set_id: bool,
    /// The number of cores that programs are told of, if that is not all. Only the host's kernel needs this, so it is
    /// never sent to another.
    #[serde(skip)]
    pub visible_cores: Option<usize>,
}

impl Users {
    pub(crate) fn root_capabilities(self) -> CapabilitySet {
        if self == Self::One { CapabilitySet::empty() } else { ROOT_CAPABILITIES }
    }
}

impl Confinement {
    /// Returns whether root inside has all the power over a virtual machine's kernel, as Docker needs. That
    /// kernel is all that it can wreck.
    pub fn owns_kernel(self) -> bool {
        self.kernel == Kernel::Vm && self.users == Users::Many
    }

    fn root_capabilities(self) -> CapabilitySet {
        if self.owns_kernel() {
            return thread::capabilities(None).map_or(ROOT_CAPABILITIES, |sets| sets.permitted);
        }
        let mut capabilities = self.users.root_capabilities();
        if self.forbid_set_id {
            capabilities.remove(CapabilitySet::SETFCAP);
        }
        capabilities
    }

    /// Returns the capabilities of PID 1, which are root's and up to two more. `exec` clears those two.
    fn guest_capabilities(self) -> CapabilitySet {
        // `SYS_PTRACE` reads the arguments of audited calls, and keeps out every process that lacks it.
        let mut capabilities = self.root_capabilities() | CapabilitySet::SYS_PTRACE;
        if self.users != Users::One {
            // `SYS_ADMIN` installs a filter without `no_new_privs`, which would break `sudo` (see
            // seccomp(2)).
            capabilities.insert(CapabilitySet::SYS_ADMIN);
        }
        capabilities
    }

    /// Reduces PID 1 of a jail to the guest's capabilities.
    pub(crate) fn become_guest(self) -> io::Result<()> {
        // With one user no program may gain anything. In an image, none may gain more than root has.
        if self.users == Users::One {
            thread::set_no_new_privs(true)?;
        } else {
            limit_bounding_set(self.root_capabilities())?;
        }
        self.keep_only_guest_capabilities()
    }

    /// Reduces root of a kernel of the sandbox's own to the guest's capabilities, as the user `ids`.
    pub fn become_guest_as(self, ids: Ids) -> io::Result<()> {
        // The bounding set comes first, since changing it takes a capability that leaving uid 0 turns off.
        if !self.owns_kernel() {
            limit_bounding_set(self.root_capabilities())?;
        }
        if Ids::of_caller() != ids {
            // Leaving uid 0 would otherwise clear the permitted set.
            thread::set_keep_capabilities(true)?;
            set_ids(ids)?;
        }
        if self.users == Users::One {
            thread::set_no_new_privs(true)?;
        }
        self.keep_only_guest_capabilities()
    }

    fn keep_only_guest_capabilities(self) -> io::Result<()> {
        set_capabilities(self.guest_capabilities(), self.guest_capabilities())?;
        // The workload may have the guest's ids, and must not read its memory or descriptors. This comes
        // last, because a change of credentials can reset it.
        Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }

    /// Reduces a PID 1 that starts no program to the rights to files that root inside would have.
    pub fn become_file_server(self) -> io::Result<()> {
        set_capabilities(self.root_capabilities(), self.root_capabilities())?;
        // The server is alone in its jail, and the supervisor has to see its memory and the deleted files
        // that it holds.
        Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
    }

    /// Makes a child of PID 1 the user of a job.
    pub fn become_user(self, account: Option<&Account>) -> io::Result<()> {
        if let Some(account) = account
            && self.users == Users::Many
        {
            thread::set_keep_capabilities(true)?;
            set_groups(&account.groups)?;
            set_ids(account.ids)?;
        }
        let effective =
            if process::geteuid().is_root() { self.root_capabilities() } else { CapabilitySet::empty() };
        // The child has PID 1's descriptors until it runs a program. So it keeps `SYS_PTRACE` until then,
        // which puts it out of the workload's reach.
        set_capabilities(effective, effective | CapabilitySet::SYS_PTRACE)
    }

    /// Runs `work` in the guest with no more rights to files than another process has. `read_status` returns
    /// that process's `/proc/PID/status`.
    pub fn acting_as<T>(
        self,
        read_status: impl FnOnce() -> String,
        work: impl FnOnce() -> T,
    ) -> io::Result<T> {
        if self.users == Users::One {
            return Ok(work());
        }
        let mut other = FileCredentials::parse(&read_status())?;
        other.capabilities &= self.root_capabilities();
        let own_ids = Ids::of_caller();
        let outcome = match self.switch_to(&other) {
            Ok(()) => Ok(work()),
            Err(error) => Err(error),
        };
        // The guest switches back even after a failure, which may have left it half switched.
        self.switch_to(&FileCredentials {
            ids: own_ids,
            groups: Vec::new(),
            capabilities: self.guest_capabilities(),
        })?;
        // A change of identity resets both of these.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
        outcome
    }

    fn switch_to(self, credentials: &FileCredentials) -> io::Result<()> {
        // Changing ids takes capabilities, so they are raised first and lowered last.
        set_capabilities(self.guest_capabilities(), self.guest_capabilities())?;
        if self.users == Users::Many {
            set_groups(&credentials.groups)?;
            nix::unistd::setfsgid(credentials.ids.gid.into());
            nix::unistd::setfsuid(credentials.ids.uid.into());
        }
        set_capabilities(credentials.capabilities, self.guest_capabilities())
    }
}

/// All that the kernel considers when it checks a thread's access to a file.
struct FileCredentials {
    /// The filesystem uid and gid.
    ids: Ids,
    groups: Vec<u32>,
    /// The effective capabilities.
    capabilities: CapabilitySet,
}

impl FileCredentials {
    /// Reads the credentials from the text of `/proc/PID/status`.
    fn parse(status: &str) -> io::Result<Self> {
        let field = |name: &str| {
            status.lines().find_map(|line| line.strip_prefix(name)).ok_or(io::ErrorKind::NotFound)
        };
        let numbers = |name: &str| {
            field(name).map(|line| line.split_whitespace().flat_map(str::parse).collect::<Vec<u32>>())
        };
        // The filesystem id is the last of the four on its line.
        let filesystem_id = |name: &str| numbers(name)?.pop().ok_or(io::ErrorKind::NotFound);
        let capabilities = u64::from_str_radix(field("CapEff:")?.trim(), 16).map_err(io::Error::other)?;
        Ok(Self {
            ids: Ids { uid: filesystem_id("Uid:")?, gid: filesystem_id("Gid:")? },
            groups: numbers("Groups:")?,
            capabilities: CapabilitySet::from_bits_retain(capabilities),
        })
    }
}

/// Drops all but `kept` from the bounding set, so that no program can ever gain more than those.
pub(crate) fn limit_bounding_set(kept: CapabilitySet) -> io::Result<()> {
    for bit in 0..64 {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if kept.contains(capability) {
            continue;
        }
        match thread::remove_capability_from_bounding_set(capability) {
            // This is past the last capability that the kernel has.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Sets this thread's capabilities, and clears its inheritable set.
pub(crate) fn set_capabilities(effective: CapabilitySet, permitted: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

/// Sets this thread's real, effective and saved ids.
pub(crate) fn set_ids(ids: Ids) -> io::Result<()> {
    let uid = Uid::from_raw(ids.uid);
    let gid = Gid::from_raw(ids.gid);
    // The group goes first, because the change of user may take away the right to change it.
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Leaves every supplementary group, and then sets this thread's ids.
pub(crate) fn set_ids_without_groups(ids: Ids) -> io::Result<()> {
    thread::set_thread_groups(&[])?;
    set_ids(ids)
}

/// Sets the supplementary groups, leaving out those that the sandbox has no id for.
fn set_groups(groups: &[u32]) -> io::Result<()> {
    let mapped: Vec<Gid> = groups.iter().filter(|id| **id < ID_COUNT).map(|id| Gid::from_raw(*id)).collect();
    Ok(thread::set_thread_groups(&mapped)?)
}
