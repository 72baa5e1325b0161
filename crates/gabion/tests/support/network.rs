//! A network for one test: the machine that Gabion runs on, joined to an upstream host that has a resolver
//! and servers. Neither has a route to anywhere else.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use super::{World, give_up_privileges, in_own_namespaces};

/// Addresses of the upstream host: one that counts as public, and one that is private.
pub const PUBLIC: &str = "203.0.113.2";
pub const PRIVATE: &str = "10.99.0.2";
/// The address of the machine that Gabion runs on.
pub const OWN: &str = "203.0.113.1";

#[derive(Clone, Default)]
pub struct Upstream {
    /// What it has seen, a line for each question, datagram and request.
    seen: Arc<Mutex<Vec<String>>>,
}

impl Upstream {
    /// `None` in the outer run of the test.
    pub fn start() -> Option<(World, Self)> {
        in_own_namespaces().then_some(())?;
        let (world, upstream) = (World::new(), Self::default());
        world.write("~/resolv.conf", format!("nameserver {PUBLIC}\n"));
        world
            .host(&format!(
                "mount -t tmpfs tmpfs /mnt; touch /mnt/upstream; unshare --net=/mnt/upstream true
                ip link set lo up; ip link add near type veth peer name far netns /mnt/upstream
                ip address add {OWN}/24 dev near; ip address add 10.99.0.1/24 dev near; ip link set near up
                nsenter --net=/mnt/upstream sh -ec 'ip address add {PUBLIC}/24 dev far; ip address add {PRIVATE}/24 dev far
                    ip link set far up; ip link set lo up; echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start'
                mount --bind ~/resolv.conf /etc/resolv.conf"
            ))
            .ok();
        give_up_privileges();
        upstream.serve_datagrams();
        upstream.serve(80, |upstream, stream| upstream.answer_http(stream));
        Some((world, upstream))
    }

    /// Runs `action` on the upstream host.
    pub fn there<T: Send>(action: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            rustix::thread::move_into_link_name_space(
                std::fs::File::open("/mnt/upstream").unwrap().as_fd(),
                None,
            )
            .unwrap();
            action()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn note(&self, line: impl Into<String>) {
        self.seen.lock().unwrap().push(line.into());
    }

    pub fn saw(&self, words: &str) -> bool {
        self.seen.lock().unwrap().iter().any(|line| line.contains(words))
    }

    pub fn saw_ignoring_case(&self, words: &str) -> bool {
        self.seen.lock().unwrap().iter().any(|line| line.to_lowercase().contains(&words.to_lowercase()))
    }

    pub fn count(&self, words: &str) -> usize {
        self.seen.lock().unwrap().iter().filter(|line| line.contains(words)).count()
    }

    pub fn forget(&self) {
        self.seen.lock().unwrap().clear();
    }

    pub fn serve(&self, port: u16, answer: impl Fn(&Self, TcpStream) + Clone + Send + 'static) {
        let (listener, upstream) =
            (Self::there(|| TcpListener::bind(("0.0.0.0", port)).unwrap()), self.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (upstream, answer) = (upstream.clone(), answer.clone());
                upstream.note(format!("connection to {port}"));
                std::thread::spawn(move || answer(&upstream, stream));
            }
        });
    }

    /// Answers each request with the host that it names.
    pub fn answer_http(&self, mut stream: TcpStream) {
        let mut reader = BufReader::new(stream.try_clone().unwrap());
        while let Some(head) = read_head(&mut reader) {
            let host =
                head.lines().find_map(|line| line.to_lowercase().strip_prefix("host: ").map(str::to_owned));
            let body = format!("hello from {}", host.unwrap_or_default());
            self.note(head);
            let _ = write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    }

    fn serve_datagrams(&self) {
        for port in [53, 9999] {
            let (socket, upstream) = (Self::there(|| UdpSocket::bind((PUBLIC, port)).unwrap()), self.clone());
            std::thread::spawn(move || {
                let mut packet = [0; 512];
                while let Ok((length, from)) = socket.recv_from(&mut packet) {
                    upstream.note(String::from_utf8_lossy(&packet[..length]));
                    answer_dns(&packet[..length]).map(|reply| socket.send_to(&reply, from));
                }
            });
        }
    }

    /// Serves HTTPS on 443 for these names, under a CA whose certificate is at `~/ca.crt`.
    pub fn serve_tls(&self, world: &World, names: &[&str]) -> Server {
        let names = names.iter().map(|name| format!("DNS:{name}")).collect::<Vec<_>>().join(",");
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        world
            .host(&format!(
                "cd ..; {new} -subj /CN=Authority -keyout ca.key -out ca.crt
                {new} -subj /CN=server -addext subjectAltName={names} -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt"
            ))
            .ok();
        let mut server = world.command("openssl");
        server
            .args("s_server -quiet -www -accept 443 -cert ../tls.crt -key ../tls.key".split(' '))
            .stderr(std::process::Stdio::null());
        let server = Server(Self::there(|| server.spawn().unwrap()));
        super::wait_until("the TLS server listens", || TcpStream::connect((PUBLIC, 443)).is_ok());
        server
    }
}

pub struct Server(std::process::Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn read_head(reader: &mut BufReader<impl Read>) -> Option<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|length| *length > 0)?;
    }
    Some(head)
}

/// The first label of a name chooses its address.
fn answer_dns(packet: &[u8]) -> Option<Vec<u8>> {
    let name = packet.get(12..)?.split(|byte| *byte == 0).next()?;
    let address = match name.get(1..=usize::from(*name.first()?))? {
        b"private" => Some(PRIVATE),
        b"own" => Some(OWN),
        b"loopback" => Some("127.0.0.1"),
        b"unknown" => None,
        _ => Some(PUBLIC),
    };
    let mut reply = packet.get(..12 + name.len() + 5)?.to_vec();
    let answer = address
        .filter(|_| reply.ends_with(&[0, 1, 0, 1]))
        .map(|address| address.parse::<Ipv4Addr>().unwrap());
    reply[2..12].copy_from_slice(&[
        0x85,
        if address.is_some() { 0x80 } else { 0x83 },
        0,
        1,
        0,
        answer.is_some().into(),
        0,
        0,
        0,
        0,
    ]);
    reply.extend(
        answer
            .iter()
            .flat_map(|address| [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4].into_iter().chain(address.octets())),
    );
    Some(reply)
}

/// A server on the loopback of the machine that Gabion runs on. Returns its port.
pub fn serve_locally(address: &str) -> u16 {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|mut stream| drop(stream.write_all(b"from the host\n")))
    });
    port
}
