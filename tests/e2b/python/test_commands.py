import e2b
import pytest
from conftest import eventually, out


def test_a_command_has_streams_a_status_and_a_setting(sandbox):
    seen = []
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo -n é$X; pwd >&2; exit 3", envs={"X": "1"}, cwd="/tmp", on_stdout=seen.append)
    assert (failure.value.stdout, failure.value.stderr, failure.value.exit_code, seen) == ("é1", "/tmp\n", 3, ["é1"])
    assert out(sandbox, "whoami; pwd; echo $HOME", user="root").split() == ["root", "/root", "/root"]
    assert len(sandbox.commands.run("head -c 5000000 /dev/zero").stdout) == 5_000_000
    assert out(sandbox, "cat; sleep 1000 & echo no input, and no wait") == "no input, and no wait"


def test_a_bad_command_raises_what_the_sdk_documents(sandbox):
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(e2b.AuthenticationException, match="stranger"):
        sandbox.commands.run("true", user="stranger")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1000 & sleep 1000", timeout=1)
    eventually(lambda: "sleep" not in out(sandbox, "grep -sh . /proc/*/comm || true"))


def test_commands_are_listed_and_killed(sandbox):
    first, second = (sandbox.commands.run("sleep 1000; true", background=True, envs={"N": n}) for n in "12")
    assert [(process.pid, process.envs, process.args[-1]) for process in sandbox.commands.list()] == [
        (first.pid, {"N": "1"}, "sleep 1000; true"),
        (second.pid, {"N": "2"}, "sleep 1000; true"),
    ]
    assert first.kill() and sandbox.commands.kill(second.pid)
    assert sandbox.commands.list() == [] and not sandbox.commands.kill(first.pid)
    with pytest.raises(e2b.CommandExitException) as failure:
        first.wait()
    assert failure.value.exit_code == -1


def test_input_reaches_a_command_whole_and_in_order(sandbox):
    counter = sandbox.commands.run("sleep 0.2; uniq -c", background=True, stdin=True)
    counter.send_stdin("first\n" * 300_000)
    sandbox.commands.send_stdin(counter.pid, "last\n")
    counter.close_stdin()
    assert counter.wait().stdout.split() == ["300000", "first", "1", "last"]
    deaf = sandbox.commands.run("sleep 1000", background=True)
    with pytest.raises(e2b.SandboxException, match="closed"):
        deaf.send_stdin("x")
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().exit_code == 0


def test_a_command_outlasts_its_client_and_can_be_attached_to_again(sdk, sandbox):
    command = sandbox.commands.run(
        "read; echo meanwhile; touch said; read word; echo $word", background=True, stdin=True
    )
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    eventually(lambda: sandbox.files.exists("said"))
    again = [sdk.Sandbox.connect(sandbox.sandbox_id).commands.connect(command.pid) for _ in range(2)]
    sandbox.commands.send_stdin(command.pid, "back\n")
    assert all(handle.wait().stdout.endswith("back\n") for handle in again)
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(command.pid + 1000)


def terminal(sdk, method, *arguments):
    """The handle, and a function that waits for its end and returns what it showed."""
    shown = []
    handle = method(*arguments, **({"on_data": shown.append} if sdk.is_async else {}))

    def screen():
        handle.wait(**({} if sdk.is_async else {"on_pty": shown.append}))
        return b"".join(shown).decode()

    return handle, screen


def test_a_terminal_takes_keys_and_sizes(sdk, sandbox):
    shell, _ = terminal(sdk, sandbox.pty.create, e2b.PtySize(rows=24, cols=80))
    sandbox.pty.resize(shell.pid, e2b.PtySize(rows=40, cols=132))
    shell.disconnect()
    _, screen = terminal(sdk, sandbox.pty.connect, shell.pid)
    sandbox.pty.send_stdin(shell.pid, b"stty size; echo $TERM; exit\n")
    assert "40 132\r\nxterm-256color" in screen()
    other, _ = terminal(sdk, sandbox.pty.create, e2b.PtySize(rows=24, cols=80))
    assert sandbox.pty.kill(other.pid) and not sandbox.pty.kill(other.pid)


@pytest.mark.newest
def test_input_can_be_streamed(sdk, sandbox):
    def send(module, pid, chunks):
        if not sdk.is_async:
            return module.stream_input(pid, chunks)
        stream = module.stream_input(pid)
        for chunk in chunks:
            stream.send(chunk)
        stream.close()

    head = sandbox.commands.run("head -2", background=True, stdin=True)
    send(sandbox.commands, head.pid, ["one\n", b"two\n"])
    assert head.wait().stdout == "one\ntwo\n"
    shell, screen = terminal(sdk, sandbox.pty.create, e2b.PtySize(rows=24, cols=80))
    send(sandbox.pty, shell.pid, [b"echo $((6 * 7))", b"; exit\n"])
    assert "42" in screen()


def test_a_killed_sandbox_ends_its_commands_with_an_error(sandbox):
    sleeper = sandbox.commands.run("sleep 1000", background=True)
    sandbox.kill()
    with pytest.raises(e2b.SandboxException, match="was not found"):
        sleeper.wait()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_git_works_from_start_to_push(sandbox):
    git, work, copy, origin = sandbox.git, "/home/user/work", "/home/user/copy", "/home/user/origin.git"
    git.configure_user("Test", "test@example.test")
    git.dangerously_authenticate("name", "made-up", host="git.test")
    git.set_config("pull.rebase", "true")
    assert git.get_config("pull.rebase") == "true"
    git.init(origin, bare=True, initial_branch="main")
    git.init(work, initial_branch="main")
    git.remote_add(work, "origin", origin)
    assert git.remote_get(work, "origin") == origin
    sandbox.files.write(f"{work}/file", "one")
    git.add(work)
    git.commit(work, "first")
    git.push(work, remote="origin", branch="main")
    git.clone(origin, copy)
    git.pull(copy)
    git.create_branch(copy, "idea")
    assert git.branches(copy).current_branch == "idea"
    git.checkout_branch(copy, "main")
    git.delete_branch(copy, "idea")
    for undo in [lambda: git.restore(copy, ["file"]), lambda: git.reset(copy, mode="hard")]:
        sandbox.files.write(f"{copy}/file", "two")
        assert not git.status(copy).is_clean
        undo()
        assert sandbox.files.read(f"{copy}/file") == "one"
