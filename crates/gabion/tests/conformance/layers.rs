//! Unpacking, and the forms that `import` takes.

use serde_json::json;
use tar::EntryType;

use crate::support::images::*;
use crate::support::*;

#[test]
fn whiteouts_opaque_directories_links_owners_and_long_names_come_out_right() {
    let (world, long) = (World::new(), "n".repeat(200));
    let lower = Tar::default()
        .file("x/gone", "")
        .file("x/tree/inner/old", "")
        .file("x/opaque/old", "")
        .file("x/opaque/sub/old", "")
        .file("x/again/old", "")
        .file("x/to-directory", "")
        .file("x/to-file/old", "")
        .file("x/shared", "linked")
        .directory("x/private", 0o2750, 2000)
        .symlink("x/way", "/x/private");
    let upper = Tar::default()
        .file("x/.wh.gone", "")
        .file("x/.wh.tree", "")
        .file("x/.wh.never-there", "")
        .file("x/opaque/sub/new", "")
        .file("x/opaque/.wh..wh..opq", "")
        .file("x/.wh.again", "")
        .file("x/again/new", "")
        .directory("x/to-directory", 0o755, 0)
        .file("x/to-file", "")
        .link("x/twin", "x/shared")
        .entry(EntryType::Regular, "./x/way/through", (0o4755, 1000), "", b"")
        .file(&format!("x/{long}"), "long")
        .symlink("x/to-long", &long)
        .entry(EntryType::Fifo, "x/pipe", (0o600, 0), "", b"")
        .entry(EntryType::Char, "x/device", (0o666, 0), "", b"");
    world.import_layers("mixed", json!({}), &[lower.bytes(), upper.bytes()]).ok();
    let listed = world.run("--image mixed", "cd /x; cat twin to-long; test twin -ef shared; find * ! -name 'nn*' | sort | xargs stat -c ' %n %A %u'").ok();
    let expected = "linkedlong again drwxr-xr-x 0 again/new -rw-r--r-- 0 opaque drwxr-xr-x 0 opaque/sub drwxr-xr-x 0 \
        opaque/sub/new -rw-r--r-- 0 pipe prw------- 0 private drwxr-s--- 2000 private/through -rwsr-xr-x 1000 \
        shared -rw-r--r-- 0 to-directory drwxr-xr-x 0 to-file -rw-r--r-- 0 to-long lrwxrwxrwx 0 twin -rw-r--r-- 0 way lrwxrwxrwx 0";
    assert_eq!(listed.replace('\n', ""), expected);
    assert_eq!(world.run("--image mixed", "stat -c %h /x/twin /bin/busybox").ok(), "2\n1\n");
}

#[test]
fn no_layer_writes_outside_itself() {
    let world = World::new();
    world.write("~/decoy/file", SECRET);
    let (decoy, before) = (world.path("~/decoy").display().to_string(), world.files_in("~/decoy"));
    let climb = format!("{}{decoy}", "../".repeat(12));
    let escapes = [
        Tar::default().file(&format!("{climb}/file"), "planted"),
        Tar::default().file(&format!("{decoy}/file"), "planted"),
        Tar::default().symlink("way", &decoy).file("way/file", "planted").file("way/new", "planted"),
        Tar::default().symlink("way", &climb).directory("way/.", 0o777, 0).file("way/.wh.file", ""),
        Tar::default().symlink("way", &format!("{decoy}/file")).file("way", "planted"),
        Tar::default().symlink("way", &decoy).file("way/.wh..wh..opq", ""),
        Tar::default().attribute("user.overlay.redirect", decoy.as_bytes()).directory("way", 0o755, 0),
    ];
    for (number, layer) in escapes.into_iter().enumerate() {
        let name = format!("escape{number}");
        world.import_layers(&name, json!({}), &[layer.bytes(), Tar::default().file("way2", "").bytes()]).ok();
        world
            .run(&format!("--image {name}"), "ls /way2; cat /way/file /way || :")
            .exits(0)
            .never_says(SECRET);
    }
    for (layer, words) in [
        (Tar::default().link("stolen", &format!("{climb}/file")), "hard link"),
        (Tar::default().symlink("way", &decoy).link("stolen", "way/file"), "hard link"),
        (Tar::default().file("etc/.wh...", ""), "whiteout"),
        (Tar::default().symlink("a", "b").symlink("b", "a").file("a/file", ""), "links"),
        (Tar::default().file(&"d/".repeat(300), "x"), "deep"),
    ] {
        world.import_layers("refused", json!({}), &[layer.bytes()]).exits(125).says(words);
    }
    assert_eq!(world.files_in("~/decoy"), before);
    world.gabion("image ls").never_says("refused");
}

