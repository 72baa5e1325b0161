//! The ceiling: the most that the operator lets any sandbox have, of network access, cores, memory, disk and time.

use std::net::SocketAddr;
use std::time::Duration;

use gabion_base::{Error, Result};
use gabion_engine::EXTENSIONS;
use gabion_engine::served;
use gabion_http::{Failure, Outcome};
use gabion_policy::image::Registry;
use gabion_policy::units::{MIB, show_duration};
use gabion_policy::{Host, Key, NetworkPolicy, Settings};
use gabion_store::Store;
use serde::{Deserialize, Serialize};

const DEFAULT_MAX_LIFETIME: Duration = Duration::from_secs(86_400);
/// The least memory that a client may ask for, in MiB.
const MIN_MEMORY_MB: u64 = 16;

pub struct Ceiling {
    /// The flags that every sandbox starts with. Their presets have been expanded, so that a start need not do it.
    pub flags: Vec<(String, String)>,
    pub network: NetworkPolicy,
    pub settings: Settings,
    pub cpu_count: u64,
    pub memory_mb: u64,
    /// The limit on a sandbox's disk, in bytes.
    pub disk: u64,
    /// The longest timeout that a client may ask for, or `None` for no limit.
    pub max_lifetime: Option<Duration>,
    /// The registries from which builds may pull images.
    pub pulls_from: Vec<Registry>,
}

/// The cores and memory that a request or a template asks for.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpu_count: Option<u64>,
    pub memory_mb: Option<u64>,
}

/// The cores and memory that a [`Size`] comes to under the ceiling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GrantedSize {
    pub cpu_count: u64,
    pub memory_mb: u64,
}

impl Size {
    /// Takes from `other` what this size leaves open.
    pub fn or(self, other: Self) -> Self {
        Self { cpu_count: self.cpu_count.or(other.cpu_count), memory_mb: self.memory_mb.or(other.memory_mb) }
    }

    /// Refuses a size that is over a template's maximum.
    pub fn check_within(self, max_size: Self) -> Outcome<()> {
        let fields = [
            ("cpuCount", self.cpu_count, max_size.cpu_count),
            ("memoryMB", self.memory_mb, max_size.memory_mb),
        ];
        for (name, asked, max) in fields {
            if let Some(asked) = asked
                && let Some(max) = max
                && asked > max
            {
                return Err(Failure::invalid(format!(
                    "{name} {asked} is over the template's maximum of {max}"
                )));
            }
        }
        Ok(())
    }
}

/// Returns a flag in the form in which a sandbox's record holds it.
pub fn flag(key: Key, value: impl ToString) -> (String, String) {
    (key.name().to_owned(), value.to_string())
}

impl Ceiling {
    pub fn runs_linux_programs(&self) -> bool {
        self.settings.isolation.unwrap_or_default().capabilities().linux_programs
    }

    pub fn new(store: &Store, given: &[(Key, String)], pulls_from: &[String]) -> Result<Self> {
        let given: Vec<_> = given.iter().map(|(key, value)| flag(*key, value)).collect();
        let (settings, network) = served::ceiling(store, EXTENSIONS, &given)?;
        let defaults = served::default_limits(store, &settings);
        let is_kept = |(name, _): &(String, String)| {
            ![Key::Allow, Key::Deny, Key::Timeout, Key::Image].iter().any(|key| key.name() == name)
        };
        let allowed = network
            .allow
            .iter()
            .map(ToString::to_string)
            .chain(network.allow_requests.iter().map(ToString::to_string));
        let mut flags: Vec<_> = given.into_iter().filter(is_kept).collect();
        flags.extend(allowed.map(|rule| flag(Key::Allow, rule)));
        flags.extend(network.denials().into_iter().map(|rule| flag(Key::Deny, rule)));
        Ok(Self {
            flags,
            network,
            cpu_count: settings.cpus.or(defaults.cpus).unwrap_or_default().div_ceil(1000),
            memory_mb: settings.memory.or(defaults.memory).unwrap_or_default() / MIB,
            disk: settings.disk.or(defaults.disk).unwrap_or_default(),
            max_lifetime: Some(settings.timeout.unwrap_or(DEFAULT_MAX_LIFETIME))
                .filter(|lifetime| !lifetime.is_zero()),
            pulls_from: pulls_from.iter().map(|name| Registry::parse(name)).collect::<Result<_>>()?,
            settings,
        })
    }

