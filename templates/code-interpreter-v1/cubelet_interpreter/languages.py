"""How each language's kernel starts, and how variables are set in it."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

Env = dict[str, str]


@dataclass(frozen=True)
class Language:
    name: str
    argv: list[str]
    # Code that sets variables for good, that sets them until `pop_env`, and that puts them back.
    set_env: Callable[[Env], str]
    push_env: Callable[[Env], str]
    pop_env: str
    # Code that runs in each new kernel.
    preamble: str = ""
    env: Env = field(default_factory=dict)
    # For a kernel that cannot take a cell as it is: the code that runs the cell's file.
    from_file: Callable[[Path], str] | None = None
    # Whether output is taken from the kernel's own standard streams.
    has_piped_output: bool = False


_EXTENSION = f"{__package__}.extension"
_IN_PYTHON = f"__import__('sys').modules[{_EXTENSION!r}]"

PYTHON = Language(
    name="python",
    argv=[
        sys.executable,
        "-Xfrozen_modules=off",
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
        f"--ext={_EXTENSION}",
        "--HistoryManager.enabled=False",
        "--log-level=ERROR",
    ],
    set_env=lambda env: f"__import__('os').environ.update({env!r})",
    push_env=lambda env: f"{_IN_PYTHON}.push_env({env!r})",
    pop_env=f"{_IN_PYTHON}.pop_env()",
)


def _for_bash(env: Env) -> Env:
    return {name: value for name, value in env.items() if re.fullmatch(r"(?a)[^\W\d]\w*", name)}


def _export(env: Env) -> str:
    return "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in _for_bash(env).items()
    )


def _push_in_bash(env: Env) -> str:
    undo = (f"unset {name}; ${{{name}+export {name}=${{{name}@Q}}}}\n" for name in _for_bash(env))
    return f'__undo_env="{"".join(undo)}"\n{_export(env)}'


BASH = Language(
    name="bash",
    argv=[sys.executable, "-Im", "bash_kernel", "-f", "{connection_file}", "--log-level=ERROR"],
    set_env=_export,
    push_env=_push_in_bash,
    pop_env='eval "${__undo_env-}"; unset __undo_env',
    env={"TERM": "dumb", "HISTFILE": "/dev/null"},
    # The kernel types a cell into a terminal, where a tab completes and `cat` eats the next line.
    # It also garbles the terminal's CRLF when a read ends in its middle.
    from_file=lambda script: f"stty -onlcr; source {shlex.quote(str(script))} </dev/null",
)

_UNDO = 'globalThis[Symbol.for("undoEnv")]'


def _assign(env: Env) -> str:
    return f"for (const [k, v] of {json.dumps(list(env.items()))}) Deno.env.set(k, v);"


JAVASCRIPT = Language(
    name="javascript",
    argv=[
        str(Path(sys.executable).with_name("deno")),
        "jupyter",
        "--quiet",
        "--kernel",
        "--conn",
        "{connection_file}",
    ],
    set_env=_assign,
    push_env=lambda env: (
        f"{_UNDO} = {json.dumps(list(env))}.map((k) => [k, Deno.env.get(k)]); {_assign(env)}"
    ),
    pop_env=(
        f"for (const [k, v] of {_UNDO}?.splice(0) ?? []) "
        "v === undefined ? Deno.env.delete(k) : Deno.env.set(k, v);"
    ),
    preamble=Path(__file__).with_name("preamble.js").read_text(encoding="utf-8"),
    has_piped_output=True,
    env={"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
)

TYPESCRIPT = replace(JAVASCRIPT, name="typescript")

ALL = [PYTHON, BASH, JAVASCRIPT, TYPESCRIPT]
BY_NAME = {language.name: language for language in ALL} | {"js": JAVASCRIPT, "ts": TYPESCRIPT}
