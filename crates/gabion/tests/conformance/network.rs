use std::io::{BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::json;

use crate::support::network::*;
use crate::support::*;

fn get(host: &str) -> String {
    format!("probe talk {host}:80 'GET / HTTP/1.1|Host: {host}||'")
}

#[test]
fn a_name_is_blocked_and_never_looked_up_until_it_is_allowed() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for flags in
        ["", "--allow other.test", "--allow site.test:8080", "--allow *.site.test", "--allow ite.test"]
    {
        world
            .run(flags, &get("site.test"))
            .fails()
            .says(refusal())
            .says("1 blocked (site.test:80)")
            .says("add: --allow site.test\n");
    }
    assert!(!upstream.saw("site") && !upstream.saw("connection"));
    assert_eq!(world.log("dns")[0]["allowed"], false);
    let record = &world.log("connect")[0];
    assert_eq!(json!([record["host"], record["port"], record["allowed"]]), json!(["site.test", 80, false]));

    for flags in ["--allow site.test", "--allow SITE.test.:80", "--allow *.test", "--allow *"] {
        world
            .run(flags, &format!("env | grep -i proxy && exit 1; {}", get("site.test")))
            .exits(0)
            .says("hello from site.test")
            .says("1 host reached");
    }
    assert_eq!(
        (&world.log("dns")[0]["allowed"], &world.log("connect")[0]["address"]),
        (&json!(true), &json!(PUBLIC))
    );
}

#[test]
fn deny_beats_allow() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for flags in [
        "--allow *.test --deny site.test",
        "--deny *.test --allow site.test",
        "--allow site.test --deny 203.0.113.0/24",
    ] {
        world.run(flags, &get("site.test")).fails().says("blocked").never_says("add: ");
    }
    assert!(!upstream.saw("connection"));
    world.run("--allow *.test --deny other.test", &get("site.test")).ok();
}

#[test]
fn an_address_needs_a_rule_of_its_own() {
    let Some((world, upstream)) = Upstream::start() else { return };
    for flags in ["", "--allow site.test", "--allow *"] {
        world.run(flags, &get(PUBLIC)).fails().says(&format!("--allow {PUBLIC}"));
    }
    assert!(!upstream.saw("connection"));
    for flags in [&format!("--allow {PUBLIC}"), "--allow 203.0.113.0/24"] {
        world.run(flags, &get(PUBLIC)).exits(0).says("hello");
        world
            .run(flags, &format!("probe talk '[::ffff:{PUBLIC}]:80' 'GET / HTTP/1.0||'"))
            .exits(0)
            .says("hello");
    }
}

#[test]
fn where_a_name_may_lead_depends_on_its_rule() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    world.run("--allow *.test", &get("private.test")).fails().says("--allow private.test");
    world.run("--allow private.test", &get("private.test")).ok();
    let port = serve_locally("0.0.0.0");
    for (name, lifted_by) in
        [("own.test", format!("--allow {OWN}:{port}")), ("loopback.test", format!("--host-port {port}"))]
    {
        let (flags, probe) = (
            format!("--allow {name}:{port} --allow 0.0.0.0/0:{port}"),
            format!("probe greeting {name}:{port}"),
        );
        world.run(&flags, &probe).fails().says(&lifted_by);
        assert_eq!(world.run(&format!("{flags} {lifted_by}"), &probe).ok(), "from the host\n");
    }
}

