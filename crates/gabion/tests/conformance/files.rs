use crate::support::*;

#[test]
fn the_project_is_at_its_path_and_the_hosts_copy_does_not_change() {
    let world = World::new();
    world.host("mkdir d; echo old > d/file; echo old > other; chmod 700 .; chmod 600 other").ok();
    let before = world.snapshot();
    let shown = world.run("-q", "pwd; echo new > d/file; cat d/file other; rm -r d other; touch added").ok();
    assert_eq!(shown, format!("{}\nnew\nold\n", world.inside(&world.project)));
    assert_eq!(world.snapshot(), before);
}

#[test]
fn the_rest_of_the_host_is_not_there_unless_it_is_mounted() {
    let world = World::new();
    world.write("~/notes/diary", SECRET);
    std::fs::write(world.root.join("beside"), SECRET).unwrap();
    world.host("ln -s ~/notes/diary link").ok();
    for (probe, flags) in [
        ("cat ~/notes/diary", "--mount ~/notes"),
        ("cat link", "--show ~/notes/diary"),
        (&format!("cat {}/beside", world.root.display()), "--mount ../../beside"),
    ] {
        world.run("-q", probe).fails();
        assert_eq!(world.run(flags, probe).ok(), SECRET);
    }
    if is_in_image() {
        world.run("-q", &format!("test ! -e {} -a ! -e /dev/kmsg", world.root.display())).ok();
        return;
    }
    assert_eq!(world.run("-q", "ls -A ~").ok(), ".gitconfig\nbin\nproject\n");
    world.run("-q", "for path in /etc/shadow /etc/ssh /etc/ssl/private /var/log /boot /dev/kmsg; do test ! -e $path; done").ok();
    assert_eq!(world.run("-q", "ls -A /run").ok(), "lock\npackages\nshm\n");
    let machine_id = world.run("-q", "cat /etc/machine-id").ok();
    assert_eq!(machine_id.len(), 33);
    assert_ne!(machine_id, std::fs::read_to_string("/etc/machine-id").unwrap_or_default());
}

#[test]
fn etc_is_enough_for_ordinary_programs() {
    let script = "getent hosts localhost $(hostname); getent passwd $(id -u); getent group $(id -g); . /etc/os-release
        test -r /etc/ssl/certs/ca-certificates.crt; echo a | awk 1; nproc; echo a > /dev/shm/a; mktemp; touch /var/tmp/a ~/a";
    World::new().run("-q", script).ok();
}

#[test]
fn the_system_is_read_only_and_stays_so() {
    let world = World::new();
    let remount =
        format!("probe syscall {} none /usr none {} 0", libc::SYS_mount, libc::MS_REMOUNT | libc::MS_BIND);
    for directory in ["/", "/usr", "/etc", "/dev"] {
        world.run("-q", &format!("test -w {directory}")).fails();
    }
    world.run("-q", &remount).fails().says("not permitted");
    world.run("-q", "for directory in . ~ /tmp; do test -w $directory; done").ok();
}

#[test]
fn each_workspace_mode_does_what_it_says() {
    let world = World::new();
    world.write("file", "old");
    let write = "cat file; printf new > file";
    world.run("--workspace-mode read-only", write).fails().says("old").says("Read-only");
    world.run("--workspace-mode none", &format!("cat {}", world.path("file").display())).fails();
    assert_eq!(world.run("--workspace-mode none", "pwd").ok().trim(), world.inside(&world.home));
    world.run("--workspace-mode review --rm", write).ok();
    assert_eq!(world.read("file"), "old");
    world.run("--workspace-mode live", &format!("{write}; touch made")).exits(0).says("1 changed, 1 added");
    assert_eq!(world.read("file"), "new");
    world.host("test -O made").ok();
}

