"""Runs a command against a real `gabion serve`, with the variables of `gabion env`.

    unshare --mount --net python3 harness.py STATE MODE [--as USER] -- COMMAND...

It must have its own namespaces. In them it answers for the server's domain, as systemd-resolved would, and gives
sandboxes one place to reach: a stand-in on the loopback that echoes each request.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UPSTREAM = 8099


class Echo(BaseHTTPRequestHandler):
    seen = []

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps(self.seen[-1] if self.path == "/last" else headers).encode()
        self.seen.append(headers)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def resolve(resolver, domain, address):
    while True:
        question, asker = resolver.recvfrom(512)
        end = question.index(b"\0", 12) + 5
        is_known = question[: end - 5].endswith(
            b"".join(bytes([len(label)]) + label.encode() for label in domain.split("."))
        )
        is_answered = is_known and question[end - 4 : end - 2] == b"\0\1"
        head = question[:2] + bytes([0x85, 0x80 if is_known else 0x83, 0, 1, 0, is_answered, 0, 0, 0, 0])
        answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if is_answered else b""
        resolver.sendto(head + question[12:end] + answer, asker)


def isolate(home, domain="gabion.localhost", address="127.0.0.1"):
    if [name for _, name in socket.if_nameindex() if name != "lo" and name.startswith(("e", "w"))]:
        sys.exit("this must run in a network namespace of its own")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with open(f"{home}/resolv.conf", "w") as file:
        file.write("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", file.name, "/etc/resolv.conf"], check=True)
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    threading.Thread(target=resolve, args=[resolver, domain, address], daemon=True).start()
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", UPSTREAM), Echo).serve_forever, daemon=True).start()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("state")
    parser.add_argument("mode")
    parser.add_argument("--as", dest="user")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    gabion = os.environ["GABION_TEST_BINARY"]
    with tempfile.TemporaryDirectory(prefix="gabion-e2b-") as home:
        isolate(home)
        prefix = []
        if arguments.user:
            shutil.chown(home, arguments.user)
            prefix = ["setpriv", "--reuid", arguments.user, "--regid", arguments.user, "--init-groups"]
        environment = {
            "HOME": home,
            "GABION_HOME": arguments.state,
            "PATH": os.environ["PATH"],
            "GABION": " ".join([*prefix, gabion]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "GABION_TEST_TIER": os.environ.get("GABION_TEST_TIER", "process"),
        }

        def run(*words, **options):
            return subprocess.run([*prefix, gabion, *words], env=environment, cwd=home, check=True, **options)

        with open(f"{home}/serve.log", "w+") as log:
            serve = [
                *prefix,
                gabion,
                "serve",
                "--host-port",
                str(UPSTREAM),
                "--isolation",
                environment["GABION_TEST_TIER"],
            ]
            server = subprocess.Popen(serve, env=environment, cwd=home, stderr=log)
            try:
                environment |= json.loads(run("env", "--json", "--mode", arguments.mode, stdout=subprocess.PIPE).stdout)
                status = subprocess.run(arguments.command, env=environment).returncode
            finally:
                server.terminate()
                server.wait()
                run("keys", "rm", "--force", "default", stderr=subprocess.DEVNULL)
                log.seek(0)
                sys.stderr.writelines(line for line in log if '"level":"info"' not in line)
        sys.exit(status or server.returncode)


if __name__ == "__main__":
    main()
