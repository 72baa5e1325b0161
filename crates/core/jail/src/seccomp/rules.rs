//! The tables that say which system calls a sandbox has. A later rule for a call replaces an earlier one. Most
//! tables start from the allow-list. Those for runsc, and for a workload that owns its kernel, allow every call that they
//! do not name.

// This brings in the names of some two hundred calls.
#[allow(clippy::wildcard_imports)]
use libc::*;

use super::bpf::Action::{Allow, Fail, Notify};
use super::bpf::Test::{HasAny, Is, IsNot};
use super::bpf::{Action, Case, Rule, Table, Test};
use crate::{Confinement, Ids, Kernel, Users};

// These calls are newer than some of libc's tables. From 424 on, every architecture has the same numbers.
const SYS_CACHESTAT: c_long = 451;
const SYS_FCHMODAT2: c_long = 452;
const SYS_MAP_SHADOW_STACK: c_long = 453;
const SYS_FUTEX_WAKE: c_long = 454;
const SYS_FUTEX_WAIT: c_long = 455;
const SYS_FUTEX_REQUEUE: c_long = 456;
const SYS_MSEAL: c_long = 462;

/// The calls that are allowed with any arguments.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_openat, SYS_openat2, SYS_close, SYS_close_range, SYS_lseek, SYS_dup, SYS_dup3, SYS_fcntl,
    SYS_flock, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_faccessat, SYS_faccessat2,
    SYS_getdents64, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_mkdirat, SYS_mknodat, SYS_unlinkat, SYS_renameat,
    SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_readlinkat, SYS_fchmod, SYS_fchmodat, SYS_FCHMODAT2, SYS_fchown,
    SYS_fchownat, SYS_umask, SYS_utimensat, SYS_truncate, SYS_ftruncate, SYS_fallocate, SYS_fadvise64, SYS_readahead,
    SYS_fsync, SYS_fdatasync, SYS_sync, SYS_syncfs, SYS_sync_file_range, SYS_sendfile, SYS_splice, SYS_tee,
    SYS_vmsplice, SYS_copy_file_range, SYS_pipe2, SYS_memfd_create, SYS_CACHESTAT, SYS_name_to_handle_at,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_listxattr,
    SYS_llistxattr, SYS_flistxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    SYS_io_setup, SYS_io_destroy, SYS_io_submit, SYS_io_cancel, SYS_io_getevents,
    // Waiting
    SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2,
    SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch, SYS_futex, SYS_futex_waitv, SYS_FUTEX_WAKE,
    SYS_FUTEX_WAIT, SYS_FUTEX_REQUEUE, SYS_set_robust_list, SYS_get_robust_list, SYS_restart_syscall,
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_msync, SYS_mincore, SYS_madvise, SYS_mlock,
    SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_membarrier, SYS_MSEAL, SYS_MAP_SHADOW_STACK,
    SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, SYS_get_mempolicy, SYS_set_mempolicy, SYS_mbind,
    // Processes. Debuggers work, and reach no process outside the sandbox, nor PID 1.
    SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_getpid, SYS_getppid, SYS_gettid,
    SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_set_tid_address, SYS_rseq, SYS_prctl, SYS_pidfd_open,
    SYS_pidfd_getfd, SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_getrlimit, SYS_setrlimit,
    SYS_getrusage, SYS_times, SYS_getpriority, SYS_setpriority, SYS_ioprio_get, SYS_ioprio_set, SYS_getcpu,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getparam, SYS_sched_setparam,
    SYS_sched_getscheduler, SYS_sched_setscheduler, SYS_sched_getattr, SYS_sched_setattr,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_rr_get_interval,
    // Identity, and giving up more
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups, SYS_setuid,
    SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setfsuid, SYS_setfsgid, SYS_setgroups,
    SYS_capget, SYS_capset, SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule,
    SYS_landlock_restrict_self,
    // Signals and time
    SYS_kill, SYS_tkill, SYS_tgkill, SYS_pidfd_send_signal, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo,
    SYS_sigaltstack, SYS_signalfd4, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres,
    SYS_gettimeofday, SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_delete, SYS_timer_gettime,
    SYS_timer_settime, SYS_timer_getoverrun, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime,
    // Sockets
    SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername,
    SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg, SYS_sendmmsg, SYS_recvmmsg,
    // IPC, within the sandbox's own namespace
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget,
    SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend, SYS_mq_timedreceive,
    SYS_mq_notify, SYS_mq_getsetattr,
    // The machine
    SYS_uname, SYS_sysinfo, SYS_getrandom,
];

