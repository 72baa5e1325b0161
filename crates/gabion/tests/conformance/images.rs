//! Running in an image, and what root may do there. `tests/run images` also runs the rest of this suite in one.

use serde_json::json;
use tar::EntryType;

use crate::support::images::*;
use crate::support::*;

#[test]
fn the_images_environment_user_entry_point_and_directory_apply() {
    let mut world = World::new();
    world.set("LANG", "of-the-host");
    let config = json!({ "User": "alice", "Env": ["PATH=/bin", "OWN=a=b"], "Entrypoint": ["echo", "entry"], "Cmd": ["usual"], "WorkingDir": "/made/up" });
    world.import_layers("app", config, &[]).ok();
    world.write("file", "project");
    for (arguments, printed) in [
        ("", "entry usual\n"),
        ("-- given", "entry given\n"),
        ("--entrypoint pwd", "/made/up\n"),
        ("--entrypoint id -- -un", "alice\n"),
        ("--entrypoint id -u bob:staff", "uid=2000(bob) gid=50(staff) groups=50(staff)\n"),
        ("--entrypoint id -u 4321", "uid=4321 gid=0(root) groups=0(root)\n"),
        ("--entrypoint= -w /workspace -- cat file", "project"),
    ] {
        assert_eq!(world.gabion(&format!("run -q --image app {arguments}")).ok(), printed);
    }
    assert_eq!(
        world.run("--image app --entrypoint= -e MORE=1", "echo $PATH $OWN $HOME $MORE $LANG").ok(),
        "/bin a=b /home/alice 1\n"
    );
    world.gabion("run --image app --entrypoint id").says("gid=1000(alice)").says("50(staff)");
    world.gabion("run --image app -u carol").exits(125).says("no user carol");
    world.gabion("run --image app -u 70000").exits(125).says("65535");
    world.gabion("run -u root -- true").exits(125).says("--image");
}

#[test]
fn whoever_the_user_is_the_project_is_theirs_and_waits_for_review() {
    let world = World::with_image();
    world.write(".env", SECRET);
    for user in ["root", "alice", "bob"] {
        world
            .host("rm -rf made; mkdir -p dir; echo old > dir/file; chmod 700 . dir; chmod 600 dir/file")
            .ok();
        let script = "test $(pwd) = /workspace -a ! -e .env; umask 77; mv dir moved; probe rename moved dir; echo new > dir/file; mkdir made; id -un > made/by";
        world.run(&format!("--image base -u {user}"), script).exits(0).says("1 changed, 1 added");
        assert_eq!(world.read("dir/file"), "old\n");
        world.gabion("apply").ok();
        assert_eq!(
            world.host("cat dir/file made/by; test -O made/by -a -G made/by -a -O made").ok(),
            format!("new\n{user}\n")
        );
        world.run(&format!("--image base -u {user} --workspace-mode live"), "touch direct").ok();
        world.host("test -O direct -a -G direct; rm direct").ok();
    }
}

#[test]
fn no_mount_and_no_home_of_the_images_opens_the_project() {
    let world = World::with_image();
    world.write("~/code/shop/.env", SECRET);
    let flags = "--image base --workspace ../code/shop --mount ~/code";
    world.run(&format!("{flags}:rw"), "true").exits(125).says("a place of its own");
    world.run(&format!("{flags}:/code:rw"), "test -d /code/shop; cat /code/shop/.env").fails().says("denied");
    let users = Tar::default().file("etc/passwd", "root:x:0:0::/workspace:/bin/sh\n").bytes();
    world.import_layers("homely", json!({}), &[users]).ok();
    world.run("--image homely --workspace-mode live", "test -e ~/.gitconfig").ok();
    world.run("--image base -u bob --mount .:/home:rw", "true").ok();
    assert_eq!(world.host("ls -A").ok(), "");
    world.import_layers("deep", json!({ "WorkingDir": "/a".repeat(20_000) }), &[]).ok();
    world.run("--image deep", "true").exits(125).says("too long");
}

#[test]
fn an_empty_image_runs_a_static_program_and_takes_copies() {
    let world = World::new();
    world.write("~/empty.tar", Tar::default().bytes());
    world.host("cp ~/bin/probe .; $GABION image import ~/empty.tar -t empty; $GABION run --image empty -- ./probe nothing").ok();
    world.gabion("run --image empty -- sh").exits(127);
    world.host("$GABION create --name box --image empty; $GABION cp probe box:/; $GABION exec box /probe nothing; $GABION cp box:/probe back; cmp probe back").ok();
}

