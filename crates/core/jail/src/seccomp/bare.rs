//! The system calls of a process that interprets its workload. It can run no program, make no socket but a
//! pair, and signal no other process.

#[allow(clippy::wildcard_imports)]
use libc::*;

use super::bpf::Action::{Allow, Fail};
use super::bpf::Test::{HasAny, Is};
use super::bpf::{Case, Rule, Table, Test};
use super::rules::NAMESPACES;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_pwritev2, SYS_openat, SYS_openat2,
    SYS_close, SYS_lseek, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_mkdirat, SYS_mknodat, SYS_unlinkat,
    SYS_renameat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_readlinkat, SYS_fchmod, SYS_utimensat, SYS_ftruncate,
    SYS_fsync, SYS_fgetxattr, SYS_fsetxattr, SYS_flistxattr, SYS_memfd_create,
    SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_futex, SYS_set_robust_list,
    SYS_restart_syscall, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_nanosleep, SYS_clock_nanosleep,
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_membarrier,
    SYS_exit, SYS_exit_group, SYS_getpid, SYS_gettid, SYS_geteuid, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sigaltstack, SYS_clock_gettime, SYS_getrandom,
    SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg, SYS_shutdown, SYS_getsockopt,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")] SYS_mkdir,
    #[cfg(target_arch = "x86_64")] SYS_rename,
    #[cfg(target_arch = "x86_64")] SYS_unlink,
];

/// Allows a call if one of the lists of tests passes, and refuses it otherwise.
fn allow_only(cases: impl IntoIterator<Item = Vec<Test>>) -> Rule {
    Rule { cases: cases.into_iter().map(|tests| Case::new(tests, Allow)).collect(), otherwise: Fail(EPERM) }
}

/// Allows `ioctl` or `fcntl` with these requests, which are their second argument.
fn allow_requests(requests: &[c_int]) -> Rule {
    allow_only(requests.iter().map(|request| vec![Is(1, *request as u32)]))
}

/// Allows threads, and with `may_fork` processes too, but no new namespace.
fn clone_rule(may_fork: bool) -> Rule {
    let allowed = if may_fork { Vec::new() } else { vec![HasAny(0, CLONE_THREAD as u32)] };
    Rule {
        cases: vec![Case::new(vec![HasAny(0, NAMESPACES as u32)], Fail(EPERM)), Case::new(allowed, Allow)],
        otherwise: Fail(EPERM),
    }
}

pub(super) fn allow_list(may_fork: bool) -> Table {
    // A pair has to be of streams, because a datagram socket could send to any socket of the host's.
    let stream_pairs = [0, SOCK_NONBLOCK]
        .map(|flag| vec![Is(0, AF_UNIX as u32), Is(1, (SOCK_STREAM | SOCK_CLOEXEC | flag) as u32)]);
    let mut rules = vec![
        (SYS_clone, clone_rule(may_fork)),
        (SYS_socketpair, allow_only(stream_pairs)),
        (SYS_tgkill, allow_only([vec![Is(0, std::process::id())]])),
        (SYS_prctl, allow_only([vec![Is(0, PR_SET_NAME as u32)]])),
        (SYS_ioctl, allow_requests(&[FIONBIO as c_int, FICLONE as c_int])),
        (SYS_fcntl, allow_requests(&[F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_ADD_SEALS])),
    ];
    if may_fork {
        rules.push((SYS_wait4, Allow.into()));
        // `sys::fork` makes this call to be sure that the process has one thread.
        rules.push((SYS_unshare, allow_only([vec![Is(0, CLONE_THREAD as u32)]])));
    }
    rules.extend(ALLOWED.iter().map(|call| (*call, Allow.into())));
    Table { rules, default: Fail(ENOSYS) }
}
