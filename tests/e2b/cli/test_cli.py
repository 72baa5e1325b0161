"""The `e2b` command, which carries an SDK of its own."""

import json
import os
import pty
import re
import subprocess


def e2b(*words, code=0, **options):
    done = subprocess.run(
        ["e2b", *words], text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **{"input": "", **options}
    )
    assert done.returncode == code, done.stdout
    return re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)


def at_a_terminal(*words):
    """Types a sum into the shell that it opens, and returns the screen."""
    master, slave = pty.openpty()
    client = subprocess.Popen(["e2b", *words], stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    screen = b""
    for awaited, keys in [(b"$ ", b"echo $((6 * 7))\r"), (b"42\r", b"exit\r")]:
        while awaited not in screen:
            screen += os.read(master, 4096)
        os.write(master, keys)
    assert client.wait(60) == 0
    os.close(master)
    return screen.decode()


def create(*words):
    return re.search(r"\bs[0-9a-f]{24,34}\b", e2b("sandbox", "create", "--detach", *words))[0]


def test_sandboxes():
    sandbox = create("base")
    said = e2b("sandbox", "exec", "-u", "root", sandbox, "whoami; cat; exit 3", input="piped", code=3)
    assert said == "root\npiped" + "exit status 3\n"
    assert [known["sandboxId"] for known in json.loads(e2b("sandbox", "list", "--format", "json"))] == [sandbox]
    assert json.loads(e2b("sandbox", "info", "--format", "json", sandbox))["state"] == "running"
    assert "whoami" in e2b("sandbox", "logs", sandbox)
    assert "CPU" in e2b("sandbox", "metrics", sandbox)
    assert "42" in at_a_terminal("sandbox", "connect", sandbox)
    e2b("sandbox", "pause", sandbox)
    assert sandbox in e2b("sandbox", "list", "--state", "paused")
    e2b("sandbox", "resume", sandbox)
    e2b("sandbox", "snapshot", "create", "--name", "saved", sandbox)
    assert "saved:default" in e2b("sandbox", "snapshot", "list")
    e2b("sandbox", "snapshot", "delete", "saved:default")
    assert "42" in at_a_terminal("sandbox", "create", "base")
    e2b("sandbox", "kill", "--all")
    assert json.loads(e2b("sandbox", "list", "--format", "json")) == []


def test_templates(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY note /note\n")
    (tmp_path / "note").write_text("built")
    e2b("template", "create", "tools", cwd=tmp_path)
    assert e2b("sandbox", "exec", create("tools"), "cat /note") == "built"
    assert "tools" in e2b("template", "list")
    assert "does not support" in e2b("template", "publish", "--yes", "tools", code=1)
    e2b("template", "unpublish", "--yes", "tools")
    e2b("template", "delete", "--yes", "tools")
    assert "tools" not in e2b("template", "list")
