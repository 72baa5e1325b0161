//! The gateway beside direct loopback: bulk transfer, and requests with a secret on an open connection.
#![allow(clippy::unwrap_used, clippy::panic)]

mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};
use support::*;

const GIBIBYTE: usize = 1 << 30;
const REQUESTS: usize = 2000;
const KEY: &str = "made-up-key-of-the-usual-length-0123456789abcdefghijklmnopqrstuvwxyz";

fn main() {
    match std::env::args().collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[1..] {
        ["client", scheme, port] => {
            println!("{}", request_median(scheme == "https", port.parse().unwrap()).as_nanos())
        }
        _ => Bench::run_parts(&[("bulk", bulk), ("requests", requests)]),
    }
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

#[expect(deprecated, reason = "it is the one that Gabion is built with")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Returns the ports of a plain server and of one with TLS.
fn serve(directory: &Path) -> [u16; 2] {
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=CA:FALSE -keyout server.key -out server.crt";
    run(Command::new("openssl")
        .args(new.split_whitespace())
        .current_dir(directory)
        .stderr(std::process::Stdio::null()));
    let chain = vec![CertificateDer::from_pem_file(directory.join("server.crt")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(directory.join("server.key")).unwrap();
    let tls = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    [None, Some(Arc::new(tls.with_no_client_auth().with_single_cert(chain, key).unwrap()))].map(|tls| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                stream.set_nodelay(true).unwrap();
                let _ = match tls.clone() {
                    Some(tls) => {
                        answer(Box::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream)))
                    }
                    None => answer(Box::new(stream)),
                };
            }
        });
        port
    })
}

fn read_head(stream: &mut impl BufRead) -> std::io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

fn answer(stream: Box<dyn Stream>) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let block: Vec<u8> =
        (0..1_u32 << 18).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    loop {
        let head = read_head(&mut stream)?;
        if head.starts_with("GET /bulk") {
            write!(stream.get_mut(), "HTTP/1.1 200 OK\r\nContent-Length: {GIBIBYTE}\r\n\r\n")?;
            (0..GIBIBYTE / block.len()).try_for_each(|_| stream.get_mut().write_all(&block))?;
        } else {
            let status = if head.contains(KEY) { 200 } else { 401 };
            stream
                .get_mut()
                .write_all(format!("HTTP/1.1 {status} OK\r\nContent-Length: 2\r\n\r\n{{}}").as_bytes())?;
        }
        stream.get_mut().flush()?;
    }
}

/// Runs inside and outside.
fn request_median(has_tls: bool, port: u16) -> Duration {
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(
        CertificateDer::pem_file_iter(std::env::var("SSL_CERT_FILE").unwrap()).unwrap().flatten(),
    );
    let tls = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    let tls = ClientConnection::new(
        Arc::new(tls.with_root_certificates(roots).with_no_client_auth()),
        "127.0.0.1".try_into().unwrap(),
    );
    let stream: Box<dyn Stream> =
        if has_tls { Box::new(StreamOwned::new(tls.unwrap(), socket)) } else { Box::new(socket) };
    let (mut stream, key) = (BufReader::new(stream), std::env::var("KEY").unwrap());
    let request = format!(
        "GET /v1/models HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAccept: */*\r\nAuthorization: Bearer {key}\r\n\r\n"
    );
    let mut exchange = || {
        let began = Instant::now();
        stream.get_mut().write_all(request.as_bytes()).and_then(|()| stream.get_mut().flush()).unwrap();
        assert!(read_head(&mut stream).unwrap().starts_with("HTTP/1.1 200"));
        stream.read_exact(&mut [0; 2]).unwrap();
        began.elapsed()
    };
    let mut samples: Vec<Duration> = (0..REQUESTS).map(|_| exchange()).collect();
    *samples.select_nth_unstable(REQUESTS / 2).1
}

/// The client directly, and then in a sandbox with each of `flags`. It prints its own time, so no start is counted.
fn compare<const N: usize>(
    bench: &Bench,
    project: &Path,
    client: &[&str],
    flags: [String; N],
    unit: f64,
) -> Vec<Duration> {
    let mut direct = Command::new(client[0]);
    direct.args(&client[1..]);
    let inside = flags.map(|flags| {
        let mut gabion = bench.command(project, &format!("run -q {flags} --"));
        gabion.args(client);
        gabion
    });
    let mut commands: Vec<_> =
        std::iter::once(direct).chain(inside).map(|command| (command, Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (command, samples) in &mut commands {
            let output = command
                .env("KEY", KEY)
                .env("SSL_CERT_FILE", project.join("server.crt"))
                .env("CURL_CA_BUNDLE", project.join("server.crt"))
                .output()
                .unwrap();
            assert!(output.status.success(), "{command:?}: {output:?}");
            samples.push(Duration::from_secs_f64(
                String::from_utf8_lossy(&output.stdout).trim().parse::<f64>().unwrap() * unit,
            ));
        }
    }
    commands.iter_mut().map(|(_, samples)| *samples.select_nth_unstable(ROUNDS / 2).1).collect()
}

fn bulk(bench: &Bench) {
    let project = bench.project("bulk");
    println!("\n1 GiB to curl: the median throughput, and its ratio to direct");
    for (scheme, port) in ["http", "https"].into_iter().zip(serve(&project)) {
        let url = format!("{scheme}://127.0.0.1:{port}/bulk");
        let client = ["curl", "-sSf", "--noproxy", "*", "-o", "/dev/null", "-w", "%{time_total}", &url];
        let times = compare(
            bench,
            &project,
            &client,
            [format!("--host-port {port}"), format!("--secret KEY@127.0.0.1:{port}")],
            1.0,
        );
        for (name, time) in ["direct", "passed on", "read, for a secret"].iter().zip(&times) {
            println!(
                "  {scheme:6} {name:20} {:6.0} MiB/s  {:5.2}",
                1024.0 / time.as_secs_f64(),
                times[0].div_duration_f64(*time)
            );
        }
    }
}

fn requests(bench: &Bench) {
    let (project, program) =
        (bench.project("requests"), std::env::current_exe().unwrap().display().to_string());
    println!("\nA request on an open connection: the median, and its ratio to direct");
    for (scheme, port) in ["http", "https"].into_iter().zip(serve(&project)) {
        let flags = [format!("--mount {program} --secret KEY@127.0.0.1:{port}")];
        let times = compare(bench, &project, &[&program, "client", scheme, &port.to_string()], flags, 1e-9);
        for (name, time) in ["direct", "with a secret"].iter().zip(&times) {
            println!(
                "  {scheme:6} {name:20} {:6.1} us  {:5.2}",
                time.as_secs_f64() * 1e6,
                time.div_duration_f64(times[0])
            );
        }
    }
}
