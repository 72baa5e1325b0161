//! Records where the server of a state directory listens, and gives the variables that point a client at it.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gabion_base::{Context, Error, Result, digest, path_from_env, text};
use gabion_store::Store;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

/// How long to wait for a server to be started. Once it has been, it is waited for as long as it takes to get
/// ready.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const URL_VARIABLES: [&str; 3] = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"];

/// How to reach a running server. It is stored in the file `serve/address`.
#[derive(Serialize, Deserialize)]
pub struct Address {
    pub listen: SocketAddr,
    /// The server's domain, with its port.
    pub domain: String,
    /// The server's own CA, in PEM, unless it has the operator's certificate.
    pub authority: Option<String>,
}

/// How the SDKs reach the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// By plain HTTP, at one URL.
    Plain,
    /// By TLS, at names under the server's domain.
    Domain,
}

/// Environment variables by name. One with no value is to be unset.
pub type Variables = Vec<(&'static str, Option<String>)>;

/// Returns variables that point at a closed port, so that no SDK falls back to its vendor's cloud.
pub fn dead_end_variables() -> Variables {
    let urls = URL_VARIABLES.map(|name| (name, Some("http://127.0.0.1:1".to_owned())));
    let rest = [("E2B_DOMAIN", "gabion.localhost:1".to_owned()), ("E2B_API_KEY", format!("e2b_{:040}", 0))];
    urls.into_iter().chain(rest.map(|(name, value)| (name, Some(value)))).collect()
}

fn path(store: &Store) -> PathBuf {
    store.serve_path().join("address")
}

/// Opens, locks and empties the address file. The server holds the lock for as long as it runs.
pub(crate) fn lock_file(store: &Store) -> Result<File> {
    let file = File::options().append(true).create(true).open(path(store)).cannot_on("open", path(store))?;
    // `gabion env` holds the lock for an instant, and a server that was killed may not be gone yet.
    for _ in 0..100 {
        if flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            file.set_len(0).cannot_on("write", path(store))?;
            return Ok(file);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(Error::new(format!("a server is running on {} already", text::path(store.path())))
        .fix("use it with: eval \"$(gabion env)\", or set GABION_HOME to another directory"))
}

impl Address {
    pub(crate) fn publish(&self, mut file: &File) -> Result<()> {
        file.write_all(&serde_json::to_vec(self).cannot("describe the server")?)
            .cannot("write the server's address")
    }

    /// Waits until the server of this state directory accepts connections, and returns its address.
    pub fn wait_for(store: &Store) -> Result<Self> {
        let mut since = Instant::now();
        while since.elapsed() < START_TIMEOUT {
            // A server holds the lock from its start, and writes the address once it is ready.
            if let Ok(file) = File::open(path(store))
                && flock(&file, FlockOperation::NonBlockingLockShared).is_err()
            {
                let address = serde_json::from_reader::<_, Self>(std::io::BufReader::new(file));
                if let Ok(address) = address
                    && TcpStream::connect(address.reachable()).is_ok()
                {
                    return Ok(address);
                }
                since = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(Error::new(format!("no server is running on {}", text::path(store.path())))
            .fix("start one: gabion serve"))
    }

    /// Returns the address to connect to, which is loopback if the server listens on all addresses.
    fn reachable(&self) -> SocketAddr {
        match self.listen {
            SocketAddr::V4(all) if all.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, all.port()).into(),
            SocketAddr::V6(all) if all.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, all.port()).into(),
            one => one,
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.reachable())
    }

    /// Returns the variables that point the SDKs at this server. For the server's own CA it also writes a bundle.
    pub fn variables(&self, mode: Mode, token: String) -> Result<Variables> {
        let mut variables =
            URL_VARIABLES.map(|name| (name, (mode == Mode::Plain).then(|| self.url()))).to_vec();
        variables.extend([("E2B_DOMAIN", Some(self.domain.clone())), ("E2B_API_KEY", Some(token))]);
        // With E2B_DEBUG set, an SDK would make no sandbox, and run its commands on this machine's port 49983.
        if std::env::var_os("E2B_DEBUG").is_some() {
            variables.push(("E2B_DEBUG", None));
        }
        if let Some(authority) = &self.authority {
            let bundle = write_bundle(authority)?;
            let names = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];
            variables.extend(names.map(|name| (name, Some(bundle.clone()))));
        }
        Ok(variables)
    }
}

/// Writes a bundle of `authority` and all the CAs that the caller trusts now, and returns its path. The bundle is
/// not in the state directory, because a `gabion run` from the same shell could not show it to its sandbox there.
fn write_bundle(authority: &str) -> Result<String> {
    let cache = path_from_env("XDG_CACHE_HOME").or_else(|| Some(path_from_env("HOME")?.join(".cache")));
    let directory = cache.ok_or_else(|| Error::new("HOME is not set").fix("set HOME"))?.join("gabion");
    let trusted = String::from_utf8_lossy(&gabion_view::host_certificates().0).replace(authority, "");
    let bundle = trusted + authority;
    let path = directory.join(format!("bundle-{}.pem", &digest(bundle.as_bytes())[..16]));
    std::fs::create_dir_all(&directory).cannot_on("write", &path)?;
    gabion_store::write_once_world_readable(&path, bundle.as_bytes()).cannot_on("write", &path)?;
    Ok(path.to_string_lossy().into_owned())
}
