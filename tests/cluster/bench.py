"""What a router adds to a create and a first command, and what a request costs it as the fleet grows.

GABION_TEST_SIMULATOR is the router's example `simulated_nodes`.
"""

import base64
import http.client
import json
import os
import resource
import statistics
import struct
import subprocess
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import Cluster, eventually
from kubelet import HUB

ROUNDS, EACH = 15, 10
FLEETS = [10, 100, 1000]
SANDBOXES = 100_000
CLIENTS = 8


class Client:
    def __init__(self, address, port, token):
        self.connection, self.token = http.client.HTTPConnection(address, port), token

    def call(self, method, path, body=None, **headers):
        self.connection.request(method, path, body, headers or {"X-API-Key": self.token})
        reply = self.connection.getresponse()
        content = reply.read()
        assert reply.status < 300, content
        return content

    def create(self):
        """With an idempotency key, as the Python SDK does."""
        headers = {"X-API-Key": self.token, "Idempotency-Key": uuid.uuid4().hex}
        return json.loads(self.call("POST", "/v2/sandboxes", b'{"templateID": "base"}', **headers))

    def run(self, sandbox):
        message = b'{"process": {"cmd": "/bin/true"}}'
        headers = {"Content-Type": "application/connect+json", "E2b-Sandbox-Id": sandbox["sandboxID"]}
        headers["X-Access-Token"] = sandbox.get("envdAccessToken", "")
        return self.call("POST", "/process.Process/Start", struct.pack(">BI", 0, len(message)) + message, **headers)


def compare_with_direct(cluster):
    """The direct server is a plain `gabion serve` in a node's own pod, so it has the same walls and the same disk."""
    node, state = cluster.node(0), ["env", "GABION_HOME=/var/lib/gabion/direct", "gabion"]
    token = node.execute(*state, "keys", "create", "direct").strip()
    serve = ["serve", "--listen=0.0.0.0:7000", "--soft-limits", "--memory=2g", "--disk=10g", "--host-port=8099"]
    with (cluster.directory / "direct.log").open("w") as log:
        subprocess.Popen([*node.runc, "exec", node.id, *state, *serve], stderr=log)
    node.execute(*state, "env")
    clients = {
        "direct": Client(node.address, 7000, token),
        "through a router": Client(cluster.pods("router")[0].address, 7420, cluster.keys("create", "bench")),
    }
    times = {name: [] for name in clients}
    for _ in range(ROUNDS):
        for name, client in clients.items():
            for _ in range(EACH):
                began = time.perf_counter()
                sandbox = client.create()
                assert b'"exited":true' in client.run(sandbox)
                times[name].append(time.perf_counter() - began)
                client.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
    print("\nCreate and first command: the median, and its ratio to direct")
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, median in medians.items():
        print(f"  {name:18} {median * 1000:6.2f} ms  {median / medians['direct']:.2f}")


