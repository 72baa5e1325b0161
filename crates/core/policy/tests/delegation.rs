//! No chain of delegations widens a policy. It is checked on the decision functions, with no packet sent.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::collections::BTreeSet;
use std::net::IpAddr;

use gabion_policy::paths::Anchors;
use gabion_policy::{
    Access, Destination, Host, Key, NetworkPolicy, NetworkRule, RefUpdate, Request, RequestPath, Settings,
    WorkspaceMode,
};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

#[rustfmt::skip]
const RULES: [&str; 22] = [
    "*", "*.test", "*.a.test", "a.test", "a.test:443", "a.test:22", "x.a.test", "b.test", "10.0.0.0/8", "10.1.2.3",
    "169.254.169.254", "127.0.0.1:8080", "GET a.test", "GET,POST a.test/api/**", "POST a.test/api/one", "a.test/api/*",
    "GET *.test/api/**", "GET localhost:8080/api/**", "git-fetch b.test", "git-push b.test/shop", "git-push b.test/shop agent/*",
    "git-push b.test/shop agent/one",
];
#[rustfmt::skip]
const OTHERS: [(&str, &str); 20] = [
    ("host-port", "8080"), ("host-port", "5432"), ("secret", "KEY@a.test"), ("secret", "KEY@b.test"), ("secret", "KEY@http://a.test"),
    ("secret", "OTHER@a.test"), ("agent", "claude"), ("mcp", "files"), ("mcp", "files:read*"), ("mcp", "files:read_one"),
    ("mcp", "mail"), ("env", "TOKEN"), ("mount", "/data:/data:rw"), ("show", "/project/.env"), ("publish", "3000"),
    ("workspace-mode", "live"), ("workspace-mode", "review"), ("workspace-mode", "read-only"), ("isolation", "process"),
    ("isolation", "gvisor"),
];

type Flags = Vec<(String, String)>;

fn flags(max_count: usize) -> impl Strategy<Value = Flags> {
    let rules = |key: &'static str, max_count| {
        prop::collection::vec(select(&RULES[..]).prop_map(move |rule| (key, rule)), 0..=max_count)
    };
    (rules("allow", max_count), rules("deny", 1), subsequence(&OTHERS[..], 0..=max_count)).prop_map(
        |(allow, deny, others)| {
            [allow, deny, others]
                .concat()
                .into_iter()
                .map(|(key, value)| (key.into(), value.into()))
                .collect()
        },
    )
}

fn settings(flags: &Flags) -> Settings {
    let mut settings = Settings::default();
    let anchors = Anchors { base: "/".as_ref(), home: "/".as_ref() };
    for (key, value) in flags {
        settings.set(Key::named(key).unwrap(), value, anchors).unwrap();
    }
    settings
}

/// Builds a policy whose parent's has been serialized and parsed, as it is between supervisors.
fn policy(settings: &Settings, parent: Option<&NetworkPolicy>) -> NetworkPolicy {
    let mut policy = NetworkPolicy {
        parent: parent.and_then(|parent| parent.written().parse().unwrap()),
        host_ports: settings.host_ports.clone(),
        secrets: settings.secrets.clone(),
        ..NetworkPolicy::default()
    };
    for rule in &settings.allow {
        policy.add(rule.clone(), true);
    }
    for rule in &settings.deny {
        policy.add(rule.clone(), false);
    }
    policy
}

fn requests() -> Vec<Request> {
    let request = |(method, path, pushed): (&str, &str, Option<&str>)| Request {
        method: method.into(),
        path: RequestPath::parse(path).unwrap(),
        query: None,
        updates: pushed
            .map(|name| RefUpdate { name: format!("refs/heads/{name}"), is_deletion: false })
            .into_iter()
            .collect(),
    };
    let plain = ["GET", "POST", "DELETE"]
        .into_iter()
        .flat_map(|method| ["/", "/api/one", "/api/a/b"].map(|path| (method, path, None)));
    let pushes =
        ["main", "agent/one", "agent/two"].map(|name| ("POST", "/shop/git-receive-pack", Some(name)));
    plain.chain(pushes).chain([("POST", "/shop/git-upload-pack", None)]).map(request).collect()
}