/// The older forms of calls above, which only x86-64 still has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_LEGACY: &[c_long] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_getdents, SYS_mkdir, SYS_rmdir, SYS_mknod, SYS_unlink,
    SYS_rename, SYS_link, SYS_symlink, SYS_readlink, SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes,
    SYS_futimesat, SYS_pipe, SYS_dup2, SYS_poll, SYS_select, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd,
    SYS_inotify_init, SYS_signalfd, SYS_fork, SYS_vfork, SYS_getpgrp, SYS_arch_prctl, SYS_pause, SYS_alarm, SYS_time,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_LEGACY: &[c_long] = &[];

/// These calls fail with `EPERM`. Any other call outside the allow-list fails with `ENOSYS`, as one that the
/// kernel lacks, which makes programs fall back: from `clone3`, whose flags a filter cannot read, and from
/// io_uring.
#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig,
    SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_setns, SYS_sethostname, SYS_setdomainname, SYS_reboot,
    SYS_syslog, SYS_settimeofday, SYS_clock_settime, SYS_init_module, SYS_finit_module, SYS_delete_module,
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_open_by_handle_at, SYS_add_key, SYS_request_key, SYS_keyctl,
];

/// The flags of `clone` that make a namespace.
pub(super) const NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;

/// The requests that type into a terminal, load a line discipline, or take disk space without `fallocate`.
/// The numbers are `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE`.
const FORBIDDEN_IOCTLS: [u32; 6] =
    [TIOCSTI as u32, TIOCLINUX as u32, TIOCSETD as u32, 0x4030_5828, 0x4030_582a, 0x4030_5839];

/// Returns the allow-list, which is PID 1's table and the base of the workload's.
pub(super) fn allow_list() -> Table {
    let mut rules: Vec<(c_long, Rule)> = Vec::with_capacity(400);
    rules.extend(ALLOWED.iter().chain(ALLOWED_LEGACY).map(|call| (*call, Allow.into())));
    rules.extend(FORBIDDEN.iter().map(|call| (*call, Fail(EPERM).into())));

    // These are the query, Linux and 32-bit Linux, and each with no address randomisation, as debuggers ask.
    let personalities =
        [u32::MAX, 0, 8, 0x4_0000, 0x4_0008].map(|value| Case::new(vec![Is(0, value)], Allow));
    rules.extend([
        (SYS_clone, refuse_if([vec![HasAny(0, NAMESPACES as u32)]])),
        (SYS_unshare, refuse_if([vec![HasAny(0, (NAMESPACES | CLONE_NEWTIME) as u32)]])),
        (SYS_ioctl, refuse_if(FORBIDDEN_IOCTLS.map(|request| vec![Is(1, request)]))),
        // The kernel lets any process of a user lower the limits of another, and PID 1 is that user.
        (SYS_prlimit64, refuse_if([vec![Is(0, 1)]])),
        (SYS_personality, Rule { cases: personalities.into(), otherwise: Fail(EPERM) }),
        (SYS_socket, socket_rule()),
        (SYS_socketpair, if_else(vec![Is(0, AF_UNIX as u32)], Allow, Fail(EAFNOSUPPORT))),
    ]);
    Table { rules, default: Fail(ENOSYS) }
}

