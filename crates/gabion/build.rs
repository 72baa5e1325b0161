//! Links the binary for a quick start.

use std::path::PathBuf;
use std::process::{Command, Stdio};

const ARCHIVES: &str = "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)";

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    link_statically().and_then(|()| gather_start_code())
}

/// Each process of a sandbox maps its code 64 KiB at a time. What a start needs is a small part of the binary, so it is
/// put side by side. A function that the list lacks only costs a page fault.
fn gather_start_code() -> std::io::Result<()> {
    if variable("OPT_LEVEL") == "0" {
        return Ok(());
    }
    let group = |paragraph: &str| {
        let names = paragraph.lines().filter(|line| !line.starts_with('#'));
        format!(
            "*({})\n",
            names.map(|name| format!(".text.{name}* .text.unlikely.{name}*\n")).collect::<String>()
        )
    };
    let groups: String = include_str!("start-code.txt").split("\n\n").map(group).collect();
    let out = PathBuf::from(variable("OUT_DIR"));
    let (script, empty) = (out.join("start-code.ld"), out.join("empty.rs"));
    std::fs::write(&script, format!("SECTIONS {{ .text.start : {{ {groups} }} }} INSERT BEFORE .text;"))?;
    std::fs::write(&empty, "fn main() {}")?;
    // mold and gold cannot read such a script.
    let (argument, flags) = (format!("-T{}", script.display()), variable("CARGO_ENCODED_RUSTFLAGS"));
    let mut trial = Command::new(variable("RUSTC"));
    trial.arg(empty).arg("--out-dir").arg(out).args(["--target", &variable("TARGET")]);
    trial.args(std::env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    trial.args(flags.split_terminator('\x1f')).arg(format!("-Clink-arg={argument}"));
    if trial.stderr(Stdio::null()).status().is_ok_and(|status| status.success()) {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

/// Where glibc's archives are installed. The dynamic loader would add about a tenth to every start.
///
/// `+crt-static` is the usual way, but it belongs in `.cargo/config.toml`, which `cargo install --git` ignores. So the
/// libraries that Rust asks for are answered here, by linker scripts that name the archives.
fn link_statically() -> std::io::Result<()> {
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
