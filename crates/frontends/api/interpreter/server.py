"""Answers the E2B code interpreter's calls inside a sandbox, with Jupyter kernels.

Run with no arguments, it returns once a server listens, and leaves that running. The host checks the tokens.
"""

import errno
import json
import os
import select
import socket
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernels import Context, Contexts

PORT = 49999
LARGEST_BODY = 32 << 20
LOG = "/tmp/.gabion-interpreter.log"


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    contexts: "Contexts"

    def log_message(self, *_: Any) -> None:
        pass

    def read_body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(min(int(self.headers.get("Content-Length", 0)), LARGEST_BODY + 1))
        body = b""
        while len(body) <= LARGEST_BODY and (length := int(self.rfile.readline().split(b";")[0], 16)):
            body += self.rfile.read(min(length, LARGEST_BODY + 1))
            self.rfile.readline()
        self.rfile.readline()
        return body

    def fields(self, **types: type) -> dict[str, Any]:
        body = self.read_body()
        if len(body) > LARGEST_BODY:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the body is over 32 MiB")
        given = json.loads(body or "{}")
        if not isinstance(given, dict):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the body must be an object")
        fields = {name: value for name, value in given.items() if value is not None}
        for name, value in fields.items():
            if name not in types or not isinstance(value, types[name]):
                raise Refusal(HTTPStatus.BAD_REQUEST, f"Gabion does not support the field `{name}`, or not that value")
        return fields

    def reply(self, status: HTTPStatus, kind: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def has_client_gone(self) -> bool:
        is_readable = bool(select.select([self.connection], [], [], 0)[0])
        try:
            return is_readable and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    def context(self, name: str) -> "Context":
        found = self.contexts.find(name)
        if found is None:
            raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {name}")
        return found

    def execute(self) -> None:
        asked = self.fields(code=str, context_id=str, language=str, env_vars=dict)
        if "code" not in asked or ("context_id" in asked and "language" in asked):
            raise Refusal(HTTPStatus.BAD_REQUEST, "give `code`, and at most one of `context_id` and `language`")
        variables = asked.get("env_vars", {})
        if not all(name.isidentifier() and isinstance(value, str) for name, value in variables.items()):
            raise Refusal(HTTPStatus.BAD_REQUEST, "`env_vars` must have the names of variables, each with a string")
        if "context_id" in asked:
            context = self.context(asked["context_id"])
        else:
            context = self.contexts.usual(asked.get("language", "python"))
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        context.run(asked["code"], variables, self.send_line, self.has_client_gone)
        self.send_line({"type": "end_of_execution"})
        self.wfile.write(b"0\r\n\r\n")

    def send_line(self, output: dict[str, Any]) -> None:
        line = json.dumps(output, default=str).encode() + b"\n"
        try:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        except OSError:
            # `has_client_gone` says so too, and the code is then interrupted.
            pass

    def route(self) -> Any:
        match [self.command, *self.path.strip("/").split("/")]:
            case ["POST", "contexts"]:
                asked = self.fields(language=str, cwd=str)
                return self.contexts.create(asked.get("language", "python"), asked.get("cwd")).describe()
            case ["GET", "contexts"]:
                return self.contexts.describe()
            case ["DELETE", "contexts", name]:
                self.contexts.remove(self.context(name))
            case ["POST", "contexts", name, "restart"]:
                self.context(name).restart()
            case ["GET", "health"]:
                pass
            case _:
                raise Refusal(HTTPStatus.NOT_IMPLEMENTED, f"Gabion does not support {self.command} {self.path}")
        return {}

    def answer(self) -> None:
        self.close_connection = True
        try:
            if (self.command, self.path) == ("POST", "/execute"):
                self.execute()
            else:
                self.reply(HTTPStatus.OK, "application/json", json.dumps(self.route()))
        except Refusal as refusal:
            self.reply(refusal.status, "text/plain; charset=utf-8", str(refusal))
        except ValueError as error:
            self.reply(HTTPStatus.BAD_REQUEST, "text/plain; charset=utf-8", str(error))
        except RuntimeError as error:
            self.reply(HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain; charset=utf-8", f"{error}; see {LOG}")
        except ConnectionError:
            pass

    do_GET = do_POST = do_DELETE = do_PUT = answer


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def check() -> None:
    """Runs each kernel once, which also fills the caches that would slow its first use."""
    from kernels import Contexts

    contexts = Contexts()
    for language, code in [
        ("python", "import pandas, e2b_charts, matplotlib.pyplot; print(6 * 7)"),
        ("javascript", "console.log(6 * 7)"),
        ("bash", "echo $((6 * 7))"),
    ]:
        outputs: list[dict[str, Any]] = []
        context = contexts.usual(language)
        context.run(code, {}, outputs.append, lambda: False)
        contexts.remove(context)
        if not any(output.get("text", "").strip() == "42" for output in outputs):
            sys.exit(f"the kernel for {language} does not work: {outputs}")
        print(f"the kernel for {language} works", flush=True)


def serve() -> None:
    try:
        server = Server(("127.0.0.1", PORT), Handler)
    except OSError as error:
        # Another call was quicker.
        sys.exit(0 if error.errno == errno.EADDRINUSE else str(error))
    from kernels import Contexts

    Handler.contexts = Contexts()
    if os.fork():
        os._exit(0)
    os.setsid()
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    server.serve_forever()


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else serve()
