//! One connection from the sandbox, from the workload's `connect` to its end.
//!
//! The workload's call waits for a verdict. Once that lets it succeed, the guest sends the far end of the workload's
//! socket, which is called `inside` here. The gateway's own connection to the server is called `outside`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_audit::Event;
use gabion_base::Error;
use gabion_policy::{Destination, Host, NetworkPolicy, Refusal};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::dial::{self, DialError, Upstream};
use crate::inspect::{Inspector, Violation};
use crate::intercept::Interceptor;
use crate::notice::{Blocked, Notice};
use crate::relay;
use crate::state::{GatewayState, Permits};
use crate::sync::lock;
use crate::verdict::{PolicyChanges, is_host_port, wait_for_decision, wait_for_revocation};

/// How long `connect` waits for the real outcome. After that it succeeds, and a failure shows as a reset.
const BLOCKING_GRACE: Duration = Duration::from_secs(2);
/// The same for a non-blocking socket. It is short, because the workload's event loop stands still meanwhile.
const NON_BLOCKING_GRACE: Duration = Duration::from_millis(20);
/// How many different names may be asked for on one connection to an address.
const MAX_ALIASES: usize = 64;

/// Why a connection that was open has ended.
enum CloseReason {
    /// One of its ends closed it.
    Closed,
    /// A new policy forbids it, for this reason.
    Revoked(String),
    /// The workload sent something that is not allowed.
    Violated(Violation),
}

struct DialOutcome {
    upstream: Result<Upstream, DialError>,
    /// The workload's connection, if dialling took so long that it was accepted in the meantime.
    accepted_early: Option<TcpStream>,
}

/// A connection that the workload has asked for. If it is dropped before it has been logged, it is logged as failed.
pub(crate) struct Outbound {
    state: Arc<GatewayState>,
    /// The guest's id for the `connect` call.
    id: u64,
    pid: u32,
    pub host: Host,
    pub port: u16,
    has_sent_verdict: bool,
    is_logged: bool,
}

impl Outbound {
    pub fn new(state: Arc<GatewayState>, id: u64, pid: u32, host: Host, port: u16) -> Self {
        Self { state, id, pid, host, port, has_sent_verdict: false, is_logged: false }
    }

    /// Dials the destination, and passes data both ways until the connection ends.
    pub async fn serve(mut self, blocking: bool, permits: Permits) {
        let state = self.state.clone();
        // Subscribing before the decision means that no later change of policy is missed.
        let changes = state.policy.subscribe();
        let DialOutcome { upstream, accepted_early } = self.dial(blocking).await;
        let upstream = match upstream {
            Ok(upstream) => upstream,
            Err(error) => {
                self.report_dial_error(error);
                reset_if_accepted(&accepted_early);
                return;
            }
        };

        let destination = self.destination(&upstream);
        let mut intercept_permit = None;
        if state.policy().reads_requests(&destination) {
            let Ok(permit) = state.intercept_permits.try_acquire() else {
                self.fail(Errno::NOBUFS, "too many connections are open whose requests are read".to_owned());
                reset_if_accepted(&accepted_early);
                return;
            };
            intercept_permit = Some(permit);
        }

        self.log(&self.host.clone(), true, destination.address, None);
        state.notify(Notice::Reached(self.host.clone()));
        let inside = if self.has_sent_verdict { accepted_early } else { self.accept().await };
        let Some(inside) = inside else { return };

        let reason = if intercept_permit.is_some() {
            // A request whose client has gone is not worth waiting for when the gateway stops.
            drop(permits.upload);
            self.intercept(inside, upstream, &destination, changes).await
        } else {
            self.relay(inside, upstream, &destination, changes, permits.upload).await
        };
        self.report_close(reason, &destination);
    }

    /// Waits for the policy's decision, and connects. If that takes long, the workload's call succeeds meanwhile.
    async fn dial(&mut self, blocking: bool) -> DialOutcome {
        let state = self.state.clone();
        let host = self.host.clone();
        let port = self.port;
        let mut dialling = std::pin::pin!(async {
            let policy = wait_for_decision(&state, &host, port).await.map_err(DialError::Refused)?;
            if is_host_port(&policy, &host, port) {
                dial::dial_host_port(&policy, port).await
            } else {
                dial::dial(&policy, &host, port).await
            }
        });
        let grace = if blocking || is_host_port(&state.policy(), &host, port) {
            BLOCKING_GRACE
        } else {
            NON_BLOCKING_GRACE
        };
        match tokio::time::timeout(grace, &mut dialling).await {
            Ok(upstream) => DialOutcome { upstream, accepted_early: None },
            Err(_) => {
                let (accepted_early, upstream) = tokio::join!(self.accept(), dialling);
                DialOutcome { upstream, accepted_early }
            }
        }
    }

