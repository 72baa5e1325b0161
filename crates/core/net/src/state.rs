//! The state that the supervisor's thread shares with the tasks that serve connections, and the limits on those.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use gabion_audit::Event;
use gabion_policy::{Host, HostName, NetworkPolicy};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use crate::dns::{Question, Reply};
use crate::names::NameTable;
use crate::notice::Notice;
use crate::secret::{Keyring, Secret};
use crate::sync::lock;
use crate::tls::{Authority, Roots};

/// How many connections may be open at once, inbound and outbound together.
pub(crate) const MAX_CONNECTIONS: u32 = 2048;
/// How many of those may be intercepted.
const MAX_INTERCEPTED: usize = 512;
/// How many git pushes may have their lists of refs in memory at once.
const MAX_PUSHES: usize = 16;
/// How many HTTP/2 streams may be open, on all connections together. Each may have a window's worth in memory.
const MAX_STREAMS: usize = 1024;

/// The name under which a sandbox reaches Gabion itself. It is never looked up or dialled. Each of its open ports
/// is called a door.
pub const DOOR_HOST: &str = "gabion.internal";

/// The addresses that the tier has set up inside the sandbox.
pub struct GatewayAddresses {
    /// Where the workload sends its DNS questions.
    pub resolver: SocketAddr,
    /// The range of addresses that stand for names, as its first address and the length of its prefix.
    pub name_range: (Ipv4Addr, u8),
    /// The first of the addresses that stand for names when the user's rules are about that range.
    pub first_spare_name: Ipv4Addr,
    /// The ports of [`DOOR_HOST`] that are open.
    pub doors: Vec<u16>,
}

/// What the gateway needs in order to intercept connections.
#[derive(Default)]
pub struct InterceptKeys {
    /// The CA that programs inside the sandbox trust. Without one, TLS cannot be intercepted.
    pub authority: Option<Authority>,
    /// The CAs that the real servers are verified against.
    pub roots: Arc<Roots>,
    pub secrets: Vec<Secret>,
}

pub(crate) struct GatewayState {
    /// The current policy. Each open connection watches it for changes.
    pub policy: watch::Sender<Arc<NetworkPolicy>>,
    pub authority: Option<Authority>,
    pub roots: Arc<Roots>,
    pub keyring: Keyring,
    pub intercept_permits: Semaphore,
    pub push_permits: Semaphore,
    pub stream_permits: Arc<Semaphore>,
    connection_permits: Arc<Semaphore>,
    /// See [`Permits::upload`].
    pub upload_permits: Arc<Semaphore>,
    /// The destination of each connection that waits for the user to add a rule.
    pub waiting: Mutex<Vec<(Host, u16)>>,
    pub names: Mutex<NameTable>,
    /// The tasks that wait for sockets from the guest, by the ids of their requests.
    pub pending_sockets: Mutex<HashMap<u64, oneshot::Sender<Vec<OwnedFd>>>>,
    doors: Vec<u16>,
    on_notice: Box<dyn Fn(Notice) + Send + Sync>,
}

/// What a connection holds, so that it is counted.
pub(crate) struct Permits {
    /// It is held for as long as the connection is open.
    pub _connection: OwnedSemaphorePermit,
    /// It is held until all that the sandbox sent on the connection has been passed on. A gateway that is stopping
    /// waits briefly for these.
    pub upload: OwnedSemaphorePermit,
}

impl GatewayState {
    pub fn new(
        policy: NetworkPolicy,
        keys: InterceptKeys,
        addresses: GatewayAddresses,
        on_notice: Box<dyn Fn(Notice) + Send + Sync>,
    ) -> Self {
        let keyring = Keyring::new(keys.secrets);
        keyring.note_headers(&policy.headers);
        Self {
            policy: watch::Sender::new(Arc::new(policy)),
            authority: keys.authority,
            roots: keys.roots,
            keyring,
            intercept_permits: Semaphore::new(MAX_INTERCEPTED),
            push_permits: Semaphore::new(MAX_PUSHES),
            stream_permits: Arc::new(Semaphore::new(MAX_STREAMS)),
            connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
            upload_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)),
            waiting: Mutex::default(),
            names: Mutex::new(NameTable::new(addresses.name_range, addresses.first_spare_name)),
            pending_sockets: Mutex::default(),
            doors: addresses.doors,
            on_notice,
        }
    }

    pub fn policy(&self) -> Arc<NetworkPolicy> {
        self.policy.borrow().clone()
    }

    /// Sends a notice to the supervisor.
    pub fn notify(&self, notice: Notice) {
        (self.on_notice)(notice);
    }

    pub fn is_door(&self, host: &Host, port: u16) -> bool {
        self.doors.contains(&port) && host.to_string() == DOOR_HOST
    }

    /// Logs a DNS question and returns the reply. Returns `None` for a packet that is not a question.
    pub fn answer_dns(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let question = Question::parse(packet)?;
        let name = question.name();
        let is_loopback = name.as_ref().is_some_and(|name| self.means_own_loopback(name));
        let allowed = is_loopback || name.as_ref().is_some_and(|name| self.is_name_allowed(name));
        let host = name.as_ref().map_or_else(|| question.written(), ToString::to_string);
        self.notify(Notice::Record(Event::Dns { host, query: question.type_name(), allowed }));

        let address = match name {
            Some(_) if is_loopback => Some(Ipv4Addr::LOCALHOST),
            Some(name) => lock(&self.names).assign_address(&name, allowed, &self.policy()),
            None => None,
        };
        let reply = match address {
            Some(address) if question.wants_address() => Reply::Address(address),
            Some(_) if is_loopback && question.wants_ipv6_address() => {
                Reply::Ipv6Address(Ipv6Addr::LOCALHOST)
            }
            Some(_) => Reply::NoData,
            None => Reply::NoSuchName,
        };
        Some(question.reply(&reply))
    }

    /// A rule with a name such as `app.localhost` means a server on the host, so that name gets an address like any other.
    fn means_own_loopback(&self, name: &HostName) -> bool {
        name.is_localhost()
            && (name.as_str() == "localhost" || !self.policy().allows_by_name(&Host::Name(name.clone())))
    }

    fn is_name_allowed(&self, name: &HostName) -> bool {
        let host = Host::Name(name.clone());
        self.policy().allows_some_port_of(&host) || self.doors.iter().any(|port| self.is_door(&host, *port))
    }

    /// Returns the channel on which the sockets will arrive that the guest sends for the request `id`.
    pub fn expect_sockets(&self, id: u64) -> oneshot::Receiver<Vec<OwnedFd>> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.pending_sockets).insert(id, sender);
        receiver
    }

    /// Takes the permits for one more connection. Returns `None` if too many are open.
    pub fn acquire_permits(&self) -> Option<Permits> {
        let connection = self.connection_permits.clone().try_acquire_owned().ok()?;
        let upload = self.upload_permits.clone().try_acquire_owned().ok()?;
        Some(Permits { _connection: connection, upload })
    }
}
