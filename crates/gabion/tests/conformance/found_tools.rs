//! Gabion finds the tools that the project and the environment use, and shows nothing else along with them.

use crate::support::*;

fn with_search_path(world: &mut World, directory: &str) {
    let search_path = format!("{}:/usr/bin:/bin", world.path(directory).display());
    world.set("PATH", search_path);
}

#[test]
fn a_program_in_a_node_modules_elsewhere_has_its_packages() {
    let mut world = World::new();
    world.write_script(
        "~/tools/node_modules/kit/bin/kit",
        r#"cat "$(dirname "$(readlink -f "$0")")/../../other/main""#,
    );
    world.write("~/tools/node_modules/other/main", "data");
    world.write("~/tools/notes", SECRET);
    world.write("~/tools/node_modules/.cache/bundle.js", SECRET);
    world.host("cd ~/tools/node_modules; mkdir .bin ~/links; ln -s ../kit/bin/kit .bin; ln -s $PWD/kit/bin/kit ~/links").ok();
    for directory in ["~/tools/node_modules/.bin", "~/links"] {
        with_search_path(&mut world, directory);
        assert_eq!(
            world.run("-q", "kit; test ! -e ~/tools/notes -a ! -e ~/tools/node_modules/.cache").ok(),
            "data"
        );
    }
}

#[test]
fn a_virtual_environment_has_its_interpreter_wherever_that_is() {
    let world = World::new();
    world.write("~/pythons/own/lib/python3.99/os.py", "library\n");
    world.write("~/pythons/own/notes", SECRET);
    world
        .host("mkdir ~/pythons/own/bin; cp /usr/bin/python3 ~/pythons/own/bin; ln -s own ~/pythons/latest")
        .ok();
    world.host("~/pythons/latest/bin/python3 -m venv --without-pip .venv").ok();
    let script =
        ".venv/bin/python -c 'print(6 * 7)'; cat ~/pythons/own/lib/*/os.py; test ! -e ~/pythons/own/notes";
    assert_eq!(world.run("-q", script).ok(), "42\nlibrary\n");

    let pipx = "~/.local/share/pipx/venvs/tool";
    world.host(&format!("rm -r .venv; ~/pythons/own/bin/python3 -m venv --without-pip {pipx}")).ok();
    world
        .host(&format!(
            "cd {pipx}/bin; printf '#!%s\\nprint(7)' $PWD/python > tool; chmod +x tool; ln -s $PWD/tool ~/bin"
        ))
        .ok();
    assert_eq!(world.run("-q", "tool").ok(), "7\n");
}

#[test]
fn a_project_cannot_have_a_path_shown_that_is_no_tools() {
    let mut world = World::new();
    for file in ["notes", "bin/python3", "bin/other", "lib/python3.12/os.py", "pyvenv.cfg"] {
        world.write(&format!("~/private/{file}"), SECRET);
    }
    world.host("chmod +x ~/private/bin/*; ln -s private ~/shortcut; mkdir -p .venv/bin venv/bin ~/repository/inner").ok();
    world.set("VIRTUAL_ENV", world.path("env"));
    with_search_path(&mut world, "env/bin");
    let look = "ls -A ~; grep -rs '' ~/private ~/repository || true";
    let seen_before = world.run("-q", look).ok();
    for plant in [
        "echo home = $HOME/private/bin > .venv/pyvenv.cfg; ln -sf ~/private/bin/python3 .venv/bin/python",
        "echo home = $HOME > .venv/pyvenv.cfg; ln -sf ~/private/notes .venv/bin/python",
        "echo home = $HOME/shortcut/../../../../../../usr/bin > venv/pyvenv.cfg",
        "ln -s ~/shortcut/../../../../../../usr/bin/python3 venv/bin/python",
        "ln -s ~/private env",
        "echo home = /proc/self/root/usr/bin > .venv/pyvenv.cfg",
    ] {
        world.host(plant).ok();
        assert_eq!(world.run("-q", look).ok(), seen_before, "{plant}");
    }
    world.write("~/repository/python/bin/python3", "\x7fELF");
    world.write("~/repository/python/lib/python3/os.py", "");
    world.write(
        "~/repository/inner/.venv/pyvenv.cfg",
        format!("home = {}", world.path("~/repository/python/bin").display()),
    );
    world.host("rm env; ln -s ../../private ~/repository/python/include").ok();
    world.run("-q --workspace ~/repository/inner", "test ! -e ~/private").ok();

    world.host("ln -s ~/private/notes ~/repository/.nvmrc").ok();
    world.run("-q --workspace ~/repository/inner", "test ! -L ../.nvmrc -a ! -e ../.nvmrc").ok();
}

#[test]
fn variables_bring_the_sdks_libraries_and_programs_that_they_name() {
    let mut world = World::new();
    let needed = [
        "android/platform-tools/adb",
        "android/skins/a",
        "spark/bin/spark-submit",
        "spark/jars/a",
        "z/lib/libz.so",
        "z/include/z.h",
        "gcc/libexec/cc1",
    ];
    let private = ["z/notes", "work/bin/deploy", "work/notes", "work/lib/modules/a", "gcc/notes"];
    for file in needed.iter().chain(&private) {
        world.write(&format!("~/{file}"), "");
    }
    world.write_script("~/gcc/bin/gcc", "true");
    for (name, path) in [
        ("ANDROID_HOME", "~/android"),
        ("SPARK_HOME", "~/spark"),
        ("PKG_CONFIG_PATH", "~/z/lib/pkgconfig"),
        ("CC", "~/gcc/bin/gcc"),
        ("PROJECT_ROOT", "~/work"),
        ("PYTHONPATH", "~/work"),
        ("JAVA_HOME", "~/"),
    ] {
        world.set(name, world.path(path));
    }
    let script = format!(
        "cd; $CC; test -d $SPARK_HOME; ls {}; for file in {}; do test ! -e $file; done",
        needed.join(" "),
        private.join(" ")
    );
    world.run("-q", &script).ok();
}

