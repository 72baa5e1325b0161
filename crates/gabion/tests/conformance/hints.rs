//! After a failure the summary names the wall and the flag, and `--trace` lists all that a command looked for.

use std::net::TcpListener;

use crate::support::*;

/// In an image, paths and programs are the image's, so only one test is for images.
fn world() -> Option<World> {
    if is_in_image() { None } else { Some(World::new()) }
}

fn traced_world() -> Option<World> {
    if *TIER == "gvisor" {
        World::new().run("--trace", "true").exits(125).says("--trace");
        return None;
    }
    world()
}

/// Returns a path of the host as a hint writes it.
fn shown(world: &World, path: &str) -> String {
    world.path(path).display().to_string()
}

/// Returns the flags that follow `lead` in Gabion's messages.
#[track_caller]
fn flags_after(outcome: &Outcome, lead: &str) -> String {
    let flags: Vec<&str> = outcome.stderr.lines().filter_map(|line| Some(line.split_once(lead)?.1)).collect();
    assert!(!flags.is_empty(), "no {lead:?} in {outcome:#?}");
    flags.join(" ")
}

/// The script must fail, be advised exactly `expected`, and work with that.
#[track_caller]
fn works_as_advised(world: &World, script: &str, expected: &str) {
    let flags = flags_after(&world.run("--rm", script).fails(), ", add: ");
    assert_eq!(flags, expected);
    world.run(&format!("--rm {flags}"), script).ok();
    world.run(&format!("--rm {flags}"), &format!("{script}; false")).fails().never_says("add: ");
}

#[test]
fn a_missing_path_that_the_host_has_is_named_with_its_flag() {
    let Some(world) = world() else { return };
    world.write("~/sdk/data.txt", "data");
    world.write("~/sdk/other.txt", "other");
    let mount = format!("--mount {}", shown(&world, "~/sdk/data.txt"));
    works_as_advised(&world, "cat ~/sdk/data.txt", &mount);
    works_as_advised(&world, "cat ../sdk/data.txt 2>&1", &mount);
    works_as_advised(&world, "ls ~/sdk ~/sdk/data.txt", &format!("--mount {}", shown(&world, "~/sdk")));
    works_as_advised(&world, "cat ~/sdk/*.txt", &format!("--mount {}", shown(&world, "~/sdk")));
    world.host("ln -s ../sdk/data.txt linked").ok();
    works_as_advised(&world, "cat linked", &mount);

    let coloured = r"printf '\033[31mError: ENOENT, open \033[1m%s\033[0m.\n' ~/sdk/data.txt; false";
    world.run("", coloured).says(&mount);
    world.write("~/my sdk/a file", "");
    world.run("", "cat ~/'my sdk/a file'").says(&format!("--mount '{}'", shown(&world, "~/my sdk/a file")));
    world.write_script("~/sdk/tool", "true");
    let tool = shown(&world, "~/sdk/tool");
    world.gabion(&format!("run -- {tool}")).exits(127).says(&format!("add: --mount {tool}\n"));

    world.create("box", "");
    world.exec("box", "cat ~/sdk/data.txt").says(&format!("create the sandbox with: {mount}\n"));
    world.exec("box", "false").never_says("--mount");
}

#[test]
fn there_is_no_hint_where_no_wall_was_in_the_way() {
    let Some(world) = world() else { return };
    world.write("~/sdk/data.txt", "data");
    world.write("kept.txt", "");
    for script in [
        "cat ~/sdk/absent",
        "echo ~/sdk/data.txt; false",
        "rm kept.txt; cat kept.txt",
        "cat ~/sdk/data.txt || true",
    ] {
        world.run("--rm", script).never_says("on the host");
    }
    world.run("-q", "cat ~/sdk/data.txt").fails().never_says("gabion: ");
    world
        .run("--workspace-mode none", &format!("cat {}", shown(&world, "kept.txt")))
        .fails()
        .never_says("add: ");
}

