//! Implements `gabion prepare microvm`, which installs a stock kernel and the few of its modules that a microVM uses.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gabion_base::{Context, Error, Result, text, tree};
use rustix::fs::{CWD, RenameFlags};

use super::modules::{INDEX, REQUIRED, normalize_name};

pub(super) const IMAGE: &str = "vmlinuz";
pub(super) const MODULES: &str = "modules";
/// These modules are for Docker, and are installed if the kernel has them.
const OPTIONAL_MODULES: [&str; 12] = [
    "loop",
    "overlay",
    "ext4",
    "veth",
    "bridge",
    "br_netfilter",
    "crc32c_generic",
    "ip_tables",
    "nf_conntrack_netlink",
    "nft_compat",
    "nft_chain_nat",
    "binfmt_misc",
];
/// The modules whose names start with one of these are optional too.
const OPTIONAL_PREFIXES: [&str; 5] = ["xt_", "ipt_", "iptable_", "ip6table_", "nft_"];
/// These are Debian's and Ubuntu's packages of a kernel for virtual machines.
const PACKAGES: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-virtual"];

/// Where a kernel's image and its directory of modules are.
struct KernelFiles {
    image: PathBuf,
    modules: PathBuf,
}

/// What a module says about itself.
struct ModuleInfo {
    dependencies: Vec<String>,
    aliases: Vec<String>,
}

/// Returns the directory of the installed kernel.
pub(super) fn directory(cache: &Path) -> PathBuf {
    cache.join("kernel")
}

/// Installs the `given` image and modules, or else the distribution's package, or else the host's own kernel. Returns the
/// name of its directory of modules. `report` is told of each step.
pub fn prepare(
    cache: &Path,
    given: Option<(PathBuf, PathBuf)>,
    report: &dyn Fn(&str),
    is_quiet: bool,
) -> Result<String> {
    let draft_name = format!("draft-kernel-{}", std::process::id());
    let given = given.map(|(image, modules)| KernelFiles { image, modules });
    let outcome = install(cache, &cache.join(&draft_name), given, report, is_quiet);
    if let Ok(cache) = tree::open_root(cache) {
        let _ = tree::remove(&cache, draft_name.as_ref());
    }
    outcome
}

/// Assembles the kernel's directory in `draft`, and then swaps it into place.
fn install(
    cache: &Path,
    draft: &Path,
    given: Option<KernelFiles>,
    report: &dyn Fn(&str),
    is_quiet: bool,
) -> Result<String> {
    let staged = draft.join("made");
    std::fs::create_dir_all(staged.join(MODULES)).cannot_on("make", &staged)?;
    let KernelFiles { image, modules } = match given {
        Some(given) => given,
        None => match download(draft, report, is_quiet)? {
            Some(downloaded) => downloaded,
            None => find_host_kernel()?,
        },
    };
    copy_image(&image, &staged.join(IMAGE))?;
    report("choosing its modules");
    copy_modules(&modules, &staged.join(MODULES))?;
    tree::open_root(&staged).and_then(rustix::fs::syncfs).cannot_on("sync", &staged)?;
    let installed = directory(cache);
    let flags = if installed.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
    rustix::fs::renameat_with(CWD, &staged, CWD, &installed, flags).cannot_on("write", &installed)?;
    Ok(text::path(Path::new(modules.file_name().unwrap_or_default())))
}

/// Copies a kernel's image, which must have the header of x86's boot protocol or be an ELF file.
fn copy_image(image: &Path, copy: &Path) -> Result<()> {
    let bytes = std::fs::read(image).cannot_on("read", image)?;
    if bytes.get(0x202..0x206) != Some(b"HdrS") && !bytes.starts_with(b"\x7fELF") {
        return Err(Error::new(format!("{} is no kernel for x86-64", text::path(image)))
            .fix("give --kernel a vmlinuz"));
    }
    std::fs::write(copy, bytes).cannot_on("write", copy)?;
    std::fs::set_permissions(copy, PermissionsExt::from_mode(0o644)).cannot_on("write", copy)
}

