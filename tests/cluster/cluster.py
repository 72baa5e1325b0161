"""A real Kubernetes control plane and registry, with the shipped manifests applied. It needs namespaces of its own."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import ThreadingHTTPServer
from pathlib import Path

from kubelet import HUB, MACHINE, Kubelet, in_network_of, make_image, overlay, run

TOP = Path(__file__).resolve().parents[2]
sys.path.append(str(TOP / "tests/e2b"))
import harness  # noqa: E402

SERVICE, DOMAIN, REGISTRY = "10.96.0.10", "gabion.test", "registry.test:5000"
PASSWORD = "made-up-password"
CONTROLLERS = "statefulset deployment replicaset serviceaccount root-ca-cert-publisher endpointslice disruption"
CONTROLLERS += " horizontalpodautoscaling persistentvolume-binder garbagecollector"
OVERLAY = f"""
resources: [base]
namespace: gabion
configMapGenerator:
  - name: gabion-settings
    behavior: merge
    literals: ["DOMAIN={DOMAIN}:7420", "REPOSITORY={REGISTRY}/gabion", MAX_SANDBOXES=24]
patches:
  - target: {{ kind: Service }}
    patch: |
      - {{ op: add, path: /spec/clusterIP, value: {SERVICE} }}
  - target: {{ kind: StatefulSet }}
    patch: |
      - {{ op: add, path: /spec/template/spec/containers/0/args/-, value: --drain-timeout=4s }}
      - {{ op: add, path: /spec/template/spec/containers/0/args/-, value: --host-port={harness.UPSTREAM} }}
