//! The wall around system calls: a seccomp allow-list for everything inside. The workload's filter also hands
//! a few calls, the audited ones, to PID 1 before they run.
//!
//! `rules` and `bare` have the tables of calls, `bpf` compiles a table, and `notify` receives the audited
//! calls.

mod bare;
mod bpf;
mod notify;
mod rules;

use std::io;

pub use notify::{Answer, Call, Listener, Notification, Receiver, Timer};
pub use rules::is_audited;

use crate::Confinement;

/// Installs the filter of PID 1 itself. The workload gets its filter from [`Listener::install`].
pub fn restrict() -> io::Result<()> {
    install(&rules::allow_list())
}

/// Installs the workload's filter in a form that hands no call to anyone.
pub fn restrict_unaudited(confinement: Confinement) -> io::Result<()> {
    install(&rules::unaudited(confinement))
}

/// Installs the filter of a process of [`crate::bare`].
pub(crate) fn restrict_bare(may_fork: bool) -> io::Result<()> {
    install(&bare::allow_list(may_fork))
}

fn install(table: &bpf::Table) -> io::Result<()> {
    crate::sys::install_filter(&bpf::compile(table))
}
