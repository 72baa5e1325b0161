//! `gabion prepare microvm`: takes a stock kernel, and the few of its modules that a microVM has a use for.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gabion_base::{Context, Error, Result, text, tree};
use rustix::fs::{CWD, RenameFlags};

use super::modules::{INDEX, plain};

pub(super) const IMAGE: &str = "vmlinuz";
pub(super) const MODULES: &str = "modules";
/// The wire and the files need the first three. The rest are for Docker.
const NEEDED: [&str; 3] = ["virtio_mmio", "virtio_console", "fuse"];
const WANTED: [&str; 12] = [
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
const WANTED_FAMILIES: [&str; 5] = ["xt_", "ipt_", "iptable_", "ip6table_", "nft_"];
/// Debian's, and Ubuntu's.
const PACKAGES: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-virtual"];

pub(super) fn place(shelf: &Path) -> PathBuf {
    shelf.join("kernel")
}

/// Takes the `given` image and modules, or else the distribution's package, or else the host's own. Returns which.
pub fn prepare(
    shelf: &Path,
    given: Option<(PathBuf, PathBuf)>,
    note: &dyn Fn(&str),
    is_quiet: bool,
) -> Result<String> {
    let name = format!("draft-kernel-{}", std::process::id());
    let draft = shelf.join(&name);
    let prepare = || {
        let made = draft.join("made");
        std::fs::create_dir_all(made.join(MODULES)).cannot_on("make", &made)?;
        let (image, modules) = match given {
            Some(given) => given,
            None => download(&draft, note, is_quiet)?.map_or_else(of_host, Ok)?,
        };
        let bytes = std::fs::read(&image).cannot_on("read", &image)?;
        if bytes.get(0x202..0x206) != Some(b"HdrS") && !bytes.starts_with(b"\x7fELF") {
            return Err(Error::new(format!("{} is no kernel for x86-64", text::path(&image)))
                .fix("give --kernel a vmlinuz"));
        }
        let copy = made.join(IMAGE);
        std::fs::write(&copy, bytes)
            .and_then(|()| std::fs::set_permissions(&copy, PermissionsExt::from_mode(0o644)))
            .cannot_on("write", &copy)?;
        note("choosing its modules");
        take_modules(&modules, &made.join(MODULES))?;
        tree::open_root(&made).and_then(rustix::fs::syncfs).cannot_on("sync", &made)?;
        let how = if place(shelf).exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        rustix::fs::renameat_with(CWD, &made, CWD, place(shelf), how).cannot_on("write", place(shelf))?;
        Ok(text::path(Path::new(modules.file_name().unwrap_or_default())))
    };
    let outcome = prepare();
    let _ = tree::open_root(shelf).and_then(|shelf| tree::remove(&shelf, name.as_ref()));
    outcome
}

fn of_host() -> Result<(PathBuf, PathBuf)> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let modules = Path::new("/lib/modules").join(&release);
    let images = [modules.join("vmlinuz"), format!("/boot/vmlinuz-{release}").into()];
    images.into_iter().find(|image| std::fs::File::open(image).is_ok()).map(|image| (image, modules)).ok_or_else(|| {
        Error::new("apt has no kernel to offer, and the host's own cannot be read")
            .fix("run `sudo apt update`, or unpack a distribution's kernel and give: --kernel VMLINUZ --modules DIR")
    })
}

/// `None` without apt, or with none of its lists.
fn download(draft: &Path, note: &dyn Fn(&str), is_quiet: bool) -> Result<Option<(PathBuf, PathBuf)>> {
    let parts_of = |package: &str| -> Vec<String> {
        let said = Command::new("apt-cache")
            .args(["depends", package])
            .env("LC_ALL", "C")
            .output()
            .map(|said| said.stdout)
            .unwrap_or_default();
        let is_kernels = |name: &&str| {
            ["linux-image-", "linux-modules-", "linux-binary-"].iter().any(|start| name.starts_with(start))
        };
        String::from_utf8_lossy(&said)
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "))
            .filter(is_kernels)
            .map(str::to_owned)
            .collect()
    };
    let Some(first) = PACKAGES.into_iter().map(parts_of).find(|parts| !parts.is_empty()) else {
        return Ok(None);
    };
    let packages: BTreeSet<String> =
        first.iter().flat_map(|package| parts_of(package)).chain(first.clone()).collect();
    note(&format!("downloading {}", Vec::from_iter(packages.clone()).join(", ")));
    let run = |program: &str, words: Vec<std::ffi::OsString>| {
        let status = Command::new(program)
            .args(words)
            .current_dir(draft)
            .stdout(io::stderr())
            .status()
            .cannot(&format!("run {program}"))?;
        status.success().then_some(()).ok_or_else(|| {
            Error::new(format!("{program} could not get the kernel"))
                .fix("run `sudo apt update`, and try again")
        })
    };
    // Root's apt would warn that its own user cannot write here.
    let options = ["download", "-oAPT::Sandbox::User=root"].into_iter().chain(is_quiet.then_some("-qq"));
    run("apt-get", options.map(Into::into).chain(packages.into_iter().map(Into::into)).collect())?;
    note("unpacking it");
    let is_package = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "deb");
    files_in(draft, 0)
        .into_iter()
        .filter(is_package)
        .try_for_each(|package| run("dpkg-deb", vec!["-x".into(), package.into(), "root".into()]))?;
    let all = files_in(&draft.join("root"), 5);
    let named = |start: &str| {
        all.iter().find(|path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
        })
    };
    let found = named("vmlinuz")
        .cloned()
        .zip(named("modules.builtin").and_then(|list| Some(list.parent()?.to_owned())));
    found.map(Some).ok_or_else(|| {
        Error::new("the kernel's package has no kernel").fix("give: --kernel VMLINUZ --modules DIR")
    })
}

