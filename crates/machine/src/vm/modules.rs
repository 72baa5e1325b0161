//! Loads the kernel's modules inside a microVM: at its boot, and as the `modprobe` that the kernel calls.

use std::fs::File;

use gabion_base::{Context, Result};
use rustix::io::Errno;

/// It has `NAME.ko` for each, and the index.
pub const DIRECTORY: &str = "/modules";
/// A line for each name or alias: that, and the modules that it takes, in the order of loading.
pub const INDEX: &str = "index";

pub fn plain(name: &str) -> String {
    name.replace('-', "_")
}

/// One that the index lacks may be built in.
pub fn load(name: &str) -> Result<()> {
    let (index, name) = (
        std::fs::read_to_string(format!("{DIRECTORY}/{INDEX}")).cannot("list the kernel's modules")?,
        plain(name),
    );
    let is_asked = |(alias, _): &(&str, &str)| {
        alias.strip_suffix('*').map_or(*alias == name, |start| name.starts_with(start))
    };
    let lines = index.lines().filter_map(|line| line.split_once(' '));
    let mut wanted = lines.filter(is_asked).flat_map(|(_, modules)| modules.split_whitespace());
    wanted.try_for_each(|module| {
        let action = format!("load the kernel's module {module}");
        if std::path::Path::new(&format!("/sys/module/{module}/initstate")).exists() {
            return Ok(());
        }
        match rustix::system::finit_module(
            File::open(format!("{DIRECTORY}/{module}.ko")).cannot(&action)?,
            c"",
            0,
        ) {
            Err(Errno::EXIST) => Ok(()),
            loaded => loaded.cannot(&action),
        }
    })
}

pub fn probe() -> Result<()> {
    load(&std::env::args_os().next_back().unwrap_or_default().to_string_lossy())
}