fn find_host_kernel() -> Result<KernelFiles> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let modules = Path::new("/lib/modules").join(&release);
    for image in [modules.join("vmlinuz"), format!("/boot/vmlinuz-{release}").into()] {
        if std::fs::File::open(&image).is_ok() {
            return Ok(KernelFiles { image, modules });
        }
    }
    Err(Error::new("apt has no kernel to offer, and the host's own cannot be read").fix(
        "run `sudo apt update`, or unpack a distribution's kernel and give: --kernel VMLINUZ --modules DIR",
    ))
}

/// Downloads and unpacks the distribution's kernel in `draft`. Returns `None` without apt, or without its lists.
fn download(draft: &Path, report: &dyn Fn(&str), is_quiet: bool) -> Result<Option<KernelFiles>> {
    let packages = choose_packages();
    if packages.is_empty() {
        return Ok(None);
    }
    report(&format!("downloading {}", Vec::from_iter(packages.clone()).join(", ")));
    // Without this option, root's apt would warn that its own user cannot write here.
    let mut arguments: Vec<OsString> = vec!["download".into(), "-oAPT::Sandbox::User=root".into()];
    if is_quiet {
        arguments.push("-qq".into());
    }
    arguments.extend(packages.into_iter().map(OsString::from));
    run_in(draft, "apt-get", arguments)?;

    report("unpacking it");
    for path in list_files(draft, 0) {
        if path.extension().is_some_and(|extension| extension == "deb") {
            run_in(draft, "dpkg-deb", vec!["-x".into(), path.into(), "root".into()])?;
        }
    }
    let unpacked = list_files(&draft.join("root"), 5);
    let find_by_prefix = |prefix: &str| {
        unpacked.iter().find(|path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        })
    };
    if let Some(image) = find_by_prefix("vmlinuz")
        && let Some(modules) = find_by_prefix("modules.builtin").and_then(|list| list.parent())
    {
        return Ok(Some(KernelFiles { image: image.clone(), modules: modules.to_owned() }));
    }
    Err(Error::new("the kernel's package has no kernel").fix("give: --kernel VMLINUZ --modules DIR"))
}

/// Returns the kernel's packages, to two levels below the first of [`PACKAGES`] that apt knows.
fn choose_packages() -> BTreeSet<String> {
    let mut packages = BTreeSet::new();
    for metapackage in PACKAGES {
        for package in kernel_dependencies(metapackage) {
            packages.extend(kernel_dependencies(&package));
            packages.insert(package);
        }
        if !packages.is_empty() {
            break;
        }
    }
    packages
}

/// Asks apt for those of a package's dependencies that hold a kernel or its modules.
fn kernel_dependencies(package: &str) -> Vec<String> {
    const PREFIXES: [&str; 3] = ["linux-image-", "linux-modules-", "linux-binary-"];
    let Ok(output) = Command::new("apt-cache").args(["depends", package]).env("LC_ALL", "C").output() else {
        return Vec::new();
    };
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .filter(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .map(str::to_owned)
        .collect()
}

fn run_in(directory: &Path, program: &str, arguments: Vec<OsString>) -> Result<()> {
    let status = Command::new(program)
        .args(arguments)
        .current_dir(directory)
        .stdout(io::stderr())
        .status()
        .cannot(&format!("run {program}"))?;
    if !status.success() {
        return Err(Error::new(format!("{program} could not get the kernel"))
            .fix("run `sudo apt update`, and try again"));
    }
    Ok(())
}

/// Lists the regular files in a directory, and in `depth` levels of directories below it.
fn list_files(directory: &Path, depth: usize) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(directory) else { return Vec::new() };
    let mut files = Vec::new();
    for entry in entries.flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() && depth > 0 => files.extend(list_files(&entry.path(), depth - 1)),
            Ok(kind) if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    files
}

