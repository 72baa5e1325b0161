"""Runs in the Python kernel, and has tables and charts shown with their data too. It imports neither library itself."""

import json
from typing import Any

from IPython.core.formatters import BaseFormatter, JSONFormatter
from traitlets import ObjectName, Unicode


class Table(BaseFormatter):
    format_type = Unicode("application/vnd.gabion.table+json")
    print_method = ObjectName("_repr_table_")
    _return_type = dict


class Chart(BaseFormatter):
    format_type = Unicode("application/vnd.gabion.chart+json")
    print_method = ObjectName("_repr_chart_")
    _return_type = dict


def table(frame: Any) -> dict[str, list[Any]]:
    parts = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str, double_precision=15))
    return {str(name): [row[index] for row in parts["data"]] for index, name in enumerate(parts["columns"])}


def chart(figure: Any) -> Any:
    from e2b_charts import chart_figure_to_chart

    try:
        found = chart_figure_to_chart(figure)
        return found and json.loads(found.model_dump_json())
    except Exception:
        # The image is still of use.
        return None


def plain_data(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def install(shell: Any) -> None:
    display = shell.display_formatter
    for kind, places, show in [
        (Table, [("pandas", "DataFrame"), ("pandas.core.frame", "DataFrame")], table),
        (Chart, [("matplotlib.figure", "Figure")], chart),
    ]:
        formatter = display.formatters[kind.format_type.default_value] = kind(parent=display)
        for module, name in places:
            formatter.for_type_by_name(module, name, show)
    as_json: JSONFormatter = display.formatters["application/json"]
    as_json.for_type(dict, plain_data)
    as_json.for_type(list, plain_data)