#[test]
fn output_cannot_have_a_secret_or_a_broad_directory_advised() {
    let Some(world) = world() else { return };
    for path in [
        "~/.ssh/config",
        "~/.docker/config.json",
        "~/.npmrc.bak",
        "~/.config/app/login",
        "~/odd\x1b[2J:name/file",
    ] {
        world.write(path, SECRET);
    }
    world.write("~/Documents/letter", "");
    world.write(".aws/config", SECRET);
    world.host("chmod 600 ~/.config/app/login; ln -s .ssh ~/harmless; ln -s ~/.ssh inner; ln -s ~ ~/all; ln -s ~/odd* odd").ok();
    let paths = "~ .. / /etc /etc/shadow /var /proc/1/environ ~/.config ~/Documents ~/all ~/.ssh ~/.ssh/config ~/.docker ~/.npmrc.bak \
        ~/.config/app/login ~/harmless/config inner/config .aws .aws/config odd/file ~/../state ~/../state/format";
    let complain = |path: &str| format!("echo {path}: No such file or directory >&2");
    for path in paths.split_whitespace() {
        world.run("", &format!("{}; false", complain(path))).fails().never_says("add: ").never_says("\x1b");
    }
    world.run("", "cat ~/.ssh/config").says("may hold a secret");
    world.run("", &format!("{}; false", complain("~/Documents/letter"))).says("add: --mount");
}

#[test]
fn a_hidden_file_and_a_read_only_mount_explain_themselves() {
    let Some(world) = world() else { return };
    world.write(".env", SECRET);
    world.write("data.db", "");
    works_as_advised(&world, "cat .env > /dev/null", &format!("--show {}", shown(&world, ".env")));
    world.run("--hide *.db", "cat data.db").says("a hide pattern matches it").never_says("add: ");

    world.write("~/sdk/data.txt", "data");
    let flags = flags_after(&world.run("--mount ~/sdk", "touch ~/sdk/new").fails(), ", add: ");
    assert_eq!(flags, format!("--mount {}:cow", shown(&world, "~/sdk")));
    world.run(&flags, "touch ~/sdk/new").ok();
}

