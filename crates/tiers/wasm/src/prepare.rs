//! Prepares CPython and QuickJS from their packages. The user's own `cargo` and `npm` fetch the packages, so
//! the user's mirrors work.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gabion_base::{Context, Error, Result, Time, digest, path_from_env, text};

use crate::compiled::{self, WasmSource};
use crate::runtimes::{MODULE_FILE, Package, Runtime};

const MAX_PACKAGE_SIZE: u64 = 64 << 20;
const STANDARD_LIBRARY: &str = "python314.zip";

impl Runtime {
    /// Fetches, checks, unpacks and compiles the runtime. `package` is a file that has been downloaded
    /// already, `scratch` is an empty directory, and `note` reports progress.
    pub fn prepare(
        self,
        cache: &Path,
        package: Option<&Path>,
        scratch: &Path,
        note: &dyn Fn(&str),
    ) -> Result<()> {
        let Package { name, version, sha256, .. } = self.package();
        if package.is_some() || !self.is_prepared(cache) {
            let path = match package {
                Some(path) => path.to_owned(),
                None => {
                    note(&format!("fetching {name} {version}"));
                    self.download(scratch)?
                }
            };
            let mut bytes = Vec::new();
            let file = std::fs::File::open(&path).cannot_on("read", &path)?;
            file.take(MAX_PACKAGE_SIZE).read_to_end(&mut bytes).cannot_on("read", &path)?;
            if digest(&bytes) != sha256 {
                return Err(Error::new(format!(
                    "{} is not {name} {version}: its SHA-256 differs",
                    text::path(&path)
                ))
                .fix(format!("give --package the file whose digest is {sha256}")));
            }
            self.unpack(&bytes, cache).cannot_on("write", self.directory(cache))?;
        }
        note(&format!("compiling {} for this machine", self.name()));
        compiled::find_or_compile(cache, WasmSource::Runtime(self))?;
        Ok(())
    }

    /// Has `cargo` or `npm` fetch the package, and returns the path of its file.
    fn download(self, scratch: &Path) -> Result<PathBuf> {
        let Package { name, version, .. } = self.package();
        let (tool, arguments): (_, &[&str]) = match self {
            Self::Python => ("cargo", &["info"]),
            Self::JavaScript => ("npm", &["pack", "--ignore-scripts"]),
        };
        let advise = |error: Error| {
            error.fix(format!("check {tool} and its registry, or download {name} {version} and run: gabion prepare {} --package FILE", self.name()))
        };
        // The tool does not run in the project, whose settings could name any registry or program.
        let mut command = Command::new(tool);
        let output = command
            .args(arguments)
            .arg(format!("{name}@{version}"))
            .current_dir(scratch)
            .stdin(Stdio::null())
            .output();
        let output = output.cannot(&format!("run {tool}")).map_err(advise)?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let reason =
            text::escape(errors.lines().find(|line| line.contains("error")).unwrap_or("it left no file"));
        let cargo = path_from_env("CARGO_HOME").or_else(|| Some(path_from_env("HOME")?.join(".cargo")));
        let registries =
            cargo.into_iter().flat_map(|home| home.join("registry/cache").read_dir()).flatten().flatten();
        let crates = registries.map(|registry| registry.path().join(format!("{name}-{version}.crate")));
        let found = crates.chain([scratch.join(format!("{name}-{version}.tgz"))]).find(|path| path.exists());
        found.ok_or_else(|| advise(Error::new(format!("{tool} could not fetch {name}: {reason}"))))
    }

    /// Stores the runtime's files. The module comes last, because it is the sign that the runtime is prepared.
    fn unpack(self, package: &[u8], cache: &Path) -> std::io::Result<()> {
        if self == Self::Python {
            let library = read_member(package, STANDARD_LIBRARY)?;
            write_atomically(
                cache,
                &cache.join(gabion_light::PYTHON_LIBRARY_MOUNT.0),
                STANDARD_LIBRARY,
                &library,
            )?;
        }
        let module = read_member(package, self.package().module)?;
        write_atomically(cache, &self.directory(cache), MODULE_FILE, &module)
    }
}

/// Returns the member of a `.tar.gz` whose path ends in `suffix`. It is decompressed if it is an `.xz` file.
fn read_member(package: &[u8], suffix: &str) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(package));
    let found =
        archive.entries()?.flatten().find(|entry| entry.path().is_ok_and(|path| path.ends_with(suffix)));
    let mut entry = found.ok_or(std::io::ErrorKind::NotFound)?;
    let mut bytes = Vec::new();
    if suffix.ends_with(".xz") {
        lzma_rust2::XzReader::new(entry, false).read_to_end(&mut bytes)?;
    } else {
        entry.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Writes the file `name` in `directory`, by way of a draft in `cache`.
fn write_atomically(cache: &Path, directory: &Path, name: &str, bytes: &[u8]) -> std::io::Result<()> {
    let draft = cache.join(format!("draft-{}", Time::now().0));
    std::fs::create_dir_all(directory)?;
    std::fs::write(&draft, bytes)?;
    std::fs::File::open(&draft)?.sync_all()?;
    std::fs::rename(&draft, directory.join(name))
}
