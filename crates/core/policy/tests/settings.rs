//! Merging of settings, policy files and paths.
#![allow(clippy::unwrap_used)]

use std::path::{Component, Path};

use gabion_policy::hide::HidePattern;
use gabion_policy::paths::{Anchors, below, normalize};
use gabion_policy::{Key, Settings, WorkspaceMode, file};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn anchors() -> Anchors<'static> {
    Anchors { base: Path::new("/p[1]"), home: Path::new("/h") }
}

fn parse(bytes: &[u8]) -> gabion_base::Result<Settings> {
    file::parse(&file::decode(bytes, "f")?, "f", anchors())
}

#[test]
fn encodings_and_line_ends_do_not_change_a_file() {
    let clean = "# é\nallow = [\n  \"a.test\",\n]\ncpus = 1.5\npids = 1_000\n";
    let expected = parse(clean.as_bytes()).unwrap();
    assert_eq!((expected.allow.len(), expected.cpus, expected.pids), (1, Some(1500), Some(1000)));
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(parse(windows.as_bytes()).unwrap(), expected);
    assert_eq!(parse(&utf16).unwrap(), expected);
}

#[test]
fn hide_patterns_are_anchored_like_ignore_rules() {
    let hides = |pattern, path| HidePattern::parse(pattern, anchors()).unwrap().covers(Path::new(path), true);
    assert!(hides("*.db", "/p[1]/a/b/.x.db"));
    assert!(hides("data/", "/p[1]/a/data/file"));
    assert!(!hides("data/", "/p[1]/a/data"));
    assert!(hides("a/*.db", "/p[1]/a/x.db"));
    assert!(!hides("a/*.db", "/p[1]/a/b/x.db"));
    assert!(!hides("a/*.db", "/p1/a/x.db"));
    assert!(hides("a/**/*.db", "/p[1]/a/b/c/x.db"));
    assert!(hides("~/x", "/h/x"));
}

fn layer() -> impl Strategy<Value = Settings> {
    let choices: Vec<(Key, &str)> = [
        (Key::Allow, &["a.test", "*.test", "@npm"][..]),
        (Key::Deny, &["a.test", "b.test:22"]),
        (Key::Publish, &["80", "80:81"]),
        (Key::HostPort, &["1", "2"]),
        (Key::Mount, &["/a", "/a:rw", "/b:/a"]),
        (Key::Hide, &[".env", "x/y"]),
        (Key::Show, &[".env", "x"]),
        (Key::Env, &["A", "A=1", "B=2"]),
        (Key::WorkspaceMode, &["none", "read-only", "review", "live"]),
        (Key::Memory, &["1g", "2g"]),
        (Key::Cpus, &["1", "2"]),
        (Key::Pids, &["10", "20"]),
        (Key::Disk, &["1g", "2g"]),
        (Key::Timeout, &["0", "1s", "1h"]),
    ]
    .iter()
    .flat_map(|(key, values)| values.iter().map(|value| (*key, *value)))
    .collect();
    prop::collection::vec(prop::sample::select(choices), 0..12).prop_map(|pairs| {
        let mut settings = Settings::default();
        for (key, value) in pairs {
            settings.set(key, value, anchors()).unwrap();
        }
        settings
    })
}

fn is_subset<T: PartialEq>(part: &[T], whole: &[T]) -> bool {
    part.iter().all(|item| whole.contains(item))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

    #[test]
    fn an_untrusted_layer_never_widens(base in layer(), project in layer()) {
        let merged = base.clone().overlaid_with(project.clone().split_widenings(&base).0);
        prop_assert!(is_subset(&merged.allow, &base.allow) && is_subset(&merged.host_ports, &base.host_ports));
        prop_assert!(is_subset(&merged.publish, &base.publish) && is_subset(&merged.show, &base.show));
        prop_assert!(merged.mounts == base.mounts && merged.env == base.env);
        prop_assert!(merged.workspace_mode.unwrap_or_default() <= base.workspace_mode.unwrap_or(WorkspaceMode::Review));
        let limits = |s: &Settings| {
            let timeout = s.timeout.map(|limit| limit.as_secs()).filter(|seconds| *seconds > 0);
            [s.memory, s.cpus, s.pids, s.disk, timeout].map(|limit| limit.unwrap_or(u64::MAX))
        };
        prop_assert!(limits(&merged).iter().zip(limits(&base)).all(|(merged, base)| *merged <= base));
        prop_assert!(is_subset(&project.deny, &merged.deny) && is_subset(&project.hide, &merged.hide));
    }

    #[test]
    fn a_layer_with_no_widening_means_the_same_trusted_or_not(base in layer(), project in layer()) {
        let (narrow, _) = project.split_widenings(&base);
        prop_assert_eq!(narrow.clone().split_widenings(&base), (narrow, Vec::new()));
    }

    #[test]
    fn merging_keeps_every_denial_and_the_upper_value(lower in layer(), upper in layer()) {
        let merged = lower.clone().overlaid_with(upper.clone());
        prop_assert!(is_subset(&lower.deny, &merged.deny) && is_subset(&upper.deny, &merged.deny));
        prop_assert!(is_subset(&lower.hide, &merged.hide) && is_subset(&upper.hide, &merged.hide));
        prop_assert_eq!(merged.memory, upper.memory.or(lower.memory));
        prop_assert_eq!(Settings::default().overlaid_with(upper.clone()), upper);
    }

    #[test]
    fn resolved_paths_are_absolute_and_plain(path in "[~/]?([ab]|\\.|\\.\\.|/){0,10}") {
        let resolved = anchors().resolve(&path);
        prop_assert!(resolved.is_absolute());
        prop_assert!(resolved.components().skip(1).all(|part| matches!(part, Component::Normal(_))));
        let again = normalize(&resolved);
        prop_assert_eq!(again.as_os_str(), resolved.as_os_str());
    }

    #[test]
    fn containment_is_by_whole_names(path in "(/[ab]{1,2}){0,4}", base in "(/[ab]{1,2}){0,3}") {
        let path = normalize(Path::new(&path));
        let base = normalize(Path::new(&base));
        prop_assert_eq!(below(&path, &base), path.strip_prefix(&base).ok());
    }

    #[test]
    fn no_file_panics_the_parser(text in "(allow|memory|hide|x|=|\\[|\\]|\"|é|\r|\n|1|,| |\\{|\\}){0,20}") {
        if let Err(error) = parse(text.as_bytes()) {
            prop_assert!(error.message.starts_with("f:") && error.fix.is_some());
        }
    }
}
