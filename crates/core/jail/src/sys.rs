//! The system calls that rustix and nix do not offer safely. All of the crate's `unsafe` is here.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::mount::MountAttrFlags;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

/// Turns the negative result of a system call into its `errno`.
fn check_result(result: c_long) -> io::Result<c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes ownership of the descriptor that a system call has returned.
fn check_descriptor(result: c_long) -> io::Result<OwnedFd> {
    // SAFETY: callers pass the result of a call that opens a descriptor, so nothing else owns it.
    check_result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Fails if this process has more than one thread. The kernel accepts `unshare(CLONE_THREAD)`, which does
/// nothing else, only from a process with one thread (see unshare(2)).
fn require_single_thread() -> io::Result<()> {
    // A thread that has been joined may take a moment more to be gone.
    for _ in 0..1000 {
        // SAFETY: takes no pointer, and changes nothing when it succeeds.
        match check_result(unsafe { libc::unshare(libc::CLONE_THREAD) }.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                std::thread::sleep(std::time::Duration::from_millis(2))
            }
            _ => return Ok(()),
        }
    }
    Err(io::Error::other("threads are running"))
}

/// Forks into new namespaces, or into none. Returns the child's id in the parent, and `None` in the child.
pub fn fork(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    require_single_thread()?;
    let pid = if namespaces.is_empty() {
        // SAFETY: with one thread, the child inherits no lock that another thread holds.
        unsafe { libc::fork() }.into()
    } else {
        let flags = c_long::from(namespaces.bits() | libc::SIGCHLD as c_uint);
        // SAFETY: as above. With no stack and no CLONE_VM, `clone` returns twice, like `fork`.
        unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) }
    };
    check_result(pid).map(|pid| Pid::from_raw(pid as i32))
}

/// Forks into new namespaces as [`fork`] does, but the child becomes a child of this process's parent.
pub(crate) fn fork_sibling(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    fork(namespaces | UnshareFlags::from_bits_retain(libc::CLONE_PARENT as c_uint))
}

/// Starts a child that exits at once in a new user namespace, which lives until the child is reaped.
pub(crate) fn zombie_in_user_namespace() -> io::Result<Pid> {
    extern "C" fn exit_at_once(_: *mut libc::c_void) -> c_int {
        0
    }
    let stack = Box::leak(Box::new([0_u128; 128]));
    let flags = libc::CLONE_NEWUSER | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the child touches only `stack`, which nothing else uses and which is never freed.
    let pid = unsafe {
        libc::clone(exit_at_once, stack.as_mut_ptr_range().end.cast(), flags, std::ptr::null_mut())
    };
    Pid::from_raw(check_result(pid.into())? as i32).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Moves this thread into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only FILES could leave other threads with descriptors that mean nothing, and it is dropped.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Ends a forked child without running anything that belongs to its parent.
pub fn exit(code: i32) -> ! {
    // SAFETY: has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Runs `child` and exits with its status, with no descriptor open but `keep` and with the standard streams
/// on `/dev/null`. A forked process calls this first.
pub fn run_detached<T: AsFd>(keep: T, child: impl FnOnce(T) -> i32) -> ! {
    if redirect_standard_streams_to_null().is_err() {
        exit(125);
    }
    run_with_one_descriptor(keep, child)
}

fn redirect_standard_streams_to_null() -> rustix::io::Result<()> {
    let null = rustix::fs::open(c"/dev/null", rustix::fs::OFlags::RDWR, rustix::fs::Mode::empty())?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)
}

/// Runs `child` and exits with its status, with no descriptor open but `keep` and the standard streams.
pub fn run_with_one_descriptor<T: AsFd>(keep: T, child: impl FnOnce(T) -> i32) -> ! {
    let close_range = |first: c_uint, last: c_uint| {
        // SAFETY: the values that own these descriptors are further up a stack that is never returned to.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            exit(125);
        }
    };
    let kept = keep.as_fd().as_raw_fd() as c_uint;
    close_range(3, kept.saturating_sub(1));
    // gVisor takes the end of the range for a signed number.
    close_range(kept.max(2) + 1, c_int::MAX as c_uint);
    exit(child(keep))
}

