"""`e2b_code_interpreter`, on the template that `templates/code-interpreter-v1/build` has made."""

import base64
import json

import e2b
import e2b_code_interpreter as interpreter
import pytest
from support import Blocking, cubelet, daemon, eventually, newest, run


@pytest.fixture(autouse=True)
def nothing_is_left():
    """Replaces the fixture that would delete the shared sandbox after each test."""


@pytest.fixture(scope="module")
def shared():
    sandbox = interpreter.Sandbox.create(envs={"OWN": "the sandbox's"})
    yield sandbox
    sandbox.kill()


@pytest.fixture(params=["sync", "async"])
def either(request, shared):
    if request.param == "sync":
        return shared
    return Blocking(interpreter.AsyncSandbox).connect(shared.sandbox_id)


def printed(execution):
    assert execution.error is None
    return "".join(execution.logs.stdout)


def test_state_stays_between_cells(either):
    first = either.run_code("x = 6")
    second = either.run_code("x *= 7; x")
    assert (first.results, second.text) == ([], "42")
    assert second.execution_count == first.execution_count + 1
    assert either.run_code("import asyncio; await asyncio.sleep(0); 'é\u2028'").text == "é\\u2028"


def test_output_comes_while_the_cell_runs(either, shared):
    seen, results = [], []

    def answer(message):
        seen.append((message.line, message.error))
        shared.files.write(message.line.strip(), "")

    code = """
import os, sys, time
for name, stream in ("é\u2028a", sys.stdout), ("b", sys.stderr):
    stream.write(name + "\\n")
    while not os.path.exists(name): time.sleep(0.01)
    os.remove(name)
7"""
    either.run_code(code, on_stdout=answer, on_stderr=answer, on_result=results.append)
    assert seen == [("é\u2028a\n", False), ("b\n", True)]
    assert [result.text for result in results] == ["7"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "for n in range(3000): print(n, flush=True)"),
        ("bash", "seq 0 2999"),
        ("javascript", "for (let n = 0; n < 3000; n++) console.log(n)"),
    ],
)
def test_no_output_is_lost(shared, language, code):
    assert printed(shared.run_code(code, language)) == "".join(f"{n}\n" for n in range(3000))


def test_an_error_has_its_traceback(either):
    errors = []
    execution = either.run_code(
        "def fail():\n    1 / 0\nprint('a')\nfail()", on_error=errors.append
    )
    error = execution.error
    assert (error.name, error.value, errors) == ("ZeroDivisionError", "division by zero", [error])
    assert "1 / 0" in error.traceback and "\x1b" not in error.traceback
    assert execution.logs.stdout == ["a\n"]


def test_results_are_rich(shared):
    code = """
from IPython.display import HTML, Markdown, display
import PIL.Image
display(HTML("<b>x</b>"), Markdown("*x*"), PIL.Image.new("RGB", (2, 2)))
display({"text/csv": "a,b"}, raw=True)
{"a": [1, None]}"""
    html, markdown, image, other, main = shared.run_code(code).results
    assert (html.html, markdown.markdown, other.extra) == ("<b>x</b>", "*x*", {"text/csv": "a,b"})
    assert base64.b64decode(image.png).startswith(b"\x89PNG")
    assert (main.json, main.is_main_result, html.is_main_result) == ({"a": [1, None]}, True, False)


def test_a_table_comes_as_data(shared):
    shared.files.write("t.csv", "n,when\n1.5,2020-01-02\n,\n")
    [table] = shared.run_code("import pandas; pandas.read_csv('t.csv', parse_dates=[1])").results
    assert table.data == {"n": [1.5, None], "when": ["2020-01-02T00:00:00", None]}
    assert "<table" in table.html


def test_a_chart_comes_as_a_picture_and_as_data(shared):
    def chart(code):
        [result] = shared.run_code(f"import matplotlib.pyplot as plt; {code}; plt.show()").results
        assert base64.b64decode(result.png).startswith(b"\x89PNG")
        return result.chart

    line = chart("plt.plot([1, 2], [3, 4], label='l'); plt.title('T'); plt.xlabel('Time (s)')")
    assert (line.type, line.title, line.x_unit) == ("line", "T", "s")
    assert (line.elements[0].label, line.elements[0].points) == ("l", [(1, 3), (2, 4)])
    bars = chart("plt.bar(['a', 'b'], [1, 2])").elements
    assert [(bar.label, bar.value) for bar in bars] == [("a", 1), ("b", 2)]
    assert [part.angle for part in chart("plt.pie([1, 3])").elements] == [90, 270]
    both = chart("_, (a, b) = plt.subplots(2); a.scatter([1], [2]); b.plot([1, 2])")
    assert [part.type for part in both.elements] == ["scatter", "line"]


def test_bash_keeps_its_state_and_runs_a_cell_as_typed(shared):
    shared.run_code("x=5; cd /tmp", "bash")
    typed = shared.run_code("cat; cat <<END\n\t$x!$PWD\nEND", "bash")
    assert printed(typed) == "\t5!/tmp\n"
    assert shared.run_code("(exit 3)", "bash").error.value == "3"


def test_javascript_and_typescript_keep_their_state(shared):
    shared.run_code("const x = 1; import path from 'node:path'", "js")
    code = "const y = await Promise.resolve(x + 1); console.error(path.sep); require('os').EOL; y"
    execution = shared.run_code(code, "javascript")
    assert (execution.text, execution.logs.stderr) == ("2", ["/\n"])
    error = shared.run_code("throw new TypeError('bad')", "js").error
    assert (error.name, error.value) == ("TypeError", "bad")
    assert shared.run_code("oops(", "js").error.name == "SyntaxError"
    assert shared.run_code("const n: number = 3; n", "ts").text == "3"


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.environ['OWN'], os.environ.get('ONCE', '-'))"),
        ("bash", 'echo "$OWN ${ONCE--}"'),
        ("js", "console.log(process.env.OWN, process.env.ONCE ?? '-')"),
    ],
)
def test_a_cells_variables_last_for_that_cell(shared, language, code):
    envs = {"OWN": "mine", "ONCE": "'\"$(x)\\\né"}
    assert printed(shared.run_code(code, language, envs=envs)) == f"mine {envs['ONCE']}\n"
    assert printed(shared.run_code(code, language)) == "the sandbox's -\n"


