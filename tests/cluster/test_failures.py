"""Faults and changes, while clients keep every sandbox at work."""

import http.client
import itertools
import json
import subprocess
import threading
import time
from contextlib import contextmanager

import e2b
import pytest
from cluster import eventually
from conftest import listed, maker_of, on_node, out
from e2b import Sandbox, Secret, Template, Volume

BASE = {"templateID": "base", "timeout": 900}


class Worker:
    """Writes files and runs commands in one sandbox, and remembers which were acknowledged."""

    def __init__(self, sandbox):
        self.sandbox, self.node = sandbox, maker_of(sandbox.sandbox_id)
        self.files, self.commands, self.errors, self.goes_on = [], [], [], True
        self.thread = threading.Thread(target=self.work, daemon=True)
        self.thread.start()

    def work(self):
        for number in itertools.takewhile(lambda _: self.goes_on, map(str, itertools.count())):
            try:
                self.sandbox.files.write(f"files/{number}", number)
                self.files.append(number)
                assert out(self.sandbox, f"echo {number} | tee -a commands") == number
                self.commands.append(number)
            except Exception as error:
                self.errors.append(repr(error))
            time.sleep(0.1)

    def make_progress(self):
        before = len(self.commands)
        eventually(lambda: len(self.commands) > before + 2)

    def check(self):
        self.goes_on = False
        self.thread.join()
        ran = self.sandbox.files.read("commands").split()
        assert set(self.commands) <= set(ran) and len(ran) == len(set(ran))
        assert {f"{number}:{number}" for number in self.files} <= set(out(self.sandbox, "cd files; grep . *").split())


class Load:
    def __init__(self):
        self.workers = []
        while len({worker.node for worker in self.workers}) < 3 or len(self.workers) < 6:
            self.workers.append(Worker(Sandbox.create(timeout=900)))
        self.make_progress()

    def on(self, node):
        return [worker for worker in self.workers if worker.node == node]

    def make_progress(self, but=None):
        for worker in self.workers:
            if worker.node != but:
                worker.make_progress()

    def check(self, may_fail=()):
        self.make_progress()
        for worker in self.workers:
            worker.check()
        assert [error for worker in self.workers if worker.node not in may_fail for error in worker.errors] == []


@pytest.fixture
def load(token):
    load = Load()
    yield load
    for worker in load.workers:
        worker.goes_on = False


def nodes_in(cluster, state):
    return [cluster.metrics(router)[f'gabion_cluster_nodes{{state="{state}"}}'] for router in cluster.pods("router")]


def ledger(cluster):
    return sorted(cluster.api.get("/api/v1/namespaces/gabion/configmaps/gabion-nodes").get("data", {}))


def scale(cluster, count):
    cluster.kubectl(
        "patch", "hpa", "gabion-node", "-p", json.dumps({"spec": {"minReplicas": count, "maxReplicas": count}})
    )
    cluster.kubectl("scale", "statefulset", "gabion-node", f"--replicas={count}")


@contextmanager
def draining(cluster, ordinal):
    """Gives a function that says whether the drain is done."""
    name = f"gabion-node-{ordinal}"
    cluster.kubectl("annotate", "pod", name, "gabion/drain=true")
    try:
        yield lambda: name not in ledger(cluster)
    finally:
        cluster.kubectl("annotate", "pod", name, "gabion/drain-")
    cluster.settle()
    eventually(lambda: len(ledger(cluster)) == 3)


def check_that_it_is_lost(cluster, token, sandbox):
    assert not sandbox.is_running()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        out(sandbox, "true")
    with pytest.raises(e2b.NotFoundException):
        sandbox.get_info()
    status, _, headers = cluster.call(token, "DELETE", f"/sandboxes/{sandbox.sandbox_id}")
    assert (status, headers["Retry-After"]) == (503, "1")
    _, page, headers = cluster.call(token, "GET", "/v2/sandboxes")
    assert (
        page and sandbox.sandbox_id not in [one["sandboxID"] for one in page] and headers["gabion-missing-nodes"] == "1"
    )