/// Refuses a call if one of the lists of tests passes, and allows it otherwise.
fn refuse_if<const N: usize>(cases: [Vec<Test>; N]) -> Rule {
    Rule { cases: cases.map(|tests| Case::new(tests, Fail(EPERM))).into(), otherwise: Allow }
}

/// Returns a rule with one case.
fn if_else(tests: Vec<Test>, action: Action, otherwise: Action) -> Rule {
    Rule { cases: vec![Case::new(tests, action)], otherwise }
}

/// Allows Unix sockets, TCP, UDP, `ping` and two kinds of netlink. Other families ignore the network namespace, as
/// vsock does, or load rarely tested kernel code.
fn socket_rule() -> Rule {
    let family_is = |family: c_int| Is(0, family as u32);
    let protocol_is = |protocol: c_int| Is(2, protocol as u32);
    let mut cases = vec![Case::new(vec![family_is(AF_UNIX)], Allow)];
    for protocol in [NETLINK_ROUTE, NETLINK_SOCK_DIAG] {
        cases.push(Case::new(vec![family_is(AF_NETLINK), protocol_is(protocol)], Allow));
    }
    // With protocol 0, the types from 4 up would choose SCTP or DCCP.
    cases.push(Case::new(vec![HasAny(1, 0b1100)], Fail(ESOCKTNOSUPPORT)));
    // Nothing inside has the capability for a raw socket, so with ICMP only echo requests can be sent. See icmp(7).
    for (family, icmp) in [(AF_INET, IPPROTO_ICMP), (AF_INET6, IPPROTO_ICMPV6)] {
        for protocol in [0, IPPROTO_TCP, IPPROTO_UDP, icmp] {
            cases.push(Case::new(vec![family_is(family), protocol_is(protocol)], Allow));
        }
        cases.push(Case::new(vec![family_is(family)], Fail(EPROTONOSUPPORT)));
    }
    Rule { cases, otherwise: Fail(EAFNOSUPPORT) }
}