fn files_in(directory: &Path, depth: usize) -> Vec<PathBuf> {
    let below = |entry: std::fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() && depth > 0 => files_in(&entry.path(), depth - 1),
        Ok(kind) if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    };
    std::fs::read_dir(directory).into_iter().flatten().flatten().flat_map(below).collect()
}

fn unpacked(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (io::BufReader::new(std::fs::File::open(path)?), Vec::new());
    let mut reader: Box<dyn Read> = match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => Box::new(lzma_rust2::XzReader::new(file, true)),
        Some("zst") => Box::new(zstd::Decoder::new(file)?),
        Some("gz") => Box::new(flate2::read::GzDecoder::new(file)),
        _ => Box::new(file),
    };
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

/// A package has no `modules.dep` until it is installed, so this reads what each module says of itself.
fn take_modules(from: &Path, to: &Path) -> Result<()> {
    let name_of = |path: &Path| Some(plain(path.file_name()?.to_str()?.split_once(".ko")?.0));
    let offered: BTreeMap<String, PathBuf> =
        files_in(from, 12).into_iter().filter_map(|path| Some((name_of(&path)?, path))).collect();
    let built_in = std::fs::read_to_string(from.join("modules.builtin")).unwrap_or_default();
    let has = |name: &str| {
        offered.contains_key(name)
            || built_in.lines().any(|line| name_of(Path::new(line)).as_deref() == Some(name))
    };
    if let Some(missing) = NEEDED.into_iter().find(|name| !has(name)) {
        return Err(Error::new(format!("{} has no module {missing}", text::path(from)))
            .fix("give --modules the kernel's directory below /lib/modules"));
    }
    let is_wanted = |name: &&String| {
        NEEDED.iter().chain(&WANTED).any(|wanted| wanted == name)
            || WANTED_FAMILIES.iter().any(|start| name.starts_with(start))
    };
    let (mut next, mut taken): (Vec<String>, BTreeMap<String, [Vec<String>; 2]>) =
        (offered.keys().filter(is_wanted).cloned().collect(), BTreeMap::new());
    while let Some(name) = next.pop() {
        let Some(path) = offered.get(&name).filter(|_| !taken.contains_key(&name)) else { continue };
        let bytes = unpacked(path).cannot_on("read", path)?;
        let facts = |key: &str| -> Vec<String> {
            let values = bytes
                .split(|byte| *byte == 0)
                .filter_map(|fact| str::from_utf8(fact.strip_prefix(key.as_bytes())?).ok());
            values.flat_map(|values| values.split(',')).filter(|value| !value.is_empty()).map(plain).collect()
        };
        next.extend(facts("depends="));
        std::fs::write(to.join(format!("{name}.ko")), &bytes).cannot_on("write", to)?;
        taken.insert(name, [facts("depends="), facts("alias=")]);
    }
    let mut index = String::new();
    for (name, [_, aliases]) in &taken {
        let mut order = Vec::new();
        add_in_order(name, &taken, &mut order, taken.len());
        aliases.iter().chain([name]).for_each(|alias| index += &format!("{alias} {}\n", order.join(" ")));
    }
    std::fs::write(to.join(INDEX), index).cannot_on("write", to)
}

fn add_in_order<'a>(
    name: &'a str,
    all: &'a BTreeMap<String, [Vec<String>; 2]>,
    order: &mut Vec<&'a str>,
    depth: usize,
) {
    if let Some([needs, _]) = all.get(name).filter(|_| depth > 0 && !order.contains(&name)) {
        needs.iter().for_each(|need| add_in_order(need, all, order, depth - 1));
        order.push(name);
    }
}