fn read_decompressed(path: &Path) -> io::Result<Vec<u8>> {
    let file = io::BufReader::new(std::fs::File::open(path)?);
    let mut reader: Box<dyn Read> = match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => Box::new(lzma_rust2::XzReader::new(file, true)),
        Some("zst") => Box::new(zstd::Decoder::new(file)?),
        Some("gz") => Box::new(flate2::read::GzDecoder::new(file)),
        _ => Box::new(file),
    };
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Copies the modules that a microVM uses, with their dependencies, and writes their index. A package has no
/// `modules.dep` until it is installed, so this reads what each module says about itself.
fn copy_modules(from: &Path, to: &Path) -> Result<()> {
    let available: BTreeMap<String, PathBuf> =
        list_files(from, 12).into_iter().filter_map(|path| Some((module_name(&path)?, path))).collect();
    let built_in = std::fs::read_to_string(from.join("modules.builtin")).unwrap_or_default();
    let is_built_in =
        |name: &str| built_in.lines().any(|line| module_name(Path::new(line)).as_deref() == Some(name));
    for name in REQUIRED {
        if !available.contains_key(name) && !is_built_in(name) {
            return Err(Error::new(format!("{} has no module {name}", text::path(from)))
                .fix("give --modules the kernel's directory below /lib/modules"));
        }
    }
    let mut pending: Vec<String> = available.keys().filter(|name| is_used(name)).cloned().collect();
    let mut copied = BTreeMap::new();
    while let Some(name) = pending.pop() {
        if copied.contains_key(&name) {
            continue;
        }
        let Some(path) = available.get(&name) else { continue };
        let bytes = read_decompressed(path).cannot_on("read", path)?;
        let dependencies = modinfo_values(&bytes, "depends=");
        pending.extend(dependencies.iter().cloned());
        std::fs::write(to.join(format!("{name}.ko")), &bytes).cannot_on("write", to)?;
        copied.insert(name, ModuleInfo { dependencies, aliases: modinfo_values(&bytes, "alias=") });
    }
    std::fs::write(to.join(INDEX), build_index(&copied)).cannot_on("write", to)
}

fn module_name(path: &Path) -> Option<String> {
    let (name, _) = path.file_name()?.to_str()?.split_once(".ko")?;
    Some(normalize_name(name))
}

fn is_used(module: &str) -> bool {
    REQUIRED.contains(&module)
        || OPTIONAL_MODULES.contains(&module)
        || OPTIONAL_PREFIXES.iter().any(|prefix| module.starts_with(prefix))
}

/// Returns the comma-separated values of each string in a module that starts with `key`.
fn modinfo_values(module: &[u8], key: &str) -> Vec<String> {
    module
        .split(|byte| *byte == 0)
        .filter_map(|string| str::from_utf8(string.strip_prefix(key.as_bytes())?).ok())
        .flat_map(|values| values.split(','))
        .filter(|value| !value.is_empty())
        .map(normalize_name)
        .collect()
}

/// Returns the contents of [`INDEX`].
fn build_index(modules: &BTreeMap<String, ModuleInfo>) -> String {
    let mut index = String::new();
    for (name, info) in modules {
        let mut load_order = Vec::new();
        add_in_load_order(name, modules, &mut load_order, modules.len());
        for alias in info.aliases.iter().chain([name]) {
            index += &format!("{alias} {}\n", load_order.join(" "));
        }
    }
    index
}

/// Appends a module's dependencies and then the module itself. `max_depth` ends a cycle of dependencies.
fn add_in_load_order<'a>(
    name: &'a str,
    modules: &'a BTreeMap<String, ModuleInfo>,
    load_order: &mut Vec<&'a str>,
    max_depth: usize,
) {
    if max_depth == 0 || load_order.contains(&name) {
        return;
    }
    let Some(info) = modules.get(name) else { return };
    for dependency in &info.dependencies {
        add_in_load_order(dependency, modules, load_order, max_depth - 1);
    }
    load_order.push(name);
}
