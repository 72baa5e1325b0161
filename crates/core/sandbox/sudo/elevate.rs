//! gVisor ignores the set-id bit, so there the guest runs this program again as root. `crates/core/guest/src/set_id.rs` is
//! the other end.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::ExitCode;
use std::sync::atomic::{AtomicI32, Ordering};

const SOL_SOCKET: c_int = 1;
const SCM_RIGHTS: c_int = 1;
/// These are SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGTERM and SIGWINCH.
const FORWARDED_SIGNALS: [c_int; 7] = [1, 2, 3, 10, 12, 15, 28];

/// This is the `struct msghdr` of sendmsg(2).
#[repr(C)]
struct Message<'a> {
    name: [usize; 2],
    parts: &'a IoSlice<'a>,
    part_count: usize,
    control: &'a Rights,
    control_size: usize,
    flags: usize,
}

/// This is the `struct cmsghdr` of cmsg(3), followed by its descriptors.
#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    descriptors: [c_int; 4],
}

unsafe extern "C" {
    safe fn geteuid() -> u32;
    safe fn umask(mask: u32) -> u32;
    fn sendmsg(socket: c_int, message: &Message<'_>, flags: c_int) -> isize;
    fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
    fn write(fd: c_int, byte: &u8, count: usize) -> isize;
}

static GUEST: AtomicI32 = AtomicI32::new(-1);

extern "C" fn pass_on(number: c_int) {
    // SAFETY: reads the one byte, and may be called in a handler.
    unsafe { write(GUEST.load(Ordering::Relaxed), &(number as u8), 1) };
}

/// Has the guest run this command line as root, and returns its exit status. Returns `None` if this process is root already,
/// or if no guest offers that.
pub fn through_guest() -> Option<ExitCode> {
    if geteuid() == 0 {
        return None;
    }
    let address = SocketAddr::from_abstract_name("gabion-set-id").ok()?;
    let mut guest = UnixStream::connect_addr(&address).ok()?;
    send_descriptors(&guest).ok()?;
    guest.read_exact(&mut [0; 4]).ok()?;
    let request = describe_process();
    let length = (request.len() as u32).to_le_bytes();
    guest.write_all(&[&length[..], &request].concat()).ok()?;

    GUEST.store(guest.as_raw_fd(), Ordering::Relaxed);
    for number in FORWARDED_SIGNALS {
        // SAFETY: the handler only writes.
        unsafe { signal(number, pass_on) };
    }
    let mut status = [1];
    let _ = guest.read_exact(&mut status);
    Some(status[0].into())
}

/// Sends a frame with an empty message, and with it the three standard streams and the working directory.
fn send_descriptors(guest: &UnixStream) -> io::Result<()> {
    let empty_frame = [0; 4];
    let directory = File::open(".").or_else(|_| File::open("/"))?;
    let rights = Rights {
        length: size_of::<Rights>(),
        level: SOL_SOCKET,
        kind: SCM_RIGHTS,
        descriptors: [0, 1, 2, directory.as_raw_fd()],
    };
    let message = Message {
        name: [0; 2],
        parts: &IoSlice::new(&empty_frame),
        part_count: 1,
        control: &rights,
        control_size: size_of::<Rights>(),
        flags: 0,
    };
    // SAFETY: both structs have the kernel's layout, and what they point to outlives the call.
    let sent = unsafe { sendmsg(guest.as_raw_fd(), &message, 0) };
    if sent == empty_frame.len() as isize { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Returns the process's id, its umask, the number of its arguments, the arguments and the environment. A zero ends each.
fn describe_process() -> Vec<u8> {
    // The mask can be read only by setting it, and a command that is run here after all must still have it.
    let mask = umask(0);
    umask(mask);
    let mut request = format!("{}\0{mask}\0{}\0", std::process::id(), std::env::args_os().len()).into_bytes();
    for argument in std::env::args_os() {
        request.extend([argument.as_bytes(), b"\0"].concat());
    }
    for (name, value) in std::env::vars_os() {
        request.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
    }
    request
}
