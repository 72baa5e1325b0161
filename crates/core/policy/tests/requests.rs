//! Rules on requests, and secrets' destinations, on the decision functions alone.
#![allow(clippy::unwrap_used)]

use gabion_policy::agent::Profile;
use gabion_policy::{
    BUILT_IN_AGENTS, Binding, Destination, Host, NetworkPolicy, NetworkRule, RefUpdate, Request, RequestPath,
};
use proptest::prelude::*;

fn policy(allow: &[&str], deny: &[&str]) -> NetworkPolicy {
    let mut policy = NetworkPolicy::default();
    for (rules, allows) in [(allow, true), (deny, false)] {
        for rule in rules {
            policy.add(NetworkRule::parse(rule).unwrap(), allows);
        }
    }
    policy
}

fn to(host: &str, port: u16) -> Destination {
    Destination { host: Host::parse(host).unwrap(), port, address: None }
}

/// Parses `METHOD TARGET [REF...]`, where a ref that starts with a colon is being deleted.
fn request(line: &str) -> Request {
    let mut words = line.split(' ');
    let method = words.next().unwrap().to_owned();
    let target = words.next().unwrap();
    let (path, query) = match target.split_once('?') {
        Some((path, query)) => (path, Some(query.to_owned())),
        None => (target, None),
    };
    let update = |name: &str| RefUpdate {
        name: name.trim_start_matches(':').to_owned(),
        is_deletion: name.starts_with(':'),
    };
    Request { method, path: RequestPath::parse(path).unwrap(), query, updates: words.map(update).collect() }
}

fn passes(policy: &NetworkPolicy, line: &str) -> bool {
    policy.decide_request(&to("a.test", 443), &request(line)).is_ok()
}

#[test]
fn a_rule_reads_back_as_it_is_printed() {
    for (written, printed) in [
        ("get, post  A.test/a/*", "GET,POST a.test/a/*"),
        ("*.test:8443/a%2Fb/**", "*.test:8443/a%2Fb/**"),
        ("git-push a.test/acme/shop.git/ refs/tags/v*", "git-push a.test/acme/shop refs/tags/v*"),
        ("git-fetch a.test/", "git-fetch a.test"),
        ("GET localhost:3000/a", "GET 127.0.0.1:3000/a"),
        ("10.1.0.0/16:8080/a", "10.1.0.0/16:8080/a"),
        ("10.1.0.1/32/8", "10.1.0.1/32/8"),
        ("[2001:db8::1]:443/8", "[2001:db8::1]:443/8"),
    ] {
        let rule = NetworkRule::parse(written).unwrap();
        assert!(matches!(rule, NetworkRule::Request(_)), "{written}");
        assert_eq!((rule.to_string().as_str(), NetworkRule::parse(printed).unwrap()), (printed, rule));
    }
}

#[test]
fn an_encoded_slash_has_to_fit_both_ways() {
    let policy = policy(&["a.test/projects/acme%2Fshop/**", "a.test/one/*", "a.test/files/a/b"], &[]);
    assert!(passes(&policy, "GET /projects/acme%2fshop/issues"));
    for line in [
        "GET /projects/acme/shop/issues",
        "GET /one/a%2Fb",
        "GET /one/a%252Fb",
        "GET /one/a%5Cb",
        "GET /files/a%2Fb",
    ] {
        assert!(!passes(&policy, line), "{line}");
    }
}

#[test]
fn a_parameter_in_a_segment_has_to_fit_both_ways() {
    let allowing = policy(&["a.test/*.png"], &[]);
    let denying = policy(&["a.test"], &["a.test/*.yml"]);
    assert_eq!(["GET /a.png", "GET /admin;.png"].map(|line| passes(&allowing, line)), [true, false]);
    for line in ["GET /a.yml;x", "GET /a;.yml", "GET /a%23.YML"] {
        assert!(!passes(&denying, line), "{line}");
    }
}

