//! gVisor ignores the set-id bit, so there the guest runs this program again as root. `crates/core/guest/src/set_id.rs` is
//! the other end.

use std::ffi::{OsString, c_int};
use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::ExitCode;
use std::sync::atomic::{AtomicI32, Ordering};

/// `struct msghdr`.
#[repr(C)]
struct Message<'a> {
    name: [usize; 2],
    parts: &'a IoSlice<'a>,
    part_count: usize,
    control: &'a Rights,
    control_size: usize,
    flags: usize,
}

/// `struct cmsghdr`, and its descriptors.
#[repr(C)]
struct Rights(usize, [c_int; 2], [c_int; 4]);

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

/// `None` where there is no need, or no such guest.
pub fn through_guest() -> Option<ExitCode> {
    (geteuid() != 0).then_some(())?;
    let mut guest = UnixStream::connect_addr(&SocketAddr::from_abstract_name("gabion-set-id").ok()?).ok()?;
    // The mask can be read only by setting it, and a command that is run here after all must still have it.
    let mask = umask(0);
    umask(mask);
    let numbers = [std::process::id(), mask, std::env::args_os().len() as u32];
    let variables = std::env::vars_os().map(|(name, value)| [name, "=".into(), value].into_iter().collect());
    let words =
        numbers.map(|number| OsString::from(number.to_string())).into_iter().chain(std::env::args_os());
    let request: Vec<u8> =
        words.chain(variables).flat_map(|word| [word.as_bytes(), b"\0"].concat()).collect();
    // A frame that holds an empty message, and then the request.
    let (empty, directory) = ([0; 4], std::fs::File::open(".").or_else(|_| std::fs::File::open("/")).ok()?);
    let rights = Rights(size_of::<Rights>(), [1, 1], [0, 1, 2, directory.as_raw_fd()]);
    let (parts, control_size) = (&IoSlice::new(&empty), size_of::<Rights>());
    let message = Message { name: [0; 2], parts, part_count: 1, control: &rights, control_size, flags: 0 };
    // SAFETY: both structs have the kernel's layout, and what they point to outlives the call.
    (unsafe { sendmsg(guest.as_raw_fd(), &message, 0) } == 4).then_some(())?;
    guest.read_exact(&mut [0; 4]).ok()?;
    std::io::Write::write_all(&mut guest, &[&(request.len() as u32).to_le_bytes()[..], &request].concat())
        .ok()?;
    GUEST.store(guest.as_raw_fd(), Ordering::Relaxed);
    // HUP, INT, QUIT, USR1, USR2, TERM and WINCH.
    for number in [1, 2, 3, 10, 12, 15, 28] {
        // SAFETY: the handler only writes.
        unsafe { signal(number, pass_on) };
    }
    let mut status = [1];
    let _ = guest.read_exact(&mut status);
    Some(status[0].into())
}
