//! One connection from the sandbox, from the workload's `connect` to its end.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gabion_audit::Event;
use gabion_policy::{Destination, Host, NetworkPolicy, Refusal};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::dial::{self, Failure, Upstream};
use crate::gateway::{Blocked, Notice, Permits, Shared, lock};
use crate::inspect::{Inspector, Violation};
use crate::open::Link;
use crate::relay;
use crate::verdict::{self, Changes, decide, is_host_port, is_worth_asking, revocation};

/// How long `connect` waits for the real outcome. After that it succeeds, and a failure shows as a reset.
const BLOCKING_GRACE: Duration = Duration::from_secs(2);
/// An event loop stands still for this long.
const NON_BLOCKING_GRACE: Duration = Duration::from_millis(20);

/// The names that may be asked for on one connection to an address.
const MOST_ALIASES: usize = 64;

enum Ending {
    Closed,
    /// The policy has changed.
    Revoked(String),
    Violated(Violation),
}

pub(crate) struct Outbound {
    shared: Arc<Shared>,
    id: u64,
    pid: u32,
    host: Host,
    port: u16,
    answered: bool,
    recorded: bool,
}

impl Outbound {
    pub fn new(shared: Arc<Shared>, id: u64, pid: u32, host: Host, port: u16) -> Self {
        Self { shared, id, pid, host, port, answered: false, recorded: false }
    }

    /// Refuses the connection if it is not, unless it may wait for a rule.
    pub fn is_allowed(&mut self) -> bool {
        let policy = self.shared.policy();
        let refusal =
            decide(&policy, &self.host, self.port).err().filter(|refusal| !is_worth_asking(&policy, refusal));
        refusal.map(|refusal| self.refuse(&refusal)).is_none()
    }

    fn record(&mut self, host: &Host, allowed: bool, address: Option<IpAddr>, reason: Option<String>) {
        let (pid, host, port, address) =
            (Some(self.pid), host.to_string(), self.port, address.map(|ip| ip.to_string()));
        (self.shared.notify)(Notice::Record(Event::Connect {
            pid,
            host,
            port,
            allowed,
            inbound: false,
            address,
            reason,
        }));
        self.recorded = true;
    }

    fn answer(&mut self, refusal: Option<Errno>) {
        if !std::mem::replace(&mut self.answered, true) {
            (self.shared.notify)(Notice::Verdict { id: self.id, refusal: refusal.map(Errno::raw_os_error) });
        }
    }

    fn block(&mut self, host: Host, reason: String, remedy: Option<String>) {
        self.record(&host, false, None, Some(reason));
        (self.shared.notify)(Notice::Blocked(Blocked { host, port: self.port, request: None, remedy }));
        // Unlike a refused connection, clients do not take this for something worth retrying.
        self.answer(Some(Errno::ACCESS));
    }

    fn refuse(&mut self, refusal: &Refusal) {
        self.block(
            self.host.clone(),
            refusal.to_string(),
            self.shared.policy().remedy(refusal, &self.host, self.port),
        );
    }

    pub fn fail(&mut self, errno: Errno, reason: String) {
        self.record(&self.host.clone(), true, None, Some(reason));
        self.answer(Some(errno));
    }

    /// Lets the workload's call succeed, and returns the far end of its socket.
    async fn accept(&mut self) -> Option<TcpStream> {
        let delivery = self.shared.expect(self.id);
        self.answer(None);
        adopt(delivery.await.ok()?.pop()?)
    }

    pub async fn carry(mut self, blocking: bool, permits: Permits) {
        let (shared, host, port) = (self.shared.clone(), self.host.clone(), self.port);
        let changes = shared.policy.subscribe();
        let mut dialling = std::pin::pin!(async {
            let policy = verdict::until_decided(&shared, &host, port).await.map_err(Failure::Refused)?;
            if is_host_port(&policy, &host, port) {
                dial::host_port(&policy, port).await
            } else {
                dial::dial(&policy, &host, port).await
            }
        });
        let grace = if blocking || is_host_port(&shared.policy(), &host, port) {
            BLOCKING_GRACE
        } else {
            NON_BLOCKING_GRACE
        };
        let (early, dialled) = match tokio::time::timeout(grace, &mut dialling).await {
            Ok(dialled) => (None, dialled),
            Err(_) => tokio::join!(self.accept(), dialling),
        };
        let upstream = match dialled {
            Ok(upstream) => upstream,
            Err(failure) => {
                match failure {
                    Failure::Refused(refusal) => self.refuse(&refusal),
                    Failure::Unreachable(errno, reason) => {
                        let trouble = gabion_base::Error::new(reason.clone()).at(host.with_port(port));
                        // A script may well be waiting for a server of the host's to come up.
                        (!host.is_loopback()).then(|| (shared.notify)(Notice::Trouble(trouble)));
                        self.fail(errno, reason);
                    }
                }
                return early.iter().for_each(relay::reset);
            }
        };
        // All of the sandbox's loopback leads to the one port of the host's.
        let host = if is_host_port(&shared.policy(), &host, port) {
            IpAddr::from(Ipv4Addr::LOCALHOST).into()
        } else {
            host.clone()
        };
        let to = Destination { host, port, address: upstream.address };
        let turn = shared.policy().reads_requests(&to).then(|| shared.opened.try_acquire());
        if matches!(turn, Some(Err(_))) {
            self.fail(Errno::NOBUFS, "too many connections are open whose requests are read".to_owned());
            return early.iter().for_each(relay::reset);
        }
        self.record(&self.host.clone(), true, to.address, None);
        (shared.notify)(Notice::Reached(self.host.clone()));
        let Some(inside) = (if self.answered { early } else { self.accept().await }) else { return };
        let ending = if turn.is_some() {
            // A request whose client has gone is not worth waiting for.
            drop(permits.upload);
            self.read_requests(inside, upstream, &to, changes).await
        } else {
            self.pass_on(inside, upstream, &to, changes, permits.upload).await
        };
        match ending {
            Ending::Closed => {}
            Ending::Revoked(reason) => {
                self.block(self.host.clone(), format!("it was closed, as {reason}"), None)
            }
            Ending::Violated(Violation::Names(named)) => {
                self.block(named, format!("it was asked for on a connection to {}", to.host), None)
            }
            Ending::Violated(Violation::Malformed(what)) => {
                self.block(self.host.clone(), what.to_owned(), None)
            }
        }
    }

