import hashlib
import json
import os
import tempfile
import uuid
from pathlib import Path

import pytest
from cluster import Cluster, eventually
from e2b import Sandbox


@pytest.fixture(scope="session")
def whole():
    directory = Path(tempfile.mkdtemp(prefix="gabion-cluster-", dir=os.environ["GABION_TEST_SCRATCH"]))
    directory.chmod(0o755)
    cluster = Cluster(directory)
    try:
        with cluster:
            yield cluster
    finally:
        print(*[line for line in cluster.troubles() if '"level":"info"' not in line][-60:], sep="\n")


@pytest.fixture
def cluster(whole):
    whole.settle()
    eventually(lambda: not any(whole.metrics(router)["gabion_cluster_sandboxes"] for router in whole.pods("router")))
    return whole


@pytest.fixture
def key():
    return "k" + uuid.uuid4().hex[:8]


@pytest.fixture
def token(cluster, key, monkeypatch):
    """Of a new key, which the SDK then uses. All that it owns goes afterwards."""
    token = cluster.keys("create", key)
    for name, value in cluster.variables(token).items():
        monkeypatch.setenv(name, value)
    yield token
    cluster.keys("rm", "--force", key, check=False)


def maker_of(sandbox_id):
    """The ordinal of the node that made it."""
    tags = [hashlib.sha256(f"gabion-node-{ordinal}".encode()).hexdigest()[:10] for ordinal in range(6)]
    return tags.index(sandbox_id[1:11])


def one_on_each_node(create, name=lambda sandbox: sandbox.sandbox_id):
    """By ordinal. Others may have been made too."""
    made = {}
    while len(made) < 3:
        sandbox = create()
        made[maker_of(name(sandbox))] = sandbox
    return made


def on_node(cluster, ordinal):
    """The sandboxes that its own command line lists."""
    return {known["name"] for known in json.loads(cluster.node(ordinal).execute("gabion", "ls", "--all", "--json"))}


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def listed(**options):
    pages, found = Sandbox.list(**options), []
    while pages.has_next:
        found += pages.next_items()
    return found