/// For each ecosystem: its tool, its manifest, and that manifest's way to depend on `PATH`.
const DEPENDENCIES: [(&str, &str, &str); 6] = [
    ("cargo", "Cargo.toml", "[target.'cfg(unix)'.dev-dependencies]\nlib = { path = 'PATH' }"),
    ("npm", "package.json", r#"{"dependencies": {"lib": "file:PATH"}}"#),
    ("pnpm", "package.json", r#"{"devDependencies": {"lib": "link:PATH"}}"#),
    ("go", "go.mod", "module app\nreplace (\n\texample.test/lib v1.0.0 => PATH // ours\n)"),
    ("uv", "pyproject.toml", "[tool.uv.sources]\nlib = { path = 'PATH', editable = true }"),
    ("pip3", "pyproject.toml", "[project]\ndependencies = ['lib @ file:PATH']"),
];

#[test]
fn dependencies_beside_the_project_are_found_in_its_manifests() {
    for (tool, name, manifest) in DEPENDENCIES {
        let Some(world) = world() else { return };
        world.write_script(&format!("~/bin/{tool}"), "test -d ../lib -a -d ../base");
        world.write(name, manifest.replace("PATH", "../lib"));
        world.write(&format!("~/lib/{name}"), manifest.replace("PATH", "../base"));
        world.write(&format!("~/base/{name}"), manifest.replace("PATH", "../lib"));
        works_as_advised(
            &world,
            tool,
            &format!("--mount {} --mount {}", shown(&world, "~/lib"), shown(&world, "~/base")),
        );
        world.run("", "false").never_says("depends on");
    }
}

#[test]
fn a_manifest_cannot_have_what_is_no_package_advised() {
    let Some(world) = world() else { return };
    world.write_script("~/bin/npm", "false");
    for path in ["~/package.json", "~/.ssh/package.json", "~/notes/diary"] {
        world.write(path, r#"{"workspaces": ["*"]}"#);
    }
    world.host("ln -s ~/.ssh ~/lib").ok();
    let hostile = r#"{"dependencies": {"a": "file:..", "b": "file:../.ssh", "c": "file:../notes", "d": "link:../lib",
        "e": "file:../notes/diary", "f": "file:/", "g": "workspace:*", "h": 7}}"#;
    for manifest in [hostile, "[", &"[".repeat(100_000)] {
        world.write("package.json", manifest);
        world.run("", "npm").exits(1).never_says("add: ");
    }
    world.host("rm package.json; mkfifo package.json").ok();
    world.run("", "npm").exits(1);
}

#[test]
fn a_workspace_above_the_project_is_named_when_the_project_needs_it() {
    let inherits = r#"{"dependencies": {"lib": "workspace:*"}}"#;
    let cases = [
        ("cargo", "Cargo.toml", "[package]\nedition.workspace = true", "Cargo.toml", "[workspace]", ""),
        ("pnpm", "package.json", inherits, "pnpm-workspace.yaml", "packages:\n  - 'apps/*'", ""),
        ("npm", "package.json", "{}", "package.json", r#"{"workspaces": ["apps/*"]}"#, "Cannot find module"),
        (
            "go",
            "go.mod",
            "module app",
            "go.work",
            "use (\n\t./apps/web\n)",
            "no required module provides package",
        ),
        (
            "uv",
            "pyproject.toml",
            "[tool.uv.sources]\nlib.workspace = true",
            "pyproject.toml",
            "[tool.uv.workspace]",
            "",
        ),
    ];
    for (tool, name, manifest, root_name, root_manifest, complaint) in cases {
        let Some(mut world) = world() else { return };
        let root = world.project.clone();
        world.write(root_name, root_manifest);
        world.write(&format!("apps/web/{name}"), manifest);
        world.write(&format!("elsewhere/{name}"), "");
        world.write_script(
            &format!("~/bin/{tool}"),
            &format!("test -e ../../{root_name} || ! echo {complaint}"),
        );
        world.project = root.join("apps/web");
        works_as_advised(&world, tool, &format!("--workspace {} -w apps/web", root.display()));
        world.project = root.join("elsewhere");
        world.run("", tool).fails().never_says("--workspace");
    }
}

#[test]
fn in_an_image_a_dependency_is_mounted_where_the_manifest_looks_for_it() {
    if is_in_image() {
        return;
    }
    let world = World::with_image();
    world.write_script("cargo", "test -d ../shared");
    world.write("Cargo.toml", "[dependencies]\nshared.path = '../shared'\nlib.path = '../lib'");
    world.write("~/shared/Cargo.toml", "");
    world.write("~/lib/Cargo.toml", "");
    let flags = flags_after(&world.run("--image base", "./cargo").fails(), ", add: ");
    assert_eq!(flags, format!("--mount {}:/shared", shown(&world, "~/shared")));
    world.run(&format!("--image base {flags}"), "./cargo; false").fails().never_says("add: ");
    world.run(&format!("--image base {flags}"), "./cargo").ok();
    world.run("--image base", "cat /usr/bin/strace").fails().never_says("add: ");
    world.run("--image base", "echo sudo: not found; false").fails().never_says("--image");
}

#[test]
fn a_server_on_the_hosts_loopback_is_named_and_not_connected_to() {
    let world = World::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let flag = format!("--host-port {port}");
    let complaint = format!("echo connect ECONNREFUSED 127.0.0.1:{port}; false");
    world.run("", &complaint).says(&format!("add: {flag}\n"));
    world.run(&flag, &complaint).never_says("add: ");
    // The probe does not say which port it has tried, and gVisor's guest does not see the call.
    let probe =
        format!("probe talk 127.0.0.1:{port} > /tmp/said 2>&1 || {{ echo Connection refused; false; }}");
    if *TIER != "gvisor" {
        world.run("", &probe).fails().says(&format!("add: {flag}\n"));
    }
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
    drop(server);
    world.run("", &complaint).never_says("--host-port");
}

#[test]
fn a_forbidden_call_a_browsers_sandbox_and_sudo_are_explained() {
    let Some(world) = world() else { return };
    let flags =
        if *TIER == "microvm" { "add: --image IMAGE\n" } else { "add: --isolation microvm --image IMAGE\n" };
    world.run("", "unshare --user true").fails().says("making a namespace is forbidden").says(flags);
    world.run("", "chroot /usr true || false").fails().says("chroot is forbidden");
    world.run("", "echo /mount/notes: Permission denied; false").never_says("forbidden");
    world.run("", "sudo -n true || false").fails().says("sudo does not work").says("add: --image IMAGE\n");
    let chromium = "[1:1:ERROR:zygote_host_impl_linux.cc:130] No usable sandbox! If this is a Debian system, please install";
    world.run("", &format!("echo '{chromium}'; false")).says("start the browser with --no-sandbox");
}

#[test]
fn a_parent_learns_nothing_of_the_host_from_its_childs_failure() {
    let Some(world) = world() else { return };
    world.write("~/sdk/data.txt", "data");
    let script = "gabion run --rm -- cat ~/sdk/data.txt > /tmp/said 2>&1 || cat /tmp/said";
    let said = world.run("--delegate", script).ok();
    assert!(said.contains("exited 1") && !said.contains("on the host"), "{said}");
    world.run("--delegate", "gabion run --trace -- true").exits(125).says("a child cannot have --trace");
}

#[test]
fn a_trace_lists_what_was_looked_for_in_silence_and_its_settings_give_all_of_it() {
    let Some(world) = traced_world() else { return };
    for path in ["~/sdk/data.txt", "~/a \"b\"/c", "~/models/small", "~/.ssh/config", ".env"] {
        world.write(path, "");
    }
    world.host("ln -s ../models models").ok();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let script = format!(
        "exec 2> /dev/null
        for path in ~/sdk/data.txt ~/a\\ \\\"b\\\"/c ~/absent ~/.ssh/config .env; do env test -e \"$path\" && echo found; done
        (cd /tmp; cat $OLDPWD/models/small) && echo found
        curl -s -m 0.2 localhost:{port} || true"
    );
    let outcome = world.run("-q --trace", &format!("{script}; curl -s site.test || true")).exits(0);
    let outcome = outcome.never_says("absent").never_says("found").says(".ssh/config is not in the sandbox");
    let flags = flags_after(&outcome, "as flags: ");
    for flag in [
        format!("--mount {} ", shown(&world, "~/sdk/data.txt")),
        format!("--mount {} ", shown(&world, "~/models/small")),
        format!("--host-port {port} --allow site.test"),
    ] {
        assert!(flags.contains(&flag), "{flags}");
    }
    assert!(!flags.contains(".ssh") && !flags.contains("--show"), "{flags}");

    let (_, settings) = outcome.stderr.split_once("in gabion.toml:\n").unwrap();
    assert!(settings.contains("\"~/sdk/data.txt\""), "{settings}");
    world.write("gabion.toml", format!("{settings}trace = true\n"));
    world.run("", "true").never_says("trace:");
    world.gabion("trust").ok();
    let again = world.run("-q", &script).says("trace:").never_says("data.txt").never_says("--host-port");
    assert_eq!(again.ok(), "found\n".repeat(3));
}

#[test]
fn each_command_of_a_lasting_sandbox_has_its_own_trace() {
    let Some(world) = traced_world() else { return };
    world.write("~/sdk/data.txt", "");
    world.create("box", "--trace");
    for _ in 0..2 {
        world
            .exec("box", "probe apart nothing || true; test ! -e ~/sdk/data.txt")
            .exits(0)
            .says("sdk/data.txt");
        world.gabion("pause box").ok();
        world.gabion("resume box").ok();
        world.exec("box", "true").exits(0).says("trace:").never_says("data.txt");
    }
}

#[test]
fn a_trace_changes_nothing_of_what_signals_and_debuggers_do() {
    let Some(world) = traced_world() else { return };
    let program = "
import ctypes, os, select, signal, subprocess, sys, threading
libc = ctypes.CDLL(None)

# A signal that is handled fails no look-up, and still ends an `open` that waits.
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
print(all(libc.access(b'/usr', 0) == 0 for _ in range(3000)))
os.mkfifo('/tmp/fifo')
print(libc.open(b'/tmp/fifo', os.O_RDONLY))
signal.setitimer(signal.ITIMER_REAL, 0)

# A signal that is ignored ends no wait, and cuts no write short.
children = [subprocess.Popen(['sleep', seconds]) for seconds in ['0.1', '0.2']]
reader = subprocess.Popen('sleep 0.4; cksum', shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
data = os.urandom(1000000)
print(os.write(reader.stdin.fileno(), data))
print(reader.communicate()[0] == subprocess.check_output('cksum', input=data))
children.append(subprocess.Popen(['sleep', '0.1']))
poller = select.epoll()
print(libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, 400))

# A thread can run a program, which is traced too.
sys.stdout.flush()
threading.Thread(target=os.execlp, args=['test', 'test', '!', '-e', os.path.expanduser('~/sdk')]).start()
";
    world.write("program.py", program);
    world.write("~/sdk/data.txt", "");
    let outcome =
        world.run("--rm --trace --timeout 120", "/usr/bin/python3 program.py").says("sdk is on the host");
    assert_eq!(outcome.ok(), "True\n-1\n1000000\nTrue\n0\n");
    world.run("--trace", "strace -f -e trace=execve dash -c '/bin/true; :'").exits(0).says("\"/bin/true\"");
    let status = "grep TracerPid /proc/self/status";
    assert_eq!(world.run("-q", status).ok(), "TracerPid:\t0\n");
}
