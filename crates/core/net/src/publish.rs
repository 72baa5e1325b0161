//! Published ports (`-p`): ports of the sandbox that are offered on the host's loopback.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use gabion_audit::Event;
use gabion_base::{Context, Result};
use gabion_policy::Publish;
use tokio::net::{TcpSocket, TcpStream};

use crate::inspect::Inspector;
use crate::notice::Notice;
use crate::relay;
use crate::state::GatewayState;

/// The guest sends its sockets in this order.
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A listener on the host, whose connections go to a port inside the sandbox.
pub struct PublishedPort {
    listener: TcpListener,
    /// The port inside the sandbox.
    port: u16,
}

impl PublishedPort {
    /// Listens on the host's IPv4 loopback, and also on its IPv6 loopback if the host can.
    pub fn listen(publish: Publish) -> Result<Vec<Self>> {
        let Publish { host_port, port } = publish;
        let ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port));
        let ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, host_port));
        let listener = ipv4
            .cannot(&format!("publish on port {host_port}"))
            .map_err(|error| error.fix(format!("choose another port of the host: -p HOSTPORT:{port}")))?;
        let mut published = vec![Self { listener, port }];
        if let Ok(listener) = ipv6 {
            published.push(Self { listener, port });
        }
        Ok(published)
    }

    pub(crate) async fn serve(self, state: Arc<GatewayState>) -> std::io::Result<()> {
        self.listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    tokio::spawn(serve_client(state.clone(), client, self.port));
                }
                // Most likely the process is out of descriptors.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }
}

/// Connects a client on the host to the server inside the sandbox.
async fn serve_client(state: Arc<GatewayState>, mut client: TcpStream, port: u16) {
    let Some(permits) = state.acquire_permits() else {
        relay::reset(&client);
        return;
    };
    let server = connect_to_server(&state, port).await;
    let reason = if server.is_none() { Some("nothing listens on it inside".to_owned()) } else { None };
    state.notify(Notice::Record(Event::Connect {
        pid: None,
        host: "localhost".to_owned(),
        port,
        allowed: true,
        inbound: true,
        address: None,
        reason,
    }));
    match server {
        Some(mut server) => {
            // An opaque inspector finds no violations.
            let _ = relay::relay(&mut server, &mut client, Inspector::opaque(), permits.upload).await;
        }
        None => relay::reset(&client),
    }
}

/// Asks the guest for sockets inside the sandbox, and tries the port on each loopback address in turn.
async fn connect_to_server(state: &GatewayState, port: u16) -> Option<TcpStream> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let sockets = state.expect_sockets(id);
    state.notify(Notice::NeedSockets { id, port });
    for (socket, address) in sockets.await.ok()?.into_iter().zip(LOOPBACK) {
        if let Ok(stream) = connect_inside(socket, (address, port).into()).await {
            return Some(stream);
        }
    }
    None
}

/// Connects a socket that the guest gave out to an address inside the sandbox.
///
/// A socket from the relay of a tier with another kernel is connected already, and is used as it is.
pub async fn connect_inside(socket: OwnedFd, address: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = std::net::TcpStream::from(socket);
    if socket.peer_addr().is_ok() {
        socket.set_nonblocking(true)?;
        TcpStream::from_std(socket)
    } else {
        TcpSocket::from_std_stream(socket).connect(address).await
    }
}