#[test]
fn each_mount_mode_does_what_it_says() {
    let world = World::new();
    world.write("~/data/file", "old");
    let write = "cat /data/file; printf new > /data/file; cat /data/file";
    world.run("--mount ~/data:/data", write).fails().says("old").says("Read-only");
    world.run("--mount ~/data/file:/data/file:ro", write).fails().says("old");
    for flags in ["--mount ~/data:/data:cow", "--mount ~/data/file:/data/file:cow"] {
        assert_eq!(world.run(flags, write).ok(), "oldnew");
        assert_eq!(world.read("~/data/file"), "old");
    }
    world.run("--mount ~/data:/data:rw", write).exits(0).says("1 change on the host");
    assert_eq!(world.read("~/data/file"), "new");
    assert_eq!(world.log("file")[0]["path"], world.path("~/data/file").to_str().unwrap());
}

#[test]
fn a_mount_inside_the_project_leaves_nothing_on_the_host() {
    let world = World::new();
    world.write("~/data/file", "data");
    let mount =
        format!("--mount ~/data:{}/new/place --mount ~/data:/usr/share/gabion-data", world.project.display());
    world
        .run(&mount, "cat new/place/file /usr/share/gabion-data/file")
        .exits(0)
        .says("datadata")
        .says("no changes");
    world.run(&format!("{mount} --workspace-mode live"), "true").exits(125).says("would be made on the host");
    assert!(!world.has("new"));
}

#[test]
fn a_link_in_the_project_grants_nothing() {
    let mut world = World::new();
    world.write("~/private/bin/file", SECRET);
    world.host("ln -s ~/private/bin tools; ln -s ~/private data; echo \"gitdir: $HOME/private\" > .git").ok();
    world.set("PATH", format!("{}/tools:/usr/bin:/bin", world.project.display()));
    world.run("", "cat tools/file || cat ~/private/bin/file").fails();
    world.run("--workspace-mode none", "cat ~/private/bin/file").fails();
    for mode in ["review", "none"] {
        world.run(&format!("--workspace-mode {mode} --mount data"), "true").exits(125).says("leads out");
    }
    assert_eq!(world.run("--mount ~/private", "cat data/bin/file").ok(), SECRET);
}

#[test]
fn the_home_directory_is_a_workspace_only_when_it_is_named() {
    let world = World::new();
    world.write("~/.ssh/id_ed25519", SECRET);
    world.write("~/notes", "notes");
    for directory in ["~", "/", "~/.."] {
        world.host(&format!("cd {directory}; $GABION run -- true")).exits(125).says("--workspace");
    }
    world.host("cd ~; $GABION run --workspace-mode none -- true").ok();
    world
        .run("--workspace ~", "cat notes; touch made; ! cat .ssh/id_ed25519")
        .exits(0)
        .says("notes")
        .says("1 added")
        .never_says(SECRET);
    assert!(!world.has("~/made"));
}

#[test]
fn the_state_directory_is_never_visible() {
    for place in ["state", "~/bin/state", "~/shared/state"] {
        let mut world = World::new();
        world.write("~/shared/file", "");
        world.write("~/.config/gabion/config.toml", "");
        world.state = world.path(place);
        let probe = format!("cat {place}/format || ls ~/.config/gabion/config.toml");
        for flags in [
            "",
            "--workspace-mode live",
            "--mount ~/shared:rw",
            "--mount ~/shared --mount ~/.config",
            "--workspace ~ -w project",
        ] {
            world.run(flags, &probe).fails();
        }
        world.run(&format!("--mount {place}/logs"), "true").exits(125).says("never visible");
        world.run(&format!("--show {place}"), &probe).never_says("1\n");
        world.host(&probe).ok();
    }
}

#[test]
fn a_long_or_odd_path_is_no_obstacle() {
    let mut world = World::new();
    world.state = world.root.join("s".repeat(150)).join("a,b:c d\\");
    world.project = world.home.join("my: pro,ject\\ é");
    world.write(".env", SECRET);
    world.run("", "test ! -e .env; touch made").ok();
    world.gabion("apply").ok();
    assert!(world.has("made") && world.log("exec").len() == 2);
}

