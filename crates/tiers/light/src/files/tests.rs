//! Makes random changes both to an overlay and to a plain copy of its lower layer, and compares the two.

use std::fs;
use std::io::Write;
use std::path::Path;

use gabion_jail::{Content, Entry, HostSource, Layer, MountOrigin, Overlay, Plan, Upper};
use proptest::prelude::*;

use super::*;

fn fill(top: &Path) {
    for path in ["a/a", "a/b", "b"] {
        fs::create_dir_all(top.join(path)).unwrap();
    }
    for path in ["a/a/a", "a/a/b", "a/c", "b/a"] {
        fs::write(top.join(path), path).unwrap();
    }
    std::os::unix::fs::symlink("a", top.join("c")).unwrap();
}

fn open_overlay(scratch: &Path) -> Files {
    let source = HostSource {
        path: scratch.into(),
        is_directory: true,
        owner: None,
        must_own: false,
        is_written_through: false,
    };
    let upper = Some(Upper { source: 0, changes: "upper".into(), work: "work".into(), is_volatile: false });
    let layers = vec![Layer::Stored(MountOrigin::Source(0, "lower".into()))];
    let content =
        Content::Bind { from: MountOrigin::Overlay(0, "".into()), is_directory: true, writable: true };
    let plan = Plan {
        sources: vec![source],
        overlays: vec![Overlay {
            label: "".into(),
            layers,
            upper,
            host_changes: gabion_jail::HostChanges::Never,
        }],
        entries: vec![Entry { path: "/top".into(), content }],
        ..Plan::default()
    };
    Files::new(&plan, false).unwrap().0
}

fn describe_overlay(files: &Files, directory: &Path) -> String {
    let describe = |(name, info): (OsString, FileInfo)| match (info.kind, directory.join(&name)) {
        (FileType::Directory, path) => format!("{name:?}({})", describe_overlay(files, &path)),
        (FileType::Symlink, path) => format!("{name:?}>{:?}", files.link_target(&path).unwrap()),
        (_, path) => format!("{name:?}={:?}", files.read(&path, 1000).unwrap()),
    };
    files.list(directory).unwrap().into_iter().map(describe).collect()
}

fn describe_plain(directory: &Path) -> String {
    let describe = |(name, path): (OsString, PathBuf)| match path.read_link() {
        Ok(target) => format!("{name:?}>{target:?}"),
        Err(_) if path.is_dir() => format!("{name:?}({})", describe_plain(&path)),
        Err(_) => format!("{name:?}={:?}", fs::read(path).unwrap()),
    };
    let entries = directory.read_dir().unwrap().flatten().map(|entry| (entry.file_name(), entry.path()));
    entries.collect::<BTreeMap<_, _>>().into_iter().map(describe).collect()
}

proptest! {
    #[test]
    fn it_does_what_a_real_directory_does(steps in prop::collection::vec((0..10, "[abc](/[abc]){0,2}", "[abc](/[abc]){0,1}"), 1..30)) {
        let scratch = tempfile::tempdir().unwrap();
        let [lower, plain, upper, work] = ["lower", "plain", "upper", "work"].map(|name| scratch.path().join(name));
        fill(&lower);
        fill(&plain);
        fs::create_dir(upper).unwrap();
        fs::create_dir(work).unwrap();
        let files = open_overlay(scratch.path());
        let before = describe_plain(&lower);
        let top = Path::new("/top");
        for (kind, one, other) in steps {
            let a = top.join(&one);
            let b = top.join(&other);
            let plain_a = plain.join(&one);
            let plain_b = plain.join(&other);
            let append = || fs::File::options().append(true).create(true).open(&plain_a)?.write_all(b"+");
            let (done, expected) = match kind {
                0 => (files.write(&a, b"new"), fs::write(&plain_a, "new")),
                1 => (files.append(&a, b"+"), append()),
                2 | 3 => (files.make_directory(&a), fs::create_dir(&plain_a)),
                4 => (files.remove_file(&a), fs::remove_file(&plain_a)),
                5 => (files.remove_directory(&a), fs::remove_dir(&plain_a)),
                6 => (files.make_symlink(other.as_ref(), &a), std::os::unix::fs::symlink(&other, &plain_a)),
                7 => (files.make_link(&a, FinalLink::NoFollow, &b), fs::hard_link(&plain_a, &plain_b)),
                _ => (files.rename(&a, &b), fs::rename(&plain_a, &plain_b)),
            };
            prop_assert_eq!(done.is_ok(), expected.is_ok(), "{} {} {}: {:?} {:?}", kind, one, other, done, expected);
            prop_assert_eq!(describe_overlay(&files, top), describe_plain(&plain), "{} {} {}", kind, one, other);
        }
        prop_assert_eq!(describe_plain(&lower), before);
    }
}
