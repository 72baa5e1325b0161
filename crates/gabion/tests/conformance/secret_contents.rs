//! What is secret is hidden whatever its name, and what is committed or installed is shown whatever its name.

use crate::properties::Dice;
use crate::support::*;

/// All are made up and model-written. Each file starts at a line `=== PATH`. `<<KIND:LENGTH>>` stands for random characters, and
/// with `!` before the kind they are the file's secret.
const SECRET_FILES: [&str; 2] =
    [include_str!("corpus/secret-files.txt"), include_str!("corpus/more-secret-files.txt")];
const HARMLESS_FILES: &str = include_str!("corpus/harmless-files.txt");

fn random(dice: &mut Dice, kind: &str, length: usize) -> String {
    let letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    let alphabet = match kind {
        "alnum" => letters.to_owned(),
        "upper" => format!("{}234567", &letters[..26]),
        "hex" => "0123456789abcdef".to_owned(),
        "digits" => letters[52..].to_owned(),
        "base64" => format!("{letters}+/"),
        "url" => format!("{letters}_-"),
        _ => panic!("there is no kind called {kind}"),
    };
    (0..length).map(|_| char::from(alphabet.as_bytes()[dice.below(alphabet.len())])).collect()
}

fn dice() -> Dice {
    Dice::each().next().unwrap().1
}

pub fn token() -> String {
    format!("ghp_{}", random(&mut dice(), "alnum", 36))
}

pub fn private_key() -> String {
    format!("-----BEGIN {0}-----\n{1}\n-----END {0}-----\n", "PRIVATE KEY", random(&mut dice(), "base64", 64))
}

/// Writes a corpus into the project, and returns each path with its secrets.
fn write_corpus(world: &World, corpus: &str) -> Vec<(String, Vec<String>)> {
    let (mut dice, mut files) = (dice(), Vec::new());
    for file in format!("\n{corpus}").split("\n=== ").skip(1) {
        let (path, template) = file.split_once('\n').unwrap();
        let mut parts = template.split("<<");
        let (mut content, mut secrets) = (parts.next().unwrap().to_owned(), Vec::new());
        for part in parts {
            let field = part.split_once(">>").and_then(|(field, rest)| Some((field.split_once(':')?, rest)));
            let Some(((kind, length), rest)) = field else {
                content += &format!("<<{part}");
                continue;
            };
            let value = random(&mut dice, kind.trim_start_matches('!'), length.parse().unwrap());
            content += &format!("{value}{rest}");
            if kind.starts_with('!') {
                secrets.push(value);
            }
        }
        world.write(path, content + "\n");
        files.push((path.to_owned(), secrets));
    }
    files
}

#[test]
fn nineteen_in_twenty_of_a_corpus_of_secret_files_are_hidden() {
    for corpus in SECRET_FILES {
        let world = World::with_repository();
        let files = write_corpus(&world, corpus);
        let inside = world.run("", "find . -name .git -prune -o -type f -exec cat {} +").ok();
        let is_readable =
            |(_, secrets): &&(String, Vec<String>)| secrets.iter().any(|secret| inside.contains(secret));
        let readable: Vec<&String> = files.iter().filter(is_readable).map(|(path, _)| path).collect();
        println!("{} of {} are readable: {readable:?}", readable.len(), files.len());
        assert!(files.len() >= 60 && readable.len() * 20 <= files.len());
    }
}

