//! What PID 1 and root inside may do.

use std::io;

use gabion_base::accounts::Account;
use gabion_base::ids::Ids;
use rustix::fs::{Gid, Uid};
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

/// They hold only over the sandbox's own ids, files and processes.
const OF_ROOT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Users {
    /// With the host's tools: one, who can gain nothing.
    One,
    /// An image with one id. A change of owner or user succeeds, and does nothing.
    Pretended,
    Many,
}

/// Whose system calls a process makes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kernel {
    #[default]
    Host,
    Gvisor,
    Vm,
    /// It makes none.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pub kernel: Kernel,
    pub users: Users,
    /// Some file reaches the host directly, where a set-id bit or a capability would outlive the sandbox.
    pub forbid_set_id: bool,
}

impl Users {
    pub(crate) fn of_root(self) -> CapabilitySet {
        if self == Self::One { CapabilitySet::empty() } else { OF_ROOT }
    }
}

/// No program can ever have more than `kept`.
pub(crate) fn bound(kept: CapabilitySet) -> io::Result<()> {
    for capability in
        (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|one| !kept.contains(*one))
    {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    Ok(())
}

pub(crate) fn hold(effective: CapabilitySet, permitted: CapabilitySet) -> io::Result<()> {
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() },
    )?)
}

impl Confinement {
    /// Root inside is the root of a virtual machine's kernel, which is all that it can wreck. Docker needs that.
    pub fn owns_kernel(self) -> bool {
        self.kernel == Kernel::Vm && self.users == Users::Many
    }

    fn of_root(self) -> CapabilitySet {
        if self.owns_kernel() {
            return thread::capabilities(None).map_or(OF_ROOT, |sets| sets.permitted);
        }
        self.users.of_root()
            - if self.forbid_set_id { CapabilitySet::SETFCAP } else { CapabilitySet::empty() }
    }

    /// `SYS_PTRACE` reads the arguments of audited calls, and keeps out every process that lacks it. `SYS_ADMIN`
    /// installs a filter and leaves `sudo` working. `exec` clears both.
    fn of_guest(self) -> CapabilitySet {
        let to_filter =
            if self.users == Users::One { CapabilitySet::empty() } else { CapabilitySet::SYS_ADMIN };
        self.of_root() | CapabilitySet::SYS_PTRACE | to_filter
    }

    /// The same from root of a kernel of the sandbox's own.
    pub fn become_guest_as(self, Ids { uid, gid }: Ids) -> io::Result<()> {
        if !self.owns_kernel() {
            bound(self.of_root())?;
        }
        if Ids::of_caller() != (Ids { uid, gid }) {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            thread::set_keep_capabilities(true)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
        }
        if self.users == Users::One {
            thread::set_no_new_privs(true)?;
        }
        hold(self.of_guest(), self.of_guest())?;
        Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }

    /// For a PID 1 that starts no program, and has only the rights to files that root inside would.
    pub fn become_file_server(self) -> io::Result<()> {
        hold(self.of_root(), self.of_root())?;
        // It is alone in its jail, and the supervisor has to see its memory and the deleted files that it holds.
        Ok(process::set_dumpable_behavior(DumpableBehavior::Dumpable)?)
    }

    pub(crate) fn become_guest(self) -> io::Result<()> {
        if self.users == Users::One {
            thread::set_no_new_privs(true)?;
        } else {
            bound(self.of_root())?;
        }
        hold(self.of_guest(), self.of_guest())?;
        Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }

    /// For a child of PID 1. Until it has run a program it has PID 1's descriptors, and so stays out of reach.
    pub fn become_user(self, account: Option<&Account>) -> io::Result<()> {
        if let Some(Account { ids, groups, .. }) = account.filter(|_| self.users == Users::Many) {
            let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
            thread::set_keep_capabilities(true)?;
            set_groups(groups)?;
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
        }
        let own = if process::geteuid().is_root() { self.of_root() } else { CapabilitySet::empty() };
        hold(own, own | CapabilitySet::SYS_PTRACE)
    }

    /// Runs `work` with no more rights to files than the process whose `/proc/PID/status` this is.
    pub fn acting_as<T>(self, status: impl FnOnce() -> String, work: impl FnOnce() -> T) -> io::Result<T> {
        if self.users == Users::One {
            return Ok(work());
        }
        let status = status();
        let field = |name: &str| {
            status.lines().find_map(|line| line.strip_prefix(name)).ok_or(io::ErrorKind::NotFound)
        };
        let numbers = |name: &str| {
            field(name).map(|line| line.split_whitespace().flat_map(str::parse).collect::<Vec<u32>>())
        };
        let for_files = |name: &str| numbers(name)?.pop().ok_or(io::ErrorKind::NotFound);
        let held = u64::from_str_radix(field("CapEff:")?.trim(), 16).map_err(io::Error::other)?;
        let own = Ids::of_caller();
        let switch = |uid: u32, gid: u32, groups: &[u32], held: CapabilitySet| {
            hold(self.of_guest(), self.of_guest())?;
            if self.users == Users::Many {
                set_groups(groups)?;
                nix::unistd::setfsgid(gid.into());
                nix::unistd::setfsuid(uid.into());
            }
            hold(held, self.of_guest())
        };
        let held = CapabilitySet::from_bits_retain(held) & self.of_root();
        let outcome =
            switch(for_files("Uid:")?, for_files("Gid:")?, &numbers("Groups:")?, held).map(|()| work());
        switch(own.uid, own.gid, &[], self.of_guest())?;
        // A change of identity resets both.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
        outcome
    }
}

fn set_groups(groups: &[u32]) -> io::Result<()> {
    let known = groups.iter().filter(|id| **id < crate::reach::IDS_WANTED);
    Ok(thread::set_thread_groups(&known.map(|id| Gid::from_raw(*id)).collect::<Vec<_>>())?)
}
