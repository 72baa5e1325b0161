//! Makes the programs inside trust the sandbox's CA, beside all that the host trusts.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use gabion_base::path_from_env;
use gabion_policy::Access;
use gabion_store::Store;
use memchr::memmem;
use sha1::{Digest, Sha1};

use super::dotfiles::CA_VARIABLES;
use super::{Cover, Inside, Request, Role, Share, View};

/// All of the CAs, for programs that take one file.
pub(super) const BUNDLE: &str = "/etc/gabion/bundle.crt";
/// The same in an image that has no CA of Gabion's. It is read-only, so it is where nobody changes whole trees.
pub(super) const SHARED_BUNDLE: &str = "/dev/gabion/bundle.crt";
const OWN: &str = "/etc/gabion/ca.crt";
/// They point at the bundle, as do the [`CA_VARIABLES`].
pub(super) const MORE_VARIABLES: [&str; 5] = [
    "AWS_CA_BUNDLE",
    "CONDA_SSL_VERIFY",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
];
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_KEY_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const LARGEST_FILE: u64 = 4 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

fn read(path: &Path) -> Vec<u8> {
    let is_fit = path.metadata().is_ok_and(|about| about.is_file() && about.len() <= LARGEST_FILE);
    is_fit.then(|| std::fs::read(path).ok()).flatten().unwrap_or_default()
}

fn system_bundles() -> Vec<PathBuf> {
    let mut found: Vec<_> =
        SYSTEM_BUNDLES.iter().filter_map(|path| Path::new(path).canonicalize().ok()).collect();
    found.dedup();
    found
}

fn blocks(pem: &[u8]) -> impl Iterator<Item = &[u8]> {
    memmem::find_iter(pem, BEGIN)
        .filter_map(|start| pem.get(start..start + memmem::find(&pem[start..], END.as_bytes())? + END.len()))
}

/// Those of the system and of the user's variables, and the ones `named`.
fn files_of_host(named: &[PathBuf]) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = CA_VARIABLES.iter().copied().filter_map(path_from_env).collect();
    files.extend(system_bundles().into_iter().chain(named.iter().cloned()));
    files.sort_unstable();
    files.dedup();
    files
}

/// The CAs in those. Any key beside them is left out.
fn in_files(named: &[PathBuf]) -> Vec<u8> {
    let contents: Vec<_> = files_of_host(named).iter().map(|file| read(file)).collect();
    let distinct: BTreeSet<&[u8]> = contents.iter().flat_map(|content| blocks(content)).collect();
    distinct.into_iter().flat_map(|block| [block, b"\n"]).collect::<Vec<_>>().concat()
}

/// They hold hundreds of files, so they are read only when a server has to be verified. By then a sandbox may have run.
fn directories(view: &View) -> Vec<PathBuf> {
    let listed = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let found = std::env::split_paths(&listed)
        .filter(|path| path.is_absolute())
        .filter_map(|path| path.canonicalize().ok());
    found
        .filter(|path| {
            !view
                .shares
                .iter()
                .any(|share| share.access == Access::ReadWrite && path.starts_with(&share.source))
        })
        .collect()
}

pub fn pem(certificate: &[u8]) -> Vec<u8> {
    let encoded = STANDARD.encode(certificate);
    let mut lines: Vec<&[u8]> = vec![BEGIN.as_bytes()];
    lines.extend(encoded.as_bytes().chunks(64).chain([END.as_bytes(), b""]));
    lines.join(&b'\n')
}

/// What Gabion's own requests trust.
pub fn of_host() -> (Vec<u8>, Vec<PathBuf>) {
    (in_files(&[]), directories(&View::default()))
}

fn bundles_in(inside: &Inside) -> Vec<PathBuf> {
    let mut bundles: Vec<PathBuf> =
        SYSTEM_BUNDLES.iter().filter_map(|path| existing(inside, Path::new(path))).collect();
    bundles.dedup();
    bundles
}

fn existing(inside: &Inside, path: &Path) -> Option<PathBuf> {
    inside.root.resolve(path).ok().filter(|real| inside.root.stat(real).is_some())
}

/// The image's own CAs, and then the host's.
fn joined(inside: &Inside, of_host: &[u8]) -> Vec<u8> {
    let own = bundles_in(inside).first().map(|path| inside.root.read(path, LARGEST_FILE)).unwrap_or_default();
    [&own[..], b"\n", of_host].concat()
}

/// A host that names CAs is likely behind a proxy that needs them. Joining them takes a fifth of a start, so it is cached.
fn share_with_image(view: &mut View, store: &Store) {
    let Some(inside) = view.image.as_ref().filter(|inside| inside.names_certificates) else { return };
    let stamp = |path: PathBuf| {
        path.metadata().map(|about| (path, about.ino(), about.ctime(), about.ctime_nsec())).ok()
    };
    let stamps: Vec<_> = files_of_host(&view.named_certificates).into_iter().map(stamp).collect();
    let source =
        store.cache_file("bundle", format!("{:?} {stamps:?}", inside.base.layers.first()).as_bytes());
    let content = || joined(inside, &in_files(&view.named_certificates));
    if source.exists() || gabion_store::write_once_for_all(&source, &content()).is_ok() {
        view.shares.push(Share { source, ..Share::in_place(SHARED_BUNDLE.into(), false, Role::Prepared) });
    }
}

