//! Host matching and address rules, checked on the decision function with no packet sent.
#![allow(clippy::unwrap_used, clippy::panic)]

use gabion_policy::{Host, HostName, Narrowing, NetworkPolicy, NetworkRule, Refusal, Rule};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn rules(texts: &[&str]) -> Vec<Rule> {
    let rule = |text: &&str| match NetworkRule::parse(text).unwrap() {
        NetworkRule::Rule(rule) => rule,
        _ => panic!("{text} is not for a whole host"),
    };
    texts.iter().map(rule).collect()
}

fn policy(allow: &[&str], deny: &[&str]) -> NetworkPolicy {
    NetworkPolicy { allow: rules(allow), deny: rules(deny), ..NetworkPolicy::default() }
}

fn host(text: &str) -> Host {
    Host::parse(text).unwrap()
}

fn leads_to(policy: &NetworkPolicy, name: &str, address: &str) -> bool {
    policy.decide_address(&host(name), 443, address.parse().unwrap(), false).is_ok()
}

fn narrowed(ceiling: &[&str], allow: &[&str], deny: &[&str]) -> NetworkPolicy {
    let to_strings = |rules: &[&str]| rules.iter().map(ToString::to_string).collect::<Vec<_>>();
    let allow = to_strings(allow);
    let deny = to_strings(deny);
    NetworkPolicy { narrowing: Narrowing::parse(&allow, &deny).unwrap(), ..policy(ceiling, &[]) }
}

#[test]
fn a_clients_allow_beats_its_deny_and_alone_denies_the_rest() {
    let reached = |allow: &[&str], deny: &[&str]| {
        let policy = narrowed(&["*.test"], allow, deny);
        ["a.test", "b.test", "c.test"].map(|name| policy.decide(&host(name), 443).is_ok())
    };
    assert_eq!(reached(&[], &[]), [true, true, true]);
    assert_eq!(reached(&["a.test"], &[]), [true, false, false]);
    assert_eq!(reached(&["a.test"], &["0.0.0.0/0"]), [true, false, false]);
    assert_eq!(reached(&["a.test"], &["a.test", "b.test"]), [true, false, true]);
    assert_eq!(reached(&["a.test:80"], &[]), [false, false, false]);
    assert_eq!(reached(&["0.0.0.0/0"], &["b.test"]), [true, true, true]);
}

#[test]
fn a_clients_denial_of_a_range_holds_for_every_name_and_form_that_leads_there() {
    let policy = narrowed(&["*.test"], &[], &["8.8.8.0/24"]);
    assert!(leads_to(&policy, "a.test", "8.8.4.4"));
    for address in ["8.8.8.8", "::ffff:8.8.8.8", "64:ff9b::808:808"] {
        assert!(!leads_to(&policy, "a.test", address), "{address}");
    }
}

#[test]
fn what_a_client_names_beyond_the_ceiling_is_found() {
    let is_beyond = |rule: &str| {
        let policy = narrowed(&["*.a.test", "b.test:8443", "10.1.0.0/16"], &[rule], &[]);
        policy.narrowing.first_rule_beyond(&policy).is_some()
    };
    for rule in ["x.a.test", "*.x.a.test", "*.test", "b.test", "b.test:8443", "10.0.0.0/8", "10.1.2.3"] {
        assert!(!is_beyond(rule), "{rule}");
    }
    for rule in ["a.test", "c.test", "*.b.test", "b.test:443", "10.2.0.0/16", "localhost"] {
        assert!(is_beyond(rule), "{rule}");
    }
}

const SENSITIVE: [&str; 13] = [
    "127.0.0.1",
    "127.9.9.9",
    "0.0.0.0",
    "169.254.169.254",
    "100.100.100.200",
    "168.63.129.16",
    "::1",
    "::",
    "fe80::1",
    "fd00:ec2::254",
    "::ffff:127.0.0.1",
    "64:ff9b::a9fe:a9fe",
    "2002:7f00:1::",
];

#[test]
fn sensitive_addresses_need_a_rule_that_gives_them() {
    let broad = policy(&["a.test", "*", "0.0.0.0/0", "::/0", "100.64.0.0/10"], &[]);
    for address in SENSITIVE {
        assert!(!leads_to(&broad, "a.test", address), "{address}");
        assert!(!leads_to(&broad, address, address), "{address}");
        assert!(leads_to(&policy(&["a.test", address], &[]), "a.test", address), "{address}");
    }
}

#[test]
fn only_an_exact_name_or_a_range_leads_to_a_private_address() {
    for address in ["10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "fd12::1", "::ffff:10.0.0.1"] {
        assert!(leads_to(&policy(&["*.test", "a.test"], &[]), "a.test", address), "{address}");
        assert!(!leads_to(&policy(&["*.test"], &[]), "a.test", address), "{address}");
        assert!(!leads_to(&policy(&["*"], &[]), "a.test", address), "{address}");
    }
    assert!(leads_to(&policy(&["*.test", "10.0.0.0/8"], &[]), "a.test", "10.1.2.3"));
    assert!(leads_to(&policy(&["*.test"], &[]), "a.test", "203.0.113.7"));
}

