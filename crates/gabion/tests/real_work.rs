//! Real tools doing real work inside. This uses the package registries that the machine's tools are set up for.
#![allow(clippy::unwrap_used, clippy::panic)]

mod support;

use std::path::Path;
use std::time::Instant;

use support::network::Upstream;
use support::web;
use support::*;

/// A world with the user's real toolchains and CAs, and with empty caches.
fn world_with_tools() -> World {
    let mut world = World::new();
    let real_home = std::env::var("HOME").unwrap();
    world.set("RUSTUP_HOME", Path::new(&real_home).join(".rustup"));
    for name in ["PATH", "RUSTUP_HOME", "PYENV_ROOT", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"] {
        std::env::var(name).into_iter().for_each(|value| world.set(name, value));
    }
    world
}

/// Without its preset the install fails with no retry, and with it the install works.
fn installs_only_with(world: &World, preset: &str, script: &str) -> Outcome {
    let began = Instant::now();
    world.run("--rm", script).fails().says(&format!("add: --allow {preset}\n"));
    assert_eq!(world.log("connect").len(), 1, "it retried, for {:?}", began.elapsed());
    world.run(&format!("--allow {preset}"), script).exits(0).never_says("blocked")
}

#[test]
fn cargo_builds_this_repository() {
    let world = world_with_tools();
    let source =
        std::env::var("GABION_TEST_SOURCE").unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../..").into());
    world.host(&format!("cd {source}; cp -r Cargo.toml Cargo.lock .gitignore crates $OLDPWD")).ok();
    let (script, success) = match std::env::var_os("GABION_TEST_WHOLE_BUILD") {
        Some(_) => (
            "cargo build --locked --quiet -p gabion --no-default-features; target/debug/gabion --version",
            concat!("gabion ", env!("CARGO_PKG_VERSION")),
        ),
        None => ("cargo test --locked --quiet -p gabion-policy --test settings", "test result: ok"),
    };
    installs_only_with(&world, "@cargo", script).says(success).says("--ignored");
    assert!(!world.has("target") && !world.has("~/.cargo"));
}

