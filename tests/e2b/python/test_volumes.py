import e2b
import pytest
from conftest import out


def test_a_volume_has_files_with_no_sandbox(sdk, name):
    volume = sdk.Volume.create(name)
    assert name in [known.name for known in sdk.Volume.list()]
    assert sdk.Volume.get_info(volume.volume_id).name == name
    volume = sdk.Volume.connect(volume.volume_id)
    assert volume.make_dir("/a/b", mode=0o750, force=True).mode == 0o750
    written = volume.write_file("/a/b/file", b"\0binary", uid=7, gid=8)
    assert (written.size, written.uid, written.gid) == (7, 7, 8)
    assert volume.read_file("/a/b/file", format="bytes") == b"\0binary"
    assert volume.update_metadata("/a/b/file", mode=0o600).mode == volume.get_info("/a/b/file").mode == 0o600
    assert [entry.path for entry in volume.list("/", depth=3)] == ["/a", "/a/b", "/a/b/file"]
    with pytest.raises(e2b.VolumeException, match="exists"):
        volume.write_file("/a/b/file", "x", force=False)
    volume.remove("/a")
    assert not volume.exists("/a")
    assert sdk.Volume.destroy(volume.volume_id) and not sdk.Volume.destroy(volume.volume_id)


def test_sandboxes_share_a_volume_and_its_links_lead_nowhere_on_the_host(sdk, name):
    volume = sdk.Volume.create(name)
    volume.write_file("/given", "from outside")
    first, second = (sdk.Sandbox.create(volume_mounts={path: name}) for path in ["/data", "/home/user/deep/data"])
    out(first, "cd /data; cat given > copy; echo ' and inside' >> given; ln -s /etc/passwd out; ln -s ../../.. up")
    assert second.files.read("deep/data/copy") == volume.read_file("/copy") == "from outside"
    assert volume.read_file("/up/given") == "from outside and inside\n"
    with pytest.raises(e2b.NotFoundException):
        volume.read_file("/out")
    with pytest.raises(e2b.VolumeException, match="mounted"):
        sdk.Volume.destroy(volume.volume_id)
    first.kill(), second.kill()
    assert sdk.Volume.destroy(volume.volume_id)
