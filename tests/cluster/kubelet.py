"""Stands in for the kubelet, which sets sysctls of the whole host and so cannot run in a test.

It runs each pod that the scheduler binds with runc, as its spec says: ids, user namespace, idmapped volumes,
capabilities, masked paths, memory limit, probes and grace period. It applies no seccomp or AppArmor profile, and no
NetworkPolicy.
"""

import base64
import ctypes
import itertools
import json
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import threading
import time
import traceback
import urllib.request
from datetime import UTC, datetime

MACHINE = "machine"
HUB = "10.77.0.1"
IDS_PER_POD = 65536
MASKED = ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"]
READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]
libc = ctypes.CDLL(None, use_errno=True)
numbers = itertools.count(2)


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, **options)


def call(number, *arguments):
    result = libc.syscall(number, *(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"system call {number}")
    return result


def mount_idmapped(source, target, first):
    open_tree, move_mount, mount_setattr, here = 428, 429, 442, -100
    with subprocess.Popen(["unshare", "-U", "sh", "-c", "echo; cat"], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        for kind in ["uid", "gid"]:
            with open(f"/proc/{holder.pid}/{kind}_map", "w") as file:
                file.write(f"0 {first} {IDS_PER_POD}")
        with open(f"/proc/{holder.pid}/ns/user") as namespace:
            tree = call(open_tree, here, bytes(source), 1 | os.O_CLOEXEC)
            call(mount_setattr, tree, b"", 0x1000, struct.pack("4Q", 0x100000, 0, 0, namespace.fileno()), 32)
            call(move_mount, tree, b"", here, bytes(target), 4)
            os.close(tree)


def in_network_of(pid, work):
    results = []

    def enter():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0
        results.append(work())

    thread = threading.Thread(target=enter)
    thread.start()
    thread.join()
    return results[0]


class Pod:
    def __init__(self, kubelet, pod):
        self.kubelet, self.pod, self.name, number = kubelet, pod, pod["metadata"]["name"], next(numbers)
        self.path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{self.name}"
        self.id, self.link, self.address = f"pod{number}", f"veth{number}", f"10.77.{1 + number // 250}.{number % 250}"
        self.first_id = None if pod["spec"].get("hostUsers", True) else (100 + number) * IDS_PER_POD
        self.directory, self.log = kubelet.directory / self.id, kubelet.directory / f"{self.name}.log"
        self.runc = ["runc", "--root", str(kubelet.directory / "runc")]
        self.pid, self.is_ready, self.kill_at, self.mounted, self.reported = None, False, None, [], None
        self.thread = threading.Thread(target=self.live, daemon=True)
        self.thread.start()

    def end(self, grace):
        self.kill_at = min(self.kill_at or float("inf"), time.monotonic() + grace)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def execute(self, *words, **options):
        return run(*self.runc, "exec", self.id, *words, stdout=subprocess.PIPE, text=True, **options).stdout

    def fetch(self, kind, name):
        return self.kubelet.api.get(self.path.rsplit("/", 2)[0] + f"/{kind}/{name}")

    def files_of(self, source):
        if secret := source.get("secret"):
            found = self.fetch("secrets", secret["secretName"])
            if not found and not secret.get("optional"):
                raise LookupError(secret["secretName"])
            data = {key: base64.b64decode(value) for key, value in (found or {}).get("data", {}).items()}
            paths = {item["key"]: item["path"] for item in secret.get("items", [])}
            return {paths.get(key, key): value for key, value in data.items()}
        if "serviceAccountToken" in source:
            account = self.path.rsplit("/", 2)[0] + f"/serviceaccounts/{self.pod['spec']['serviceAccountName']}"
            return {
                "token": self.kubelet.api.send("POST", f"{account}/token", {"spec": {}})["status"]["token"].encode()
            }
        if "configMap" in source:
            return {
                key: text.encode()
                for key, text in self.fetch("configmaps", source["configMap"]["name"])["data"].items()
            }
        if "downwardAPI" in source:
            return {"namespace": self.pod["metadata"]["namespace"].encode()}
        return {name: data for part in source["projected"]["sources"] for name, data in self.files_of(part).items()}

    def make_volumes(self):
        for volume in self.pod["spec"]["volumes"]:
            target = self.directory / volume["name"]
            target.mkdir(parents=True, exist_ok=True)
            if claim := volume.get("persistentVolumeClaim"):
                name = self.fetch("persistentvolumeclaims", claim["claimName"])["spec"]["volumeName"]
                if target not in self.mounted:
                    mount_idmapped(self.kubelet.directory / name, target, self.first_id or 0)
                    self.mounted.append(target)
            else:
                for name, data in self.files_of(volume).items():
                    (target / name).write_bytes(data)

    def environment_of(self, container):
        found = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        found |= {"KUBERNETES_SERVICE_HOST": HUB, "KUBERNETES_SERVICE_PORT": "6443"}
        for source in container.get("envFrom", []):
            found |= self.fetch("configmaps", source["configMapRef"]["name"])["data"]
        for variable in container.get("env", []):
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "").removeprefix("metadata.")
            found[variable["name"]] = self.pod["metadata"][field] if field else variable["value"]
        return found

    def spec_of(self, container):
        security, variables = container["securityContext"], self.environment_of(container)
        assert security["capabilities"]["drop"] == ["ALL"] and not security.get("privileged")
        capabilities = [f"CAP_{name}" for name in security["capabilities"].get("add", [])]
        words = [
            re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word)
            for word in container["command"] + container.get("args", [])
        ]
        special = [
            ("/proc", "proc", "nosuid noexec nodev"),
            ("/dev", "tmpfs", "nosuid mode=755"),
            ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620"),
            ("/dev/shm", "tmpfs", "nosuid noexec nodev mode=1777"),
            ("/sys", "sysfs", "nosuid noexec nodev ro"),
            ("/sys/fs/cgroup", "cgroup", "nosuid noexec nodev ro"),
        ]
        mounts = [
            {"destination": place, "type": kind, "source": kind, "options": how.split()} for place, kind, how in special
        ]
        binds = [
            (self.directory / one["name"], one["mountPath"], one.get("readOnly")) for one in container["volumeMounts"]
        ]
        for source, place, is_read_only in [*binds, (self.kubelet.hosts, "/etc/hosts", True)]:
            mounts.append(
                {"destination": place, "source": str(source), "options": ["rbind", "ro" if is_read_only else "rw"]}
            )
        namespaces = ["pid", "network", "ipc", "uts", "mount"] + ["user"] * bool(self.first_id)
        linux = {
            "namespaces": [{"type": kind} for kind in namespaces],
            "cgroupsPath": f"{self.kubelet.directory.parent.name}-{self.id}",
        }
        if self.first_id:
            linux["uidMappings"] = linux["gidMappings"] = [
                {"containerID": 0, "hostID": self.first_id, "size": IDS_PER_POD}
            ]
        if security.get("procMount") != "Unmasked":
            linux |= {"maskedPaths": MASKED, "readonlyPaths": READ_ONLY}
        if limit := container["resources"].get("limits", {}).get("memory"):
            linux["resources"] = {"memory": {"limit": int(limit[:-2]) << {"Mi": 20, "Gi": 30}[limit[-2:]]}}
        held = capabilities if security["runAsUser"] == 0 else []
        process = {
            "args": words,
            "env": [f"{name}={value}" for name, value in variables.items()],
            "cwd": "/",
            "user": {"uid": security["runAsUser"], "gid": security["runAsGroup"]},
            "noNewPrivileges": not security["allowPrivilegeEscalation"],
            "capabilities": {"bounding": capabilities, "permitted": held, "effective": held},
        }
        root = {"path": str(self.kubelet.image), "readonly": security["readOnlyRootFilesystem"]}
        for place in [place for _, place, _ in binds]:
            (self.kubelet.image / place.lstrip("/").replace("var/run", "run")).mkdir(parents=True, exist_ok=True)
        return {
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": root,
            "process": process,
            "mounts": mounts,
            "linux": linux,
        }

    def connect(self):
        subprocess.run(["ip", "link", "del", self.link], stderr=subprocess.DEVNULL)
        outside = f"link add {self.link} type veth peer name eth0 netns {self.pid}\naddr add {HUB}/32 dev {self.link}\n"
        run("ip", "-b", "-", input=outside, text=True)
        inside = f"link set eth0 up\naddr add {self.address}/32 dev eth0\n"
        inside += f"route add {HUB} dev eth0\nroute add 10.0.0.0/8 via {HUB}\n"
        run("nsenter", "-t", self.pid, "-n", "ip", "-b", "-", input=inside, text=True)
        run(
            "ip", "-b", "-", input=f"link set {self.link} up\nroute replace {self.address} dev {self.link}\n", text=True
        )

    def cut_off(self, is_cut=True):
        """Packets both ways vanish, with no refusal."""
        run("nft", "add" if is_cut else "delete", "element", "ip", "test", "cut", f"{{ {self.address} }}")

    def probe(self, container):
        probe = container["readinessProbe"]["httpGet"]
        port = next(port["containerPort"] for port in container["ports"] if port["name"] == probe["port"])
        try:
            return urllib.request.urlopen(f"http://{self.address}:{port}{probe['path']}", timeout=2).status == 200
        except OSError:
            return False

    def report(self, is_ready):
        if self.reported != is_ready:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
            status = {
                "phase": "Running",
                "podIP": self.address,
                "podIPs": [{"ip": self.address}],
                "conditions": [ready],
            }
            try:
                self.kubelet.api.send("PATCH", f"{self.path}/status", {"status": status})
                self.reported = is_ready
            except OSError:
                pass
        self.is_ready = is_ready

    def run_container(self, container, spec, is_main):
        (self.directory / "config.json").write_text(json.dumps(spec))
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            if not is_main:
                return run(*self.runc, "run", "-b", self.directory, self.id, **streams)
            run(*self.runc, "create", "-b", self.directory, "--pid-file", self.directory / "pid", self.id, **streams)
        self.pid, has_signalled, probed = int((self.directory / "pid").read_text()), False, 0
        process = os.pidfd_open(self.pid)
        self.connect()
        self.kubelet.on_start(self)
        run(*self.runc, "start", self.id)
        while not select.select([process], [], [], 0.1)[0]:
            if self.kill_at and (not has_signalled or time.monotonic() > self.kill_at):
                signal.pidfd_send_signal(process, signal.SIGKILL if has_signalled else signal.SIGTERM)
                has_signalled = True
            if not self.is_ready or time.monotonic() > probed + container["readinessProbe"]["periodSeconds"]:
                self.report(self.probe(container))
                probed = time.monotonic()
        os.close(process)
        self.report(False)
        run(*self.runc, "delete", "--force", self.id)

    def live(self):
        try:
            while not self.kill_at:
                try:
                    self.make_volumes()
                    break
                except (LookupError, TypeError):
                    time.sleep(0.2)
            for container in self.pod["spec"].get("initContainers", []) * (not self.kill_at):
                self.run_container(container, self.spec_of(container), False)
            (container,) = self.pod["spec"]["containers"]
            spec = self.spec_of(container)
            while not self.kill_at:
                if self.name not in self.kubelet.held:
                    self.run_container(container, spec, True)
                time.sleep(0.2)
        except Exception:
            traceback.print_exc()
        finally:
            subprocess.run([*self.runc, "delete", "--force", self.id], stderr=subprocess.DEVNULL)
            for target in self.mounted:
                run("umount", "--lazy", target)


