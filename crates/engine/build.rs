//! Compiles the `sudo` that served sandboxes get. It is static where the C library's archives are installed, and
//! then runs in any image.

use std::process::Command;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=sudo");
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    let compile = |linking: &str| {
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
        rustc.args(std::env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        rustc.status().map(|status| status.success())
    };
    let is_built = compile("-Ctarget-feature=+crt-static")? || compile("-Ctarget-feature=-crt-static")?;
    is_built.then_some(()).ok_or_else(|| std::io::Error::other("cannot compile sudo/main.rs"))
}
