//! `-p`: ports of the sandbox, offered on the host's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gabion_audit::Event;
use gabion_base::{Context, Result};
use gabion_policy::Publish;
use tokio::net::{TcpSocket, TcpStream};

use crate::gateway::{Notice, Shared};
use crate::inspect::Inspector;
use crate::relay;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub struct Published {
    listener: TcpListener,
    port: u16,
}

impl Published {
    /// Listens on IPv4, and on IPv6 if the host can.
    pub fn listen(Publish { host_port, port }: Publish) -> Result<Vec<Self>> {
        let [four, six] = LOOPBACK.map(|address| TcpListener::bind((address, host_port)));
        let four = four
            .cannot(&format!("publish on port {host_port}"))
            .map_err(|error| error.fix(format!("choose another port of the host: -p HOSTPORT:{port}")))?;
        Ok([Some(four), six.ok()].into_iter().flatten().map(|listener| Self { listener, port }).collect())
    }

    pub(crate) async fn serve(self, shared: Arc<Shared>) -> std::io::Result<()> {
        self.listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        loop {
            match listener.accept().await {
                Ok((visitor, _)) => drop(tokio::spawn(carry(shared.clone(), visitor, self.port))),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

async fn carry(shared: Arc<Shared>, mut visitor: TcpStream, port: u16) {
    let Some(permits) = shared.admit() else { return relay::reset(&visitor) };
    let server = reach(&shared, port).await;
    let reason = server.is_none().then(|| "nothing listens on it inside".to_owned());
    let host = "localhost".to_owned();
    (shared.notify)(Notice::Record(Event::Connect {
        pid: None,
        host,
        port,
        allowed: true,
        inbound: true,
        address: None,
        reason,
    }));
    match server {
        Some(mut server) => {
            relay::relay(&mut server, &mut visitor, Inspector::opaque(), permits.upload, drop).await
        }
        None => relay::reset(&visitor),
    }
}

/// With a socket that the guest gave out. One from another kernel's relay is connected already.
pub async fn connect_inside(socket: OwnedFd, address: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = std::net::TcpStream::from(socket);
    match socket.peer_addr() {
        Ok(_) => socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket)),
        Err(_) => TcpSocket::from_std_stream(socket).connect(address).await,
    }
}

async fn reach(shared: &Shared, port: u16) -> Option<TcpStream> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let id = NEXT.fetch_add(1, Ordering::Relaxed);
    let delivery = shared.expect(id);
    (shared.notify)(Notice::NeedSockets { id, port });
    for (socket, address) in delivery.await.ok()?.into_iter().zip(LOOPBACK) {
        if let Ok(stream) = connect_inside(socket, (address, port).into()).await {
            return Some(stream);
        }
    }
    None
}