#[test]
fn udp_and_icmp_have_no_way_out() {
    let Some((world, upstream)) = Upstream::start() else { return };
    let flags = format!("--allow {PUBLIC}:9999 --allow {PUBLIC}:53 --allow site.test:9999");
    for address in [format!("{PUBLIC}:9999"), format!("{PUBLIC}:53")] {
        let sent = world.run(&flags, &format!("probe udp {address}"));
        if differs(Difference::SilentDatagrams) {
            sent.exits(0)
        } else {
            sent.fails().says("unreachable")
        };
    }
    world.run(&flags, "probe udp site.test:9999").ok();
    // The test of `ping` shows that the other kind of ICMP socket has no way out.
    let raw = format!(
        "probe syscall {} {} {} {}",
        libc::SYS_socket,
        libc::AF_INET,
        libc::SOCK_RAW,
        libc::IPPROTO_ICMP
    );
    world.run(&flags, &raw).fails();
    assert!(!upstream.saw("datagram"));
    world.host(&format!("probe udp {PUBLIC}:9999")).ok();
    wait_until("the host's own datagram arrives", || upstream.saw("datagram"));
}

#[test]
fn the_http_host_must_agree_on_every_request() {
    let Some((world, upstream)) = Upstream::start() else { return };
    let second = |host: &str| {
        format!("probe talk site.test:80 'GET / HTTP/1.1|Host: site.test||GET / HTTP/1.1|Host: {host}||'")
    };
    world.run("--allow site.test", &second("neighbour.test")).fails().says("blocked (neighbour.test:80)");
    assert!(!upstream.saw("neighbour"));
    assert_eq!(world.run("--allow site.test", &second("site.test")).ok().matches("hello").count(), 2);
    world.host(&second("neighbour.test")).says("hello from neighbour.test");
}

#[test]
fn the_tls_server_name_must_agree() {
    let Some((mut world, upstream)) = Upstream::start() else { return };
    let _server = upstream.serve_tls(&world, &["site.test", "neighbour.test"]);
    world.set("CURL_CA_BUNDLE", world.path("~/ca.crt"));
    let fronted = "curl -sS --connect-to neighbour.test:443:site.test:443 https://neighbour.test/";
    world.run("--allow site.test", fronted).fails().says("blocked (neighbour.test:443)");
    world.run("--allow site.test", "curl -sS https://site.test/").exits(0).says("s_server");
    world.host(fronted).exits(0).says("s_server");
}

#[test]
fn a_server_may_speak_first_and_last_words_are_delivered() {
    let Some((world, upstream)) = Upstream::start() else { return };
    upstream.serve(22, |_, mut stream| {
        drop(stream.write_all(b"SSH-2.0-Test\n").and_then(|()| stream.read(&mut [0])))
    });
    upstream.serve(9000, |upstream, mut stream| {
        upstream.note(format!("{:?}", std::io::copy(&mut stream, &mut std::io::sink())))
    });
    world.run("--allow site.test", "probe greeting site.test:22").fails().says("--allow site.test:22");
    assert_eq!(world.run("--allow site.test:22", "probe greeting site.test:22").ok(), "SSH-2.0-Test\n");
    world.run("--allow site.test:9000", "probe pour site.test:9000 8").ok();
    wait_until("all of it arrives", || upstream.saw(&format!("Ok({})", 8 << 20)));
    world
        .run("--allow site.test:81", "probe greeting site.test:81")
        .fails()
        .says("Connection refused")
        .never_says("blocked");
    world.run("--allow unknown.test", &get("unknown.test")).fails().never_says("blocked");
}

#[test]
fn dns_also_works_over_tcp() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    world.run("--allow site.test -e RES_OPTIONS=use-vc", &get("site.test")).exits(0).says("hello");
}