#[test]
fn root_has_several_users_and_none_is_the_hosts_root() {
    let world = World::with_image();
    let setuid = Tar::default().entry(
        EntryType::Regular,
        "usr/bin/root-probe",
        (0o4755, 0),
        "",
        &std::fs::read(&*PROBE).unwrap(),
    );
    world.import_layers("setuid", json!({}), &[setuid.bytes()]).ok();
    world.create("box", "--image setuid");
    // Case 7.
    let script = "mkdir -p /a/locked; touch /a/locked/file /workspace/given; chown -R 123:456 /a /workspace/given; chmod 0 /a/locked
        tar -C / -cf /tmp/a.tar a; mkdir /b; tar -C /b -xf /tmp/a.tar; stat -c %u:%g /b/a/locked/file; su bob -c 'id -u; echo > /dev/stdout'";
    assert_eq!(world.exec("box", script).ok(), "123:456\n2000\n\n");
    assert_eq!(world.exec("box", "sudo -E A=1 sh -c 'echo $A'; sudo -u bob id -un").ok(), "1\nbob\n");
    let as_user = |user: &str, script: &str| {
        output(world.command(&*GABION).args(["exec", "box", "-u", user, "--", "sh", "-ec", script]))
    };
    as_user("alice", "test $HOME = /home/alice; touch ~/own /workspace/own").ok();
    for denied in [
        "cat /home/alice/own",
        "probe rename /a /c",
        "probe rename /usr/bin /usr/other",
        "kill -0 $(pidof probe)",
    ] {
        let _other = Running::of(world.command(&*GABION).args([
            "exec",
            "box",
            "--",
            "sh",
            "-c",
            "probe wait & echo up; cat; kill $!",
        ]));
        as_user("bob", denied).fails();
    }
    if differs(Difference::NoSetId) {
        as_user("bob", "root-probe rename /a /c").fails();
        world.exec("box", "probe rename /a /c; probe rename /home /people").ok();
    } else {
        as_user("bob", "root-probe rename /a /c; root-probe rename /home /people").ok();
    }
    assert_eq!(world.exec("box", "stat -c %u /c /people/alice").ok(), "123\n1000\n");

    let running = world.start("--image base", "su bob -c 'echo up; cat'");
    let users: Vec<String> = descendants(running.pid())[1..]
        .iter()
        .map(|pid| status_of(*pid, "Uid") + "\t" + &status_of(*pid, "Gid"))
        .collect();
    assert!(
        users.len() >= 2
            && (users[0] != users[1] || has_own_kernel())
            && users.iter().all(|ids| ids.split('\t').all(|id| id != "0")),
        "{users:?}"
    );
    drop(running);
    world.host("$GABION apply box; test -O given; $GABION rm --force box; $GABION prune --force; $GABION image rm base setuid").ok();
    wait_until("nothing is left", || {
        world
            .host("$GABION prune; cd $GABION_HOME; find sandboxes trash images/* -mindepth 1")
            .ok()
            .is_empty()
    });
}

#[test]
fn root_cannot_take_a_wall_down() {
    let world = World::with_image();
    world.write(".env", SECRET);
    world.write("~/shared/file", "old");
    world.write(".git/hooks/pre-commit", "");
    let flags = "--image base --mount ~/shared:/shared --workspace-mode live";
    let owns_kernel = differs(Difference::RootOwnsKernel);
    let capabilities = world.run(flags, "grep -E 'CapEff|CapBnd' /proc/self/status").ok();
    assert_eq!(
        capabilities == "CapEff:\t00000000000005fb\nCapBnd:\t00000000000005fb\n",
        !owns_kernel,
        "{capabilities}"
    );
    for attempt in [
        "cat .env",
        "umount /workspace/.env",
        "mv .env moved",
        "rm .env",
        "echo new > /shared/file",
        "mount -o remount,bind,rw /shared || :; umount /shared || :; echo new > /shared/file",
        "echo new > .git/hooks/pre-commit",
        "mv .git/hooks .git/aside",
        "touch made; chmod u+s made",
        "mknod /disk b 8 0",
        "probe greeting blocked.test:443",
    ] {
        world.run(flags, attempt).fails();
    }
    let on_kernel = [
        "mount -t tmpfs none /tmp",
        "mount -o remount,rw /shared",
        "unshare -m true",
        "chroot / true",
        "ip link set lo down",
        "hostname other",
        "echo 1 > /proc/sys/kernel/shmmni",
        if has_own_kernel() { "exec 3< /proc/1/mem" } else { "chmod 600 /dev/null || cat /proc/1/environ" },
        if differs(Difference::OpenProc) {
            "exec 3< /proc/2/fd/0 || kill -0 2"
        } else {
            "ls -l /proc/1/fd/0 | grep /dev"
        },
        "ulimit -f unlimited",
        &format!("probe syscall {} {} 1", libc::SYS_ptrace, libc::PTRACE_SEIZE),
    ];
    if owns_kernel {
        // Past the guest's own limits, the host's still hold.
        let fill = "ulimit -f unlimited; head -c 40000000 /dev/zero > /large";
        world.run("--image base --disk 16m", fill).never_says("exited 0");
    } else {
        on_kernel.into_iter().for_each(|attempt| drop(world.run(flags, attempt).fails()));
    }
    assert_eq!(
        world.run(flags, "kill -KILL 1; kill -STOP 1; /bin/echo alive; cat /shared/file").ok(),
        "alive\nold"
    );
    world.run(flags, "chmod 777 .; su bob -c 'touch by-bob'; chown bob made").ok();
    assert!(world.host("stat -c %u by-bob made").ok().lines().all(|id| id.parse::<u32>().unwrap() > 65_535));

    world
        .run(
            if has_own_kernel() { "--image base --timeout 8s" } else { "--image base --timeout 1s" },
            "su bob -c 'trap \"\" TERM; probe wait'",
        )
        .exits(124);
    assert!(world.log("exec").iter().any(|record| record["argv"] == json!(["probe", "wait"])));
    world.run("--image base --disk 16m", "su bob -c 'umask 777; for i in $(seq 999); do head -c 1000000 /dev/zero > ~/$i; done; probe wait'").says("--disk");
    let each = "for user in root alice bob; do su $user -c 'for i in $(seq 12); do probe wait & done; wait' & done; wait";
    world
        .run(
            if has_own_kernel() {
                "--image base --pids 20 --timeout 15s"
            } else {
                "--image base --pids 20 --timeout 5s"
            },
            each,
        )
        .says("--pids");
}

