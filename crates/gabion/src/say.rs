//! Prints for the user. Gabion's own messages go to standard error, and reports go to standard output.

use std::io::{self, BufWriter, StdoutLock, Write};

use gabion_base::{Context, Error, Result, text};
use gabion_engine::{Config, report};
use gabion_policy::units::{MIB, show_size};
use serde::Serialize;

/// The exit status when Gabion itself has failed or refused.
pub const FAILED: u8 = 125;

/// Prints a message. The first line gets Gabion's name, and the others line up under it.
pub fn lines<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) {
    let _ = io::stderr().write_all(report::format_notice(lines).as_bytes());
}

pub fn line(line: impl AsRef<str>) {
    lines([line]);
}

pub fn error(error: &Error) {
    lines(report::error_lines(error));
}

/// Says what the user has to know about the settings, even when quiet.
pub fn warn_about_settings(config: &Config) {
    for warning in report::settings_warnings(config) {
        lines(warning);
    }
}

/// Standard output, locked and buffered for a report.
pub type Out = BufWriter<StdoutLock<'static>>;

/// Writes a report. A reader that has seen enough, such as `head`, is not an error.
pub fn report(write: impl FnOnce(&mut Out) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.cannot("write the report"),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    report(|out| text::write_json(out, value))
}

/// Prints JSON with the keys of every object in alphabetical order, and not in the order of the struct's fields.
pub fn sorted_json(value: &impl Serialize) -> Result<()> {
    json(&serde_json::to_value(value).cannot("write the report")?)
}

/// Prints rows in aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    report(|out| report::write_table(out, rows))
}

/// Formats a size, rounded up to whole KiB, or from 1 MiB on to whole MiB.
pub fn size(bytes: u64) -> String {
    let unit = if bytes < MIB { 1024 } else { MIB };
    show_size(bytes.div_ceil(unit) * unit)
}
