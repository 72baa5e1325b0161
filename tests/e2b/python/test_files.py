import io
import os
import urllib.error
import urllib.request

import e2b
import httpx
import pytest
from conftest import TIER, eventually, out


def test_files_are_written_and_read_in_every_form(sandbox):
    files, noise = sandbox.files, os.urandom(3_000_000)
    assert files.write("deep/down/text", "héllo").path == "/home/user/deep/down/text"
    assert files.read("~/deep/down/../down/text") == "héllo"
    for options in [{}, {"gzip": True}, {"use_octet_stream": True}]:
        files.write("/tmp/noise", io.BytesIO(noise), **options)
        assert files.read("/tmp/noise", format="bytes", gzip=True) == noise
    names = ["empty", 'a b/"quoted" é', "/opt/elsewhere"]
    written = files.write_files([{"path": path, "data": path[5:]} for path in names])
    assert [files.read(info.path) for info in written] == [path[5:] for path in names]
    assert written[1].path == '/home/user/a b/"quoted" é'
    assert "Linux" in files.read("/proc/version")


def test_the_user_decides_the_owner_and_the_start_of_a_path(sandbox):
    assert sandbox.files.write("own/file", "x", user="root").path == "/root/own/file"
    sandbox.files.write("/srv/new/file", "x")
    assert (
        out(sandbox, "sudo stat -c %U /root/own /root/own/file /srv/new /srv/new/file").split()
        == ["root"] * 2 + ["user"] * 2
    )
    with pytest.raises(e2b.AuthenticationException):
        sandbox.files.read("/etc/passwd", user="stranger")


def test_trees_are_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert files.make_dir("tree/inner") and not files.make_dir("tree/inner")
    out(sandbox, "echo -n four > tree/inner/file; chmod 640 tree/inner/file; ln -s inner/file tree/link")
    assert [entry.name for entry in files.list("tree")] == ["inner", "link"]
    assert [entry.path for entry in files.list("tree", depth=2)][1] == "/home/user/tree/inner/file"
    info = files.get_info("tree/inner/file")
    assert (info.type, info.size, info.mode, info.permissions, info.owner) == (
        e2b.FileType.FILE,
        4,
        0o640,
        "-rw-r-----",
        "user",
    )
    assert files.get_info("tree/link").symlink_target == "inner/file"
    assert files.rename("tree", "other/place").type == e2b.FileType.DIR
    assert files.exists("other/place/link") and not files.exists("tree")
    # This one is the template's.
    files.rename("/var/log", "/var/diary")
    files.remove("other")
    files.remove("other")
    assert files.list("~") == []


def test_bad_paths_raise_what_the_sdk_documents(sandbox):
    out(sandbox, "mkfifo pipe; touch file")
    files = sandbox.files
    for call in [files.read, files.list, files.get_info, lambda path: files.rename(path, "x")]:
        with pytest.raises(e2b.NotFoundException):
            call("missing")
    for call in [
        lambda: files.read("/tmp"),
        lambda: files.read("pipe"),
        lambda: files.write("/tmp", bytes(2_000_000)),
        lambda: files.list("file"),
    ]:
        with pytest.raises(e2b.InvalidArgumentException):
            call()


def test_metadata_stays_with_a_file_until_it_is_written_again(sandbox):
    if TIER == "gvisor":
        with pytest.raises(e2b.SandboxException, match="not supported"):
            sandbox.files.write("file", "x", metadata={"origin": "test"})
        return
    assert sandbox.files.write("file", "x", metadata={"origin": "test"}).metadata == {"origin": "test"}
    assert sandbox.files.rename("file", "moved").metadata == {"origin": "test"}
    sandbox.files.write("moved", "y")
    assert not sandbox.files.get_info("moved").metadata


def test_a_watch_reports_changes_below_new_directories_too(sdk, sandbox):
    events = []
    sandbox.files.make_dir("watched")
    watch = sandbox.files.watch_dir(
        "watched", recursive=True, include_entry=True, **({"on_event": events.append} if sdk.is_async else {})
    )

    def saw(kind, name):
        events.extend([] if sdk.is_async else watch.get_new_events())
        return [event for event in events if (event.type.value, event.name) == (kind, name)]

    sandbox.files.write("watched/new/file", "x")
    assert eventually(lambda: saw("create", "new/file"))[0].entry.path == "/home/user/watched/new/file"
    out(sandbox, "cd watched/new; echo more >> file; chmod +x file; mv file other; rm other")
    for expected in [("write", "new/file"), ("chmod", "new/file"), ("rename", "new/file"), ("remove", "new/other")]:
        eventually(lambda expected=expected: saw(*expected))
    watch.stop()
    eventually(lambda: out(sandbox, "echo /proc/[0-9]*").count(" ") <= 1 + (TIER == "gvisor"))
    with pytest.raises(e2b.NotFoundException):
        sandbox.files.watch_dir("missing", **({"on_event": print} if sdk.is_async else {}))


def test_signed_urls_need_no_token_and_give_only_what_was_signed(sdk, sandbox):
    sdk.Sandbox.create()
    assert (
        httpx.post(sandbox.upload_url("up.txt"), files={"file": b"uploaded"}).json()[0]["path"] == "/home/user/up.txt"
    )
    url = sandbox.download_url("up.txt", use_signature_expiration=100)
    assert urllib.request.urlopen(url).read() == b"uploaded"
    for bad in [
        url.replace("up.txt", "other"),
        sandbox.upload_url("up.txt"),
        sandbox.download_url("up.txt", use_signature_expiration=-100),
    ]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(bad)
