import json
import zipfile

import e2b
import pytest
from conftest import eventually, everything, out
from e2b import Template


def build(sdk, template, name, **options):
    lines = []
    return sdk.Template.build(
        template, name, on_build_logs=lambda entry: lines.append(entry.message), **options
    ), "\n".join(lines)


def test_every_kind_of_step_ends_up_in_the_sandbox(sdk, name, tmp_path):
    (tmp_path / "app/package").mkdir(parents=True)
    (tmp_path / "app/manifest.json").write_text("[]")
    (tmp_path / "app/package/package.json").write_text(json.dumps({"name": "shout", "version": "1.0.0"}))
    (tmp_path / "tool $HOME.sh").write_text("#!/bin/sh\necho tool ran\n")
    with zipfile.ZipFile(tmp_path / "app/greet-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet.py", "print('greetings')")
        wheel.writestr("greet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
        wheel.writestr("greet-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greet-1.dist-info/RECORD", "")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"MOTTO": 'say "hi" \\ twice', "PATH": "/srv/app/bin:$PATH"})
        .copy("app", "/srv/app")
        .copy_items([{"src": "tool $HOME.sh", "dest": "/usr/local/bin/tool", "mode": 0o755, "user": "root"}])
        .set_workdir("/srv/app")
        .make_dir("one")
        .rename("one", "two")
        .make_symlink("two", "link")
        .remove("manifest.json")
        .run_cmd("git init -q /tmp/origin\necho 'two lines' > note")
        .git_clone("/tmp/origin", "/srv/app/clone")
        .pip_install(["--no-index", "greet-1-py3-none-any.whl"])
        .npm_install(["--offline", "--no-audit", "./package"])
        .set_user("root")
        .run_cmd("whoami > /builder; echo said so")
        .set_user("user")
        .set_start_cmd("python -m http.server 3000", e2b.wait_for_url("http://localhost:3000"))
    )
    assert "said so" in build(sdk, template, name)[1]
    sandbox = sdk.Sandbox.create(name)
    script = (
        "pwd; echo $MOTTO; echo ${PATH%%:*}; tool; python -m greet; cat /builder; "
        "curl -s localhost:3000/note; echo * node_modules/*"
    )
    assert out(sandbox, script).splitlines() == [
        *["/srv/app", 'say "hi" \\ twice', "/srv/app/bin", "tool ran", "greetings", "root", "two lines"],
        "clone greet-1-py3-none-any.whl link node_modules note package package-lock.json package.json two "
        "node_modules/shout",
    ]


def test_steps_are_cached_and_templates_build_on_templates(sdk, name):
    def stamp(template, **options):
        build(sdk, template, name, **options)
        return sdk.Sandbox.create(name).files.read("stamp")

    step = f"echo {name} $RANDOM$RANDOM > stamp"
    first = stamp(Template().from_template("base").run_cmd(step))
    assert stamp(Template().from_template("base").run_cmd(step)) == first
    assert stamp(Template().from_template("base").skip_cache().run_cmd(step)) != first
    last = stamp(Template().skip_cache().from_template("base").run_cmd(step))
    assert (
        stamp(Template().from_template(name).run_cmd("echo more >> stamp").set_ready_cmd("test -e stamp"))
        == last + "more\n"
    )


def test_tags_name_builds(sdk, name):
    templates = sdk.Template
    assert not templates.exists(name)
    for version in ["v1", "v2"]:
        started = templates.build_in_background(
            Template().from_base_image().run_cmd(f"echo -n {version} > version"), f"{name}:{version}"
        )
        eventually(lambda started=started: templates.get_build_status(started).status == "ready")
    assert templates.alias_exists(name)
    assert templates.assign_tags(f"{name}:v1", ["default", "stable"]).tags == ["default", "stable"]
    assert [sdk.Sandbox.create(name + tag).files.read("version") for tag in ["", ":v2"]] == ["v1", "v2"]
    templates.remove_tags(name, "v2")
    assert sorted(tag.tag for tag in templates.get_tags(started.template_id)) == ["default", "stable", "v1"]
    with pytest.raises(e2b.SandboxException, match="was not found"):
        sdk.Sandbox.create(f"{name}:v2")