fn add_to_image(inside: &mut Inside, of_host: &[u8], authority: &[u8]) {
    let bundle = [joined(inside, of_host), pem(authority)].concat();
    let bundles = bundles_in(inside).into_iter().chain([BUNDLE.into()]).map(|path| (path, bundle.clone()));
    let java = inside.base.environment.iter().filter_map(|entry| entry.strip_prefix("JAVA_HOME="));
    let stores = java.map(PathBuf::from).flat_map(stores_of).chain(SYSTEM_KEY_STORES.map(PathBuf::from));
    let with_authority = |store: PathBuf| {
        with_certificate(&inside.root.read(&store, LARGEST_FILE), authority).map(|content| (store, content))
    };
    let stores = stores.filter_map(|store| existing(inside, &store)).filter_map(with_authority);
    let files: Vec<_> = bundles.chain(stores).chain([(OWN.into(), pem(authority))]).collect();
    inside
        .files
        .extend(files.into_iter().map(|(path, content)| (Path::new("/").join(path), (0o644, content))));
}

/// `None` if the store is encrypted, and is better left as it is.
fn with_certificate(store: &[u8], authority: &[u8]) -> Option<Vec<u8>> {
    let certificates = [certificates_in(store), vec![authority]].concat();
    (certificates.len() > 1).then(|| key_store(&certificates))
}

fn stores_of(java: PathBuf) -> [PathBuf; 2] {
    ["lib", "jre/lib"].map(|part| java.join(part).join("security/cacerts"))
}

pub(super) fn add(view: &mut View, request: &Request<'_>) {
    if request.is_light() {
        // Its guest can open none of them later.
        let in_directories =
            directories(view).into_iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
        return view.roots.0 = in_files(&in_directories.map(|entry| entry.path()).collect::<Vec<_>>());
    }
    let Some(authority) = request.authority else { return share_with_image(view, request.store) };
    view.roots = (in_files(&view.named_certificates), directories(view));
    if let Some(inside) = &mut view.image {
        return add_to_image(inside, &view.roots.0, authority);
    }
    let bundle = [&view.roots.0[..], &pem(authority)].concat();
    // For the programs that read no variable, or that are started without them.
    let mut replacements: Vec<_> = system_bundles().into_iter().map(|path| (path, bundle.clone())).collect();
    for store in key_stores() {
        replacements.extend(with_certificate(&read(&store), authority).map(|content| (store, content)));
    }
    for (path, content) in replacements {
        let is_shown =
            view.shares.iter().any(|share| share.role < Role::Workspace && path.starts_with(&share.source));
        if is_shown
            && !view.hides(&path)
            && view.share_showing(&path).is_none_or(|share| share.role < Role::Workspace)
        {
            view.covers.insert(path, Cover::Scrubbed(content));
        }
    }
    view.files.extend([(BUNDLE.into(), bundle), (OWN.into(), pem(authority))]);
}

/// The system's, and those of the Javas that `JAVA_HOME` and `PATH` name.
fn key_stores() -> Vec<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let programs = std::env::split_paths(&search_path)
        .map(|directory| directory.join("java"))
        .filter(|path| path.exists());
    let homes = programs.filter_map(|java| Some(java.canonicalize().ok()?.parent()?.parent()?.to_owned()));
    let stores = homes
        .chain(path_from_env("JAVA_HOME"))
        .flat_map(stores_of)
        .chain(SYSTEM_KEY_STORES.map(PathBuf::from));
    let mut found: Vec<_> =
        stores.filter(|path| path.exists()).filter_map(|path| path.canonicalize().ok()).collect();
    found.sort_unstable();
    found.dedup();
    found
}

/// Both of Java's formats keep them in the clear. Each is a sequence that starts with another, and then a version.
fn certificates_in(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !bytes.is_empty() {
        let certificate = match bytes {
            [0x30, 0x82, high, low, 0x30, 0x82, _, _, 0xa0, 3, 2, 1, ..] => {
                bytes.get(..4 + usize::from(u16::from_be_bytes([*high, *low])))
            }
            _ => None,
        };
        found.extend(certificate);
        bytes = &bytes[certificate.map_or(1, <[u8]>::len)..];
    }
    found
}

/// In the JKS format, which every Java reads, and with the usual password.
fn key_store(certificates: &[&[u8]]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, date, length) =
            (text(&format!("ca-{index}")), [0; 8], (certificate.len() as u32).to_be_bytes());
        store.extend(
            [&TRUSTED.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, certificate].concat(),
        );
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal =
        Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store).finalize();
    store.extend(seal);
    store
}
