//! Compiles the `sudo` that served sandboxes get. It is static where the C library's archives are installed, and
//! then runs in any image.

use std::process::Command;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=sudo");
    if compile("-Ctarget-feature=+crt-static")? {
        return Ok(());
    }
    if compile("-Ctarget-feature=-crt-static")? {
        return Ok(());
    }
    Err(std::io::Error::other("cannot compile sudo/main.rs"))
}

/// Runs rustc with the flag `linking`, and returns whether it succeeded.
fn compile(linking: &str) -> std::io::Result<bool> {
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        "--edition=2024",
        "-Copt-level=s",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        linking,
        "sudo/main.rs",
    ]);
    rustc.args(["--target", &variable("TARGET"), "-o", &format!("{}/sudo", variable("OUT_DIR"))]);
    if let Ok(linker) = std::env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    Ok(rustc.status()?.success())
}