/// Lists all that the gateway would let through, by taking the gateway's steps in their order.
fn permissions(policy: &NetworkPolicy) -> BTreeSet<String> {
    let mut permissions = BTreeSet::new();
    let requests = requests();
    for name in ["a.test", "x.a.test", "b.test", "c.example", "10.1.2.3", "169.254.169.254", "127.0.0.1"] {
        for port in [22, 80, 443, 5432, 8080] {
            let host = Host::parse(name).unwrap();
            let addresses = if name.parse::<IpAddr>().is_ok() {
                vec![name]
            } else {
                vec!["8.8.8.8", "10.1.2.3", "127.0.0.1"]
            };
            for address in addresses.into_iter().map(|address| address.parse().unwrap()) {
                let is_host_port =
                    host.is_loopback() && policy.all_host_ports().any(|host_port| host_port == port);
                let connects = if is_host_port {
                    policy.decide_host_port(port)
                } else {
                    policy.decide_address(&host, port, address, false)
                };
                let to = Destination { host: host.clone(), port, address: Some(address) };
                if connects.is_err() {
                    continue;
                }
                let is_read = policy.reads_requests(&to);
                assert!(!is_read || policy.needs_certificate_authority());
                let passing =
                    requests.iter().filter(|request| !is_read || policy.decide_request(&to, request).is_ok());
                let mut uses: Vec<String> = passing
                    .map(|request| format!("{} {} {:?}", request.method, request.path, request.updates))
                    .collect();
                uses.extend(policy.secrets_for(&to).map(ToString::to_string));
                if !is_read {
                    uses.push("any bytes".into());
                }
                if !policy.guards_credentials(&to) {
                    uses.push("its own credentials".into());
                }
                permissions.extend(uses.iter().map(|what| format!("{name}:{port} at {address}: {what}")));
            }
        }
    }
    permissions
}

fn check_settings(child: &Settings, parent: &Settings) {
    let tools = [("files", "read_one"), ("files", "read_all"), ("files", "write"), ("mail", "send")];
    let has =
        |settings: &Settings, (server, tool)| settings.mcp.iter().any(|grant| grant.covers(server, tool));
    assert!(tools.into_iter().all(|tool| !has(child, tool) || has(parent, tool)));
    assert!(child.mounts.iter().all(|own| own.access != Access::ReadWrite
        && parent.mounts.iter().any(|theirs| theirs.source == own.source)));
    assert!(
        child.workspace_mode.unwrap() <= parent.workspace_mode.unwrap_or_default().min(WorkspaceMode::Review)
    );
    assert!(child.agents.iter().all(|agent| parent.agents.contains(agent)) && child.publish.is_empty());
    assert!(child.env.iter().all(|variable| variable.value.is_some() || parent.env.contains(variable)));
    assert_eq!(
        (&child.show, child.isolation.unwrap_or_default()),
        (&parent.show, parent.isolation.unwrap_or_default())
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

    /// This holds even if every check at a child's start were skipped, as for a parent that is narrowed afterwards.
    #[test]
    fn no_child_can_do_on_the_network_what_its_parent_cannot(chain in prop::collection::vec(flags(8), 2..=4)) {
        let mut parent: Option<NetworkPolicy> = None;
        for flags in &chain {
            let child = policy(&settings(flags), parent.as_ref());
            let gained: Vec<_> = parent.iter().flat_map(|parent| &permissions(&child) - &permissions(parent)).collect();
            assert!(gained.is_empty(), "{gained:?}");
            parent = Some(child);
        }
    }

    #[test]
    fn no_child_has_a_file_an_agent_or_a_tool_that_its_parent_lacks(first in flags(12), wishes in prop::collection::vec(flags(4), 1..=3)) {
        let mut parent = settings(&first);
        for wishes in &wishes {
            let granted: Flags = wishes.iter().filter(|wish| parent.for_child(std::slice::from_ref(wish)).is_ok()).cloned().collect();
            let child = parent.for_child(&granted).unwrap();
            check_settings(&child, &parent);
            parent = child;
        }
    }
}

#[test]
fn a_rule_within_the_parents_is_taken_and_one_beyond_it_is_named() {
    let own = [
        ("allow", "*.a.test"),
        ("allow", "GET,POST b.test/api/**"),
        ("allow", "git-push c.test/shop agent/*"),
        ("allow", "10.0.0.0/8"),
        ("secret", "KEY@d.test"),
        ("deny", "x.a.test"),
    ];
    let parent = policy(&settings(&own.map(|(key, value)| (key.into(), value.into())).into()), None);
    let check = |rule: &str| parent.check_for_child(&NetworkRule::parse(rule).unwrap());
    let within = [
        "y.a.test",
        "*.y.a.test:443",
        "DELETE y.a.test",
        "GET b.test/api/one/**",
        "git-fetch c.test/shop",
        "git-push c.test/shop agent/one",
        "10.1.0.0/16",
        "d.test:443",
    ];
    for rule in within {
        check(rule).unwrap();
    }
    let beyond = [
        "a.test",
        "*.test",
        "y.a.test:22",
        "x.a.test",
        "b.test",
        "DELETE b.test/api/one",
        "GET b.test/other",
        "GET b.test",
        "git-push c.test/shop",
        "git-push c.test/shop main",
        "11.0.0.0/8",
        "d.test",
    ];
    for rule in beyond {
        assert!(check(rule).unwrap_err().message.contains(rule), "{rule}");
    }
}
