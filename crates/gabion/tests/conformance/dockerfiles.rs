//! `gabion image build`.

use serde_json::{Value, json};

use crate::secret_contents::{private_key, token};
use crate::support::images::*;
use crate::support::*;

pub fn build(world: &World, flags: &str, dockerfile: &str) -> Outcome {
    world.write("Dockerfile", dockerfile);
    world.gabion(&format!("image build -t built {flags} ."))
}

pub fn in_built(world: &World, script: &str) -> String {
    world.run("--image built --entrypoint= --workspace-mode none -u 0", script).ok()
}

fn configuration(world: &World) -> Value {
    let id = world.gabion("image ls --json").json()[0]["id"].as_str().unwrap().replace("sha256:", "");
    serde_json::from_slice::<Value>(&std::fs::read(world.state.join("images/blobs").join(id)).unwrap())
        .unwrap()["config"]
        .take()
}

#[test]
fn the_usual_instructions_work_as_people_write_them() {
    let world = World::with_image();
    world.write("src/main.txt", "main");
    world.write("with space", "spaced");
    world.host("chmod 755 src; chmod 644 src/* with*; ln -s main.txt src/link; tar -czf bundle.tgz src").ok();
    let dockerfile = r#"# syntax=docker/dockerfile:1
ARG BASE=base
ARG FLAVOUR=plain
from --platform=$BUILDPLATFORM ${BASE}:latest As Maker
arg FLAVOUR
ARG VERSION=1 UNSET
ENV A="two words" B=$FLAVOUR \
# a comment in the middle

    C='$A'
env OLD the older form
run mkdir /out && \
    echo "$A/$B/$C/$OLD/$VERSION/${UNSET-unset}" > /out/variables && chown bob /out/variables

FROM base AS unused
RUN false

FROM base
MAINTAINER nobody in particular
LABEL one=1 "with space"="a b"
COPY --from=maker /out/ /result/
COPY --from=0 --chown=alice:staff --chmod=600 /out/variables /result/renamed
COPY --from=base /etc/group /result
USER alice
WORKDIR /srv
WORKDIR app
COPY ["with space", "src/*.txt", "./"]
COPY src /bin/
COPY --parents src/main.txt kept/
ADD bundle.tgz unpacked
COPY <<EOF <<-"PLAIN" notes/
in ${PWD:-expanded}
EOF
	in $PLAIN
	PLAIN
RUN <<EOF
id -un > user
pwd >> user
EOF
RUN cat <<ONE > first && cat <<'TWO' > second
$HOME
ONE
$HOME
TWO
RUN <<SCRIPT
#!/bin/awk -f
BEGIN { print 6 * 7 > "awked" }
SCRIPT
SHELL ["/bin/env", "SHELLED=yes", "sh", "-c"]
RUN echo $SHELLED $((1 << 2)) > shelled
RUN ["touch", "exec form"]
EXPOSE 80 53/udp 8000-8001
VOLUME ["/data"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s --retries=2 CMD true
ONBUILD RUN echo triggered > trigger
ENTRYPOINT ["echo"]
CMD ["usual"]
"#;
    build(
        &world,
        "--build-arg VERSION=2 --build-arg TYPO=1",
        &format!("\u{feff}{}", dockerfile.replace('\n', "\r\n")),
    )
    .exits(0)
    .says("no ARG took --build-arg TYPO");
    assert_eq!(
        in_built(
            &world,
            "cat /result/variables with* main.txt /usr/bin/link kept/src/main.txt unpacked/src/link notes/* user first second awked shelled; ls exec*; test -L /bin"
        ),
        "two words/plain/$A/the older form/2/unset\nspacedmainmainmainmainin expanded\nin $PLAIN\nalice\n/srv/app\n/home/alice\n$HOME\n42\nyes 4\nexec form\n"
    );
    assert_eq!(
        in_built(&world, "stat -c %u:%g:%a /result/* /srv/app main.txt | xargs"),
        "0:0:644 1000:50:600 2000:0:644 1000:1000:755 0:0:644\n"
    );
    assert_eq!(world.gabion("run -q --image built").ok(), "usual\n");
    let config = configuration(&world);
    assert_eq!(
        json!([
            config["Labels"],
            config["ExposedPorts"],
            config["Volumes"],
            config["StopSignal"],
            config["Healthcheck"],
            config["Env"].as_array().unwrap().len()
        ]),
        json!([
            { "one": "1", "with space": "a b" }, { "80/tcp": {}, "53/udp": {}, "8000/tcp": {}, "8001/tcp": {} }, { "/data": {} }, "SIGINT",
            { "Test": ["CMD-SHELL", "true"], "Interval": 5_000_000_000_u64, "Retries": 2 }, 1
        ])
    );
    build(&world, "--target maker", dockerfile).exits(0).never_says("COPY");
    build(&world, "", dockerfile).ok();
    build(&world, "", "FROM built\nENTRYPOINT [\"cat\", \"trigger\"]").ok();
    assert_eq!(world.gabion("run -q --image built").ok(), "triggered\n");
}

#[test]
fn a_step_runs_again_only_when_something_that_it_depends_on_has_changed() {
    let world = World::with_image();
    world.write("input", "1");
    let dockerfile = "FROM base\nRUN echo ran first; rm /bin/yes\nCOPY input /\nARG LATE\nRUN echo ran second $(cat /input) $LATE";
    let ran = |flags: &str| {
        build(&world, flags, dockerfile)
            .exits(0)
            .stderr
            .lines()
            .filter(|line| line.starts_with("ran"))
            .collect::<Vec<_>>()
            .join(",")
    };
    let id = || world.gabion("image ls --json").json()[0]["id"].clone();
    assert_eq!(ran(""), "ran first,ran second 1");
    let first = id();
    world.host("touch -d yesterday input; touch other").ok();
    assert_eq!((ran(""), id()), (String::new(), first));
    world.write("input", "2");
    assert_eq!(
        [ran(""), ran("--build-arg LATE=x"), ran("--no-cache")],
        ["ran second 2", "ran second 2 x", "ran first,ran second 2"]
    );
    in_built(&world, "test ! -e /bin/yes");
    assert_eq!(world.sandboxes().len(), 0);
    wait_until("prune has forgotten the steps", || {
        world.gabion("prune").code == 0 && world.shelf("steps").is_empty()
    });
    in_built(&world, "test -e /input");
}

#[test]
fn mounts_are_there_for_their_step_and_not_in_the_image() {
    let mut world = World::with_image();
    world.set("MY_KEY", SECRET);
    world.write("src/file", "bound");
    let dockerfile = "FROM base AS other\nRUN echo staged > /file\nFROM base\nUSER bob\nWORKDIR /work
        RUN --mount=type=cache,target=/cache,uid=2000 --mount=type=bind,source=src,target=/src --mount=from=other,source=/file,target=/one \\
            --mount=type=tmpfs,target=/scratch --mount=type=secret,id=my-key --mount=type=secret,id=my_key,env=GIVEN \\
            set -e; echo again >> /cache/log; touch /scratch/x; cat /cache/log /src/file /one > seen; test $GIVEN = $(cat /run/secrets/my-key) -a $GIVEN = $MY_KEY";
    let flags = "--secret MY_KEY@api.test";
    build(&world, flags, dockerfile).ok();
    world.write("src/file", "rebound");
    build(&world, flags, dockerfile).ok();
    assert_eq!(
        in_built(&world, "cat seen; for path in /cache /src /one /scratch /run; do test ! -e $path; done"),
        "again\nagain\nreboundstaged\n"
    );
    assert_eq!(world.stored_with(SECRET), "");
    world.set("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt");
    let nested = "--mount=type=cache,target=/a --mount=type=cache,target=/a/b/c --mount=target=/a/file,source=src/file";
    build(&world, "", &format!("FROM base\nRUN {nested} touch /a/b/c/d && chmod -R g+w /etc && test -s /a/file -a -s $SSL_CERT_FILE")).ok();
    build(&world, "", "FROM base\nENV SSL_CERT_FILE=/own PIP_RETRIES=9\nVOLUME /data").ok();
    assert_eq!(in_built(&world, "ls /data; echo $SSL_CERT_FILE $PIP_RETRIES"), "/own 9\n");
    build(&world, "", "FROM base\nRUN --mount=type=secret,id=key,required true")
        .exits(125)
        .says("--secret KEY@HOST");
}

#[test]
fn the_context_lacks_what_is_ignored_what_is_secret_and_all_outside_it() {
    let world = World::with_image();
    for file in ["a.log", "deep/b.log", "deep/c.tmp", "build/out", "build/keep/this", "plain"] {
        world.write(file, "");
    }
    world.write(
        ".dockerignore",
        "# logs\r\n*.log\r\n**/*.tmp\r\n/build/\r\n!build/keep\r\nDockerfile\r\n.dockerignore\r\n",
    );
    world.write(".env", SECRET);
    world.write(".npmrc", format!("fund=false\n_authToken={SECRET}\n"));
    world.write("~/outside", SECRET);
    world.host("ln -s ../outside up; ln -s ~/outside far; ln -s .env near").ok();
    build(&world, "", "FROM base\nCOPY . /app")
        .exits(0)
        .says("secrets were kept out of the image, from .env, .npmrc");
    assert_eq!(
        in_built(&world, "cd /app; find . ! -type d | sort | xargs; cat .npmrc"),
        "./.npmrc ./build/keep/this ./deep/b.log ./far ./near ./plain ./up\nfund=false\n"
    );
    for (source, words) in [
        ("../outside", "not found"),
        ("up", "not found"),
        ("far", "not found"),
        ("near", "hidden"),
        (".env", "--show .env"),
        ("a.log", ".dockerignore"),
    ] {
        build(&world, "", &format!("FROM base\nCOPY {source} /x"))
            .exits(125)
            .says("Dockerfile:2: ")
            .says(words);
    }
    assert_eq!(world.stored_with(SECRET), "");
    build(&world, "--show .env", "FROM base\nCOPY .env /x").ok();
    assert_eq!(in_built(&world, "cat /x"), SECRET);
}

#[test]
fn a_step_reaches_only_what_the_build_allows() {
    let world = World::with_image();
    let server = Registry::start(Blobs::default(), &[], |asked| asked.reply("200 OK", "served"));
    let (address, allow) = (&server.address, format!("--allow {}", server.address));
    let [add, run] =
        [format!("ADD http://{address}/a.txt /got/"), format!("RUN wget -qO /got http://{address}")];
    build(&world, "", &format!("FROM base\n{add}")).exits(125).says("is blocked").says(&allow);
    build(&world, "", "FROM base\n\nRUN probe greeting blocked.test:443")
        .exits(125)
        .says("Dockerfile:3: RUN exited")
        .says("--allow blocked.test");
    build(&world, &allow, &format!("FROM base\n{}", run.replace("RUN", "RUN --network=none"))).exits(125);
    build(&world, "--timeout 1s", "FROM base\nRUN probe wait").exits(125).says("exited 124");
    build(&world, &format!("--deny {address}"), &format!("FROM {address}/tool"))
        .exits(125)
        .says("the deny rule");
    assert_eq!(server.count("GET"), 0);
    build(
        &world,
        &allow,
        &format!("FROM base\nWORKDIR /gone\nRUN --network=none rmdir /gone\n{add}\nRUN test $(pwd) = /gone"),
    )
    .ok();
    build(
        &world,
        &allow,
        &format!("FROM base\n{}", add.replace("ADD", &format!("ADD --checksum={}", digest(b"other")))),
    )
    .exits(125)
    .says("has the checksum");
    for step in [add, run] {
        build(&world, &allow, &format!("FROM base\n{step}")).ok();
        assert_eq!(in_built(&world, "cat /got/a.txt 2> /dev/null || cat /got"), "served");
    }
}

#[test]
fn an_error_names_its_line_and_nothing_is_skipped() {
    let world = World::with_image();
    for (text, words) in [
        ("RUNN true", "did you mean RUN?"),
        ("RUN", "needs an argument"),
        ("RUN --security=insecure true", "not supported"),
        ("RUN --mount=type=ssh true", "not supported"),
        ("RUN --network=host true", "not supported"),
        ("COPY --form=a b c", "not supported"),
        ("RUN <<EOF\ntrue", "has no end"),
        ("ONBUILD FROM base", "ONBUILD"),
        ("FROM base AS a b", "FROM IMAGE [AS NAME]"),
    ] {
        build(&world, "", &format!("FROM base\nRUN echo \\\n  started\n{text}"))
            .exits(125)
            .says("Dockerfile:4: ")
            .says(words)
            .never_says("started");
    }
    for (text, words) in [
        ("RUN exit 3", "exited 3"),
        ("RUN [\"nothing\"]", "not found"),
        ("COPY lonely", "a source and a destination"),
        ("COPY --from=7 a b", "no other stage"),
        ("COPY --chown=carol Dockerfile /", "no user carol"),
        ("COPY --chmod=999 Dockerfile /", "not a mode"),
        ("COPY Dockerfile /etc/passwd/x", "not a directory"),
        ("ADD git@git.test:a/b.git /b", "not supported"),
        ("ENV A=1 B", "NAME=VALUE"),
        ("ENV A=\"open", "closing \""),
        ("EXPOSE web", "not a port"),
        ("SHELL bash", "JSON"),
        ("FROM --platform=linux/s390x base", "platform"),
    ] {
        build(&world, "", &format!("FROM base\n{text}")).exits(125).says("Dockerfile:2: ").says(words);
    }
    for (text, words) in [
        ("", "no FROM"),
        ("RUN true", "before the first FROM"),
        ("# syntax=other/frontend\nFROM base", "not supported"),
    ] {
        build(&world, "", text).exits(125).says("Dockerfile:1: ").says(words);
    }
    build(&world, "--target nope", "FROM base AS one").exits(125).says("it has: one");
    world.gabion("image build -t built ../bin").exits(125).says("has no Dockerfile");
    world.gabion("image ls").never_says("built");
}

#[test]
fn of_an_arg_and_an_env_the_later_counts_and_only_the_env_stays() {
    let world = World::with_image();
    let dockerfile = "FROM base AS first\nENV A=env B=env C=env\nFROM first\nARG A B=default C D=default\nENV D=env\nRUN echo $A $B $C $D > /seen";
    build(&world, "--build-arg A=given --build-arg D=given", dockerfile).ok();
    assert_eq!(in_built(&world, "cat /seen; echo $A $B $C $D"), "given default env env\nenv env env env\n");
}

#[test]
fn a_build_keeps_secrets_out_of_its_image_and_escapes_off_the_terminal() {
    let (world, token) = (World::with_image(), token());
    world.write("deploy", private_key());
    world.write("app.py", format!("call('{token}')\n"));
    world.write("Dockerfile", "FROM base\nCOPY . /c\nRUN printf '\\033]52;c;%s\\007' YQ== && echo ran\n");
    let built = world.host("script -qec \"$GABION image build -t built .\" /dev/null");
    built.exits(0).says("ran").never_says("52;c;YQ==");
    assert_eq!(
        world.run("-q --image built", "cat /c/app.py; test ! -e /c/deploy").ok(),
        "call('REDACTED')\n"
    );
}