def test_a_killed_router_breaks_only_connections(cluster, token, load):
    doomed, sandbox = cluster.pods("router")[0], load.workers[0].sandbox
    url = f"http://{doomed.address}:7420"
    through_it = Sandbox.connect(sandbox.sandbox_id, api_url=url, sandbox_url=url)
    command = through_it.commands.run("until test -e go; do sleep 0.05; done; echo finished; exit 0", background=True)
    cluster.kubelet.held.add(doomed.name)
    doomed.kill()
    with pytest.raises(Exception):  # noqa: B017
        command.wait()
    eventually(lambda: f"{doomed.address}:7420" not in cluster.run("nft", "list", "table", "ip", "kube-proxy"))
    load.make_progress()
    for worker in load.workers:
        worker.errors.clear()
    again = sandbox.commands.connect(command.pid)
    sandbox.files.write("go", "")
    assert again.wait().stdout == "finished\n" and out(Sandbox.create(), "echo new") == "new"
    cluster.kubelet.held.clear()
    cluster.settle()
    load.check()


def test_a_killed_node_comes_back_with_its_files(cluster, token, load):
    def retry(number):
        return cluster.call(token, "POST", "/v2/sandboxes", BASE, Idempotency_Key=f"try-{number}")

    made = [retry(number)[1]["sandboxID"] for number in range(9)]
    cluster.kubelet.held.add("gabion-node-1")
    cluster.node(1).kill()
    eventually(lambda: nodes_in(cluster, "silent") == [1, 1])
    load.make_progress(but=1)
    assert {maker_of(Sandbox.create().sandbox_id) for _ in range(4)} <= {0, 2}
    # It was a witness to most of these, and has made some.
    again = [retry(number) for number in range(9)]
    assert [reply[1].get("sandboxID", reply[0]) for reply in again] == [
        503 if maker_of(one) == 1 else one for one in made
    ]
    check_that_it_is_lost(cluster, token, load.on(1)[0].sandbox)
    cluster.kubelet.held.clear()
    cluster.settle()
    assert [retry(number)[1]["sandboxID"] for number in range(9)] == made
    load.check(may_fail=[1])


def test_a_node_that_is_cut_off_is_given_up_and_found_again(cluster, token, load):
    sandbox = load.on(2)[0].sandbox
    command = sandbox.commands.run("until test -e go; do sleep 0.05; done; echo finished", background=True, timeout=0)
    cluster.node(2).cut_off()
    try:
        with pytest.raises(Exception):  # noqa: B017
            command.wait()
        load.make_progress(but=2)
        check_that_it_is_lost(cluster, token, sandbox)
        assert {maker_of(Sandbox.create().sandbox_id) for _ in range(4)} <= {0, 1}
    finally:
        cluster.node(2).cut_off(False)
    cluster.settle()
    again = sandbox.commands.connect(command.pid)
    sandbox.files.write("go", "")
    assert again.wait().stdout == "finished\n"
    load.check(may_fail=[2])


def test_routers_go_on_without_the_api_server(cluster, token, load):
    cluster.stop("kube-apiserver")
    try:
        eventually(
            lambda: all(cluster.metrics(router)["gabion_cluster_api_up"] == 0 for router in cluster.pods("router"))
        )
        load.make_progress()
        snapshot = load.workers[0].sandbox.create_snapshot("meanwhile").snapshot_id
        assert out(Sandbox.create(snapshot), "cat files/0") == "0" and len(listed()) == len(load.workers) + 1
        status, refusal, _ = cluster.call(token, "POST", "/secrets", {"name": "new", "value": "made-up"})
        assert status == 503 and "Kubernetes API" in refusal["message"]
        cluster.node(0).kill()
        load.on(0)[0].make_progress()
    finally:
        cluster.start("kube-apiserver")
        cluster.wait_for_api()
    cluster.settle()
    assert cluster.call(cluster.keys("create", "later"), "GET", "/sandboxes")[0] == 200
    load.check(may_fail=[0])


