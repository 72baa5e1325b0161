"""What holds while nothing fails."""

import base64
import http.client
import json
import ssl
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from cluster import eventually
from conftest import listed, maker_of, on_node, one_on_each_node, out
from e2b import Sandbox, Secret, Template, Volume

BASE = {"templateID": "base"}


def test_the_role_allows_little_and_nodes_have_none(cluster):
    def may(*words):
        return cluster.kubectl(
            "auth", "can-i", "--as=system:serviceaccount:gabion:gabion-router", *words, check=False
        ).stdout

    denied = ["create pods", "delete pods", "create pods --subresource=exec", "patch statefulsets", "create secrets"]
    denied += ["delete secrets", "patch configmaps/other", "list secrets -n default", "list nodes"]
    assert [words for words in denied if not may(*words.split()).startswith("no")] == []
    assert may("list", "pods").startswith("yes")
    inside = cluster.node(0).execute(
        "sh", "-c", "ls -A /run/secrets/kubernetes.io/serviceaccount; grep CapEff /proc/self/status"
    )
    assert inside.split() == ["CapEff:", "0" * 16]
    assert "FAILED" not in cluster.node(0).execute("gabion", "doctor")


def test_only_routers_call_nodes_and_only_nodes_ask_routers(cluster, token, key, tmp_path):
    def context_of(role):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if role:
            data = cluster.api.get(f"/api/v1/namespaces/gabion/secrets/gabion-{role}-tls")["data"]
            (tmp_path / role).write_bytes(base64.b64decode(data["tls.crt"]) + base64.b64decode(data["tls.key"]))
            context.load_cert_chain(tmp_path / role)
        return context

    def status(pod, port, role, method, path, body=None, **headers):
        connection = http.client.HTTPSConnection(pod.address, port, context=context_of(role), timeout=10)
        connection.request(method, path, body, {f"gabion-cluster-{name}": value for name, value in headers.items()})
        return connection.getresponse().status

    sandbox = Sandbox.create()
    node, router = cluster.node(maker_of(sandbox.sandbox_id)), cluster.pods("router")[0]
    forged = {"node": sandbox.sandbox_id[1:11], "key": key}
    assert [status(node, 7420, role, "GET", "/sandboxes", **forged) for role in ["router", "node"]] == [200, 403]
    with pytest.raises(OSError):
        status(node, 7420, None, "GET", "/sandboxes", **forged)
    plain = {f"gabion_cluster_{name}": value for name, value in forged.items()}
    assert cluster.call(token, "GET", "/sandboxes", via=node, **plain)[0] == 403
    favour = json.dumps({"running": key})
    assert [status(router, 7421, role, "POST", "/", favour) for role in ["node", "router"]] == [200, 403]
    own_tokens = json.dumps({"amend": {"key": key, "version": 1, "files": {"tokens": "mine"}}})
    assert status(router, 7421, "node", "POST", "/", own_tokens) == 403
    # Through a router, the cluster's own headers mean nothing.
    assert cluster.call("wrong", "GET", "/sandboxes", **plain)[0] == 401
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert cluster.call(cluster.watcher, "GET", path, gabion_cluster_call="status", **plain)[0] == 404


def test_a_sandboxs_server_sees_no_token_and_cannot_redirect_the_router(cluster, token):
    sandbox = Sandbox.create()
    server = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(421)
        self.send_header("gabion-cluster-elsewhere", "0123456789")
        self.end_headers()
        self.wfile.write(str(self.headers).encode())