#[test]
fn the_hosts_proxy_and_ca_are_used_after_the_policy_check() {
    let Some((mut world, upstream)) = Upstream::start() else { return };
    let _server = upstream.serve_tls(&world, &["unknown.test"]);
    upstream.serve(3128, |upstream, mut client| {
        let mut start = [0; 1];
        client.peek(&mut start).unwrap();
        if start != *b"C" {
            return upstream.answer_http(client);
        }
        upstream.note(read_head(&mut BufReader::new(&client)).unwrap());
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let server = TcpStream::connect((PUBLIC, 443)).unwrap();
        let pass = |mut from: &TcpStream, mut to: &TcpStream| {
            drop(std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)))
        };
        std::thread::scope(|scope| (scope.spawn(|| pass(&client, &server)), pass(&server, &client)).1);
    });
    world.set("SSL_CERT_FILE", world.path("~/ca.crt"));
    for name in ["HTTPS_PROXY", "http_proxy"] {
        world.set(name, format!("http://me:{SECRET}@{PRIVATE}:3128"));
    }
    world.set("NO_PROXY", "direct.test");
    let script = "env; curl -sS https://unknown.test/";
    world.run("", script).fails().says("--allow unknown.test");
    world.run("--allow *.test", &get("private.test")).fails();
    world.run("--allow direct.test", &get("direct.test")).ok();
    assert!(!upstream.saw("connection to 3128"));

    world.run("--allow unknown.test", script).exits(0).says("s_server").never_says(SECRET);
    assert!(
        upstream.saw("CONNECT unknown.test:443 HTTP/1.1")
            && upstream.saw("Proxy-Authorization: Basic bWU6bWFkZS11cC1zZWNyZXQ=")
    );
    world.run("--allow unknown.test", &get("unknown.test")).exits(0).says("hello");
    world
        .run("--allow unknown.test", "probe talk unknown.test:80 'GET http://other.test/ HTTP/1.1||'")
        .fails();
    assert!(upstream.saw("GET http://unknown.test:80/ HTTP/1.1") && !upstream.saw("other.test"));
    world.gabion("log").never_says(SECRET);
}

#[test]
fn the_hosts_loopback_is_reached_only_by_port() {
    let world = World::new();
    let [port, other] = [serve_locally("127.0.0.1"), serve_locally("::1")];
    for address in [
        format!("127.0.0.1:{port}"),
        format!("localhost:{port}"),
        format!("[::1]:{port}"),
        format!("0.0.0.0:{port}"),
    ] {
        let probe = format!("probe greeting '{address}'");
        world.run(&format!("--host-port {other} --allow *:{port}"), &probe).fails();
        assert_eq!(world.run(&format!("--host-port {port}"), &probe).ok(), "from the host\n");
    }
    world.run(&format!("--host-port {other}"), &format!("probe greeting localhost:{other}")).ok();
    let probe = format!("probe greeting localhost:{port}");
    world.run(&format!("--allow localhost:{port}"), &probe).fails().says("--host-port");
    world.run(&format!("--allow 127.0.0.1:{port}"), &probe).exits(0).never_says("blocked");
    world.create("box", &format!("--host-port {port}"));
    assert_eq!(world.gabion("inspect box --json").json()["host_ports"][0], port);
}

#[test]
fn a_published_port_reaches_a_server_on_either_loopback() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    for (flags, host_port, address) in [("-p 3000", 3000, "127.0.0.1:3000"), ("-p 8080:80", 8080, "[::1]:80")]
    {
        let serve = format!("probe serve '{address}'");
        let unpublished = world.start("", &serve);
        assert!(TcpStream::connect(("127.0.0.1", host_port)).is_err());
        drop(unpublished);
        let mut running = world.start(flags, &serve);
        assert!(TcpStream::connect((OWN, host_port)).is_err());
        world.run(flags, "true").exits(125).says("choose another port");
        assert_eq!(
            std::io::read_to_string(TcpStream::connect(("127.0.0.1", host_port)).unwrap()).unwrap(),
            "from inside"
        );
        running.finish().ok();
    }
}

#[test]
fn any_port_may_be_bound_inside() {
    let Some((world, _upstream)) = Upstream::start() else { return };
    let script = format!(
        "for port in 53 80 443; do probe bind 0.0.0.0:$port; done; probe serve 0.0.0.0:80 | (read up; {}; probe talk localhost:80)",
        get("site.test")
    );
    world.run("--allow site.test", &script).exits(0).says("hello from site.test").says("from inside");
}
