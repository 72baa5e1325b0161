//! One connection from the sandbox, from the workload's `connect` to its end.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use gabion_audit::Event;
use gabion_policy::{Host, Refusal};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::dial::{self, Failure, Upstream};
use crate::gateway::{Notice, Permits, Shared};
use crate::inspect::{Inspector, Violation};
use crate::relay;

/// How long `connect` waits for the real outcome. After that it succeeds, and a failure shows as a reset.
const BLOCKING_GRACE: Duration = Duration::from_secs(2);
/// An event loop stands still for this long.
const NON_BLOCKING_GRACE: Duration = Duration::from_millis(20);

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

    fn is_host_port(&self) -> bool {
        matches!(self.host, Host::Address(ip) if ip.is_loopback())
            && self.shared.policy.host_ports.contains(&self.port)
    }

    /// Refuses the connection if it is not.
    pub fn is_allowed(&mut self) -> bool {
        let refusal = self.shared.policy.decide(&self.host, self.port).err().filter(|_| !self.is_host_port());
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
        (self.shared.notify)(Notice::Blocked { host, port: self.port, remedy });
        // Unlike a refused connection, clients do not take this for something worth retrying.
        self.answer(Some(Errno::ACCESS));
    }

    fn refuse(&mut self, refusal: &Refusal) {
        self.block(self.host.clone(), refusal.to_string(), refusal.remedy(&self.host, self.port));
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
        let (shared, host, port, is_host_port) =
            (self.shared.clone(), self.host.clone(), self.port, self.is_host_port());
        let mut dialling = std::pin::pin!(async {
            if is_host_port {
                dial::host_port(&shared.policy, port).await
            } else {
                dial::dial(&shared.policy, &host, port).await
            }
        });
        let grace = if blocking || is_host_port { BLOCKING_GRACE } else { NON_BLOCKING_GRACE };
        let (early, dialled) = match tokio::time::timeout(grace, &mut dialling).await {
            Ok(dialled) => (None, dialled),
            Err(_) => tokio::join!(self.accept(), dialling),
        };
        let Upstream { stream, address, forwarding } = match dialled {
            Ok(upstream) => upstream,
            Err(failure) => {
                match failure {
                    Failure::Refused(refusal) => self.refuse(&refusal),
                    Failure::Unreachable(errno, reason) => self.fail(errno, reason),
                }
                return early.iter().for_each(relay::reset);
            }
        };
        self.record(&host, true, address, None);
        (shared.notify)(Notice::Reached(host.clone()));
        let Some(inside) = (if self.answered { early } else { self.accept().await }) else { return };

        // Behind an address that the user allowed, any name that the user also allowed will do.
        let agrees = |named: &Host| {
            *named == host || (matches!(host, Host::Address(_)) && shared.policy.decide(named, port).is_ok())
        };
        let inspector = if matches!(host, Host::Address(ip) if ip.is_loopback()) {
            Inspector::opaque()
        } else {
            Inspector::new(port, forwarding, &agrees)
        };
        let refuse = |violation: Violation| match violation {
            Violation::Names(named) => {
                self.block(named, format!("it was asked for on a connection to {host}"), None)
            }
            Violation::Malformed(what) => self.block(host.clone(), what.to_owned(), None),
        };
        relay::relay(inside, stream, inspector, permits.upload, refuse).await;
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