#[test]
fn the_hosts_own_address_is_not_covered_by_a_range() {
    let address = "10.0.0.5".parse().unwrap();
    let decide = |allow| policy(allow, &[]).decide_address(&host("a.test"), 443, address, true);
    assert_eq!(decide(&["a.test", "10.0.0.0/8"]), Err(Refusal::Sensitive(address)));
    assert_eq!(decide(&["a.test", "10.0.0.5"]), Ok(()));
}

#[test]
fn a_denied_range_holds_however_the_address_is_reached() {
    let policy = policy(&["a.test"], &["203.0.113.0/24"]);
    for address in ["203.0.113.7", "::ffff:203.0.113.7", "64:ff9b::203.0.113.7"] {
        assert!(!leads_to(&policy, "a.test", address), "{address}");
    }
    assert!(leads_to(&policy, "a.test", "198.51.100.7"));
}

#[test]
fn ports_default_to_the_web_for_allow_and_to_all_for_deny() {
    let allowed = |policy: &NetworkPolicy, port| policy.decide(&host("a.test"), port).is_ok();
    assert_eq!([80, 443, 22].map(|port| allowed(&policy(&["a.test"], &[]), port)), [true, true, false]);
    assert_eq!([80, 443, 22].map(|port| allowed(&policy(&["a.test:22"], &[]), port)), [false, false, true]);
    assert!(!allowed(&policy(&["a.test:22"], &["a.test"]), 22));
    assert!(allowed(&policy(&["a.test:22"], &["a.test:443"]), 22));
}

#[test]
fn names_that_parsers_disagree_on_are_refused() {
    let wrong = [
        "",
        ".",
        "a..test",
        "a.test..",
        "evil.test\0.a.test",
        "a.test\n",
        " a.test",
        "a.test\\x",
        "u@a.test",
        "127.1",
        "2130706433",
        "0x7f000001",
        "010.0.0.1",
        "bücher.test",
        "a%2e.test",
        "-a.test",
        "a*.test",
        "*.*.test",
        "a.test:0",
        "a.test:65536",
        "a.test:+80",
        "a.test:",
        "10.0.0.1/8",
        "10.0.0.0/33",
        "fe80::1%eth0",
        "@nmp",
    ];
    for text in wrong {
        assert!(NetworkRule::parse(text).is_err(), "{text:?}");
    }
}

const NAME: &str = "[ab]{1,2}(\\.[ab]{1,2}){0,3}";
const RULE: &str = "(\\*\\.)?[ab]{1,2}(\\.[ab]{1,2}){0,2}(:(22|443))?";

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

    #[test]
    fn matching_is_by_whole_labels(name in NAME, parent in NAME) {
        let labels = |text: &str| text.split('.').map(str::to_owned).collect::<Vec<_>>();
        let is_below = labels(&name).len() > labels(&parent).len() && labels(&name).ends_with(&labels(&parent));
        let allowed = |rule: &str| policy(&[rule], &[]).decide(&host(&name), 443).is_ok();
        prop_assert_eq!(allowed(&format!("*.{parent}")), is_below);
        prop_assert_eq!(allowed(&parent), name == parent);
        prop_assert_eq!(allowed(&format!("{}.", parent.to_uppercase())), name == parent);
    }

    #[test]
    fn deny_beats_allow_and_nothing_is_allowed_by_default(name in NAME, rule in RULE, port in prop::sample::select(vec![22, 80, 443])) {
        prop_assert!(policy(&[], &[]).decide(&host(&name), port).is_err());
        prop_assert!(policy(&[&rule], &[&rule]).decide(&host(&name), port).is_err());
    }

    #[test]
    fn a_client_cannot_widen_the_ceiling(name in NAME, [ceiling, allow, deny] in [RULE; 3], port in prop::sample::select(vec![22, 80, 443]),
                                         address in prop::sample::select(vec!["8.8.8.8", "10.0.0.1", "127.0.0.1"])) {
        let reaches = |policy: NetworkPolicy| policy.decide_address(&host(&name), port, address.parse().unwrap(), false).is_ok();
        prop_assert!(reaches(policy(&[&ceiling], &[])) || !reaches(narrowed(&[&ceiling], &[&allow, &name, address], &[&deny])));
    }

    #[test]
    fn an_accepted_name_is_plain_and_never_an_address(text in "[a-fA-F0-9x._:%\u{0} -]{0,12}") {
        if let Ok(name) = HostName::parse(&text) {
            prop_assert_eq!(name.as_str(), text.trim_end_matches('.').to_lowercase());
            prop_assert!(!name.as_str().contains([':', '%', '\0', ' ']));
            prop_assert!(!name.as_str().bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'));
        }
    }

    #[test]
    fn a_rule_reads_back_as_itself(text in "(\\*\\.|\\[)?[a-f0-9:.]{1,9}\\]?(/[0-9]{1,3})?(:[0-9]{1,5})?") {
        if let Ok(rule) = NetworkRule::parse(&text) {
            prop_assert_eq!(NetworkRule::parse(&rule.to_string()), Ok(rule));
        }
    }
}