    /// Returns where the connection really goes, which is what rules on requests are matched against.
    fn destination(&self, upstream: &Upstream) -> Destination {
        // Every address of the sandbox's loopback leads to the same port of the host.
        let host = if is_host_port(&self.state.policy(), &self.host, self.port) {
            IpAddr::from(Ipv4Addr::LOCALHOST).into()
        } else {
            self.host.clone()
        };
        Destination { host, port: self.port, address: upstream.address }
    }

    /// Lets the workload's call succeed, and returns the far end of its socket.
    async fn accept(&mut self) -> Option<TcpStream> {
        let sockets = self.state.expect_sockets(self.id);
        self.send_verdict(None);
        into_async_stream(sockets.await.ok()?.pop()?)
    }

    /// Serves the connection request by request.
    async fn intercept(
        &self,
        inside: TcpStream,
        upstream: Upstream,
        destination: &Destination,
        changes: PolicyChanges,
    ) -> CloseReason {
        let interceptor =
            Interceptor::new(self.state.clone(), self.pid, destination.clone(), upstream.forwarding);
        let objection = |policy: &NetworkPolicy| interceptor.objection(policy);
        tokio::select! {
            biased;
            reason = wait_for_revocation(changes, destination, objection) => CloseReason::Revoked(reason),
            served = Box::pin(interceptor.clone().serve(inside, upstream.stream)) => match served {
                Ok(()) => CloseReason::Closed,
                Err(violation) => CloseReason::Violated(violation),
            },
        }
    }

    /// Copies the connection both ways, and checks only the host names in it.
    async fn relay(
        &self,
        mut inside: TcpStream,
        upstream: Upstream,
        destination: &Destination,
        changes: PolicyChanges,
        upload_permit: OwnedSemaphorePermit,
    ) -> CloseReason {
        let mut outside = upstream.stream;
        let names = NameCheck { state: &self.state, destination, aliases: Mutex::default() };
        let admit_name = |name: &Host| names.admit(name);
        let objection = |policy: &NetworkPolicy| names.objection(policy);
        let inspector = if destination.host.is_loopback() {
            Inspector::opaque()
        } else {
            Inspector::new(destination.port, upstream.forwarding, &admit_name)
        };
        tokio::select! {
            biased;
            reason = wait_for_revocation(changes, destination, objection) => {
                relay::reset(&inside);
                relay::reset(&outside);
                CloseReason::Revoked(reason)
            }
            relayed = relay::relay(&mut inside, &mut outside, inspector, upload_permit) => match relayed {
                Ok(()) => CloseReason::Closed,
                Err(violation) => CloseReason::Violated(violation),
            },
        }
    }

    /// Hands a connection to [`crate::DOOR_HOST`] over to the supervisor.
    pub async fn serve_door(mut self, _permits: Permits) -> Option<()> {
        // What the workload asks for there is logged, and not the connection.
        self.is_logged = true;
        let socket = self.accept().await?.into_std().ok()?;
        let _ = socket.set_nodelay(true);
        self.state.notify(Notice::Door(self.port, socket.into()));
        Some(())
    }

