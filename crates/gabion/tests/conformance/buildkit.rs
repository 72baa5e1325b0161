//! Dockerfiles that BuildKit builds, and what a build says when it cannot do the same.

use crate::dockerfiles::{build, in_built};
use crate::requests::start_git;
use crate::support::images::*;
use crate::support::server::plan_to_run;
use crate::support::*;

#[test]
fn a_mount_with_no_target_is_at_the_working_directory() {
    let world = World::with_image();
    world.write("note", "hello");
    let dockerfile = "FROM scratch AS notes\nCOPY note /\nFROM base\nWORKDIR /job
        RUN --mount=from=notes cat note > /seen
        RUN --mount=type=tmpfs touch gone
        RUN --mount=type=CACHE touch cached
        RUN --mount=type=cache,target=/job ls >> /seen";
    build(&world, "", dockerfile).ok();
    assert_eq!(in_built(&world, "cat /seen; ls /job"), "hellocached\n");
    build(&world, "", "FROM base\nRUN --mount=type=bind true").exits(125).says("set a WORKDIR");
}

#[test]
fn a_mounts_options_are_true_or_false_in_all_of_gos_spellings() {
    let world = World::with_image();
    let mut dockerfile = "FROM base\n".to_owned();
    for options in
        ["type=cache,ro=1", "type=cache,RW=F", "type=cache,rw,ReadOnly=True", "type=tmpfs,ro", "ro=t"]
    {
        dockerfile += &format!("RUN --mount=target=/m,{options} touch /m/new 2>&1 | grep -q Read-only\n");
    }
    for options in ["type=cache,ro=0", "type=cache,ro,rw", "rw"] {
        dockerfile += &format!("RUN --mount=target=/m,{options} touch /m/new\n");
    }
    dockerfile += "RUN --mount=target=/m,ro --mount=type=tmpfs,target=/m/inner touch /m/inner/new";
    build(&world, "", &dockerfile).ok();
    for (step, words) in [
        ("RUN --mount=type=cache,target=/m,ro=yes true", "ro has to be true or false"),
        ("RUN --mount=type=secret,id=key,required=1 true", "it needs the secret key"),
        ("COPY --parents=maybe Dockerfile /", "--parents has to be true or false"),
    ] {
        build(&world, "", &format!("FROM base\n{step}")).exits(125).says(words);
    }
}

#[test]
fn a_stage_that_is_skipped_cannot_fail_the_build() {
    let world = World::with_image();
    let dockerfile = "FROM --platform=linux/s390x localhost:1/missing AS extras
        ADD --keep-git-dir=true https://git.test/team/extras.git /extras
        RUN --mount=type=ssh --network=host --security=insecure true
        COPY --from-the-future a b
        ONBUILD RUN --mount=type=ssh true
        FROM base\nRUN echo built";
    build(&world, "", dockerfile).exits(0).says("built");
    build(&world, "--target extras", dockerfile).exits(125).says("Dockerfile:3: RUN --mount=type=ssh is not");
    build(&world, "", &format!("{dockerfile}\nCOPY --from=extras /extras /"))
        .exits(125)
        .says("Dockerfile:3: ")
        .never_says("Dockerfile:8");
}

#[test]
fn a_failed_step_names_the_secret_files_that_were_left_out() {
    let world = World::with_image();
    world.write(".env", "MODE=dev\n");
    let dockerfile = "FROM base\nCOPY . /app\nRUN test -e /app/.env";
    // The second time, the `COPY` comes from the cache.
    for _ in 0..2 {
        build(&world, "-q", dockerfile)
            .exits(125)
            .says("kept out of the image, from .env")
            .says("--show FILE");
    }
    build(&world, "--show .env", dockerfile).ok();
    build(&world, "", "FROM base\nRUN false").exits(125).never_says(".env");
}

#[test]
fn a_download_over_the_layer_limit_says_so() {
    let world = World::with_image();
    let server = Registry::start(Blobs::default(), &[], |asked| asked.reply("200 OK", vec![0; 3 << 20]));
    let dockerfile =
        format!("FROM base\nADD --checksum={} http://{}/big /", digest(&vec![0; 3 << 20]), server.address);
    let flags = |limit: &str| format!("--allow {} --layer-limit {limit}", server.address);
    build(&world, &flags("2m"), &dockerfile).exits(125).says("big is over 2MiB").says("--layer-limit");
    build(&world, &flags("4m"), &dockerfile).ok();
}