unsafe extern "C" {
    static mut environ: *const *mut c_char;
    static program_invocation_name: *mut c_char;
}

/// Overwrites the command line, which `ps` shows and which may hold the values of `-e`.
pub fn set_title(title: &str) -> io::Result<()> {
    require_single_thread()?;
    static LENGTH: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    let length = *LENGTH.get_or_init(|| std::env::args_os().map(|argument| argument.len() + 1).sum());
    // SAFETY: libc points this at the first argument, and the kernel lays all of them end to end in
    // writable memory. They were measured before the first overwrite, and no other thread reads them.
    let area = unsafe { std::slice::from_raw_parts_mut(program_invocation_name.cast::<u8>(), length) };
    area.fill(0);
    let shown = title.len().min(length.saturating_sub(1));
    area[..shown].copy_from_slice(&title.as_bytes()[..shown]);
    Ok(())
}

/// Zeroes the inherited environment, which a fork would otherwise carry into the sandbox.
pub(crate) fn wipe_environment() -> io::Result<()> {
    require_single_thread()?;
    // SAFETY: `environ` is a null-ended array of writable C strings, and no other thread reads it.
    unsafe {
        while !environ.is_null() && !(*environ).is_null() {
            (*environ).write_bytes(0, CStr::from_ptr(*environ).count_bytes());
            environ = environ.add(1);
        }
    }
    Ok(())
}

/// Sets a variable of this process's environment, or with no value removes it.
pub fn set_variable(name: &std::ffi::OsStr, value: Option<&std::ffi::OsStr>) -> io::Result<()> {
    require_single_thread()?;
    let has = |text: &std::ffi::OsStr, byte: u8| text.as_encoded_bytes().contains(&byte);
    if name.is_empty() || has(name, b'=') || has(name, 0) || value.is_some_and(|value| has(value, 0)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: there is no other thread that could be reading the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
    Ok(())
}

/// Drops the pages of this program's code from its memory. Those that it needs again are faulted back in.
pub(crate) fn unmap_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let start = &raw const __executable_start;
    let page = rustix::param::page_size();
    let length = ((&raw const etext).addr() - start.addr()) / page * page;
    // SAFETY: the linker puts only read-only pages of the file between these, and they fault in unchanged.
    unsafe { libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED) };
}

/// Gives a signal its default action again. Rust's runtime ignores SIGPIPE, and `exec` would keep that.
pub fn restore_default_action(signal: c_int) {
    // SAFETY: installs no handler.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Has the kernel reap this process's children. They inherit the setting, so each has to undo it before it
/// waits for a child of its own.
pub fn disown_children() {
    // SAFETY: installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Returns whether a signal is ignored, which a parent such as `nohup` may have asked for.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a static glibc resolve names from `/etc/hosts` and DNS alone. It would otherwise load the host's NSS
/// modules, which were built for another libc.
pub fn use_built_in_resolver() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: only reads a value that the kernel gave the process.
    let is_static = unsafe { libc::getauxval(libc::AT_BASE) } == 0;
    if is_static {
        // SAFETY: both are C strings that outlive the call, and glibc locks its own table.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Turns packet mode on, in which each read of a terminal's master starts with a byte that reports changes of
/// its settings (see `TIOCPKT` in ioctl_tty(2)).
pub fn set_packet_mode(master: BorrowedFd<'_>) -> io::Result<()> {
    let on: c_int = 1;
    // SAFETY: TIOCPKT reads one int.
    check_result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCPKT, &raw const on) }.into()).map(drop)
}

/// Adds attributes to a mount, and to those below it if `recursive`. `idmap` is a user namespace that
/// translates the owners of its files (see mount_setattr(2)).
pub(crate) fn set_mount_attributes(
    dir: BorrowedFd<'_>,
    path: &Path,
    attributes: MountAttrFlags,
    recursive: bool,
    idmap: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let request = libc::mount_attr {
        attr_set: u64::from(attributes.bits()) | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        // A copy of a shared mount would otherwise pass the sandbox's mounts back to the host.
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let fd = dir.as_raw_fd();
    let size = size_of_val(&request);
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the kernel reads the C string and `size` bytes of `request`.
    check_result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, path.as_ptr(), flags, &raw const request, size)
    })
    .map(drop)
}

