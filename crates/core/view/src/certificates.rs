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

use crate::dotfiles::CA_VARIABLES;
use crate::{ImageView, Mask, Request, Role, Share, View, key_store};

/// The file that has the host's CAs and the sandbox's, for programs that take one file.
pub(crate) const BUNDLE: &str = "/etc/gabion/bundle.crt";
/// The bundle in an image, when the sandbox has no CA of its own. It is read-only, so it lies in `/dev`, where nobody
/// changes whole trees.
pub(crate) const SHARED_BUNDLE: &str = "/dev/gabion/bundle.crt";
/// The file that has only the sandbox's CA.
const SANDBOX_CA: &str = "/etc/gabion/ca.crt";
/// These variables point at the bundle, as do the [`CA_VARIABLES`], but their values on the host are not used.
pub(crate) const EXTRA_CA_VARIABLES: [&str; 4] =
    ["AWS_CA_BUNDLE", "CONDA_SSL_VERIFY", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"];
/// The bundles that are replaced, in an image or on the host, so that programs trust the sandbox's CA.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_KEY_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const MAX_FILE_SIZE: u64 = 4 << 20;
const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// Encodes a certificate, which is in DER, as PEM (RFC 7468).
pub fn pem(certificate: &[u8]) -> Vec<u8> {
    let encoded = STANDARD.encode(certificate);
    let mut lines: Vec<&[u8]> = vec![PEM_BEGIN.as_bytes()];
    lines.extend(encoded.as_bytes().chunks(64));
    lines.extend([PEM_END.as_bytes(), b""]);
    lines.join(&b'\n')
}

/// Returns the CAs that Gabion's own requests trust: certificates in PEM, and directories that have more.
pub fn host_certificates() -> (Vec<u8>, Vec<PathBuf>) {
    (read_host_bundles(&[]), certificate_directories(&[]))
}

/// Records the host's CAs in the view, and adds the files through which programs come to trust the sandbox's CA.
pub(crate) fn add(view: &mut View, request: &Request<'_>) {
    if !request.runs_linux_programs() {
        // A light tier's guest cannot open the directories later, so they are read now.
        let mut files = Vec::new();
        for directory in certificate_directories(&view.shares) {
            if let Ok(entries) = directory.read_dir() {
                files.extend(entries.flatten().map(|entry| entry.path()));
            }
        }
        view.roots.0 = read_host_bundles(&files);
        return;
    }
    let Some(authority) = request.authority else {
        share_host_bundle_with_image(view, request.store);
        return;
    };
    let host_pem = read_host_bundles(&view.named_certificates);
    let directories = certificate_directories(&view.shares);
    match &mut view.image {
        Some(image) => add_authority_to_image(image, &host_pem, authority),
        None => add_authority_to_host_system(view, &host_pem, authority),
    }
    view.roots = (host_pem, directories);
}

fn add_authority_to_host_system(view: &mut View, host_pem: &[u8], authority: &[u8]) {
    let bundle = [host_pem, &pem(authority)].concat();
    // The system's own files are replaced for the programs that read no variable, or that are started without them.
    let mut replacements: Vec<_> = system_bundles().into_iter().map(|path| (path, bundle.clone())).collect();
    for path in host_key_stores() {
        if let Some(content) = key_store::with_certificate(&read_or_empty(&path), authority) {
            replacements.push((path, content));
        }
    }
    for (path, content) in replacements {
        let is_in_system_or_tool =
            view.shares.iter().any(|share| !share.role.is_user_chosen() && path.starts_with(&share.source));
        let is_user_chosen = view.share_showing(&path).is_some_and(|share| share.role.is_user_chosen());
        if is_in_system_or_tool && !is_user_chosen && !view.hides(&path) {
            view.masks.insert(path, Mask::Scrubbed(content));
        }
    }
    view.files.insert(BUNDLE.into(), bundle);
    view.files.insert(SANDBOX_CA.into(), pem(authority));
}

fn add_authority_to_image(image: &mut ImageView, host_pem: &[u8], authority: &[u8]) {
    let bundle = [join_with_image_bundle(image, host_pem), pem(authority)].concat();
    let mut files: Vec<_> = image_bundles(image).into_iter().map(|path| (path, bundle.clone())).collect();
    files.push((BUNDLE.into(), bundle));

    let java_homes = image.base.environment.iter().filter_map(|entry| entry.strip_prefix("JAVA_HOME="));
    for path in key_store_paths(java_homes.map(PathBuf::from)) {
        if let Some(real) = resolve_in_image(image, &path)
            && let Some(content) =
                key_store::with_certificate(&image.root.read(&real, MAX_FILE_SIZE), authority)
        {
            files.push((real, content));
        }
    }
    files.push((SANDBOX_CA.into(), pem(authority)));
    for (path, content) in files {
        image.files.insert(Path::new("/").join(path), (0o644, content));
    }
}

/// Gives an image the host's CAs if the host names any, because it is then likely behind a proxy that needs them.
fn share_host_bundle_with_image(view: &mut View, store: &Store) {
    let Some(image) = &view.image else { return };
    if !image.host_names_certificates {
        return;
    }
    // Joining the bundles takes a fifth of a start, so the result is cached.
    let file_version = |path: PathBuf| {
        let metadata = path.metadata().ok()?;
        Some((path, metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
    };
    let versions: Vec<_> = host_bundles(&view.named_certificates).into_iter().map(file_version).collect();
    let key = format!("{:?} {versions:?}", image.base.layers.first());
    let source = store.cache_file("bundle", key.as_bytes());
    if !source.exists() {
        let content = join_with_image_bundle(image, &read_host_bundles(&view.named_certificates));
        if gabion_store::write_once_world_readable(&source, &content).is_err() {
            return;
        }
    }
    view.shares.push(Share { source, ..Share::at_same_path(SHARED_BUNDLE.into(), false, Role::Prepared) });
}

/// Returns the image's own CAs, followed by the host's.
fn join_with_image_bundle(image: &ImageView, host_pem: &[u8]) -> Vec<u8> {
    let image_pem = match image_bundles(image).first() {
        Some(path) => image.root.read(path, MAX_FILE_SIZE),
        None => Vec::new(),
    };
    [&image_pem[..], b"\n", host_pem].concat()
}

fn image_bundles(image: &ImageView) -> Vec<PathBuf> {
    let mut bundles: Vec<PathBuf> =
        SYSTEM_BUNDLES.iter().filter_map(|path| resolve_in_image(image, Path::new(path))).collect();
    bundles.dedup();
    bundles
}

/// Follows the image's links. Returns `None` if nothing is at their end.
fn resolve_in_image(image: &ImageView, path: &Path) -> Option<PathBuf> {
    image.root.resolve(path).ok().filter(|real| image.root.stat(real).is_some())
}

fn system_bundles() -> Vec<PathBuf> {
    let mut bundles: Vec<_> =
        SYSTEM_BUNDLES.iter().filter_map(|path| Path::new(path).canonicalize().ok()).collect();
    bundles.dedup();
    bundles
}

/// Returns the system's files of CAs, those that the user's variables name, and the `extra` ones.
fn host_bundles(extra: &[PathBuf]) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = CA_VARIABLES.iter().copied().filter_map(path_from_env).collect();
    files.extend(system_bundles());
    files.extend(openssl_probe::probe().cert_file.and_then(|file| file.canonicalize().ok()));
    files.extend_from_slice(extra);
    files.sort_unstable();
    files.dedup();
    files
}

/// Returns the certificates in the [`host_bundles`], each once, in PEM. Any key beside them is left out.
fn read_host_bundles(extra: &[PathBuf]) -> Vec<u8> {
    let contents: Vec<_> = host_bundles(extra).iter().map(|file| read_or_empty(file)).collect();
    let distinct: BTreeSet<&[u8]> = contents.iter().flat_map(|content| certificate_blocks(content)).collect();
    distinct.into_iter().flat_map(|block| [block, b"\n"]).collect::<Vec<_>>().concat()
}

fn certificate_blocks(pem: &[u8]) -> impl Iterator<Item = &[u8]> {
    memmem::find_iter(pem, PEM_BEGIN).filter_map(|start| {
        let length = memmem::find(&pem[start..], PEM_END.as_bytes())? + PEM_END.len();
        pem.get(start..start + length)
    })
}

fn read_or_empty(path: &Path) -> Vec<u8> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() && metadata.len() <= MAX_FILE_SIZE => {
            std::fs::read(path).unwrap_or_default()
        }
        _ => Vec::new(),
    }
}