    /// Answers DNS over TCP, where each message follows its length in two bytes (RFC 1035, section 4.2.2).
    pub async fn serve_dns(mut self, permits: Permits) -> Option<()> {
        // The questions are logged, and not the connection.
        self.is_logged = true;
        drop(permits.upload);
        let mut stream = self.accept().await?;
        loop {
            let length = stream.read_u16().await.ok()?;
            let mut packet = vec![0; length.into()];
            stream.read_exact(&mut packet).await.ok()?;
            let reply = self.state.answer_dns(&packet)?;
            let framed = [&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat();
            stream.write_all(&framed).await.ok()?;
        }
    }

    fn report_dial_error(&mut self, error: DialError) {
        match error {
            DialError::Refused(refusal) => self.refuse(&refusal),
            DialError::Unreachable(errno, reason) => {
                // A script may well be waiting for a server on the host to come up, which is no cause for a warning.
                if !self.host.is_loopback() {
                    let error = Error::new(reason.clone()).at(self.host.with_port(self.port));
                    self.state.notify(Notice::Trouble(error));
                }
                self.fail(errno, reason);
            }
        }
    }

    fn report_close(&mut self, reason: CloseReason, destination: &Destination) {
        match reason {
            CloseReason::Closed => {}
            CloseReason::Revoked(reason) => {
                self.block(self.host.clone(), format!("it was closed, as {reason}"), None);
            }
            CloseReason::Violated(Violation::OtherHost(other)) => {
                self.block(other, format!("it was asked for on a connection to {}", destination.host), None);
            }
            CloseReason::Violated(Violation::Malformed(what)) => {
                self.block(self.host.clone(), what.to_owned(), None);
            }
        }
    }

    /// Reports that the policy refuses the connection.
    pub fn refuse(&mut self, refusal: &Refusal) {
        let remedy = self.state.policy().remedy(refusal, &self.host, self.port);
        self.block(self.host.clone(), refusal.to_string(), remedy);
    }

    /// Logs the connection as blocked, tells the user, and fails the workload's call if that is still waiting.
    fn block(&mut self, host: Host, reason: String, remedy: Option<String>) {
        self.log(&host, false, None, Some(reason));
        self.state.notify(Notice::Blocked(Blocked { host, port: self.port, request: None, remedy }));
        // Clients try again after `ECONNREFUSED`, but not after `EACCES`.
        self.send_verdict(Some(Errno::ACCESS));
    }

    /// Reports that the connection was allowed, but could not be made.
    pub fn fail(&mut self, errno: Errno, reason: String) {
        self.log(&self.host.clone(), true, None, Some(reason));
        self.send_verdict(Some(errno));
    }

    fn log(&mut self, host: &Host, allowed: bool, address: Option<IpAddr>, reason: Option<String>) {
        self.state.notify(Notice::Record(Event::Connect {
            pid: Some(self.pid),
            host: host.to_string(),
            port: self.port,
            allowed,
            inbound: false,
            address: address.map(|address| address.to_string()),
            reason,
        }));
        self.is_logged = true;
    }

    /// Lets the workload's `connect` return, with an error if there is a `refusal`. Only the first verdict is sent.
    fn send_verdict(&mut self, refusal: Option<Errno>) {
        if self.has_sent_verdict {
            return;
        }
        self.has_sent_verdict = true;
        self.state.notify(Notice::Verdict { id: self.id, refusal: refusal.map(Errno::raw_os_error) });
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        if !self.is_logged {
            self.fail(Errno::CONNABORTED, "the sandbox ended first".to_owned());
        }
    }
}

/// Decides which host names may appear in the TLS hello or the HTTP requests of a relayed connection.
///
/// On a connection to a name, only that name may. On a connection to an address that the user allowed, so may any
/// name that the user also allowed, which is then called an alias.
struct NameCheck<'a> {
    state: &'a GatewayState,
    destination: &'a Destination,
    aliases: Mutex<BTreeSet<Host>>,
}

impl NameCheck<'_> {
    /// Returns whether the name may appear, and remembers it if it is an alias.
    fn admit(&self, name: &Host) -> bool {
        if *name == self.destination.host {
            return true;
        }
        if !matches!(self.destination.host, Host::Address(_)) {
            return false;
        }
        let mut aliases = lock(&self.aliases);
        if !self.may_be_alias(&self.state.policy(), name) {
            return false;
        }
        aliases.insert(name.clone());
        aliases.len() <= MAX_ALIASES
    }

    /// A host whose requests have to be read cannot be an alias, since nothing reads them on this connection.
    fn may_be_alias(&self, policy: &NetworkPolicy, name: &Host) -> bool {
        policy.decide(name, self.destination.port).is_ok()
            && !policy.reads_requests(&Destination { host: name.clone(), ..self.destination.clone() })
    }

    /// Returns why the connection may not go on being relayed under a new policy.
    fn objection(&self, policy: &NetworkPolicy) -> Option<String> {
        let may_go_on = !policy.reads_requests(self.destination)
            && lock(&self.aliases).iter().all(|alias| self.may_be_alias(policy, alias));
        if may_go_on { None } else { Some("a new rule covers what goes over it".to_owned()) }
    }
}

/// A workload whose `connect` has already succeeded learns of a failure by a reset.
fn reset_if_accepted(inside: &Option<TcpStream>) {
    if let Some(inside) = inside {
        relay::reset(inside);
    }
}

fn into_async_stream(socket: OwnedFd) -> Option<TcpStream> {
    rustix::io::ioctl_fionbio(&socket, true).ok()?;
    TcpStream::from_std(socket.into()).ok()
}
