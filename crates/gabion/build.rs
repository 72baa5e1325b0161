//! Links the binary statically where glibc's archives are installed. The dynamic loader would add about a
//! tenth to every start.
//!
//! `+crt-static` is the usual way, but it belongs in `.cargo/config.toml`, which `cargo install --git`
//! ignores. So the libraries that Rust asks for are answered here, by linker scripts that name the archives.

use std::path::PathBuf;
use std::process::Command;

const ARCHIVES: &str = "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    let is_plain_gnu = variable("CARGO_CFG_TARGET_ENV") == "gnu"
        && variable("TARGET") == variable("HOST")
        && !variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static");
    // The compiler prints the bare name of a file that it cannot find.
    let is_installed = |archive: &str| {
        Command::new("cc")
            .arg(format!("-print-file-name={archive}"))
            .output()
            .is_ok_and(|found| found.stdout.starts_with(b"/"))
    };
    if !is_plain_gnu || !["libc.a", "libgcc_eh.a", "crtbeginT.o"].into_iter().all(is_installed) {
        return Ok(());
    }
    let scripts = PathBuf::from(variable("OUT_DIR"));
    for library in ["c", "dl", "gcc_s", "pthread", "rt", "util"] {
        std::fs::write(scripts.join(format!("lib{library}.so")), ARCHIVES)?;
    }
    std::fs::write(scripts.join("libm.so"), "INPUT(-l:libm.a)")?;
    for argument in [&format!("-L{}", scripts.display()), "-static", "-no-pie"] {
        println!("cargo::rustc-link-arg={argument}");
    }
    Ok(())
}
