"""Contexts: a Jupyter kernel each."""

import json
import os
import queue
import shlex
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from outputs import Output, error, translate

HERE = os.path.dirname(os.path.abspath(__file__))
MOST_CONTEXTS = 64
START_PATIENCE = 60
# After an interrupt. A kernel that is still busy then is started again.
INTERRUPT_PATIENCE = 5
ALIASES = {"js": "javascript", "ts": "typescript", "py": "python", "python3": "python", "sh": "bash"}
DENO = [os.path.join(os.path.dirname(sys.executable), "deno"), "jupyter", "--kernel", "--conn", "{connection_file}"]
PROGRAMS = {
    "python": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--HistoryManager.enabled=False"],
    "javascript": DENO,
    "typescript": DENO,
    "bash": [sys.executable, "-m", "bash_kernel", "-f", "{connection_file}"],
}
LIKE_NODE = "globalThis.require = (await import('node:module')).createRequire(Deno.cwd() + '/'); undefined"
SET_UP = {
    "python": f"__import__('runpy').run_path({HERE + '/gabion_display.py'!r})['install'](get_ipython()); None",
    "javascript": LIKE_NODE,
    "typescript": LIKE_NODE,
    "bash": "export PAGER=cat",
}


def setting(language: str, variables: dict[str, str]) -> tuple[str, str]:
    """The code that sets these variables, and the code that puts back what they were."""
    if language == "bash":
        kept = {name: f"_gabion_{name}" for name in variables}
        return (
            "; ".join(
                f"{kept[name]}=${{{name}+x}}${{{name}-}}; export {name}={shlex.quote(value)}"
                for name, value in variables.items()
            ),
            "; ".join(
                f'if [ -n "${was}" ]; then {name}=${{{was}#x}}; else unset {name}; fi; unset {was}'
                for name, was in kept.items()
            ),
        )
    if language == "python":
        environ = "__import__('os').environ"
        return (
            f"_gabion_was = {{name: {environ}.get(name) for name in {list(variables)!r}}}; "
            f"{environ}.update({variables!r})",
            f"[{environ}.pop(name, None) if value is None else {environ}.update({{name: value}})"
            " for name, value in globals().pop('_gabion_was', {}).items()]; None",
        )
    return (
        f"globalThis._gabionWas = Object.entries({json.dumps(variables)})"
        ".map(([name, value]) => [name, Deno.env.get(name), Deno.env.set(name, value)]); undefined",
        "_gabionWas.forEach(([name, value]) => "
        "value === undefined ? Deno.env.delete(name) : Deno.env.set(name, value))",
    )


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self.turn = threading.Lock()
        self.is_removed = False
        self.start()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def start(self) -> None:
        self.directory = tempfile.TemporaryDirectory(prefix=".gabion-kernel-")
        self.manager = KernelManager(connection_file=os.path.join(self.directory.name, "kernel.json"))
        if PROGRAMS[self.language] is not DENO:
            # Ports can be reached from outside, and would be in the way of the user's own.
            self.manager.transport, self.manager.ip = "ipc", os.path.join(self.directory.name, "socket")
        mode = "message" if PROGRAMS[self.language] is DENO else "signal"
        self.manager._kernel_spec = KernelSpec(argv=PROGRAMS[self.language], interrupt_mode=mode)
        self.manager.start_kernel(cwd=self.cwd, env={"DENO_NO_UPDATE_CHECK": "1", "NO_COLOR": "1", **os.environ})
        self.client = self.manager.blocking_client()
        self.client.start_channels(hb=False)
        try:
            self.client.wait_for_ready(START_PATIENCE)
        except RuntimeError as cause:
            self.stop()
            raise RuntimeError(f"the kernel for {self.language} did not start: {cause}") from cause
        self.quietly(SET_UP[self.language])

    def stop(self) -> None:
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        self.directory.cleanup()

    def kill(self) -> None:
        """Ends the code that has the turn."""
        try:
            self.manager.signal_kernel(9)
        except (RuntimeError, OSError):
            pass

    def restart(self) -> None:
        self.kill()
        with self.turn:
            self.stop()
            self.start()

    def quietly(self, code: str) -> None:
        self.follow(self.client.execute(code, store_history=False, allow_stdin=False), lambda _: None, lambda: False)

    def follow(self, request: str, emit: Callable[[Output], None], has_gone: Callable[[], bool]) -> bool:
        """Passes on the outputs of one request. False if the kernel died, or would not be interrupted."""
        give_up_at: float | None = None
        has_failed = False
        # Deno may say that it is idle before it has sent all outputs. They are in order, so one more marks their end.
        needs_mark, parents = PROGRAMS[self.language] is DENO, [request]
        while give_up_at is None or time.monotonic() < give_up_at:
            if give_up_at is None and has_gone():
                self.manager.interrupt_kernel()
                give_up_at = time.monotonic() + INTERRUPT_PATIENCE
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                if self.manager.is_alive():
                    continue
                return False
            kind, content, parent = message["msg_type"], message["content"], message["parent_header"].get("msg_id")
            if parent not in parents or (parent != request and kind in ["status", "execute_input"]):
                continue
            is_idle = kind == "status" and content["execution_state"] == "idle"
            if is_idle and needs_mark:
                parents.append(self.client.execute(repr(request), store_history=False, allow_stdin=False))
            elif is_idle or (kind == "execute_result" and request in content["data"].get("text/plain", "")):
                reply = self.reply_to(request)
                if reply.get("status") == "error" and not has_failed:
                    emit(error(reply))
                return True
            elif output := translate(message):
                has_failed |= output["type"] == "error"
                emit(output)
        return False

    def reply_to(self, request: str) -> dict[str, Any]:
        try:
            while (message := self.client.get_shell_msg(timeout=1))["parent_header"].get("msg_id") != request:
                pass
        except queue.Empty:
            return {}
        return dict(message["content"])

    def run(
        self, code: str, variables: dict[str, str], emit: Callable[[Output], None], has_gone: Callable[[], bool]
    ) -> None:
        with self.turn:
            if has_gone():
                return
            if self.is_removed:
                return emit(error({"ename": "ContextRemoved", "evalue": "the context was removed"}))
            if not self.manager.is_alive():
                self.stop()
                self.start()
            before, after = setting(self.language, variables)
            if variables:
                self.quietly(before)
            if not self.follow(self.client.execute(code, allow_stdin=False, stop_on_error=False), emit, has_gone):
                self.kill()
                self.stop()
                lost = "the kernel ended, perhaps at the memory limit or by a restart, and its variables are lost"
                emit(error({"ename": "DeadKernel", "evalue": lost}))
            elif variables:
                self.quietly(after)