    /// Fails if the network rules would let a sandbox reach the server, which listens at `listen`.
    pub fn check_apart_from(&self, listen: SocketAddr) -> Result<()> {
        let network = &self.network;
        let port = listen.port();
        let allows_server = |rule: &gabion_policy::Rule| match rule.host() {
            Some(Host::Address(address)) => {
                rule.ports().contains(&port)
                    && (address == listen.ip() || gabion_net::is_own_address(address))
            }
            _ => false,
        };
        let loopback = std::net::IpAddr::from(std::net::Ipv4Addr::LOCALHOST);
        if network.loopback_ports().iter().any(|(_, known)| *known == port)
            || network.allow.iter().any(allows_server)
            || network.decide_address(&loopback.into(), port, loopback, true).is_ok()
        {
            return Err(Error::new(format!(
                "the rules would let sandboxes reach the server's own port, {port}"
            ))
            .fix("leave that rule out, or give --listen another port"));
        }
        Ok(())
    }

    /// Refuses a size that is too small, or is over the ceiling.
    pub fn check_size(&self, Size { cpu_count, memory_mb }: Size) -> Outcome<()> {
        let fields = [
            ("cpuCount", cpu_count, 1, self.cpu_count, "--cpus"),
            ("memoryMB", memory_mb, MIN_MEMORY_MB, self.memory_mb, "--memory"),
        ];
        for (name, asked, min, max, flag) in fields {
            let Some(asked) = asked else { continue };
            if asked < min {
                return Err(Failure::invalid(format!("{name} must be at least {min}")));
            }
            if asked > max {
                return Err(Failure::invalid(format!(
                    "{name} {asked} is over this server's ceiling of {max}; ask for less, or the operator can raise it: gabion serve {flag}"
                )));
            }
        }
        Ok(())
    }

    /// Returns how long a sandbox may live. A time that the client asks for is refused if it is over the ceiling,
    /// whereas the default is cut down to it.
    pub fn lifetime(&self, asked_seconds: Option<u64>, default_seconds: u64) -> Outcome<Duration> {
        let max = self.max_lifetime.unwrap_or(Duration::MAX);
        let Some(asked) = asked_seconds.map(Duration::from_secs) else {
            return Ok(Duration::from_secs(default_seconds).min(max));
        };
        if asked > max {
            return Err(Failure::invalid(format!(
                "the timeout is over this server's ceiling of {}; ask for less, or the operator can raise it: gabion serve --timeout",
                show_duration(max)
            )));
        }
        Ok(asked)
    }

    /// Cuts `size` down to the ceiling, which also supplies what `size` leaves open.
    pub fn granted(&self, size: Size) -> GrantedSize {
        GrantedSize {
            cpu_count: size.cpu_count.unwrap_or(u64::MAX).min(self.cpu_count),
            memory_mb: size.memory_mb.unwrap_or(u64::MAX).min(self.memory_mb),
        }
    }

    /// Returns the flags for a sandbox of this size.
    pub fn flags_for(&self, size: Size) -> Vec<(String, String)> {
        let mut flags = self.flags.clone();
        if let Some(count) = size.cpu_count
            && count < self.cpu_count
        {
            flags.push(flag(Key::Cpus, count));
        }
        if size.memory_mb.is_some() {
            flags.push(flag(Key::Memory, format!("{}MiB", self.granted(size).memory_mb)));
        }
        flags
    }
}