"""
CUTS = """table ip test {
  set cut { type ipv4_addr; }
  chain in { type filter hook prerouting priority raw; ip saddr @cut drop; }
  chain out { type filter hook postrouting priority filter; ip daddr @cut drop; }
}"""


def eventually(condition, patience=90):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.1)
    return value


class Api:
    def __init__(self, authority):
        self.context = ssl.create_default_context(cafile=authority)

    def send(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer made-up-admin", "Content-Type": kind}
        request = urllib.request.Request(
            f"https://{HUB}:6443{path}", body and json.dumps(body).encode(), headers, method=method
        )
        with urllib.request.urlopen(request, context=self.context, timeout=10) as reply:
            return json.load(reply)

    def get(self, path):
        try:
            return self.send("GET", path)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise


class Cluster:
    def __init__(self, directory):
        self.directory, self.daemons, self.kubelet = directory, {}, None
        self.router = os.environ["GABION_TEST_ROUTER"]
        self.environment = {
            "HOME": str(directory),
            "PATH": os.environ["PATH"],
            "KUBECONFIG": str(directory / "kubeconfig"),
        }

    def start(self, name, *words):
        with (self.directory / f"{name}.log").open("a") as log:
            words = [name, *words] if words else self.daemons[name].args
            self.daemons[name] = subprocess.Popen(
                words, cwd=self.directory, env=self.environment, stdout=log, stderr=log
            )

    def stop(self, name):
        self.daemons[name].kill()
        self.daemons[name].wait()

    def run(self, *words, check=True, **options):
        done = subprocess.run(
            words, cwd=self.directory, env=self.environment, text=True, capture_output=True, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip() if check else done

    def kubectl(self, *words, **options):
        return self.run("kubectl", "-n", "gabion", *words, **options)

    def keys(self, *words, **options):
        return self.run(self.router, "keys", *words, **options)

    def certify(self, name, subject):
        make = "openssl req -x509 -newkey rsa:2048 -nodes"
        self.run(*f"{make} -subj /CN={name}-ca -keyout ca.key -out {name}-ca.crt".split())
        leaf = f"-addext subjectAltName={subject} -addext basicConstraints=CA:false -CA {name}-ca.crt -CAkey ca.key"
        self.run(*f"{make} -subj /CN={name} {leaf} -keyout {name}.key -out {name}.crt".split())

    def wait_for_api(self):
        eventually(lambda: self.run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0)

    def start_control_plane(self):
        self.certify("api", f"IP:{HUB}")
        (self.directory / "tokens.csv").write_text("made-up-admin,admin,admin,system:masters\n")
        self.kubectl(
            "config", "set-cluster", "test", f"--server=https://{HUB}:6443", "--certificate-authority=api-ca.crt"
        )
        self.kubectl("config", "set-credentials", "admin", "--token=made-up-admin")
        self.run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=admin")
        self.kubectl("config", "use-context", "test")
        self.start("etcd", "--data-dir=/run/etcd")
        flags = f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={HUB} --advertise-address={HUB}
            --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-account-key-file=api.key --service-account-signing-key-file=api.key
            --service-account-issuer=https://{HUB} --service-cluster-ip-range=10.96.0.0/24"""
        self.start("kube-apiserver", *flags.split())
        self.wait_for_api()
        self.api, own = (
            Api(self.directory / "api-ca.crt"),
            ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"],
        )
        controllers = f"--controllers={CONTROLLERS.replace(' ', ',')}"
        self.start(
            "kube-controller-manager", *own, controllers, "--root-ca-file=api-ca.crt", "--pvclaimbinder-sync-period=1s"
        )
        self.start("kube-scheduler", *own)

    def start_registry(self):
        self.certify("registry", "DNS:registry.test")
        self.run("htpasswd", "-Bbc", "-C4", "htpasswd", "nodes", PASSWORD)
        settings = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": "registry"}, "delete": {"enabled": True}},
            "http": {"addr": f"{HUB}:5000", "tls": {"certificate": "registry.crt", "key": "registry.key"}},
            "auth": {"htpasswd": {"realm": "test", "path": "htpasswd"}},
        }
        (self.directory / "registry.yml").write_text(json.dumps(settings))
        self.start("docker-registry", "serve", "registry.yml")

    def on_start(self, pod):
        """A sandbox's one place to reach is on its node's loopback."""
        upstream = in_network_of(pod.pid, lambda: ThreadingHTTPServer(("127.0.0.1", harness.UPSTREAM), harness.Echo))
        threading.Thread(target=upstream.serve_forever, daemon=True).start()

    def __enter__(self):
        harness.isolate(self.directory, DOMAIN, SERVICE)
        network = f"link add hub type veth peer name end\nlink set hub up\nlink set end up\naddr add {HUB}/32 dev hub\n"
        run("ip", "-b", "-", input=network + "route add 10.96.0.0/24 dev hub\n", text=True)
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        run("nft", "-f", "-", input=CUTS, text=True)
        try:
            self.deploy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def deploy(self):
        self.start_control_plane()
        self.start_registry()
        self.certify("public", f"DNS:*.{DOMAIN}")
        binaries = [os.environ["GABION_TEST_BINARY"], self.router]
        # The files of an image that the Dockerfile has built can be tried too.
        if built := os.environ.get("GABION_TEST_ROOTFS"):
            image = overlay(built, self.directory / "image")
        else:
            image = make_image(self.directory, TOP / "deploy/furnish-image", binaries)
        (image / f"etc/docker/certs.d/{REGISTRY}").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.directory / "registry-ca.crt", image / f"etc/docker/certs.d/{REGISTRY}/ca.crt")
        self.kubelet = Kubelet(self.api, self.directory / "kubelet", image, self.on_start)
        self.kubelet.hosts.write_text(f"127.0.0.1 localhost\n{SERVICE} gabion\n{HUB} registry.test\n")
        self.kubelet.thread.start()
        # Without these it would set sysctls of the whole host.
        untouched = (
            "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
        )
        flags = (
            f"--kubeconfig=kubeconfig --proxy-mode=nftables --hostname-override={MACHINE} --oom-score-adj=0 {untouched}"
        )
        self.start("kube-proxy", *flags.split())
        shutil.copytree(TOP / "deploy", self.directory / "base")
        (self.directory / "kustomization.yaml").write_text(OVERLAY)
        self.kubectl("apply", "--warnings-as-errors", "-k", ".")
        login = [f"--docker-server={REGISTRY}", "--docker-username=nodes", f"--docker-password={PASSWORD}"]
        self.kubectl("create", "secret", "docker-registry", "gabion-registry", *login)
        self.kubectl("create", "secret", "tls", "gabion-tls", "--cert=public.crt", "--key=public.key")
        self.watcher = self.keys("create", "watcher")
        self.run(self.router, "init")
        self.settle()

    def __exit__(self, *_):
        if self.kubelet:
            self.kubelet.stop()
        for name in self.daemons:
            self.stop(name)

    def node(self, ordinal):
        return self.kubelet.pods[f"gabion-node-{ordinal}"]

    def pods(self, kind):
        return [pod for name, pod in sorted(self.kubelet.pods.items()) if name.startswith(f"gabion-{kind}-")]

    def call(self, token, method, path, body=None, via=None, **headers):
        """Returns the status, the body and the headers."""
        headers = {"X-API-Key": token, **{name.replace("_", "-"): value for name, value in headers.items()}}
        url = f"http://{via.address if via else SERVICE}:7420{path}"
        request = urllib.request.Request(
            url, None if body is None else json.dumps(body).encode(), headers, method=method
        )
        try:
            reply = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            text = reply.read().decode()
            return (
                reply.status,
                json.loads(text) if text and reply.headers.get_content_type() == "application/json" else text,
                reply.headers,
            )

    def metrics(self, router):
        lines = self.call(self.watcher, "GET", "/metrics", via=router)[1].splitlines()
        return {line.rsplit(" ", 1)[0]: float(line.rsplit(" ", 1)[1]) for line in lines if line[0] != "#"}

    def settle(self, nodes=3):
        """Until both routers see that many open nodes, and the Service leads to them."""

        def is_settled():
            routers = self.pods("router")
            try:
                seen = [self.metrics(router) for router in routers if router.is_ready]
                is_whole = [
                    one['gabion_cluster_nodes{state="open"}'] * one["gabion_cluster_api_up"] for one in seen
                ] == [nodes] * 2
                rules = self.run("nft", "list", "table", "ip", "kube-proxy") if is_whole else ""
                return is_whole and all(f"{router.address}:7420" in rules for router in routers)
            except OSError:
                return False

        eventually(is_settled)

    def variables(self, token, mode="plain"):
        """For E2B's clients."""
        urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], f"http://{SERVICE}:7420")
        trusted = dict.fromkeys(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"], str(self.directory / "public-ca.crt"))
        return {"E2B_DOMAIN": f"{DOMAIN}:7420", "E2B_API_KEY": token, **trusted, **(urls if mode == "plain" else {})}

    def troubles(self):
        logs = sorted((self.directory / "kubelet").glob("*.log"))
        lines = (f"{log.stem}: {line}" for log in logs for line in log.read_text().splitlines())
        return [line for line in lines if '"event":"request"' not in line or '"level":"info"' not in line]