class Contexts:
    def __init__(self) -> None:
        self.all: dict[str, Context] = {}
        self.of_language: dict[str, Context] = {}
        self.turn = threading.RLock()

    def create(self, language: str, cwd: str | None) -> Context:
        language = ALIASES.get(language.lower(), language.lower())
        if language not in PROGRAMS:
            raise ValueError(f"Gabion has no kernel for {language}; it has {', '.join(PROGRAMS)}")
        cwd = os.path.abspath(cwd or ".")
        if not os.path.isdir(cwd):
            raise ValueError(f"{cwd} is not a directory")
        with self.turn:
            if len(self.all) >= MOST_CONTEXTS:
                raise ValueError(f"a sandbox has at most {MOST_CONTEXTS} contexts")
            context = Context(language, cwd)
            self.all[context.id] = context
            return context

    def usual(self, language: str) -> Context:
        language = ALIASES.get(language.lower(), language.lower())
        with self.turn:
            if language not in self.of_language:
                self.of_language[language] = self.create(language, None)
            return self.of_language[language]

    def find(self, name: str) -> Context | None:
        return self.all.get(name)

    def describe(self) -> list[dict[str, str]]:
        self.usual("python")
        return [context.describe() for context in list(self.all.values())]

    def remove(self, context: Context) -> None:
        with self.turn:
            self.all.pop(context.id, None)
            self.of_language = {name: other for name, other in self.of_language.items() if other is not context}
        context.is_removed = True
        context.kill()
        with context.turn:
            context.stop()
