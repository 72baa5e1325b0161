//! The system call wall: an allow-list for everything inside. The workload's also hands a few of its
//! calls to PID 1 before they run.

mod bpf;
mod notify;
mod rules;

use std::io;

pub use notify::{Answer, Call, Listener, Notification};

use crate::Confinement;

/// For PID 1 itself. The workload gets its filter from [`Listener::install`].
pub fn restrict() -> io::Result<()> {
    crate::sys::install_filter(&bpf::compile(&rules::allow_list()))
}

/// The workload's filter, with no call handed to anyone.
pub fn restrict_unaudited(confinement: Confinement) -> io::Result<()> {
    crate::sys::install_filter(&bpf::compile(&rules::on_files(
        rules::sparing_first(rules::allow_list()),
        confinement,
    )))
}
