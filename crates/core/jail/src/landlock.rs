//! Landlock is a second wall around files, which would hold even if a mount were wrong or a descriptor
//! leaked. landlock(7) describes its rights and levels.

use std::path::{Path, PathBuf};

use gabion_base::{Context, Error, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, LandlockStatus, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};

use crate::plan::{Content, Entry};

/// The newest level whose rights are handled. An older kernel enforces those that it knows.
const NEWEST_ABI: ABI = ABI::V9;

/// A file or a tree that a bare process can still reach once it is sealed.
pub struct Grant {
    pub path: PathBuf,
    pub is_writable: bool,
}

/// Restricts this process and its children to what the plan's entries allow. Returns the level that the
/// kernel enforces.
pub(crate) fn restrict_to_entries<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    is_image: bool,
) -> Result<u8> {
    // `ResolveUnix` is granted nowhere, which leaves only the sockets that the sandbox itself made.
    let directory_rights =
        AccessFs::from_all(NEWEST_ABI) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock);
    let file_rights = AccessFs::from_file(NEWEST_ABI) & directory_rights;
    let root_rights = if is_image { directory_rights } else { AccessFs::from_read(NEWEST_ABI) };

    let mut ruleset = create_ruleset(Ruleset::default())?;
    ruleset = add_rule(ruleset, Path::new("/"), root_rights)?;
    ruleset = add_rule(ruleset, Path::new("/dev"), file_rights)?;
    for entry in entries {
        let rights = match entry.content {
            Content::Bind { writable: true, is_directory: true, .. } | Content::SharedMemory { .. } => {
                directory_rights
            }
            Content::Bind { writable: true, .. } | Content::Processes => file_rights,
            _ => continue,
        };
        ruleset = add_rule(ruleset, &entry.path, rights)?;
    }
    // An image goes without `no_new_privs`, so that its `sudo` works.
    let status = ruleset.no_new_privs(!is_image).restrict_self().cannot("turn Landlock on")?;
    match status.landlock {
        // The first level is no use, because it refuses every rename between directories.
        LandlockStatus::Available { effective_abi, .. }
            if effective_abi >= ABI::V2 && status.ruleset != RulesetStatus::NotEnforced =>
        {
            Ok(effective_abi as u8)
        }
        _ => Err(Error::new("this kernel does not enforce Landlock level 2")
            .fix("use Linux 5.19 or later, with `landlock` in the `lsm=` boot option")),
    }
}

/// Restricts a bare process, which runs no program and has no network socket, to `grants`. Returns the level
/// that the kernel enforces, which is 0 if it has none that can be used.
pub(crate) fn restrict_to_grants(grants: &[Grant]) -> Result<u8> {
    // `Refer` is the right to rename between directories, which the first level lacks.
    let with_renames =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer);
    let Ok(ruleset) = with_renames else { return Ok(0) };
    let mut ruleset = create_ruleset(ruleset.set_compatibility(CompatLevel::BestEffort))?;
    // `MakeChar` is granted, because the one character device that the process can make is a whiteout.
    let write_rights =
        AccessFs::from_all(NEWEST_ABI) & !(AccessFs::Execute | AccessFs::ResolveUnix | AccessFs::MakeBlock);
    // In a static program, libraries look for random bytes in these devices.
    let random = ["/dev/random", "/dev/urandom"].map(|path| Grant { path: path.into(), is_writable: false });
    for grant in grants.iter().chain(&random) {
        let rights = if grant.is_writable { write_rights } else { AccessFs::ReadFile | AccessFs::ReadDir };
        ruleset = add_rule(ruleset, &grant.path, rights)?;
    }
    match ruleset.restrict_self().cannot("turn Landlock on")?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Ok(effective_abi as u8),
        _ => Ok(0),
    }
}

/// Creates a ruleset that denies every access to files that no rule grants, and that has every scope.
fn create_ruleset(ruleset: Ruleset) -> Result<RulesetCreated> {
    ruleset
        .handle_access(AccessFs::from_all(NEWEST_ABI))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(NEWEST_ABI)))
        .and_then(Ruleset::create)
        .cannot("make a Landlock ruleset")
}

/// Grants `rights` at and below `path`.
fn add_rule(ruleset: RulesetCreated, path: &Path, rights: BitFlags<AccessFs>) -> Result<RulesetCreated> {
    let rule = PathBeneath::new(PathFd::new(path).cannot("open a path for Landlock")?, rights);
    ruleset.add_rule(rule).cannot_on("add a Landlock rule for", path)
}
