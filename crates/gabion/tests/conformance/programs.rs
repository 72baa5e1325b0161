//! What programs expect of the system around them: its size, its owners, its filesystems and its architecture.

use crate::support::*;

/// Prints the sandbox's limit on memory as a runtime finds it, under either version of cgroups.
const CGROUP_LIMIT: &str =
    "cd /sys/fs/cgroup; cat memory.max 2> /dev/null || cat memory/memory.limit_in_bytes";

fn meminfo(field: &str) -> String {
    format!("$(grep ^{field}: /proc/meminfo | tr -dc 0-9)")
}

#[test]
fn meminfo_has_the_limit_and_follows_what_is_used() {
    if has_own_kernel() {
        return;
    }
    let world = World::new();
    let total: u64 = world.run("", &format!("echo {}", meminfo("MemTotal"))).ok().trim().parse().unwrap();
    assert_eq!(world.log("policy")[0]["limits"]["memory_bytes"], total * 1024);
    let (total, available) = (meminfo("MemTotal"), meminfo("MemAvailable"));
    let script = format!(
        "probe hold 100 & until [ {} -ge 102400 ]; do sleep 0.05; done; echo $(({total} - {available}))",
        meminfo("AnonPages")
    );
    let used: u64 = world.run("--timeout 60s", &script).ok().trim().parse().unwrap();
    assert!(used >= 100 << 10, "{used}");
    world.run("", "echo 1 > /proc/meminfo").fails();
}

#[test]
fn runtimes_find_the_limits_in_cgroups_that_they_cannot_change() {
    if has_own_kernel() || !has_cgroups() {
        return;
    }
    let world = World::new();
    assert_eq!(world.run("--memory 300m", CGROUP_LIMIT).ok(), format!("{}\n", 300 << 20));
    let raise =
        "for file in $(find /sys/fs/cgroup -type f); do test ! -w $file; done; ! mkdir /sys/fs/cgroup/new";
    world.run("--memory 300m", raise).ok();
    // No other cgroup shows, and nor does one that the sandbox shares with its caller.
    let others =
        "find /sys/fs/cgroup -mindepth 2 -type d; find /sys/fs/cgroup -name cpuset.mems -path '*/cpuset/*'";
    assert_eq!(world.run("--memory 300m", others).ok(), "");
}

#[test]
fn programs_count_the_cores_that_the_limit_is_worth_and_run_on_any() {
    if has_own_kernel() || !has_cgroups() {
        return;
    }
    let world = World::new();
    let count = "nproc; getconf _NPROCESSORS_ONLN";
    for flags in ["--cpus 1", "--cpus 0.5"] {
        assert_eq!(world.run(flags, count).ok(), "1\n1\n");
    }
    assert_eq!(world.run("", count).ok(), world.host(count).ok());
    let allowed = "grep Cpus_allowed_list /proc/self/status";
    assert_eq!(world.run("--cpus 1", allowed).ok(), world.host(allowed).ok());
}

#[test]
fn a_change_of_owner_is_refused_as_outside_so_fakeroot_works() {
    if is_in_image() {
        return;
    }
    let world = World::new();
    for owner in ["0", ":0"] {
        world.run("--rm", &format!("touch file; chown {owner} file")).fails().says("not permitted");
    }
    world.run("--rm", "touch file; chown $(id -u):$(id -g) file; chown :$(id -g) file").ok();
    let package = "touch file; fakeroot sh -ec 'chown 7:8 file; tar cf a.tar file; tar xf a.tar'; tar tvf a.tar --numeric-owner";
    world.run("--rm", package).exits(0).says(" 7/8 ");
}

/// Returns an ELF file for i386 that exits with status 0.
#[cfg(target_arch = "x86_64")]
fn program_for_i386() -> Vec<u8> {
    const BASE: u32 = 0x0804_8000;
    const HEADERS_SIZE: u32 = 52 + 32;
    // These are `mov eax, 1`, `xor ebx, ebx` and `int 0x80`.
    let code = [0xb8, 1, 0, 0, 0, 0x31, 0xdb, 0xcd, 0x80];
    let size = HEADERS_SIZE + code.len() as u32;
    [
        b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        [libc::ET_EXEC, libc::EM_386].map(u16::to_le_bytes).concat(),
        [1, BASE + HEADERS_SIZE, 52, 0, 0].map(u32::to_le_bytes).concat(),
        [52, 32, 1, 0, 0, 0].map(u16::to_le_bytes).concat(),
        [libc::PT_LOAD, 0, BASE, BASE, size, size, 5, 0x1000].map(u32::to_le_bytes).concat(),
        code.to_vec(),
    ]
    .concat()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_summary_says_why_a_32_bit_program_did_not_run() {
    // gVisor does not load such a program at all.
    if *TIER == "gvisor" {
        return;
    }
    let world = World::new();
    world.write("tiny", program_for_i386());
    world.host("chmod +x tiny").ok();
    world.run("", "./tiny; echo ran").exits(159).says("./tiny is a 32-bit program").never_says("ran\n");
    assert_eq!(world.log("exec").last().unwrap()["is_32_bit"], true);
    world.run("", "probe nothing").exits(0).never_says("32-bit");
}

#[test]
fn the_project_is_one_filesystem() {
    let world = World::with_repository();
    world.write("directory/file", "old\n");
    world.commit_all();
    let script = "echo new > directory/new; find . -printf '%D\\n' | sort -u | wc -l
        ln directory/file link; echo more >> link; cmp link directory/file; test $(stat -c %d link) = $(stat -c %d .)";
    // With its refs packed, the sandbox's branch is a file of Gabion's own.
    for preparation in ["true", "git pack-refs --all"] {
        world.host(preparation).ok();
        assert_eq!(world.run("--rm", script).ok(), "1\n");
    }
}

#[test]
fn a_local_clone_works_in_the_project() {
    // gVisor's guest sees no call before it is made.
    if *TIER == "gvisor" {
        return;
    }
    let world = World::with_repository();
    for preparation in ["true", "git gc -q"] {
        world.host(preparation).ok();
        world.run("--rm", "git clone -q . copy; git -C copy fsck; git clone -q --local copy linked").ok();
    }
    // Other programs still get their links.
    world
        .run(
            "--rm",
            "cp -al .git/objects objects; for pack in .git/objects/pack/*.pack; do link $pack pack; done",
        )
        .ok();
}

#[test]
fn pnpm_is_told_the_store_that_it_uses_on_the_host() {
    if is_in_image() {
        return;
    }
    let world = World::new();
    let settings = "grep . ~/.config/pnpm/config.yaml";
    world.run("", settings).fails();
    world.write("package.json", "{}");
    let store = world.path("~/.local/share/pnpm/store");
    assert_eq!(world.run("", settings).ok(), format!("storeDir: '{}'\n", store.display()));
    world.write("~/.config/pnpm/config.yaml", "storeDir: /tmp/chosen\n");
    assert_eq!(world.run("", settings).ok(), "storeDir: /tmp/chosen\n");
}