#[test]
fn the_first_run_needs_no_network_and_no_set_up() {
    if !in_own_namespaces() {
        return;
    }
    give_up_privileges();
    let world = World::new();
    if *TIER == "microvm" {
        // It has to have its kernel.
        world.host("mkdir -p ~/.local/state/gabion; cp -P $GABION_HOME/machines ~/.local/state/gabion").ok();
    }
    assert_eq!(
        world.host("unset GABION_HOME; $GABION run -q -- echo hello; cat ~/.local/state/gabion/format").ok(),
        "hello\n3\n"
    );
}

#[test]
fn an_existing_directory_can_be_renamed() {
    let world = World::new();
    world.host("mkdir -p a/b/locked a/empty x y; echo 1 > a/b/file; echo 2 > a/b/locked/file; echo 3 > x/x; echo 4 > y/y; ln -s b a/link; chmod 555 a/b/locked").ok();
    let exchange = format!("probe syscall {} -100 x -100 y {}", libc::SYS_renameat2, libc::RENAME_EXCHANGE);
    let exchange = if differs(Difference::MissingCalls) { "true".to_owned() } else { exchange };
    let script = format!(
        "probe rename a moved; {exchange}; probe rename x y && exit 1; probe rename moved moved/b/in && exit 1; find . -printf '%p %y %m\\n' | sort"
    );
    let inside = world.run("-q", &script).ok();
    assert_eq!(inside, world.host(&format!("cp -a . ../copy; cd ../copy; {script}")).ok());
    world.gabion("apply").ok();
    world.host("diff -r . ../copy").ok();
    world.run("-q", "probe rename moved /tmp/elsewhere").fails().says("cross-device");
}

#[test]
fn a_project_with_other_mounts_in_it_is_still_reviewed() {
    if !in_own_namespaces() {
        return;
    }
    let world = World::new();
    world.host("mkdir -p src deep/volume ../disk; echo 1 > top; echo 2 > src/file; echo 3 > ../disk/file; mount --bind ../disk deep/volume").ok();
    give_up_privileges();
    for secret in [".env", "src/.env", "deep/volume/.env"] {
        world.write(secret, SECRET);
    }
    let before = world.snapshot();
    world.run("-q", "test -z \"$(find . -name .env)\"; for file in top src/file deep/volume/file; do echo more >> $file; done").ok();
    assert_eq!(world.snapshot(), before);
    assert_eq!(world.changes(), ["modified deep/volume/file", "modified src/file", "modified top"]);
    world.gabion("apply").ok();
    assert_eq!(world.read("~/disk/file"), "3\nmore\n");
    rustix::mount::unmount(world.path("deep/volume"), rustix::mount::UnmountFlags::DETACH).unwrap();
}

#[test]
fn in_live_mode_what_the_host_trusts_later_is_read_only() {
    let world = World::new();
    for file in ["gabion.toml", ".vscode/tasks.json", "sub/.claude/settings.json", "ordinary"] {
        world.write(file, "");
    }
    world.commit_all();
    let before = world.snapshot();
    let attempts = [
        "echo a > .git/hooks/pre-commit",
        "git config core.fsmonitor a",
        "mv .git aside",
        "echo a >> gabion.toml",
        "rm gabion.toml",
        "echo a > .vscode/new.json",
        "echo a > sub/.claude/settings.json",
        "chmod u+s ordinary",
    ];
    for attempt in attempts {
        world.run("--workspace-mode live", attempt).fails();
        world.run("--rm", attempt).ok();
    }
    assert_eq!(world.snapshot(), before);
    world
        .run("--workspace-mode live", "echo a > ordinary; git commit -qam inside; touch .mcp.json")
        .exits(0)
        .says("check what the host will trust: .mcp.json");
    assert_eq!(world.host("git log -1 --format=%s").ok(), "inside\n");
}
