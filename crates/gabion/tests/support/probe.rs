//! A static program that tries one thing and says how it went. Every hog is bounded by its argument.
#![allow(unsafe_code, clippy::unwrap_used, clippy::panic)]

use std::ffi::{CString, c_long};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn prctl(option: i32, ...) -> i32;
    fn unshare(flags: i32) -> i32;
    fn socket(family: i32, kind: i32, protocol: i32) -> i32;
    fn clock() -> c_long;
    fn alarm(seconds: u32) -> u32;
    fn inotify_init() -> i32;
    fn inotify_add_watch(fd: i32, path: *const std::ffi::c_char, mask: u32) -> i32;
    fn timer_create(clock: i32, event: *const [i32; 16], timer: *mut usize) -> i32;
    fn timer_settime(timer: usize, flags: i32, new: *const [i64; 4], old: usize) -> i32;
}

const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if let Err(error) = attempt(&arguments) {
        println!("failed: {error}");
        std::process::exit(1);
    }
}

fn attempt(arguments: &[&str]) -> io::Result<()> {
    let number = |text: &str| text.parse::<usize>().unwrap();
    match *arguments {
        ["nothing", ..] => Ok(()),
        ["spawn", count] => (0..number(count)).try_for_each(|index| {
            Command::new("probe").args(["nothing", &index.to_string()]).status().map(drop)
        }),
        ["syscall", call, ref rest @ ..] => raw(number(call), rest),
        ["without", call, program, ref rest @ ..] => {
            forbid(number(call)).and_then(|()| Err(Command::new(program).args(rest).exec()))
        }
        ["contained", program, ref rest @ ..] => {
            contain().and_then(|()| Err(Command::new(program).args(rest).exec()))
        }
        ["apart", ref rest @ ..] => std::thread::scope(|scope| scope.spawn(|| apart(rest)).join().unwrap()),
        ["rename", from, to] => std::fs::rename(from, to),
        ["talk", address, ref words @ ..] => talk(address, words),
        ["greeting", address] => {
            let mut line = String::new();
            io::BufRead::read_line(&mut io::BufReader::new(TcpStream::connect(address)?), &mut line)?;
            print!("{line}");
            Ok(())
        }
        ["pour", address, mebibytes] => {
            TcpStream::connect(address)?.write_all(&vec![0; number(mebibytes) << 20])
        }
        ["udp", address] => UdpSocket::bind("0.0.0.0:0")?.send_to(b"datagram", address).map(drop),
        ["source", address] => {
            let socket = UdpSocket::bind("0.0.0.0:0")?;
            socket.connect(address)?;
            println!("{}", socket.local_addr()?.ip());
            socket.send(b"datagram").map(drop)
        }
        ["resolve", name] => {
            println!("{}", (name, 0).to_socket_addrs()?.next().unwrap().ip());
            Ok(())
        }
        ["peer", address] => {
            println!("{}", TcpStream::connect(address)?.peer_addr()?.ip());
            Ok(())
        }
        ["ping", host] => ping(host),
        ["bind", address] => TcpListener::bind(address).map(drop),
        ["listen", address] => TcpListener::bind(address)?.accept()?.0.read(&mut [0; 64]).map(drop),
        ["serve", address] => {
            let listener = TcpListener::bind(address)?;
            println!("listening");
            listener.accept()?.0.write_all(b"from inside")
        }
        ["unix", path] => UnixStream::connect(path).map(drop),
        ["unix-pair", path] => {
            UnixListener::bind(path).and_then(|_listener| UnixStream::connect(path).map(drop))
        }
        ["memory", mebibytes] => {
            std::hint::black_box(vec![1_u8; number(mebibytes) << 20]);
            Ok(())
        }
        ["hold", mebibytes] => {
            let _held = std::hint::black_box(vec![1_u8; number(mebibytes) << 20]);
            attempt(&["wait"])
        }
        ["forks", count] => {
            let started =
                (0..number(count)).map_while(|_| Command::new("probe").arg("wait").spawn().ok()).count();
            println!("{started}");
            Ok(())
        }
        ["wait", ..] => {
            std::thread::sleep(Duration::from_secs(120));
            Ok(())
        }
        ["spin", milliseconds] => {
            // SAFETY: takes no argument.
            let (began, used) = (Instant::now(), || unsafe { clock() } as u128);
            let before = used();
            while used() - before < 1000 * number(milliseconds) as u128 {}
            println!("{}", 100 * (used() - before) / began.elapsed().as_micros());
            Ok(())
        }
        ["unlinked", count, mebibytes] => {
            let mut held = Vec::new();
            for _ in 0..number(count) {
                let mut file = std::fs::File::create("/tmp/held")?;
                std::fs::remove_file("/tmp/held")?;
                file.write_all(&vec![1; number(mebibytes) << 20])?;
                held.push(file);
            }
            attempt(&["wait"])
        }
        ["tick", path] => tick(path),
        ["watch", directory, name] => watch(directory, name),
        _ => panic!("unknown probe {arguments:?}"),
    }
}

