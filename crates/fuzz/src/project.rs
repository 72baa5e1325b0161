//! Targets for the files of a project, which a stranger or a sandbox may have written.

use gabion_base::text;
use gabion_policy::paths::Anchors;
use gabion_policy::{Destination, Host, NetworkPolicy, NetworkRule, Request, RequestPath, Settings, file};
use gabion_survey::git_index::{Index, IndexFile};
use gabion_survey::{git_refs, reftable, scrub};

use crate::input::messages;
use crate::refusal::check_refusal;

/// Parses the first message as a `gabion.toml`, and then decides requests under its rules. The other messages are their paths.
pub fn policy(input: &[u8]) {
    let mut parts = messages(input);
    let anchors = Anchors { base: "/project".as_ref(), home: "/home".as_ref() };
    let Some(source) = check_refusal(file::decode(parts.next().unwrap_or_default(), "file")) else { return };
    let Some(settings) = check_refusal(file::parse(&source, "file", anchors)) else { return };
    let (untrusted, _) = settings.clone().split_widenings(&Settings::default());
    assert!(untrusted.allow.is_empty() && untrusted.mounts.is_empty() && untrusted.secrets.is_empty());
    assert_eq!(untrusted.deny, settings.deny);
    for pattern in &settings.hide {
        let _ = pattern.covers("/project/a/b.c".as_ref(), true);
    }

    let mut allowing = NetworkPolicy::default();
    let mut denying = NetworkPolicy::default();
    for rule in settings.allow.iter().chain(&settings.deny) {
        // Rules are stored as text, and read again at each start.
        assert_eq!(NetworkRule::parse(&rule.to_string()).as_ref(), Ok(rule));
        assert!(!rule.to_string().contains(text::is_unsafe), "{rule:?}");
        allowing.add(rule.clone(), true);
        denying.add(rule.clone(), true);
        denying.add(rule.clone(), false);
    }
    let destination = Destination { host: Host::parse("good.test").unwrap(), port: 443, address: None };
    for path in parts.filter_map(|path| RequestPath::parse(&String::from_utf8_lossy(path)).ok()) {
        let request = Request { method: "GET".into(), path, query: None, updates: Vec::new() };
        let allows = |policy: &NetworkPolicy| {
            policy.decide(&destination.host, destination.port).is_ok()
                && policy.decide_request(&destination, &request).is_ok()
        };
        assert!(
            !(allows(&allowing) && allows(&denying)),
            "a denial of the same rules lets {request:?} through"
        );
    }
}

/// Parses the same bytes as git's index, as its refs and as settings that may hold a token.
pub fn git(input: &[u8]) {
    git_refs::parse_value(input);
    git_refs::logged_ids(input);
    reftable::Tables::default().add(input, reftable::Sections::RefsAndLogs);
    reftable::redact(input, &Default::default());
    for (name, _) in git_refs::parse_packed(input, "refs/") {
        // The name becomes a path in the user's repository.
        assert!(name.split('/').all(|part| !["", ".", ".."].contains(&part)), "{name:?}");
    }
    for name in ["config", "config.toml", "settings.xml"] {
        scrub::scrub(name, input);
    }
    let Some(index) = Index::parse(input, b"") else { return };
    index.for_each_path(|_| {});
    index.entries();
    index.is_a_known_tree();
    let second_half = input[input.len() / 2..].to_vec();
    IndexFile::with_config(input.to_vec(), Vec::new())
        .with_shared_index(|_| Some(second_half))
        .entries_digest();
    if let Some(marked) = index.skipping(|path| path.len() % 2 == 0) {
        assert_eq!(Index::parse(&marked, b"").unwrap().paths(|_| true), index.paths(|_| true));
    }
}
