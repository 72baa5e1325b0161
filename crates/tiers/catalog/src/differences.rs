//! Lists the ways in which a tier behaves otherwise than `process` does. None of them weakens the isolation. The
//! conformance suite expects these and no others.

use gabion_policy::Isolation::{self, Gvisor, Microvm};

/// `docs/concepts/tiers.md` describes each of these in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// The host sees none of the workload's processes.
    OwnKernel,
    /// The sandbox's memory can be saved and restored.
    SavesMemory,
    /// In an image, root has every capability, and no system call is filtered.
    RootOwnsKernel,
    /// A refused connection opens, and is then reset.
    LateRefusal,
    /// Sending UDP to the outside succeeds, and it goes nowhere.
    SilentDatagrams,
    /// Passing the memory limit stops the whole sandbox.
    FatalMemory,
    /// An `exec` record has the program's real path.
    ResolvedPrograms,
    /// A set-id bit does nothing.
    NoSetId,
    /// Some of Linux's system calls are missing.
    MissingCalls,
    /// A command in a pipeline takes the keyboard from the start.
    EagerTerminal,
    /// `/proc` shows each process's environment and descriptors to all.
    OpenProc,
    /// Connecting to a Unix socket whose backlog is full fails, and does not wait.
    FullBacklog,
}

/// Each difference, with its name in `docs/concepts/tiers.md`, and the tiers that have it.
const ALL: [(Difference, &str, &[Isolation]); 12] = [
    (Difference::OwnKernel, "own-kernel", &[Gvisor, Microvm]),
    (Difference::SavesMemory, "saves-memory", &[Gvisor, Microvm]),
    (Difference::RootOwnsKernel, "root-owns-kernel", &[Microvm]),
    (Difference::LateRefusal, "late-refusal", &[Gvisor]),
    (Difference::SilentDatagrams, "silent-datagrams", &[Gvisor]),
    (Difference::FatalMemory, "fatal-memory", &[Gvisor]),
    (Difference::ResolvedPrograms, "resolved-programs", &[Gvisor]),
    (Difference::NoSetId, "no-set-id", &[Gvisor]),
    (Difference::MissingCalls, "missing-calls", &[Gvisor]),
    (Difference::EagerTerminal, "eager-terminal", &[Gvisor]),
    (Difference::OpenProc, "open-proc", &[Gvisor]),
    (Difference::FullBacklog, "full-backlog", &[Gvisor]),
];

/// Yields the differences that a tier has, each with its name.
pub fn of(tier: Isolation) -> impl Iterator<Item = (Difference, &'static str)> {
    ALL.into_iter()
        .filter(move |(_, _, tiers)| tiers.contains(&tier))
        .map(|(difference, name, _)| (difference, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_each_with_its_tiers() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/concepts/tiers.md"))
                .unwrap();
        for (_, name, tiers) in ALL {
            let tiers: Vec<_> = tiers.iter().map(|tier| tier.name()).collect();
            assert!(manual.contains(&format!("| `{name}` | {} |", tiers.join(", "))), "{name}");
        }
    }
}
