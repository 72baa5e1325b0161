use crate::support::*;

#[test]
fn secrets_are_hidden_in_every_mode_unless_shown() {
    let world = World::new();
    let secrets = [".env", "api/.env.production", "deploy/id_rsa", "tls/server.pem", ".aws/credentials"];
    secrets.iter().for_each(|file| world.write(file, SECRET));
    world.write(".env.example", "example ");
    world.write("tls/ca.pem", "-----BEGIN CERTIFICATE----- ");
    world.write("py/.env/pyvenv.cfg", "environment");
    for mode in ["review", "live", "read-only"] {
        let visible = world.run(
            &format!("--workspace-mode {mode}"),
            "cat .env.example tls/ca.pem py/.env/pyvenv.cfg; grep -rs made-up . || true",
        );
        assert_eq!(
            visible.says(".env, ").says("hidden").ok(),
            "example -----BEGIN CERTIFICATE----- environment"
        );
        for file in secrets {
            assert_eq!(
                world
                    .run(&format!("--workspace-mode {mode} --show {file}"), "grep -rhs made-up . || true")
                    .ok()
                    .trim(),
                SECRET
            );
        }
    }
}

#[test]
fn hide_takes_names_and_paths() {
    let world = World::new();
    for file in ["a/b/data.db", "config/prod.yml", "logs/today", "~/data/other.db", "~/bin/helper"] {
        world.write(file, SECRET);
    }
    let cases = [
        ("*.db", "a/b/data.db"),
        ("*.db", "~/data/other.db"),
        ("config/prod.yml", "config/prod.yml"),
        ("a/**/*.db", "a/b/data.db"),
        ("logs/", "logs/today"),
        ("~/bin/help*", "~/bin/helper"),
        ("/usr/bin/yes", "/usr/bin/yes"),
        ("/etc/ssl", "/etc/ssl/certs/ca-certificates.crt"),
    ];
    // An image has none of the last three of the host.
    for (pattern, file) in &cases[..cases.len() - if is_in_image() { 3 } else { 0 }] {
        world.run(&format!("--mount ~/data --hide {pattern}"), &format!("cat {file}")).fails();
        world.run("--mount ~/data", &format!("cat {file} > /dev/null")).ok();
    }
}

#[test]
fn a_linked_secret_is_unreadable_by_either_name() {
    let world = World::new();
    world.write("config/values", SECRET);
    world.write("~/data/values", SECRET);
    world.host("mkdir a b c; ln -s config/values .env; ln -s ~/data/values a/.env; ln -s missing/file b/.env; ln -s .env c/.env; ln -s config alias").ok();
    for mode in ["review", "live"] {
        let flags = format!("--workspace-mode {mode} --mount ~/data");
        world.run(&flags, "cat .env || cat config/values || cat alias/values || cat a/.env || cat ~/data/values || test -e b/missing").fails();
        assert_eq!(
            world.run(&format!("{flags} --show .env --show a/.env"), "cat .env a/.env").ok(),
            SECRET.repeat(2)
        );
    }
    world.write("plain/file", SECRET);
    world.host("ln -s plain/file named").ok();
    world.run("--hide named", "cat named || cat plain/file").fails();
}

#[test]
fn a_secret_stays_hidden_when_the_host_replaces_it() {
    let world = World::new();
    world.write(".env", SECRET);
    let mut running = world.start("-q", "echo up; cat; cat .env");
    world.host("cp .env new; mv new .env").ok();
    running.finish().fails();
}

#[test]
fn a_hidden_file_is_absent_from_the_diff_and_survives_apply() {
    for script in
        ["mv app moved", "rm -r app", "rm -r app; mkdir app", "echo other > app/.env", "rm -r app; touch app"]
    {
        let world = World::new();
        world.write("app/.env", SECRET);
        world.write("app/code", "");
        world.run("", script).ok();
        assert_eq!(
            world.changes().iter().any(|change| change.contains(".env")),
            script.contains(".env"),
            "{script}"
        );
        world.gabion("apply");
        world.gabion("apply -- app/.env");
        assert_eq!(world.read("app/.env"), SECRET, "{script}");
        assert_eq!(world.has("app/code"), script.contains(".env"), "{script}");
    }
}

#[test]
fn deep_and_numerous_secrets_are_all_hidden_and_new_ones_are_found() {
    let world = World::new();
    let deep = "d/".repeat(40);
    world.write(&format!("{deep}.env"), SECRET);
    (0..2500).for_each(|index| world.write(&format!("services/{index}/.env"), SECRET));
    let count = "find . -name '*.env' | wc -l";
    for _ in 0..2 {
        assert_eq!(world.run("", count).says("and 2498 more hidden").ok(), "0\n");
    }
    world.write(&format!("{deep}late.env"), SECRET);
    world.write("services/2400/more/.env", SECRET);
    world.host("chmod 750 services/7").ok();
    assert_eq!(world.run("", &format!("{count}; stat -c %a services/7")).ok(), "0\n750\n");
    world.host("chmod 700 services/7").ok();
    assert_eq!(world.run("", "touch services/7/made; stat -c %a services/7").ok(), "700\n");
    assert_eq!(world.changes(), ["added services/7/made"]);
    assert_eq!(world.run("--show .", count).ok(), "2503\n");
}

