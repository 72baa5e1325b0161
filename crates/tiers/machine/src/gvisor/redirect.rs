//! Catches the workload's TCP connections in gVisor's own network stack, which has no call that a process could wait in.
//!
//! Every address is a local one there, and a NAT rule redirects all addresses but loopback's and the sandbox's own to one
//! listener. A connection is therefore open before it is judged, and a refusal is a reset. Only loopback is involved,
//! because gVisor can save no other kind of connection.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use gabion_base::channel::PollSource;
use gabion_guest::protocol::{FromGuest, HostPort, ToGuest};
use gabion_jail::network::RESOLVER;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketType, ipproto};

use super::nat;
use crate::connections::{Connections, reset};
use crate::tunnel::{Overruns, Platform};
use crate::wire::{FromTunnel, ToTunnel, WakeInfo, Wire};

/// The listener that connections are redirected to. Its port is below the range that the stack hands out, and has no
/// known use.
const REDIRECT_TARGET: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 4);
const MAX_WAITING: usize = 4096;

/// The tunnel's platform on gVisor.
#[derive(Default)]
pub struct Redirect {
    listeners: BTreeMap<SocketAddr, TcpListener>,
    /// The accepted connections that wait for a verdict, by id.
    waiting: BTreeMap<u64, TcpStream>,
    last_id: u64,
}

impl Redirect {
    /// Listens on the host's ports, the redirect's target and the resolver's address, and closes any other listener.
    fn listen(&mut self, host_ports: &[HostPort]) {
        let mut wanted: Vec<SocketAddr> = Vec::new();
        for &(address, port) in host_ports {
            match address {
                Some(address) => wanted.push((address, port).into()),
                None => {
                    wanted.push((Ipv4Addr::LOCALHOST, port).into());
                    wanted.push((Ipv6Addr::LOCALHOST, port).into());
                }
            }
        }
        wanted.push(REDIRECT_TARGET.into());
        wanted.push(RESOLVER.into());
        self.listeners.retain(|address, _| wanted.contains(address));
        for address in wanted {
            if let Ok(listener) = TcpListener::bind(address)
                && listener.set_nonblocking(true).is_ok()
                && net::listen(&listener, MAX_WAITING as i32).is_ok()
            {
                self.listeners.insert(address, listener);
            }
        }
    }
}

impl Platform for Redirect {
    fn sources(&self) -> Vec<PollSource<'_>> {
        self.listeners.values().map(|listener| Some((listener.as_fd(), PollFlags::IN))).collect()
    }

    fn handle_ready(&mut self, ready: &[PollFlags], wire: &mut Wire) -> io::Result<()> {
        for ((local_address, listener), ready) in self.listeners.iter().zip(ready) {
            if ready.is_empty() {
                continue;
            }
            for socket in listener.incoming().take(MAX_WAITING).map_while(Result::ok) {
                let address = if *local_address == REDIRECT_TARGET.into() {
                    net::sockopt::ip_original_dst(&socket).ok().map(Into::into)
                } else {
                    Some(*local_address)
                };
                if self.waiting.len() >= MAX_WAITING {
                    reset(socket);
                    continue;
                }
                let Some(address) = address else {
                    reset(socket);
                    continue;
                };
                self.last_id += 1;
                self.waiting.insert(self.last_id, socket);
                // The relay fills in the process from the trace points.
                wire.queue(&FromTunnel::Guest(FromGuest::Connect {
                    id: self.last_id,
                    pid: 0,
                    address,
                    blocking: true,
                }))?;
            }
        }
        Ok(())
    }

    fn intercept(
        &mut self,
        message: ToTunnel,
        wire: &mut Wire,
        connections: &mut Connections,
    ) -> io::Result<Option<ToTunnel>> {
        match &message {
            ToTunnel::Guest(ToGuest::Begin { host_ports, .. } | ToGuest::HostPorts(host_ports)) => {
                self.listen(host_ports)
            }
            &ToTunnel::Guest(ToGuest::Verdict { id, refusal }) => {
                match self.waiting.remove(&id) {
                    Some(socket) if refusal.is_none() => {
                        let succeeded = connections.add(id, socket).is_ok();
                        wire.queue(&FromTunnel::Guest(FromGuest::Connected { id, succeeded }))?;
                    }
                    Some(socket) => reset(socket),
                    None => {}
                }
                return Ok(None);
            }
            _ => {}
        }
        Ok(Some(message))
    }

    fn awaits_verdict(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn overruns(&self) -> Overruns {
        Overruns::default()
    }

    fn freeze(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// gVisor's clock and random bytes are the host's, so there is work only when the relay is new.
    fn wake(&mut self, wake_info: &WakeInfo) -> io::Result<()> {
        if !wake_info.is_copy {
            return Ok(());
        }
        rustix::system::sethostname(wake_info.name.as_bytes())?;
        for socket in std::mem::take(&mut self.waiting).into_values() {
            reset(socket);
        }
        let socket = net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW))?;
        gabion_jail::sys::replace_firewall_table(socket.as_fd(), &nat::redirect_table(REDIRECT_TARGET.1))
    }
}
