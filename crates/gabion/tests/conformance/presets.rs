//! Which hosts each preset comes to, on the host and in an image. `tests/real_work.rs` installs with the real tools.

use serde_json::json;
use tar::EntryType;

use crate::support::images::*;
use crate::support::web;
use crate::support::*;

/// Returns the rules that `--allow PRESET` gives a sandbox, on one line.
#[track_caller]
fn allowed(world: &World, flags: &str, preset: &str) -> String {
    world.gabion(&format!("run {flags} --allow {preset} -- /bin/true")).ok();
    let rules = world.log("policy")[0]["allow"].as_array().unwrap().clone();
    rules.iter().map(|rule| rule.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

/// A world whose `PATH` has only `~/bin`, so that none of the machine's tools is asked.
fn world_without_tools() -> World {
    let mut world = World::new();
    world.set("PATH", world.path("~/bin"));
    world
}

fn with_program(tar: Tar, name: &str, content: &str) -> Tar {
    tar.entry(EntryType::Regular, name, (0o755, 0), "", content.as_bytes())
}

const MAVEN_SETTINGS: &str = "<settings><mirrors>
  <!-- <mirror><url>https://example.test</url></mirror> -->
  <mirror><mirrorOf>external:http:*</mirrorOf><url>http://192.0.2.1/</url><blocked>true</blocked></mirror>
  <mirror><mirrorOf>*,!own</mirrorOf><url>https://maven.test/all</url></mirror>
</mirrors><profiles><profile><repositories>
  <repository><id>own</id><url> https://own.test:8443/ </url></repository>
</repositories></profile></profiles></settings>";

const NUGET_SETTINGS: &str = r#"<configuration><packageSources>
  <add key="company" value="https://nuget.test/v3/index.json" protocolVersion="3" />
  <add value="https://off.test/" key="off" />
</packageSources>
<config><add key="http_proxy" value="http://proxy.test" /></config>
<disabledPackageSources><add key="off" value="true" /></disabledPackageSources></configuration>"#;

#[test]
fn the_users_settings_replace_a_tools_defaults_and_the_projects_do_not_count() {
    let mut world = world_without_tools();
    assert_eq!(allowed(&world, "", "@maven"), "repo.maven.apache.org");
    assert_eq!(allowed(&world, "", "@nuget"), "api.nuget.org");
    assert_eq!(allowed(&world, "", "@rubygems"), "rubygems.org index.rubygems.org");
    assert!(allowed(&world, "", "@composer").starts_with("repo.packagist.org "));
    world.gabion("run --allow @go -- /bin/true").exits(125).says("cannot find the hosts of @go");

    let composer = json!({ "repositories": [{ "url": "https://php.test" }, { "packagist.org": false }] });
    for (path, content) in [
        (".m2/settings.xml", MAVEN_SETTINGS),
        (".gradle/init.d/mirror.gradle", "// https://example.test\nmaven { url 'https://gradle.test/m2' }"),
        (".nuget/NuGet/NuGet.Config", NUGET_SETTINGS),
        (".gemrc", "---\nhttp_proxy: http://proxy.test\n:sources:\n- https://gems.test/\n:verbose: true\n"),
        (".bundle/config", "BUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/: \"https://bundler.test\"\n"),
        (".config/composer/config.json", &composer.to_string()),
        (".config/go/env", "GOPROXY=https://go.test|second.test,direct\nGOSUMDB=sums.test+0123+a/b\n"),
        (
            ".condarc",
            "channel_alias: https://conda.test\ndefault_channels: [https://main.test]\nproxy_servers:\n  http: http://proxy.test\nchannels:\n  - forge\n  - https://own.test/c # https://example.test\n",
        ),
        (".npmrc", "registry=https://npm.test\n"),
        (".yarnrc", "registry \"https://classic.test\"\nproxy \"http://proxy.test\"\n"),
        (".yarnrc.yml", "npmScopes:\n  own:\n    npmRegistryServer: \"https://berry.test\"\n"),
        (".config/pip/pip.conf", "[global]\nindex-url = https://pip.test/simple\n"),
        (
            ".config/uv/uv.toml",
            "[[index]]\nurl = 'https://uv.test/simple'\npublish-url = 'https://upload.test'",
        ),
        (".config/gh/hosts.yml", "github.com:\n    user: me\nenterprise.test:\n    users:\n"),
    ] {
        world.write(&format!("~/{path}"), content);
        world.write(path, content.replace(".test", ".planted.test"));
    }
    world.set("HF_ENDPOINT", "https://hub.test");
    world.set("GRADLE_USER_HOME", world.path(".gradle"));
    for (preset, hosts) in [
        ("@maven", "maven.test own.test:8443"),
        ("@nuget", "nuget.test"),
        ("@rubygems", "gems.test bundler.test"),
        ("@composer", "php.test"),
        ("@go", "go.test second.test sums.test"),
        ("@conda", "conda.test own.test main.test"),
        ("@yarn", "npm.test classic.test berry.test"),
        ("@pip", "pip.test uv.test"),
        ("@huggingface", "hub.test *.hf.co"),
    ] {
        assert_eq!(allowed(&world, "", preset), hosts, "{preset}");
    }
    assert!(
        allowed(&world, "", "@gradle").starts_with("gradle.test repo.maven.apache.org plugins.gradle.org")
    );
    let github = allowed(&world, "", "@github");
    assert!(github.starts_with("github.com ") && github.ends_with(".com enterprise.test"), "{github}");
}

#[test]
fn a_tool_is_asked_for_its_default_once_and_its_preset_is_the_advice() {
    let world = world_without_tools();
    world.write_script(
        "~/bin/go",
        "case $2 in GOPROXY) echo asked >> ~/asked; echo https://go.test,direct;; GOSUMDB) echo off;;
            *) probe greeting go.test:443;; esac",
    );
    world.write_script("~/bin/npm", "echo https://npm.test/");
    world.write_script("~/bin/yarn", "test $3 = registry && echo https://yarn.test || echo undefined");
    world.write_script("~/bin/micromamba", "echo 'channel_alias: https://conda.test'");
    assert_eq!(allowed(&world, "", "@go"), "go.test");
    assert_eq!(allowed(&world, "", "@npm"), "npm.test yarn.test");
    assert_eq!(allowed(&world, "", "@conda"), "conda.test");
    world.gabion("run -- go mod download").fails().says("add: --allow @go\n");
    assert_eq!(world.read("~/asked"), "asked\n");
}

/// The files in which the real tools keep their defaults, with other hosts in them.
fn tools_of_image() -> Tar {
    let modules = "usr/local/lib/node_modules";
    let packages = "usr/local/lib/python3.13/site-packages";
    let mut tar = Tar::default()
        .symlink("usr/local/bin/npm", "../lib/node_modules/npm/bin/npm-cli.js")
        .symlink("usr/local/bin/yarn", "/opt/yarn/bin/yarn")
        .symlink("usr/local/bin/corepack", "../lib/node_modules/corepack/dist/corepack.js")
        .file(&format!("{modules}/npm/node_modules/npm-registry-fetch/lib/default-opts.js"), "  registry: 'https://npm.test/',")
        .file(&format!("{modules}/corepack/dist/lib/corepack.cjs"), "'https://docs.test' url: \"https://berry.test/{}/packages/yarnpkg-cli/bin/yarn.js\"")
        .file("opt/yarn/lib/cli.js", "const YARN_REGISTRY = exports.YARN_REGISTRY = 'https://yarn.test';")
        .file(&format!("{packages}/pip/_internal/models/index.py"), "\nPyPI = PackageIndex(\"https://pip.test/\", file_storage_domain=\"files.test\")\nTestPyPI = PackageIndex(\"https://trial.test/\")")
        .file(&format!("{packages}/conda/base/constants.py"), "\nDEFAULT_CHANNEL_ALIAS = \"https://conda.test\"\nDEFAULT_CHANNELS_UNIX = (\n    \"https://main.test/pkgs\",\n)")
        .file(&format!("{packages}/huggingface_hub/constants.py"), "\n_HF_DEFAULT_ENDPOINT = \"https://hub.test\"")
        .file("usr/local/go/go.env", "# A comment.\nGOPROXY=https://go.test,direct\nGOSUMDB=sums.test\n")
        .file("etc/apt/sources.list", "deb http://apt.test/ stable main\ndeb http://192.0.2.1/ stable main\ndeb http://localhost:8080/ a b")
        .file("etc/apk/repositories", "https://apk.test/main\n#https://off.test/\n@edge https://edge.test/edge\n");
    for name in [
        &format!("{modules}/npm/bin/npm-cli.js"),
        &format!("{modules}/corepack/dist/corepack.js"),
        "opt/yarn/bin/yarn",
        "usr/local/go/bin/go",
    ] {
        tar = with_program(tar, name, "");
    }
    tar
}

#[test]
fn in_an_image_its_own_tools_count_and_the_host_needs_none() {
    let mut world = world_without_tools();
    let config = json!({ "Env": ["PATH=/usr/local/go/bin:/usr/local/bin:/bin"] });
    world.import_layers("tools", config, &[tools_of_image().bytes()]).ok();
    for (preset, hosts) in [
        ("@npm", "npm.test yarn.test"),
        ("@yarn", "npm.test yarn.test berry.test"),
        ("@pip", "pip.test files.test"),
        ("@conda", "conda.test main.test"),
        ("@huggingface", "hub.test *.hf.co"),
        ("@go", "go.test sums.test"),
        ("@apt", "apt.test"),
        ("@apk", "apk.test edge.test"),
    ] {
        assert_eq!(allowed(&world, "--image tools", preset), hosts, "{preset}");
    }
    // The user's own mirror applies in an image, and may be an address. The image's may not.
    world.set("PIP_INDEX_URL", "http://192.0.2.7:3141/simple");
    assert_eq!(allowed(&world, "--image tools", "@pip"), "192.0.2.7:3141");
    let config = json!({ "Env": ["PIP_INDEX_URL=https://own.test", "PIP_EXTRA_INDEX_URL=http://192.0.2.8"] });
    world.import_layers("mirrored", config, &[]).ok();
    assert_eq!(allowed(&world, "--image mirrored", "@pip"), "own.test");
}

#[test]
fn a_build_takes_a_presets_hosts_from_its_base_and_not_from_its_steps() {
    let Some((mut world, _upstream)) = web::start(|call| call.reply("200 OK", "")) else { return };
    world.set("PATH", world.path("~/bin"));
    let repositories = Tar::default().file("etc/apk/repositories", "http://api.test\n").bytes();
    world.import_layers("alpine", json!({}), &[repositories]).ok();
    let start = "FROM alpine\nADD http://api.test/first /\nENV GOPROXY=http://other.test
        RUN echo http://other.test >> /etc/apk/repositories && wget -qO- http://api.test";
    let flags = "--allow @apk --allow @go";
    crate::dockerfiles::build(&world, flags, start).ok();
    crate::dockerfiles::build(&world, flags, &format!("{start}\nRUN wget -qO- http://other.test"))
        .exits(125)
        .says("other.test:80 was blocked");
    crate::dockerfiles::build(&world, "--no-cache --deny @go", start)
        .exits(125)
        .says("cannot find the hosts of @go");
}

const METALINK: &str = r#"<metalink xmlns="http://www.example.test/"><resources>
  <url protocol="https" type="https">https://first.test/repomd.xml</url>
  <url protocol="rsync">rsync://rsync.test/repomd.xml</url>
  <url protocol="http">http://10.99.0.2/repomd.xml</url>
  <url protocol="http">http://second.test/repomd.xml</url>
</resources></metalink>"#;

#[test]
fn a_registry_is_asked_which_other_hosts_it_uses() {
    let Some((mut world, upstream)) = web::start(|call| match call.target() {
        "/metalink?repo=linux-44&from=home" => call.reply("200 OK", METALINK),
        "/simple/pip/" => call.reply("200 OK", r#"<a href="https://files.test/pip.whl#sha256=0">pip</a>"#),
        _ => call.reply("404 Not Found", ""),
    }) else {
        return;
    };
    let repositories = "[main]\n#baseurl=http://example.test\nmetalink=https://api.test/metalink?repo=linux-$releasever&from=${place}
[off]\nbaseurl=https://off.test\nenabled=0\n[plain]\nbaseurl=https://$place.test/$basearch\ngpgkey=https://keys.test
[private]\nmirrorlist=http://10.99.0.2/private\n";
    let files = Tar::default()
        .file("etc/yum.repos.d/all.repo", repositories)
        .file("etc/os-release", "VERSION_ID=\"44.1\"\n")
        .file("etc/dnf/vars/place", "home\n");
    let files = with_program(
        files,
        "usr/bin/uv",
        "\x7fELF default package index (by default: <https://hub.test/simple>)",
    );
    world.import_layers("fedora", json!({}), &[files.bytes()]).ok();
    world.set("PATH", world.path("~/bin"));

    assert_eq!(allowed(&world, "--image fedora --deny api.test", "@dnf"), "home.test api.test");
    assert!(!upstream.saw("/metalink"));
    for _ in 0..2 {
        assert_eq!(allowed(&world, "--image fedora", "@dnf"), "home.test api.test first.test second.test");
        assert_eq!(allowed(&world, "--image fedora", "@pip"), "hub.test files.test");
    }
    assert_eq!(
        [upstream.count("/metalink"), upstream.count("/simple/pip/"), upstream.count("/private")],
        [1, 1, 0]
    );
}