    async fn read_requests(
        &self,
        inside: TcpStream,
        upstream: Upstream,
        to: &Destination,
        changes: Changes,
    ) -> Ending {
        let link = Link::new(self.shared.clone(), self.pid, to.clone(), upstream.forwarding);
        tokio::select! {
            biased;
            reason = revocation(changes, to, |policy| link.objection(policy)) => Ending::Revoked(reason),
            served = Box::pin(link.clone().serve(inside, upstream.stream)) => served.map_or_else(Ending::Violated, |()| Ending::Closed),
        }
    }

    async fn pass_on(
        &self,
        mut inside: TcpStream,
        Upstream { stream: mut outside, forwarding, .. }: Upstream,
        to: &Destination,
        changes: Changes,
        upload: OwnedSemaphorePermit,
    ) -> Ending {
        // Behind an address that the user allowed, any name that the user also allowed will do.
        let aliases = Mutex::new(BTreeSet::new());
        let may_pass = |policy: &NetworkPolicy, named: &Host| {
            policy.decide(named, to.port).is_ok()
                && !policy.reads_requests(&Destination { host: named.clone(), ..to.clone() })
        };
        let agrees = |named: &Host| {
            let is_alias = || {
                let mut aliases = lock(&aliases);
                may_pass(&self.shared.policy(), named)
                    && (aliases.insert(named.clone()), aliases.len() <= MOST_ALIASES).1
            };
            *named == to.host || (matches!(to.host, Host::Address(_)) && is_alias())
        };
        let objection = |policy: &NetworkPolicy| {
            let is_fine =
                !policy.reads_requests(to) && lock(&aliases).iter().all(|named| may_pass(policy, named));
            (!is_fine).then(|| "a new rule covers what goes over it".to_owned())
        };
        let inspector = if to.host.is_loopback() {
            Inspector::opaque()
        } else {
            Inspector::new(to.port, forwarding, &agrees)
        };
        let mut ending = Ending::Closed;
        let refuse = |violation| ending = Ending::Violated(violation);
        tokio::select! {
            biased;
            reason = revocation(changes, to, objection) => {
                [&inside, &outside].into_iter().for_each(relay::reset);
                Ending::Revoked(reason)
            }
            () = relay::relay(&mut inside, &mut outside, inspector, upload, refuse) => ending,
        }
    }

    pub fn is_for_door(&self) -> bool {
        self.shared.is_door(&self.host, self.port)
    }

    /// What is asked for there is recorded, and not the connection.
    pub async fn open_door(mut self, _permits: Permits) -> Option<()> {
        self.recorded = true;
        let socket = self.accept().await?.into_std().ok()?;
        let _ = socket.set_nodelay(true);
        (self.shared.notify)(Notice::Door(self.port, socket.into()));
        Some(())
    }

    /// DNS over TCP: each message follows its length.
    pub async fn serve_dns(mut self, permits: Permits) -> Option<()> {
        self.recorded = true;
        drop(permits.upload);
        let mut stream = self.accept().await?;
        loop {
            let mut packet = vec![0; stream.read_u16().await.ok()?.into()];
            stream.read_exact(&mut packet).await.ok()?;
            let reply = self.shared.answer_dns(&packet)?;
            stream.write_all(&[&(reply.len() as u16).to_be_bytes(), reply.as_slice()].concat()).await.ok()?;
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        if !self.recorded {
            self.fail(Errno::CONNABORTED, "the sandbox ended first".to_owned());
        }
    }
}

fn adopt(socket: OwnedFd) -> Option<TcpStream> {
    rustix::io::ioctl_fionbio(&socket, true).ok()?;
    TcpStream::from_std(socket.into()).ok()
}
