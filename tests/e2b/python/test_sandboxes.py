import datetime
import json
import os
import subprocess

import e2b
import pytest
from conftest import TIER, eventually, everything, out

newest = pytest.mark.newest
COUNTER = "i=0; while :; do i=$((i + 1)); echo $i > /tmp/next; mv /tmp/next /tmp/count; sleep 0.02; done"


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.datetime.now(datetime.UTC)).total_seconds()


def test_base_has_a_user_sudo_python_and_git(sdk):
    sandbox = sdk.Sandbox.create(envs={"GREETING": "hello there"}, metadata={"job": "1"})
    assert out(sandbox, "whoami; pwd; sudo whoami; echo $GREETING $E2B_SANDBOX_ID").splitlines() == [
        "user",
        "/home/user",
        "root",
        f"hello there {sandbox.sandbox_id}",
    ]
    assert out(sandbox, "python -c 'print(6 * 7)' && git --version").startswith("42\ngit version")
    assert out(sandbox, "sudo mkdir /app && sudo cp /bin/true /usr/local/bin/yes-sir && yes-sir && echo ok") == "ok"
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", {"job": "1"}, "running")
    listed = subprocess.check_output([*os.environ["GABION"].split(), "ls", "--json"])
    assert sandbox.sandbox_id in [known["name"] for known in json.loads(listed)]


def test_a_killed_sandbox_is_gone(sdk, sandbox):
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sdk.Sandbox.kill(sandbox.sandbox_id)
    with pytest.raises(e2b.NotFoundException):
        sdk.Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(e2b.SandboxException, match="was not found"):
        sandbox.commands.run("true")


def test_timeouts_can_move_and_connect_never_shortens_one(sdk):
    sandbox = sdk.Sandbox.create(timeout=1000)
    assert out(sdk.Sandbox.connect(sandbox.sandbox_id, timeout=5), "echo here") == "here"
    assert 900 < seconds_left(sandbox) <= 1000
    sandbox.connect(timeout=2000)
    assert seconds_left(sandbox) > 1900
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    assert everything(sdk.Sandbox.list()) == []


def test_lists_have_filters_and_pages(sdk):
    made = [sdk.Sandbox.create(metadata={"a b": f"{index % 2} &=%"}) for index in range(5)]
    made[0].pause()
    ids = [sandbox.sandbox_id for sandbox in made]

    def found(**query):
        return [info.sandbox_id for info in everything(sdk.Sandbox.list(query=e2b.SandboxQuery(**query), limit=2))]

    assert len(sdk.Sandbox.list(limit=2).next_items()) == 2
    assert found() == ids[::-1]
    assert found(metadata={"a b": "1 &=%"}) == [ids[3], ids[1]]
    assert found(state=[e2b.SandboxState.PAUSED]) == [ids[0]]


@newest
def test_lists_have_an_order_a_start_and_a_template(sdk):
    first, second = sdk.Sandbox.create(), sdk.Sandbox.create()
    assert [info.sandbox_id for info in everything(sdk.Sandbox.list(order="asc"))] == [
        first.sandbox_id,
        second.sandbox_id,
    ]
    for query, count in [
        ({"started_after": second.get_info().started_at}, 1),
        ({"template": "base"}, 2),
        ({"template": "x"}, 0),
    ]:
        assert len(everything(sdk.Sandbox.list(query=e2b.SandboxQuery(**query)))) == count


def test_a_pause_keeps_processes_and_their_memory(sandbox):
    counter = sandbox.commands.run(COUNTER, background=True, timeout=0)
    before = int(eventually(lambda: out(sandbox, "cat /tmp/count 2> /dev/null || true")))
    sandbox.beta_pause()
    assert sandbox.get_info().state == "paused"
    assert not sandbox.is_running()
    assert not sandbox.pause()
    sandbox.connect()
    assert [process.pid for process in sandbox.commands.list()] == [counter.pid]
    eventually(lambda: int(sandbox.files.read("/tmp/count")) > before)


@newest
def test_a_pause_can_keep_only_the_files(sandbox):
    for pause, resume in [({"mode": "filesystem"}, {}), ({"strict": True}, {"on_resume": "reboot"})]:
        sandbox.commands.run("sleep 1000", background=True, timeout=0)
        sandbox.files.write("kept", str(pause))
        assert sandbox.pause(**pause)
        sandbox.connect(**resume)
        assert (sandbox.commands.list(), sandbox.files.read("kept")) == ([], str(pause))


def test_a_timeout_can_pause_and_traffic_resume(sdk):
    sandbox = sdk.Sandbox.create(timeout=1000, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == "paused")
    assert [process.pid for process in sandbox.commands.list()] == [sleeper.pid]
    assert sandbox.get_info().state == "running"


