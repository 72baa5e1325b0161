//! The system call wall: an allow-list for everything inside, and a second filter that hands a few of
//! the workload's calls to PID 1 before they run.

mod bpf;
mod notify;
mod rules;

use std::io;

pub use notify::{Answer, Call, Listener, Notification};

pub(crate) fn restrict() -> io::Result<()> {
    crate::sys::install_filter(&bpf::compile(&rules::allow_list()))
}
