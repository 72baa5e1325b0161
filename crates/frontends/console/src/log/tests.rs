//! Tests of indexing, filtering and clipping, on logs in temporary files.

use std::io::Write;

use super::*;

struct Fixture {
    file: tempfile::NamedTempFile,
    log: Log,
}

impl Fixture {
    fn new(records: &[Value]) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = Log { index: Index::open(file.path()).unwrap(), filtered: Vec::new() };
        let mut fixture = Self { file, log };
        fixture.write(&records.iter().map(|record| format!("{record}\n")).collect::<String>());
        fixture
    }

    fn write(&mut self, text: &str) {
        self.file.write_all(text.as_bytes()).unwrap();
    }

    /// Returns the first rows. It asks in the shortest time slices, so that every point at which a call can stop is tried.
    fn window(&mut self, filter: Value) -> Value {
        let window = serde_json::from_value(json!({ "filter": filter, "first": 0, "count": 999 })).unwrap();
        loop {
            let reply = self.log.window(&window, Duration::ZERO).unwrap();
            if reply["is_complete"] == true {
                return reply;
            }
        }
    }

    fn column(&mut self, filter: Value, name: &str) -> Vec<u64> {
        self.window(filter)["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row[name].as_u64().unwrap())
            .collect()
    }
}

fn exec(pid: u32, ppid: u32, command: &str) -> Value {
    json!({ "type": "exec", "pid": pid, "ppid": ppid, "argv": command.split(' ').collect::<Vec<_>>() })
}

fn connect(host: &str, allowed: bool) -> Value {
    json!({ "type": "connect", "pid": 4, "host": host, "port": 443, "allowed": allowed })
}

fn two_commands() -> Fixture {
    Fixture::new(&[
        exec(2, 1, "make all"),
        exec(3, 1, "sleep 9"),
        exec(4, 2, "sh -c Fetch"),
        exec(5, 3, "true"),
        exec(4, 2, "curl \"quoted\""),
        connect("paste.test", false),
        json!({ "type": "novel", "detail": { "deep": ["needle"] } }),
    ])
}

#[test]
fn a_search_finds_words_in_values_and_not_in_names() {
    let mut fixture = two_commands();
    for (search, expected) in [
        ("fetch SH", &[2][..]),
        ("\"quoted\"", &[4]),
        ("paste.test:443", &[5]),
        ("needle", &[6]),
        ("argv", &[]),
        ("make sleep", &[]),
    ] {
        assert_eq!(fixture.column(json!({ "search": search }), "number"), expected, "{search}");
    }
}

#[test]
fn the_tree_lists_children_under_their_parents() {
    let mut fixture = two_commands();
    let tree = json!({ "is_tree": true });
    assert_eq!(fixture.column(tree.clone(), "number"), [0, 2, 4, 1, 3]);
    assert_eq!(fixture.column(tree.clone(), "depth"), [0, 1, 2, 0, 1]);
    assert_eq!(fixture.column(tree, "descendants"), [2, 1, 0, 1, 0]);
    assert_eq!(fixture.column(json!({ "is_tree": true, "folded": [0] }), "number"), [0, 1, 3]);
    assert_eq!(fixture.column(json!({ "is_tree": true, "only_refused": true }), "number"), [0, 2, 4]);
    assert_eq!(fixture.column(json!({ "under": 2 }), "number"), [2, 4, 5]);
}

#[test]
fn a_tree_may_be_as_deep_as_it_is_long() {
    let mut fixture = Fixture::new(&(2..30_002).map(|pid| exec(pid, pid - 1, "sh")).collect::<Vec<_>>());
    let window = fixture.window(json!({ "is_tree": true }));
    assert_eq!((&window["total"], &window["rows"][0]["descendants"]), (&json!(30_000), &json!(29_999)));
    assert_eq!(window["rows"].as_array().unwrap().len(), MAX_ROWS);
}

#[test]
fn unfinished_lines_wait_and_damaged_ones_are_counted() {
    let mut fixture = Fixture::new(&[]);
    fixture.write(&format!("[1]\n{}\n{{\"type\":", "x".repeat(lines::MAX_LINE_LENGTH + 9)));
    let before = fixture.window(json!({}));
    fixture.write("\"late\"}\n");
    let after = fixture.window(json!({}));
    assert_eq!((&before["total"], &after["total"], &after["damaged"]), (&json!(0), &json!(1), &json!(2)));
}

#[test]
fn a_row_is_small_whatever_its_record_holds() {
    let long = "é".repeat(100_000);
    let many = vec![json!([[], {}]); 50_000];
    let mut fixture =
        Fixture::new(&[json!({ "type": "novel", "text": long, "list": many, "map": { &long: 1 } })]);
    let reply = fixture.window(json!({})).to_string();
    assert!(reply.len() < 3000 && reply.contains('…'), "{reply}");
}

#[test]
fn a_blocked_host_keeps_its_place_until_and_after_a_rule_allows_it() {
    let push = |branch: &str| {
        let mut request = json!({ "type": "http", "host": "git.test", "port": 8443, "allowed": false });
        request["method"] = "POST".into();
        request["path"] = "/shop/git-receive-pack".into();
        request["rule"] = format!("git-push git.test:8443/shop {branch}").into();
        request
    };
    let mut fixture = Fixture::new(&[
        connect("a.test", false),
        connect("::1", false),
        connect("*", false),
        connect("a.test", false),
        push("one"),
        push("two"),
        json!({ "type": "lifecycle", "event": "asked", "message": "b.test:22" }),
        json!({ "type": "lifecycle", "event": "allowed", "message": "@npm, *.test, git-push git.test:8443/shop one" }),
    ]);
    fixture.window(json!({}));
    let summarize = |host: &Value| json!([host["rule"], host["state"], host["attempts"], host["is_address"]]);
    let listed: Value =
        json!(fixture.log.index.blocked.list).as_array().unwrap().iter().map(summarize).collect();
    let expected = json!([
        ["a.test:443", "allowed", 2, false],
        ["[::1]:443", "blocked", 1, true],
        [null, "blocked", 1, false],
        ["git-push git.test:8443/shop one", "allowed", 1, false],
        ["git-push git.test:8443/shop two", "blocked", 1, false],
        ["b.test:22", "waiting", 0, false],
    ]);
    assert_eq!(listed, expected);
}