#[test]
fn npm_installs_a_package() {
    let world = world_with_tools();
    world.write("package.json", r#"{"name": "demo", "dependencies": {"is-odd": "3.0.1"}}"#);
    let script = "npm install --no-audit; node -p \"'odd: ' + require('is-odd')(3)\"";
    installs_only_with(&world, "@npm", script).says("odd: true");
    assert_eq!(world.run("", "npm config get update-notifier").ok(), "false\n");
    assert!(!world.has("node_modules") && world.changes().contains(&"added package-lock.json".to_owned()));
}

#[test]
fn pnpm_adds_a_package_to_what_it_installed_on_the_host() {
    let world = world_with_tools();
    world.write("package.json", r#"{"name": "demo"}"#);
    world
        .host(
            "npm install --prefix tools --no-audit pnpm@12.31.0; mkdir package
            for name in a b; do
              echo '{\"name\": \"'$name'\", \"version\": \"1.0.0\"}' > package/package.json; tar czf $name.tgz package
            done
            tools/node_modules/.bin/pnpm add --offline ./a.tgz",
        )
        .ok();
    world
        .run("", "tools/node_modules/.bin/pnpm add --offline ./b.tgz; test -f node_modules/b/package.json")
        .ok();
}

#[test]
fn java_sizes_itself_by_the_limits() {
    if !has_cgroups() {
        return;
    }
    let world = world_with_tools();
    world.write(
        "Size.java",
        "class Size { public static void main(String[] arguments) { Runtime runtime = Runtime.getRuntime();
            System.out.println((runtime.maxMemory() <= 256 << 20) + \" \" + runtime.availableProcessors()); } }",
    );
    assert_eq!(world.run("--memory 512m --cpus 1", "java Size.java").ok(), "true 1\n");
}

#[test]
fn vite_reloads_after_a_save_and_finds_a_package_that_the_user_installs() {
    let world = world_with_tools();
    world.write(".gitignore", "node_modules\n");
    world.write("main.js", "console.log('first')\n");
    let server = "import { createServer } from 'vite'
        const server = await createServer({ server: { host: '127.0.0.1', port: 5199 }, logLevel: 'error' })
        await server.listen()
        const page = async () => (await fetch('http://127.0.0.1:5199/main.js')).text()
        await page()
        await new Promise((resolve) => setTimeout(resolve, 500))
        server.watcher.on('change', async (path) => {
          if (path.endsWith('main.js')) setTimeout(async () => console.log(JSON.stringify(await page())), 200)
        })
        console.log('up')
        process.stdin.on('end', () => process.exit()).resume()";
    world.write("server.mjs", server);
    world.host("npm install --no-audit --no-fund vite@5.4.21").ok();
    world.commit_all();
    let mut running = world.start("--timeout 2m", "node server.mjs; node -p \"require('is-odd')(3)\"");
    world.host("npm install --no-audit --no-fund is-odd@3.0.1; sed -i s/first/second/ main.js").ok();
    assert!(running.line().contains("second"));
    assert!(running.finish().ok().ends_with("true\n"));
}

#[test]
fn pip_installs_a_package() {
    let world = world_with_tools();
    let script = "python3 -m venv .venv; .venv/bin/pip install --disable-pip-version-check six==1.16.0; .venv/bin/python -c 'import six; print(\"six\", six.__version__)'";
    installs_only_with(&world, "@pip", script).says("six 1.16.0");
    world.gabion("apply").ok();
    assert_eq!(world.host(".venv/bin/python -c 'import six; print(six.PY3)'").ok(), "True\n");
}

#[test]
fn the_apt_preset_allows_the_machines_own_mirror() {
    let world = world_with_tools();
    let index = world
        .host("apt-get indextargets --no-release-info --format '$(BASE_URI)' | grep -m1 '^http.*/debian/'")
        .ok();
    let fetch = format!("curl -sSf {}Release | head -n3", index.trim());
    world.run("", &fetch).says("blocked").never_says("Origin");
    world.run("--allow @apt", &fetch).exits(0).says("Origin: Debian");
}

#[test]
fn make_builds_with_gcc_and_git_commits() {
    let world = world_with_tools();
    world.write("hello.c", "#include <stdio.h>\nint main(void) { return puts(\"built inside\") < 0; }\n");
    world.write("Makefile", "CC = gcc\ntest: hello\n\t./hello\n\tgit add hello\n\tgit commit -m built\n");
    world.commit_all();
    world.gabion("run -- make test").exits(0).says("built inside").says("1 added, 1 commit");
    world.gabion("log --tree").says("cc1");
}

#[test]
fn clients_that_ignore_proxy_variables_reach_an_allowed_host() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    world.write("get.js", "fetch('http://site.test/').then(r => r.text()).then(console.log)");
    world.write("Get.java", "class Get { public static void main(String[] a) throws Exception { new java.net.URL(\"http://site.test/\").openStream().transferTo(System.out); } }");
    world.write("get.go", "package main\nimport (\"io\"; \"net/http\"; \"os\")\nfunc main() { r, e := http.Get(\"http://site.test/\"); if e != nil { panic(e) }; io.Copy(os.Stdout, r.Body) }");
    world.host("CGO_ENABLED=0 go build get.go").ok();
    for client in [
        "node get.js",
        "java Get.java",
        "./get",
        "python3 -c 'import urllib.request as u; print(u.urlopen(\"http://site.test/\").read())'",
    ] {
        world.run("", client).fails().says("--allow site.test");
        world.run("--allow site.test", client).exits(0).says("hello from site.test");
    }
}

#[test]
fn clients_trust_the_gateway_with_no_set_up() {
    let Some((mut world, upstream)) = web::start(|call| call.reply("200 OK", "served")) else { return };
    world.set("KEY", SECRET);
    let rust = world_with_tools();
    let tools = rust
        .environment
        .iter()
        .filter(|(name, _)| ["PATH", "RUSTUP_HOME", "PYENV_ROOT"].contains(&name.as_str()));
    world.environment.extend(tools.cloned());
    world.write("get.js", "fetch(process.argv[2], {headers: {'x-api-key': process.env.KEY}}).then(r => r.text()).then(console.log)");
    world.write("Get.java", "import java.net.http.*; class Get { public static void main(String[] a) throws Exception { System.out.println(HttpClient.newHttpClient().send(HttpRequest.newBuilder(java.net.URI.create(a[0])).header(\"x-api-key\", System.getenv(\"KEY\")).build(), HttpResponse.BodyHandlers.ofString()).body()); } }");
    world.write("get.go", "package main\nimport (\"io\"; \"net/http\"; \"os\")\nfunc main() { q, _ := http.NewRequest(\"GET\", os.Args[1], nil); q.Header.Set(\"x-api-key\", os.Getenv(\"KEY\")); r, e := http.DefaultClient.Do(q); if e != nil { panic(e) }; io.Copy(os.Stdout, r.Body) }");
    // The flags are the default since Python 3.13.
    world.write("get.py", "import os, ssl, sys, urllib.request as u\nstrict = ssl.create_default_context()\nstrict.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN\nprint(u.urlopen(u.Request(sys.argv[1], headers={'x-api-key': os.environ['KEY']}), context=strict).read())");
    world.write("certifi.py", "import os, sys\nfrom pip._vendor import requests\nprint(requests.get(sys.argv[1], headers={'x-api-key': os.environ['KEY']}).text)");
    world.host("CGO_ENABLED=0 go build get.go").ok();
    let flags = "--rm --secret KEY@api.test --secret KEY@two.test";
    for client in [
        "node get.js",
        "java Get.java",
        "./get",
        "python3 get.py",
        "python3 -m venv /tmp/v; /tmp/v/bin/python -I certifi.py",
    ] {
        upstream.forget();
        world.run(flags, &format!("{client} https://api.test/")).exits(0).says("served");
        assert!(upstream.saw(SECRET), "{client}");
    }
    for client in ["java Get.java", "./get"] {
        world
            .run(flags, &format!("{client} https://two.test/"))
            .exits(0)
            .says("HTTP/2.0")
            .says("x-api-key: ****");
    }
    let script = "const session = require('http2').connect('https://two.test');
        const unread = [...Array(8)].map(() => new Promise(go => session.request({':path': '/large'}).on('response', go)));
        Promise.all(unread).then(() => setTimeout(() => session.request({':path': '/'}).on('data', () => process.exit(0)), 1000))";
    world.write("unread.js", script);
    world.run(&format!("{flags} --timeout 30s"), "node unread.js").ok();
    // This is no registry, so cargo gets no further than its first answer.
    world.run(flags, "cargo search --index sparse+https://api.test/ name").fails().says("expected value");
    assert!(upstream.saw("GET /config.json"));
}
