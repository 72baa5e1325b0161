//! The addresses that programs find inside: those of names, the sandbox's own, and loopback's.

use crate::support::network::*;
use crate::support::*;

const OWN_INSIDE: &str = "198.18.0.1";

fn resolve(world: &World, flags: &str, name: &str) -> String {
    world.run(flags, &format!("probe resolve {name}")).ok().trim().to_owned()
}

#[test]
fn a_name_has_a_public_address_whether_or_not_it_is_allowed() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for flags in ["--allow site.test", ""] {
        let address = resolve(&world, flags, "site.test");
        let class = gabion_policy::address::classify(address.parse().unwrap());
        assert_eq!(class, gabion_policy::address::Class::Public, "{address}");
    }
    assert!(!upstream.saw("site"));
    // Some fetchers also check the address of the peer, once they have connected.
    let both = world.run("--allow site.test", "probe resolve site.test; probe peer site.test:80").ok();
    let addresses: Vec<&str> = both.lines().collect();
    assert_eq!(addresses[0], addresses[1]);
}

#[test]
fn a_rule_on_the_address_of_a_name_means_the_real_address() {
    let Some((world, upstream)) = Upstream::start() else { return };
    let address = resolve(&world, "", "site.test");
    // The gateway dials it as it is written, and this network has no route there.
    let script =
        format!("probe resolve site.test; probe talk {address}:80 'GET / HTTP/1.1|Host: site.test||'");
    for (flag, is_allowed) in [("--allow", true), ("--deny", false)] {
        world.run(&format!("--allow site.test {flag} {address}"), &script).fails();
        let record = &world.log("connect")[0];
        assert!(record["host"] == address.as_str() && record["allowed"] == is_allowed, "{record}");
    }
    assert!(!upstream.saw("connection"));
    world.run("--allow site.test", &script).exits(0).says("hello from site.test");
    // Names go on working beside such rules.
    for rule in
        [format!("--deny {address}"), format!("--deny {}.0.0.0/8", address.split('.').next().unwrap())]
    {
        world.run(&format!("--allow site.test {rule}"), "probe peer site.test:80").ok();
    }
}

#[test]
fn a_program_can_learn_its_own_address() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for destination in [format!("{PUBLIC}:9999"), "site.test:9999".to_owned()] {
        let found = world.run(&format!("--allow {destination}"), &format!("probe source {destination}")).ok();
        // Every address is a local one on gVisor.
        assert!(found.trim() == OWN_INSIDE || differs(Difference::SilentDatagrams), "{found}");
    }
    assert!(!upstream.saw("datagram"));
    world.host(&format!("probe source {PUBLIC}:9999")).exits(0).says(OWN);
    wait_until("the host's own datagram arrives", || upstream.saw("datagram"));

    world.run("", "probe bind $(probe resolve $(uname -n)):0").ok();
    if *TIER != "gvisor" {
        assert_eq!(world.run("", "hostname -I").ok().trim(), OWN_INSIDE);
        let serve = format!("probe serve 0.0.0.0:80 | (read up; probe talk {OWN_INSIDE}:80)");
        world.run("", &serve).exits(0).says("from inside");
    }
}

#[test]
fn every_name_below_localhost_is_the_sandboxs_loopback() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for address in ["127.0.0.1", "[::1]"] {
        let script = format!("probe serve '{address}:80' | (read up; probe talk api.app.localhost:80)");
        world.run("--allow *", &script).exits(0).says("from inside").never_says("blocked");
    }
    assert!(!upstream.saw("localhost"));
    assert_ne!(resolve(&world, "", "localhost.test"), "127.0.0.1");
    assert_ne!(resolve(&world, "--allow app.localhost", "app.localhost"), "127.0.0.1");
}

#[test]
fn ping_reaches_the_sandbox_itself_and_nothing_else() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    for host in ["127.0.0.1", "'[::1]'", OWN_INSIDE] {
        world.run("", &format!("probe ping {host}")).ok();
    }
    if !differs(Difference::SilentDatagrams) {
        let flags = format!("--allow {PUBLIC} --allow site.test");
        world.run(&flags, &format!("probe ping {PUBLIC}")).fails().says("unreachable");
        world.run(&flags, "probe ping site.test").fails().says("Permission denied");
    }
}