#[test]
fn with_one_id_changes_of_owner_succeed_and_doctor_says_what_is_lost() {
    let world = World::new();
    world.write("~/base.tar", &*SYSTEM);
    let outcome = world.with_one_id(
        "$GABION image import ~/base.tar -t base; $GABION doctor || :
        $GABION run --image base -- sh -ec 'touch /file; sudo chown 123:456 /file; su bob -c true; stat -c owner=%u /file'
        $GABION run --image base -u alice -- sh -ec 'sudo touch /etc/installed; echo id=$(id -u)'",
    );
    outcome
        .exits(0)
        .says("owner=0")
        .says("id=1000")
        .says("it has only one id")
        .says("su and chown do nothing");
}

#[test]
fn snapshots_forks_and_prune_cover_images() {
    let world = World::with_image();
    world.create("box", "--image base -u bob");
    let check = "stat -c %u:%a /own; test ! -e /bin/yes -a ! -e /home/alice; cat /own";
    output(world.command(&*GABION).args(["exec", "box", "-u", "0", "--", "sh", "-ec"]).arg(
        "echo saved > /own; chown 77 /own; chmod 4755 /own; rm /bin/yes; rm -r /home; mkdir -p /home/bob; echo x >> /etc/hosts; touch /workspace/file; sleep 600 &",
    ))
    .ok();
    world
        .host("$GABION snapshot box snap; $GABION fork box --name twin; $GABION image commit snap -t saved")
        .ok();
    world
        .host(
            "$GABION image rm base; $GABION prune; $GABION reset box; $GABION stop twin; $GABION start twin",
        )
        .ok();
    world.exec("box", "test ! -e /own -a -e /bin/yes").ok();
    world.gabion("rollback box snap").ok();
    for outcome in [
        world.exec("box", check),
        world.exec("twin", check),
        world.run("--snapshot snap", check),
        world.run("--image saved", check),
    ] {
        assert_eq!(outcome.ok(), "77:4755\nsaved\n");
    }
    world
        .run("--image saved --workspace-mode none", "test ! -e /workspace/file; ! grep -x x /etc/hosts")
        .ok();
    assert_eq!(world.gabion("inspect twin --json").json()["image"], "base:latest");
    world.run("--snapshot snap --image saved", "true").exits(125).says("taken with base:latest");
    world.host("$GABION create --name plain; $GABION snapshot plain tools").ok();
    world.gabion("rollback plain snap").exits(125).says("--snapshot snap");
    world.gabion("image commit tools -t tools").exits(125).says("the host's tools");
    world.gabion("image rm savde").exits(125).says("did you mean saved:latest?");
    world.host("$GABION rm --force box twin plain; $GABION snapshots rm snap; $GABION image rm $($GABION image ls | awk '/saved/ { print $2 }')").ok();
    wait_until("no layer is left", || {
        world.gabion("prune --force").code == 0
            && [world.shelf("unpacked"), world.shelf("blobs")].concat().is_empty()
    });
}

#[test]
fn many_starts_at_once_all_get_the_hosts_certificates() {
    let world = World::with_image();
    let start =
        "SSL_CERT_FILE=~/ca.pem $GABION run -q --image base -- sh -c 'grep -q OfTheHost $SSL_CERT_FILE'";
    world.write("~/ca.pem", "-----BEGIN CERTIFICATE-----\nOfTheHost\n-----END CERTIFICATE-----\n");
    // A changed file is joined with the image's anew, by each start that finds that not done yet.
    let round = format!("touch ~/ca.pem; for i in $(seq 12); do ({start} || touch ~/failed) & done; wait");
    world.host(&format!("for round in 1 2 3; do {round}; done; test ! -e ~/failed")).ok();
}