def test_contexts_are_apart_and_can_be_restarted_and_removed(either):
    context = either.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert either.run_code("only = 1; import os; os.getcwd()", context=context).text == "/tmp"
    assert either.run_code("only").error.name == "NameError"
    assert context.id in [each.id for each in either.list_code_contexts()]
    either.restart_code_context(context)
    assert either.run_code("only", context=context).error.name == "NameError"
    either.remove_code_context(context.id)
    assert context.id not in [each.id for each in either.list_code_contexts()]
    with pytest.raises(e2b.NotFoundException):
        either.run_code("1", context=context)


def test_a_wrong_language_or_directory_is_named(shared):
    with pytest.raises(e2b.SandboxException, match="cobol"):
        shared.run_code("1", "cobol")
    with pytest.raises(e2b.SandboxException, match="with --language r"):
        shared.run_code("1", "R")
    with pytest.raises(e2b.SandboxException, match="/nowhere"):
        shared.create_code_context(cwd="/nowhere")


def test_a_timeout_interrupts_the_cell_and_keeps_the_state(either):
    either.run_code("kept = 1")
    with pytest.raises(e2b.TimeoutException):
        either.run_code("import time; time.sleep(1000)", timeout=1)
    assert either.run_code("kept").text == "1"


def test_a_kernel_that_dies_is_reported_and_replaced(shared):
    context = shared.create_code_context()
    death = shared.run_code("import os; os._exit(1)", context=context)
    assert death.error.name == "DeadKernelError"
    greedy = shared.run_code("b'x' * (2 << 30)", context=context)
    assert (greedy.error.name, greedy.execution_count) == ("DeadKernelError", 1)
    assert shared.run_code("1", context=context).text == "1"


def test_cells_and_commands_share_a_user_and_its_packages(shared):
    shared.run_code("open('from-cell', 'w').close()")
    assert shared.files.get_info("from-cell").owner == "user"
    run(
        shared,
        "pip install --no-index --trusted-host site.test -f http://site.test/wheels/ iniconfig",
    )
    assert shared.run_code("import iniconfig; iniconfig.__name__").text == "iniconfig"


@newest
def test_state_outlasts_a_pause_and_a_daemon_and_a_fork(shared):
    shared.run_code("lasting = 1")
    shared.pause()
    daemon("crash", "start")
    assert shared.connect().run_code("lasting").text == "1"
    [fork] = shared.fork()
    assert fork.run_code("lasting += 1; lasting").text == "2"
    assert shared.run_code("lasting").text == "1"
    fork.kill()


def test_sandboxes_go_on_from_one_kernel_with_their_own_variables_and_seeds():
    code = """
import sys
had_pandas = "pandas" in sys.modules
import json, numpy, os, random
own = [os.environ["E2B_SANDBOX_ID"], os.environ["NAME"], "CUBELET_WARM_START" in os.environ]
print(json.dumps([own, [had_pandas, hash("a")], random.random(), numpy.random.random()]))"""
    first, second = (interpreter.Sandbox.create(envs={"NAME": name}) for name in "ab")
    seen = [json.loads(printed(it.run_code(code))) for it in (first, second)]
    [fork] = second.fork()
    seen += [json.loads(printed(it.run_code(code))) for it in (second, fork)]
    sandboxes = [(first, "a"), (second, "b"), (second, "b"), (fork, "b")]
    assert [it[0] for it in seen] == [[it.sandbox_id, name, False] for it, name in sandboxes]
    # Each Python draws the seed of its hashes when it starts.
    assert seen[0][1] == seen[1][1] == [True, seen[0][1][1]]
    assert len({it[2] for it in seen}) == len({it[3] for it in seen}) == 4
    for sandbox in first, second, fork:
        sandbox.kill()


def test_a_server_that_is_killed_comes_back_and_commands_go_on(shared):
    bystander = shared.commands.run("sleep 1000", background=True)
    server = "pgrep -f '^[^ ]*python -Im cubelet_interpreter'"
    old = run(shared, server)
    run(shared, f"kill -KILL {old}")
    eventually(lambda: run(shared, f"{server} || true") not in ["", old])
    run(shared, "until (: </dev/tcp/127.0.0.1/49999) 2>/dev/null; do sleep .1; done")
    assert printed(shared.run_code("import os; print(os.environ['OWN'])")) == "the sandbox's\n"
    assert bystander.kill()


def test_a_warm_sandbox_gets_its_callers_variables():
    spec = {"templateName": "code-interpreter-v1", "replicas": 1}
    warm = {"kind": "SandboxSet", "metadata": {"name": "warm"}, "spec": spec}
    cubelet("apply", "-f", "-", stdin=json.dumps({"apiVersion": "cubelet.dev/v1alpha1", **warm}))
    cubelet("wait", "set/warm", "--for", "ready", "--timeout", "1m")
    waiting = [each["metadata"]["uid"] for each in json.loads(cubelet("ls", "-o", "json"))]
    with interpreter.Sandbox.create(envs={"LATE": "set"}) as sandbox:
        cubelet("rm", "set/warm")
        assert sandbox.sandbox_id in waiting
        assert sandbox.run_code("import os; os.environ['LATE']").text == "set"
