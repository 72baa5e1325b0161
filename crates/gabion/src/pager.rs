//! Shows a long report through the user's pager.

use std::io::{self, BufWriter, Write};
use std::process::{Command, Stdio};

use gabion_base::{Context, Result};
use nix::sys::signal::{SigSet, Signal};

use crate::say;

fn command() -> Option<std::ffi::OsString> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let has_less = || std::env::split_paths(&search).any(|directory| directory.join("less").is_file());
    let chosen = ["GABION_PAGER", "PAGER"]
        .into_iter()
        .find_map(std::env::var_os)
        .or_else(|| has_less().then(|| "less".into()));
    chosen.filter(|pager| !pager.is_empty() && pager != "cat")
}

/// Without a terminal, or unless `is_wanted`, it goes straight to standard output.
pub fn report(is_wanted: bool, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let Some(pager) = (is_wanted && rustix::termios::isatty(rustix::stdio::stdout())).then(command).flatten()
    else {
        return say::report(|out| write(out));
    };
    let mut command = Command::new("/bin/sh");
    // As git sets them: show colours, and leave at once if it all fits.
    for (name, value) in
        [("LESS", "FRX"), ("LV", "-c")].into_iter().filter(|(name, _)| std::env::var_os(name).is_none())
    {
        command.env(name, value);
    }
    let mut child = command.arg("-c").arg(&pager).stdin(Stdio::piped()).spawn().cannot("start the pager")?;
    // Ctrl-C is the pager's, which would otherwise be left with the terminal.
    let interrupt = SigSet::from(Signal::SIGINT);
    let _ = interrupt.thread_block();
    let written = child
        .stdin
        .take()
        .map(BufWriter::new)
        .map_or(Ok(()), |mut out| write(&mut out).and_then(|()| out.flush()));
    let status = child.wait();
    if let Ok(pending) =
        nix::sys::signalfd::SignalFd::with_flags(&interrupt, nix::sys::signalfd::SfdFlags::SFD_NONBLOCK)
    {
        let _ = pending.read_signal();
    }
    let _ = interrupt.thread_unblock();
    match written {
        _ if status.is_ok_and(|status| status.code() == Some(127)) => {
            Err(gabion_base::Error::new("the pager was not found").fix("check $PAGER, or add --no-pager"))
        }
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.cannot("write to the pager"),
    }
}