#[test]
fn downloads_are_warm_without_what_tools_keep_beside_them() {
    let world = World::new();
    let warm = [
        "ms-playwright/chromium-1000/chrome",
        "pre-commit/repoab12/hook",
        "pre-commit/db.db",
        "huggingface/hub/models--a/config",
    ];
    let private = [
        "ms-playwright/mcp-chrome-1a/Cookies",
        "pre-commit/patch1-2",
        "huggingface/token",
        "huggingface/stored_tokens",
    ];
    for file in warm {
        world.write(&format!("~/.cache/{file}"), "warm");
    }
    for file in private {
        world.write(&format!("~/.cache/{file}"), SECRET);
    }
    assert_eq!(world.run("-q", "find ~/.cache -type f -exec cat {} +").ok(), "warm".repeat(warm.len()));

    let mut running = world.start(
        "-q",
        "echo ready; until test -e go; do sleep 0.05; done; cd ~/.cache/pre-commit; echo a >> db.db; ls",
    );
    world.host("touch ~/.cache/pre-commit/patch3-4 go").ok();
    assert_eq!(running.finish().ok(), "db.db\nrepoab12\n");
}

#[test]
fn a_cache_that_is_moved_to_the_home_directory_brings_nothing_from_there() {
    let mut world = World::new();
    world.write("~/repositories/notes", SECRET);
    world.set("PRE_COMMIT_HOME", world.path("~/"));
    world.run("-q", "test ! -e ~/repositories").ok();
}

#[test]
fn variables_that_steer_a_build_pass_without_credentials() {
    let mut world = World::new();
    world.write("~/editor/a debugger.js", "");
    let hook = format!("--require \"{}\"", world.path("~/editor/a debugger.js").display());
    for (name, value) in [
        ("RUSTFLAGS", "-C debuginfo=1"),
        ("GOFLAGS", "-mod=mod"),
        ("CC", "gcc"),
        ("CARGO_PROFILE_DEV_DEBUG", "0"),
        ("MAVEN_OPTS", "-Xmx1g -Drepo.password=hush -Dhttps.proxyHost=hush.test"),
        ("GRADLE_OPTS", "-Dpassword='a hush'"),
        ("CMAKE_SIGNING_KEY", "hush"),
        ("NODE_OPTIONS", &hook),
    ] {
        world.set(name, value);
    }
    let script = r#"echo "$RUSTFLAGS,$GOFLAGS,$CC,$CARGO_PROFILE_DEV_DEBUG,$MAVEN_OPTS,${NODE_OPTIONS-none}"; env | grep hush || true"#;
    assert_eq!(world.run("-q", script).ok(), "-C debuginfo=1,-mod=mod,gcc,0,-Xmx1g,none\n");
    world.run("-q --mount ~/editor", "test -n \"$NODE_OPTIONS\"").ok();

    world.create("kept", "");
    assert_eq!(world.stored_with("=hush") + &world.stored_with("a hush"), "");
    world.gabion("stop kept").ok();
    let later = world.host("export CARGO_PROFILE_DEV_LTO=on GOFLAGS=-x; $GABION start kept; $GABION exec kept -- sh -c 'echo $GOFLAGS $CARGO_PROFILE_DEV_LTO'");
    assert_eq!(later.ok(), "-mod=mod\n");
}

#[test]
fn version_managers_have_the_settings_that_choose_a_version() {
    let world = World::new();
    world.write("~/.local/share/mise/installs/node/22/bin/node", "");
    world.host("mkdir -p ~/.config ~/dotfiles; ln -s ~/dotfiles ~/.config/mise").ok();
    world.write("~/.config/mise/config.toml", "[tools]\nnode = '22'\n[env]\nDEPLOY = 'hush'\n");
    world.write("~/.config/mise/conf.d/go.toml", "[tools]\ngo = '1.25'\n");
    world.write("~/work/.nvmrc", "20\n");
    world.write("~/work/notes", "hush");
    world.write("~/work/app/a", "");
    let script = "cat ../.nvmrc ~/.config/mise/config.toml ~/.config/mise/conf.d/*; echo $MISE_TRUSTED_CONFIG_PATHS; ls -A ..";
    let seen = world.run("--workspace ~/work/app", script).says("no changes").never_says("outside").ok();
    assert_eq!(seen, "20\n[tools]\nnode = \"22\"\n[tools]\ngo = \"1.25\"\n/\n.nvmrc\napp\n");
}

#[test]
fn the_user_can_add_to_the_list_of_tools() {
    let mut world = World::new();
    world.write("~/.cache/ours/a", "a");
    world.write("~/.cache/ours/b", "b");
    world.write("~/.oursrc", "size = 1\ntoken = hush\n");
    world.set("OURS_MODE", "fast");
    let list = "~/.config/gabion/host.txt";
    world.write(
        list,
        "\u{feff}# Ours\r\ncache ~/.cache/ours  # warm\r\nonly a\r\n\r\nsettings .oursrc\r\nflags OURS_*\r\n",
    );
    assert_eq!(world.run("-q", "cat ~/.cache/ours/* ~/.oursrc; echo $OURS_MODE").ok(), "asize = 1\nfast\n");

    world.write(list, "cache ~/\ncache .cache\n");
    world.run("-q", "test ! -e ~/.cache/ours").ok();
    world.write(list, "\ncaches .cache/ours\n");
    world.run("-q", "true").exits(125).says("host.txt:2: there is no keyword called caches");
}