#[test]
fn a_bundle_that_gains_a_key_is_hidden() {
    let world = World::new();
    world.write("bundle.pem", "-----BEGIN CERTIFICATE-----\n");
    // Long enough for the survey to be remembered.
    std::thread::sleep(std::time::Duration::from_millis(50));
    world.run("", "cat bundle.pem").ok();
    world.host("echo '-----BEGIN PRIVATE KEY-----' >> bundle.pem").ok();
    world.run("", "cat bundle.pem").fails();
}

#[test]
fn showing_a_link_of_the_project_reveals_no_other_secret() {
    let world = World::new();
    world.write(".env", SECRET);
    world.host("ln -s / .env.test").ok();
    world.run("--show .env.test", "cat .env").fails();
    assert_eq!(world.run("--show .env.test --show .env", "cat .env").ok(), SECRET);
}

#[test]
fn a_live_run_cannot_move_a_secret_to_where_the_next_one_sees_it() {
    let world = World::new();
    world.commit_all();
    for file in [".docker/config.json", "api/.env", "values/linked", "refs/clone/.git/config"] {
        world.write(file, format!("token = {SECRET}\n"));
    }
    world.host(&format!("ln -s values/linked .env; git remote add origin https://me:{SECRET}@git.test/; git branch fix.key")).ok();
    let moves = "mv .git/HEAD .git/H; mkdir -p x/.git/refs; mv api x/.git/refs; probe rename .docker d || rm .env || probe rename values v";
    world.run("--workspace-mode live", moves).fails();
    world.run("", "grep -r made-up .").fails();
    world.run("", "test -e .git/refs/heads/fix.key").ok();
    assert_eq!(world.run("--show .", "grep -rl made-up . | wc -l").ok(), "5\n");
}

#[test]
fn a_pattern_cannot_be_led_in_circles() {
    let world = World::new();
    world.host("mkdir ~/loop; cd ~/loop; for name in a b c d; do ln -s . $name; done").ok();
    world.run(&format!("--hide ~/loop/{}x", "*/".repeat(24)), "true").ok();
}

#[test]
fn hide_holds_inside_a_secret_directory_that_is_shown() {
    let world = World::new();
    world.write(".aws/credentials", SECRET);
    world.write(".aws/deep/.ssh/credentials", SECRET);
    world.write(".aws/config", "plain");
    for pattern in [".aws/credentials", ".aws/cred*"] {
        world.run(&format!("--show .aws --hide {pattern}"), "cat .aws/credentials").fails();
    }
    for flags in
        ["--show .aws --hide cred*", "--show . --hide **/credentials", "--show .aws/deep --hide cred*"]
    {
        world.run(flags, "ls -d .aws/deep/.ssh; grep -r . .aws || true").exits(0).never_says(SECRET);
    }
    assert_eq!(world.run("--show .aws --hide cred*", "cat .aws/config").ok(), "plain");
    assert_eq!(world.run("--show .aws", "cat .aws/credentials").ok(), SECRET);
}

#[test]
fn a_pattern_that_ends_in_a_slash_hides_directories_and_no_files() {
    let world = World::new();
    world.host("mkdir -p one/a.log two; touch a.log one/a.log/inner two/a.log").ok();
    let list = "find . -name a.log | sort | xargs";
    for pattern in ["a.log/", "*/a.log/", "**/a.log/"] {
        assert_eq!(world.run(&format!("--hide {pattern}"), list).ok(), "./a.log ./two/a.log\n", "{pattern}");
    }
    world.run("--hide two/a.log/", "test -f two/a.log").exits(0).says("--hide two/a.log/");
    assert_eq!(world.run("--hide a.log", list).ok(), "\n");
}

#[test]
fn a_pattern_that_ends_in_a_slash_shows_no_file() {
    let world = World::new();
    world.host("echo hush > .env").ok();
    world.run("--show .env/", "test ! -e .env").exits(0).says("--show .env/");
    assert_eq!(world.run("--show .env", "cat .env").ok(), "hush\n");
    world.host("git init -q; git commit -q --allow-empty -m a; git stash -q -u").ok();
    world.run("--show .env/", "git show stash^3:.env").exits(128).never_says("hush");
}

#[test]
fn the_banner_names_a_settings_file_that_has_lost_its_login() {
    let world = World::new();
    world.host("echo //registry.test/:_authToken=hush > .npmrc").ok();
    world.run("", "test ! -s .npmrc").exits(0).says(".npmrc redacted");
}