/// Gives `acme/shop.git` the tag `v1`, a later commit, a link out of its tree, and `acme/other.git` as a submodule.
const FILL_REPOSITORIES: &str = "cd ..; git clone -q served/acme/other.git; git clone -q served/acme/shop.git
    cd other; echo inner > file; git add .; git commit -qm inner; git push -q
    cd ../shop; mkdir docs; echo first > docs/page; echo true > run; chmod 755 run; ln -s ~ home
    git -c protocol.file.allow=always submodule -q add ../other.git vendor
    git add .; git commit -qm first; git tag -am one v1
    echo second > docs/page; git commit -qam second; git push -q --tags origin main";

#[test]
fn add_copies_a_commit_of_a_repository_with_its_submodules() {
    let Some((world, _upstream)) = start_git() else { return };
    world.host(FILL_REPOSITORIES).ok();
    world.import_layers("base", serde_json::json!({}), &[]).ok();
    let first = world.host("git -C ../shop rev-parse v1^{commit}").ok().trim().to_owned();
    let (shop, flags) = ("https://git.test/acme/shop.git", "--allow git.test --secret TOKEN@git.test");
    let dockerfile = format!(
        "FROM base\nADD {shop} /head
        ADD --keep-git-dir --checksum={short} {shop}#v1 /tag
        ADD {shop}#{first}:docs /commit
        ADD {shop}?ref={short}&submodules=false /short",
        short = &first[..10]
    );
    build(&world, flags, &dockerfile).ok();
    assert_eq!(
        in_built(
            &world,
            "cat /head/docs/page /head/vendor/file /tag/docs/page /commit/page /short/docs/page /tag/.git/HEAD
            ls /tag/.git/refs/tags; stat -c %u:%a /head/run /tag/docs/page; find /head /short -name .git; ls /short/vendor"
        ),
        format!("second\ninner\nfirst\nfirst\nfirst\n{first}\nv1\n0:755\n0:644\n")
    );
    assert_eq!(build(&world, flags, &dockerfile).exits(0).stderr.matches("(cached)").count(), 4);
    assert_eq!(world.stored_with(SECRET), "");
    assert_eq!(world.sandboxes().len(), 0);

    for (arguments, words) in [
        (format!("--checksum={first} {shop}"), "the commit of https://git.test/acme/shop.git is not"),
        (format!("{shop}#missing"), "cannot fetch"),
        (format!("{shop}#main:home"), "has no directory home"),
        (format!("{shop}#--upload-pack=true"), "is not a branch"),
        (format!("https://me:{SECRET}@git.test/acme/shop.git"), "has a login in it"),
    ] {
        let dockerfile = format!("FROM base\nADD {arguments} /shop");
        build(&world, flags, &dockerfile).exits(125).says(words).never_says(SECRET);
    }
}

#[test]
fn add_of_a_repository_and_of_its_submodules_is_under_the_builds_rules() {
    let Some((world, upstream)) = start_git() else { return };
    world.host(FILL_REPOSITORIES).ok();
    let dockerfile = "FROM scratch\nADD https://git.test/acme/shop.git /shop";
    build(&world, "", dockerfile).exits(125).says("Dockerfile:2: ").says("add: --allow git.test");
    assert!(!upstream.saw("connection to"));
    let build_with = |rule: &str| {
        world
            .host(&format!("$GABION image build -t built --secret TOKEN@git.test --allow 'git-fetch {rule}'"))
    };
    build_with("git.test/acme/shop").exits(125).says("acme/other");
    assert!(!upstream.saw("acme/other"));
    build_with("git.test/acme/*").ok();
}

#[test]
fn a_templates_failure_names_its_step_and_the_operators_flag() {
    let world = World::new();
    let server = world.serve("");
    let script = "echo line 3: forged; curl -s http://blocked.test";
    let status = server.api.build("failing", plan_to_run(script));
    let message = status["reason"]["message"].as_str().unwrap();
    assert!(message.starts_with("step 1 failed: RUN exited"), "{status:#}");
    assert!(message.ends_with("gabion serve --allow blocked.test"), "{status:#}");
    assert_eq!(status["reason"]["step"], "1");
    let log = status["logEntries"].as_array().unwrap();
    let lines: Vec<&str> = log.iter().map(|entry| entry["message"].as_str().unwrap()).collect();
    assert_eq!(lines[..2], [&format!("[step 1] RUN \"{script}\""), "line 3: forged"]);
}
