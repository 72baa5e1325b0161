"""A command for WASI 0.2 that does what its first argument says, or asks that host for a page."""

import os
import sys

from wit_world import exports
from wit_world.imports import environment, outgoing_handler
from wit_world.imports import wasi_http_types as types


def work(argument, variables):
    with open("result", "w") as result, open("data/words") as words:
        result.write(f"{os.listdir('data')} {words.read()} {os.path.exists('.env')}")
    print(argument, variables["NAME"], input())


def get(host, key):
    request = types.OutgoingRequest(types.Fields.from_list([("authorization", f"Bearer {key}".encode())]))
    request.set_authority(host)
    request.set_path_with_query("/")
    pending = outgoing_handler.handle(request, None)
    pending.subscribe().block()
    outcome = pending.get().value.value
    if not isinstance(outcome, types.IncomingResponse):
        sys.exit(repr(outcome))
    body = outcome.consume()
    with body.stream() as stream:
        print(stream.blocking_read(100).decode())


class Run(exports.Run):
    def run(self):
        arguments, variables = environment.get_arguments(), dict(environment.get_environment())
        while arguments[1] == "spin":
            pass
        if arguments[1] == "work":
            work(arguments[2], variables)
        else:
            get(arguments[1], variables.get("KEY", ""))