@newest
def test_a_paused_sandbox_goes_when_its_retention_ends(sdk, sandbox):
    sandbox.set_paused_retention(3600)
    sandbox.pause()
    assert sandbox.get_info().paused_expires_at is not None
    sandbox.set_paused_retention(1)
    eventually(lambda: not everything(sdk.Sandbox.list()))


def test_a_snapshot_is_a_template(sdk, name):
    sandbox = sdk.Sandbox.create(envs={"KEPT": "yes"})
    sleeper = sandbox.commands.run(
        "echo one > file; sudo cp file /usr/local/bin; sleep 1000", background=True, timeout=0
    )
    eventually(lambda: sandbox.files.exists("/usr/local/bin/file"))
    snapshot = sandbox.create_snapshot(name=name)
    sandbox.files.write("file", "two")
    assert [process.pid for process in sandbox.commands.list()] == [sleeper.pid]
    copy = sdk.Sandbox.create(snapshot.snapshot_id)
    assert [found.snapshot_id for found in everything(sandbox.list_snapshots())] == [snapshot.snapshot_id]
    assert sdk.Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not sdk.Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert out(copy, "cat file /usr/local/bin/file; echo $KEPT").split() == ["one", "one", "yes"]


@newest
def test_forks_start_from_the_same_files(sandbox):
    sandbox.files.write("file", "shared")
    forks = sandbox.fork(count=2, timeout=100)
    forks[0].files.write("file", "mine")
    assert [each.files.read("file") for each in [sandbox, *forks]] == ["shared", "mine", "shared"]
    assert out(forks[1], "echo $E2B_SANDBOX_ID") == forks[1].sandbox_id
    assert seconds_left(forks[1]) <= 100


def test_metrics_follow_what_it_uses(sandbox):
    sandbox.files.write("large", bytes(8 << 20))
    sandbox.commands.run("python -c 'import time; held = b\"x\" * (64 << 20); time.sleep(1000)'", background=True)
    latest = eventually(lambda: [sample for sample in sandbox.get_metrics() if sample.mem_used > 64 << 20])[-1]
    assert 8 << 20 <= latest.disk_used < latest.disk_total and latest.cpu_count >= 1
    assert sandbox.get_metrics(start=datetime.datetime.now() + datetime.timedelta(hours=1)) == []


@newest
@pytest.mark.prepared
def test_a_sandbox_gets_the_size_that_it_asks_for(sdk):
    sandbox = sdk.Sandbox.create(cpu_count=1, memory_mb=128)
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 128)
    with pytest.raises(e2b.SandboxException) as failure:
        sandbox.commands.run("python -c 'import time; held = b\"x\" * (256 << 20); time.sleep(30)'")
    if TIER == "gvisor" or "GABION_TEST_SOFT_LIMITS" in os.environ:
        eventually(lambda: sandbox.get_info().state.value == "paused")
    else:
        assert "memory limit" in failure.value.error
    with pytest.raises(e2b.SandboxException, match="ceiling"):
        sdk.Sandbox.create(cpu_count=4096)


def test_what_is_not_supported_says_so(sdk, sandbox):
    with pytest.raises(e2b.SandboxException, match="does not support `mcp`"):
        sdk.Sandbox.create(mcp={"duckduckgo": {}})
    with pytest.raises(e2b.NotFoundException):
        sandbox.get_mcp_token()
    assert sandbox.get_mcp_url() == f"https://{sandbox.get_host(50005)}/mcp"
    with pytest.raises(e2b.AuthenticationException):
        sdk.Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match="template 'nothing' was not found"):
        sdk.Sandbox.create("nothing")


@newest
def test_what_is_not_supported_in_the_newest_says_so(sdk, sandbox):
    for options in [
        {"iam": {"tokens": {"cloud": sdk.Secret.iam_token(audience="cloud.test", token_type="JWT-SVID")}}},
        {"network": {"egress_proxy": {"address": "proxy.test:1080"}}},
        {"network": {"dns_servers": ["192.0.2.1"]}},
    ]:
        with pytest.raises(e2b.SandboxException, match="does not support"):
            sdk.Sandbox.create(**options)


@newest
def test_a_full_snapshot_keeps_commands_where_the_tier_can(sdk, sandbox):
    if TIER == "process":
        with pytest.raises(e2b.SandboxException, match="does not support snapshots of memory"):
            sandbox.create_snapshot(mode="full")
        return
    script = "n=41; touch up; read -r line; echo $((n + 1)) $line"
    waiting = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    eventually(lambda: sandbox.files.exists("up"))
    snapshot = sandbox.create_snapshot(mode="full").snapshot_id
    for word, copy in [("saved", sdk.Sandbox.create(snapshot)), ("forked", sandbox.fork()[0])]:
        handle = copy.commands.connect(waiting.pid)
        copy.commands.send_stdin(waiting.pid, word + "\n")
        assert handle.wait().stdout == f"42 {word}\n"
    assert sdk.Sandbox.create(sandbox.create_snapshot(mode="filesystem").snapshot_id).commands.list() == []
