"""Turns Jupyter's messages into the lines that the SDKs read."""

import re
import time
from typing import Any

Output = dict[str, Any]

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.gabion.table+json": "data",
    "application/vnd.gabion.chart+json": "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def error(content: dict[str, Any]) -> Output:
    traceback = COLOUR.sub("", "\n".join(content.get("traceback") or []))
    return {
        "type": "error",
        "name": content.get("ename", ""),
        "value": content.get("evalue", ""),
        "traceback": traceback,
    }


def result(data: dict[str, Any], is_main: bool) -> Output:
    output = {FIELDS[kind]: value for kind, value in data.items() if kind in FIELDS}
    if isinstance(text := output.get("text"), str):
        text = COLOUR.sub("", text)
        # Programs written for E2B expect a string without the quotes of its `repr`.
        is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        output["text"] = text[1:-1] if is_quoted else text
    extra = {kind: value for kind, value in data.items() if kind not in FIELDS}
    return {"type": "result", "is_main_result": is_main, "extra": extra, **output}


def translate(message: dict[str, Any]) -> Output | None:
    content = message["content"]
    match message["msg_type"]:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "execute_result" | "display_data" if content["data"]:
            return result(content["data"], message["msg_type"] == "execute_result")
        case "error":
            return error(content)
    return None
