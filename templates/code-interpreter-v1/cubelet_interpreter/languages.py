"""How each language's kernel starts, and how variables are set in it."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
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
    # Code that gives the random generators new seeds.
    reseed: str = ""
    env: Env = field(default_factory=dict)
    # For a kernel that cannot take a cell as it is: the code that runs the cell's file.
    from_file: Callable[[Path], str] | None = None
    # Whether output is taken from the kernel's own standard streams.
    has_piped_output: bool = False
    # `signal`, or `message` for a kernel that a signal would end.
    interrupt_mode: str = "signal"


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
    reseed=f"{_IN_PYTHON}.reseed()",
)
PRELOAD_PYTHON = f"{_IN_PYTHON}.preload()"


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

_CONDA_BIN = Path(sys.prefix).with_name("conda") / "bin"


def _in_r(texts: Iterable[str]) -> str:
    return f"c({', '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"


def _set_in_r(env: Env) -> str:
    return f"do.call(Sys.setenv, as.list(setNames({_in_r(env.values())}, {_in_r(env)})))"


R = Language(
    name="r",
    # `install.packages` needs the compilers that came with R.
    argv=[
        "env",
        f"PATH={os.environ['PATH']}:{_CONDA_BIN}",
        str(_CONDA_BIN / "R"),
        "--no-echo",
        "-e",
        "IRkernel::main()",
        "--args",
        "{connection_file}",
    ],
    set_env=_set_in_r,
    push_env=lambda env: (
        f".undo_env <- Sys.getenv({_in_r(env)}, NA, names = TRUE); {_set_in_r(env)}"
    ),
    pop_env=(
        "Sys.unsetenv(names(.undo_env)); .undo_env <- as.list(.undo_env[!is.na(.undo_env)]); "
        "if (length(.undo_env)) do.call(Sys.setenv, .undo_env)"
    ),
    env={"LANG": "C.UTF-8"},
)


def _set_in_java(env: Env) -> str:
    """Java cannot change its variables, so they are system properties, as on E2B."""
    return "".join(f"System.setProperty({json.dumps(k)}, {json.dumps(v)});" for k, v in env.items())


def _push_in_java(env: Env) -> str:
    saves = (f"__undoEnv.put({name}, System.getProperty({name}));" for name in map(json.dumps, env))
    return "".join(saves) + _set_in_java(env)


_JJAVA = Path(sys.prefix) / "share/jupyter/kernels/java"

JAVA = Language(
    name="java",
    argv=[
        str(_CONDA_BIN / "java"),
        "-jar",
        str(_JJAVA / "jjava-launcher.jar"),
        str(_JJAVA / "jjava.jar"),
        "{connection_file}",
    ],
    set_env=_set_in_java,
    push_env=_push_in_java,
    pop_env=(
        "__undoEnv.forEach((k, v) -> "
        "{ if (v == null) System.clearProperty(k); else System.setProperty(k, v); });"
        "__undoEnv.clear();"
    ),
    preamble=(
        "var __undoEnv = new java.util.HashMap<String, String>();"
        "System.getenv().forEach(System.getProperties()::putIfAbsent);"
    ),
    env={"LANG": "C.UTF-8"},
    interrupt_mode="message",
)

# The languages that `build --language` adds, each with the program that shows it is there.
OPTIONAL = [(R, "R"), (JAVA, "java")]
ALL = [PYTHON, BASH, JAVASCRIPT, TYPESCRIPT]
ALL += [language for language, program in OPTIONAL if (_CONDA_BIN / program).exists()]
BY_NAME = {language.name: language for language in ALL} | {"js": JAVASCRIPT, "ts": TYPESCRIPT}