HTTPServer(("", 3000), Handler).serve_forever()
"""
    sandbox.files.write("server.py", server)
    sandbox.commands.run("python3 server.py", background=True)

    def fetch():
        status, text, _ = cluster.call(token, "GET", "/", Host=sandbox.get_host(3000), Authorization=f"Bearer {token}")
        return status == 421 and text

    seen = eventually(fetch)
    assert "x-forwarded-host" in seen and token not in seen and "gabion-cluster" not in seen


def test_sandboxes_spread_evenly_and_lists_are_paged_across_nodes(cluster, token):
    made = [Sandbox.create(metadata={"odd": str(number % 2)}).sandbox_id for number in range(15)]
    counts = Counter(map(maker_of, made))
    assert len(counts) == 3 and max(counts.values()) <= 7
    assert all(sandbox in on_node(cluster, maker_of(sandbox)) for sandbox in made[:3])
    for limit in [1, 4, 5, 15]:
        assert [info.sandbox_id for info in listed(limit=limit)] == made[::-1]
    assert [info.sandbox_id for info in listed(limit=2, query=e2b.SandboxQuery(metadata={"odd": "1"}))] == made[13::-2]
    status, page, headers = cluster.call(token, "GET", "/v2/sandboxes?order=asc&limit=6")
    assert [one["sandboxID"] for one in page] == made[:6] and "gabion-missing-nodes" not in headers
    assert len(cluster.call(token, "GET", "/sandboxes")[1]) == 15
    assert sorted(
        cluster.call(token, "GET", f"/sandboxes/metrics?sandbox_ids={','.join(made)}")[1]["sandboxes"]
    ) == sorted(made)
    assert cluster.call(token, "GET", "/v2/sandboxes?state=odd")[0] == 400
    assert cluster.call(cluster.watcher, "GET", "/v2/sandboxes")[1] == []


def test_a_create_that_is_retried_at_either_router_makes_one_sandbox(cluster, token):
    def create(attempt):
        number, router = attempt
        status, made, _ = cluster.call(
            token, "POST", "/v2/sandboxes", BASE, via=router, Idempotency_Key=f"try-{number}"
        )
        assert status == 201, made
        return number, made["sandboxID"]

    attempts = [(number, router) for number in range(12) for router in cluster.pods("router") * 2]
    with ThreadPoolExecutor(8) as pool:
        made = set(pool.map(create, attempts))
    assert len(made) == len(listed()) == 12
    assert len({maker_of(sandbox) for _, sandbox in made}) == 3


def test_quotas_and_revocation_hold_on_all_nodes(cluster, token, key):
    router = cluster.pods("router")[0]
    cluster.keys("set", key, "--max-sandboxes=4", "--max-secrets=3")
    assert {"name": key, "sandboxes": 4} in [
        {"name": one["name"], "sandboxes": one["quotas"]["sandboxes"]}
        for one in json.loads(cluster.keys("ls", "--json"))
    ]
    with ThreadPoolExecutor(6) as pool:
        secrets = pool.map(
            lambda number: cluster.call(token, "POST", "/secrets", {"name": f"s{number}", "value": "x"})[0], range(6)
        )
        assert sorted(secrets) == [201] * 3 + [429] * 3
    replies = [cluster.call(token, "POST", "/v2/sandboxes", BASE, via=router) for _ in range(5)]
    assert [status for status, _, _ in replies] == [201] * 4 + [429]
    first, second = (made["sandboxID"] for _, made, _ in replies[:2])
    assert cluster.call(token, "POST", f"/sandboxes/{first}/fork", {}, via=router)[0] == 429
    assert cluster.call(token, "DELETE", f"/sandboxes/{first}", via=router)[0] == 204
    assert cluster.call(token, "POST", "/v2/sandboxes", BASE, via=router)[0] == 201

    sandbox = Sandbox.connect(second)
    cluster.keys("revoke", key)
    eventually(
        lambda: all(cluster.call(token, "GET", "/sandboxes", via=one)[0] == 401 for one in cluster.pods("router"))
    )
    with pytest.raises(e2b.AuthenticationException):
        out(sandbox, "true")
    assert out(Sandbox.connect(second, api_key=cluster.keys("create", key)), "echo kept") == "kept"


def test_a_token_works_at_a_router_that_is_still_to_hear_of_it(cluster, token, key):
    router = cluster.pods("router")[0]
    connection = http.client.HTTPConnection(router.address, 7420, timeout=60)
    for _ in range(5):
        connection.request("GET", "/sandboxes", headers={"X-API-Key": token})
        assert json.load(connection.getresponse()) == []
        # It then finds the request and the news of its token at the same moment.
        subprocess.run([*router.runc, "pause", router.id], check=True)
        try:
            connection.request("GET", "/sandboxes", headers={"X-API-Key": cluster.keys("create", key)})
        finally:
            subprocess.run([*router.runc, "resume", router.id], check=True)
        assert json.load(connection.getresponse()) == []


def test_a_removed_key_takes_all_that_it_owns_with_it(cluster, token, key):
    made = [Sandbox.create() for _ in range(3)]
    made[0].create_snapshot(), Volume.create("data"), Secret.create("name", "made-up")
    (tags,) = cluster.directory.glob(f"registry/docker/registry/v2/repositories/gabion/keys/{key}-*/_manifests/tags")
    assert len(list(tags.iterdir())) == 2
    refused = cluster.keys("rm", key, check=False)
    assert refused.returncode == 125 and "--force" in refused.stderr and len(listed()) == 3
    cluster.stop("docker-registry")
    try:
        cluster.keys("rm", "--force", key)
        eventually(lambda: not list(cluster.directory.glob(f"kubelet/volume*/state/serve/keys/{key}*")))
    finally:
        cluster.start("docker-registry")
    eventually(lambda: not list(tags.iterdir()))
    assert not {one.sandbox_id for one in made} & set().union(*(on_node(cluster, ordinal) for ordinal in range(3)))
    assert "has been removed" in cluster.keys("create", key, check=False).stderr
    assert "not a key name" in cluster.keys("create", "Big_Name", check=False).stderr


def test_a_new_key_gets_nothing_of_an_earlier_one_of_its_name(cluster, token, key):
    Sandbox.create().create_snapshot("private"), Volume.create("data")
    cluster.kubectl("delete", "secret", f"gabion-key-{key}")
    later = cluster.keys("create", key)
    eventually(lambda: cluster.call(later, "GET", "/v2/sandboxes")[:2] == (200, []))
    eventually(lambda: not any(on_node(cluster, ordinal) for ordinal in range(3)))
    eventually(lambda: cluster.call(later, "GET", "/snapshots")[:2] == (200, []))
    assert not list(cluster.directory.glob(f"kubelet/volume*/state/serve/keys/{key}/volumes/*"))


def test_forks_on_several_nodes_at_once_keep_to_the_quota(cluster, token, key):
    sources, router = one_on_each_node(Sandbox.create).values(), cluster.pods("router")[0]
    quota = len(listed()) + 3
    cluster.keys("set", key, f"--max-sandboxes={quota}")
    eventually(lambda: cluster.metrics(router)["gabion_cluster_sandboxes"] == quota - 3)
    time.sleep(1)

    def fork(source):
        return cluster.call(token, "POST", f"/sandboxes/{source.sandbox_id}/fork", {"count": 3}, via=router)[0]

    with ThreadPoolExecutor(3) as pool:
        assert 201 in list(pool.map(fork, sources))
    assert len(listed()) == quota


def test_a_full_cluster_says_when_to_try_again(cluster, token):
    def create(_):
        return cluster.call(token, "POST", "/v2/sandboxes", BASE)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(create, range(76)))
    assert Counter(status for status, _, _ in replies) == {201: 72, 503: 4}
    status, refusal, headers = create(None)
    assert (status, headers["Retry-After"]) == (503, "1") and "the cluster is full" in refusal["message"]
    Sandbox.kill(replies[0][1]["sandboxID"])
    eventually(lambda: create(None)[0] == 201)


AWKWARD = r"""
mkdir -p work/deep && cd work && echo one > file && ln file deep/same && ln -s ../nowhere link && mkfifo pipe
echo x > .wh.name && echo y > "$(printf 'new\nline\377')" && echo z > $(printf 'n%.0s' $(seq 200))
for n in 1 2 3 4 5; do truncate -s 9G ~/void$n; done
truncate -s 200M sparse && echo end >> sparse && touch -d '2001-02-03 04:05:06.123456789' file
python3 -c 'import os; os.setxattr("file", "user.note", b"kept")'
sudo sh -c 'echo secret > root; chmod 4750 root; chown 7:8 deep; chmod 1711 deep; rm /etc/profile'
sudo sh -c 'rm -r /etc/pam.d; mkdir /etc/pam.d; echo own > /etc/pam.d/own; echo t > /tmp/kept'
"""
DESCRIBE = r"""
sudo find work /etc/pam.d /tmp/kept ! -type d -printf '%p %y %m %U:%G %s %n %T@ %l\n' \
  -o -printf '%p %m %U:%G\n' | sort | cat -v
