//! Debian's Docker daemon in an emulated microVM. `GABION_TEST_DOCKER` is a root filesystem that has it, from
//! `tests/debian-image`.
#![allow(clippy::unwrap_used, clippy::panic)]

mod support;

use support::images::SYSTEM;
use support::network::{OWN, Upstream};
use support::registry::RealRegistry;

#[test]
fn containers_are_built_and_run_and_obey_the_policy() {
    let Some((world, upstream)) = Upstream::start() else { return };
    let registry = RealRegistry::start_at(&world, &format!("{OWN}:5000"), "");
    let (address, docker) = (&registry.address, std::env::var("GABION_TEST_DOCKER").unwrap());
    world.write("~/base.tar", &*SYSTEM);
    world
        .host(&format!(
            "$GABION image import {docker} -t docker; $GABION image import ~/base.tar -t {address}/base
            $GABION image push --insecure-registry {address} {address}/base"
        ))
        .ok();
    world.write("Dockerfile", format!("FROM {address}/base\nRUN echo built > /note\nCMD cat /note\n"));
    world.create(
        "box",
        &format!(
            "--isolation microvm --vm-accel emulated --image docker --allow {address} --allow site.test"
        ),
    );
    let start = |name: &str| {
        let script = format!(
            "$GABION exec -d {name} -u root -- dockerd --insecure-registry {address}
            $GABION exec {name} -u root --timeout 5m -- sh -c 'until docker info > /dev/null 2>&1; do sleep 1; done'
            $GABION exec {name} -u root -- docker run --rm {address}/base true"
        );
        world.host(&script).ok();
    };
    start("box");
    assert_eq!(world.exec("box", "docker info -f '{{.Driver}}'").ok(), "overlay2\n");
    assert_eq!(world.exec("box", "docker build -t mine . >&2; docker run --rm mine").ok(), "built\n");

    let get = |host: &str| format!("probe talk {host}:80 'GET / HTTP/1.1|Host: {host}||'");
    let script = format!("{}; {} || true", get("site.test"), get("other.test"));
    world.write("ask", script);
    for network in ["bridge", "host"] {
        let asked = world.exec(
            "box",
            &format!("docker run --rm --privileged --network {network} -v $PWD:/w mine sh /w/ask"),
        );
        asked
            .exits(0)
            .says("hello from site.test")
            .says("Permission denied")
            .says("gabion allow box other.test");
    }
    assert!(upstream.saw("site.test") && !upstream.saw("other"));
    assert!(
        world.log("exec").iter().any(|record| record["argv"][0] == "cat" && record["argv"][1] == "/note")
    );
    world.exec("box", "test -S /run/docker.sock; ! ip route | grep default").ok();

    world.gabion("fork box --name copy").exits(0).says("processes and memory");
    assert_eq!(world.exec("copy", "docker run --rm mine").ok(), "built\n");
    // The daemon gets no time to write its disk out.
    world.exec("copy", "docker tag mine kept").ok();
    world.host("$GABION stop --timeout 0 copy; $GABION start copy").ok();
    world.exec("copy", "rm -f /run/docker.pid /run/docker/containerd/containerd.pid").ok();
    start("copy");
    assert_eq!(world.exec("copy", "docker run --rm kept").ok(), "built\n");
    let mebibytes = world.host("du -sm $GABION_HOME | cut -f1").ok();
    assert!(mebibytes.trim().parse::<u64>().unwrap() < 4096, "{mebibytes}");
}