/// Without this flag, some kernels turn on a slow defence against speculation that protects only the
/// workload.
const ALLOW_SPECULATION: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;

fn set_seccomp_filter(program: &[libc::sock_filter], flags: libc::c_ulong) -> io::Result<c_long> {
    let len = u16::try_from(program.len()).map_err(io::Error::other)?;
    let header = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel copies `len` instructions, and writes nothing through the pointer.
    check_result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const header)
    })
}

/// Installs a seccomp filter on this thread, and on all that it starts.
pub(crate) fn install_filter(program: &[libc::sock_filter]) -> io::Result<()> {
    if set_seccomp_filter(program, ALLOW_SPECULATION).is_err() {
        // gVisor refuses the flag.
        set_seccomp_filter(program, 0)?;
    }
    Ok(())
}

/// Installs a seccomp filter, and returns the listener for its notifications (see seccomp_unotify(2)).
pub(crate) fn install_notifying_filter(program: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    // Once the listener has received a call, a signal must not make the program repeat it.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let listener = check_descriptor(set_seccomp_filter(program, flags | ALLOW_SPECULATION)?)?;
    const SYNCHRONOUS_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: takes its argument by value. Kernels before 6.6 refuse it, and are only slower.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNCHRONOUS_WAKE_UP) };
    Ok(listener)
}

pub(crate) fn receive_notification(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    // SAFETY: the struct is plain integers, which the kernel wants zeroed and fills to its size.
    unsafe {
        let mut notification: libc::seccomp_notif = std::mem::zeroed();
        check_result(
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification).into(),
        )?;
        Ok(notification)
    }
}

pub(crate) fn is_notification_valid(listener: BorrowedFd<'_>, id: u64) -> bool {
    // SAFETY: the request only reads the number, which outlives the call.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id) == 0 }
}

pub(crate) fn answer_notification(
    listener: BorrowedFd<'_>,
    mut answer: libc::seccomp_notif_resp,
) -> io::Result<()> {
    // SAFETY: the request number encodes the size of the struct that it reads.
    check_result(
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) }.into(),
    )
    .map(drop)
}

/// How a stopped tracee goes on.
#[derive(Clone, Copy)]
pub(crate) enum Resumption {
    Continue,
    /// It stops again at the next entry or exit of a call.
    ToNextCall,
    Detach,
    Listen,
}

/// Lets a stopped tracee go on. nix has no way to pass on a real-time signal, or to use `PTRACE_LISTEN`.
pub(crate) fn resume_tracee(how: Resumption, thread: Pid, signal: c_int) {
    let request = match how {
        Resumption::Continue => libc::PTRACE_CONT,
        Resumption::ToNextCall => libc::PTRACE_SYSCALL,
        Resumption::Detach => libc::PTRACE_DETACH,
        Resumption::Listen => libc::PTRACE_LISTEN,
    };
    // SAFETY: these requests take a signal's number by value, and no pointer.
    unsafe { libc::ptrace(request, thread.as_raw_pid(), 0_usize, signal as usize) };
}

/// Returns the start of a stopped tracee's `struct ptrace_syscall_info`, as words. nix does not pass the size that the
/// request needs.
pub(crate) fn call_info(thread: Pid) -> io::Result<[u64; 6]> {
    const PTRACE_GET_SYSCALL_INFO: c_long = 0x420e;
    let mut words = [0_u64; 6];
    let id = c_long::from(thread.as_raw_pid());
    let size = size_of_val(&words);
    // SAFETY: the kernel writes at most `size` bytes to the buffer, and any bytes are valid words.
    check_result(unsafe {
        libc::syscall(libc::SYS_ptrace, PTRACE_GET_SYSCALL_INFO, id, size, words.as_mut_ptr())
    })?;
    Ok(words)
}