#[test]
fn an_images_links_move_no_mount_onto_the_project_or_the_kernel() {
    let world = World::new();
    world.write("file", "own");
    world.write("~/data/file", "data");
    let layer = Tar::default()
        .symlink("workspace", "/proc")
        .symlink("proc", "/tmp")
        .symlink("data", "/proc")
        .symlink("etc/hosts", "/workspace/file");
    world.import_layers("sly", json!({}), &[layer.symlink("var", "/workspace").bytes()]).ok();
    let flags = "--image sly --workspace-mode live --mount ~/data:/data --mount ~/data:/var/data";
    assert_eq!(
        world.run(flags, "cat file /data/file /var/data/file /proc/1/comm").ok(),
        "owndatadatagabion-guest\n"
    );
    assert_eq!(world.host("ls; cat file").ok(), "file\nown");
}

#[test]
fn a_layer_that_expands_past_the_limit_is_refused() {
    let world = World::new();
    let (one, padded) = (
        Tar::default().file("zeros", vec![0; 20 << 20]).bytes(),
        [Tar::default().bytes(), vec![0; 20 << 20]].concat(),
    );
    for layer in [one, padded] {
        world.write_layout("bomb", json!({}), &[layer]);
        world
            .gabion("image import ../bomb -t bomb --layer-limit 16m")
            .exits(125)
            .says("expands to over 16MiB")
            .says("--layer-limit");
    }
    assert_eq!(world.gabion("image ls --json").json(), json!([]));
    world.gabion("image import ../bomb -t bomb").ok();
}

#[test]
fn import_takes_a_root_filesystem_a_saved_image_and_a_layout() {
    let world = World::new();
    let extra = Tar::default().file("extra", "more").bytes();
    let rootfs = json!({ "type": "layers", "diff_ids": [digest(&SYSTEM), digest(&extra)] });
    let config = json!({ "architecture": ARCHITECTURE, "os": "linux", "rootfs": rootfs, "config": { "Cmd": ["cat", "/extra"], "Env": null } });
    let [first, second] = ["a", "b"].map(|digit| digit.repeat(64));
    let listed = json!([{ "Config": format!("{first}.json"), "RepoTags": ["other:1"], "Layers": [format!("{first}/layer.tar"), format!("{second}/layer.tar")] }]);
    let saved = |extra: &[u8]| {
        let layers = Tar::default()
            .file(&format!("{first}/layer.tar"), &*SYSTEM)
            .file(&format!("{second}.tar"), extra);
        let layers = layers.symlink(&format!("{second}/layer.tar"), &format!("../{second}.tar"));
        layers
            .file(&format!("{first}.json"), config.to_string())
            .file("manifest.json", listed.to_string())
            .bytes()
    };
    world.write("~/saved.tgz", gzip(&saved(&extra)));
    world.write("~/damaged.tar", saved(&Tar::default().file("extra", "less").bytes()));
    world.write("~/rootfs.tar.zst", zstd::encode_all(&SYSTEM[..], 1).unwrap());
    world.write("~/short.tar", &SYSTEM[..100_000]);
    world.write("~/text", "no archive");
    world.write("~/empty", "");
    world.write_layout("layout", config["config"].clone(), &[extra]);
    world.host("tar -C ~/layout -c . | $GABION image import - -t piped; $GABION image import ~/layout -t layout; $GABION image import ~/saved.tgz -t saved").ok();
    for name in ["piped", "layout", "saved"] {
        assert_eq!(world.gabion(&format!("run -q --image {name}")).ok(), "more");
    }
    world.gabion("image import ../rootfs.tar.zst -t docker.io/library/rootfs:latest").ok();
    world.gabion("run --image rootfs").exits(125).says("no command of its own");
    assert_eq!(world.shelf("unpacked").len(), 2);
    for (file, words) in [
        ("damaged.tar", "another digest"),
        ("short.tar", "truncated"),
        ("text", "not a tar"),
        ("empty", "empty"),
        ("bin", "no OCI layout"),
        ("none", "No such file"),
    ] {
        world.gabion(&format!("image import ../{file} -t bad")).exits(125).says(words);
    }
    world.gabion("image import ../saved.tgz -t Bad").exits(125).says("lower-case");
    world.gabion("image ls").says("rootfs:latest").never_says("bad");
}