class Fleet:
    """Two real routers, whose pods are objects in a namespace of their own, and whose nodes are one simulator."""

    def __init__(self, cluster, count):
        self.cluster, self.count, namespace = cluster, count, f"fleet-{count}"
        self.ports, self.made = [8000 + 10 * FLEETS.index(count) + step for step in range(5)], []
        cluster.kubectl("create", "namespace", namespace)
        cluster.run("kubectl", "-n", namespace, "create", "configmap", "gabion-nodes")
        self.token = cluster.keys("-n", namespace, "create", "bench", f"--max-sandboxes={2 * SANDBOXES}")
        eventually(lambda: cluster.api.get(f"/api/v1/namespaces/{namespace}/serviceaccounts/default"))

        def add(number):
            labels = {"app.kubernetes.io/name": "gabion", "app.kubernetes.io/component": "node"}
            spec = {"nodeName": "elsewhere", "containers": [{"name": "node", "image": "none"}]}
            path = f"/api/v1/namespaces/{namespace}/pods"
            cluster.api.send("POST", path, {"metadata": {"name": f"node-{number}", "labels": labels}, "spec": spec})
            cluster.api.send(
                "PATCH",
                f"{path}/node-{number}/status",
                {"status": {"podIP": f"127.1.{number // 250}.{1 + number % 250}"}},
            )

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add, range(count)))
        self.processes = [self.start(os.environ["GABION_TEST_SIMULATOR"], "node", str(self.ports[4]))]
        for own in [self.ports[:2], self.ports[2:4]]:
            flags = [f"--listen={HUB}:{own[0]}", f"--cluster-listen={HUB}:{own[1]}", f"--node-port={self.ports[4]}"]
            self.processes.append(
                self.start(cluster.router, "serve", "-n", namespace, "--cluster-certs=router", *flags)
            )
        eventually(self.is_up)

    def start(self, *words):
        return subprocess.Popen(
            words, cwd=self.cluster.directory, env=self.cluster.environment, stderr=subprocess.DEVNULL
        )

    def client(self, number):
        return Client(HUB, self.ports[2 * (number % 2)], self.token)

    def is_up(self):
        try:
            return all(
                f'"open"}} {self.count}\n'.encode() in self.client(number).call("GET", "/metrics")
                for number in range(2)
            )
        except OSError:
            return False

    def cpu(self):
        """Of both routers, in seconds."""
        threads = (thread for router in self.processes[1:] for thread in Path(f"/proc/{router.pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def cost(self, count, work):
        """The routers' CPU time for each of `count` requests, in microseconds, less that of their heartbeats."""

        def share(number):
            client = self.client(number)
            return [work(client, turn) for turn in range(number, count, CLIENTS)]

        before, began = self.cpu(), time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            results = [result for part in pool.map(share, range(CLIENTS)) for result in part]
        return (self.cpu() - before - self.idle * (time.monotonic() - began)) / count * 1e6, results

    def measure(self):
        time.sleep(2)
        before = self.cpu()
        time.sleep(5)
        self.idle, creates, commands = (self.cpu() - before) / 5, [], []
        for _ in range(10):
            cost, made = self.cost(SANDBOXES // 10, lambda client, _: client.create())
            creates.append(cost), self.made.extend(made)
            commands.append(self.cost(5000, lambda client, turn, made=made: client.run(made[turn]))[0])
        client, lists = self.client(0), []
        for _ in range(5):
            began = time.perf_counter()
            client.call("GET", "/v2/sandboxes")
            lists.append(time.perf_counter() - began)
        counts = Counter(sandbox["sandboxID"][1:11] for sandbox in self.made)
        assert len(counts) == self.count
        memory = int(Path(f"/proc/{self.processes[1].pid}/statm").read_text().split()[1]) * resource.getpagesize() >> 20
        figures = [
            f"{statistics.median(creates):.0f} us",
            f"{statistics.median(commands):.0f} us",
            f"{self.idle / 2:.1%}",
            f"{memory} MiB",
        ]
        figures += [f"{statistics.median(lists) * 1000:.0f} ms", f"{min(counts.values())} to {max(counts.values())}"]
        print(f"  {self.count:5}", *(f"{figure:>14}" for figure in figures), flush=True)
        for process in self.processes:
            process.kill()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with Cluster(Path(os.environ["GABION_TEST_SCRATCH"])) as cluster:
        compare_with_direct(cluster)
        for role in ["node", "router"]:
            (cluster.directory / role).mkdir()
            for name, data in cluster.api.get(f"/api/v1/namespaces/gabion/secrets/gabion-{role}-tls")["data"].items():
                (cluster.directory / role / name).write_bytes(base64.b64decode(data))
        print(f"\nTwo routers place {SANDBOXES} sandboxes on simulated nodes")
        print(
            "  nodes",
            *(
                f"{name:>14}"
                for name in ["CPU, create", "CPU, command", "idle, of a core", "memory", "a list", "on each node"]
            ),
        )
        for count in FLEETS:
            Fleet(cluster, count).measure()


main()