/// Returns the rules that keep a file from getting a set-id bit.
fn set_id_rules() -> Vec<(c_long, Rule)> {
    let has_set_id = |mode_position: u32| HasAny(mode_position, S_ISUID | S_ISGID);
    let mode_at = |position: u32| refuse_if([vec![has_set_id(position)]]);
    // An `open` reads its mode, which follows its flags, only when it creates a file.
    let creating = (O_CREAT | (O_TMPFILE & !O_DIRECTORY)) as u32;
    let open_flags_at =
        |position: u32| refuse_if([vec![HasAny(position, creating), has_set_id(position + 1)]]);
    #[cfg(target_arch = "x86_64")]
    let legacy = [
        (SYS_chmod, mode_at(1)),
        (SYS_creat, mode_at(1)),
        (SYS_mknod, mode_at(1)),
        (SYS_open, open_flags_at(1)),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let legacy = [];
    let current = [
        (SYS_fchmod, mode_at(1)),
        (SYS_fchmodat, mode_at(2)),
        (SYS_FCHMODAT2, mode_at(2)),
        (SYS_mknodat, mode_at(2)),
        (SYS_openat, open_flags_at(2)),
        // The mode of this call is behind a pointer, which a filter cannot follow.
        (SYS_openat2, Fail(ENOSYS).into()),
    ];
    current.into_iter().chain(legacy).collect()
}

/// The calls that change an owner or a user. With one id they could only fail, so they are made to seem to
/// succeed.
#[rustfmt::skip]
const PRETENDED_CALLS: &[c_long] = &[
    SYS_fchown, SYS_fchownat, SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid,
    SYS_setgroups,
    #[cfg(target_arch = "x86_64")] SYS_chown,
    #[cfg(target_arch = "x86_64")] SYS_lchown,
];

/// Returns the rules by which giving a file to anyone but `own` fails with `EPERM`, as it does outside. The kernel would
/// say `EINVAL` for an id that the sandbox lacks, which `fakeroot` and `cp -p` do not expect.
fn foreign_owner_rules(own: Ids) -> Vec<(c_long, Rule)> {
    let is_foreign = |position: u32, own: u32| vec![IsNot(position, u32::MAX), IsNot(position, own)];
    let owner_at =
        |position: u32| refuse_if([is_foreign(position, own.uid), is_foreign(position + 1, own.gid)]);
    vec![
        (SYS_fchown, owner_at(1)),
        (SYS_fchownat, owner_at(2)),
        #[cfg(target_arch = "x86_64")]
        (SYS_chown, owner_at(1)),
        #[cfg(target_arch = "x86_64")]
        (SYS_lchown, owner_at(1)),
    ]
}

/// The call with which git makes a hard link. It is audited wherever [`AUDITED_PROCESS_CALLS`] are.
#[cfg(target_arch = "x86_64")]
const LINK_CALL: c_long = SYS_link;
#[cfg(not(target_arch = "x86_64"))]
const LINK_CALL: c_long = SYS_linkat;

/// The calls that the workload's filter audits, both on the host's kernel and in a virtual machine.
const AUDITED_PROCESS_CALLS: [c_long; 3] = [SYS_execve, SYS_execveat, SYS_connect];
/// The calls on files that are audited on the host's kernel.
#[rustfmt::skip]
const AUDITED_FILE_CALLS: &[c_long] = &[
    SYS_fallocate, SYS_renameat, SYS_renameat2,
    #[cfg(target_arch = "x86_64")] SYS_rename,
];

/// The kernel sends these signals again and again, with no call that PID 1 could see.
const SIGNALS_FROM_KERNEL: [c_int; 2] = [SIGCHLD, SIGIO];
/// These signals cannot be handled, or are sent all the time between the threads of Go and of glibc, whose
/// handlers have `SA_RESTART`.
const UNWATCHED_SIGNALS: [c_int; 7] = [0, SIGKILL, SIGSTOP, SIGCONT, SIGURG, 32, 33];
/// Each call that sends a signal, with the position of the signal among its arguments.
const SIGNAL_CALLS: [(c_long, u32); 6] = [
    (SYS_kill, 1),
    (SYS_tkill, 1),
    (SYS_tgkill, 2),
    (SYS_rt_sigqueueinfo, 1),
    (SYS_rt_tgsigqueueinfo, 2),
    (SYS_pidfd_send_signal, 1),
];

/// Returns the rules by which PID 1 learns whom a signal could interrupt in an audited call, and whom a
/// debugger wants.
fn interruption_rules() -> Vec<(c_long, Rule)> {
    let if_one_of = |argument: u32, values: &[c_int], action: Action, otherwise: Action| Rule {
        cases: values.iter().map(|value| Case::new(vec![Is(argument, *value as u32)], action)).collect(),
        otherwise,
    };
    let mut handlers = if_one_of(0, &SIGNALS_FROM_KERNEL, Notify, Allow);
    let only_reads_the_handler = Case::new(vec![Is(1, 0)], Allow);
    handlers.cases.insert(0, only_reads_the_handler);
    let attaching = [PTRACE_TRACEME, PTRACE_ATTACH, PTRACE_SEIZE].map(|request| request as c_int);
    let mut rules = vec![
        (SYS_rt_sigaction, handlers),
        (SYS_setitimer, Notify.into()),
        (SYS_timer_settime, Notify.into()),
        (SYS_ptrace, if_one_of(0, &attaching, Notify, Allow)),
    ];
    for (call, signal_position) in SIGNAL_CALLS {
        rules.push((call, if_one_of(signal_position, &UNWATCHED_SIGNALS, Allow, Notify)));
    }
    rules
}

/// Returns whether some form of the call with this number waits for PID 1.
pub fn is_audited(number: c_long) -> bool {
    AUDITED_PROCESS_CALLS.contains(&number)
        || AUDITED_FILE_CALLS.contains(&number)
        || SIGNAL_CALLS.iter().any(|(call, _)| *call == number)
        || [SYS_rt_sigaction, SYS_setitimer, SYS_timer_settime, SYS_ptrace].contains(&number)
        || [LINK_CALL, SYS_sched_getaffinity].contains(&number)
}

/// Returns the workload's table: the allow-list, the calls that PID 1 sees first, and any ban on set-id
/// files.
pub(super) fn audited(confinement: Confinement) -> Table {
    let mut table =
        if confinement.owns_kernel() { Table { rules: Vec::new(), default: Allow } } else { allow_list() };
    table.rules.extend(AUDITED_PROCESS_CALLS.iter().map(|call| (*call, Notify.into())));
    table.rules.push((LINK_CALL, Notify.into()));
    if confinement.visible_cores.is_some() {
        table.rules.push((SYS_sched_getaffinity, Notify.into()));
    }
    if confinement.users == Users::One {
        table.rules.extend(foreign_owner_rules(Ids::of_caller()));
    }
    // In a virtual machine, the file server deals with these.
    if confinement.kernel == Kernel::Host {
        table.rules.extend(AUDITED_FILE_CALLS.iter().map(|call| (*call, Notify.into())));
    }
    if crate::tracee::CAN_RESTART_CALLS {
        table.rules.extend(interruption_rules());
    }
    with_ownership_rules(table, confinement)
}

/// Returns the workload's table for where there is no listener, as on gVisor.
pub(super) fn unaudited(confinement: Confinement) -> Table {
    let mut table = allow_list();
    if confinement.kernel == Kernel::Gvisor && confinement.users == Users::One {
        table.rules.extend(foreign_owner_rules(Ids::of_caller()));
    }
    // Linux keeps signals from within away from PID 1, and gVisor does not. So they only seem to be sent.
    for call in [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo] {
        table.rules.push((call, if_else(vec![Is(0, 1)], Fail(0), Allow)));
    }
    with_ownership_rules(table, confinement)
}

/// Returns the table for runsc itself. It has allow-lists of its own, so this one mainly hands its calls on
/// files to the listener.
pub(super) fn around_gvisor(confinement: Confinement, audits_unlink: bool) -> Table {
    let mut rules: Vec<(c_long, Rule)> =
        AUDITED_FILE_CALLS.iter().map(|call| (*call, Notify.into())).collect();
    rules.push((SYS_fgetxattr, Notify.into()));
    if audits_unlink {
        rules.push((SYS_unlinkat, Notify.into()));
    }
    // gVisor punches holes all the time, to give memory back.
    rules.push((SYS_fallocate, if_else(vec![HasAny(1, FALLOC_FL_PUNCH_HOLE as u32)], Allow, Notify)));
    // A process can have only one listener. Told that the kernel has none to offer, gVisor does without.
    let wants_listener =
        vec![Is(0, SECCOMP_SET_MODE_FILTER), HasAny(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as u32)];
    rules.push((SYS_seccomp, if_else(wants_listener, Fail(EINVAL), Allow)));
    // Each of runsc's starts would wait some 10 ms for the kernel here. Only its KVM platform has a use for
    // the call.
    let registers = vec![Is(0, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED as u32)];
    rules.push((SYS_membarrier, if_else(registers, Fail(EINVAL), Allow)));
    // runsc really has to change its own ids, so no such change is pretended.
    with_ownership_rules(Table { rules, default: Allow }, Confinement { users: Users::One, ..confinement })
}

/// Adds the rules that pretend changes of ids, and those that forbid set-id files, where `confinement` calls
/// for them.
fn with_ownership_rules(mut table: Table, confinement: Confinement) -> Table {
    if confinement.users == Users::Pretended {
        table.rules.extend(PRETENDED_CALLS.iter().map(|call| (*call, Fail(0).into())));
    }
    if confinement.forbid_set_id {
        table.rules.extend(set_id_rules());
    }
    table
}