sudo cat work/file work/root; tail -c 4 work/sparse; ls /etc/profile 2>&1
test $(du -k work/sparse | cut -f1) -lt 1000 && echo holes
python3 -c 'import os; print(os.getxattr("work/file", "user.note"))'; echo $GREETING
"""


def test_a_snapshot_of_one_node_is_the_same_on_the_others(cluster, token):
    source = Sandbox.create(envs={"GREETING": "hello"})
    out(source, f"set -e\n{AWKWARD}")
    wanted, snapshot = out(source, DESCRIBE), source.create_snapshot().snapshot_id
    assert all(
        part in wanted for part in ["holes", "981173106.123456789", "work/deep 1711 7:8", "work/root f 4750 0:0"]
    )
    # The node that has it gets the first few, once its heartbeats have said so.
    time.sleep(3)
    assert [maker_of(Sandbox.create(snapshot).sandbox_id) for _ in range(2)] == [maker_of(source.sandbox_id)] * 2
    copies = one_on_each_node(lambda: Sandbox.create(snapshot))
    assert [out(copy, DESCRIBE) for copy in copies.values()] == [wanted] * 3

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda node: copies[node].create_snapshot(f"shared:v{node}"), copies))
    assert sorted(tag.tag for tag in Template.get_tags("shared")) == ["v0", "v1", "v2"]
    assert out(Sandbox.create("shared:v1"), DESCRIBE) == wanted
    assert Sandbox.delete_snapshot(snapshot)
    for router in cluster.pods("router") * 3:
        assert cluster.call(token, "POST", "/v2/sandboxes", {"templateID": snapshot}, via=router)[0] == 404
    assert cluster.call(token, "POST", "/v3/templates", {"name": "base"})[0] == 400


def test_a_secret_changes_on_every_node_at_once(cluster, token):
    made = Secret.create("service", "made-up-one")
    rules = {"localhost:8099": [{"transform": {"headers": {"X-Key": Secret.fill(made)}}}]}
    sandboxes = one_on_each_node(lambda: Sandbox.create(network={"rules": rules})).values()
    Secret.update("service", "made-up-two")
    for sandbox in sandboxes:
        assert "made-up" not in out(sandbox, "curl -sS localhost:8099")
        assert json.loads(subprocess.check_output(["curl", "-sS", "localhost:8099/last"]))["x-key"] == "made-up-two"


def test_mcp_reaches_the_sandboxes_of_all_nodes(cluster, token):
    def tool(name, **arguments):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        kinds = {"Accept": "application/json, text/event-stream", "Content_Type": "application/json"}
        reply = cluster.call(token, "POST", "/mcp", message, **kinds)[1]
        reply = reply if isinstance(reply, dict) else json.loads(reply.rsplit("data: ", 1)[1])
        return reply["result"]["content"][0]["text"]

    names = [tool("create_sandbox").split()[0] for _ in range(6)]
    assert len(set(map(maker_of, names))) > 1
    assert sorted(tool("list_sandboxes").split()[::2]) == sorted(names)
    tool("write_file", sandbox=names[0], path="note", content="from the first")
    snapshot = tool("snapshot", sandbox=names[0]).split()[0]
    other = next(name for name in names if maker_of(name) != maker_of(names[0]))
    tool("rollback", sandbox=other, snapshot=snapshot)
    assert "from the first" in tool("run_command", sandbox=other, command="cat note")
    assert "was not found" in tool("run_command", sandbox="s" + "0" * 34, command="true")