/// Returns the directories of `SSL_CERT_DIR`. They hold hundreds of files, so they are read only when a server has to be
/// verified. By then the sandbox may have run, so the directories that it can write to are left out.
fn certificate_directories(shares: &[Share]) -> Vec<PathBuf> {
    let is_writable = |path: &Path| {
        shares.iter().any(|share| share.access == Access::ReadWrite && path.starts_with(&share.source))
    };
    let listed = std::env::var_os("SSL_CERT_DIR").unwrap_or_default();
    std::env::split_paths(&listed)
        .filter(|path| path.is_absolute())
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| !is_writable(path))
        .collect()
}

/// Returns the system's key stores, and those of the Javas that `JAVA_HOME` and `PATH` name.
fn host_key_stores() -> Vec<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let java_homes = std::env::split_paths(&search_path)
        .map(|directory| directory.join("java"))
        .filter(|java| java.exists())
        .filter_map(|java| Some(java.canonicalize().ok()?.parent()?.parent()?.to_owned()))
        .chain(path_from_env("JAVA_HOME"));
    let mut stores: Vec<_> = key_store_paths(java_homes)
        .filter(|path| path.exists())
        .filter_map(|path| path.canonicalize().ok())
        .collect();
    stores.sort_unstable();
    stores.dedup();
    stores
}

/// Yields the paths at which these Javas, and then the system, may have a key store.
fn key_store_paths(java_homes: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
    java_homes
        .flat_map(|home| ["lib", "jre/lib"].map(|library| home.join(library).join("security/cacerts")))
        .chain(SYSTEM_KEY_STORES.map(PathBuf::from))
}