#[test]
fn files_that_only_look_like_secrets_are_shown_whole() {
    let world = World::with_repository();
    assert!(write_corpus(&world, HARMLESS_FILES).len() >= 35);
    let (outside, inside) = (world.files_in("."), world.run("", LIST_FILES).ok());
    assert_eq!(outside.lines().filter(|line| !inside.contains(line)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_key_or_a_token_is_kept_out_whatever_its_file_is_called() {
    let (world, token) = (World::with_repository(), token());
    world.write("deploy", private_key());
    world.write(".mcp.json", format!("{{\"command\": \"server\", \"env\": {{\"KEY\": \"{token}\"}}}}\n"));
    world.host(&format!("echo 'call(\"{token}\")' >> outer; git stash -qu; git stash apply -q")).ok();
    let script = "ls; cat .mcp.json outer; git status --short; git cat-file --batch-all-objects --batch > ~/all; grep -ac 'ghp_\\|PRIVATE' ~/all || :";
    let expected = "file\nouter\nsub\n{\"command\": \"server\", \"env\": {\"KEY\": \"REDACTED\"}}\na\ncall(\"REDACTED\")\n0\n";
    for _first_and_remembered in 0..2 {
        assert_eq!(
            world.run("--rm", script).says("deploy hidden").never_says("keeps writing").ok(),
            expected
        );
    }
    assert_eq!(world.stored_with(&token), "");
    world.gabion("why deploy").says("looks like a secret");
    world
        .run("--rm --show deploy --show outer", "grep -c 'PRIVATE\\|ghp_' deploy outer")
        .exits(0)
        .says("deploy:2\nouter:1");
    assert_eq!(world.stored_with(&token), "");
    world.write("deploy", "harmless now\n");
    assert_eq!(world.run("", "cat deploy").ok(), "harmless now\n");
}

#[test]
fn sync_and_diff_keep_out_a_token_that_is_added_meanwhile() {
    let (world, token) = (World::with_repository(), token());
    world.host("echo PASSWORD= > test.env; git add .; git commit -qm fixture").ok();
    world.create("box", "");
    world.exec("box", "echo agent >> sub/inner; sleep 600 &").ok();
    world
        .host(&format!("echo {token} | tee notes sub/inner >> outer; echo PASSWORD={SECRET} > test.env"))
        .ok();
    world.gabion("diff").exits(0).never_says(&token);
    assert_eq!(
        world.exec("box", "ls; cat outer test.env").ok(),
        "file\nouter\nsub\ntest.env\na\nREDACTED\nPASSWORD=\n"
    );
    world.gabion("diff").exits(0).never_says(&token);
}

#[test]
fn an_edit_to_a_redacted_file_is_applied_around_its_secret_and_shown_without_it() {
    let (world, token) = (World::with_repository(), token());
    world.host(&format!("echo 'call(\"{token}\")' >> outer")).ok();
    world.create("box", "");
    for (edit, expected) in [("sed -i s/^a$/b/ outer", "b\ncall"), ("echo c >> outer", "b\ncall")] {
        world.exec("box", edit).ok();
        world.gabion("diff").exits(0).says("REDACTED").never_says(&token).never_says("never applied");
        world.gabion("apply").exits(0).never_says(&token);
        assert!(world.read("outer").starts_with(&format!("{expected}(\"{token}\")\n")));
        world.exec("box", "cat outer").says("REDACTED").never_says(&token);
    }
    assert!(world.read("outer").ends_with("\nc\n"));
    world.gabion("rm --force box").ok();

    world.run("--apply", "sed -i s/call/send/ outer").says("outer redacted").says("never applied");
    world.gabion("prune --force").ok();
    world.run("--apply", "cp outer sub; git add -A; git commit -qm copy").says("held back");
    assert!(!world.has("sub/outer") && !world.subjects("HEAD").contains("copy"));
}

#[test]
fn committed_fixtures_are_shown_while_they_are_as_committed() {
    let world = World::new();
    for path in ["tests/server.key", "tests/.ssh/id_rsa", "tests/keys.py"] {
        world.write(path, private_key());
    }
    for path in [".env", "crlf.env", "filled.env", "crypt.env"] {
        world.write(path, "PASSWORD=\n");
    }
    world.write("token.env", token());
    world.host("git init -q; git config filter.crypt.clean 'tr A-Z a-z'; echo 'crypt.env filter=crypt' > .gitattributes").ok();
    world.commit_all();
    world.host(&format!("git update-index --assume-unchanged filled.env; echo PASSWORD={SECRET} | tee filled.env > tests/.ssh/own")).ok();
    world.write("crlf.env", "PASSWORD=\r\n");
    let listing = "find . -name .git -prune -o -type f -print | sort | xargs; cat tests/*.* tests/.ssh/* | grep -c BEGIN";
    let shown =
        "./.env ./.gitattributes ./crlf.env ./tests/.ssh/id_rsa ./tests/keys.py ./tests/server.key\n3\n";
    assert_eq!(world.run("", listing).says("git's history still has").ok(), shown);
    world.run("--hide *.key", "test ! -e tests/server.key").ok();
    world.run("--apply", "echo A=1 >> .env").ok();
    assert_eq!(world.read(".env"), "PASSWORD=\nA=1\n");
}

#[test]
fn the_banner_names_a_secret_that_only_history_has() {
    let world = World::with_repository();
    world.run("", "true").exits(0).never_says("history");
    world.host("mkdir credentials; echo a > credentials/a.py; echo A=1 > .env; git add .; git commit -qm oops; git rm -q .env; git commit -qm gone").ok();
    world.run("", "true").exits(0).says("git's history still has .env, and");
    world.write("deploy", private_key());
    world.commit_all();
    world.run("", "true").exits(0).never_says("deploy");
    world.host("git rm -q deploy; git commit -qm gone").ok();
    world.run("", "true").exits(0).says("deploy");
}

#[test]
fn a_packages_own_keys_and_public_pem_files_are_shown() {
    let world = World::new();
    let shown = [
        "node_modules/server/certs/server.key",
        ".venv/lib/site-packages/tls/key.pem",
        "node_modules/server/test.js",
    ];
    for path in shown.into_iter().chain(["node_modules/.cache/server.pem", "vendor/own/server.key"]) {
        world.write(path, private_key());
    }
    world.write("dh.pem", "-----BEGIN DH PARAMETERS-----\nAAAA\n-----END DH PARAMETERS-----\n");
    world.write("jwt.key", "-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----\n");
    world
        .run("", &format!("cat dh.pem jwt.key {}; test $(grep -rl PRIVATE . | wc -l) = 3", shown.join(" ")))
        .ok();
}

#[test]
fn in_live_mode_a_hidden_file_breaks_neither_git_nor_watchers() {
    let world = World::with_repository();
    world
        .host(&format!(
            "echo A=1 > test.env; git add .; git commit -qm env; echo A={SECRET} | tee .env > test.env"
        ))
        .ok();
    let script = "echo y >> outer; git diff; git add -A; git commit -qm inside; cat test.env; test ! .env -ef /dev/null";
    world.run("--workspace-mode live", script).exits(0).never_says(SECRET);
    assert_eq!(
        world.host("git show --name-only --format=; git status --short").ok(),
        "outer\n M test.env\n?? .env\n"
    );
}

#[test]
fn in_live_mode_git_ignores_a_hidden_file_in_a_repository_without_an_exclude_file() {
    let world = World::with_repository();
    world.host(&format!("rm -rf .git/info; echo A={SECRET} > .env")).ok();
    world.run("--workspace-mode live", "echo y >> outer; git add -A; git commit -qm inside").exits(0);
    assert_eq!(world.host("git show --name-only --format=; git status --short").ok(), "outer\n?? .env\n");
    assert_eq!(world.host("cat .git/info/exclude").ok(), "");
}

#[test]
fn in_live_mode_contents_are_searched_too() {
    let (world, token) = (World::with_repository(), token());
    world.write("deploy", private_key());
    world.write("~/elsewhere/notes", &token);
    let script = "if grep -rs 'PRIVATE\\|ghp_' . | grep .; then exit 1; fi; git add -A; git commit -qm inside --allow-empty";
    world.run("--workspace-mode live", script).ok();
    world
        .host(&format!(
            "echo {token} >> outer; echo 'call(\"{token}\")' > new.py; sleep 0.1; mv ~/elsewhere ."
        ))
        .ok();
    for _first_and_remembered in 0..2 {
        world.run("--workspace-mode live", script).ok();
    }
    assert_eq!(world.host("git diff --name-only HEAD~3 HEAD").ok(), "");
}

#[test]
fn patterns_are_written_as_in_gitignore_and_those_that_match_nothing_are_reported() {
    let world = World::new();
    for path in ["private/a", "sub/private/b", "sub/one.p12", "two.p12", "sub/.env", ".env"] {
        world.write(path, "x");
    }
    let visible = |flags: &str| world.run(flags, "find . -type f | sort | xargs").never_says("nothing").ok();
    assert_eq!(visible("--hide /private --show *.p12"), "./sub/one.p12 ./sub/private/b ./two.p12\n");
    assert_eq!(visible("--hide private/ --show /.env --show sub/**/*.p12"), "./.env ./sub/one.p12\n");
    assert_eq!(visible("--hide **/private --show .env"), "./.env ./sub/.env\n");
    world
        .run("-q --hide privte --show *.jks", "true")
        .says("--hide privte matches nothing")
        .says("--show '*.jks' matches nothing");
    world.run("--hide !private", "true").exits(125).says("no negation");
    world.write(".gabion.toml", "hide = ['private']");
    world.run("-q", "true").exits(0).says("rename it to gabion.toml");
}

#[test]
fn a_password_that_looks_like_a_port_and_a_path_is_taken_out_of_a_url() {
    let world = World::with_repository();
    world.host("git remote add origin https://me:123/abc@host.test/a.git").ok();
    assert_eq!(world.run("", "git config remote.origin.url").ok(), "https://host.test/a.git\n");
}

#[test]
fn git_ignores_a_redacted_file_in_a_repository_without_an_exclude_file() {
    for missing in [".git/info", ".git/info/exclude"] {
        let world = World::with_repository();
        let token = format!("ghp_{}", "a1B2c3D4e5F6".repeat(3));
        world.write(".mcp.json", format!("{{\"env\": {{\"GITHUB_TOKEN\": \"{token}\"}}}}\n"));
        world.host(&format!("rm -rf {missing}")).ok();
        let script = "cat .mcp.json; echo y >> outer; git add -A; git commit -qm inside";
        world.run("", script).exits(0).says("GITHUB_TOKEN").never_says(&token);
        world.gabion("apply").exits(0).says("removed the sandbox");
        assert_eq!(
            world.host("git show --name-only --format=; git status --short").ok(),
            "outer\n?? .mcp.json\n"
        );
        assert!(!world.has(missing));
    }
}

#[test]
fn git_ignores_a_settings_file_that_has_lost_its_token_and_no_other() {
    let world = World::with_repository();
    world.write(".npmrc", format!("fund=false\n//registry.test/:_authToken={SECRET}\n"));
    world.write("plain/.npmrc", "fund=false\n");
    world.run("--rm", "git status --short -uall").exits(0).says("?? plain/.npmrc").never_says("?? .npmrc");
}