@pytest.mark.newest
def test_templates_are_listed_described_and_deleted(sdk, name):
    templates = sdk.Template
    built, _ = build(sdk, Template().from_base_image(), name, cpu_count=1, memory_mb=512)
    sandbox = sdk.Sandbox.create(built.template_id)
    assert (sandbox.get_info().name, sandbox.get_info().memory_mb) == (name, 512)
    assert templates.get_info(name).spawn_count == 1
    assert built.template_id in [known.template_id for known in everything(templates.list(limit=2))]
    assert [known.build_id for known in everything(templates.list_builds(name, statuses=["ready"]))] == [built.build_id]
    assert templates.delete(name) and not templates.delete(name)
    assert out(sandbox, "echo still here") == "still here"
    with pytest.raises(e2b.TemplateException, match="the server's"):
        templates.delete("base")


def test_a_failure_names_its_step_and_its_reason(sdk, name):
    base = Template().from_base_image
    for template, words in [
        (lambda: base().run_cmd("true").run_cmd("exit 7"), "step 2 failed: RUN exited 7"),
        (lambda: Template().from_base_image().run_cmd("curl -s blocked.test"), "gabion serve --allow blocked.test"),
        (lambda: Template().from_base_image().bun_install("x"), "exited 127"),
        (lambda: Template().from_base_image().set_start_cmd("echo oh no; exit 2", "false"), "exited 2: oh no"),
        (lambda: Template().from_image("gabion.invalid/base"), "the server's own"),
        (lambda: Template().from_template("mcp-gateway").add_mcp_server("exa"), "was not found"),
        (
            lambda: (
                Template()
                .from_template("devcontainer")
                .beta_dev_container_prebuild("/x")
                .beta_set_dev_container_start("/x")
            ),
            "was not found",
        ),
        (lambda: Template().from_image("registry.test/x", username="name", password="made-up"), "does not support"),
        (lambda: Template().from_aws_registry("registry.test/x", "id", "made-up", "region"), "does not support"),
        (lambda: Template().from_gcp_registry("registry.test/x", {"made": "up"}), "does not support"),
    ]:
        with pytest.raises(e2b.BuildException, match=words):
            build(sdk, template(), name)


def test_an_image_is_pulled_only_with_the_operators_leave(name):
    known = [
        getattr(Template(), f"from_{kind}_image", None)
        for kind in "alpine arch bun debian fedora node python ubuntu".split()
    ]
    for start in filter(None, known):
        with pytest.raises(e2b.BuildException, match="gabion serve --pull-from docker.io"):
            Template.build(start(), name)


@pytest.mark.prepared
def test_a_stored_image_gets_a_user_and_sudo(sdk, name):
    template = (
        Template()
        .from_dockerfile("FROM localhost:1/debian\nENV PATH=/extra:$PATH\nRUN echo built > /note\n")
        .apt_install
    )
    with pytest.raises(e2b.BuildException, match="was blocked"):
        build(sdk, template("nothing-of-that-name"), name)
    template = Template().from_dockerfile("FROM localhost:1/debian\nENV PATH=/extra:$PATH\nRUN echo built > /note\n")
    assert "RUN echo built" in sdk.Template.to_dockerfile(template) and "localhost:1/debian" in sdk.Template.to_json(
        template
    )
    build(sdk, template, name)
    script = (
        "whoami; sudo whoami; /usr/bin/sudo whoami; cat /note; echo ${PATH%%:*}; "
        "command -v python3 || echo no tools of the host"
    )
    assert out(sdk.Sandbox.create(name), script).splitlines() == [
        "user",
        "root",
        "root",
        "built",
        "/extra",
        "no tools of the host",
    ]
