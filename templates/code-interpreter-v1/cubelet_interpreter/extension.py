"""Runs inside the Python kernel: adds tables, charts and JSON to its results."""

import datetime
import enum
import importlib
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell

# A larger table or list comes as text and HTML alone, which show its edges.
MAX_CELLS = 1_000_000

_replaced: dict[str, str | None] = {}


def push_env(env: dict[str, str]) -> None:
    _replaced.update({name: os.environ.get(name) for name in env})
    os.environ.update(env)


def pop_env() -> None:
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def reseed() -> None:
    """Copies of one memory must not draw the same numbers."""
    for name in ("random", "numpy.random"):
        if module := sys.modules.get(name):
            module.seed()


def preload() -> None:
    for name in ("numpy.random", "pandas", "matplotlib.pyplot", "e2b_charts"):
        importlib.import_module(name)


def _plain(value: Any) -> Any:
    """The nearest that JSON can hold."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value)


def _table(frame: Any) -> Any:
    if frame.size > MAX_CELLS:
        return None
    return {str(name): _plain(column.tolist()) for name, column in frame.items()}


def _chart(figure: Any) -> Any:
    # It imports matplotlib, which would double the time that the kernel takes to start.
    from e2b_charts import chart_figure_to_dict

    return _plain(chart_figure_to_dict(figure)) or None


def _json(value: Any) -> Any:
    return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MAX_CELLS else None


def _or_nothing(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A result that has no such form is no error of the cell's."""

    def attempt(value: Any) -> Any:
        try:
            return convert(value)
        except Exception:
            return None

    return attempt


class _Structured(BaseFormatter):
    """Formats one class, without importing it. Matplotlib would undo a plain registration."""

    _return_type = dict
    module: str
    class_name: str
    convert: Callable[[Any], Any]

    def lookup(self, obj: Any) -> Callable[[Any], Any]:
        if isinstance(obj, getattr(sys.modules.get(self.module), self.class_name, ())):
            return _or_nothing(self.convert)
        raise KeyError(type(obj))


def load_ipython_extension(shell: InteractiveShell) -> None:
    display = shell.display_formatter
    assert display
    for media_type, module, class_name, convert in [
        ("e2b/data", "pandas", "DataFrame", _table),
        ("e2b/chart", "matplotlib.figure", "Figure", _chart),
    ]:
        formatter = _Structured(parent=display, format_type=media_type, print_method="_repr_e2b_")
        formatter.module, formatter.class_name, formatter.convert = module, class_name, convert
        display.formatters[media_type] = formatter
    for container in (dict, list):
        display.formatters["application/json"].for_type(container, _or_nothing(_json))
