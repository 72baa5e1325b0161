//! A second file wall, which would hold even if a mount were wrong or a descriptor leaked.

use std::path::Path;

use gabion_base::{Context, Error, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, LandlockStatus, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};

use crate::bare::Grant;
use crate::plan::{Content, Entry};

/// The newest level whose rights are handled. An older kernel enforces those that it knows.
const KNOWN: ABI = ABI::V9;

/// Restricts this process and its children, and returns the level that the kernel enforces.
pub(crate) fn restrict<'a>(entries: impl Iterator<Item = &'a Entry>, is_image: bool) -> Result<u8> {
    // `ResolveUnix` is granted nowhere, which leaves only the sockets that the sandbox itself made.
    let everything =
        AccessFs::from_all(KNOWN) & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock);
    let files = AccessFs::from_file(KNOWN) & everything;
    let granted = entries.filter_map(|entry| match entry.content {
        Content::Bind { writable: true, is_directory: true, .. } | Content::SharedMemory { .. } => {
            Some((entry.path.as_path(), everything))
        }
        Content::Bind { writable: true, .. } | Content::Processes => Some((entry.path.as_path(), files)),
        _ => None,
    });
    let always: [(&Path, BitFlags<AccessFs>); 2] = [
        (Path::new("/"), if is_image { everything } else { AccessFs::from_read(KNOWN) }),
        (Path::new("/dev"), files),
    ];

    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(KNOWN))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(KNOWN)))
        .and_then(Ruleset::create)
        .cannot("make a Landlock ruleset")?;
    for (path, rights) in always.into_iter().chain(granted) {
        let rule = PathBeneath::new(PathFd::new(path).cannot("open a path for Landlock")?, rights);
        ruleset = ruleset.add_rule(rule).cannot_on("add a Landlock rule for", path)?;
    }
    let status = ruleset.no_new_privs(!is_image).restrict_self().cannot("turn Landlock on")?;
    match status.landlock {
        // The first level refuses every rename between directories.
        LandlockStatus::Available { effective_abi, .. }
            if effective_abi >= ABI::V2 && status.ruleset != RulesetStatus::NotEnforced =>
        {
            Ok(effective_abi as u8)
        }
        _ => Err(Error::new("this kernel does not enforce Landlock level 2")
            .fix("use Linux 5.19 or later, with `landlock` in the `lsm=` boot option")),
    }
}

/// For a process that runs no program and has no socket of the network's. Returns the level, which is 0 on a kernel
/// that has none to use.
pub(crate) fn restrict_to(grants: &[Grant]) -> Result<u8> {
    let needs_renames =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer);
    let Ok(ruleset) = needs_renames else { return Ok(0) };
    let mut ruleset =
        (ruleset.set_compatibility(CompatLevel::BestEffort).handle_access(AccessFs::from_all(KNOWN)))
            .and_then(|ruleset| ruleset.scope(Scope::from_all(KNOWN)))
            .and_then(Ruleset::create)
            .cannot("make a Landlock ruleset")?;
    // The one character device that it can make is a whiteout.
    let writing =
        AccessFs::from_all(KNOWN) & !(AccessFs::Execute | AccessFs::ResolveUnix | AccessFs::MakeBlock);
    // In a static program, that is where libraries look for random bytes.
    let random = ["/dev/random", "/dev/urandom"].map(|path| Grant { path: path.into(), is_writable: false });
    for Grant { path, is_writable } in grants.iter().chain(&random) {
        let rights = if *is_writable { writing } else { AccessFs::ReadFile | AccessFs::ReadDir };
        let rule = PathBeneath::new(PathFd::new(path).cannot("open a path for Landlock")?, rights);
        ruleset = ruleset.add_rule(rule).cannot_on("add a Landlock rule for", path)?;
    }
    Ok(match ruleset.restrict_self().cannot("turn Landlock on")?.landlock {
        LandlockStatus::Available { effective_abi, .. } => effective_abi as u8,
        _ => 0,
    })
}