class Kubelet:
    def __init__(self, api, directory, image, on_start):
        self.api, self.directory, self.image, self.on_start = api, directory, image, on_start
        self.hosts, self.pods, self.is_stopping = directory / "hosts", {}, False
        # The pods of these names are not started again.
        self.held = set()
        room = {"cpu": "1000", "memory": "10Ti", "pods": "100"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        status["addresses"] = [{"type": "InternalIP", "address": HUB}]
        api.send("POST", "/api/v1/nodes", {"metadata": {"name": MACHINE}, "status": status})
        api.send("PATCH", f"/api/v1/nodes/{MACHINE}", {"spec": {"taints": None}})
        for name in [f"volume{number}" for number in range(6)]:
            (directory / name).mkdir(parents=True)
            spec = {
                "capacity": {"storage": "100Gi"},
                "accessModes": ["ReadWriteOnce"],
                "hostPath": {"path": f"/{name}"},
            }
            api.send("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
        self.thread = threading.Thread(target=self.follow, daemon=True)

    def follow(self):
        while not self.is_stopping:
            try:
                self.reconcile(self.api.get(f"/api/v1/pods?fieldSelector=spec.nodeName={MACHINE}")["items"])
            except OSError:
                pass
            time.sleep(0.25)

    def reconcile(self, listed):
        uids = {pod["metadata"]["uid"] for pod in listed}
        for name, own in list(self.pods.items()):
            if own.pod["metadata"]["uid"] not in uids:
                own.end(0)
                own.thread.join()
                del self.pods[name]
        for pod in listed:
            name = pod["metadata"]["name"]
            own = self.pods[name] = self.pods.get(name) or Pod(self, pod)
            if "deletionTimestamp" in pod["metadata"]:
                own.end(pod["metadata"]["deletionGracePeriodSeconds"])
                if not own.thread.is_alive():
                    only = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
                    self.api.send("DELETE", own.path, only)

    def stop(self):
        self.is_stopping = True
        if self.thread.is_alive():
            self.thread.join()
        self.reconcile([])


def overlay(lower, target, scratch=None):
    upper, work = ((scratch or target.parent) / f"{kind}-{target.name}" for kind in ["upper", "work"])
    for directory in [upper, work, target]:
        directory.mkdir(exist_ok=True)
    run("mount", "-t", "overlay", "overlay", "-o", f"lowerdir={lower},upperdir={upper},workdir={work}", target)
    return target


def make_image(directory, furnish, binaries):
    """This machine's own programs, furnished as the Dockerfile's are."""
    root = directory / "image"
    for name in ["dev", "proc", "sys", "run", "tmp", "var", "etc", "usr"]:
        (root / name).mkdir(parents=True)
    for name in ["etc", "usr"]:
        overlay(f"/{name}", root / name, directory)
    for name, target in {
        "var/run": "../run",
        **{name: f"usr/{name}" for name in ["bin", "sbin", "lib", "lib64"]},
    }.items():
        (root / name).symlink_to(target)
    (root / "etc/resolv.conf").unlink()
    (root / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")
    run("sh", furnish, root)
    for binary in binaries:
        shutil.copy(binary, root / "usr/local/bin")
    return root
