use crate::support::*;

#[test]
fn toolchains_on_the_path_work_and_their_secrets_do_not() {
    let mut world = World::new();
    world.write_script("~/.nvm/versions/node/v1/bin/tool-a", "cat $(dirname $0)/../lib/data");
    world.write("~/.nvm/versions/node/v1/lib/data", "a");
    world.write_script("~/apps/b/bin/tool-b", "cat ~/apps/b/share/data");
    world.write("~/apps/b/share/data", "b");
    world.write_script("~/.local/share/uv/tools/c/bin/tool-c", "printf c");
    world.write_script("~/installs/d/1.0", "printf d");
    world.host("mkdir ~/.local/bin; ln -s ~/.local/share/uv/tools/c/bin/tool-c ~/.local/bin; ln -s ~/installs/d/1.0 ~/.local/bin/tool-d; ln -s apps ~/linked").ok();
    world.set(
        "PATH",
        ["~/.nvm/versions/node/v1/bin", "~/linked/b/bin", "~/.local/bin", "~", "/usr/bin:/bin"]
            .join(":")
            .replace('~', world.home.to_str().unwrap()),
    );
    assert_eq!(world.run("-q", "tool-a; tool-b; tool-c; tool-d").ok(), "abcd");

    let secrets = [
        "~/.cargo/credentials.toml",
        "~/.nvm/versions/node/v1/.env",
        "~/.local/bin/nested/id_ed25519",
        "~/.local/share/uv/credentials/store",
        "~/apps/b/notes",
        "~/apps/b/lib/inner/.env",
        "~/installs/d/other",
    ];
    secrets.iter().for_each(|file| world.write(file, SECRET));
    for file in secrets {
        world.run("", &format!("cat {file}")).fails();
        assert_eq!(world.run(&format!("--show {file}"), &format!("cat {file}")).ok(), SECRET);
    }
}

#[test]
fn caches_are_warm_and_writable_and_the_hosts_do_not_change() {
    let mut world = World::new();
    let caches =
        ["~/.cargo/registry", "~/.npm/_cacache", "~/.cache/pip", "~/.m2/repository", "~/../moved-cache"];
    world.set("UV_CACHE_DIR", world.root.join("moved-cache"));
    caches.iter().for_each(|cache| world.write(&format!("{cache}/old/entry"), "warm"));
    let script = caches
        .map(|cache| format!("cd {cache}; cat old/entry; echo changed > old/entry; probe rename old new;"))
        .concat();
    assert_eq!(world.run("", &script).says("no changes").ok(), "warm".repeat(5));
    for cache in caches {
        assert!(world.read(&format!("{cache}/old/entry")) == "warm" && !world.has(&format!("{cache}/new")));
    }
}

#[test]
fn settings_arrive_with_their_mirror_and_ca_but_not_their_token() {
    let mut world = World::new();
    let ca = world.path("~/company/ca.crt").display().to_string();
    world.write("~/company/ca.crt", "-----BEGIN CERTIFICATE-----");
    world.write(
        "~/dotfiles/npmrc",
        format!("registry=https://mirror.test/npm\ncafile={ca}\n//mirror.test/:_authToken={SECRET}\n"),
    );
    world.host("ln -s dotfiles/npmrc ~/.npmrc").ok();
    world.write(
        "~/.config/pip/pip.conf",
        format!("[global]\nindex-url = https://me:{SECRET}@mirror.test/pip\n"),
    );
    world.write(
        "~/.cargo/config.toml",
        format!("[registries.own]\nindex = \"sparse+https://mirror.test/cargo/\"\ntoken = \"{SECRET}\"\n"),
    );
    world.write(".npmrc", format!("@own:registry=https://mirror.test/own\n_auth={SECRET}\n"));
    world.set("UV_INDEX_URL", format!("https://me:{SECRET}@mirror.test/uv"));
    let script = format!("cat ~/.npmrc ~/.config/pip/pip.conf ~/.cargo/config.toml .npmrc {ca}; env");
    for mode in ["review", "live"] {
        let shown = world
            .run(&format!("--workspace-mode {mode}"), &script)
            .exits(0)
            .never_says(SECRET)
            .says("BEGIN CERTIFICATE");
        assert_eq!(shown.stdout.matches("https://mirror.test/").count(), 5);
    }
    world.run("--show .npmrc", &script).says(SECRET);
    world.run("--show ~/.npmrc", &script).says(SECRET);
    // The copy inside lacks the token, so it must never replace the real file.
    world.run("", "echo more >> .npmrc").ok();
    world.gabion("apply -- .npmrc").exits(125);
    assert!(world.read(".npmrc").contains(SECRET));
}

#[test]
fn presets_take_their_hosts_from_the_users_settings_and_not_the_projects() {
    let mut world = World::new();
    world.write("~/.npmrc", "registry=https://npm.test/\n@own:registry=https://scoped.test:8443/\n");
    world.write(".npmrc", "registry=https://planted.test/\n");
    world.write(
        "~/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:word@pip.test/simple\nextra-index-url =\n  http://extra.test/\n",
    );
    world.write(
        "~/.cargo/registry/index/cargo.test-0123/config.json",
        r#"{"dl": "https://files.test/{crate}"}"#,
    );
    world.write_script("node_modules/.bin/python3", "touch ~/ran-outside");
    world.set("PATH", format!("{}/node_modules/.bin:/usr/bin:/bin", world.project.display()));
    let allowed = |preset: &str| {
        world.run(&format!("--allow {preset}"), "true").ok();
        world.log("policy")[0]["allow"].clone()
    };
    assert_eq!(allowed("@npm"), serde_json::json!(["npm.test", "scoped.test:8443"]));
    assert_eq!(allowed("@pip"), serde_json::json!(["pip.test", "extra.test"]));
    assert_eq!(allowed("@cargo"), serde_json::json!(["cargo.test", "files.test"]));
    assert!(!world.has("~/ran-outside"));
    world.gabion("why npm.test").says("blocked").says("--allow @npm");
}

#[test]
fn a_preset_never_runs_what_a_project_or_a_sandbox_wrote() {
    let mut world = World::new();
    world.commit_all();
    for directory in ["tools", "~/written"] {
        world.write_script(&format!("{directory}/npm"), "touch ~/ran-outside; echo https://npm.test/");
    }
    world.set("PATH", format!("{0}/project/tools:{0}/written:/usr/bin:/bin", world.home.display()));
    world.host("mkdir sub; cd sub; $GABION run --mount ~/written:rw --deny @npm -- true");
    assert!(!world.has("~/ran-outside"));
    world.run("--deny @npm", "true").ok();
    assert!(world.has("~/ran-outside"));
}
