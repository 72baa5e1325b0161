import json
import urllib.request

import e2b
import httpx
import pytest
from conftest import eventually, everything, out
from websockets.sync.client import connect

UPSTREAM = "localhost:8099"
FETCH = f"curl -sS {UPSTREAM}"
# It answers with the Host that it was sent, and turns a WebSocket's first short message back.
SERVER = r"""
import base64, hashlib, http.server, ssl, sys
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            accept = base64.b64encode(hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest())
            self.wfile.write(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept)
            head = self.rfile.read(6)
            text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.close_connection = True
            return self.wfile.write(bytes([0x81, len(text)]) + text[::-1] + b"\x88\0")
        body = self.headers["Host"].encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
if sys.argv[3:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[3])
    server.socket = context.wrap_socket(server.socket, server_side=True)
open(f"/tmp/up-{sys.argv[2]}", "w")
server.serve_forever()
"""


def serve(sandbox, address, port, certificate=""):
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run(f"python server.py {address} {port} {certificate}", background=True, timeout=0)
    eventually(lambda: sandbox.files.exists(f"/tmp/up-{port}"))
    return sandbox.get_host(port)


def last_upstream_saw():
    return json.load(urllib.request.urlopen(f"http://{UPSTREAM}/last"))


def test_a_port_takes_both_schemes_and_websockets(sandbox):
    host = serve(sandbox, "127.0.0.1", 3000)
    for secure in ["", "s"]:
        assert httpx.get(f"http{secure}://{host}", headers={"Origin": "http://page.test"}).text == host
        with connect(f"ws{secure}://{host}") as socket:
            socket.send("hello")
            assert socket.recv() == "olleh"
    closed = httpx.get(f"https://{sandbox.get_host(3001)}")
    assert closed.status_code == 502 and "port is not open" in closed.text


def test_private_ports_need_the_token_and_a_host_can_be_masked(sdk):
    sandbox = sdk.Sandbox.create(network={"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"})
    url = f"https://{serve(sandbox, '0.0.0.0', 3000)}"
    assert httpx.get(url).status_code == 403
    assert httpx.get(url, headers={"E2B-Traffic-Access-Token": sandbox.traffic_access_token}).text == "app.test:3000"


@pytest.mark.newest
def test_ports_can_speak_tls_or_stay_on_the_loopback(sdk):
    sandbox = sdk.Sandbox.create(network={"https_ports": [3443], "expose_localhost_ports": False})
    out(
        sandbox,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout k -out c; "
        "cat k c > tls.pem",
    )
    assert httpx.get(f"https://{serve(sandbox, '0.0.0.0', 3443, 'tls.pem')}").status_code == 200
    assert httpx.get(f"https://{serve(sandbox, '127.0.0.1', 3000)}").status_code == 502


def test_egress_stays_within_the_operators_rules_and_the_first_refusal_says_how(sdk, sandbox):
    assert "user-agent" in out(sandbox, FETCH)
    first, second = (sandbox.commands.run("curl -s blocked.test || true").stderr for _ in range(2))
    assert "gabion serve --allow blocked.test" in first and second == ""
    with pytest.raises(e2b.SandboxException, match="gabion serve --allow blocked.test"):
        sdk.Sandbox.create(network={"allow_out": ["blocked.test"], "deny_out": [e2b.ALL_TRAFFIC]})


def test_a_client_narrows_its_network_live(sdk):
    sandbox = sdk.Sandbox.create(allow_internet_access=False)
    for change, is_reached in [
        (None, False),
        ({}, True),
        ({"deny_out": ["127.0.0.0/8"]}, False),
        ({"allow_out": ["127.0.0.1"], "deny_out": [e2b.ALL_TRAFFIC]}, True),
    ]:
        change is None or sandbox.update_network(change)
        assert bool(out(sandbox, f"{FETCH} || true")) == is_reached, change
    assert sandbox.get_info().network["allow_out"] == ["127.0.0.1"]


def test_rules_add_headers(sandbox):
    sandbox.update_network({"rules": {UPSTREAM: [{"transform": {"headers": {"X-Team": "red"}}}]}})
    assert json.loads(out(sandbox, f"{FETCH} -H 'X-Team: blue'"))["x-team"] == "red"


@pytest.mark.newest
def test_a_secret_reaches_its_host_and_never_the_sandbox(sdk, name):
    secrets = sdk.Secret
    made = secrets.create(name, "made-up-value-one", metadata={"for": "test"}, randomized_placeholder=sdk.is_async)
    assert secrets.exists(name) and secrets.get_info(made.secret_id).metadata == {"for": "test"}
    assert name in [known.name for known in everything(secrets.list(limit=1))]
    rules = {UPSTREAM: [{"transform": {"headers": {"Authorization": f"Bearer {secrets.fill(made)}"}}}]}
    sandbox = sdk.Sandbox.create(network={"rules": rules})
    assert "made-up-value" not in out(sandbox, f"{FETCH}; env") + str(sandbox.get_info())
    assert last_upstream_saw()["authorization"] == "Bearer made-up-value-one"
    assert secrets.update(name, "made-up-value-two").version == 2
    assert "made-up-value" not in out(sandbox, FETCH)
    assert last_upstream_saw()["authorization"] == "Bearer made-up-value-two"
    assert secrets.destroy(name) and not secrets.destroy(name)
    assert "authorization" not in json.loads(out(sandbox, FETCH))
    with pytest.raises(e2b.SandboxException, match="does not have"):
        sdk.Sandbox.create(network={"rules": rules})
