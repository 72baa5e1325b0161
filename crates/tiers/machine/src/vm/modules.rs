//! Loads the kernel's modules inside a microVM: at its boot, and as the `modprobe` that the kernel calls.

use std::fs::File;

use gabion_base::{Context, Result};
use rustix::io::Errno;

/// This directory has `NAME.ko` for each module, and the index.
pub const DIRECTORY: &str = "/modules";
/// The index has a line for each name or alias, followed by the modules that it needs in the order of loading.
pub const INDEX: &str = "index";
/// The wire and the files need these modules.
pub const REQUIRED: [&str; 3] = ["virtio_mmio", "virtio_console", "fuse"];

/// A module's name may be written with dashes or with underscores. See modprobe(8).
pub fn normalize_name(name: &str) -> String {
    name.replace('-', "_")
}

/// Loads the modules for a name or an alias. A name that the index lacks is no error, since it may be built in.
pub fn load(name: &str) -> Result<()> {
    let index =
        std::fs::read_to_string(format!("{DIRECTORY}/{INDEX}")).cannot("list the kernel's modules")?;
    let name = normalize_name(name);
    for line in index.lines() {
        let Some((alias, modules)) = line.split_once(' ') else { continue };
        let is_match = match alias.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => alias == name,
        };
        if is_match {
            for module in modules.split_whitespace() {
                insert_unless_loaded(module)?;
            }
        }
    }
    Ok(())
}

fn insert_unless_loaded(module: &str) -> Result<()> {
    if std::path::Path::new(&format!("/sys/module/{module}/initstate")).exists() {
        return Ok(());
    }
    let action = format!("load the kernel's module {module}");
    let file = File::open(format!("{DIRECTORY}/{module}.ko")).cannot(&action)?;
    match rustix::system::finit_module(file, c"", 0) {
        Err(Errno::EXIST) => Ok(()),
        loaded => loaded.cannot(&action),
    }
}

/// Acts as `modprobe`, whose last argument is the module that the kernel wants.
pub fn probe() -> Result<()> {
    load(&std::env::args_os().next_back().unwrap_or_default().to_string_lossy())
}