/// Replaces a table of iptables. `table` is a `struct ipt_replace` with its entries.
pub fn replace_firewall_table(raw_socket: BorrowedFd<'_>, table: &[u8]) -> io::Result<()> {
    const IPT_SO_SET_REPLACE: c_int = 64;
    let fd = raw_socket.as_raw_fd();
    let length = table.len() as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes, and writes no counters, since the callers ask for none.
    check_result(
        unsafe { libc::setsockopt(fd, libc::SOL_IP, IPT_SO_SET_REPLACE, table.as_ptr().cast(), length) }
            .into(),
    )
    .map(drop)
}

/// Mixes `seed` into the kernel's entropy pool, and has every generator start over from that pool (see
/// random(4)).
pub fn reseed(random: BorrowedFd<'_>, seed: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    // This is a `struct rand_pool_info`: the bits of entropy, the number of bytes, and the bytes.
    let request = [&256_i32.to_ne_bytes()[..], &32_i32.to_ne_bytes(), &seed].concat();
    // SAFETY: the first reads two ints and as many bytes as the second of them says. The other takes nothing.
    unsafe {
        check_result(libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, request.as_ptr()).into())?;
        check_result(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0).into()).map(drop)
    }
}

/// Makes `file` the backing file of a loop device (see loop(4)).
pub fn attach_loop_device(device: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
    const LOOP_SET_FD: libc::Ioctl = 0x4c00;
    // SAFETY: takes its argument by value.
    check_result(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_FD, file.as_raw_fd()) }.into()).map(drop)
}

/// Returns the processor's time-stamp counter.
#[cfg(target_arch = "x86_64")]
pub fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Returns 0, since only x86-64 has a time-stamp counter.
#[cfg(not(target_arch = "x86_64"))]
pub fn cycles() -> u64 {
    0
}

/// Returns whether any process has this regular file open for writing, or mapped so. `file` itself has to be
/// open only for reading.
///
/// The kernel refuses a read lease on such a file. It grants leases only to the owner and to root, and some
/// filesystems have none, so the answer is false where it cannot be known.
pub fn is_open_for_writing(file: BorrowedFd<'_>) -> bool {
    const F_SETSIG: c_int = 10;
    let request = |command: c_int, value: c_int| {
        // SAFETY: these requests take an integer and no pointer, and `file` is open.
        check_result(unsafe { libc::fcntl(file.as_raw_fd(), command, value) }.into())
    };
    // A writer that comes while the lease is held sends the holder a signal. Unlike SIGIO, this one is
    // ignored by default.
    if request(F_SETSIG, libc::SIGURG).is_err() {
        return false;
    }
    match request(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(_) => {
            let _ = request(libc::F_SETLEASE, libc::F_UNLCK);
            false
        }
        Err(error) => error.raw_os_error() == Some(libc::EAGAIN) && !leases_need_a_server(file),
    }
}

/// Returns whether the file is on NFS or SMB. Those refuse a lease with the same error as for a writer,
/// unless their server has delegated the file.
fn leases_need_a_server(file: BorrowedFd<'_>) -> bool {
    const NETWORK_FILESYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    rustix::fs::fstatfs(file).is_ok_and(|stat| NETWORK_FILESYSTEMS.contains(&(stat.f_type as u32)))
}

/// Returns whether another process has a lock of any kind on this file, or on a part of it.
pub fn is_locked(file: BorrowedFd<'_>) -> bool {
    use nix::fcntl::{FcntlArg, fcntl};
    use rustix::fs::{FlockOperation, flock};
    let kind = libc::F_WRLCK as libc::c_short;
    let whence = libc::SEEK_SET as libc::c_short;
    let mut lock = libc::flock { l_type: kind, l_whence: whence, l_start: 0, l_len: 0, l_pid: 0 };
    if fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && c_int::from(lock.l_type) != libc::F_UNLCK {
        return true;
    }
    // There is no way to ask about a `flock`, other than to try one.
    let attempt = flock(file, FlockOperation::NonBlockingLockExclusive);
    let _ = flock(file, FlockOperation::Unlock);
    attempt == Err(rustix::io::Errno::WOULDBLOCK)
}