/// Sends an echo request as `ping` does without privilege, and waits for the reply.
fn ping(host: &str) -> io::Result<()> {
    const DATAGRAMS: i32 = 2;
    let address = format!("{host}:0").to_socket_addrs()?.next().unwrap();
    let (family, protocol, echo_request) = if address.is_ipv4() { (2, 1, 8) } else { (10, 58, 128) };
    // SAFETY: takes only numbers, and nothing else owns the new descriptor.
    let socket = unsafe {
        let fd = socket(family, DATAGRAMS, protocol);
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        <UdpSocket as std::os::fd::FromRawFd>::from_raw_fd(fd)
    };
    socket.set_read_timeout(PATIENCE)?;
    socket.send_to(&[echo_request, 0, 0, 0, 0, 0, 0, 1], address)?;
    socket.recv(&mut [0; 64]).map(drop)
}

/// Adds to a file from a second thread for two minutes, with a timer that would undo a SIGSTOP.
fn tick(path: &str) -> io::Result<()> {
    const SIGCONT: i32 = 18;
    let (mut event, mut timer, every) = ([0; 16], 0, [0, 20_000_000, 0, 20_000_000]);
    event[2] = SIGCONT;
    // SAFETY: the arrays have the layouts of `sigevent` and `itimerspec`, and outlive the calls.
    if unsafe { timer_create(1, &event, &mut timer) != 0 || timer_settime(timer, 0, &every, 0) != 0 } {
        return Err(io::Error::last_os_error());
    }
    let mut file = std::fs::File::create(path)?;
    let pause = || std::thread::sleep(Duration::from_millis(10));
    std::thread::spawn(move || (0..12_000).try_for_each(|_| file.write_all(b".").map(|()| pause())))
        .join()
        .unwrap()
}

/// Prints a line once it is watching, and waits for up to a minute until the file has been written or replaced.
fn watch(directory: &str, name: &str) -> io::Result<()> {
    const WRITTEN_OR_REPLACED: u32 = 0x2 | 0x80 | 0x100;
    let directory = CString::new(directory)?;
    // SAFETY: the path outlives the call, and nothing else owns the new descriptor.
    let mut events = unsafe {
        let fd = inotify_init();
        if fd < 0 || inotify_add_watch(fd, directory.as_ptr(), WRITTEN_OR_REPLACED) < 0 {
            return Err(io::Error::last_os_error());
        }
        alarm(60);
        <std::fs::File as std::os::fd::FromRawFd>::from_raw_fd(fd)
    };
    println!("watching");
    let mut buffer = [0; 4096];
    loop {
        let length = events.read(&mut buffer)?;
        if buffer[..length].windows(name.len()).any(|part| part == name.as_bytes()) {
            return Ok(());
        }
    }
}

/// Gives this thread descriptors of its own first.
fn apart(arguments: &[&str]) -> io::Result<()> {
    const CLONE_FILES: i32 = 0x400;
    // SAFETY: the other thread only waits for this one.
    if unsafe { unshare(CLONE_FILES) } == 0 { attempt(arguments) } else { Err(io::Error::last_os_error()) }
}

/// Arguments are numbers, or else strings.
fn raw(call: usize, arguments: &[&str]) -> io::Result<()> {
    let mut values: [c_long; 6] = [0; 6];
    for (value, text) in values.iter_mut().zip(arguments) {
        *value = text.parse().unwrap_or_else(|_| CString::new(*text).unwrap().into_raw() as c_long);
    }
    let [a, b, c, d, e, f] = values;
    // SAFETY: the tests pass only null pointers and strings, and this process exits right afterwards.
    if unsafe { syscall(call as c_long, a, b, c, d, e, f) } < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

fn instruction(code: u64, if_not: u64, value: u64) -> u64 {
    code | if_not << 24 | value << 32
}

fn failing(call: u64, errno: u64) -> [u64; 2] {
    [instruction(0x15, 1, call), instruction(6, 0, 0x5_0000 | errno)]
}

/// Makes one system call look missing from here on.
fn forbid(call: usize) -> io::Result<()> {
    filter(&failing(call as u64, 38))
}

/// As in a stock Docker container on x86-64: no `unshare`, `setns`, `mount` or `clone3`, and no namespace from `clone`.
fn contain() -> io::Result<()> {
    let refused = [failing(272, 1), failing(308, 1), failing(165, 1), failing(435, 38)].concat();
    let of_clone = [
        instruction(0x15, 3, 56),
        instruction(0x20, 0, 16),
        instruction(0x45, 1, 0x7e02_0000),
        instruction(6, 0, 0x5_0001),
    ];
    filter(&[&refused[..], &of_clone].concat())
}

/// `checks` start with the call's number loaded. What they let pass is allowed.
fn filter(checks: &[u64]) -> io::Result<()> {
    let program = [&[instruction(0x20, 0, 0)], checks, &[instruction(6, 0, 0x7fff_0000)]].concat();
    let header = [program.len(), program.as_ptr() as usize];
    // SAFETY: no new privileges, and then a filter whose header and program outlive the call.
    let failed = unsafe {
        prctl(38, 1_usize, 0_usize, 0_usize, 0_usize) < 0 || prctl(22, 2_usize, header.as_ptr()) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Sends the words, with `|` for CRLF, and prints all that comes back.
fn talk(address: &str, words: &[&str]) -> io::Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(PATIENCE)?;
    stream.write_all(words.join(" ").replace('|', "\r\n").as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    io::stdout().write_all(&answer)
}