def test_without_the_registry_only_what_needs_it_fails(cluster, token, load):
    sandbox = load.on(1)[0].sandbox
    Template.build(Template().from_base_image().run_cmd("echo built > note"), "own")
    Sandbox.create("own"), sandbox.commands.run("sleep 600", background=True, timeout=0)
    cluster.stop("docker-registry")
    try:
        status, refusal, _ = cluster.call(token, "POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {})
        assert status == 503 and "the Secret gabion-registry" in refusal["message"]
        assert '"event":"registry-failed"' in cluster.node(1).log.read_text()
        assert out(Sandbox.create(), "echo new") == "new" and out(Sandbox.create("own"), "cat note") == "built"
        cluster.kubectl("annotate", "pod", "gabion-node-1", "gabion/drain=true")
        eventually(lambda: '"event":"not-moved"' in cluster.node(1).log.read_text())
        time.sleep(5)
        assert "sleep 600" in out(sandbox, "cat /proc/*/cmdline | tr '\\0' ' '")
    finally:
        cluster.kubectl("annotate", "pod", "gabion-node-1", "gabion/drain-")
        cluster.settle()
        cluster.start("docker-registry")
    load.check()


def test_a_restarted_pod_saves_its_sandboxes_and_starts_them_again(cluster, token, load):
    old, sandbox = cluster.node(0), load.on(0)[0].sandbox
    paused = next(one for one in iter(Sandbox.create, None) if maker_of(one.sandbox_id) == 0)
    paused.files.write("note", "kept"), paused.pause()
    command = sandbox.commands.run("sleep 1; echo finished", background=True)
    cluster.kubectl("delete", "pod", "gabion-node-0", "--wait=false")
    assert command.wait().stdout == "finished\n"
    statuses = set()

    def is_back():
        statuses.add(status := cluster.call(token, "GET", f"/sandboxes/{sandbox.sandbox_id}")[0])
        return status == 200 and cluster.kubelet.pods.get("gabion-node-0", old) is not old

    eventually(is_back)
    assert statuses == {200, 503}
    cluster.settle()
    assert '"event":"saved"' in old.log.read_text() and cluster.node(0).address != old.address
    assert paused.get_info().state == "paused" and paused.connect().files.read("note") == "kept"
    assert sandbox.sandbox_id in on_node(cluster, 0)
    load.check(may_fail=[0])


def test_a_drained_node_hands_everything_over(cluster, token, load):
    volume, secret = Volume.create("data"), Secret.create("service", "made-up-one")
    rules = {"localhost:8099": [{"transform": {"headers": {"X-Key": Secret.fill(secret)}}}]}
    sandbox = Sandbox.create(
        volume_mounts={"/data": "data"}, network={"rules": rules}, envs={"A": "b"}, metadata={"c": "d"}, timeout=900
    )
    node, path = maker_of(sandbox.sandbox_id), f"/gabion/v1/sandboxes/{sandbox.sandbox_id}"
    out(sandbox, "echo shared > /data/note; echo own > note; sudo rm /etc/profile")
    cluster.call(token, "POST", f"{path}/policy/deny", {"rules": ["denied.test"]})
    paused = sandbox.fork()[0]
    paused.pause()

    def describe():
        info = sandbox.get_info()
        return [
            info.started_at,
            info.end_at,
            info.metadata,
            info.state,
            *(cluster.call(token, "GET", f"{path}/{what}")[1] for what in ["diff", "policy"]),
        ]

    before, ids = describe(), [info.sandbox_id for info in listed()]
    with draining(cluster, node) as is_done:
        eventually(is_done)
        assert on_node(cluster, node) == set() and [info.sandbox_id for info in listed()] == ids
        assert node not in {maker_of(Sandbox.create().sandbox_id) for _ in range(4)}
        assert describe() == before and "denied.test" in str(before) and "/home/user/note" in str(before)
        assert out(sandbox, "cat note /data/note; echo $A; echo more >> /data/note").split() == ["own", "shared", "b"]
        assert volume.read_file("/note") == "shared\nmore\n"
        assert paused.get_info().state == "paused" and out(paused.connect(), "tail -1 /data/note") == "more"
        out(sandbox, "curl -sS localhost:8099")
        assert json.loads(subprocess.check_output(["curl", "-sS", "localhost:8099/last"]))["x-key"] == "made-up-one"
        trail = cluster.call(token, "GET", f"{path}/audit")[1]
        assert trail.index("echo shared") < trail.index('"arrived"') < trail.index("echo more")
    load.check()


def test_a_retry_finds_its_sandbox_after_a_move_and_a_restart_of_every_node(cluster, token):
    def create_all():
        replies = [cluster.call(token, "POST", "/v2/sandboxes", BASE, Idempotency_Key=name) for name in "abcdef"]
        return [made.get("sandboxID") for _, made, _ in replies]

    made = create_all()
    with draining(cluster, maker_of(made[0])) as is_done:
        eventually(is_done)
    earlier = {node.pid for node in cluster.pods("node")}
    for node in cluster.pods("node"):
        node.kill()
    eventually(lambda: not earlier & {node.pid for node in cluster.pods("node")} and len(listed()) == 6)
    cluster.settle()
    assert create_all() == made and len(listed()) == 6


def test_volumes_move_only_with_all_their_users_and_wait_for_no_upload(cluster, token):
    volume = Volume.create("data")
    users = [Sandbox.create(volume_mounts={"/data": "data"}, timeout=900) for _ in range(5)]
    source, others = maker_of(users[0].sandbox_id), {ordinal: [] for ordinal in range(3)}
    out(users[0], "echo shared > /data/note")
    while min(len(made) for ordinal, made in others.items() if ordinal != source) < 20:
        sandbox = Sandbox.create(timeout=900)
        others[maker_of(sandbox.sandbox_id)].append(sandbox)
    for sandbox in others.pop(source):
        sandbox.kill()
    upload = http.client.HTTPConnection(cluster.pods("router")[0].address, 7420, timeout=60)
    headers = {"Authorization": f"Bearer {volume.token}", "Content-Length": "99"}
    upload.request("PUT", f"/volumecontent/{volume.volume_id}/file?path=/slow", b"start", headers)
    with draining(cluster, source) as is_done:
        eventually(lambda: "no other node has room for 5" in cluster.node(source).log.read_text())
        assert all(out(user, "cat /data/note") == "shared" for user in users)
        for sandbox in others.popitem()[1]:
            sandbox.kill()
        eventually(is_done)
        upload.send(b"x" * 94)
        assert upload.getresponse().status == 503
    assert all(out(user, "cat /data/*") == "shared" for user in users)


@pytest.mark.parametrize("victim", ["source", "destination"])
def test_a_move_that_is_cut_short_leaves_one_copy(cluster, token, victim):
    sandbox = Sandbox.create(timeout=900)
    digest, source = out(sandbox, "head -c 40M /dev/urandom > big; sha256sum big"), maker_of(sandbox.sandbox_id)
    with draining(cluster, source) as is_done:
        while not (found := list(cluster.directory.glob("kubelet/volume*/state/serve/cluster/departures/*.json"))):
            time.sleep(0.002)
        destination = maker_of("s" + json.loads(found[0].read_text())["to"])
        time.sleep(0.1)
        cluster.node(source if victim == "source" else destination).kill()
        eventually(is_done)
    assert [sandbox.sandbox_id in on_node(cluster, node) for node in range(3)].count(True) == 1
    assert out(sandbox, "sha256sum big") == digest


def test_scaling_down_moves_sandboxes_or_says_that_it_has_not(cluster, token, load):
    scale(cluster, 2)
    eventually(lambda: "gabion-node-2" not in cluster.kubelet.pods)
    assert ledger(cluster) == ["gabion-node-0", "gabion-node-1"] and nodes_in(cluster, "stranded") == [0, 0]
    load.check()
    # Routers that have never seen that node find its sandboxes too.
    earlier = {router.pid for router in cluster.pods("router")}
    for router in cluster.pods("router"):
        router.kill()
    eventually(lambda: not earlier & {router.pid for router in cluster.pods("router")})
    cluster.settle(2)
    assert all(out(worker.sandbox, "cat files/0") == "0" for worker in load.on(2))

    sandbox = load.on(1)[0].sandbox
    cluster.kubelet.held.add("gabion-node-1")
    cluster.node(1).kill()
    scale(cluster, 1)
    eventually(lambda: nodes_in(cluster, "stranded") == [1, 1])
    eventually(
        lambda: (
            "gabion-node-1 was scaled away"
            in cluster.kubectl("events", "--for=statefulset/gabion-node", "--types=Warning")
        )
    )
    status, refusal, _ = cluster.call(token, "GET", f"/sandboxes/{sandbox.sandbox_id}")
    assert status == 404 and "scale up again" in refusal["message"]
    cluster.kubelet.held.clear()
    scale(cluster, 3)
    cluster.settle()
    assert nodes_in(cluster, "stranded") == [0, 0]
    for worker in load.workers:
        worker.check()
