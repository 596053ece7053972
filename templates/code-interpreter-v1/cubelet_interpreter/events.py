"""Jupyter's messages, as the events that the SDKs read."""

import math
import re
import time
from typing import Any

from .languages import BASH, Language

Event = dict[str, Any]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def error(name: str, value: str, traceback: str) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def of_message(message: dict[str, Any], language: Language) -> Event | None:
    content = message["content"]
    match message["msg_type"]:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_result" | "display_data" as kind if content["data"]:
            return _result(content["data"], is_main=kind == "execute_result")
        case "error" if language is BASH:
            return error("ExitStatus", content["evalue"], "")
        case "error" if content["ename"] == content["evalue"] and not content["traceback"]:
            # So Deno reports code that it cannot parse.
            return error("SyntaxError", content["evalue"].partition("\n")[0], content["evalue"])
        case "error":
            traceback = COLOURS.sub("", "\n".join(content["traceback"]))
            return error(content["ename"], content["evalue"], traceback)
    return None


def _result(bundle: dict[str, Any], is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main, "extra": {}}
    for media_type, value in _finite(bundle).items():
        if name := FORMATS.get(media_type):
            event[name] = value
        else:
            event["extra"][media_type] = value
    # As E2B does, a string comes without the quotes of its representation.
    text = event.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]
    return event


def _finite(value: Any) -> Any:
    """JavaScript's parser takes no NaN."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value
