"""Runs in the Python kernel, and has tables and charts shown with their data too. It imports neither library itself."""

import json
import sys
from typing import Any

from IPython.core.formatters import BaseFormatter


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def table(frame: Any) -> dict[str, list[Any]] | None:
    if not is_instance(frame, "pandas", "DataFrame"):
        return None
    parts = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str, double_precision=15))
    return {str(name): [row[index] for row in parts["data"]] for index, name in enumerate(parts["columns"])}


def chart(figure: Any) -> Any:
    if not is_instance(figure, "matplotlib.figure", "Figure"):
        return None
    from e2b_charts import chart_figure_to_chart

    found = chart_figure_to_chart(figure)
    return found and json.loads(found.model_dump_json())


def plain_data(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


class Data(BaseFormatter):
    """It has no entry for a type, since matplotlib takes a figure's out of every formatter."""

    def __call__(self, value: Any) -> Any:
        try:
            return table(value) if "table" in self.format_type else chart(value)
        except Exception:
            # Its text and its image are still of use.
            return None


def install(shell: Any) -> None:
    display = shell.display_formatter
    for kind in ["application/vnd.gabion.table+json", "application/vnd.gabion.chart+json"]:
        display.formatters[kind] = Data(parent=display, format_type=kind)
    for container in [dict, list]:
        display.formatters["application/json"].for_type(container, plain_data)