#[test]
fn git_rules_allow_only_what_git_sends_and_deny_whatever_resembles_it() {
    let allowing = policy(&["git-fetch a.test/acme/*", "git-push a.test/acme/shop agent/*"], &[]);
    let denying = policy(&["a.test"], &["git-push a.test/acme/shop main", "git-fetch a.test/acme/vault"]);
    for (line, verdicts) in [
        ("GET /acme/other.git/info/refs?service=git-upload-pack", [true, true]),
        ("GET /acme/other/info/refs?service=git-receive-pack", [false, true]),
        ("GET /acme/other/info/refs?service=git-upload-pack&service=git-receive-pack", [false, true]),
        ("GET /acme/other/archive/main.zip", [false, true]),
        ("POST /acme/other/issues/git-upload-pack", [false, true]),
        ("POST /acme/shop/git-receive-pack refs/heads/agent/a/b", [true, true]),
        ("POST /acme/shop/git-receive-pack :refs/heads/agent/a", [false, true]),
        ("POST /acme/shop/git-receive-pack refs/heads/agent/a refs/heads/main", [false, false]),
        ("POST /ACME//shop.git/git-receive-pack/?x refs/heads/Main", [false, false]),
        ("GET /acme/Vault.git/info/refs", [false, false]),
        ("GET /acme/vault/info/refs?service=git-receive-pack", [false, true]),
        ("GET /acme/vault/info/refs?x=git-receive-pack", [false, false]),
        ("GET /acme/vault.git/HEAD", [false, false]),
        ("GET /acme/vault.git/objects/pack/a.pack", [false, false]),
        ("POST /acme/vault.git/git-upload-archive", [false, false]),
    ] {
        assert_eq!([&allowing, &denying].map(|policy| passes(policy, line)), verdicts, "{line}");
    }
}

#[test]
fn a_rule_on_requests_gives_its_address_to_no_name() {
    let policy = policy(&["*", "GET 10.0.0.5/a", "GET 127.0.0.1:8080/a", "GET 169.254.169.254/a"], &[]);
    for (address, port) in [("10.0.0.5", 80), ("127.0.0.1", 8080), ("169.254.169.254", 80)] {
        let decide = |host: &str| {
            policy.decide_address(&Host::parse(host).unwrap(), port, address.parse().unwrap(), false)
        };
        assert!(decide(address).is_ok() && decide("a.test").is_err(), "{address}");
    }
}

#[test]
fn a_secret_allows_its_destination_unless_rules_on_requests_limit_that() {
    let secrets = vec![Binding::parse("KEY@a.test").unwrap()];
    let whole = NetworkPolicy { secrets: secrets.clone(), ..NetworkPolicy::default() };
    let limited = NetworkPolicy { secrets, ..policy(&["GET a.test"], &[]) };
    assert_eq!(
        [&whole, &limited].map(|policy| ["GET /", "POST /"].map(|line| passes(policy, line))),
        [[true, true], [true, false]]
    );
    assert!(whole.decide(&to("a.test", 80).host, 80).is_err());
    assert_eq!([443, 80, 22].map(|port| whole.guards_credentials(&to("a.test", port))), [true, true, false]);
    assert_eq!([443, 80].map(|port| whole.secrets_for(&to("a.test", port)).count()), [1, 0]);
}

#[test]
fn each_built_in_profile_loads_under_its_command() {
    for built_in in BUILT_IN_AGENTS {
        let profile = Profile::load(built_in.name, None).unwrap().unwrap();
        assert_eq!(profile.command, built_in.command);
        assert!(profile.install.is_some() && !profile.keys.is_empty() && !profile.history.is_empty());
    }
}

proptest! {
    #[test]
    fn what_a_rule_allows_it_also_denies(pattern in "(/(a|A|\\*|\\*\\*|a\\*|%2F|a%2Fb|b;x|)){1,4}", path in "(/(a|A|b|ab|%61|%2f|a%2fb|b;x|)){1,5}") {
        let rule = format!("a.test{pattern}");
        let line = format!("GET {path}");
        prop_assert!(!passes(&policy(&[&rule], &[&rule]), &line));
    }

    #[test]
    fn no_text_breaks_the_parsers(text in "(GET |git-push |KEY@)?[a1.:/*%@ é\\[\\]]{0,16}") {
        if let Ok(rule) = NetworkRule::parse(&text) {
            prop_assert_eq!(NetworkRule::parse(&rule.to_string()).ok(), Some(rule));
        }
        if let Ok(binding) = Binding::parse(&text) {
            prop_assert_eq!(Binding::parse(&binding.to_string()).ok(), Some(binding));
        }
    }
}
