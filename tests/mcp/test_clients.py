"""The same stories through each official client. `run` provides the clients and the namespace."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GABION = os.environ["GABION_TEST_BINARY"]
RELAYS = {
    "python": [sys.executable, f"{HERE}/relay.py"],
    "typescript-1": ["node", f"{HERE}/relay.mjs", "1"],
    "typescript-2": ["node", f"{HERE}/relay.mjs", "2"],
}
assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "use tests/mcp/run"


def gabion(*words):
    return subprocess.run([GABION, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def sandboxes():
    return json.loads(gabion("ls", "--all", "--json"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in "home/.config/gabion", "project", "state":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("HOME", f"{tmp_path}/home")
    monkeypatch.setenv("GABION_HOME", f"{tmp_path}/state")
    monkeypatch.chdir(tmp_path / "project")
    yield tmp_path / "project"
    if names := [sandbox["name"] for sandbox in sandboxes()]:
        subprocess.run([GABION, "rm", "--force", *names])


@pytest.fixture(params=RELAYS)
def relay(request):
    return RELAYS[request.param]


class Session:
    def __init__(self, process):
        self.process = process
        self.listed = set(json.loads(process.stdout.readline()))
        self.called = set()

    def result(self, tool, **arguments):
        self.called.add(tool)
        print(json.dumps([tool, arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def text(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert "content" in result and not result.get("isError"), result
        return result["content"][0]["text"]

    def name(self, tool, **arguments):
        return self.text(tool, **arguments).splitlines()[0]


@contextlib.contextmanager
def connect(relay, **server):
    with subprocess.Popen([*relay, json.dumps(server)], stdin=-1, stdout=-1, text=True) as process:
        yield Session(process)
    assert process.returncode == 0


def work(session):
    """Returns a sandbox in which notes/a.txt is new."""
    sandbox = session.name("create_sandbox")

    def call(tool, **arguments):
        return session.text(tool, sandbox=sandbox, **arguments)

    call("write_file", path="notes/a.txt", content="one\ntwo é\n")
    call("edit_file", path="notes/a.txt", old_text="one", new_text="1")
    assert call("read_file", path="notes/a.txt") == "1\ntwo é\n"
    assert session.result("edit_file", sandbox=sandbox, path="notes/a.txt", old_text="one", new_text="")["isError"]
    assert call("run_command", command="head -n 1 a.txt; exit 3", directory="notes") == "1\n[exit status 3]"
    for language, code in ("python", "print(6 * 7)"), ("javascript", "console.log(6 * 7)"), ("bash", "echo $((6*7))"):
        assert call("run_code", language=language, code=code) == "42\n[exit status 0]"
    assert "+two é" in call("diff")
    assert "head -n 1 a.txt" in call("read_log", types=["exec"], limit=1000)

    snapshot = session.name("snapshot", sandbox=sandbox)
    assert session.result("run_command", sandbox=sandbox, command="rm -r notes; sleep 1.5")["progress"]
    assert session.result("read_file", sandbox=sandbox, path="notes/a.txt")["isError"]
    call("rollback", snapshot=snapshot)
    for copy in session.name("fork", sandbox=sandbox), session.name("create_sandbox", snapshot=snapshot):
        assert session.text("read_file", sandbox=copy, path="notes/a.txt", offset=2) == "two é\n"
        session.text("write_file", sandbox=copy, path="notes/a.txt", content="the copy's")
        assert copy in session.text("list_sandboxes")
        session.text("remove_sandbox", sandbox=copy)
    assert session.text("list_sandboxes") == f"{sandbox} running\n"
    assert call("read_file", path="notes/a.txt", limit=1).startswith("1\n")
    return sandbox


def test_every_tool_over_stdio(relay, project):
    with connect(relay, command=[GABION, "mcp", "--allow-apply"]) as session:
        sandbox = work(session)
        assert not (project / "notes").exists()
        session.text("apply", sandbox=sandbox)
        assert (project / "notes/a.txt").read_text() == "1\ntwo é\n"
        assert session.called == session.listed
    wait_until(lambda: sandboxes() == [])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_every_tool_over_http(relay):
    headers = {"Authorization": "Bearer " + gabion("keys", "create", "test").strip()}
    with subprocess.Popen([GABION, "serve", "--listen", "127.0.0.1:7420"]) as server:
        try:
            wait_until(lambda: is_listening(7420))
            with connect(relay, url="http://127.0.0.1:7420/mcp", headers=headers) as session:
                work(session)
                assert session.called == session.listed
        finally:
            server.terminate()


def test_a_server_from_npm_behind_the_gateway(relay):
    notes = Path.home() / "notes"
    notes.mkdir()
    (notes / "todo").write_text("water the plants")
    program = HERE / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
    (Path.home() / ".config/gabion/config.toml").write_text(
        f"[mcp-servers.notes]\ncommand = ['node', '{program}', '{notes}']\nmount = ['{HERE}', '{notes}:rw']\n"
    )
    gabion("create", "--name=agent", f"--mount={HERE}", "--mcp=notes:read_text_file", "--mcp=notes:list_d*")
    url = gabion("exec", "agent", "--", "printenv", "GABION_MCP_URL").strip()
    with connect([GABION, "exec", "agent", "--", *relay], url=url, headers={}) as session:
        granted = "read_text_file", "list_directory", "list_directory_with_sizes"
        assert session.listed == {f"notes__{tool}" for tool in granted}
        assert session.text("notes__read_text_file", path=f"{notes}/todo") == "water the plants"
        assert "there is no tool" in session.result("notes__write_file", path=f"{notes}/todo", content="")["refused"]
    assert (notes / "todo").read_text() == "water the plants"
    gabion("exec", "agent", "--", "test", "!", "-e", str(notes))
    calls = map(json.loads, gabion("log", "agent", "--json", "--type", "mcp").splitlines())
    assert [(call["tool"], call["allowed"]) for call in calls] == [("read_text_file", True), ("write_file", False)]


@pytest.mark.browser
def test_the_browsers_tools(relay, project):
    Path(os.environ["GABION_HOME"], "images").symlink_to(os.environ["GABION_TEST_IMAGES"])
    page = '<title>Shop</title><input name="q"><button onclick="this.textContent = document.all.q.value">Go</button>'
    (project / "index.html").write_text(page)
    with connect(relay, command=[GABION, "mcp", "--image", "workstation"]) as session:
        sandbox = session.name("create_sandbox")
        session.text("run_command", sandbox=sandbox, command="python3 -m http.server 8000", background=True)
        wait_until(lambda: "Shop" in session.text("run_command", sandbox=sandbox, command="curl -s localhost:8000"))
        assert "Title: Shop" in session.text("browser_open", sandbox=sandbox, url="http://localhost:8000")
        session.text("browser_type", sandbox=sandbox, selector="input", text="boots")
        session.text("browser_click", sandbox=sandbox, selector="text=Go")
        assert 'button "boots"' in session.text("browser_read", sandbox=sandbox)
        [picture] = session.result("browser_screenshot", sandbox=sandbox)["content"]
        assert (picture["mimeType"], base64.b64decode(picture["data"])[1:4]) == ("image/png", b"PNG")
        refusal = session.result("browser_open", sandbox=sandbox, url="https://blocked.test")
        assert refusal["isError"] and "blocked.test" in refusal["content"][0]["text"]
        assert session.called >= {tool for tool in session.listed if tool.startswith("browser_")}
