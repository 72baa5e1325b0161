//! The simulated shell's `diff`, `patch`, `tee`, `curl` and `wget`, beside the real ones.

use crate::SHELL;
use crate::shell::is_like_bash;
use crate::support::*;

#[track_caller]
fn are_like_bash(snippets: &[&str]) {
    assert_eq!(Vec::from_iter(snippets.iter().filter(|snippet| !is_like_bash(snippet))), [&""; 0]);
}

#[test]
fn diff_sees_every_byte() {
    are_like_bash(&[
        r"printf 'a\r\nb\r\n' > w; printf 'a\nb\n' > v; diff w v; echo $?; diff --strip-trailing-cr w v; echo $?",
        r"printf 'a\nb' > w; printf 'a\nb\n' > v; diff w v; diff -u w v | tail -n +3; diff -qs w v; diff -s w w",
        r"echo /wE= | base64 -d > w; echo /gE= | base64 -d > v; diff -q w v; echo $?; head -c 3 /dev/zero > z; diff z w",
        "seq 30 > a; seq 30 | sed '1d; 5s/.*/x/; 12a new⏎ 20,22d; $a end' > b; diff a b; for n in 0 1 3; do diff -U $n -L a -L b a b; done",
        "cp -r docs new; echo x >> new/api.md; rm new/guide.md; echo y > new/old/more; diff -rq docs new; diff -r docs new; diff -q docs new; diff -rqN docs new",
        "diff <(echo a) <(echo b); echo a | diff - data/words.txt; diff none README.md; echo $?; diff docs/old/empty docs/old",
        "echo 'a  B' > w; echo 'a b ' > v; for flags in -b -bi -wi; do diff $flags w v; echo $?; done",
    ]);
}

#[test]
fn patch_makes_exactly_the_change() {
    are_like_bash(&[
        r"printf 'a\n-- c\nx\ny\n' > q; printf 'A\nx\nY\n' > r; diff -u q r | patch q; echo $?",
        r"printf -- '--- a/data/words.txt\n+++ b/data/words.txt\n@@ -2,0 +3 @@\n+in\n' | patch -p1",
        r"echo Y2Fm6Q0KeA0K | base64 -d > q; cp q r; printf 'y\r\n' >> r; diff -u q r | patch --binary q; cmp q r",
        r"printf a > q; echo a > r; diff -u -L q -L q q r > p; patch -i p; cat q; patch -R < p; patch --dry-run q p",
        r"printf -- '--- a/README.md\n+++ b/README.md\n@@ -2,3 +2,3 @@\n A small shop.  \n-License: MIT\n+None\n TODO: more\n' | patch -sp1 --no-backup-if-mismatch",
        r"printf -- '--- /dev/null\n+++ b/new/file\n@@ -0,0 +1 @@\n+new\n--- a/docs/api.md\n+++ /dev/null\n@@ -1 +0,0 @@\n-# API\n' | patch -p1",
        r"printf 'diff --git a/run.sh b/go.sh\nold mode 100644\nnew mode 100755\nrename from run.sh\nrename to go.sh\n' | patch -sp1",
    ]);
    let world = SHELL.world();
    world.write("kept", "a\nb\n");
    for (patch, status, reason) in [
        (r"--- /dev/null\n+++ kept\n@@ -0,0 +1 @@\n+new\n", 1, "exists already"),
        (r"--- kept\n+++ kept\n@@ -1 +1 @@\n-a\n+A\n@@ -2 +2 @@\n-c\n+C\n", 1, "is unchanged"),
        (r"--- kept\n+++ kept\n@@ -1 +1 @@\n-a\n+A\n+B\n@@ -2 +3 @@\n-b\n+C\n", 2, "malformed"),
        (r"--- kept\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", 1, "is not deleted"),
        (r"--- /dev/null\n+++ ../out\n@@ -0,0 +1 @@\n+new\n", 1, "names no file"),
    ] {
        world.run("", &format!("printf -- '{patch}' | patch -p0")).exits(status).says(reason);
    }
    assert!(world.sandboxes().is_empty());
}

#[test]
fn bytes_that_are_not_text_are_kept_or_refused() {
    are_like_bash(&[
        "echo /wD+6Q== | base64 -d | tee a b | base64; cat b | tee -a a | base64; echo x | tee none/a c; echo $?",
    ]);
    let world = SHELL.world();
    world.write("latin", b"caf\xe9 old\n");
    for script in
        ["sed s/old/new/ latin > out", "text=$(cat latin); echo \"$text\" >> out", "sort -o out latin"]
    {
        world.run("", script).fails().says("not UTF-8");
    }
    world.run("", "cat latin > copy; cmp latin copy; iconv -f latin1 -t utf-8 latin | sed s/old/new/ > out; cat out").says("café new");
}

#[test]
fn curl_and_wget_send_and_store_what_the_real_ones_do() {
    let answer = |call: &mut web::Call<'_>| match call.path() {
        "/missing" => call.reply("404 Not Found", "no such page"),
        "/moved" => call.reply("302 Found\r\nLocation: /there", ""),
        "/away" => call.reply("307 Temporary Redirect\r\nLocation: http://other.test:8080/there", ""),
        _ => {
            let [key, kind] = ["authorization", "content-type"].map(|name| call.header(name));
            let (kind, boundary) = kind.split_once("; boundary=").unwrap_or((kind, "no boundary"));
            let body = String::from_utf8_lossy(&call.body).replace(boundary, "");
            let echo = format!("{} {} [{key}] [{kind}] {body}\n", call.method(), call.target());
            if call.method() == "HEAD" { call.reply("200 OK", "") } else { call.reply("200 OK", echo) }
        }
    };
    let Some((world, _upstream)) = web::start(answer) else { return };
    let script = r#"cd /tmp; U=http://api.test:8080; printf 'a b\nc\n' > body; echo kept > page
        curl -fsSL -o page $U/missing; echo $?; cat page
        curl -s $U/missing $U/two; curl -sw '%{http_code} %{num_redirects} %{url_effective}\n' -Lo /dev/null $U/moved
        curl -sX POST $U; curl -sXDELETE $U; curl -sH 'Authorization: Bearer k' $U; curl -su me:pass $U
        curl -s --json '{"a":1}' $U; curl -sT body $U/up/; curl -sd @body --data-raw @x -d b=2 $U
        cat body | curl -s --data-binary @- $U; curl -sG --data-urlencode q=a/b -d n=1 "$U/find?x" | tr A-Z a-z
        curl -sF a=1 -F 'f=@body;type=text/x' $U; curl -sLd a $U/moved; curl -sLd a -H 'Authorization: k' $U/away
        curl -sO $U/name; cat name; curl -so named -D head $U; cat named; head -1 head; curl -sI $U | head -1
        curl -si $U/missing | head -1; curl -s --fail-with-body $U/missing; echo $?; curl --bogus $U; echo $?
        wget -qO- $U/moved; wget -q $U/name; cat name.1; wget -q $U/missing; echo $?; wget -qO- --post-data a=1 $U"#;
    let run = |tier: &str| {
        world.run(
            &format!("--isolation {tier} --allow api.test:8080 --allow other.test:8080"),
            &format!("set +e; {script}"),
        )
    };
    let real = run("process").exits(0).says("PUT /up/body").stdout;
    assert_eq!(run("simulated").exits(0).stdout, real);
}
